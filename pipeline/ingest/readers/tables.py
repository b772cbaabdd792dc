"""CSV, Parquet and Arrow: one column holds the text, or a few hold a conversation or labelled ids."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from typing import Any

from pipeline.errors import UserError
from pipeline.ingest.readers.conversations import chat_fields, conversation_row
from pipeline.ingest.readers.rows import MAX_DOCUMENT_BYTES, BrokenRow, Row, Span, checked, ids_row, no_field, too_large
from pipeline.ingest.readers.streams import BUFFER_BYTES, as_utf8, characters
from pipeline.recipe.schema import Source

_BATCH_BYTES = 2**22
_MOST_BATCH_ROWS = 1024
_LINES_FOR_HEADER = 20


def csv_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[Row]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    lines = iter(partial(characters(stream, source, newline="").readline, MAX_DOCUMENT_BYTES + 1), "")
    if not "".join(head := list(islice(lines, _LINES_FOR_HEADER))).strip():
        return
    start, header, column, dialect = _find_header(head, span, source)
    names = [name if name == source.field else name.lower() for name in header]
    reader = csv.reader(chain(head[start:], lines), strict=True, **dialect)
    while True:
        number = start + reader.line_num + 1
        try:
            if (fields := next(reader, None)) is None:
                return
            is_whole = len(fields) >= len(header) and not any(fields[len(header) :])
            if is_whole and source.format != "chat":
                yield checked(as_utf8(fields[column]), span, number, source)
            elif is_whole and any(fields):
                yield conversation_row(dict(zip(names, fields, strict=False)), span, number, source)
            elif "".join(fields).strip():
                problem = f"the row has {len(fields)} fields and the header has {len(header)}"
                yield BrokenRow(span, number, f"{problem}. Quote text that holds {dialect['delimiter']!r} or a newline")
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(span, number) from None
            yield BrokenRow(span, number, f"the quoting is broken ({error}). Fix the row")


def _find_header(head: list[str], span: Span, source: Source) -> tuple[int, list[str], int, dict[str, Any]]:
    """The first line that names the text's column: its number, its names, that column, and how rows are written."""
    declared = source.delimiter or "".join(re.findall(r'^"?sep=(.)', head[0]))
    wanted = (
        {name.lower() for name in chat_fields(source)[:3]} - {"system"}
        if source.format == "chat"
        else {source.field.lower()}
    )
    found = []
    for delimiter in declared or ("\t,;|" if span.file.extension == ".tsv" else ",;\t|"):
        widest_above = 0
        for number, line in enumerate(head, 1):
            spaced = delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            names = [name.strip() for name in next(csv.reader([line[:MAX_DOCUMENT_BYTES]], **dialect), [])]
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
        fields = re.split(r"\s*[,;\t|]\s*", next(line for line in head if line.strip()).strip())
        raise UserError(f"{span.place(1)}: {no_field(source, fields)}. Check the source's delimiter and encoding too.")
    # A spreadsheet pads a title with empty cells, and the title may be that very word.
    return min(found, key=lambda entry: (len(entry[1]) > 1 and not any(entry[1][1:]), entry[0]))


def parquet_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[Row]:
    """A span owns the row groups that begin in it, were they laid end to end."""
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
    names = _names_to_read(file.schema_arrow.empty_table(), span, source)
    offset = rows_before = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.num_rows and span.start <= offset and (offset < span.stop or span.stop == span.file.size):
            rows = min(_MOST_BATCH_ROWS, 1 + _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
            batches = file.iter_batches(rows, [index], names, use_threads=False)
            yield from _column_rows(batches, rows_before, span, source)
        offset += sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        rows_before += group.num_rows


def arrow_rows(stream: BufferedReader, span: Span, source: Source) -> Iterator[Row]:
    import pyarrow.ipc

    if not stream.peek().startswith(b"ARROW1"):
        return _column_rows(pyarrow.ipc.open_stream(stream), 0, span, source)
    file = pyarrow.ipc.open_file(stream)
    return _column_rows(map(file.get_batch, range(file.num_record_batches)), 0, span, source)


def _names_to_read(table: Any, span: Span, source: Source) -> list[str]:
    present = table.column_names
    if source.format == "chat":  # Without any, the first row's error lists what there is.
        return [name for name in chat_fields(source) if name in present] or present
    _column(table, span, source)
    return [source.field, "labels"] if source.format == "tokens" and "labels" in present else [source.field]


def _column(table: Any, span: Span, source: Source) -> Any:
    while source.field not in table.column_names:
        if (flat := table.flatten()).column_names == table.column_names:
            raise UserError(f"{span.file.location}: {no_field(source, table.column_names)}.")
        table = flat
    column = table.column(source.field)
    wanted = r"list<\w+: u?int" if source.format == "tokens" else r"^(dictionary<values=)?(large_)?(string|binary|null)"
    if not re.search(wanted, str(column.type)):
        remedy = "Check text_field. Lists of ids, and only those, need `format: tokens`, and messages `format: chat`"
        raise UserError(f"{span.file.location}: the field {source.field!r} holds {column.type}. {remedy}.")
    return column


def _column_rows(batches: Iterable[Any], number: int, span: Span, source: Source) -> Iterator[Row]:
    import pyarrow

    for batch in batches:
        for start in range(0, len(batch), _MOST_BATCH_ROWS):
            table = pyarrow.table(batch.slice(start, _MOST_BATCH_ROWS))
            names = _names_to_read(table, span, source)
            if source.format == "chat":
                for record in table.select(names).to_pylist():
                    yield conversation_row(record, span, number := number + 1, source)
            elif source.format != "tokens":
                for text in _column(table, span, source).cast("large_binary").to_pylist():
                    yield checked(text or b"", span, number := number + 1, source)
            elif len(names) == 1:
                yield _column(table, span, source).combine_chunks().flatten().to_numpy(zero_copy_only=False)
            else:
                for ids, labels in zip(
                    _column(table, span, source).to_pylist(), table["labels"].to_pylist(), strict=True
                ):
                    yield ids_row(ids or [], labels, span, number := number + 1)
