"""The order of blocks: computed, never stored, and free of any library's random numbers.

This is a stored format. A checkpoint only means something with the order that it was trained in, so any change to
what these functions return needs a new `FORMAT`, with the old one kept for old runs.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.data.blocks import count_blocks
from pipeline.data.mixture import Mixture, settled_weights

FORMAT = 1
_ROUNDS = 6
_GROUPS = 128


@dataclass(frozen=True)
class Supply:
    """What the order needs to know of a source."""

    digest: str
    tokens: int
    weight: float | None = None
    blocks_used: int = 0
    """By earlier stages and runs, before this mixture began."""
    packed: bool = False
    """Its blocks hold whole documents, so a window may begin nowhere else."""
    span: int = 0
    """The tokens that stay together in an epoch's order, by default a block's. With a multiple of every block size
    that will read the source, each can go on to text that the others have not seen."""


class BlockOrder:
    """Maps each position in a run to a source and a token offset in it."""

    def __init__(
        self, supplies: Sequence[Supply], block_size: int, windows: Literal["shuffled", "random"], seed: int
    ) -> None:
        self._supplies = supplies
        self._block_size = block_size
        self._windows = windows
        self._keys = [stable_seed(seed, supply.digest) for supply in supplies]
        sizes = [count_blocks(supply.tokens, block_size) for supply in supplies]
        self.mixture = Mixture(settled_weights([supply.weight for supply in supplies], sizes))

    def blocks(self, start: int, stop: int, share: slice = slice(None)) -> list[tuple[int, int]]:
        """`(source, offset)` for the positions `range(start, stop)[share]`."""
        sources, draws = np.array(self.mixture.draws(start, stop)[share], np.uint64).reshape(-1, 2).T
        offsets = np.empty_like(draws)
        for source in set(sources.tolist()):
            offsets[sources == source] = self._offsets(source, draws[sources == source])
        return list(zip(sources.tolist(), offsets.tolist(), strict=True))

    def blocks_used(self, position: int) -> list[int]:
        """How many blocks each source has given before `position`."""
        counts = self.mixture.counts(position)
        return [supply.blocks_used + count for supply, count in zip(self._supplies, counts, strict=True)]

    def _offsets(self, source: int, draws: np.ndarray) -> np.ndarray:
        supply, key = self._supplies[source], np.uint64(self._keys[source])
        draws = draws + np.uint64(supply.blocks_used)
        if self._windows == "random" and not supply.packed:
            return _scramble(_scramble(draws) ^ key) % np.uint64(supply.tokens - self._block_size)
        span = supply.span or self._block_size
        spans, per_span = count_blocks(supply.tokens, span), span // self._block_size
        epochs, places = np.divmod(draws, np.uint64(spans * per_span))
        keys = _scramble(_scramble(epochs) ^ key)
        if per_span > 1:  # The blocks of a group of spans are shuffled together, so that neighbours seldom meet.
            group = np.uint64(_group_size(spans) * per_span)
            firsts = places // group * group
            sizes = np.minimum(group, np.uint64(spans * per_span) - firsts)
            for size in set(sizes.tolist()):
                at = sizes == size
                places[at] = firsts[at] + _permute((places - firsts)[at], size, _scramble(keys ^ firsts)[at])
        places, within = np.divmod(places, np.uint64(per_span))
        return _permute(places, spans, keys) * np.uint64(span) + within * np.uint64(self._block_size)


def used_in_other_blocks(supply: Supply, old_size: int, new_size: int) -> int:
    """Its `blocks_used` in blocks of another size. The rest of a group that was begun waits for the next epoch."""
    spans, per_span = count_blocks(supply.tokens, supply.span), supply.span // old_size
    (epochs, place), group = divmod(supply.blocks_used, spans * per_span), _group_size(spans)
    return (epochs * spans + min(spans, -(-place // (group * per_span)) * group)) * (supply.span // new_size)


def _group_size(spans: int) -> int:
    return -(-spans // _GROUPS)


def stable_seed(*parts: int | str) -> int:
    """A 63-bit number that depends on `parts` alone, in every version of Python."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _scramble(values: np.ndarray) -> np.ndarray:
    """A bijection on 64-bit integers in which each bit affects all others: the SplitMix64 finalizer."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def _permute(places: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in its key's permutation of `range(size)`.

    A Feistel network permutes the smallest square that holds `size`. What lands outside goes through it again.
    """
    side = np.uint64(math.isqrt(size - 1) + 1)
    places, outside = places.copy(), np.arange(len(places))
    while len(outside):
        left, right = np.divmod(places[outside], side)
        for round_ in range(_ROUNDS):
            noise = _scramble(keys[outside] + right * np.uint64(_ROUNDS) + np.uint64(round_))
            left, right = right, (left + noise % side) % side
        places[outside] = left * side + right
        outside = outside[places[outside] >= size]
    return places
