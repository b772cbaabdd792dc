"""JSON: a record on each line, or records laid out in any other way, such as an array."""

import json
import re
from collections.abc import Iterable, Iterator
from io import BufferedReader
from itertools import takewhile
from typing import Any

import ijson
import orjson

from pipeline.errors import UserError
from pipeline.ingest.readers.columns import is_needed, no_column
from pipeline.ingest.readers.json_limits import ALWAYS_FITS_BYTES, RecordMeter
from pipeline.ingest.readers.rows import (
    BUFFER_BYTES,
    MAX_DOCUMENT_BYTES,
    BrokenRow,
    ChatRecord,
    FileRow,
    PlainRow,
    Span,
    WithCells,
    field_at,
    ids_row,
    no_field,
    too_large,
    wrong_encoding,
)
from pipeline.ingest.readers.streams import characters, numbered_lines
from pipeline.listing.files import InputFile
from pipeline.recipe.schema import Source

_KINDS = {dict: "an object", list: "a list", bool: "true or false", str: "text"}
# ijson 3.6 reads half of a surrogate pair as "?", so it is given these noncharacters instead. It also refuses NaN.
_HALF_PAIR = "\ufdd0\ufdef\ufdd0"
_ESCAPE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))", re.IGNORECASE)
_OUTSIDE_STRINGS = re.compile(rb'(?:^\s|\w":)[^"]*')


def holds_lines(stream: BufferedReader, file: InputFile, source: Source) -> bool:
    """People give either extension to either layout, so the first line decides."""
    line, newline, _ = stream.peek().decode(source.codec, "replace").lstrip().partition("\n")
    opens = line.startswith("[") or line.rstrip() == "{" or (file.format == "json" and re.match(r"{.*[^}\s]\s*$", line))
    return not source.records and not (opens and (newline or line.startswith("[")))


def json_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[FileRow]:
    return (_line_rows if holds_lines(stream, span.file, source) else _streamed_rows)(stream, span, source)


def _line_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[FileRow]:
    for number, line, _ in takewhile(lambda entry: entry[2], numbered_lines(stream, span, source)):
        if len(line) > ALWAYS_FITS_BYTES:
            RecordMeter(span, source).add(line, number)
        try:
            try:
                yield from _rows(orjson.loads(line), span, number, source)
            except orjson.JSONDecodeError:  # Python's own parser reads what Python writes, such as NaN.
                if line.strip():
                    yield from _rows(json.loads(line.decode(), parse_constant=lambda _: None), span, number, source)
        except UnicodeDecodeError:
            yield BrokenRow(span, number, wrong_encoding(source))
        except (ValueError, RecursionError) as error:
            yield BrokenRow(span, number, f"this is not valid JSON ({getattr(error, 'msg', 'too deep')}). Fix the row")


def _streamed_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[FileRow]:
    in_array = stream.peek().decode(source.codec, "replace").lstrip().startswith("[")
    path = (["item"] if in_array else []) + ([source.records, "item"] if source.records else [])
    parser = ijson.items_coro(records := ijson.sendable_list(), ".".join(path), multiple_values=True)
    file, rest, number, unused_bytes, found = characters(stream, source), "", 1, 0, False
    meter = RecordMeter(span, source)
    try:
        while text := rest + (more := file.readline(BUFFER_BYTES + unused_bytes // 2 + len(rest))):
            # A long line is cut before a quote, which is neither inside an escape nor between a key and its NaN.
            cut = max(0, *map(text.rfind, ('{"', ',"', ', "'))) if more and not more.endswith("\n") else len(text)
            data, rest = text[:cut].encode(errors="backslashreplace"), text[cut:]
            if b"NaN" in data or b"Infinity" in data:
                data = _OUTSIDE_STRINGS.sub(lambda match: re.sub(b"NaN|-?Infinity", b"null", match[0]), data)
            if rb"\ud" in data or rb"\uD" in data:
                data = _ESCAPE.sub(lambda match: _HALF_PAIR.encode() if match[1] else match[0], data)
            if data:
                meter.add(data, number)
                parser.send(data)
            if (unused_bytes := 0 if records else unused_bytes + len(data)) + len(rest) > MAX_DOCUMENT_BYTES:
                raise too_large(span, number)
            for record in records:
                yield from _rows(record, span, number, source, _HALF_PAIR)
            number, found = number + text.endswith("\n"), found or bool(records)
            if records:
                meter.next_record()
                records.clear()
        parser.close()
    except ijson.JSONError as error:
        reason = str(error).splitlines()[0].rstrip(".")
        problem = "the array breaks off" if "EOF" in reason else f"this is not valid JSON ({reason})"
        raise UserError(f"{span.place(number)}: {problem}. Fix the file: rows after this can't be found.") from None
    if source.records and not found:
        raise UserError(f"{span.file.location} has no list of records at {source.records!r}. Check `records`.")


def _rows(record: Any, span: Span, number: int, source: Source, half_pair: str = "") -> Iterable[FileRow]:
    """A record's row, or those of a whole table as pandas writes it by default: each column's cells, by row number."""
    read = _with_cells if source.template or source.group_by else _row
    row = read(record, span, number, source, half_pair)
    may_be_table = not isinstance(row, bytes) and isinstance(record, dict)
    columns = list(record.values()) if may_be_table else []
    if not columns or not all(
        isinstance(cells, dict) and cells and cells.keys() == columns[0].keys() for cells in columns
    ):
        return [row]
    if not all(map(str.isdecimal, columns[0])):
        if not isinstance(row, BrokenRow):
            return [row]
        problem = 'each field holds an object. If pandas wrote this, use `to_json(orient="records", lines=True)`'
        return [BrokenRow(span, number, f"{problem}. Otherwise set text_field to a path such as article.body")]
    table = ({name: cells[index] for name, cells in record.items()} for index in columns[0])
    return (read(each, span, number, source, half_pair) for each in table)


def _with_cells(record: Any, span: Span, number: int, source: Source, half_pair: str) -> FileRow:
    row = _row(record, span, number, source, half_pair) if source.reads_text else b""
    if isinstance(row, BrokenRow):
        return row
    fields, cells = record if isinstance(record, dict) else {}, {}
    for column in source.columns:
        try:
            cells[column] = field_at(fields, column)
        except KeyError:
            if is_needed(column, source):
                return BrokenRow(span, number, no_column(column, source, fields))
    if half_pair and half_pair in json.dumps(cells, ensure_ascii=False, default=str):
        return _half_pair(span, number, source)
    return WithCells(row, number, cells)


def _row(record: Any, span: Span, number: int, source: Source, half_pair: str) -> PlainRow | ChatRecord:
    if source.format == "chat":
        if half_pair and half_pair in json.dumps(record, ensure_ascii=False, default=str):
            return _half_pair(span, number, source)
        return ChatRecord(span, number, record, has_other_types=bool(half_pair))  # ijson gives decimals.
    field = source.field
    try:
        value = field_at(record, field) if isinstance(record, dict) else record
    except KeyError:
        other = ". If a field holds the records, set records. To read JSON as text, set `format: text`"
        return BrokenRow(span, number, no_field(source, record) + (other if span.file.format == "json" else ""))
    if isinstance(value, str) and source.format != "tokens":
        try:
            return (value.replace(half_pair, "\ud800") if half_pair else value).encode()
        except UnicodeEncodeError:
            return _half_pair(span, number, source)
    if source.format == "tokens" and isinstance(value, list) and set(map(type, value)) <= {int}:
        return ids_row(value, record.get("labels") if isinstance(record, dict) else None, span, number)
    wanted = (
        "a list of ids, which are whole numbers"
        if source.format == "tokens"
        else "text. Check text_field, or set format to tokens or chat"
    )
    problem = f"{repr(field) if isinstance(record, dict) else 'the row'} is {_KINDS.get(type(value), 'a number')}"
    return b"" if value is None else BrokenRow(span, number, f"{problem}, not {wanted}")


def _half_pair(span: Span, number: int, source: Source) -> BrokenRow:
    return BrokenRow(span, number, f"half of a surrogate pair is here, or {wrong_encoding(source)}")
