"""Changes to a config's `rope_parameters`, the settings of its rotary positions.

Most families have one set of them. Gemma 3, OLMo 3 and others have a set for each layer type, and never read a key that
is beside those sets. A recipe may still give such a flat key, and here it is moved to the layer types that it means.
"""

from collections.abc import Collection, Mapping
from typing import Any

from transformers.modeling_rope_utils import RopeParameters

from pipeline.errors import UserError
from pipeline.recipe.schema.stages import merged
from pipeline.recipe.validation_errors import near_miss

_FULL = "full_attention"
_KEYS = set(RopeParameters.__annotations__)
_OF_EVERY_ROPE_TYPE = ("rope_theta", "partial_rotary_factor")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# What else each rope_type reads, as transformers' own validation lists it.
_SCALING_KEYS = {
    "default": set[str](),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", _ORIGINAL_CONTEXT, "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", _ORIGINAL_CONTEXT, "attention_factor", "short_factor", "long_factor"},
    "yarn": {"factor", _ORIGINAL_CONTEXT, "attention_factor", "beta_fast", "beta_slow", "truncate"}
    | {"mscale", "mscale_all_dim", "llama_4_scaling_beta"},
}


def by_layer_type(rope: Any) -> dict[str, dict[str, Any]]:
    """The sets that it has for layer types. Empty if one set serves every layer."""
    return {name: each for name, each in rope.items() if isinstance(each, dict)} if isinstance(rope, dict) else {}


def flat_keys(rope: Any) -> dict[str, Any]:
    """The keys that name no layer type. `type` is the older name of `rope_type`."""
    if not isinstance(rope, dict):
        return {}
    return {"rope_type" if key == "type" else key: value for key, value in rope.items() if not isinstance(value, dict)}


def base_of(rope: Any) -> float | None:
    """`rope_theta`: that of full attention, where layer types have their own."""
    base: float | None = (flat_keys(rope) | by_layer_type(rope).get(_FULL, {})).get("rope_theta")
    return base


def sets_of_type(rope: Any, *rope_types: str) -> list[dict[str, Any]]:
    """Those of its sets, or its only one, that have any of these `rope_type`s."""
    sets = map(flat_keys, by_layer_type(rope).values() or [rope])
    return [keys for keys in sets if keys.get("rope_type") in rope_types]


def with_changes(rope: Mapping[str, Any], changes: Mapping[str, Any], layer_types: Collection[str]) -> dict[str, Any]:
    """`rope` is a config's, and `layer_types` are those that its model has.

    Flat keys go to the layers with full attention, since those see the whole context, or to all layers in a model that
    has none. The base also goes to any layer type that shared it: OLMo 3's windows do, and Gemma 3's keep their own.
    """
    current, flat = by_layer_type(rope), flat_keys(changes)
    if not current:
        return _changed_set(rope, flat) | by_layer_type(changes)
    given = {name: flat_keys(each) for name, each in by_layer_type(changes).items()}
    for key, value in flat.items():
        for name in () if key in current else _layer_types_meant(current, key, layer_types):
            given[name] = {key: value} | given.get(name, {})
    # A layer type whose set is null has no rotary positions.
    unset = [name for name in rope if rope[name] is None or (name in current and name in flat)]
    changed = {name: _changed_set(current.get(name, {}), keys) for name, keys in given.items()}
    return {**current, **changed, **dict.fromkeys(unset)}


def _layer_types_meant(current: Mapping[str, Mapping[str, Any]], key: str, layer_types: Collection[str]) -> list[str]:
    if _FULL not in current or _FULL not in layer_types:
        return list(current)
    if key not in _OF_EVERY_ROPE_TYPE:
        return [_FULL]
    return [name for name, each in current.items() if each.get(key) == current[_FULL].get(key)]


def _changed_set(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new `rope_type` leaves behind the keys that only the old one read."""
    was, now = old.get("rope_type", "default"), changes.get("rope_type")
    stale = set[str]()
    if now in _SCALING_KEYS and now != was:
        stale = (_SCALING_KEYS.get(was, set()) - _SCALING_KEYS[now]) | {"type"}
    changed: dict[str, Any] = merged({key: value for key, value in old.items() if key not in stale}, dict(changes))
    return changed


def check_changes(
    rope: Mapping[str, Any], changes: Any, layer_types: Collection[str], has_weights: bool, where: str
) -> None:
    """Refuse changes that are mistaken or ambiguous. `where` is their place in the recipe."""
    if not isinstance(changes, dict):
        raise UserError(f"{where} should be a mapping, such as {{rope_theta: 500000}}.")
    current, flat, given = by_layer_type(rope), flat_keys(changes), by_layer_type(changes)
    for name in given.keys() - current.keys():
        remedy = f"Its layer types are {' and '.join(current)}" if current else "All layers share one set of keys"
        raise UserError(f"{where}.{name} is not a layer type with rotary settings in this model. {remedy}.")
    shared = {key: value for key, value in flat.items() if key not in current}
    if shared and _FULL not in current and any(each != next(iter(current.values())) for each in current.values()):
        raise UserError(
            f"{where} doesn't say which of {' and '.join(current)} it is for, and their rotary settings differ. "
            f"Name one, as in model.config.rope_parameters: {{{next(iter(current))}: {{{next(iter(shared))}: ...}}}}."
        )
    for key in shared.keys() & given.get(_FULL, {}).keys():
        if shared[key] != given[_FULL][key]:
            raise UserError(f"{where} has {key} {shared[key]}, and for {_FULL} {given[_FULL][key]}. Keep one.")
    for keys in (shared, *map(flat_keys, given.values())):
        _check_values(keys, where)
    result = with_changes(rope, changes, layer_types)
    for name, each in (by_layer_type(result) or {"": result}).items():
        if each != current.get(name):
            _check_scaling(each, has_weights, where)


def _check_values(keys: Mapping[str, Any], where: str) -> None:
    for key, value in keys.items():
        meant = None if key in _KEYS else near_miss(key, _KEYS)  # some families have keys of their own
        if meant:
            raise UserError(f"{where} has no {key}. Did you mean {meant}?")
        if key not in _KEYS - {"rope_type", "truncate"} or (value is None and key != "rope_theta"):
            continue
        numbers = value if isinstance(value, list) else [value]
        if not all(type(number) in (int, float) and number > 0 for number in numbers):
            raise UserError(f"{where}.{key} is {value}, and should be a number above 0.")
        if key == "partial_rotary_factor" and value > 1:
            raise UserError(f"{where}.{key} is {value}, and should be at most 1: it is a share of each head.")


def _check_scaling(keys: Mapping[str, Any], has_weights: bool, where: str) -> None:
    """transformers would pass over the first mistake, and fill in the second with the new context."""
    rope_type = keys.get("rope_type", "default")
    if "factor" in keys and rope_type == "default":
        raise UserError(f"{where} has a factor, which needs a rope_type, such as yarn.")
    if has_weights and _ORIGINAL_CONTEXT in _SCALING_KEYS.get(rope_type, ()) and _ORIGINAL_CONTEXT not in keys:
        raise UserError(
            f"{where}: {rope_type} needs {_ORIGINAL_CONTEXT}, the context that the weights were trained on before it."
        )


def changed_sets(rope: Any, other: Any) -> dict[str | None, dict[str, Any]]:
    """Those in which `rope` differs from `other`, by layer type, or under None the one that serves every layer."""
    sets, others = by_layer_type(rope), by_layer_type(other)
    if not sets:
        return {None: flat_keys(rope)}
    return {name: each for name, each in sets.items() if each != others.get(name)}


def is_read_by_rope_type(keys: Mapping[str, Any], key: str) -> bool:
    """Whether `key` is one of those that say how this set scales its positions."""
    return key in ("rope_type", "type") or key in _SCALING_KEYS.get(keys.get("rope_type", "default"), ())
