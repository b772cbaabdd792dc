"""Which blocks one stage reads: its mixture of sources, each going on from its cursor."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from pipeline.corpus.prepared import Rounds
from pipeline.data.carry_over import carry_over
from pipeline.data.cursor import SourceReader, no_block, own_selection, read_so_far
from pipeline.data.mixture import Mixture
from pipeline.data.state import ORDER_FORMAT, Cursor, Cutting, DataState, StageStart
from pipeline.store import ranges
from pipeline.store.stream import TokenStream
from pipeline.store.tokens import Tokens


class Block(NamedTuple):
    source: int
    """Its place among the stage's sources."""
    tokens: Tokens
    offset: int


class BlockOrder(ABC):
    """Maps each position in a mixture, from `position` on, to a block."""

    position: int
    notes: Sequence[str] = ()
    """What a user should know as it begins."""

    @abstractmethod
    def blocks(self, start: int, stop: int, share: slice = slice(None)) -> list[Block]:
        """For the positions `range(start, stop)[share]`."""

    @abstractmethod
    def state_at(self, position: int) -> DataState: ...

    @abstractmethod
    def epochs_at(self, position: int) -> list[float]:
        """How often each source has been read, by this run and those that it branched from."""

    def prepare(self, position: int) -> None:  # noqa: B027
        """Have all that is read before `position` in the cache."""


class CursorOrder(BlockOrder):
    def __init__(
        self,
        sources: Mapping[str, Rounds],
        shares: Sequence[Fraction],
        cutting: Cutting,
        state: DataState,
        first_step: int | None,
        block_size_key: str = "data.block_size",
        keys_in_run: Collection[str] = (),
    ) -> None:
        """It goes on from `state`. A stage or a branch that begins there gives the `first_step`.

        `keys_in_run` are the cursors of the sources that any stage of this run has.
        """
        self._sources, self._mixture = sources, Mixture(shares)
        self.notes: list[str] = []
        cursors, self._readers = dict(state.cursors), []
        in_use = {*keys_in_run, *(rounds.cursor_key for rounds in sources.values())}
        for name, rounds in sources.items():
            cursor = cursors.get(rounds.cursor_key)
            if cursor is None or cursor.is_superseded:
                cursor = self._taken_over(name, rounds, cursors, in_use - {rounds.cursor_key})
            reader = SourceReader(rounds, cursor.model_copy(update={"name": name}), cutting)
            self._readers.append(reader)
            cursors[rounds.cursor_key] = reader.cursor_after(0)
            self._check(name, reader, cursor, block_size_key)

        digests, spelled = [rounds.identity for rounds in sources.values()], list(map(str, shares))
        self.position = state.position if (state.digests, state.shares) == (digests, spelled) else 0
        self._counts_before = self._mixture.counts(self.position)
        start = state.stage_start
        if first_step is not None:
            start = StageStart(step=first_step - 1, position=self.position, cursors=cursors)
        self._state = DataState(
            order_format=ORDER_FORMAT, digests=digests, shares=spelled, cursors=cursors, stage_start=start
        )

    def prepare(self, position: int) -> None:
        """Rounds are prepared in the order in which the mixture gets to them, since duplicates depend on that."""
        counts, shares = self._counts(position), self._mixture.shares
        while short := [index for index, reader in enumerate(self._readers) if reader.available < counts[index]]:
            soonest = min(short, key=lambda index: self._readers[index].available / shares[index])
            self._readers[soonest].extend(counts[soonest])

    def blocks(self, start: int, stop: int, share: slice = slice(None)) -> list[Block]:
        sources, draws = np.array(self._mixture.draws(start, stop)[share], np.int64).reshape(-1, 2).T
        found = {
            source: iter(self._readers[source].blocks(draws[sources == source] - self._counts_before[source]))
            for source in set(sources.tolist())
        }
        return [Block(source, *next(found[source])) for source in sources.tolist()]

    def state_at(self, position: int) -> DataState:
        readers = zip(self._readers, self._counts(position), strict=True)
        cursors = {reader.rounds.cursor_key: reader.cursor_after(count) for reader, count in readers}
        return self._state.model_copy(update={"position": position, "cursors": self._state.cursors | cursors})

    def epochs_at(self, position: int) -> list[float]:
        cursors = self.state_at(position).cursors
        return [cursors[rounds.cursor_key].tokens / rounds.epoch_tokens for rounds in self._sources.values()]

    def _counts(self, position: int) -> list[int]:
        return [now - before for now, before in zip(self._mixture.counts(position), self._counts_before, strict=True)]

    def _taken_over(self, name: str, rounds: Rounds, cursors: dict[str, Cursor], in_use: set[str]) -> Cursor:
        """A branch's source may be an earlier run's under another name, or with other files.

        So it goes on from every cursor that no other source is using, and marks those whose text it has.
        """
        read, unmatched = ranges.NONE, []
        for key in [key for key, cursor in cursors.items() if key not in in_use and cursor.tokens]:
            earlier, selection = cursors[key], rounds.selection(0)
            read_from = own_selection(earlier, selection.path.parent.parent)
            if read_from is None or earlier.round or not rounds.is_last(0):
                unmatched.append(earlier.name)
                continue
            carried = carry_over(read_from.base, read_so_far(rounds, earlier, read_from), selection.base)
            if len(carried):
                read, cursors[key] = ranges.union(read, carried), earlier.model_copy(update={"is_superseded": True})
        if len(read):
            self.notes.append(
                f"{name} has other text than in the earlier run, and goes on with what that has not read."
            )
        if name in unmatched:
            self.notes.append(
                f"warning: {name} has other files or settings than in the earlier run, and starts from its beginning. "
                "Text that was read may come again. To add text, give the new files a source of their own."
            )
        elif unmatched:
            self.notes.append(
                f"warning: {name} is new, and starts from its beginning. If it has text that the earlier run read in "
                f"{', '.join(unmatched)}, that will come again."
            )
        return Cursor(name=name, read=ranges.to_text(read), tokens=ranges.total(read))

    def _check(self, name: str, reader: SourceReader, before: Cursor, block_size_key: str) -> None:
        first, size = reader.first, reader.first.cutting.block_size
        is_everything = before.round == 0 and reader.rounds.is_last(0)
        is_too_short = len(first.selection) <= size and not first.is_packed
        if is_everything and (is_too_short or not (first.blocks or before.tokens)):
            raise no_block(name, first, block_size_key)
        if first.remnant_blocks > first.whole_blocks and before.cutting and before.cutting.block_size < size:
            self.notes.append(
                f"note: what is unread of {name} is in short stretches. Until its next round or epoch, "
                f"{first.remnant_blocks:,} of its {first.blocks:,} blocks join several of them, and those come last. A "
                "source that no earlier stage reads would stay whole."
            )
        if isinstance(first.tokens, TokenStream) and (too_long := first.tokens.notes.get("too_long")):
            self.notes.append(
                f"note: {too_long:,} conversations of {name} are longer than this stage's blocks of {size:,} tokens. "
                "It keeps the whole turns that fit, and skips those where none does."
            )
