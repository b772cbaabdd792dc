"""Which keys of `model.config`, or of a stage's `config`, make no difference to the model.

Each key is left out in turn, and the two configs are compared on the proxy model. Equal logits alone would prove
little, since a key may act only in training or on rare values. So a key is unused if the model reads no field that it
changes. Rotary settings and attention windows are always read, and those are judged by the logits.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from pipeline.errors import UserError
from pipeline.model import balancing, rotary
from pipeline.model.config import ModelConfig
from pipeline.model.families import WINDOWS
from pipeline.model.introspection import routers
from pipeline.model.probe import proxy_model, quietly
from pipeline.model.weights import parameter_shapes

KeyPath = tuple[str, ...]

_TOKENS = 12
# These are for generation, which the model's forward pass has no part in.
_READ_ELSEWHERE = {"bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "max_position_embeddings"}
# These read every field, to copy, check or measure a config.
_NOT_THE_MODEL = ("pipeline.", "huggingface_hub.", "transformers.configuration_utils", "dataclasses", "copy")
_WINDOW_FIELDS = {*WINDOWS, "use_sliding_window"}


def unused_keys(
    keys: Mapping[str, Any], build: Callable[[dict[str, Any]], ModelConfig], has_weights: bool
) -> dict[str, str]:
    """By dotted name, why each of `keys` has no effect. `build` makes the config that has the keys given to it.

    A key that only repeats the value which the model would have anyway is not among them.
    """
    unused = {}
    config = build(dict(keys))
    for path in _paths(keys):
        try:
            reason = _why_unused(config, build(_without(keys, path)), path, keys[path[0]], has_weights)
        except UserError:  # the model can't do without it
            reason = None
        if reason:
            unused[".".join(path)] = reason
    return unused


def uses_rotary_base(config: ModelConfig) -> bool:
    """Whether another `model.rope_theta` would change its logits. Falcon with ALiBi, for one, has a base and no use."""
    return _differ(config, config.changed(rope_theta=2 * (config.settings["rope_theta"] or 1.0)))


def _paths(keys: Mapping[str, Any]) -> Iterator[KeyPath]:
    for name, value in keys.items():
        if name != "rope_parameters" or not isinstance(value, dict):
            yield (name,)
            continue
        for key, inner in value.items():
            yield from ((name, key, each) for each in inner) if isinstance(inner, dict) else [(name, key)]


def _without(keys: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
    rest = {name: value for name, value in keys.items() if name != path[0]}
    inner = _without(keys[path[0]], path[1:]) if path[1:] else None
    return rest | {path[0]: inner} if inner else rest


def _why_unused(config: ModelConfig, without: ModelConfig, path: KeyPath, value: Any, has_weights: bool) -> str | None:
    family, field = config.family.model_type, config.family.canonical(path[0])
    fields, other_fields = vars(config.to_transformers()), vars(without.to_transformers())
    changed = {name for name in fields | other_fields if fields.get(name) != other_fields.get(name)}
    if field in ("dtype", "torch_dtype"):
        return "the weights are always fp32, and train.precision says how they are computed"
    if not changed:
        is_overruled = isinstance(value, int | float) and fields.get(field, value) != value
        return f"{family}'s config replaces it with {fields[field]}, given its other keys" if is_overruled else None
    if parameter_shapes(config) != parameter_shapes(without) or changed & _READ_ELSEWHERE:
        return None
    if changed == {"rope_parameters"}:
        has_effect = _rotary_key_has_effect(config, without, path[-1])
        return None if has_effect else f"no layer of this {family} has rotary positions that depend on it"
    if changed <= _WINDOW_FIELDS:
        has_effect = _differ(config, without) or _differ(config, config.with_windows(2, if_within=range(3, 2**62)))
        return None if has_effect else f"no layer of this {family} attends within a window"
    if field in balancing.KEYS:
        is_obeyed = config.balancing != without.balancing or (value == 0 and routers(config.meta_model))
        return None if is_obeyed else balancing.why_unused(config.meta_model, field)
    if changed & (_fields_read(config, has_weights) | _fields_read(without, has_weights)):
        return None
    return f"transformers' {family} never reads it{' once it has weights' if has_weights else ''}"


def _rotary_key_has_effect(config: ModelConfig, without: ModelConfig, key: str) -> bool:
    """A few tokens may not show how positions are scaled. For such a key it is enough that some layer uses its set."""
    for name, keys in rotary.changed_sets(config.rotary_settings[0], without.rotary_settings[0]).items():
        if rotary.is_read_by_rope_type(keys, key) or (key == "partial_rotary_factor" and keys.get(key) == 1):
            doubled = {"rope_theta": 2 * keys["rope_theta"]}
            if _differ(config, config.with_own_keys({"rope_parameters": {name: doubled} if name else doubled})):
                return True
    return _differ(config, without)


@lru_cache(maxsize=64)
def _differ(one: ModelConfig, other: ModelConfig) -> bool:
    """Whether their proxy models, which have the same weights, give other logits."""
    with torch.no_grad():
        return not torch.equal(_proxy_logits(one), _proxy_logits(other))


def _proxy_logits(config: ModelConfig) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    with config.refusing_failures(), quietly(), torch.random.fork_rng([]):
        model = proxy_model(config, generator)
        length = min(_TOKENS, config.shape.n_positions or _TOKENS)
        ids = torch.randint(len(model.get_input_embeddings().weight), (1, length), generator=generator)
        return model(input_ids=ids, use_cache=False).logits


@lru_cache(maxsize=16)
def _fields_read(config: ModelConfig, has_weights: bool) -> set[str]:
    """By the model's own code: as it is built, in a forward pass and, for new weights, as it draws them."""
    with config.refusing_failures(), quietly(), _recording_reads(config.family.config_class) as read:
        _proxy_logits(config)
        if not has_weights:
            with torch.device("meta"):
                config.family.model_class(config.shallow.to_transformers()).initialize_weights()
    return {config.family.canonical(name) for name in read}


@contextmanager
def _recording_reads(config_class: Any) -> Iterator[set[str]]:
    """The attributes that are read from configs of this class, other than by their own methods or by this package."""
    read: set[str] = set()
    own = vars(config_class).get("__getattribute__")
    inherited = config_class.__getattribute__

    def recording(config: Any, name: str) -> Any:
        caller = sys._getframe(1)
        if not caller.f_globals.get("__name__", "").startswith(_NOT_THE_MODEL):
            is_method = caller.f_locals.get("self") is config
            is_property = isinstance(getattr(config_class, caller.f_code.co_name, None), property)
            if is_property or not is_method:
                read.add(name)
        return inherited(config, name)

    config_class.__getattribute__ = recording
    try:
        yield read
    finally:
        del config_class.__getattribute__
        if own:
            config_class.__getattribute__ = own
