"""Which blocks each step reads. A block is one training sequence, of `block_size` tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import TYPE_CHECKING

from pipeline.corpus.prepared import Corpus
from pipeline.corpus.records import FORMAT
from pipeline.corpus.sizes import settled_weights
from pipeline.corpus.statistics import shown_block
from pipeline.data.blocks import count_blocks
from pipeline.data.fim import FEWEST_BLOCK_TOKENS, FillInTheMiddle
from pipeline.data.mixture import Mixture
from pipeline.data.order import Block, BlockOrder, CursorOrder
from pipeline.data.state import ORDER_FORMAT, UNREAD, Cutting, DataState
from pipeline.errors import UserError
from pipeline.migrations.streams import order as released
from pipeline.recipe import Recipe, Stage
from pipeline.runs.branching import Origin
from pipeline.runs.checkpoints.format import Manifest
from pipeline.runs.records import Identity, SourceUse
from pipeline.runs.timeline import Timeline

if TYPE_CHECKING:
    from pipeline.data.loader import Batch, Loader

# With rollbacks on, this much more of the last stage is prepared, for the batches that they pass over.
_ROLLBACK_ALLOWANCE = 0.01


class Sampler:
    """A pure function from a step to its blocks. Each stage goes on from where the one before it left each source.

    `checkpoint` says where each source stood at one step. It may be another run's, with another mixture or block size.
    The sampler then answers for later steps.
    """

    def __init__(
        self, recipe: Recipe, corpus: Corpus, timeline: Timeline | None = None, checkpoint: Manifest | None = None
    ) -> None:
        self.timeline = timeline or Origin().timeline(recipe)
        self._recipe, self.corpus, self._sources = recipe, corpus, corpus.trained
        self._is_released = corpus.format < FORMAT
        self._known_step = checkpoint.state.step if checkpoint else self.timeline.trainer_steps
        self._known_state = self._state_in(checkpoint) if checkpoint else UNREAD
        self._orders: dict[int, BlockOrder] = {}
        self._fim_shares = dict.fromkeys(self._sources, 0.0) | {  # `check` has a corpus that is not the recipe's.
            name: source.fim for name, source in zip(recipe.data.names, recipe.data.sources, strict=True)
        }
        for stage in self.timeline.stages:
            self._check_fim(stage)
        for stage in self.timeline.stages if self._is_released else ():
            released.check_sources(stage, self._weights(stage), self._sources, recipe.data.block_size)

    def resumed(self, checkpoint: Manifest | None, timeline: Timeline) -> "Sampler":
        """A sampler of the same corpus, for a launch or a rollback that goes on from `checkpoint`."""
        return Sampler(self._recipe, self.corpus, timeline, checkpoint)

    def rewound(self) -> "Sampler":
        """One that also answers for the earlier steps of the checkpoint's stage."""
        sampler, state = self.resumed(None, self.timeline), self._known_state
        sampler._known_step, sampler._known_state = self._known_step, state
        if (start := state.stage_start) and self._known_step > self.timeline.start_step:
            sampler._known_step = start.step
            sampler._known_state = state.model_copy(update={"position": start.position, "cursors": start.cursors})
        return sampler

    def prepare(self) -> None:
        """Have all that the rest of the run reads in the cache."""
        for stage in self.timeline.stages:
            if stage.last_step > self._known_step:
                self._order(stage)
        last = self.timeline.stages[-1]
        if self._recipe.train.on_spike == "rollback" and last.last_step > self._known_step:
            allowance = math.ceil(_ROLLBACK_ALLOWANCE * last.steps) * _batch_blocks(last)
            self._order(last).prepare(self._position_after(last, last.last_step) + allowance)

    def sources(self, step: int) -> list[str]:
        """Those of that step's stage."""
        return list(self._weights(self.timeline.stage_at(step)))

    def blocks(self, step: int) -> list[Block]:
        """Those that a step reads, over all processes."""
        stage = self.timeline.stage_at(step)
        stop = self._position_after(stage, step)
        return self._order(stage).blocks(stop - _batch_blocks(stage), stop)

    def places(self, step: int) -> list[tuple[str, int]]:
        """The source and offset of each of those blocks."""
        names = self.sources(step)
        return [(names[block.source], block.offset) for block in self.blocks(step)]

    def texts(self, step: int) -> list[str]:
        """Each of those blocks as the model reads it, for people to look at."""
        stage, tokenizer, texts = self.timeline.stage_at(step), self.corpus.tokenizer, []
        fim, first = self._fim(stage), self._position_after(stage, step) - _batch_blocks(stage)
        for position, block in enumerate(self.blocks(step), first):
            if fim and fim.applies_to(block):
                texts.append(fim.shown(block, position))
            else:
                texts.append(shown_block(block.tokens, block.offset, stage.block_size, tokenizer))
        return texts

    def batches(self, loader: "Loader", first_step: int, last_step: int) -> Iterator[list["Batch"]]:
        """This process's micro-batches for each of these steps, which are all of one stage."""
        stage = self.timeline.stage_at(first_step)
        loader, size = replace(loader, mask_documents=self._recipe.model.mask_documents), _batch_blocks(stage)
        gaps = {rollback.step for rollback in self.timeline.rollbacks if first_step < rollback.step <= last_step}
        for first, stop in pairwise([first_step, *sorted(gaps), last_step + 1]):
            positions = range(self._position_after(stage, first) - size, self._position_after(stage, stop - 1), size)
            yield from loader.steps(self._order(stage), positions, self._fim(stage))

    def state_after(self, step: int) -> DataState:
        stage = self.timeline.stage_at(step)
        return self._order(stage).state_at(self._position_after(stage, step))

    def notes(self, stage: Stage) -> Sequence[str]:
        shares = self._fim_of(stage)
        of_fim = [f"  {name}: fill-in-the-middle for {100 * shares[name]:g}% of its documents" for name in shares]
        return [*of_fim, *self._order(stage).notes]

    @property
    def identity(self) -> Identity:
        """The first stage's mixture, and in `data.mixtures` the others'."""
        first, *later = map(self.mixture, self.timeline.stages)
        first.setdefault("data.fim", "not set")
        return first | ({"data.mixtures": later} if self.timeline.has_stages else {})

    def mixture(self, stage: Stage) -> Identity:
        """It has `data.fim` only if that is set, so that it equals what was stored before that key existed."""
        fim = [self._fim_shares[name] for name in self._weights(stage)]
        return {
            **({"data.fim": fim} if any(fim) else {}),
            "data.sources": [self._sources[name].identity for name in self._weights(stage)],
            "data.weights": [str(share) for share in self._shares(stage).values()],
        }

    def use_by_stage(self) -> list[list[SourceUse]]:
        """Each stage's shares, and the epochs by its end."""
        sizes = {name: rounds.epoch_tokens for name, rounds in self._sources.items()}
        epochs, stages = dict.fromkeys(self._sources, 0.0), []
        for stage in self.timeline.stages:
            shares = self._shares(stage)
            for name, share in shares.items():
                epochs[name] += share * stage.tokens / sizes[name]
            if not self.timeline.has_stages:  # A branch's parent may have had another mixture, so blocks are counted.
                counted = self._order(stage).epochs_at(self._position_after(stage, stage.last_step))
                epochs |= dict(zip(shares, counted, strict=True))
            stages.append(
                [
                    SourceUse(name=name, share=float(share), tokens=sizes[name], epochs=epochs[name])
                    for name, share in shares.items()
                ]
            )
        return stages

    def use(self) -> list[SourceUse]:
        """Each source's share of the whole run, and its epochs by the end."""
        latest = {use["name"]: use for uses in self.use_by_stage() for use in uses}
        if self.timeline.has_stages:
            for use in latest.values():
                use["share"] = use["epochs"] * use["tokens"] / self.timeline.tokens_after(0)
        return list(latest.values())

    def repeated_share(self) -> float:
        """The share of the last stage's tokens that the run has read before."""
        tokens = self.timeline.stages[-1].tokens
        uses = self.use_by_stage()[-1]
        return sum(min(use["share"], max(0, use["epochs"] - 1) * use["tokens"] / tokens) for use in uses)

    def _order(self, stage: Stage) -> BlockOrder:
        """With all that the stage reads in the cache."""
        if stage.last_step < self._known_step:
            raise ValueError(f"A checkpoint of step {self._known_step} can't tell what the stage {stage.name} read.")
        if stage.first_step not in self._orders:
            step = self._order_begins(stage)
            state = self._known_state if step == self._known_step else self.state_after(step)
            order = self._orders[stage.first_step] = self._order_from(stage, step, state)
            order.prepare(self._position_after(stage, stage.last_step))
        return self._orders[stage.first_step]

    def _order_begins(self, stage: Stage) -> int:
        """The step after which it does."""
        return max(self._known_step, stage.first_step - 1)

    def _order_from(self, stage: Stage, step: int, state: DataState) -> BlockOrder:
        data, shares = self._recipe.data, list(self._shares(stage).values())
        sources = {name: self._sources[name] for name in self._weights(stage)}
        if self._is_released:
            seed = self._recipe.seed if self.corpus.order_seed is None else self.corpus.order_seed
            to_come = [
                (each.block_size, self._weights(each))
                for each in self.timeline.stages
                if each.last_step >= stage.last_step
            ]
            return released.SpanOrder(sources, shares, to_come, data.windows, seed, state)
        cutting = Cutting(
            block_size=stage.block_size,
            whole_documents=data.packing == "documents",
            windows=data.windows,
            seed=self._recipe.seed,
        )
        first_step = step + 1 if step in (stage.first_step - 1, self.timeline.start_step) else None
        key = f"stages.{stage.name}.block_size" if stage.name else "data.block_size"
        in_run = [rounds.cursor_key for rounds in self._sources.values()]
        return CursorOrder(sources, shares, cutting, state, first_step, key, in_run)

    def _fim(self, stage: Stage) -> FillInTheMiddle | None:
        shares = [self._fim_shares[name] for name in self._weights(stage)]
        return (
            FillInTheMiddle(self.corpus.tokenizer, shares, stage.block_size, self._recipe.seed) if any(shares) else None
        )

    def _fim_of(self, stage: Stage) -> dict[str, float]:
        """Of those of its sources that have it."""
        return {name: self._fim_shares[name] for name in self._weights(stage) if self._fim_shares[name]}

    def _check_fim(self, stage: Stage) -> None:
        for name in self._fim_of(stage):
            if name in self._sources and self._sources[name].is_masked:
                raise UserError(
                    f"Source {name} has tokens without labels, and fim would take its rows apart. Leave its fim out."
                )
            if stage.block_size < FEWEST_BLOCK_TOKENS:
                raise UserError(
                    f"Source {name} has fim, which needs blocks of {FEWEST_BLOCK_TOKENS} tokens. Raise block_size."
                )
            if self.corpus.tokenizer.fim_markers is None:
                raise UserError(f"Source {name} has fim, and the run's tokenizer has no markers for it. Leave fim out.")

    def _position_after(self, stage: Stage, step: int) -> int:
        """In the stage's order of blocks."""
        batches = self.timeline.batches_through(step) - self.timeline.batches_through(self._order_begins(stage))
        return self._order(stage).position + batches * _batch_blocks(stage)

    def _weights(self, stage: Stage) -> dict[str, float | None]:
        if stage.name:
            return stage.weights
        return {source.name: source.weight for source in self.corpus.sources if source.rounds}

    def _shares(self, stage: Stage) -> dict[str, Fraction]:
        weights = self._weights(stage)
        sizes = [self._sources[name].size_tokens for name in weights]
        sizes = [count_blocks(size, stage.block_size) for size in sizes] if self._is_released else sizes
        return dict(zip(weights, Mixture(settled_weights(list(weights.values()), sizes)).shares, strict=True))

    def _state_in(self, checkpoint: Manifest) -> DataState:
        state = checkpoint.state.data
        if state.order_format > ORDER_FORMAT:
            raise UserError("That checkpoint's order of blocks is from a later release. Upgrade clm-pipeline.")
        if state.order_format == ORDER_FORMAT:
            return state
        state = released.completed(state, checkpoint.identity, self._recipe.data.windows)
        return state if self._is_released else released.as_cursors(state, checkpoint.identity, self._sources)


def _batch_blocks(stage: Stage) -> int:
    return stage.batch_tokens // stage.block_size
