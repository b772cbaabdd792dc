"""CSV: one column holds the text, or a few hold a conversation."""

import csv
import re
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain
from typing import Any

from pipeline.errors import UserError
from pipeline.ingest.readers.columns import is_needed, no_column
from pipeline.ingest.readers.conversations import LAYOUT_FIELDS
from pipeline.ingest.readers.rows import (
    MAX_DOCUMENT_BYTES,
    BrokenRow,
    ChatRecord,
    FileRow,
    Span,
    WithCells,
    checked,
    no_field,
    too_large,
)
from pipeline.ingest.readers.streams import as_utf8, characters
from pipeline.recipe.schema import Source

_BYTES_FOR_HEADER = 2**24
_LONGEST_HEADER = 2**22
_LINES_FOR_HEADER = 20


def csv_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[FileRow]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    file, number, row_length = characters(stream, source, newline=""), 1, 0

    def read_lines() -> Iterator[str]:
        nonlocal row_length
        while line := file.readline(MAX_DOCUMENT_BYTES + 1):
            row_length += len(line)
            if row_length > MAX_DOCUMENT_BYTES:
                raise too_large(span, number)
            yield line

    lines, head = read_lines(), []
    for line in lines:
        head.append(line)
        if len(head) == _LINES_FOR_HEADER or row_length > _BYTES_FOR_HEADER:
            break
    if not any(map(str.strip, head)):
        return
    start, header, column, dialect = _find_header(head, span, source)
    names = [name if name == source.field else name.lower() for name in header]
    reader = csv.reader(chain(head[start:], lines), strict=True, **dialect)
    others = _other_columns(header, start + 1, span, source)

    def with_cells(row: bytes | BrokenRow | ChatRecord, fields: list[str]) -> FileRow:
        return WithCells(row, number, {name: as_utf8(fields[at]) for name, at in others.items()}) if others else row

    while True:
        number, row_length = start + reader.line_num + 1, 0
        try:
            if (fields := next(reader, None)) is None:
                return
            is_whole = len(fields) >= len(header) and not any(fields[len(header) :])
            if is_whole and source.format != "chat":
                yield with_cells(checked(as_utf8(fields[column]), span, number, source), fields)
            elif is_whole and any(fields):
                record = {name: cell for name, cell in zip(names, fields, strict=False) if name}
                yield with_cells(ChatRecord(span, number, record), fields)
            elif "".join(fields).strip():
                problem = f"the row has {len(fields)} fields and the header has {len(header)}"
                yield BrokenRow(span, number, f"{problem}. Quote text that holds {dialect['delimiter']!r} or a newline")
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(span, number) from None
            yield BrokenRow(span, number, f"the quoting is broken ({error}). Fix the row")


def _other_columns(header: list[str], number: int, span: Span, source: Source) -> dict[str, int]:
    """Where those are that `template` and `group_by` name. As for the text's, case counts only if it has to."""
    places = {}
    for column in source.columns:
        found = [index for index, name in enumerate(header) if name == column]
        found = found or [index for index, name in enumerate(header) if name.lower() == column.lower()]
        if len(found) > 1:
            raise UserError(f"{span.place(number)}: two columns are named {column!r}. Rename one.")
        if found:
            places[column] = found[0]
        elif is_needed(column, source):
            raise UserError(f"{span.place(number)}: {no_column(column, source, header)}.")
    return places


def _find_header(head: list[str], span: Span, source: Source) -> tuple[int, list[str], int, dict[str, Any]]:
    """The first line that names the text's column: its number, its names, that column, and how rows are written."""
    declared = source.delimiter or "".join(re.findall(r'^"?sep=(.)', head[0]))
    wanted = set(LAYOUT_FIELDS) if source.format == "chat" and source.field == "text" else {source.field.lower()}
    found = []
    for delimiter in declared or ("\t,;|" if span.file.extension == ".tsv" else ",;\t|"):
        widest_above = 0
        for number, line in enumerate(head, 1):
            spaced = delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            names = [name.strip() for name in next(csv.reader([line[:_LONGEST_HEADER]], **dialect), [])]
            columns = [index for index, name in enumerate(names) if name == source.field]
            columns = columns or [index for index, name in enumerate(names) if name.lower() in wanted]
            width = 0 if line.startswith(("#", "sep=")) and not columns else sum(map(bool, names))
            # A row of data may hold that word too. A header is wider than a title, and is made of names.
            if columns and width > widest_above and (number == 1 or not any(map(str.isdigit, names))):
                if len(columns) > 1 and source.format != "chat":
                    raise UserError(f"{span.place(number)}: two columns are named {source.field!r}. Rename one.")
                found.append((number, names, columns[0], dialect))
                if any(names[1:]):
                    break
            widest_above = width and max(width, widest_above)
    if not found:
        fields = re.split(r"\s*[,;\t|]\s*", next(line for line in head if line.strip())[:_LONGEST_HEADER].strip())
        raise UserError(f"{span.place(1)}: {no_field(source, fields)}. Check the source's delimiter and encoding too.")
    # A spreadsheet pads a title with empty cells, and the title may be that very word.
    return min(found, key=lambda entry: (len(entry[1]) > 1 and not any(entry[1][1:]), entry[0]))
