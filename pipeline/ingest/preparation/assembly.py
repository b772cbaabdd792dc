"""From pieces to a store: the decisions that need the whole source in view.

Most pieces are only renamed. One that loses documents, or is split by position, is copied and then deleted, so the
disk never holds the tokens twice. Every step can be repeated after a crash.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from pipeline.data.store import HEADER_BYTES, ShardWriter, TokenStream, write_manifest
from pipeline.errors import RunFailed
from pipeline.ingest.cache import exists
from pipeline.ingest.preparation import holdout
from pipeline.ingest.preparation.batches import Task
from pipeline.ingest.preparation.pieces import SPLITS, Piece
from pipeline.storage import sync

_COPY_TOKENS = 2**20


@dataclass(frozen=True)
class Selection:
    """The documents that go into the store."""

    pieces: list[Piece]
    kept: list[np.ndarray | None]
    """For each piece, which of its documents stay. None keeps all."""
    documents: list[int]
    tokens: list[int]
    text_bytes: list[int]
    duplicates: int
    cut: int | None
    """The tokens to train on, if the split is by position. None if it is by hash."""


def select(task: Task, pieces: list[Piece]) -> Selection:
    kept: list[np.ndarray | None] = [None] * len(pieces)
    if task.source.max_tokens:
        tokens = pieces[-1].document_list(task.folder)["tokens"].astype(np.int64)
        before = sum(sum(piece.tokens) for piece in pieces[:-1]) + np.cumsum(tokens) - tokens
        kept[-1] = before < task.source.max_tokens
    duplicates = 0
    if task.dedup:
        for index, first in enumerate(_first_copies(task, pieces)):
            within = np.ones_like(first) if (mask := kept[index]) is None else mask
            duplicates += int((within & ~first).sum())
            kept[index] = within & first
    kept = [None if mask is None or mask.all() else mask for mask in kept]

    totals = np.zeros((3, len(SPLITS)), np.int64)
    for piece, mask in zip(pieces, kept, strict=True):
        if mask is None:
            totals += [piece.documents, piece.tokens, piece.text_bytes]
            continue
        documents = piece.document_list(task.folder)[mask]
        held_out = holdout.is_held_out(documents["hash"], task.share)
        for split, chosen in enumerate((documents[~held_out], documents[held_out])):
            totals[:, split] += [len(chosen), int(chosen["tokens"].sum()), int(chosen["text_bytes"].sum())]
    documents_by_split, tokens_by_split, text_bytes = totals.tolist()
    by_hash = holdout.hash_split_works(documents_by_split, task.share)
    cut = None if by_hash else holdout.position_cut(sum(tokens_by_split), task.share)
    return Selection(pieces, kept, documents_by_split, tokens_by_split, text_bytes, duplicates, cut)


def _first_copies(task: Task, pieces: list[Piece]) -> list[np.ndarray]:
    """For each piece, which documents have no equal before them."""
    bounds = np.cumsum([0, *(sum(piece.documents) for piece in pieces)])
    high, low = np.empty((2, bounds[-1]), np.uint64)
    for piece, (start, stop) in zip(pieces, pairwise(bounds), strict=True):
        hashes = piece.document_list(task.folder)["hash"]
        high[start:stop], low[start:stop] = hashes["high"], hashes["low"]
    first = np.ones(len(high), bool)
    # Sixteen passes keep the sort's working memory well below that of the hashes themselves.
    groups = low.astype(np.uint8) % 16
    for group in range(16):
        members = np.flatnonzero(groups == group)
        order = members[np.lexsort((low[members], high[members]))]
        first[order[1:]] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    return np.split(first, bounds[1:-1])


def assemble(task: Task, selection: Selection, draft: Path) -> list[str]:
    """Fill `draft` with a stream for each split, and return their digests."""
    splits = SPLITS if task.share else SPLITS[:1]
    for split in splits:
        (draft / split).mkdir(exist_ok=True)
    cut = selection.cut
    position = 0
    for number, (piece, kept) in enumerate(zip(selection.pieces, selection.kept, strict=True)):
        moves = [(task.folder / piece.name / f"{split}.npy", draft / split / f"{number:06}.npy") for split in splits]
        if cut is None and kept is None:
            for (source, target), tokens in zip(moves, piece.tokens, strict=False):
                if tokens and exists(source):
                    source.rename(target)
            continue
        documents = piece.document_list(task.folder)
        kept = np.ones(len(documents), bool) if kept is None else kept
        if exists(moves[0][0]):
            _rewrite(task, documents, kept, moves, None if cut is None else cut - position)
        position += int(documents["tokens"][kept].sum())

    documents_by_split, text_bytes = selection.documents, selection.text_bytes
    if cut is not None:
        write_manifest(draft / "validation", task.dtype, 0, 0)  # So that its first tokens can be read.
        documents_by_split, text_bytes = _count_by_position(task, selection, cut, TokenStream(draft / "validation"))
    digests = [
        write_manifest(draft / split, task.dtype, documents_by_split[index], text_bytes[index])
        for index, split in enumerate(splits)
    ]
    if sum(len(TokenStream(draft / split)) for split in splits) != sum(selection.tokens):
        raise RunFailed(f"Tokens have gone missing from {task.folder}. Delete that folder and run again.")
    return digests


def _rewrite(
    task: Task, documents: np.ndarray, kept: np.ndarray, moves: list[tuple[Path, Path]], cut: int | None
) -> None:
    """Copy a piece's kept documents to their own split, or if there is a `cut`, to the side of it that they are on."""
    drafts = [task.folder / f".shard.{uuid.uuid4().hex[:8]}" for _ in moves]
    with ExitStack() as stack:
        shards = [stack.enter_context(ShardWriter(path, task.dtype)) for path in drafts]
        for split, tokens in _kept_tokens(task, documents, kept, [source for source, _ in moves]):
            if cut is None:
                shards[split].write(tokens)
            else:
                room = max(0, cut - shards[0].tokens)
                shards[0].write(tokens[:room])
                shards[1].write(tokens[room:])
    for shard, path, (_, target) in zip(shards, drafts, moves, strict=True):
        if shard.tokens:
            path.replace(target)
            sync(target.parent)
        path.unlink(missing_ok=True)
    for source, _ in moves:
        source.unlink()


def _kept_tokens(
    task: Task, documents: np.ndarray, kept: np.ndarray, sources: list[Path]
) -> Iterator[tuple[int, np.ndarray]]:
    """The kept documents' tokens in input order, each array with the split that its hash gave it."""
    held_out = holdout.is_held_out(documents["hash"], task.share)
    run_starts = np.flatnonzero(np.diff(2 * kept + held_out, prepend=-1))
    run_tokens = np.add.reduceat(documents["tokens"], run_starts, dtype=np.int64)
    width = task.dtype.itemsize
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in sources]
        for file in files:
            file.seek(HEADER_BYTES)
        for first, tokens in zip(run_starts.tolist(), run_tokens.tolist(), strict=True):
            split = int(held_out[first])
            if not kept[first]:
                files[split].seek(tokens * width, os.SEEK_CUR)
                continue
            for done in range(0, tokens, _COPY_TOKENS):
                yield split, np.frombuffer(files[split].read(min(_COPY_TOKENS, tokens - done) * width), task.dtype)


def _count_by_position(
    task: Task, selection: Selection, cut: int, held_out: TokenStream
) -> tuple[list[int], list[int]]:
    """Documents and text bytes on each side of the cut. A document counts where it starts, and its bytes divide."""
    documents = _kept_documents(task, selection)
    ends = np.cumsum(documents["tokens"], dtype=np.int64)
    last = int(ends.searchsorted(cut))
    tail = int(ends[last]) - cut
    chunks = (held_out.read(start, min(tail, start + _COPY_TOKENS)) for start in range(0, tail, _COPY_TOKENS))
    known = (ids[ids != task.tokenizer.unknown_id] for ids in chunks)
    tail_bytes = tail if task.engine == "bytes" else sum(len(task.tokenizer.decode(ids).encode()) for ids in known)
    held_bytes = min(max(tail_bytes, tail > 0), int(documents["text_bytes"][last])) + int(
        documents["text_bytes"][last + 1 :].sum()
    )
    return [last + 1, len(documents) - last - 1], [sum(selection.text_bytes) - held_bytes, held_bytes]


def count_held_out_copies(task: Task, selection: Selection) -> int:
    """Documents that a split by position holds out, whole or in part, and whose equal it trains on."""
    if selection.cut is None:
        return 0
    documents = _kept_documents(task, selection)
    held_out = np.cumsum(documents["tokens"], dtype=np.int64) > selection.cut
    hashes = documents["hash"]["high"]
    return int(np.isin(hashes[held_out], hashes[~held_out]).sum())


def _kept_documents(task: Task, selection: Selection) -> np.ndarray:
    lists = [piece.document_list(task.folder) for piece in selection.pieces]
    return np.concatenate(
        [listed if kept is None else listed[kept] for listed, kept in zip(lists, selection.kept, strict=True)]
    )
