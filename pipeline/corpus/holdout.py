"""Which of a source's text is held out. It depends on no seed, filter or tokenizer, and is a stored format."""

from fractions import Fraction

import numpy as np

from pipeline.corpus.groups import chosen_groups
from pipeline.corpus.selections import of_documents, sample_of, selection_of
from pipeline.corpus.sorting import distinct, is_among
from pipeline.corpus.source_text import Round, SourceText
from pipeline.errors import UserError
from pipeline.listing.sizes import BYTES_PER_TOKEN
from pipeline.store import ranges
from pipeline.store.cache import key_of
from pipeline.store.documents import NO_GROUP, conversation_starts, documents_of, offsets_of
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
    """That share of the source, all taken from its first round. Its notes say how it was chosen."""
    first, facts = text.round(0), text.facts
    if facts.first_round_bytes:
        wanted_bytes = min(share * facts.size_bytes, MOST_TOKENS * BYTES_PER_TOKEN)
        # Training loses a group in every round, so the first can't give more than its own share of them.
        most = share if text.source.group_by else max(share, _MOST_OF_A_FIRST_ROUND)
        share = min(wanted_bytes / facts.first_round_bytes, most)
    elif text.source.token_count:
        share *= min(1.0, facts.size_bytes / facts.listed_bytes)
    name = f"held-out-{key_of([first.stream.path.name, share])}"
    is_limited = bool(facts.first_round_bytes) and not text.for_tokenizer  # which must stay clear of all that may be
    if text.source.group_by:
        return text.stored(f"{name}-groups", lambda: _held_out_groups(text, share, is_limited))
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
        kept = of_documents(documents, _within_limit(documents, is_held, is_limited))
    return selection_of(base, documents, kept, tokenizer, {"by_position": by_position})


def _held_out_groups(text: SourceText, share: float, is_limited: bool) -> Selection:
    """Groups are measured in documents, or in conversations, which no tokenizer changes."""
    first = text.round(0)
    documents = first.documents()
    of_each = documents["group"][conversation_starts(documents)]
    groups, sizes = np.unique(of_each[of_each != NO_GROUP], return_counts=True)
    if len(groups) < 2:
        hint = " A folder is the first below the glob's fixed part." if text.source.group_by == "folder" else ""
        raise UserError(
            f"The source {text.name} has {'only one group' if len(groups) else 'no group'} by `group_by: "
            f"{text.source.group_by}`, and it takes two to hold one out.{hint} Group by something else, leave group_by "
            "out, or list other text under data.validation."
        )
    wanted = max(share * len(of_each), min(_FEWEST_EXPECTED_DOCUMENTS, len(of_each) / 4))
    rows = _within_limit(documents, is_among(documents["group"], chosen_groups(groups, sizes, wanted)), is_limited)
    counts = {
        "groups": len(groups),
        "held_out_groups": len(distinct(documents["group"][rows])),
        "without_group": int((of_each == NO_GROUP).sum()),
    }
    notes = {"by_position": False, "grouping": counts}
    return selection_of(first.stream.base, documents, of_documents(documents, rows), text.tokenizer, notes)


def _within_limit(documents: np.ndarray, is_held: np.ndarray, is_limited: bool) -> np.ndarray:
    rows = np.flatnonzero(is_held)
    if not is_limited:
        return rows
    rows = rows[np.argsort(documents["hash_high"][rows], kind="stable")]
    return rows[: max(1, offsets_of(documents[rows])[1:].searchsorted(MOST_TOKENS, side="right"))]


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
