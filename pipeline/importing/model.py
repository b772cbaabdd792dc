"""The model and the block size that `run_clm.py` makes of its flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers import AutoConfig, AutoTokenizer

from pipeline.errors import UserError, describe_error
from pipeline.importing.flags import Flags
from pipeline.model.balancing import BIAS_RATE, LOSS_WEIGHT
from pipeline.model.config import ModelConfig, build_config
from pipeline.model.families import EXPERTS_PER_TOKEN, find_family
from pipeline.recipe import ModelSettings
from pipeline.recipe.validation_errors import explain

_FALLBACK_BLOCK_SIZE = 1024  # run_clm's
_ALWAYS_WRITTEN = ("n_layer", "n_head", "n_embd")
# Fields of a config that come from the tokenizer, or that say nothing of what the model computes.
_NOT_COMPARED = ("bos_token_id", "eos_token_id", "pad_token_id", "architectures", "dtype", "transformers_version")


@dataclass(frozen=True)
class ImportedModel:
    settings: dict[str, Any]
    tokenizer: str | None
    """None for that of the model that is continued."""
    block_size: int


def import_model(flags: Flags, notes: list[str]) -> ImportedModel:
    weights, tokenizer_name = flags.text("model_name_or_path"), flags.text("tokenizer_name")
    config_name, model_type = flags.text("config_name"), flags.text("model_type")
    if not (weights or tokenizer_name):
        raise UserError("run_clm needs --model_name_or_path, or else --tokenizer_name.")
    has_bare_weights = weights is not None and Path(weights).is_dir() and not Path(weights, "config.json").exists()
    if weights and config_name not in (None, weights) and not has_bare_weights:
        flags.leave_unread("config_name")
    tokenizer = _published(AutoTokenizer, str(tokenizer_name or weights), notes)
    published = config_name if config_name and has_bare_weights else weights or config_name
    config = (
        _published(AutoConfig, published, notes)
        if published
        else _new_config(model_type, flags.text("config_overrides"))
    )
    block_size = _block_size(flags, config, tokenizer)
    if any(getattr(config, name, None) for name in EXPERTS_PER_TOKEN):
        notes.append(
            "We keep experts balanced, where run_clm moves no router's bias, and adds their loss only with "
            f"output_router_logits. To do without, set {LOSS_WEIGHT} and {BIAS_RATE} to 0 in model.config."
        )

    if weights:
        has_own_tokenizer = tokenizer_name not in (None, weights)
        settings: dict[str, Any] = {"init_from": weights} | ({} if published == weights else {"config_from": published})
        if has_own_tokenizer:  # run_clm adds rows for the tokens that the model lacks.
            settings["grow"] = True
        return ImportedModel(settings, tokenizer_name if has_own_tokenizer else None, block_size)
    if config_name:
        return ImportedModel({"config_from": config_name}, tokenizer_name, block_size)
    config.vocab_size = max(config.vocab_size, len(tokenizer or ()))
    return ImportedModel(_settings_for(config, block_size), tokenizer_name, block_size)


def _published(kind: Any, name: str, notes: list[str]) -> Any:
    """None if it can't be had. The recipe may be for a machine that has it."""
    try:
        return kind.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub's client, and each tokenizer's library, have exceptions of their own.
        note = f"{name} can't be read from here, so check data.block_size and the vocabulary size."
        if not any(each.startswith(note) for each in notes):
            notes.append(f"{note} ({describe_error(error)[:120]})")
        return None


def _new_config(model_type: str | None, overrides: str | None) -> Any:
    if model_type is None:
        raise UserError("run_clm needs --model_name_or_path, --config_name or --model_type.")
    config = find_family(model_type).config_class()
    try:
        if overrides:
            config.update_from_string(overrides)
    except Exception as error:  # Each config checks its values in its own way.
        reason = describe_error(error)[:200]
        raise UserError(f"transformers refuses --config_overrides {overrides} for {model_type}: {reason}.") from None
    if getattr(config, "layer_types", None):  # They were worked out before the overrides, and the rest go unread.
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return config


def _block_size(flags: Flags, config: Any, tokenizer: Any) -> int:
    given, longest = flags.integer("block_size"), tokenizer.model_max_length if tokenizer is not None else None
    if given:
        return min(given, longest or given)
    positions = getattr(config, "max_position_embeddings", None) or _FALLBACK_BLOCK_SIZE
    if longest and longest <= positions:
        return int(longest)
    return min(_FALLBACK_BLOCK_SIZE, positions) if positions > 0 else _FALLBACK_BLOCK_SIZE


def _settings_for(config: Any, block_size: int) -> dict[str, Any]:
    """The recipe's `model` that builds this config. transformers' defaults, dropout among them, are not ours."""
    values, family = config.to_dict(), find_family(config.model_type)
    wanted = ModelConfig(family, {name: value for name, value in values.items() if name != "model_type"}).settings
    if wanted.get("activation_function") == "gelu_new":
        wanted["activation_function"] = "gelu_pytorch_tanh"  # the same function
    wanted.pop("rope_theta", None)  # It may differ by layer, so it is compared below as a whole.
    ours = _validated({"architecture": config.model_type})
    settings = {"architecture": config.model_type} | {
        key: value
        for key, value in wanted.items()
        if value is not None and (key in _ALWAYS_WRITTEN or value != getattr(ours, key))
    }
    settings |= {key: None for key in _ALWAYS_WRITTEN if not family.field(key)}
    if "n_positions" in settings:
        settings["n_positions"] = max(settings["n_positions"], block_size)

    built = build_config(_validated(settings), block_size, config.vocab_size, 0).to_transformers().to_dict()
    shared = {family.field(key) for key in settings}
    own = {name: value for name, value in values.items() if name not in (*_NOT_COMPARED, *shared)}
    own = {name: value for name, value in own.items() if built.get(name) != value and value != "gelu_new"}
    # A config may store a field under another name than the one that it declares.
    declared = {stored: name for name, stored in family.config_class.attribute_map.items() if name in family.defaults}
    own = {name if name in family.defaults else declared.get(name, name): value for name, value in own.items()}
    return settings | ({"config": own} if own else {})


def _validated(settings: dict[str, Any]) -> ModelSettings:
    try:
        return ModelSettings.model_validate(settings)
    except ValidationError as error:
        raise UserError(f"--config_overrides makes a model that can't be built: {explain(error)}") from None
