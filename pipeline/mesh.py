"""How a launch's processes are arranged. No torch."""

import math
from dataclasses import dataclass
from typing import Literal

from pipeline.processes import Processes

Dimension = Literal["replicate", "shard", "sequence", "tensor"]
DIMENSIONS: tuple[Dimension, ...] = ("replicate", "shard", "sequence", "tensor")


@dataclass(frozen=True)
class Mesh:
    """A grid of processes, numbered so that neighbours along the last dimension are on one node."""

    rank: int = 0
    replicate: int = 1
    """These hold the same weights, and read different blocks."""
    shard: int = 1
    """These split the optimizer's state between them, and read different blocks."""
    sequence: int = 1
    """These read different parts of the same blocks."""
    tensor: int = 1
    """These split each matmul between them, and read the same tokens."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self, dimension) for dimension in DIMENSIONS)

    @property
    def data(self) -> Processes:
        """This process's place among those that read different blocks."""
        return self.along("replicate", "shard")

    def along(self, *dimensions: Dimension) -> Processes:
        """This process's place among those that differ from it only in these."""
        rank, count = 0, 1
        for index, size in enumerate(self.sizes):
            if DIMENSIONS[index] in dimensions:
                rank, count = rank * size + self.rank // math.prod(self.sizes[index + 1 :]) % size, count * size
        return Processes(rank, count)
