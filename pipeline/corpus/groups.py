"""A source's `group_by`: which groups are held out, and which documents belong to the groups of other text."""

from collections.abc import Iterable, Iterator

import numpy as np

from pipeline.corpus.selections import of_documents
from pipeline.corpus.sorting import distinct, is_among
from pipeline.store import ranges
from pipeline.store.documents import NO_GROUP, documents_of, has_groups, offsets_of
from pipeline.store.ranges import Ranges
from pipeline.store.stream import TokenStream

NO_GROUPS = np.empty(0, np.uint64)


def chosen_groups(groups: np.ndarray, sizes: np.ndarray, wanted: float) -> np.ndarray:
    """Some of two or more, whose sizes come to about `wanted`, and never all. This is a stored format.

    They are taken in the order of their hashes, except for any that would make it more than twice as much.
    """
    is_chosen, total = np.zeros(len(groups), bool), 0
    most = min(2 * wanted, (wanted + sizes.sum()) / 2)
    for index, size in enumerate(sizes.tolist()):
        if total >= wanted:
            break
        if total + size <= most:
            is_chosen[index], total = True, total + size
    if 2 * total < wanted:  # Each of the others is too large, so the smallest has to do, unless it is most of all.
        smallest = min(np.flatnonzero(~is_chosen), key=sizes.__getitem__, default=0)
        is_chosen[smallest] |= not total or 2 * (total + sizes[smallest]) <= sizes.sum()
    if is_chosen.all():
        is_chosen[sizes.argmax()] = False
    return groups[is_chosen]


def groups_in(streams: Iterable[TokenStream]) -> np.ndarray:
    """Those of which any of them has some text, in ascending order."""
    found = [documents["group"] for documents in map(_documents_in, _with_groups(streams))]
    groups = distinct(np.concatenate([NO_GROUPS, *found]))
    return groups[groups != NO_GROUP]


def whole_documents_in(selection: TokenStream) -> np.ndarray:
    """The rows of its segments' tables of which it has every token."""
    documents = documents_of(selection.base)
    return documents[_tokens_within(documents, selection.pieces.origins()) == documents["tokens"]]


def _documents_in(selection: TokenStream) -> np.ndarray:
    """The rows of its segments' tables of which it has any part."""
    documents = documents_of(selection.base)
    return documents[_tokens_within(documents, selection.pieces.origins()) > 0]


def of_groups_seen(whole: TokenStream, seen: Ranges, trained: Iterable[TokenStream]) -> Ranges:
    """The positions in a validation set of the groups that a model has been `trained` on.

    Earlier text may have had no groups. A group then counts if most of its tokens are among those `seen`.
    """
    if not any(_with_groups([whole])):
        return ranges.NONE
    documents = documents_of(whole.base)
    groups, which = np.unique(documents["group"], return_inverse=True)
    seen_tokens, all_tokens = (
        np.bincount(which, _tokens_within(documents, whole.pieces.origins(within))) for within in (seen, None)
    )
    is_seen = ((2 * seen_tokens > all_tokens) | is_among(groups, groups_in(trained))) & (groups != NO_GROUP)
    return whole.pieces.positions_of(of_documents(documents, is_seen[which]))


def _with_groups(streams: Iterable[TokenStream]) -> Iterator[TokenStream]:
    return (stream for stream in streams if any(has_groups(path) for path, _ in stream.members))


def _tokens_within(documents: np.ndarray, positions: Ranges) -> np.ndarray:
    offsets = offsets_of(documents)
    starts, stops = ranges.cut_at(positions, offsets)
    return np.bincount(offsets.searchsorted(starts, side="right") - 1, stops - starts, len(documents))
