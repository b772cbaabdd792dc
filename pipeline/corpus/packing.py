"""Fitting whole documents into blocks. The result is a selection like any other, so nothing is copied.

Each block of it begins with a document, or goes on with one that is longer than a block.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from pipeline.corpus.selections import Passages, bytes_and_labels, digest_of_pieces, is_example, passages_of
from pipeline.corpus.sorting import is_among
from pipeline.corpus.whole_turns import fitting_lengths
from pipeline.store import pieces, ranges
from pipeline.store.cache import key_of
from pipeline.store.documents import conversation_starts, documents_of
from pipeline.store.pieces import Pieces
from pipeline.store.ranges import Ranges
from pipeline.store.shards import Marking
from pipeline.store.stream import Joined, Selection, TokenStream, Totals
from pipeline.tokenization.tokenizer import Tokenizer
from pipeline.workers.task import save_arrays
from pipeline.workers.workspace import Workspace

# Stored runs depend on the result. Other rules need a new number, and the old ones kept for old runs.
_RULES = 3
_WAITING_DOCUMENTS = 1024
_WAITING_TOKENS = 2**23
# A long document fills a gap of more than this share of a block, at the cost of one more cut.
_TOLERATED_GAP = 0.01
_BYTES_OF_A_DOCUMENT = 128  # of text that takes as long to tokenize as a document does to pack

Document = TypeVar("Document", bound=Sized)


@dataclass(frozen=True, eq=False)
class _Batch:
    """Neighbouring documents, which are packed among themselves."""

    number: int
    lengths: np.ndarray

    @property
    def key(self) -> str:
        return str(self.number)

    @property
    def size(self) -> int:
        return len(self.lengths) * _BYTES_OF_A_DOCUMENT

    def __str__(self) -> str:
        return "a batch of documents to pack"


@dataclass(frozen=True)
class _PackingTask:
    folder: Path
    block_size: int
    one_per_block: bool

    def result(self, batch: _Batch) -> Path:
        return self.folder / f"{batch.key}-order.npz"

    def is_done(self, batch: _Batch) -> bool:
        return self.result(batch).exists()

    def work(self, batch: _Batch, threads: int) -> Iterator[int]:
        """Saves the documents' numbers in their new order, and between them counts of padding, negated."""
        documents = (range(number, number + length) for number, length in enumerate(batch.lengths.tolist()))
        in_blocks = (_each_alone if self.one_per_block else arranged)(documents, self.block_size)
        order = [-each if isinstance(each, int) else each.start for each in in_blocks]
        save_arrays(self.result(batch), order=np.array(order, np.int64))
        yield batch.size


@dataclass(frozen=True, eq=False)
class _Contents:
    """The passages of a batch that can be packed."""

    starts: np.ndarray
    stops: np.ndarray
    needs_start: np.ndarray
    """What is left of a document still begins as one."""
    is_cut_short: np.ndarray
    """The rest of its document has been read. A token of padding follows it, so that no end is learnt there."""
    is_masked: bool
    too_long: Passages
    """The conversations that are longer than a block."""
    kept_stops: np.ndarray
    """Where the whole turns that fit end, in each of those."""

    @classmethod
    def of(cls, passages: Passages, selected: Ranges, tokens: Joined, block_size: int) -> Self:
        is_conversation = is_example(passages.rows, tokens.type)
        # A stage with shorter blocks has read the beginning of some. The rest of those can't be learned without it.
        is_remnant = is_conversation & ~passages.begins_document
        is_too_long = is_conversation & ~is_remnant & (passages.stops - passages.starts > block_size)
        too_long, stops = passages.where(is_too_long), passages.stops.copy()
        stops[is_too_long] = too_long.starts + fitting_lengths(tokens, too_long.starts, block_size)
        goes_on = ~passages.ends_document & ranges.contains(selected, passages.stops)
        is_packed = ~is_remnant & (stops > passages.starts)
        columns = (passages.starts, stops, ~passages.begins_document, goes_on)
        starts, packed_stops, needs_start, is_cut_short = (column[is_packed] for column in columns)
        return cls(starts, packed_stops, needs_start, is_cut_short, tokens.is_masked, too_long, stops[is_too_long])

    @property
    def lengths(self) -> np.ndarray:
        return (self.stops - self.starts + self.needs_start + self.is_cut_short).astype(np.uint32)

    def in_order(self, order: np.ndarray, block_size: int, is_last: bool) -> Pieces:
        """`order` is as `_PackingTask` saves it."""
        cut_short = np.flatnonzero(self.is_cut_short)
        if is_last and len(order) > 1 and order[-2] in cut_short and -order[-1] >= max(1, block_size - 2):
            order, cut_short = order[:-1], cut_short[cut_short != order[-2]]  # That block would have no label.
        order = np.insert(order, np.flatnonzero(is_among(order, cut_short)) + 1, -1)
        if is_last:
            order = np.append(order, -1)  # One more token of padding is the last block's last label.
        is_passage = order >= 0
        chosen, ends_document = order[is_passage], np.zeros(len(order) + 1, bool)
        ends_document[1:][is_passage] = ~self.is_cut_short[chosen] & (not self.is_masked)

        # Each entry is two pieces, of which either may be empty: padding or a start token, and a passage.
        origins, counts = np.zeros((2, len(order), 2), np.int64)
        origins[:, 0] = np.where(ends_document[:-1], pieces.PADDING_AFTER_DOCUMENT, pieces.PADDING)
        counts[:, 0] = -order
        origins[is_passage, 0], counts[is_passage, 0] = pieces.START, self.needs_start[chosen]
        origins[is_passage, 1], counts[is_passage, 1] = self.starts[chosen], (self.stops - self.starts)[chosen]
        return Pieces.of(origins.ravel(), counts.ravel())


@dataclass(frozen=True)
class Packer:
    workspace: Workspace
    tokenizer: Tokenizer
    one_per_block: bool = False
    """For conversations, if the model can't keep packed ones apart."""

    def packed(self, stream: TokenStream, block_size: int, name: str, only: Ranges | None = None) -> TokenStream:
        """The stream's documents, or `only` these positions of its base.

        A conversation that is longer than a block keeps the whole turns that fit, if any do.
        """
        workspace, one_per_block = self.workspace, self.one_per_block and stream.is_masked
        what = [stream.path.name, stream.digest, only is None or ranges.to_text(only)]
        target = stream.path.with_name(f"packed-{key_of([_RULES, what, block_size, one_per_block])}")
        with workspace.opened():
            if not workspace.has(target):
                task = _PackingTask(workspace.folder / target.name, block_size, one_per_block)
                selection = self._selection(stream, stream.pieces.origins() if only is None else only, task, name)
                workspace.make_once(target, lambda draft: selection.write(draft, target))
        return TokenStream(target)

    def _selection(self, stream: TokenStream, kept: Ranges, task: _PackingTask, name: str) -> Selection:
        """Its totals are for the whole of `stream`, whatever is `kept`."""
        documents, selected = documents_of(stream.base), stream.pieces.origins()

        def by_batch() -> Iterator[_Contents]:
            return (_Contents.of(each, selected, stream.base, task.block_size) for each in passages_of(documents, kept))

        batches = [_Batch(number, contents.lengths) for number, contents in enumerate(by_batch())]
        self.workspace.share(task, batches, f"{name}, packing")
        parts, lost, too_long = [], np.zeros(3, np.int64), 0
        for batch, contents in zip(batches, by_batch(), strict=True):
            with np.load(task.result(batch)) as found:
                order = found["order"]
            parts.append(contents.in_order(order, task.block_size, is_last=batch is batches[-1]))
            is_lost = contents.kept_stops == contents.too_long.starts
            tails = replace(contents.too_long, starts=contents.kept_stops, begins_document=is_lost)
            lost += is_lost.sum(), *bytes_and_labels(tails, stream.base, self.tokenizer)
            too_long += len(conversation_starts(tails.rows))
        in_blocks, (lost_documents, lost_bytes, lost_labels) = Pieces.end_to_end(parts), lost.tolist()
        is_padding = in_blocks.table[1, :-1] <= pieces.PADDING_AFTER_DOCUMENT
        padding = max(0, int(np.diff(in_blocks.table[0])[is_padding].sum()) - 1)
        totals = Totals(
            stream.documents - lost_documents, max(1, stream.text_bytes - lost_bytes), stream.labelled - lost_labels
        )
        marking = Marking(stream.is_masked, padding, packed_from=stream.digest)
        notes = {"block_size": task.block_size, "too_long": too_long if lost_labels else 0, "lost_labels": lost_labels}
        return Selection(stream.base, in_blocks, totals, digest_of_pieces(in_blocks, stream.digest), marking, notes)


def _each_alone(documents: Iterable[Document], block_size: int) -> Iterator[Document | int]:
    """As `arranged`, but no two share a block."""
    for document in documents:
        yield document
        if padding := -len(document) % block_size:
            yield padding


def arranged(documents: Iterable[Document], block_size: int) -> Iterator[Document | int]:
    """Documents in their new order, and between them counts of padding. It ends where a block does."""
    coming = iter(documents)
    short: list[Document] = []
    long: deque[Document] = deque()
    room, waiting_tokens = block_size, 0
    while True:
        while len(short) < _WAITING_DOCUMENTS and waiting_tokens < _WAITING_TOKENS:
            if (document := next(coming, None)) is None:
                break
            (long if len(document) > block_size else short).append(document)
            waiting_tokens += len(document)
        if not (short or long or room < block_size):
            return
        chosen = [] if long and room == block_size else _take_best_fit(short, room, room == block_size)
        if long and room - sum(map(len, chosen)) > _TOLERATED_GAP * block_size:
            chosen.append(long.popleft())
        yield from chosen
        used = sum(map(len, chosen))
        waiting_tokens -= used
        if used < room:
            yield room - used
        room = block_size - max(0, used - room) % block_size


def _take_best_fit(waiting: list[Document], room: int, with_oldest: bool) -> list[Document]:
    """Remove the documents that together come closest to filling `room`, looking no further than the first exact fit.

    Taking the largest that fits wastes a tenth of the room when all are of about one length, as short chats are.
    `with_oldest` keeps one that fits with nothing from waiting for ever.
    """
    chosen = [waiting.pop(0)] if with_oldest else []
    room -= sum(map(len, chosen))
    sums, within_room = 1, (2 << room) - 1  # Bit n is set if some of the documents so far have n tokens together.
    steps = []
    for index, size in enumerate(map(len, waiting)):
        if sums >> room:
            break
        if size <= room and (more := (sums | sums << size) & within_room) != sums:
            steps.append((index, size, sums))
            sums = more
    total = sums.bit_length() - 1
    for index, size, sums_before in reversed(steps):
        if not sums_before >> total & 1:
            chosen.append(waiting.pop(index))
            total -= size
    return chosen
