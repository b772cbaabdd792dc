"""The five-word runs of all validation sets, so that one pass over the training text finds copies of any of them.

Copies are judged by *passage*. A passage is a whole document, or a window of a long one, since a copy of a part of that
would never reach half of it. Each answer of a conversation is a passage too, whatever comes before and after it.
A system prompt and its tools are in no passage, since different conversations share them.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pipeline.corpus import database
from pipeline.corpus.hash_set import HashSet, mapped
from pipeline.corpus.sorting import distinct
from pipeline.corpus.text_chunks import TextChunk, text_chunks
from pipeline.store import marks
from pipeline.store.tokens import Tokens
from pipeline.tokenization.spelling import Spelling

RUN_WORDS = 5
RARE = 8
"""A run that this many documents have, or fewer, is never boilerplate."""

# In runs. The end of a document that a split by position has cut is seldom copied alone, so it has windows sooner.
_WINDOW, _LONG_DOCUMENT, _LONG_ENDING = 64, 512, 96
# The fewest shared runs that make a copy, however few a passage has.
_FEWEST_OF_A_DOCUMENT, _FEWEST_OF_A_WINDOW, _FEWEST_OF_AN_ANSWER = 1, 8, 4
_POSTINGS_IN_A_FILE = 2**20

_DOCUMENT = np.dtype([("set", "<u4"), ("start", "<i8"), ("stop", "<i8"), ("hash", "<u8")])
_PASSAGE = np.dtype([("document", "<u4"), ("start", "<i8"), ("stop", "<i8"), ("fewest", "u1")])


class HeldOutIndex:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.runs = HashSet(folder / "runs")
        """Each once for each passage that has it."""
        self.passage_of = mapped(folder / "passage_of", np.uint32)
        """For each entry of `runs`."""
        self.passages = mapped(folder / "passages", _PASSAGE)
        self.passage_sizes = mapped(folder / "passage_sizes", np.uint32)
        """In distinct runs."""
        self.frequent_slots = mapped(folder / "frequent_slots", np.int64)
        """Of the runs that aren't rare."""
        self.documents = mapped(folder / "documents", _DOCUMENT)
        """Those that have words. Of several with the same words, only the first has passages."""
        self.document_hashes = HashSet(folder / "document_hashes")

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return HeldOutIndex, (self._folder,)


def write_index(folder: Path, sets: Sequence[Tokens], spelling: Spelling) -> None:
    builder = _Builder(folder)
    for number, stream in enumerate(sets):
        for chunk in text_chunks(stream, spelling):
            builder.add(number, chunk)
    builder.finish()


class _Builder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._documents, self._passages = [np.empty(0, _DOCUMENT)], [np.empty(0, _PASSAGE)]
        self._document_count = self._passage_count = 0
        self._seen: set[int] = set()
        self._runs, self._passage_of = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        self._files: list[Path] = []

    def add(self, set_number: int, chunk: TextChunk) -> None:
        has_words = chunk.document_words > 0
        documents = np.empty(len(has_words), _DOCUMENT)
        documents["set"], documents["hash"] = set_number, chunk.document_hashes
        documents["start"], documents["stop"] = chunk.bounds[:-1], chunk.bounds[1:]
        numbers = self._document_count + np.cumsum(has_words) - 1
        self._documents.append(documents[has_words])
        self._document_count += int(has_words.sum())

        first_words = chunk.first_words_asked()
        run_counts = np.maximum(0, chunk.first_words[1:] - first_words + 1 - RUN_WORDS)
        for index, key in enumerate(chunk.document_hashes.tolist()):
            if key in self._seen:
                run_counts[index] = 0
            self._seen.add(key)
        document = np.repeat(np.arange(len(documents)), run_counts)
        place = np.arange(len(document)) - np.repeat(np.cumsum(run_counts) - run_counts, run_counts)
        words = first_words[document] + place
        runs = chunk.words.runs(RUN_WORDS)[words]

        longest_whole = np.full(len(documents), np.inf if chunk.is_masked else _LONG_DOCUMENT)
        if not (chunk.is_masked or marks.is_start(chunk.tokens[:1])[0]):
            longest_whole[0] = _LONG_ENDING
        windows = np.where(run_counts > longest_whole, run_counts // _WINDOW, 1)[document]
        begins = (place % _WINDOW == 0) & (place // _WINDOW < windows)
        passages = self._whole(documents, numbers, document[begins], _FEWEST_OF_A_DOCUMENT)
        later = np.flatnonzero(place[begins] > 0)
        passages["start"][later] = passages["stop"][later - 1] = chunk.starts_of(words[begins][later])
        passages["fewest"][windows[begins] > 1] = _FEWEST_OF_A_WINDOW
        self._add_passages(passages, runs, begins)

        if chunk.is_masked and len(words):
            is_labelled = marks.is_labelled(chunk.tokens)
            turns = np.cumsum(~is_labelled)  # The same for all tokens of an answer.
            first = chunk.stops_of(words) - 1 - chunk.offset
            last = chunk.stops_of(words + RUN_WORDS - 1) - 1 - chunk.offset
            is_answer = is_labelled[first] & (turns[first] == turns[last])
            begins = np.diff(turns[first][is_answer], prepend=-1) != 0
            answers = self._whole(documents, numbers, document[is_answer][begins], _FEWEST_OF_AN_ANSWER)
            self._add_passages(answers, runs[is_answer], begins)
        if sum(map(len, self._runs)) >= _POSTINGS_IN_A_FILE:
            self._write_postings()

    def finish(self) -> None:
        folder, documents = self._folder, np.concatenate(self._documents)
        (folder / "documents").write_bytes(documents.tobytes())
        HashSet.write(folder / "document_hashes", [distinct(documents["hash"])])
        (folder / "passages").write_bytes(np.concatenate(self._passages).tobytes())
        sizes = np.zeros(self._passage_count, np.uint32)
        HashSet.write(folder / "runs", self._sorted_runs(sizes))
        (folder / "passage_sizes").write_bytes(sizes.tobytes())
        with (folder / "frequent_slots").open("wb") as file:
            file.writelines(slots.tobytes() for slots in _frequent_slots(folder / "runs"))
        for path in self._files:
            path.unlink()

    def _whole(self, documents: np.ndarray, numbers: np.ndarray, chosen: np.ndarray, fewest: int) -> np.ndarray:
        """Passages that reach over the whole of the `chosen` documents."""
        passages = np.empty(len(chosen), _PASSAGE)
        passages["document"], passages["fewest"] = numbers[chosen], fewest
        passages["start"], passages["stop"] = documents["start"][chosen], documents["stop"][chosen]
        return passages

    def _add_passages(self, passages: np.ndarray, runs: np.ndarray, begins: np.ndarray) -> None:
        """`begins` says for each run whether it is the first of the next passage."""
        self._runs.append(runs)
        self._passage_of.append(self._passage_count + np.cumsum(begins) - 1)
        self._passages.append(passages)
        self._passage_count += len(passages)

    def _write_postings(self) -> None:
        self._files.append(self._folder / f"postings-{len(self._files)}.parquet")
        passages = np.concatenate(self._passage_of).astype(np.uint32)
        database.write_parquet(self._files[-1], run=np.concatenate(self._runs), passage=passages)
        del self._runs[1:], self._passage_of[1:]

    def _sorted_runs(self, sizes: np.ndarray) -> Iterator[np.ndarray]:
        """It also writes each one's passage, and counts the runs of each passage into `sizes`."""
        previous = None
        with (self._folder / "passage_of").open("wb") as file:
            for runs, passages in self._sorted_postings():
                is_new = np.append((runs[0], passages[0]) != previous, (np.diff(runs) != 0) | (np.diff(passages) != 0))
                previous = runs[-1], passages[-1]
                np.add.at(sizes, passages[is_new], np.uint32(1))
                file.write(passages[is_new].tobytes())
                yield runs[is_new]

    def _sorted_postings(self) -> Iterator[list[np.ndarray]]:
        if self._files:
            self._write_postings()
            with database.connection(self._folder) as engine:
                yield from database.batches(engine, f"FROM {database.files(self._files)} ORDER BY run, passage")
        elif len(runs := np.concatenate(self._runs)):  # So few take less time to sort than DuckDB does to start.
            order = np.argsort(runs, kind="stable")
            yield [runs[order], np.concatenate(self._passage_of).astype(np.uint32)[order]]


def _frequent_slots(path: Path) -> Iterator[np.ndarray]:
    for first in range(0, path.stat().st_size // 8, _POSTINGS_IN_A_FILE):
        before = min(first, 1)
        runs = np.fromfile(path, np.uint64, before + _POSTINGS_IN_A_FILE + RARE, offset=8 * (first - before))
        is_first = np.append(True, runs[1:] != runs[:-1])
        slots = np.flatnonzero(is_first[:-RARE] & (runs[RARE:] == runs[:-RARE]))
        yield first - before + slots[slots >= before]
