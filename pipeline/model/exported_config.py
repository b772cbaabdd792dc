"""The config.json of an export, which both transformers 5 and transformers 4 must read rightly."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from pipeline.migrations.run_folders import BUFFERS
from pipeline.model.families import STOCK_TYPES
from pipeline.model.text_model import without_draft_head


def config_json(model: Any, folder: Path) -> dict[str, Any]:
    """The code of a user's own model is copied to `folder`."""
    config = model.config
    values = without_draft_head(config.to_diff_dict(), model)
    values.pop(BUFFERS, None)
    # Version 5 renamed some families' counts of experts, and keeps the names that 4 reads as aliases.
    values |= {old: values[new] for old, new in config.attribute_map.items() if "expert" in old and new in values}
    if config.model_type not in STOCK_TYPES:
        named = {"AutoConfig": config, "AutoModelForCausalLM": model}
        values["auto_map"] = {
            auto: f"{Path(files[0]).stem}.{type(own).__name__}"
            for auto, own in named.items()
            if (files := custom_object_save(own, folder))
        }
    if rope := getattr(config, "rope_parameters", None):
        both = values | _rope_for_transformers_4(config.model_type, rope)
        # Version 5 reads those keys too, and for a family that 4 never had it may take them amiss.
        if type(config).from_dict(deepcopy(both)).rope_parameters == rope:
            return both
    return values


def _rope_for_transformers_4(model_type: str, rope: dict[str, Any]) -> dict[str, Any]:
    """It knows nothing of `rope_parameters`, and would run with its default base in silence."""
    main = dict(rope.get("full_attention") or rope)
    keys = {key: main.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in main}
    if main.get("rope_type", "default") != "default":
        # Phi-3 takes no other keys in it than these three.
        phi = {"type": main["rope_type"]} | {key: main.get(key) for key in ("short_factor", "long_factor")}
        keys["rope_scaling"] = phi if model_type == "phi3" else main
    if model_type.startswith("gemma3"):
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    if model_type.startswith("gpt_neox"):
        keys |= {"rotary_emb_base": keys["rope_theta"], "rotary_pct": keys.get("partial_rotary_factor", 1.0)}
    return keys
