"""What a source's `template` and `group_by` need of a row beside its text: other columns, and its file's path."""

import datetime
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

import xxhash

from pipeline.errors import UserError
from pipeline.ingest.format_detection import PATH_OF_FILE, PATH_OF_ROW, Findings
from pipeline.ingest.readers.conversations import chat_fields
from pipeline.ingest.readers.rows import (
    BrokenRow,
    ChatRecord,
    DescribedRow,
    FileRow,
    Span,
    WithCells,
    listed_fields,
    wrong_encoding,
)
from pipeline.listing.files import RECORD_FORMATS
from pipeline.recipe.document_template import PATH, TEXT
from pipeline.recipe.schema import Source
from pipeline.store.documents import NO_GROUP

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")  # in a CSV file


def is_needed(column: str, source: Source) -> bool:
    """A template's `{path}` is the file's, where there is no such column."""
    return column != PATH or source.group_column == PATH


def no_column(column: str, source: Source, fields: Iterable[str]) -> str:
    key = "group_by" if column == source.group_column else "template"
    return f"there is no field {column[:40]!r} (the fields are: {listed_fields(fields)}). Check the source's {key}"


def described(rows: Iterable[FileRow], span: Span, source: Source, findings: Findings) -> Iterator[FileRow]:
    """The rows of one file, each with its group and what fills its template. A broken row stays as it is."""
    file, template, group_column = span.file, source.document_template, source.group_column
    needed = [column for column in source.columns if is_needed(column, source)]
    if needed and file.format not in RECORD_FORMATS:
        raise UserError(
            f"{file.location} is read as {file.format}, so {no_column(needed[0], source, ())}. Such a file has only "
            "{text}, {path} and `group_by: folder`."
        )
    path = file.relative_path.encode(errors="replace")
    of_folder = _group_named(path.partition(b"/")[0]) if source.group_by else NO_GROUP
    has_path = template is not None and PATH in template.columns and file.format in RECORD_FORMATS
    origins_of_paths = set()
    for found in rows:
        row, number, cells = found if isinstance(found, WithCells) else (found, 1, {})
        if isinstance(row, BrokenRow):
            yield row
            continue
        try:
            values = {name: _as_text(cell) for name, cell in cells.items()}
        except UnicodeError:
            yield BrokenRow(span, number, wrong_encoding(source))
            continue
        if has_path and (origin := PATH_OF_ROW if PATH in values else PATH_OF_FILE) not in origins_of_paths:
            origins_of_paths.add(origin)
            findings.note(origin, 1, first=file.location)
        group = _group_named(values[group_column]) if group_column else of_folder
        if template and isinstance(row, bytes):
            values = {PATH: path, **values, TEXT: row}
            if not template.has_text:
                parts = [values[name] for name in template.columns if name != PATH]
                row = b"\0".join(parts) if any(parts) else b""
        elif group_column and isinstance(row, ChatRecord):
            row = _without_column(row, group_column, source)
        yield DescribedRow(row, group, values)


@lru_cache(maxsize=2**16)
def _group_named(name: bytes) -> int:
    """Spellings of one name are one group, since to join two is safe and to divide one is not.

    This is a stored format: the hash decides which groups are held out.
    """
    folded = unicodedata.normalize("NFKC", name.decode()).strip().casefold()
    whole_number = _WHOLE_NUMBER.fullmatch(folded)
    return xxhash.xxh3_64_intdigest((whole_number[1] if whole_number else folded).encode()) if folded else NO_GROUP


def _as_text(cell: Any) -> bytes:
    """The same for the same value in any format. A null makes pandas write a column of whole numbers as 7.0."""
    if isinstance(cell, str):
        return cell.encode()
    if isinstance(cell, bytes):
        return cell.decode().encode()
    if isinstance(cell, float | Decimal):
        cell = None if math.isnan(cell) else int(cell) if float(cell).is_integer() else float(cell)
    if cell is None:
        return b""
    return (
        json.dumps(cell, ensure_ascii=False, default=_for_json) if isinstance(cell, bool | list | dict) else str(cell)
    ).encode()


def _for_json(value: Decimal | datetime.date | bytes) -> float | str:
    return float(value) if isinstance(value, Decimal) else _as_text(value).decode()


def _without_column(row: ChatRecord, column: str, source: Source) -> ChatRecord:
    """So that it is not named as unused. A CSV file's names are in lower case by now."""
    names = {column, column.lower(), column.partition(".")[0]} - set(chat_fields(source))
    record = {k: v for k, v in row.record.items() if k not in names} if isinstance(row.record, dict) else row.record
    return row._replace(record=record, other_columns=[name for name in row.other_columns if name not in names])
