"""Making a source's store again from its files, for a run that has lost its cache. The run's digests then check it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from pipeline.corpus.holdout import hash_split_works, is_held_out
from pipeline.corpus.records import Outcome
from pipeline.corpus.selections import is_example, of_documents, selection_of
from pipeline.errors import UserError
from pipeline.filesystem.atomic import write_json
from pipeline.ingest.documents import read_utf8
from pipeline.ingest.inputs import Input
from pipeline.ingest.part_rows import PartRows
from pipeline.ingest.parts import Part, whole_parts
from pipeline.ingest.readers import Conversation
from pipeline.ingest.tokenizing import Tokenizing, joined
from pipeline.migrations.streams.chats import RELEASED_RULES
from pipeline.migrations.streams.contamination import WordRuns
from pipeline.store import ranges
from pipeline.store.cache import exists, key_of
from pipeline.store.documents import documents_of, offsets_of
from pipeline.store.pieces import Gathered
from pipeline.store.ranges import Ranges
from pipeline.store.stream import Joined, digest_of
from pipeline.tokenization.tokenizer import Tokenizer
from pipeline.workers.workspace import Workspace

_READING = 3


@dataclass(frozen=True)
class StoreJob:
    workspace: Workspace
    name: str
    input: Input
    tokenizer: Tokenizer
    share: float
    dedup: bool
    benchmarks: Sequence[Input]
    tasks: Sequence[Input]
    """Benchmarks whose documents are a task's examples."""
    block_size: int

    def result(self) -> Outcome | None:
        """If the cache has a store of these very files."""
        cache = self.workspace.cache
        entry = cache.recall(self._key)
        found = Outcome(**entry) if entry and exists(cache.stores / entry["store"], below=cache.root) else None
        return found if found and self._reads_as(found) else None

    def run(self) -> Outcome:
        base, parts = self._tokenized()
        documents = documents_of(base)
        is_broken = is_example(documents, base.type) & (documents["tokens"] > self.block_size)
        is_contaminated = self._contaminated(base, documents, parts) & ~is_broken
        is_kept = ~is_broken & ~is_contaminated
        if count := self.input.source.token_count:
            is_kept &= np.cumsum(documents["tokens"] * is_kept, dtype=np.int64) - documents["tokens"] < count
        candidates = int(is_kept.sum())
        if self.dedup:
            rows = np.flatnonzero(is_kept)
            _, firsts = np.unique(documents[["hash_high", "hash_low"]][rows], return_index=True)
            is_kept = np.isin(np.arange(len(documents)), rows[firsts])
        if not is_kept.any():
            raise UserError(f"The source {self.name} has no documents to use. Check its files and text_field.")

        is_held = is_held_out(documents, self.share)
        by_position = bool(self.share) and not hash_split_works(is_held[is_kept], self.share)
        splits = {"train": of_documents(documents, is_kept & ~is_held)}
        if self.share:
            splits["validation"] = of_documents(documents, is_kept & is_held)
        if by_position:
            splits["train"], splits["validation"] = self._split_by_position(documents, is_kept, base.is_masked)
        outcome = Outcome(
            store=self._write(base, documents, splits),
            by_position=by_position,
            duplicates=candidates - int(is_kept.sum()),
            contaminated=int(is_contaminated.sum()),
            broken=int(is_broken.sum()),
            reading=_READING,
        )
        self.workspace.cache.remember(self._key, asdict(outcome))
        return outcome

    @cached_property
    def _key(self) -> str:
        benchmarks = list(map(_input_key, (*self.tasks, *self.benchmarks)))
        settings = [1, _reading(self.input), self.tokenizer.digest, float(self.share), self.dedup, benchmarks]
        settings += [self.tokenizer.config] if self.input.source.format == "chat" else []
        return key_of([[*settings, self.block_size] if self._may_have_masks else settings, _input_key(self.input)])

    @property
    def _may_have_masks(self) -> bool:
        kind, files = self.input.source.format, self.input.files
        return kind == "chat" or (kind == "tokens" and any(file.format != "tokens" for file in files))

    def _reads_as(self, earlier: Outcome) -> bool:
        """Whether the rules by which that store was made give, for this source, what the last of these formats' do."""
        if earlier.reading != 2:
            return earlier.reading == _READING
        start = self.tokenizer.start_token
        starts_inside = self.tokenizer.start_id in self.tokenizer.encode(f"a{start} {start}")
        return not (starts_inside or earlier.held_out_copies or self.tasks or self._may_have_masks)

    def _tokenized(self) -> tuple[Joined, list[Part]]:
        """The first parts, as far as they surely reach `max_tokens`."""
        tokenizing = Tokenizing(self.name, self.input, self.tokenizer, self.workspace, RELEASED_RULES)
        parts, count = whole_parts(self.input.files, self.input.source), self.input.source.token_count
        taken = 1 if count else len(parts)
        while True:
            base = joined(tokenizing.run(parts[:taken]), self.tokenizer, self.workspace.cache)
            if taken >= len(parts) or (
                count and len(base) >= count and self._usable_tokens(base, parts[:taken]) >= count
            ):
                return base, parts[:taken]
            taken += 1 + taken // 4

    def _usable_tokens(self, base: Joined, parts: list[Part]) -> int:
        documents = documents_of(base)
        is_broken = is_example(documents, base.type) & (documents["tokens"] > self.block_size)
        return int(documents["tokens"][~is_broken & ~self._contaminated(base, documents, parts)].sum(dtype=np.int64))

    def _contaminated(self, base: Joined, documents: np.ndarray, parts: list[Part]) -> np.ndarray:
        if not (self.benchmarks or self.tasks):
            return np.zeros(len(documents), bool)
        texts, examples = (
            (text for found in inputs for text in read_utf8(found.source, found.files, read_chat=RELEASED_RULES.read))
            for inputs in (self.benchmarks, self.tasks)
        )
        runs = WordRuns(texts, examples)
        if self.input.source.format == "tokens":
            ids = (base.read(*bounds).tolist() for bounds in pairwise(offsets_of(documents).tolist()))
            return np.array([runs.overlap(self.tokenizer.backend.decode(each).encode()) for each in ids], bool)
        found = [xxhash.xxh3_128_intdigest(content) >> 64 for content, text in self._texts(parts) if runs.overlap(text)]
        return np.isin(documents["hash_high"], np.array(found, np.uint64))

    def _texts(self, parts: list[Part]) -> Iterator[tuple[bytes, bytes]]:
        """What each document's hash is of, and its text."""
        for part in parts:
            for _, _, row in PartRows(part, self.input.source, self.tokenizer, RELEASED_RULES.read).read():
                if isinstance(row, Conversation):
                    yield row.content, row.text.encode()
                elif isinstance(row, bytes):
                    yield row, row

    def _split_by_position(self, documents: np.ndarray, is_kept: np.ndarray, is_masked: bool) -> tuple[Ranges, Ranges]:
        """The last tokens are held out, and the earlier copies of the documents that they are of are dropped."""
        rows = np.flatnonzero(is_kept)
        ends = offsets_of(documents[rows])[1:]
        cut = max(1, int(ends[-1]) - max(1, round(int(ends[-1]) * self.share)))
        if is_masked:
            cut = int(ends[max(0, int(ends.searchsorted(cut, "right")) - 1)])
        hashes, is_held = documents["hash_high"][rows], ends > cut
        last = int(ends.searchsorted(cut))
        offsets = offsets_of(documents)
        position = offsets[rows[last] + 1] - (ends[last] - cut)
        kept = of_documents(documents, rows[is_held | ~np.isin(hashes, hashes[is_held])])
        return ranges.without(kept, ranges.between(position, offsets[-1])), ranges.without(
            kept, ranges.between(0, position)
        )

    def _write(self, base: Joined, documents: np.ndarray, splits: dict[str, Ranges]) -> str:
        selections = {name: selection_of(base, documents, kept, self.tokenizer) for name, kept in splits.items()}
        digests = {name: digest_of(Gathered(base, selection.pieces)) for name, selection in selections.items()}
        target = self.workspace.cache.stores / key_of([self.tokenizer.digest, list(digests.values())])

        def fill(draft: Path) -> None:
            write_json(draft / "about.json", {"name": self.name, "tokenizer": self.tokenizer.digest})
            for name, selection in selections.items():
                (draft / name).mkdir()
                replace(selection, digest=digests[name]).write(draft / name, target / name)

        return self.workspace.make_once(target, fill).name


def _reading(found: Input) -> list:
    source = found.source
    later = source.model_dump(include={"format", "records", "separator", "dtype"}, exclude_none=True)
    first = [source.text_field, source.split_on, source.delimiter, source.encoding, source.token_count, not source.hub]
    return [*first, *later.items()]


def _input_key(found: Input) -> str:
    return key_of([_reading(found), [[file.location, file.size, file.changed] for file in found.files]])
