"""Which held-out tokens a run scores, and each set's share of `val_loss`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.data.corpus import Corpus
from pipeline.data.mixture import settled_weights
from pipeline.data.store import TokenStream
from pipeline.ingest.cache import key_of
from pipeline.recipe.schema import EvalSettings


def spread_offsets(tokens: int, block_size: int, max_tokens: int, subset: str = "spread") -> Sequence[int]:
    """Every block of a stream, the short last one too. Over the cap, as many as fit: evenly spaced, or the `first`."""
    every = range(0, tokens - 1, block_size)
    if tokens - 1 <= max_tokens:
        return every
    count = max(1, max_tokens // block_size)
    return every[:count] if subset == "first" else [every[index * len(every) // count] for index in range(count)]


@dataclass(frozen=True)
class Scoring:
    """Each field is by the name of a set."""

    streams: dict[str, TokenStream]
    offsets: dict[str, Sequence[int]]
    shares: dict[str, float]
    fingerprints: dict[str, str]
    """Of the tokens that are scored. Two losses can be set side by side only if these are equal."""

    @classmethod
    def of(cls, corpus: Corpus, settings: EvalSettings, block_size: int) -> Self:
        sets = corpus.sets
        cap = settings.max_tokens // max(1, len(sets)) if corpus.format == 1 else settings.max_tokens
        offsets = {each.name: spread_offsets(len(each.stream), block_size, cap, settings.subset) for each in sets}
        weights = [0 if each.extra else each.weight for each in sets]
        sizes = [each.stream.labelled for each in sets]
        parts = settled_weights([None] * len(sets) if set(weights) == {0} else weights, sizes)
        return cls(
            {each.name: each.stream for each in sets},
            offsets,
            {each.name: float(part / sum(parts)) for each, part in zip(sets, parts, strict=True)},
            {each.name: _fingerprint(each.stream, offsets[each.name], block_size) for each in sets},
        )

    @property
    def fingerprint(self) -> str:
        """Of the tokens behind `val_loss`, and their shares in it."""
        return key_of(sorted((self.fingerprints[name], share) for name, share in self.shares.items() if share))

    def mean(self, by_set: dict[str, float]) -> float:
        return sum(share * by_set[name] for name, share in self.shares.items() if share)


def _fingerprint(stream: TokenStream, offsets: Sequence[int], block_size: int) -> str:
    if len(offsets) * block_size >= len(stream) - 1:
        return key_of([stream.unpacked_digest])
    if isinstance(offsets, range):
        return key_of([stream.digest, len(offsets) * block_size])
    return key_of([stream.digest, block_size, len(offsets)])
