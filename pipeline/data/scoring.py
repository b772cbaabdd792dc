"""Which held-out tokens a run scores, and each set's share of `val_loss`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.corpus.prepared import Corpus
from pipeline.corpus.sizes import settled_weights
from pipeline.recipe.schema import EvalSettings
from pipeline.store.cache import key_of
from pipeline.store.stream import TokenStream


def spread_offsets(tokens: int, block_size: int, max_tokens: int, subset: str = "spread") -> Sequence[int]:
    """Where the blocks to score begin.

    These are all of a stream's blocks, unless it has more than `max_tokens`. Then they are as many as fit in that,
    evenly spaced or the `first`.
    """
    every = range(0, tokens - 1, block_size)
    if tokens - 1 <= max_tokens:
        return every
    count = max(1, max_tokens // block_size)
    return every[:count] if subset == "first" else [every[index * len(every) // count] for index in range(count)]


@dataclass(frozen=True)
class Scoring:
    """Each field maps the name of a validation set to its value."""

    streams: dict[str, TokenStream]
    block_sizes: dict[str, int]
    """The first stage's, unless a set has conversations that need a later one's."""
    offsets: dict[str, Sequence[int]]
    shares: dict[str, float]
    """Of `val_loss`. Only the sets that are part of it are listed, so with nothing held out this is empty."""
    fingerprints: dict[str, str]
    """Of the tokens that are scored. Two losses can be set side by side only if these are equal."""

    @classmethod
    def of(cls, corpus: Corpus, settings: EvalSettings, block_size: int) -> Self:
        sets = corpus.sets
        cap = settings.max_tokens // max(1, len(sets)) if corpus.format == 1 else settings.max_tokens
        sizes = {each.name: each.stream.notes.get("block_size", block_size) for each in sets}
        offsets = {each.name: spread_offsets(len(each.stream), sizes[each.name], cap, settings.subset) for each in sets}
        held_out = [each for each in sets if not each.extra]
        weights = [each.weight for each in held_out]
        if set(weights) == {0}:  # then they count by their sizes
            weights = [None] * len(held_out)
        parts = settled_weights(weights, [each.stream.labelled for each in held_out])
        return cls(
            {each.name: each.stream for each in sets},
            sizes,
            offsets,
            {each.name: float(part / sum(parts)) for each, part in zip(held_out, parts, strict=True) if part},
            {each.name: _fingerprint(each.stream, offsets[each.name], sizes[each.name]) for each in sets},
        )

    @property
    def fingerprint(self) -> str:
        """Of the tokens behind `val_loss`, and their shares in it."""
        return key_of(sorted((self.fingerprints[name], share) for name, share in self.shares.items()))

    def mean(self, by_set: dict[str, float]) -> float:
        """Weighted as `val_loss` is."""
        return sum(share * by_set[name] for name, share in self.shares.items())

    def scores_all_of(self, name: str) -> bool:
        return _covers(self.streams[name], self.offsets[name], self.block_sizes[name])


def _covers(stream: TokenStream, offsets: Sequence[int], block_size: int) -> bool:
    return len(offsets) * block_size >= len(stream) - 1


def _fingerprint(stream: TokenStream, offsets: Sequence[int], block_size: int) -> str:
    if _covers(stream, offsets, block_size):
        lost = stream.notes.get("lost_labels")  # of conversations that are longer than a block
        return key_of([stream.unpacked_digest, lost] if lost else [stream.unpacked_digest])
    if isinstance(offsets, range):
        return key_of([stream.digest, len(offsets) * block_size])
    return key_of([stream.digest, block_size, len(offsets)])
