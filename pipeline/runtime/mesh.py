"""How a launch's processes are arranged. No torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pipeline.runtime.processes import Processes

Dimension = Literal["replicate", "shard", "sequence", "tensor"]
DIMENSIONS: tuple[Dimension, ...] = ("replicate", "shard", "sequence", "tensor")


@dataclass(frozen=True)
class Mesh:
    """A grid of processes, numbered so that neighbours along the last dimension are on one node."""

    rank: int = 0
    replicate: int = 1
    """These hold the same weights, and read different blocks."""
    shard: int = 1
    """These shard the optimizer's state between them, and read different blocks."""
    sequence: int = 1
    """These shard the optimizer's state too, and read different parts of the same blocks."""
    tensor: int = 1
    """These shard each matmul between them, and read the same tokens."""
    expert: int = 1
    """No dimension of its own: of the processes along `shard` and `sequence`, so many neighbours split the experts."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self, dimension) for dimension in DIMENSIONS)

    @property
    def data(self) -> Processes:
        """This process's rank among those that read different blocks."""
        return self.along("replicate", "shard")

    @property
    def splits_model(self) -> bool:
        """Whether a process needs others for a forward pass, even once it has gathered its weights."""
        return self.sequence * self.tensor * self.expert > 1

    @property
    def along_experts(self) -> Processes:
        """This process's rank among those that between them have every expert once."""
        return Processes(self.along("shard", "sequence").rank % self.expert, self.expert)

    @property
    def expert_holders(self) -> Processes:
        """This process's rank among those of its replica that are given the same experts."""
        shards = self.along("shard", "sequence")
        return Processes(shards.rank // self.expert, shards.count // self.expert)

    def along(self, *dimensions: Dimension) -> Processes:
        """This process's rank among those that differ from it only in these."""
        rank, count = 0, 1
        for index, size in enumerate(self.sizes):
            if DIMENSIONS[index] in dimensions:
                rank, count = rank * size + self.rank // math.prod(self.sizes[index + 1 :]) % size, count * size
        return Processes(rank, count)


class FlatPlacement(NamedTuple):
    """Of every `period` elements of a flattened parameter, those from `first` up to `last`. By default all."""

    period: int = 1
    first: int = 0
    last: int = 1

    def index_in_whole(self, index: int) -> int:
        """Where one of the shard's elements is in the whole."""
        row, column = divmod(index, self.last - self.first)
        return row * self.period + self.first + column

    def count_before(self, index_in_whole: int) -> int:
        """How many of the shard's elements come before this element of the whole."""
        row, column = divmod(index_in_whole, self.period)
        return row * (self.last - self.first) + min(max(column, self.first), self.last) - self.first

    def take(self, whole: Any, start: int, stop: int, offset: int = 0) -> Any:
        """The shard's elements `start` to `stop`, from a flat tensor that has the whole's from `offset` on."""
        if self.last - self.first == self.period:
            return whole[start - offset : stop - offset]
        values = whole.new_empty(stop - start)
        for there, here in self._views(whole, values, start, offset):
            here.copy_(there)
        return values

    def put(self, whole: Any, values: Any, start: int, offset: int = 0) -> None:
        """The reverse of `take`."""
        for there, here in self._views(whole, values, start, offset):
            there.copy_(here)

    def _views(self, whole: Any, values: Any, start: int, offset: int) -> Iterator[tuple[Any, Any]]:
        """The same elements of each: the rest of a period, whole periods, and the start of one."""
        width, done = self.last - self.first, 0
        while left := len(values) - done:
            column = (start + done) % width
            rows, length = 1 if column else max(1, left // width), min(width - column, left)
            there = whole[self.index_in_whole(start + done) - offset :].as_strided((rows, length), (self.period, 1))
            yield there, values[done : done + rows * length].view(rows, length)
            done += rows * length
