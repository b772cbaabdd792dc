"""Models whose parameters stay on the disk. Each is read when something uses it, and is not kept.

transformers still decides what a published model's files mean. Its own loader renames, fuses and dequantises them, but
is given only the few stored tensors that make up one parameter at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from pipeline.runtime.devices import release_freed_memory


class UnreadTensor(torch.Tensor):
    """It has the shape and type of `like`, and is on the CPU. Every operation on it calls `read` for its values."""

    read: Callable[[], torch.Tensor]

    def __new__(cls, like: torch.Tensor, read: Callable[[], torch.Tensor]) -> "UnreadTensor":
        tensor = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=torch.device("cpu"))
        tensor.read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # as `Parameter` and `state_dict` do
            return cls(args[0], args[0].read)
        args, kwargs = tree_map_only(cls, values_of, (args, kwargs or {}))
        return function(*args, **kwargs)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, UnreadTensor):
        return tensor.detach()
    release_freed_memory()
    return tensor.read()


@contextmanager
def leaving_parameters_unread() -> Iterator[None]:
    """Within it, `from_pretrained` gives a model of `UnreadTensor`s in fp32, and its usual report. Buffers are read.

    transformers 5.27 has no option for that, so this stands in for the one step of it that opens the weights' files.
    """
    stock = vars(PreTrainedModel)["_load_pretrained_model"]
    PreTrainedModel._load_pretrained_model = staticmethod(_load_unread)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = stock


def _load_unread(
    model: Any, state_dict: Any, files: Sequence[str], load_config: Any, *others: Any, **options: Any
) -> Any:
    converter = _Converter(model, load_config)
    stored = {key: tensor for file in files for key, tensor in _stored_tensors(file).items()}
    _, report = converter.convert({})
    for group in converter.groups(stored):
        made, found = converter.outline(group)
        report.missing_keys &= found.missing_keys
        report.unexpected_keys |= found.unexpected_keys
        report.mismatched_keys |= found.mismatched_keys
        report.conversion_errors |= found.conversion_errors
        for name, like in made.items():
            _put(model, name, UnreadTensor(like, partial(converter.read, group, name)))
    return report, None


def _put(model: torch.nn.Module, name: str, unread: UnreadTensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    value: Any = unread.read() if leaf in module._buffers else torch.nn.Parameter(unread, unread.is_floating_point())
    value._is_hf_initialized = True  # or transformers would draw new values for it
    setattr(module, leaf, value)


class _Converter:
    """Runs transformers' loader on a copy of the model, which it leaves empty again."""

    def __init__(self, model: Any, load_config: Any) -> None:
        self._model, self._load_config = deepcopy(model), load_config
        self._empty = self._model.state_dict(keep_vars=True)

    def groups(self, stored: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """The stored tensors that are converted together, such as those of one layer's experts."""
        transforms, prefix = self._load_config.weight_mapping or [], self._model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        groups: dict[str | None, dict[str, torch.Tensor]] = defaultdict(dict)
        for key in sorted(stored, key=dot_natural_key):
            renamed, _ = rename_source_key(key, renamings, converters, prefix, self._empty)
            target = next((name for name in (renamed, key) if name in self._empty), None)
            groups[target][key] = stored[key]
        return list(groups.values())

    def outline(self, group: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], Any]:
        """As `convert`, for the shapes alone. It reads nothing, unless a conversion needs the values."""
        shapes = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in group.items()}
        made, report = self.convert(shapes, "meta")
        return self.convert(group) if report.conversion_errors else (made, report)

    def read(self, group: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
        made, report = self.convert(group)
        if report.conversion_errors:  # such as too little memory, which the loader catches
            raise RuntimeError("\n".join(report.conversion_errors.values()))
        return made[name]

    def convert(self, group: Mapping[str, torch.Tensor], device: str = "cpu") -> tuple[dict[str, torch.Tensor], Any]:
        """The model's tensors that `group` makes, by name, and the loader's report."""
        load_config = replace(self._load_config, device_map={"": device})
        report, _ = convert_and_load_state_dict_in_model(
            model=self._model, state_dict=dict(group), load_config=load_config
        )
        made = {}
        for name in self._empty.keys() - report.missing_keys - {name for name, *_ in report.mismatched_keys}:
            path, _, leaf = name.rpartition(".")
            tensor = getattr(self._model.get_submodule(path), leaf).detach()
            made[name] = tensor.float() if tensor.is_floating_point() else tensor  # Dequantising may give 16 bits.
            setattr(self._model.get_submodule(path), leaf, self._empty[name])
        return made, report


def _stored_tensors(file: str) -> Mapping[str, torch.Tensor]:
    """The file is mapped anew for each read, since the pages of a mapping stay in the process until it ends."""
    if file.endswith(".safetensors"):
        read = _read_safetensor
    elif is_zipfile(file):
        read = _read_pickled
    else:  # torch's format before 1.6, which can only be read whole
        return load_state_dict(file)
    return {key: UnreadTensor(like, partial(read, file, key)) for key, like in load_state_dict(file).items()}


def _read_safetensor(file: str, key: str) -> torch.Tensor:
    with safe_open(file, "pt") as opened:
        tensor: torch.Tensor = opened.get_tensor(key)
    return tensor


def _read_pickled(file: str, key: str) -> torch.Tensor:
    return load_state_dict(file)[key]
