"""What fits in a block of a conversation that is longer: its beginning, as far as the end of an answer."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.corpus.selections import is_example
from pipeline.store import marks
from pipeline.store.documents import conversation_starts, offsets_of
from pipeline.store.stream import Joined
from pipeline.store.tokens import Tokens


def fitting_lengths(tokens: Tokens, starts: np.ndarray, block_size: int) -> np.ndarray:
    """For the documents that begin at `starts`, each longer than a block. 0 where not even one answer fits."""
    lengths = np.zeros(len(starts), np.int64)
    for index, start in enumerate(starts.tolist()):
        is_labelled = marks.is_labelled(tokens.read_marked(start, start + block_size + 1))
        ends = np.flatnonzero(is_labelled[:-1] & ~is_labelled[1:])
        lengths[index] = ends[-1] + 1 if len(ends) else 0
    return lengths


@dataclass(frozen=True)
class TooLong:
    """How many conversations lose some of their answers, and how many all. The first of each is a row."""

    cut: int
    first_cut: int
    lost: int
    first_lost: int

    @classmethod
    def of(cls, documents: np.ndarray, tokens: Joined, block_size: int) -> Self:
        rows = np.flatnonzero(is_example(documents, tokens.type) & (documents["tokens"] > block_size))
        starts, kept = offsets_of(documents)[rows], documents["labelled"].astype(np.int64)
        stops = starts + fitting_lengths(tokens, starts, block_size)
        kept[rows] = [
            marks.is_labelled(tokens.read_marked(start, stop)).sum() if stop > start else 0
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        firsts = conversation_starts(documents)
        kept, whole = (np.add.reduceat(each, firsts, dtype=np.int64) for each in (kept, documents["labelled"]))
        cut, lost = firsts[(kept > 0) & (kept < whole)], firsts[(kept == 0) & (whole > 0)]
        return cls(len(cut), int(cut[:1].sum()), len(lost), int(lost[:1].sum()))
