"""Stored tokens as documents of words, a chunk at a time. So text is compared without its files, which may be gone."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pipeline.corpus.words import find_words
from pipeline.store import marks, ranges
from pipeline.store.ranges import Ranges
from pipeline.store.tokens import Tokens
from pipeline.tokenization.spelling import SPECIAL, Spelling

CHUNK_TOKENS = 2**17
# A document that is longer than a chunk is cut. Its pieces overlap, so that no short passage is in neither.
_OVERLAP_TOKENS = 2**12
_ROLES = find_words(b"system user assistant model human").hashes


class TextChunk:
    def __init__(self, offset: int, tokens: np.ndarray, spelling: Spelling, is_masked: bool) -> None:
        self.offset, self.tokens, self.is_masked = offset, tokens, is_masked
        text, self._token_bytes = spelling.spell(tokens & marks.ID)
        self.words, self._bytes = find_words(text), np.frombuffer(text, np.uint8)
        if is_masked and len(self.words):  # A template's names for the speakers are no part of what was said.
            follows_special = self._bytes[self.words.starts - 1] == SPECIAL[0]
            self.words = self.words.without(follows_special & np.isin(self.words.hashes, _ROLES))
        bounds = np.concatenate([[0], 1 + np.flatnonzero(marks.is_start(tokens[1:])), [len(tokens)]])
        self.bounds = offset + bounds
        """Where each document begins in the stream, and where the last one ends."""
        self.first_words = self.words.starts.searchsorted(self._token_bytes[bounds])
        """The same in words of the chunk."""

    @cached_property
    def document_words(self) -> np.ndarray:
        return np.diff(self.first_words)

    @cached_property
    def document_hashes(self) -> np.ndarray:
        """Equal for documents that have the same words."""
        return self.words.hashes_between(self.first_words[:-1], self.first_words[1:])

    def first_words_asked(self) -> np.ndarray:
        """For each conversation, the first word of the turn before its first answer, which follows any system prompt.

        Special tokens show where turns begin. Without them, and in other text, it is the document's first word.
        """
        firsts, starts = self.first_words[:-1], self.words.starts
        if not (self.is_masked and len(starts)):
            return firsts
        specials = np.append(0, np.flatnonzero(self._bytes == SPECIAL[0]))

        def first_word_of_turn(positions: np.ndarray) -> np.ndarray:
            return starts.searchsorted(specials[specials.searchsorted(positions, side="right") - 1])

        labelled = np.append(np.flatnonzero(marks.is_labelled(self.tokens)), len(self.tokens))
        answers = labelled[labelled.searchsorted(self.bounds[:-1] - self.offset)]
        last_words_asked = np.maximum(first_word_of_turn(self._token_bytes[answers]) - 1, 0)
        has_answer = answers < self.bounds[1:] - self.offset
        return np.where(has_answer, np.maximum(firsts, first_word_of_turn(starts[last_words_asked])), firsts)

    def documents_at(self, words: np.ndarray) -> np.ndarray:
        return self.first_words.searchsorted(words, side="right") - 1

    def is_within_document(self, words: np.ndarray, length: int) -> np.ndarray:
        """For the runs of that length that begin at these words."""
        return words + length <= self.first_words[self.documents_at(words) + 1]

    def starts_of(self, words: np.ndarray) -> np.ndarray:
        """The position in the stream of the token in which each word begins."""
        return self.offset + self._token_bytes.searchsorted(self.words.starts[words], side="right") - 1

    def stops_of(self, words: np.ndarray) -> np.ndarray:
        return self.offset + self._token_bytes.searchsorted(self.words.stops[words])


def text_chunks(
    stream: Tokens, spelling: Spelling, start: int = 0, stop: int | None = None, skipped: Ranges = ranges.NONE
) -> Iterator[TextChunk]:
    """Of the documents that begin in a range, whose bounds are multiples of `CHUNK_TOKENS`. `skipped` has no words."""
    stop = len(stream) if stop is None else min(stop, len(stream))
    first, _ = _boundary(stream, start)
    for position in range(start + CHUNK_TOKENS, stop + CHUNK_TOKENS, CHUNK_TOKENS):
        following, cuts_document = _boundary(stream, position)
        end = min(len(stream), following + _OVERLAP_TOKENS) if cuts_document else following
        if first < end:
            tokens = stream.read_marked(first, end)
            for hole_start, hole_stop in (ranges.clipped(skipped, first, end) - first).tolist():
                hole = tokens[hole_start:hole_stop]
                hole[:] = hole & marks.START | (stream.start_id or 0)
            yield TextChunk(first, tokens, spelling, stream.is_masked)
        first = following


def _boundary(stream: Tokens, position: int) -> tuple[int, bool]:
    """The first start of a document within a chunk from here, or failing that, here. And whether it failed."""
    if position == 0 or position >= len(stream):
        return min(position, len(stream)), False
    for reach in (CHUNK_TOKENS // 32, CHUNK_TOKENS):
        found = np.flatnonzero(marks.is_start(stream.read_marked(position, min(len(stream), position + reach))))
        if len(found):
            return position + int(found[0]), False
    return (len(stream), False) if position + CHUNK_TOKENS >= len(stream) else (position, True)
