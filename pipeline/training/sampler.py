"""Which blocks each step reads, from a run's start, a checkpoint or another run's, and past any that it rolled back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import TYPE_CHECKING

from pipeline.data import order
from pipeline.data.blocks import count_blocks
from pipeline.data.corpus import Corpus
from pipeline.data.mixture import Mixture, settled_weights
from pipeline.data.order import BlockOrder, Supply
from pipeline.errors import UserError
from pipeline.recipe import Recipe, Stage
from pipeline.recipe.schema.stages import stage_at, tokens_through
from pipeline.runs.checkpoints.format import DataState, Manifest
from pipeline.runs.identity import Identity
from pipeline.runs.rollbacks import Rollback

if TYPE_CHECKING:
    from pipeline.data.loader import Batch, Loader

_UNREAD = DataState(order_format=order.FORMAT, digests=[], blocks_used=[], position=0)


@dataclass(frozen=True)
class SourceUse:
    name: str
    share: float
    tokens: int
    """That the source has."""
    epochs: float
    """By the run's end."""


class Sampler:
    """It is in one stage at a time. Each goes on from where the one before left each source."""

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        self._recipe = recipe
        self._stages = recipe.timeline()
        self._streams = {source.name: source.train for source in corpus.trained}
        for stage in self._stages:
            section = f"stages.{stage.name}" if stage.name else "data"
            for name in stage.weights if stage.name else self._streams:
                if (tokens := len(self._streams.get(name, ()))) <= stage.block_size:
                    raise UserError(
                        f"Source {name} has {tokens:,} tokens to train on, and one block takes "
                        f"{stage.block_size + 1:,}. Add text, or lower {section}.block_size."
                    )
                if self._streams[name].is_masked and stage.block_size % recipe.data.block_size:
                    raise UserError(
                        f"{section}.block_size {stage.block_size} should be a multiple of the first stage's, "
                        f"{recipe.data.block_size}, for which the rows of {name} are packed."
                    )
        if not recipe.stages:
            self._stages = [replace(self._stages[0], weights={each.name: each.weight for each in corpus.trained})]
        self.rollbacks: list[Rollback] = []
        self._enter(self._stages[0], 0, _UNREAD)

    @property
    def identity(self) -> Identity:
        """The first stage's mixture, and in `data.mixtures` the others'."""
        first, *later = (
            {
                "data.sources": [self._streams[name].digest for name in stage.weights],
                "data.weights": [str(share) for share in self._shares(stage)],
            }
            for stage in self._stages
        )
        return first | ({"data.mixtures": later} if self._recipe.stages else {})

    def go_on_from(self, checkpoint: Manifest, step: int | None = None) -> None:
        """To `step`, by default the next. The checkpoint may be of another mixture, or have other blocks."""
        state, was, saved = checkpoint.state.data, checkpoint.identity, checkpoint.state.step
        if state.order_format > order.FORMAT:
            raise UserError("That checkpoint's order of blocks is from a later release. Upgrade clm-pipeline.")
        spans = dict.fromkeys([*state.digests, *state.set_aside], (was["data.block_size"],) * 2) | state.spans
        state = state.model_copy(update={"spans": spans, "shares": state.shares or was["data.weights"]})
        stage = stage_at(self._stages, min(step or saved + 1, saved + 1))
        self._enter(stage, saved, state if was["data.windows"] == self._recipe.data.windows else _UNREAD)
        self.move_to(step or saved + 1)

    def move_to(self, step: int) -> None:
        """On to the stage of that step."""
        while self.stage.first_step < stage_at(self._stages, step).first_step:
            last = self.stage.last_step
            self._enter(stage_at(self._stages, last + 1), last, self.state_after(last))

    def _enter(self, stage: Stage, step: int, state: DataState) -> None:
        """`state` is that after `step`."""
        self.stage, self._first_step = stage, step
        self.streams = {name: self._streams[name] for name in stage.weights}
        self.begun_anew: list[str] = []
        """The sources whose epoch can't go on in this stage's blocks."""
        used = state.set_aside | dict(zip(state.digests, state.blocks_used, strict=True))
        supplies = [self._supply(name, used, state.spans) for name in self.streams]
        self._digests = [supply.digest for supply in supplies]
        self._spans = state.spans | {supply.digest: (supply.span, stage.block_size) for supply in supplies}
        self._set_aside = {key: count for key, count in used.items() if key not in self._digests}
        shares = self._shares(stage)
        goes_on = (state.digests, state.shares, state.spans) == (self._digests, list(map(str, shares)), self._spans)
        self._first_position = state.position if goes_on else 0
        if goes_on:
            counts = zip(supplies, state.blocks_used, Mixture(shares).counts(state.position), strict=True)
            supplies = [replace(supply, blocks_used=total - count) for supply, total, count in counts]
        self._order = BlockOrder(supplies, stage.block_size, self._recipe.data.windows, self._recipe.seed)

    def _supply(self, name: str, used: dict[str, int], spans: dict[str, tuple[int, int]]) -> Supply:
        stream, size = self.streams[name], self.stage.block_size
        digest, packed = stream.digest, stream.unpacked_digest != stream.digest
        span, counted_in = spans.get(digest, (0, 0))
        supply = Supply(digest, len(stream), self.stage.weights[name], used.get(digest, 0), packed, span)
        if counted_in == size:
            return supply
        if span and span % size == 0:
            return replace(supply, blocks_used=order.used_in_other_blocks(supply, counted_in, size))
        if supply.blocks_used and self._recipe.data.windows == "shuffled":
            self.begun_anew.append(name)
        to_come = self._stages[self._stages.index(self.stage) :]
        span = math.lcm(*(stage.block_size for stage in to_come if name in stage.weights))
        return replace(supply, blocks_used=0, span=span if span < len(stream) else size)

    def _shares(self, stage: Stage) -> tuple[Fraction, ...]:
        sizes = [count_blocks(len(self._streams[name]), stage.block_size) for name in stage.weights]
        return Mixture(settled_weights(list(stage.weights.values()), sizes)).shares

    def batches(self, loader: "Loader", first_step: int, last_step: int) -> Iterator[list["Batch"]]:
        """Each step's micro-batches for this process."""
        loader = replace(loader, mask_documents=self._recipe.model.mask_documents)
        size, gaps = self._batch_blocks, {r.step for r in self.rollbacks if first_step < r.step <= last_step}
        for first, stop in pairwise([first_step, *sorted(gaps), last_step + 1]):
            positions = range(self._position_after(first) - size, self._position_after(stop - 1), size)
            yield from loader.steps(list(self.streams.values()), self._order, positions)

    def blocks(self, step: int) -> list[tuple[str, int]]:
        """The source and token offset of each block that a step reads, over all processes."""
        names, stop = list(self.streams), self._position_after(step)
        return [(names[source], int(offset)) for source, offset in self._order.blocks(stop - self._batch_blocks, stop)]

    def state_after(self, step: int) -> DataState:
        position = self._position_after(step)
        return DataState(
            order_format=order.FORMAT,
            digests=self._digests,
            blocks_used=self._order.blocks_used(position),
            position=position,
            set_aside=self._set_aside,
            shares=[str(share) for share in self._order.mixture.shares],
            spans=self._spans,
        )

    def use(self, last_step: int) -> list[SourceUse]:
        """Over the whole run."""
        if self._recipe.stages:
            last, total = (
                {use.name: use for uses in self.uses() for use in uses},
                tokens_through(self._stages, last_step),
            )
            return [replace(use, share=use.epochs * use.tokens / total) for use in last.values()]
        used = zip(
            self.streams.items(), self._order.mixture.shares, self.state_after(last_step).blocks_used, strict=True
        )
        return [
            SourceUse(name, float(share), len(stream), blocks / count_blocks(len(stream), self.stage.block_size))
            for (name, stream), share, blocks in used
        ]

    def uses(self) -> Iterator[list[SourceUse]]:
        """Each stage's shares, and the epochs by its end."""
        epochs = dict.fromkeys(self._streams, 0.0)
        for stage in self._stages:
            shares = dict(zip(stage.weights, map(float, self._shares(stage)), strict=True))
            epochs |= {name: epochs[name] + shares[name] * stage.tokens / len(self._streams[name]) for name in shares}
            yield [SourceUse(name, shares[name], len(self._streams[name]), epochs[name]) for name in shares]

    @property
    def _batch_blocks(self) -> int:
        return self.stage.batch_tokens // self.stage.block_size

    def _position_after(self, step: int) -> int:
        def batches_through(last: int) -> int:
            return last + sum(rollback.batches for rollback in self.rollbacks if rollback.step <= last)

        batches = batches_through(step) - batches_through(self._first_step)
        return self._first_position + batches * self._batch_blocks
