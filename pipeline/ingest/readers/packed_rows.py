"""Whether a column of ids has a document in each row, or a stream that was cut into rows of one length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pipeline.ingest.format_detection import PACKED_ROWS, UNEVEN_ROWS, Findings
from pipeline.ingest.readers.rows import FileRow, IdRows, Span, WithCells
from pipeline.tokenization.tokenizer import Tokenizer

# These are a stored format: they decide a source's tokens.
LAST_BYTES = 2**20
_MOST_ROWS, _FEWEST_ROWS, _ENOUGH_IDS = 256, 16, 2**18
_MOST_LAST_IDS = 2**27
_BOUNDARIES_FOR_A_SHORT_ROW = 10


@dataclass(frozen=True)
class Packed:
    length: int
    is_certain: bool
    """Documents end inside its rows. Otherwise the rows may be long documents that were cut to one length."""


def judged_by(first_rows: Iterable[FileRow], tokenizer: Tokenizer) -> Packed | None:
    """None for documents.

    The last row may be short. So may a few others: packing in batches leaves one at the end of each.
    """
    lengths, boundaries = list[int](), 0
    for ids in islice(_each_row(islice(first_rows, _MOST_ROWS)), _MOST_ROWS):
        lengths.append(len(ids))
        is_separator = (ids == tokenizer.start_id) | (ids == tokenizer.end_id)
        boundaries += int(np.count_nonzero(is_separator[1:-1] & ~is_separator[2:]))  # Padding is followed by no text.
        if len(lengths) >= _FEWEST_ROWS and sum(lengths) >= _ENOUGH_IDS:
            break
    length = max(lengths, default=0)
    full, short = lengths.count(length), sum(each < length for each in lengths[:-1])
    if full <= max(1, short) or boundaries < _BOUNDARIES_FOR_A_SHORT_ROW * short:
        return None
    return Packed(length, is_certain=boundaries >= _BOUNDARIES_FOR_A_SHORT_ROW)


def have_length(last_rows: Iterable[FileRow], length: int) -> bool:
    """All but the very last, which may be shorter."""
    id_count, has_ended = 0, False
    for ids in _each_row(last_rows):
        if has_ended or len(ids) > length:
            return False
        id_count, has_ended = id_count + len(ids), len(ids) < length
        if id_count >= _MOST_LAST_IDS:
            break
    return True


def as_packed(rows: Iterable[FileRow], length: int, span: Span, findings: Findings) -> Iterator[FileRow]:
    for found in rows:
        row = found.row if isinstance(found, WithCells) else found
        if not isinstance(row, IdRows):
            yield found
            continue
        findings.note(PACKED_ROWS, len(row.lengths))
        findings.note(UNEVEN_ROWS, sum(each not in (0, length) for each in row.lengths), first=span.file.location)
        row = replace(row, is_packed=True)
        yield found._replace(row=row) if isinstance(found, WithCells) else row


def _each_row(rows: Iterable[FileRow]) -> Iterator[np.ndarray]:
    for found in rows:
        row = found.row if isinstance(found, WithCells) else found
        if isinstance(row, IdRows):
            yield from row.each()
