"""Safetensors files, a part at a time.

The library maps a whole file, whose pages then stay in the process's memory, and writes only tensors that it is given
all at once.
"""

import json
import os
import sys
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.filesystem.descriptors import OpenFile, raise_descriptor_limit

if TYPE_CHECKING:
    import torch

_LENGTH_BYTES = 8
_METADATA = "__metadata__"


class _Entry(NamedTuple):
    dtype: "torch.dtype"
    shape: "torch.Size"
    offset: int


class TensorFile:
    """It stays readable for as long as this is kept, even if it is removed. Its header is parsed on first use."""

    def __init__(self, path: Path) -> None:
        raise_descriptor_limit()  # A checkpoint has a file from each process.
        self._path, self._file = path, OpenFile(path)

    def tensor(self, name: str) -> "torch.Tensor":
        shape = self._entries[name].shape
        return self.elements(name, 0, shape.numel()).view(shape)

    def elements(self, name: str, start: int, stop: int) -> "torch.Tensor":
        """A range of the flattened tensor."""
        import torch

        dtype, shape, offset = self._entries[name]
        values = torch.empty(min(stop, shape.numel()) - start, dtype=dtype)
        self._read_into(_bytes_of(values), offset + start * dtype.itemsize)
        return values

    @cached_property
    def _entries(self) -> dict[str, _Entry]:
        length = int.from_bytes(os.pread(self._file.descriptor, _LENGTH_BYTES, 0), "little")
        header = bytearray(length)
        self._read_into(memoryview(header), _LENGTH_BYTES)
        dtypes, data = _dtypes(), _LENGTH_BYTES + length
        # An export has every process's file open, and they all repeat the same names and shapes.
        return {
            sys.intern(name): _Entry(dtypes[entry["dtype"]], _shape(*entry["shape"]), data + entry["data_offsets"][0])
            for name, entry in json.loads(header).items()
            if name != _METADATA
        }

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:  # One call reads at most 2 GB.
            count = os.preadv(self._file.descriptor, [buffer], offset)
            if not count:
                raise OSError(f"{self._path} is cut short")
            buffer, offset = buffer[count:], offset + count


class TensorFileWriter:
    """Starts a file for tensors with the names, shapes and types of `planned`, which may be on the meta device."""

    def __init__(self, path: Path, planned: Mapping[str, "torch.Tensor"]) -> None:
        dtype_names = {dtype: name for name, dtype in _dtypes().items()}
        entries: dict[str, Any] = {}
        end = 0
        for name in sorted(planned, key=lambda name: (-planned[name].itemsize, name)):  # which keeps each aligned
            tensor = planned[name]
            offsets = [end, end + tensor.nbytes]
            entries[name] = {"dtype": dtype_names[tensor.dtype], "shape": [*tensor.shape], "data_offsets": offsets}
            end += tensor.nbytes
        header = json.dumps({_METADATA: {"format": "pt"}} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % _LENGTH_BYTES)
        path.write_bytes(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        self._path = path
        self._offsets = {name: _LENGTH_BYTES + len(header) + each["data_offsets"][0] for name, each in entries.items()}

    def write(self, name: str, tensor: "torch.Tensor") -> None:
        """Each planned tensor once, in any order."""
        with self._path.open("r+b") as file:
            file.seek(self._offsets[name])
            file.write(_bytes_of(tensor.contiguous()))


def _bytes_of(tensor: "torch.Tensor") -> memoryview:
    import torch

    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _dtypes() -> Mapping[str, Any]:
    from safetensors.torch import _TYPES

    return _TYPES


@cache
def _shape(*sizes: int) -> "torch.Size":
    import torch

    return torch.Size(sizes)
