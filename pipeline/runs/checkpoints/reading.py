"""Reads any part of any of a checkpoint's tensors, whichever files hold it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UserError
from pipeline.runs.checkpoints.layout import WHOLE, Layout, PlacedRanges
from pipeline.runs.checkpoints.tensor_file import TensorFile
from pipeline.runtime.mesh import FlatPlacement

if TYPE_CHECKING:
    import torch

WEIGHTS, BUFFER = "weights", "buffer"


class TensorReader:
    """It opens only the files that it needs, and keeps nothing that it has read."""

    def __init__(
        self, folder: Path, files: Sequence[str], layouts: Sequence[Layout], open_files: Mapping[str, TensorFile]
    ) -> None:
        self._folder, self._files = folder, files
        self._open = dict(open_files)
        self._layouts: dict[str, dict[str, Layout]] = defaultdict(dict)
        for layout in layouts:
            for kind, _, parameter in (name.rpartition("/") for name in layout.tensors):
                self._layouts[parameter][kind] = layout

    def kinds(self, parameter: str) -> list[str]:
        return list(self._layouts[parameter])

    def weights(self, parameter: str) -> "torch.Tensor":
        return self.tensor(WEIGHTS, parameter)

    def buffers(self) -> dict[str, "torch.Tensor"]:
        """By name, those that differ from a new model's."""
        return {name: self.tensor(BUFFER, name) for name, kinds in self._layouts.items() if BUFFER in kinds}

    def tensor(self, kind: str, parameter: str) -> "torch.Tensor":
        layout = self._layout(kind, parameter)
        if layout.shape is None:
            return self._file(layout.placements[0].ranges[0].file).tensor(f"{kind}/{parameter}")
        return self.elements(kind, parameter, 0, math.prod(layout.shape)).view(layout.shape)

    def elements(
        self, kind: str, parameter: str, start: int, stop: int, placement: FlatPlacement = WHOLE
    ) -> "torch.Tensor":
        """A range of the flattened tensor, or of one placement's elements."""
        stored = self._layout(kind, parameter).placements
        alike = [(WHOLE, each) for each in stored if each.placement == placement]
        if alike:
            return self._range(kind, parameter, start, stop, alike)
        first, last = placement.index_in_whole(start), placement.index_in_whole(stop - 1) + 1
        around = self._range(kind, parameter, first, last, [(each.placement, each) for each in stored])
        return placement.take(around, start, stop, first)

    def _range(
        self, kind: str, parameter: str, start: int, stop: int, sources: list[tuple[FlatPlacement, PlacedRanges]]
    ) -> "torch.Tensor":
        """Each source comes with where its elements lie among those that `start` and `stop` count."""
        whole, found = None, 0
        for placement, source in sources:
            for stored, begin, end in source.overlapping(placement.count_before(start), placement.count_before(stop)):
                file = self._file(stored.file)
                values = file.elements(f"{kind}/{parameter}", begin - stored.start, end - stored.start)
                if len(values) == stop - start:
                    return values
                whole = values.new_empty(stop - start) if whole is None else whole
                placement.put(whole, values, begin, start)
                found += len(values)
        if whole is None or found != stop - start:
            raise self._lacks(kind, parameter)
        return whole

    def _layout(self, kind: str, parameter: str) -> Layout:
        if kind not in self._layouts[parameter]:
            raise self._lacks(kind, parameter)
        return self._layouts[parameter][kind]

    def _lacks(self, kind: str, parameter: str) -> UserError:
        return UserError(f"{self._folder} is not a checkpoint of this model: it lacks some of {kind}/{parameter}.")

    def _file(self, index: int) -> TensorFile:
        name = self._files[index]
        if name not in self._open:
            self._open[name] = TensorFile(self._folder / name)
        return self._open[name]
