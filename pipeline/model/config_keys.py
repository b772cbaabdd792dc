"""Refuses a key of `model.config` that its family lacks, and a value that no model can mean.

transformers checks types but few ranges, and a model with a negative epsilon or a window of 0 fails far from the cause.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.errors import UserError
from pipeline.model.balancing import BIAS_RATE, LOSS_WEIGHT
from pipeline.model.families import EXPERT_WIDTHS, EXPERTS_PER_TOKEN, WINDOWS, Family
from pipeline.recipe import ModelSettings
from pipeline.recipe.validation_errors import near_miss

_DIVISORS = ("query_pre_attn_scalar", "logits_scaling", "no_rope_layer_interval", "decoder_sparse_step")
_MULTIPLIERS = ("logit_scale", "embedding_multiplier", "residual_multiplier", "routed_scaling_factor")
_ABOVE_ZERO = (*WINDOWS, *EXPERTS_PER_TOKEN, EXPERT_WIDTHS[0], *_DIVISORS, *_MULTIPLIERS)
# transformers 4's names, which published configs still have.
_NOW_IN_ROPE_PARAMETERS = {
    "rope_theta": "rope_parameters: {rope_theta: ...}",
    "rope_scaling": "rope_parameters",
    "rope_local_base_freq": "rope_parameters: {sliding_attention: {rope_theta: ...}}",
}


def check_own_keys(keys: Mapping[str, Any], family: Family, known: Collection[str]) -> None:
    """`known` are the fields of the config that the keys change, which may have more than its class declares."""
    fields = {*family.defaults, *family.config_class.attribute_map, *known, LOSS_WEIGHT, BIAS_RATE}
    for name, value in keys.items():
        if name not in fields and name not in family.undeclared_fields:
            meant = _NOW_IN_ROPE_PARAMETERS.get(name) if "rope_parameters" in fields else None
            meant = meant or near_miss(name, fields)
            hint = f"Did you mean {meant}?" if meant else f"See {family.config_class.__name__} for those that it has."
            raise UserError(f"model.config.{name} is not a key of {family.model_type}'s config. {hint}")
        is_strength = type(value) in (int, float) and 0 <= value < math.inf
        if name in (LOSS_WEIGHT, BIAS_RATE) and not is_strength:
            raise UserError(f"model.config.{name} is {value}, and should be at least 0, where 0 turns it off.")
        wanted = _range_missed(family, family.canonical(name), value) if type(value) in (int, float) else None
        if wanted:
            raise UserError(f"model.config.{name} is {value}, and should be {wanted}.")


def _range_missed(family: Family, field: str, value: float) -> str | None:
    """In words, what the number should be, if it isn't that."""
    key, default = family.shared_key(field), family.defaults.get(field)
    if key and value != default:
        try:
            TypeAdapter(ModelSettings.model_fields[key].rebuild_annotation()).validate_python(value)
        except ValidationError as error:
            return error.errors()[0]["msg"].removeprefix("Input should be ")
    if value <= 0 and field in _ABOVE_ZERO and value != default:
        return "above 0"
    if "drop" in field and isinstance(default, float) and not 0 <= value < 1:
        return "at least 0 and below 1"
    is_never_negative = isinstance(default, int | float) and default >= 0 and "token_id" not in field
    return "at least 0" if value < 0 and is_never_negative else None
