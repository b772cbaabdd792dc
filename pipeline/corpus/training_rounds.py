"""What a source trains on: each of its rounds, less held-out text and its copies, benchmarks' text and duplicates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import xxhash

from pipeline.corpus.benchmarks import Benchmarks
from pipeline.corpus.duplicates import HASHES, find_duplicates
from pipeline.corpus.groups import NO_GROUPS, groups_in, whole_documents_in
from pipeline.corpus.packing import Packer
from pipeline.corpus.prepared import Rounds
from pipeline.corpus.records import RoundRecord, SourceRecord
from pipeline.corpus.screening import ScannedText, Screener
from pipeline.corpus.selections import of_documents, sample_of, selection_of
from pipeline.corpus.sorting import distinct, is_among
from pipeline.corpus.source_text import SourceText, whole_stream
from pipeline.errors import UserError
from pipeline.store import ranges
from pipeline.store.cache import key_of
from pipeline.store.documents import offsets_of
from pipeline.store.pieces import Pieces
from pipeline.store.ranges import Ranges
from pipeline.store.shards import Marking
from pipeline.store.stream import Joined, Selection, TokenStream, Totals
from pipeline.terminal.console import say
from pipeline.tokenization.tokenizer import Tokenizer
from pipeline.workers.workspace import Workspace


@dataclass
class Filters:
    """What the rounds of all sources are selected by."""

    workspace: Workspace
    tokenizer: Tokenizer
    benchmarks: Benchmarks
    dedup: bool
    sets: dict[str, TokenStream] = field(default_factory=dict)
    """The validation sets, by name."""
    set_lists: dict[str, list[str]] = field(default_factory=dict)
    sequence: list[tuple["TrainingRounds", int]] = field(default_factory=list)
    """The rounds so far, in the order in which the run needs them. A duplicate yields to the copy in an earlier one."""
    _screeners: dict[str, Screener] = field(default_factory=dict)

    def current_sets(self) -> str:
        digests = sorted({stream.digest for stream in self.sets.values()})
        self.set_lists[key_of(digests)] = digests
        return key_of(digests)

    def screener(self, sets: str) -> Screener:
        """For those of a list of sets that the run still has."""
        by_digest = {stream.digest: stream for stream in self.sets.values()}
        streams = [by_digest[digest] for digest in self.set_lists[sets] if digest in by_digest]
        benchmarks = self.benchmarks if self.benchmarks.sources else None
        return self._screeners.setdefault(sets, Screener(self.workspace, self.tokenizer, streams, benchmarks))


class TrainingRounds(Rounds):
    def __init__(
        self,
        text: SourceText,
        held_out: TokenStream | None,
        filters: Filters,
        packer: Packer,
        cursor_key: str,
        block_sizes: Sequence[int],
        packs_documents: bool,
        frozen: SourceRecord | None,
    ) -> None:
        """`block_sizes` are those of the stages that read it. A run that resumes keeps the rounds that are `frozen`."""
        self.text, self.packs_documents, self.frozen = text, packs_documents, frozen
        self._held_out, self._filters, self._cursor_key, self._block_sizes = held_out, filters, cursor_key, block_sizes
        self._packer = packer
        self.records: list[RoundRecord] = list(frozen.rounds) if frozen else []
        self._selections: dict[int, TokenStream] = {}
        self._groups_by_sets: dict[str, np.ndarray] = {}

    def selection(self, index: int) -> TokenStream:
        if index not in self._selections:
            with self.text.workspace.opened():
                while len(self.records) <= index:
                    self._add_round()
                if index not in self._selections:
                    self._selections[index] = self._recorded(index)
        return self._selections[index]

    @cached_property
    def identity(self) -> str:
        if self.frozen and self.frozen.identity:
            return self.frozen.identity
        first = self.selection(0).digest
        if self.is_last(0):
            return first
        filters = self._filters
        return key_of(
            [self.text.facts.store, first, filters.dedup, filters.benchmarks.digest, self.text.source.token_count]
        )

    @property
    def cursor_key(self) -> str:
        return self._cursor_key

    @property
    def size_tokens(self) -> int:
        return self.text.facts.size_tokens

    @property
    def epoch_tokens(self) -> int:
        return (
            sum(each.tokens for each in self.records) if self.records and self.records[-1].is_last else self.size_tokens
        )

    @property
    def is_masked(self) -> bool:
        return self.text.round(0).stream.is_masked

    def is_last(self, index: int) -> bool:
        if index >= len(self.records):
            self.selection(index)
        return self.records[index].is_last

    def expect(self, index: int, tokens: int) -> None:
        tokens = min(tokens, self.size_tokens) - sum(each.tokens for each in self.records[index:])
        if tokens > 0 and self.records and not self.records[-1].is_last:
            with self.text.workspace.opened():
                self.text.tokenize_ahead(len(self.records), min(tokens, self._count_left(len(self.records)) or tokens))

    def packed(self, selection: TokenStream, block_size: int, only: Ranges | None = None) -> TokenStream:
        return self._packer.packed(selection, block_size, self.text.name, only)

    @property
    def stream(self) -> TokenStream:
        """Packed, if it is, for its first stage. Conversations are for its longest, so that none is missing."""
        with self.text.workspace.opened():
            streams = [self.selection(index) for index in range(max(1, len(self.records)))]
            if self.packs_documents or any(each.is_masked for each in streams):
                block_size = max(self._block_sizes) if self.is_masked else self._block_sizes[0]
                streams = [self.packed(each, block_size) for each in streams]
            name = f"train-{key_of([each.path.name for each in streams])}"
            return streams[0] if len(streams) == 1 else self.text.stored(name, lambda: _end_to_end(streams))

    def _add_round(self) -> None:
        index, sets = len(self.records), self._filters.current_sets()
        self.text.check_lengths(index, max(self._block_sizes))
        selection = self._selections[index] = self._select(index, sets, self._filters.sequence)
        taken, count_left = selection.notes["taken_tokens"], self._count_left(index)
        self.records.append(
            RoundRecord(
                selection=f"{selection.path.parent.name}/{selection.path.name}",
                digest=selection.digest,
                tokens=len(selection),
                taken_tokens=taken,
                sets=sets,
                is_last=(count_left is not None and taken >= count_left) or self.text.is_last(index),
                left_out=selection.notes["left_out"],
            )
        )
        self._filters.sequence.append((self, index))
        if index == 0 and len(selection) <= 1:
            raise self._nothing_left(selection)
        selection.require_whole()

    def _recorded(self, index: int) -> TokenStream:
        """From the cache, or made again as it was."""
        record, filters = self.records[index], self._filters
        if selection := whole_stream(filters.workspace.cache.stores / record.selection):
            selection.require_whole()
            return selection
        selection = self._select(index, record.sets, filters.sequence[: filters.sequence.index((self, index))])
        if selection.digest != record.digest:
            entry = self.text.entry
            changes = entry.recorded.listing.changes_to(entry.input.files) if entry.recorded and entry.input else []
            cause = "its validation sets or the text to decontaminate against are not those that the run began with"
            raise UserError(
                f"The run's tokens of {self.text.name} are not in {filters.workspace.cache.root}, and can't be made "
                f"again: {cause if index == 0 or not changes else ', '.join(changes)}. Put back what has changed, or "
                "copy the run's cache folder here. A branch also needs the validation sets of its parent."
            )
        self.records[index] = record.model_copy(update={"selection": f"{self.text.facts.store}/{selection.path.name}"})
        return selection

    def _count_left(self, index: int) -> int | None:
        """Of `max_tokens`, when that round begins."""
        if (count := self.text.source.token_count) is None:
            return None
        return max(1, count - len(self._held_out or ()) - sum(each.taken_tokens for each in self.records[:index]))

    def _select(self, index: int, sets: str, before: Sequence[tuple["TrainingRounds", int]]) -> TokenStream:
        screener = self._filters.screener(sets)
        earlier = [rounds.selection(number) for rounds, number in before] if self._filters.dedup else None
        displacing = None if earlier is None else [each.path.name for each in earlier]
        deciding = [self._candidates_key(index), self._candidates_key(0), screener.key, displacing]
        groups = self._held_out_groups(screener)
        key = key_of([*deciding, xxhash.xxh3_64_hexdigest(groups.data)] if len(groups) else deciding)
        return self.text.stored(f"train-{key}", lambda: self._filtered(index, key, screener, earlier))

    def _held_out_groups(self, screener: Screener) -> np.ndarray:
        """Those of all the validation sets, since another source or an earlier run may have the same groups."""
        if not self.text.source.group_by:
            return NO_GROUPS
        if screener.key not in self._groups_by_sets:
            self._groups_by_sets[screener.key] = groups_in(self._all_sets(screener))
        return self._groups_by_sets[screener.key]

    def _has_held_out_text(self, documents: np.ndarray, screener: Screener) -> np.ndarray:
        """For each. Screening compares words, and a template may put a short text among many that differ."""
        if not self.text.source.template:
            return np.zeros(len(documents), bool)
        hashes = [whole_documents_in(each)["hash_high"] for each in self._all_sets(screener)]
        return is_among(documents["hash_high"], np.concatenate([np.empty(0, np.uint64), *hashes]))

    def _all_sets(self, screener: Screener) -> list[TokenStream]:
        return list(filter(None, [self._held_out, *screener.sets]))

    def _candidates_key(self, index: int) -> str:
        held_out = self._held_out.path.name if self._held_out and index == 0 else None
        return key_of([self.text.round(index).stream.path.name, held_out, self._count_left(index)])

    def _candidates(self, index: int) -> tuple[np.ndarray, Ranges, ScannedText]:
        """A round's table, and its positions that are neither held out nor beyond `max_tokens`."""
        found = self.text.round(index)
        documents, whole = found.documents(), ranges.between(0, len(found.stream))
        kept = ranges.without(whole, self._held_out.pieces.origins()) if self._held_out and index == 0 else whole
        if (count := self._count_left(index)) is not None:
            is_taken = sample_of(documents, ranges.contains(kept, offsets_of(documents)[:-1]), count)
            kept = ranges.without(kept, of_documents(documents, ~is_taken))
        return documents, kept, ScannedText(found.stream.base, self._candidates_key(index), ranges.without(whole, kept))

    def _filtered(self, index: int, key: str, screener: Screener, earlier: list[TokenStream] | None) -> Selection:
        name, workspace, stream = self.text.name, self.text.workspace, self.text.round(index).stream
        documents, kept, text = self._candidates(index)
        offsets, taken_tokens = offsets_of(documents), ranges.total(kept)
        is_candidate = ranges.contains(kept, offsets[:-1])
        is_of_held_out_group = is_candidate & is_among(documents["group"], self._held_out_groups(screener))
        is_candidate &= ~is_of_held_out_group

        screened = screener.screen(text, text if index == 0 else self._candidates(0)[2], f"{name}, screening")
        is_contaminated, is_duplicate = np.zeros((2, len(documents)), bool)
        is_contaminated[offsets.searchsorted(screened.contaminated, side="right") - 1] = True
        is_contaminated &= ~is_of_held_out_group
        files = {}
        if earlier is not None:
            rows, label = np.flatnonzero(is_candidate), f"{name}, duplicates"
            duplicates, files[HASHES] = find_duplicates(documents, rows, earlier, workspace, key, label)
            is_duplicate[duplicates] = True
        kept = ranges.without(kept, of_documents(documents, is_contaminated | is_duplicate | is_of_held_out_group))
        same_texts = of_documents(documents, self._has_held_out_text(documents, screener))
        clean = ranges.without(kept, ranges.union(screened.copies.in_training, same_texts))
        copied_starts, _ = ranges.cut_at(ranges.without(kept, clean), offsets)

        copied_sets = (
            screener.index.documents["set"][screened.copies.documents(screener.index)] if len(copied_starts) else []
        )
        notes = {
            "taken_tokens": taken_tokens,
            "left_out": {
                "contaminated": int(is_contaminated.sum()),
                "duplicates": int((is_duplicate & ~is_contaminated).sum()),
                "of_held_out_groups": int(is_of_held_out_group.sum()),
                "held_out_copies": len(distinct(offsets.searchsorted(copied_starts, side="right"))),
            },
            "mostly_boilerplate": screened.mostly_boilerplate,
            "copied_tokens": ranges.total(kept) - ranges.total(clean),
            "copied_documents": dict(Counter(screener.sets[number].digest for number in copied_sets)),
        }
        selection = selection_of(stream.base, documents, clean, self.text.tokenizer, notes, stream.digest)
        return replace(selection, files=files)

    @property
    def mostly_boilerplate(self) -> int:
        """The held-out documents that consist of text which many others have, among them this source's."""
        return self._selections[0].notes.get("mostly_boilerplate", 0) if 0 in self._selections else 0

    def say_what_was_copied(self) -> None:
        """In the rounds that this launch has opened."""
        notes = [selection.notes for selection in self._selections.values()]
        if copies := sum(each["left_out"]["held_out_copies"] for each in notes):
            copied = self._copied_by_set(notes)
            other = "one of the sets" if self.text.source.template else "an earlier set"
            verb = "validate" if len(copied) > 1 else "validates"
            say(
                f"{self.text.name}: left out of training, since {', '.join(copied) or other} {verb} on "
                f"it: {copies:,} {'documents or passages' if copies > 1 else 'document or passage'}, with "
                f"{sum(each['copied_tokens'] for each in notes):,} tokens. Held-out documents that had a copy or a "
                f"near-copy there: {sum(copied.values()):,}."
            )

    def _copied_by_set(self, notes: Sequence[dict]) -> dict[str, int]:
        """A document that has copies in several rounds counts in each."""
        counts = {
            name: sum(each["copied_documents"].get(stream.digest, 0) for each in notes)
            for name, stream in self._filters.sets.items()
        }
        return {
            name: min(number, max(1, self._filters.sets[name].documents)) for name, number in counts.items() if number
        }

    def _nothing_left(self, selection: TokenStream) -> UserError:
        name, left_out = self.text.name, selection.notes["left_out"]
        if copied := self._copied_by_set([selection.notes]):
            is_own = self._held_out is not None and list(selection.notes["copied_documents"]) == [self._held_out.digest]
            remedy = "It repeats itself: add other text" if is_own else "Remove one of them"
            return UserError(
                f"All the text of the training source {name} is also in the validation set {', '.join(copied)}, so "
                f"nothing is left to train on. {remedy}, or set data.validation=0."
            )
        if left_out["contaminated"]:
            remedy = (
                "Divide it into smaller documents with split_on, or keep the tasks' text with data.decontaminate=[]."
            )
        elif left_out.get("of_held_out_groups"):
            remedy = "A validation set has text of each of its groups. Add other groups, or leave group_by out."
        elif left_out["duplicates"]:
            remedy = "An earlier source has them all. Remove one of the two, or set data.dedup=false."
        else:
            remedy = "All of it is held out. Add text, or set data.validation=0."
        found = ", ".join(f"{number:,} {kind.replace('_', ' ')}" for kind, number in left_out.items() if number)
        return UserError(f"The source {name} has no documents to use{f' ({found})' if found else ''}. {remedy}")


def _end_to_end(streams: Sequence[TokenStream]) -> Selection:
    token_type = max((each.type for each in streams), key=lambda kind: (kind.is_masked, kind.is_marked))
    base = Joined([(each.path, len(each)) for each in streams], token_type)
    lengths, marking = np.array([len(each) for each in streams]), None
    if "block_size" in streams[0].notes:
        lengths[:-1] -= 1  # The next one's first token takes the place of each one's last label.
        padding = sum(each.marking.padding for each in streams if each.marking)
        marking = Marking(token_type.is_masked, padding, key_of([each.unpacked_digest for each in streams]))
    totals = Totals(*(sum(getattr(each, name) for each in streams) for name in ("documents", "text_bytes", "labelled")))
    notes = {key: value for key, value in streams[0].notes.items() if key == "block_size"}
    digest = key_of([each.digest for each in streams])
    return Selection(base, Pieces.of(np.array(base.starts[:-1]), lengths), totals, digest, marking, notes)
