"""Which documents are held out. This is part of the store's format: changing it needs a new `READING`."""

from fractions import Fraction

import numpy as np
import xxhash

HASH = np.dtype([("high", ">u8"), ("low", ">u8")])

# Below this, chance decides the size of the held-out set more than the share does.
_FEWEST_EXPECTED_DOCUMENTS = 4


def content_hashes(texts: list[bytes]) -> np.ndarray:
    """XXH3-128 of each document's UTF-8."""
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), HASH)


def is_held_out(hashes: np.ndarray, share: float) -> np.ndarray:
    """Copies of a document fall on one side, and a larger share holds out all that a smaller one does."""
    return hashes["high"] < np.uint64(int(Fraction(share) * 2**64))


def hash_split_works(documents_by_split: list[int], share: float) -> bool:
    """If this holds for some of a source's documents, it holds for all of them."""
    expected = sum(documents_by_split) * min(share, 1 - share)
    return share == 0 or (expected >= _FEWEST_EXPECTED_DOCUMENTS and min(documents_by_split) > 0)


def position_cut(tokens: int, share: float) -> int:
    """How many of the stream's tokens to train on, when its end is held out instead."""
    return max(1, tokens - max(1, round(tokens * share)))
