"""From a recipe's `model` to a transformers config. Only the functions that need transformers import it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pipeline.errors import UserError
from pipeline.ingest.tokenizer import load_tokenizer
from pipeline.ingest.tokenizer_cache import named_tokenizer
from pipeline.model.architectures import BUILT_IN, Architecture, Shape, find_architecture
from pipeline.model.location import ORIGIN_MARK, locate, reporting_failures
from pipeline.recipe import ModelSettings, Recipe
from pipeline.recipe.schema.model import CONFIG_KEYS, SHAPE_KEYS


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    values: Mapping[str, Any]
    """The fields of its `config.json`."""

    @cached_property
    def shape(self) -> Shape:
        return self.architecture.shape(self.values)

    @property
    def settings(self) -> dict[str, Any]:
        """By recipe key."""
        return self.architecture.to_settings(self.values)

    def changed(self, **settings: Any) -> Self:
        """With other values for those of these recipe keys that apply."""
        return replace(
            self, values={**self.values, **self.architecture.to_config(self.settings | settings, self.values)}
        )

    def to_transformers(self) -> Any:
        """A new config object each time, since a model keeps the one that it is given, and changes it."""
        from transformers import AutoConfig
        from transformers.activations import ACT2FN
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

        if (activation := self.settings.get("activation_function", "silu")) not in ACT2FN:
            raise UserError(f"model.activation_function {activation!r} is not one of {', '.join(ACT2FN)}.")
        kind = self.architecture.model_type
        return AutoConfig.for_model(kind, **self.values, architectures=[CLASSES[kind]], dtype="float32")


def build_config(
    settings: ModelSettings, block_size: int, vocab_size: int, start_id: int, inherited: Mapping[str, Any] | None = None
) -> ModelConfig:
    """`vocab_size` and `start_id` are the tokenizer's. `inherited` is `init_from`'s config, which sets the shape."""
    architecture = _architecture(settings, inherited)
    values = settings.model_dump(include=set(CONFIG_KEYS))
    for key in CONFIG_KEYS:
        if key not in architecture.fields and values[key] != ModelSettings.model_fields[key].default:
            raise UserError(f"model.{key} doesn't apply to the {architecture.model_type} architecture. Leave it out.")
    if inherited is not None:
        values |= _inherited_shape(settings, block_size, vocab_size, architecture, inherited)
    elif settings.vocab_size in (None, vocab_size):
        values |= {"n_positions": settings.n_positions or block_size, "vocab_size": vocab_size}
    else:
        raise UserError(
            f"model.vocab_size is {settings.vocab_size}, but the tokenizer has {vocab_size} tokens. "
            "Leave it out: the loss pads the vocabulary by itself."
        )
    values["activation_function"] = _canonical(values["activation_function"])
    # Each config has default ids of its own, such as GPT-2's 50256, whatever the vocabulary.
    ids = {"bos_token_id": start_id, "eos_token_id": start_id, ORIGIN_MARK: True}
    return ModelConfig(architecture, architecture.to_config(values, inherited or {}) | ids)


def read_config(name: str | Path) -> dict[str, Any]:
    """The config of a model to start from, with every field filled in."""
    from transformers import AutoConfig

    with reporting_failures(name):
        config: dict[str, Any] = AutoConfig.from_pretrained(locate(name, verify=False).files).to_dict()
    return config


def check_tokenizer_fits(recipe: Recipe, name: str, vocab_size: int) -> None:
    """Pretrained weights only make sense with ids that mean what they meant then."""
    files, data = locate(name, verify=False).files, recipe.data
    has_own = not Path(files).is_dir() or any(Path(files).glob("tokenizer*")) or (Path(files) / "vocab.json").exists()
    remedy = f"Set data.tokenizer={files}." if has_own else "Name the tokenizer that it was trained with."
    if isinstance(data.tokenizer, str):
        tokenizer = named_tokenizer(data.tokenizer, data.cache_dir, data.start_token)
        ids = tokenizer.pretrained.get_vocab()
        old_ids = load_tokenizer(files).pretrained.get_vocab() if has_own else ids
        if old_ids.items() <= ids.items():
            if recipe.model.grow or (old_ids == ids and tokenizer.vocab_size <= vocab_size):
                return
            remedy = "If it is that tokenizer with tokens added, set model.grow=true."
    raise UserError(
        f"data.tokenizer is not the tokenizer of model.init_from {name}, which has {vocab_size:,} ids. {remedy}"
    )


def _architecture(settings: ModelSettings, inherited: Mapping[str, Any] | None) -> Architecture:
    named = find_architecture(settings.architecture)
    if inherited is None:
        return named
    kind = inherited.get("model_type")
    if inherited.get("add_cross_attention") or kind not in (named.model_type, *BUILT_IN):
        raise UserError(
            f"model.init_from: {settings.init_from} is a {kind} model, and only {', '.join(BUILT_IN)} are built in. "
            "docs/extending.md shows how to add an architecture."
        )
    if kind != named.model_type and "architecture" in settings.model_fields_set:
        raise _contradiction(settings, "architecture", kind)
    return named if kind == named.model_type else BUILT_IN[kind]


def _inherited_shape(
    settings: ModelSettings, block_size: int, vocab_size: int, architecture: Architecture, inherited: Mapping[str, Any]
) -> dict[str, Any]:
    shape = {key: value for key, value in architecture.to_settings(inherited).items() if key in SHAPE_KEYS}
    if settings.grow:
        shape["vocab_size"] = max(shape["vocab_size"], vocab_size)
        shape["n_positions"] = max(shape["n_positions"], settings.n_positions or block_size)
        if settings.rope_theta:  # the usual way to make room for a longer context, and it changes no shape
            shape["rope_theta"] = settings.rope_theta
    for key in sorted(settings.model_fields_set & shape.keys()):
        if (wanted := getattr(settings, key)) is not None and _canonical(wanted) != _canonical(shape[key]):
            raise _contradiction(settings, key, shape[key])
    if block_size > shape["n_positions"]:
        raise UserError(
            f"data.block_size {block_size} is more than the {shape['n_positions']} positions of {settings.init_from}. "
            "Lower it, or set model.grow=true."
        )
    return shape


def _contradiction(settings: ModelSettings, key: str, inherited: Any) -> UserError:
    grows = key == "n_positions" and (settings.n_positions or 0) > inherited
    return UserError(
        f"model.{key} is {getattr(settings, key)}, but model.init_from {settings.init_from} has {inherited}. "
        f"Match it, or {'set model.grow=true' if grows else 'leave it out'}."
    )


def _canonical(value: Any) -> Any:
    """`gelu_pytorch_tanh` is `gelu_new` in one kernel."""
    return "gelu_pytorch_tanh" if value == "gelu_new" else value
