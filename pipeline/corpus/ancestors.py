"""Keeping a validation set apart from what the model has been trained on already. Only the set can then give way."""

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from pipeline.corpus.groups import of_groups_seen
from pipeline.corpus.near_copies import Copies
from pipeline.corpus.records import Trained, Validated
from pipeline.corpus.screening import ScannedText, Screener
from pipeline.corpus.selections import selection_of
from pipeline.corpus.source_text import whole_stream
from pipeline.errors import UserError
from pipeline.store import marks, ranges
from pipeline.store.cache import key_of
from pipeline.store.documents import documents_of
from pipeline.store.pieces import Gathered, Pieces
from pipeline.store.ranges import Ranges
from pipeline.store.stream import TokenStream
from pipeline.terminal.console import say
from pipeline.tokenization.tokenizer import Tokenizer
from pipeline.workers.workspace import Workspace

_FEWEST_TOKENS = 8  # Less could not have been looked for.
_FINGERPRINT_BYTES, _MOST_FINGERPRINTS = 6, 20_000
_TOKENS_OF_A_ROUND = 2**28  # for a stream from before there were rounds


@dataclass(frozen=True)
class WantedSet:
    """A validation set as the recipe gives it, and what it has to lose."""

    name: str
    whole: TokenStream
    hash_share: float = 0.0
    """The share that was held out by the hash of each document's text, if it was."""
    left_out: Ranges | None = None
    """None until it is known."""


@dataclass(frozen=True)
class Ancestors:
    workspace: Workspace
    tokenizer: Tokenizer
    trained: Sequence[Trained]
    validated: Sequence[Validated]
    """The sets that are known to be apart from all of `trained`, and from what the run itself has prepared."""

    def recognised(self, candidate: WantedSet) -> WantedSet:
        """With what it has to lose, if an earlier launch or run has found that out."""
        for known in self.validated:
            if known.whole_digest == candidate.whole.digest:
                return replace(candidate, left_out=ranges.from_text(known.left_out))
            if known.whole_digest and known.digest == candidate.whole.digest:
                return replace(candidate, left_out=ranges.NONE)
        return candidate

    def compared(self, candidates: Sequence[WantedSet], own: Callable[[], list[list[TokenStream]]]) -> list[WantedSet]:
        """All with what they have to lose. `own` gives the rounds of each source that the run has settled."""
        unknown = [each for each in candidates if each.left_out is None]
        if not unknown:
            return list(candidates)
        readable = [*(rounds for rounds in self._rounds if rounds), *own()]
        seen = iter(self._seen_in(readable, [each.whole for each in unknown]))
        trained = [stream for rounds in readable for stream in rounds]

        def settled(candidate: WantedSet) -> WantedSet:
            lost = ranges.union(next(seen), self._not_vouched_for(candidate))
            return replace(candidate, left_out=ranges.union(lost, of_groups_seen(candidate.whole, lost, trained)))

        return [settled(each) if each.left_out is None else each for each in candidates]

    def what_is_left(self, candidate: WantedSet) -> TokenStream | None:
        whole, left_out = candidate.whole, candidate.left_out
        if left_out is None or not len(left_out):
            return whole
        kept = ranges.without(ranges.between(0, len(whole)), left_out)
        if ranges.total(kept) < _FEWEST_TOKENS:
            return None
        target = whole.path.with_name(f"unseen-{key_of([whole.path.name, ranges.to_text(left_out)])}")

        def write(draft: Path) -> None:
            base = whole.base
            selection_of(base, documents_of(base), whole.pieces.origins(kept), self.tokenizer).write(draft, target)

        return TokenStream(self.workspace.make_once(target, write))

    def say_what_was_seen(self, candidate: WantedSet, left: TokenStream | None) -> None:
        whole = candidate.whole
        if left is not whole:
            documents = max(1, whole.documents - (left.documents if left else 0))
            reason = "may have trained" if self._unreadable else "trained"
            say(
                f"{candidate.name}: left out of validation, since an earlier run {reason} on it: {documents:,} "
                f"{'documents or passages' if documents > 1 else 'document or passage'}, with "
                f"{len(whole) - len(left or ()):,} of {len(whole):,} tokens."
            )

    def record_of(self, name: str, candidate: WantedSet, left: TokenStream, block_size: int | None) -> Validated:
        key = key_of(["fingerprints", left.digest])
        joined = self.workspace.cache.worked_out(key, partial(_fingerprints_as_text, left))
        left_out = ranges.to_text(ranges.NONE if candidate.left_out is None else candidate.left_out)
        return Validated(
            name=name,
            digest=left.digest,
            whole_digest=candidate.whole.digest,
            left_out=left_out,
            fingerprints=joined,
            block_size=block_size,
        )

    def open(self, digest: str) -> TokenStream | None:
        folder = self.workspace.cache.find(digest)
        return TokenStream(folder, self.tokenizer.vocab_size, self.tokenizer.start_id) if folder else None

    @cached_property
    def _rounds(self) -> list[list[TokenStream]]:
        """Of each of `trained`. None at all, unless all are in the cache."""
        stores, found = self.workspace.cache.stores, []
        for trained in self.trained:
            rounds = [whole_stream(stores / name) for name in trained.selections if ".." not in name]
            rounds = rounds if rounds and None not in rounds else [self.open(trained.digest)]
            found.append([stream for stream in rounds if stream is not None])
        return found

    @property
    def _unreadable(self) -> list[Trained]:
        return [trained for trained, rounds in zip(self.trained, self._rounds, strict=True) if not rounds]

    def _seen_in(self, sources: list[list[TokenStream]], sets: list[TokenStream]) -> list[Ranges]:
        def compare() -> list[str]:
            screener, copies = Screener(self.workspace, self.tokenizer, sets, None), []
            for rounds in sources:
                texts = [text for stream in rounds for text in _as_texts(stream)]
                copies += [screener.screen(text, texts[0], "earlier runs' text").copies for text in texts]
            return [ranges.to_text(Copies.joined(copies).in_set(screener.index, number)) for number in range(len(sets))]

        if not sources:
            return [ranges.NONE] * len(sets)
        cache = self.workspace.cache
        key = key_of(["seen", [[each.digest for each in streams] for streams in (sets, *sources)]])
        if (found := cache.recall(key)) is None:  # Not under a lease, since all processes share this work.
            found = compare()
            cache.remember(key, found)
        return list(map(ranges.from_text, found))

    def _not_vouched_for(self, candidate: WantedSet) -> Ranges:
        """Where some training text can't be read, only what was held out from it is known to be unseen."""
        whole = candidate.whole
        in_doubt = [trained for trained in self._unreadable if not 0 < candidate.hash_share <= trained.hash_share]
        if not in_doubt or any(known.checked and known.digest == whole.digest for known in self.validated):
            return ranges.NONE
        held_out = {each for known in self.validated for each in _fingerprints_from_text(known.fingerprints)}
        unknown = [(start, stop) for start, stop, fingerprint in _fingerprints(whole) if fingerprint not in held_out]
        left_out = ranges.between(*np.array(unknown, np.int64).reshape(-1, 2).T)
        if len(whole) - ranges.total(left_out) < _FEWEST_TOKENS:
            raise UserError(
                f"The tokens of {in_doubt[0].name}, which an earlier run trained on, are not in "
                f"{self.workspace.cache.root}, so they can't be compared with the validation set {candidate.name}, of "
                "which that run held out nothing. Copy that run's cache folder here, run `pipeline prepare` on its "
                "recipe, or set data.validation=0. To continue an exported model unchecked, give a copy of its folder "
                "without held_out.json."
            )
        return left_out


def _as_texts(stream: TokenStream) -> Iterator[ScannedText]:
    if stream.is_selection or len(stream) <= _TOKENS_OF_A_ROUND:
        yield ScannedText(stream, stream.digest)
        return
    for start in range(0, len(stream), _TOKENS_OF_A_ROUND):
        length = min(_TOKENS_OF_A_ROUND, len(stream) - start)
        yield ScannedText(
            Gathered(stream, Pieces.of(np.array([start]), np.array([length]))), key_of([stream.digest, start])
        )


def _fingerprints(stream: TokenStream) -> Iterator[tuple[int, int, bytes]]:
    """Each document's start, stop and fingerprint."""
    for start, tokens in stream.each_document():
        yield start, start + len(tokens), xxhash.xxh3_64_digest((tokens & marks.ID).data)[:_FINGERPRINT_BYTES]


def _fingerprints_as_text(stream: TokenStream) -> str:
    return base64.b64encode(b"".join(each for _, _, each in islice(_fingerprints(stream), _MOST_FINGERPRINTS))).decode()


def _fingerprints_from_text(text: str) -> list[bytes]:
    joined = base64.b64decode(text)
    return [joined[start : start + _FINGERPRINT_BYTES] for start in range(0, len(joined), _FINGERPRINT_BYTES)]
