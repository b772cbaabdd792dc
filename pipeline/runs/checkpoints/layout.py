"""Which of a checkpoint's files hold which elements of each tensor.

Every layer is sharded in the same way, so tensors share a few layouts. The list of them grows with the number of
tensors plus the number of processes, and not with their product.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipeline.data.state import Stored
from pipeline.runtime.mesh import FlatPlacement

WHOLE = FlatPlacement()


class FileContents(Stored):
    """What one process wrote."""

    tensors: list[str]
    ranges: dict[str, tuple[int, int]] = {}
    """For each parameter that this file has only a part of: the first element, and one past the last."""
    shapes: dict[str, list[int]] = {}
    """Of the parameters whose first part is in this file."""
    cuts: dict[str, FlatPlacement] = {}
    """The placement of each parameter that has another than `WHOLE`."""


class StoredRange(NamedTuple):
    """Elements `start` to `stop` of a placement."""

    start: int
    stop: int | None
    """None if the file has the whole tensor, in its own shape."""
    file: int
    """An index into the manifest's `shards`."""


class PlacedRanges(Stored):
    placement: FlatPlacement
    ranges: list[StoredRange]
    """In order."""

    def overlapping(self, start: int, stop: int) -> Iterator[tuple[StoredRange, int, int]]:
        """Each range that has some of the placement's elements `start` to `stop`, and which of those it has."""
        first = max(0, bisect_right(self.ranges, start, key=lambda stored: stored.start) - 1)
        for index in range(first, len(self.ranges)):
            stored = self.ranges[index]
            if stored.start >= stop:
                return
            begin, end = max(start, stored.start), stop if stored.stop is None else min(stop, stored.stop)
            if begin < end:
                yield stored, begin, end


class Layout(Stored):
    tensors: list[str]
    shape: tuple[int, ...] | None
    """None if one file has each of these tensors whole."""
    placements: list[PlacedRanges]


def layouts_of(files: Iterable[FileContents]) -> list[Layout]:
    Piece = tuple[FlatPlacement, StoredRange]
    pieces: dict[str, list[Piece]] = defaultdict(list)
    shapes: dict[str, tuple[int, ...]] = {}
    for index, file in enumerate(files):
        shapes |= {parameter: tuple(shape) for parameter, shape in file.shapes.items()}
        distinct: dict[object, Piece] = {}
        for name in file.tensors:
            parameter = name.rpartition("/")[2]
            placement, bounds = file.cuts.get(parameter, WHOLE), file.ranges.get(parameter, (0, None))
            if (placement, bounds) not in distinct:
                distinct[placement, bounds] = placement, StoredRange(bounds[0], bounds[1], index)
            pieces[name].append(distinct[placement, bounds])

    alike: dict[tuple[tuple[int, ...] | None, tuple[Piece, ...]], list[str]] = defaultdict(list)
    for name in list(pieces):
        alike[shapes.get(name.rpartition("/")[2]), tuple(pieces.pop(name))].append(name)
    return [
        Layout(tensors=names, shape=shape, placements=_by_placement(each)) for (shape, each), names in alike.items()
    ]


def _by_placement(pieces: Iterable[tuple[FlatPlacement, StoredRange]]) -> list[PlacedRanges]:
    ranges: dict[FlatPlacement, list[StoredRange]] = defaultdict(list)
    for placement, stored in sorted(pieces):
        ranges[placement].append(stored)
    return [PlacedRanges(placement=placement, ranges=each) for placement, each in ranges.items()]
