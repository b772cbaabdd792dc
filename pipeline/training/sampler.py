"""Which blocks each step reads, from a run's start, a checkpoint or another run's, and past any that it rolled back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from pipeline.data import order
from pipeline.data.blocks import count_blocks
from pipeline.data.corpus import Corpus
from pipeline.data.order import BlockOrder, Supply
from pipeline.errors import UserError
from pipeline.recipe import Recipe
from pipeline.runs.checkpoints.format import DataState, Manifest
from pipeline.runs.identity import Identity
from pipeline.runs.rollbacks import Rollback

if TYPE_CHECKING:
    from pipeline.data.loader import Batch, Loader


@dataclass(frozen=True)
class SourceUse:
    name: str
    share: float
    tokens: int
    """That the source has."""
    epochs: float
    """By the run's end."""


class Sampler:
    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        self._recipe = recipe
        self.streams = {source.name: source.train for source in corpus.trained}
        self._supplies = [
            Supply(stream.digest, len(stream), weight, packed=stream.unpacked_digest != stream.digest)
            for _, stream, weight in corpus.trained
        ]
        block_size = recipe.data.block_size
        for name, stream in self.streams.items():
            if len(stream) <= block_size:
                raise UserError(
                    f"Source {name} has {len(stream):,} tokens to train on, and one block takes {block_size + 1:,}. "
                    "Add text, or lower data.block_size."
                )
        self._order = self._order_after([0] * len(self._supplies))
        self._first_step = self._first_position = 0
        self._set_aside: dict[str, int] = {}
        self.rollbacks: list[Rollback] = []

    @property
    def identity(self) -> Identity:
        return {
            "data.sources": [supply.digest for supply in self._supplies],
            "data.weights": [str(share) for share in self._order.mixture.shares],
        }

    def go_on_from(self, checkpoint: Manifest) -> None:
        """In a branch, the checkpoint may be of another mixture."""
        state, was, data = checkpoint.state.data, checkpoint.identity, self._recipe.data
        if state.order_format > order.FORMAT:
            raise UserError("That checkpoint's order of blocks is from a later release. Upgrade clm-pipeline.")
        same_blocks = (was["data.block_size"], was["data.windows"]) == (data.block_size, data.windows)
        self._first_step = checkpoint.state.step
        used = state.set_aside | dict(zip(state.digests, state.blocks_used, strict=True)) if same_blocks else {}
        self._set_aside = {key: count for key, count in used.items() if key not in self.identity["data.sources"]}
        if same_blocks and all(was[key] == value for key, value in self.identity.items()):
            self._first_position = state.position
            in_mixture = self._order.mixture.counts(state.position)
            before_mixture = [total - count for total, count in zip(state.blocks_used, in_mixture, strict=True)]
        else:  # a new mixture starts here, and sources that were in an earlier one go on to blocks not yet seen
            self._first_position = 0
            before_mixture = [used.get(supply.digest, 0) for supply in self._supplies]
        self._order = self._order_after(before_mixture)

    def batches(self, loader: "Loader", first_step: int, last_step: int) -> Iterator[list["Batch"]]:
        """Each step's micro-batches for this process."""
        loader = replace(loader, mask_documents=self._recipe.model.mask_documents)
        size, gaps = self._recipe.batch_blocks, {r.step for r in self.rollbacks if first_step < r.step <= last_step}
        for first, stop in pairwise([first_step, *sorted(gaps), last_step + 1]):
            positions = range(self._position_after(first) - size, self._position_after(stop - 1), size)
            yield from loader.steps(list(self.streams.values()), self._order, positions)

    def blocks(self, step: int) -> list[tuple[str, int]]:
        """The source and token offset of each block that a step reads, over all processes."""
        names, stop = list(self.streams), self._position_after(step)
        return [
            (names[source], int(offset))
            for source, offset in self._order.blocks(stop - self._recipe.batch_blocks, stop)
        ]

    def state_after(self, step: int) -> DataState:
        position = self._position_after(step)
        digests, used = self.identity["data.sources"], self._order.blocks_used(position)
        return DataState(
            order_format=order.FORMAT, digests=digests, blocks_used=used, position=position, set_aside=self._set_aside
        )

    def use(self, last_step: int) -> list[SourceUse]:
        block_size, used = self._recipe.data.block_size, self.state_after(last_step).blocks_used
        return [
            SourceUse(name, float(share), len(stream), blocks / count_blocks(len(stream), block_size))
            for (name, stream), share, blocks in zip(
                self.streams.items(), self._order.mixture.shares, used, strict=True
            )
        ]

    def _position_after(self, step: int) -> int:
        def batches_through(last: int) -> int:
            return last + sum(rollback.batches for rollback in self.rollbacks if rollback.step <= last)

        batches = batches_through(step) - batches_through(self._first_step)
        return self._first_position + batches * self._recipe.batch_blocks

    def _order_after(self, blocks_used: list[int]) -> BlockOrder:
        supplies = [replace(s, blocks_used=used) for s, used in zip(self._supplies, blocks_used, strict=True)]
        return BlockOrder(supplies, self._recipe.data.block_size, self._recipe.data.windows, self._recipe.seed)
