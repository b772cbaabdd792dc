"""What the recipes and configs of earlier releases' runs may say about the model, and today's can't."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.migrations.corpora import other_records_of_sweep

BALANCED = "clm_pipeline_balanced"
"""Every new run of a mixture of experts has this field in its config."""


def balances_as_released(config: Any) -> bool:
    """Whether a transformers config is that of a run which began before biases were updated. It goes on as it began.

    Its biases stay as they are, frozen parameters included. Its router loss counts padding, and takes a router's first
    scores for logits.
    """
    return not getattr(config, BALANCED, False)


def sweep_balances_as_released(run_dir: Path) -> bool:
    """Whether another run of the same sweep or ladder is such a mixture of experts."""
    for record in other_records_of_sweep(run_dir):
        with suppress(OSError, ValueError), record.with_name("metrics.jsonl").open("rb") as metrics:
            config = json.loads((record.parent / "setup" / "config.json").read_bytes())
            if b'"expert_load"' in metrics.readline() and not config.get(BALANCED):
                return True
    return False


def names_architecture_subclass(architecture: str, model_type: str | None, stock_types: Collection[str]) -> bool:
    """Whether a run's recipe names a subclass of `Architecture`, by which users once described a stock model.

    That class can no longer be imported, and need not be: the run's config has all that it said.
    """
    return ":" in architecture and model_type in stock_types


def ignored_rotary_keys(config: Mapping[str, Any]) -> list[str]:
    """Keys that were once stored beside the `rope_parameters` of each layer type, where no model reads them."""
    rope = config.get("rope_parameters") or {}
    has_layer_types = any(isinstance(value, dict) for value in rope.values())
    return [key for key, value in rope.items() if has_layer_types and not isinstance(value, dict | None)]


def dropouts_that_stay_off(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    """The keys that today's `identity` leaves to `model.init_from`, and that the same recipe once set to 0."""
    keys = ("model.resid_pdrop", "model.embd_pdrop", "model.attn_pdrop") if stored.get("model.init_from") else ()
    return [key for key in keys if stored.get(key) == 0 and identity.get(key, 0) is None]
