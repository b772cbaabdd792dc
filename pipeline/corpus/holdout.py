"""Which of a source's text is held out. It depends on no seed, filter or tokenizer, and is a stored format."""

from fractions import Fraction

import numpy as np

from pipeline.corpus.selections import of_documents, sample_of, selection_of
from pipeline.corpus.source_text import Round, SourceText
from pipeline.listing.sizes import BYTES_PER_TOKEN
from pipeline.store import ranges
from pipeline.store.cache import key_of
from pipeline.store.documents import conversation_starts, documents_of, offsets_of
from pipeline.store.stream import Joined, Selection, TokenStream
from pipeline.store.tokens import Tokens
from pipeline.tokenization.tokenizer import Tokenizer

MOST_TOKENS = 10_000_000
"""Of a source that has several rounds."""

# Below this, chance decides the size of the held-out set more than the share does.
_FEWEST_EXPECTED_DOCUMENTS = 4
_MOST_OF_A_FIRST_ROUND = 0.7
_MOST_BYTES_OF_A_TOKEN = 8  # on average


def held_out_part(text: SourceText, share: float) -> TokenStream:
    """That share of the source, all taken from its first round. Its notes say whether it is `by_position`."""
    first, facts = text.round(0), text.facts
    if facts.first_round_bytes:
        wanted_bytes = min(share * facts.size_bytes, MOST_TOKENS * BYTES_PER_TOKEN)
        share = min(wanted_bytes / facts.first_round_bytes, max(share, _MOST_OF_A_FIRST_ROUND))
    elif text.source.token_count:
        share *= min(1.0, facts.size_bytes / facts.listed_bytes)
    name = f"held-out-{key_of([first.stream.path.name, share])}"
    is_limited = bool(facts.first_round_bytes) and not text.for_tokenizer  # which must stay clear of all that may be
    return text.stored(name, lambda: _held_out(first, share, is_limited, text.tokenizer))


def whole_set(text: SourceText) -> TokenStream:
    """A source that is listed to validate on: all of it, or a sample of its count in `max_tokens`."""
    limit, rounds = text.source.token_count, [text.round(0).stream]
    if limit and text.for_tokenizer:  # Its tokens are bytes, and the set must have all that it may have later.
        limit *= _MOST_BYTES_OF_A_TOKEN
    while not text.is_last(len(rounds) - 1) and sum(map(len, rounds)) < (limit or np.inf):
        rounds.append(text.round(len(rounds)).stream)

    def select() -> Selection:
        token_type = max((each.type for each in rounds), key=lambda kind: (kind.is_masked, kind.is_marked))
        base = Joined([member for each in rounds for member in each.members], token_type)
        documents = documents_of(base)
        chosen = sample_of(documents, np.ones(len(documents), bool), limit or len(base))
        return selection_of(base, documents, of_documents(documents, chosen), text.tokenizer)

    return text.stored(f"validation-{key_of([[each.path.name for each in rounds], limit])}", select)


def is_held_out(documents: np.ndarray, share: float) -> np.ndarray:
    """Copies of a document fall on one side, and a larger share holds out all that a smaller one does."""
    return documents["hash_high"] < np.uint64(int(Fraction(share) * 2**64))


def hash_split_works(is_held: np.ndarray, share: float) -> bool:
    return len(is_held) * min(share, 1 - share) >= _FEWEST_EXPECTED_DOCUMENTS and 0 < is_held.sum() < len(is_held)


def _held_out(first: Round, share: float, is_limited: bool, tokenizer: Tokenizer) -> Selection:
    documents, base = first.documents(), first.stream.base
    is_held = is_held_out(documents, share)
    by_position = not hash_split_works(is_held[conversation_starts(documents)], share)
    if by_position:
        start = _cut(base, documents, share, tokenizer)
        kept = ranges.between(
            max(start, len(base) - MOST_TOKENS) if is_limited and not base.is_masked else start, len(base)
        )
    else:
        rows = np.flatnonzero(is_held)
        if is_limited:
            rows = rows[np.argsort(documents["hash_high"][rows], kind="stable")]
            rows = rows[: max(1, offsets_of(documents[rows])[1:].searchsorted(MOST_TOKENS, side="right"))]
        kept = of_documents(documents, rows)
    return selection_of(base, documents, kept, tokenizer, {"by_position": by_position})


def _cut(tokens: Tokens, documents: np.ndarray, share: float, tokenizer: Tokenizer) -> int:
    """Where the last `share` of the bytes begins. Conversations are counted instead, and none is cut."""
    offsets = offsets_of(documents)
    if tokens.is_masked:
        bounds = np.append(offsets[conversation_starts(documents)], offsets[-1])
        count = len(bounds) - 1
        return int(bounds[max(1, count - max(1, round(count * share)))])
    ends = np.cumsum(documents["text_bytes"] + np.int64(1))  # A document's start counts as a byte.
    cut_bytes = max(1, ends[-1] - max(1, round(int(ends[-1]) * share)))
    row = min(int(ends.searchsorted(cut_bytes, side="right")), len(documents) - 1)
    tail_bytes, start, stop = int(ends[row] - cut_bytes), int(offsets[row]), int(offsets[row + 1])
    if tail_bytes > documents["text_bytes"][row]:
        return start
    ending = tokens.read(max(start + 1, stop - tail_bytes - 1), stop)
    tail_tokens = np.cumsum(tokenizer.token_bytes[ending[::-1]]).searchsorted(tail_bytes, side="right")
    return stop - int(tail_tokens)
