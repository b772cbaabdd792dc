"""Whether a column of ids has a document in each row, or a stream that was cut into rows of one length."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from pipeline.ingest.format_detection import PACKED_ROWS, UNEVEN_ROWS, Findings
from pipeline.ingest.readers.rows import FileRow, IdRows, Span, WithCells

# These are a stored format: they decide a source's tokens.
_MOST_ROWS, _FEWEST_ROWS, _ENOUGH_IDS = 256, 16, 2**18


def packed_length(first_rows: Iterable[FileRow]) -> int | None:
    """The length of a file's first rows, if they have only one. The file's last row may be shorter."""
    length, count, has_ended = 0, 0, False
    for each in islice(_lengths(islice(first_rows, _MOST_ROWS)), _MOST_ROWS):
        length = length or each
        if has_ended or each > length:
            return None
        count, has_ended = count + (each == length), each < length
        if not has_ended and count >= _FEWEST_ROWS and count * length >= _ENOUGH_IDS:
            break
    return length if count > 1 else None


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


def _lengths(rows: Iterable[FileRow]) -> Iterator[int]:
    for found in rows:
        row = found.row if isinstance(found, WithCells) else found
        yield from filter(None, row.lengths if isinstance(row, IdRows) else ())
