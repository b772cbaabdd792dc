"""State of any shape, such as a callback's, as JSON and tensors. Nothing in a checkpoint is a pickle."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.runs.checkpoints.reading import TensorReader


def pack(state: Any) -> tuple[str, dict[str, torch.Tensor]]:
    """Raises `TypeError` for anything but numbers, text, None, tensors, and lists, tuples and dicts of those."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.ndim:
            return {"scalar": [value.item(), str(value.dtype).removeprefix("torch."), value.is_cpu]}
        if isinstance(value, torch.Tensor):
            tensors[f"extra/{len(tensors)}"] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": [str(len(tensors) - 1), value.is_cpu]}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if value is None or isinstance(value, int | float | str | np.generic):
            return value.item() if isinstance(value, np.generic) else value
        raise TypeError(f"a {type(value).__name__}")

    return json.dumps(encode(state)), tensors


def unpack(packed: str, reader: TensorReader, device: torch.device, only: str, keep_on_cpu: bool = False) -> Any:
    """The item `only` of the dict that was packed, or `{}`. `keep_on_cpu` leaves there the tensors that were there."""

    def decode(tagged: Any) -> Any:
        if not isinstance(tagged, dict):
            return tagged
        [(kind, value)] = tagged.items()
        place = "cpu" if kind in ("scalar", "tensor") and keep_on_cpu and value[-1] else device
        if kind == "scalar":
            return torch.tensor(value[0], dtype=getattr(torch, value[1]), device=place)
        if kind == "tensor":
            return reader.tensor("extra", value[0]).to(place, copy=True)
        if kind == "dict":
            return {decode(key): decode(item) for key, item in value}
        return (list if kind == "list" else tuple)(map(decode, value))

    return decode(dict(json.loads(packed).get("dict", ())).get(only, {"dict": []}))
