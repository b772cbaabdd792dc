"""`format: tokens`: ids that are already made. They are checked and copied. Rows and start tokens divide them."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from pipeline.errors import UserError
from pipeline.ingest.readers.rows import DescribedRow, IdRows, PlainRow, Row, plain
from pipeline.store.shards import token_dtype
from pipeline.tokenization.tokenizer import Tokenizer

_BLOCK_IDS = 2**20


def whole_documents(rows: Iterable[Row], location: str, tokenizer: Tokenizer) -> Iterator[Row]:
    """A file's ids in the store's dtype, in blocks that end before a start token wherever they have one.

    A block has the ids of only one group.
    """
    for group, run in groupby(rows, lambda row: row.group if isinstance(row, DescribedRow) else None):
        for row in _in_blocks(map(plain, run), location, tokenizer):
            yield row if group is None else DescribedRow(row, group, {})


def _in_blocks(rows: Iterable[PlainRow], location: str, tokenizer: Tokenizer) -> Iterator[PlainRow]:
    held: list[np.ndarray] = []
    count = 0
    for row in rows:
        if isinstance(row, IdRows):
            ids = checked(row.ids, location, tokenizer)
            held.append(ids if row.is_packed else _as_documents(IdRows(ids, row.lengths), tokenizer))
        elif isinstance(row, np.ndarray):
            held.append(checked(row, location, tokenizer))
        else:
            yield row
            continue
        if (count := count + len(held[-1])) >= _BLOCK_IDS:
            ids = np.concatenate(held)
            cut = _last_start(ids, tokenizer) or len(ids)
            yield ids[:cut]
            held, count = [ids[cut:]], len(ids) - cut
    if count:
        yield np.concatenate(held)


def _as_documents(rows: IdRows, tokenizer: Tokenizer) -> np.ndarray:
    """Each between the tokens that its text would be, whichever of them it came with."""
    start_id, end_id, dtype = tokenizer.start_id, tokenizer.end_id, rows.ids.dtype
    start, ends = np.array([start_id], dtype), [] if end_id is None else [np.array([end_id], dtype)]
    arrays = [rows.ids[:0]]
    for ids in rows.each():
        first, stop = int(ids.item(0) == start_id), len(ids) - (ids.item(-1) in (start_id, end_id))
        if first < stop:
            arrays += start, ids[first:stop], *ends
    return np.concatenate(arrays)


def document_starts(ids: np.ndarray, tokenizer: Tokenizer, block_starts: np.ndarray | int = 0) -> np.ndarray:
    is_start = ids == tokenizer.start_id
    is_start[block_starts] = True
    return np.flatnonzero(is_start)


def _last_start(ids: np.ndarray, tokenizer: Tokenizer) -> int:
    tail = max(0, len(ids) - _BLOCK_IDS // 32)  # where it nearly always is
    found = int(document_starts(ids[tail:], tokenizer)[-1])
    return tail + found if found else int(document_starts(ids, tokenizer)[-1])


def repeated(ids: np.ndarray) -> int:
    """About how many lie in runs of one id that are as long as padding's, judged by every eighth of a sample."""
    stride = 32 * (1 + len(ids) // 2**16)
    samples = ids[: len(ids) // stride * stride].reshape(-1, stride)[:, :32:8]
    return stride * int((samples == samples[:, :1]).all(axis=1).sum())


def checked(ids: np.ndarray, location: str, tokenizer: Tokenizer) -> np.ndarray:
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        wrong = next(value for value in ids.tolist() if not 0 <= value < tokenizer.vocab_size)
        raise UserError(
            f"{location} holds the id {wrong}, which is outside the vocabulary of {tokenizer.vocab_size:,}. Set "
            "data.tokenizer to the one that made the ids, and check the source's dtype or text_field."
        )
    return ids.astype(token_dtype(tokenizer.vocab_size), copy=False)
