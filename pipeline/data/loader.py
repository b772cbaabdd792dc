"""Blocks to tensors on the device, read one step ahead."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from pipeline.data.collator import shift
from pipeline.data.fim import FillInTheMiddle
from pipeline.data.order import Block, BlockOrder
from pipeline.runtime.processes import Processes
from pipeline.store import marks
from pipeline.store.marks import IGNORED
from pipeline.store.tokens import Tokens

# An H100 takes about 460 blocks a second of GPT-2 124M. A block is two reads, or three with opening its shard, so at
# 10 ms each that is 14 in flight. The rest is room for faster GPUs and slower days.
_READERS = 64
# Reads from the page cache take a twentieth of this, and handing them to threads would only slow them.
_SLOW_READ_SECONDS = 2e-4
# An order finds this many blocks in about the time that it takes for one.
_BLOCKS_FOUND_AT_ONCE = 256


class Batch(NamedTuple):
    """All are int64, and all but `sources` and `padding` are `[rows, block_size]`."""

    input_ids: torch.Tensor
    labels: torch.Tensor
    """Already shifted. -100 where there is nothing to predict."""
    positions: torch.Tensor
    """Counted from each document's start, and from each row's."""
    sources: torch.Tensor
    """`[rows]`: each row's place among the stage's sources. Rows without labels have 0."""
    padding: torch.Tensor
    """`[rows]`: how many of each row's last inputs only fill it up. Rows without labels have 0."""

    @classmethod
    def blank(cls, rows: int, block_size: int, device: torch.device) -> "Batch":
        """It has no labels, so it adds nothing to a loss or a gradient."""
        zeros, places = (
            torch.zeros(rows, block_size, dtype=torch.long, device=device),
            torch.arange(block_size, device=device),
        )
        return cls(zeros, zeros + IGNORED, zeros + places, zeros[:, 0], zeros[:, 0])


@dataclass(frozen=True)
class Loader:
    """Reads this process's share of some blocks, as micro-batches of one shape.

    Every process gets the same number of micro-batches, since ZeRO communicates in each. Rows that are left over
    have no labels, so they add nothing to the loss or its gradient.
    """

    block_size: int
    micro_batch_size: int
    processes: Processes
    device: torch.device
    mask_documents: bool = True
    """Without it only conversations count as documents, and any other row's positions run straight through."""

    def with_block_size(self, block_size: int) -> "Loader":
        """Its micro-batches have about as many tokens."""
        rows = max(1, self.micro_batch_size * self.block_size // block_size)
        return replace(self, block_size=block_size, micro_batch_size=rows)

    def passes(self, blocks: int) -> int:
        """Micro-batches in each process, for `blocks` over all of them."""
        return -(-blocks // (self.processes.count * self.micro_batch_size))

    def steps(self, order: BlockOrder, positions: range, fim: FillInTheMiddle | None = None) -> Iterator[list[Batch]]:
        """One step's micro-batches for each position in `positions`, whose own step is the batch in blocks."""
        blocks, share = positions.step, self.processes.share(positions.step)
        places = _blocks_by_step(order, positions, share)

        def read(start: int, readers: ThreadPoolExecutor) -> Batch:
            return self._read(next(places), self.passes(blocks), readers, fim, range(start, start + blocks)[share])

        return map(self._split, _one_ahead(read, positions))

    def once(self, stream: Tokens, offsets: Sequence[int]) -> Iterator[Batch]:
        """Micro-batches that hold each of the blocks at `offsets` in exactly one process."""
        mine, size = offsets[self.processes.share(len(offsets))], self.micro_batch_size

        def read(index: int, readers: ThreadPoolExecutor) -> Batch:
            return self._read(
                [Block(0, stream, offset) for offset in mine[index * size : (index + 1) * size]], 1, readers
            )

        return (self._split(batch)[0] for batch in _one_ahead(read, range(self.passes(len(offsets)))))

    def _read(
        self,
        places: list[Block],
        passes: int,
        readers: ThreadPoolExecutor,
        fim: FillInTheMiddle | None = None,
        in_order: Sequence[int] = (),
    ) -> Batch:
        """`fim` needs the blocks' positions `in_order`."""
        blocks = np.full((passes * self.micro_batch_size, self.block_size + 1), marks.UNLABELLED, marks.DTYPE)
        isolated = [self.mask_documents or place.tokens.is_masked for place in places]
        has_fim = [fim is not None and fim.applies_to(place) for place in places]
        stored: dict[int, np.ndarray] = {}

        def read_rows(rows: Iterable[int]) -> None:
            for row in rows:
                _, stream, offset = places[row]
                read = stream.read_marked if isolated[row] or has_fim[row] else stream.read_stored
                stored[row] = read(offset, min(offset + self.block_size + 1, len(stream)))

        began = time.perf_counter()
        for row in range(len(places)):
            if time.perf_counter() - began > (row + 10) * _SLOW_READ_SECONDS:
                left = range(row, len(places))
                list(readers.map(read_rows, [left[first::_READERS] for first in range(min(_READERS, len(left)))]))
                break
            read_rows([row])
        padding = np.zeros(len(blocks), np.int64)
        for row, block in stored.items():  # Not in the readers, which would only take turns with the trainer's thread.
            tokens = fim.rearrange(block, places[row], in_order[row]) if fim and has_fim[row] else block
            blocks[row, : len(tokens)] = tokens
            if blocks[row, -1] & marks.UNLABELLED:
                inputs, start_id = blocks[row, :-1][: len(tokens)], places[row].tokens.type.start_id or 0
                padding[row] = self.block_size - marks.length_before_padding(inputs, start_id)
        blank_rows = len(blocks) - len(places)
        sources = np.array([place.source for place in places] + [0] * blank_rows, np.int64)
        positions = np.tile(np.arange(self.block_size), (len(blocks), 1))
        if any(isolated):
            starts = marks.is_start(blocks[:, :-1]) & np.array(isolated + [False] * blank_rows)[:, None]
            positions -= np.maximum.accumulate(positions * starts, axis=1)
        batch = Batch(*map(torch.from_numpy, (*shift(blocks), positions, sources, padding)))
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0
            return Batch(*(tensor.pin_memory() for tensor in batch))

    def _split(self, batch: Batch) -> list[Batch]:
        """With no needless call to torch, since each hands the GIL to the loader's thread and has to wait for it."""
        if self.device.type != "cpu":
            batch = Batch(*(tensor.to(self.device, non_blocking=self.device.type == "cuda") for tensor in batch))
        if len(batch.sources) == self.micro_batch_size:
            return [batch]
        return list(map(Batch, *(tensor.split(self.micro_batch_size) for tensor in batch)))


def _blocks_by_step(order: BlockOrder, positions: range, share: slice) -> Iterator[list[Block]]:
    """That `share` of each step's blocks. Those of small steps are found for several steps at once."""
    size = positions.step
    steps = _BLOCKS_FOUND_AT_ONCE // size
    if steps < 2:
        yield from (order.blocks(start, start + size, share) for start in positions)
        return
    for start in positions[::steps]:
        found = order.blocks(start, min(start + steps * size, positions[-1] + size))
        yield from (found[first : first + size][share] for first in range(0, len(found), size))


def _one_ahead(read: Callable[[int, ThreadPoolExecutor], Batch], keys: Iterable[int]) -> Iterator[Batch]:
    with ThreadPoolExecutor(_READERS, "reader") as readers, ThreadPoolExecutor(1, "loader") as thread:
        pending = None
        for key in keys:
            ready, pending = pending, thread.submit(read, key, readers)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()
