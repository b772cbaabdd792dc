"""Arrow's files, and its tables, which Parquet is read into too."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.ingest.readers.columns import is_needed, no_column
from pipeline.ingest.readers.conversations import chat_fields
from pipeline.ingest.readers.rows import (
    MAX_DOCUMENT_BYTES,
    ChatRecord,
    FileRow,
    IdRows,
    PlainRow,
    Span,
    WithCells,
    checked,
    ids_row,
    is_bomb,
    no_field,
    too_large,
    unpacks_too_far,
)
from pipeline.listing.files import InputFile
from pipeline.recipe.schema import Source

MOST_TABLE_ROWS = 1024
OBJECT_BYTES = 200  # of a dict, once a table has become Python's objects

_ROWS_MEASURED_AT_ONCE = 64 * MOST_TABLE_ROWS
_FRAME_STARTS = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")  # of zstd and LZ4


def arrow_rows(stream: io.BufferedReader, span: Span, source: Source) -> Iterator[FileRow]:
    import pyarrow
    import pyarrow.ipc

    watched = _WatchedFile(stream, span.file)
    if stream.peek().startswith(b"ARROW1"):
        fields = pyarrow.ipc.open_file(watched).schema
        wanted = chat_fields(source) if source.format == "chat" else (source.field, "labels")
        # All of them if none is wanted, so that the error lists what there is.
        indices = [index for index, name in enumerate(fields.names) if name in (*wanted, *source.columns)]
        is_nested = source.format != "chat" and source.field not in fields.names
        is_nested |= any(name not in fields.names and is_needed(name, source) for name in source.columns)
        options = pyarrow.ipc.IpcReadOptions(included_fields=None if is_nested else indices)
        file = pyarrow.ipc.open_file(watched, options=options)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(watched)
        fields = batches.schema
    number = 0
    for batch in batches:
        watched.unpacked_bytes = 0
        if len(batch):
            yield from table_rows(small_tables(batch, number, span, source), fields.names, number, span, source)
        number += len(batch)


class _WatchedFile(io.RawIOBase):
    """Refuses a batch before pyarrow unpacks it. pyarrow 27 has no limit, and doesn't tell a batch's size."""

    def __init__(self, stream: io.BufferedReader, file: InputFile) -> None:
        self._stream, self._file = stream, file
        self.unpacked_bytes = 0

    def read(self, size: int = -1) -> bytes:
        self._check(size)
        data = self._stream.read(size)
        # A compressed buffer is its unpacked length in 8 bytes and then a frame, at a multiple of 8.
        words = np.frombuffer(data, "<i8", len(data) // 8)
        starts = np.frombuffer(data, "<u4", 2 * len(words))[2::2]
        for frame_start in _FRAME_STARTS:
            lengths = words[:-1][starts == int.from_bytes(frame_start, "little")]
            self.unpacked_bytes += int(lengths[(lengths > 0) & (lengths < 2**44)].sum())
        self._check(self.unpacked_bytes)
        return data

    def _check(self, unpacked_bytes: int) -> None:
        if not self._file.lenient and is_bomb(unpacked_bytes, self._file.size):
            raise unpacks_too_far(self._file, "a batch", unpacked_bytes, "Write it again with fewer rows in a batch")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def names_to_read(table: Any, span: Span, source: Source) -> list[str]:
    return list(dict.fromkeys([*_own_names(table, span, source), *_other_columns(table, span, source)]))


def _own_names(table: Any, span: Span, source: Source) -> list[str]:
    present = table.column_names
    if source.format == "chat":  # Without any, the first row's error lists what there is.
        return [name for name in present if name in chat_fields(source)] or present
    text_column(table, span, source)
    return [source.field, "labels"] if source.format == "tokens" and "labels" in present else [source.field]


def _other_columns(table: Any, span: Span, source: Source) -> dict[str, Any]:
    """Those that `template` and `group_by` name."""
    found = {name: _column_at(table, name) for name in source.columns}
    for name, column in found.items():
        if column is None and is_needed(name, source):
            raise UserError(f"{span.file.location}: {no_column(name, source, _flattened(table, name).column_names)}.")
    return {name: column for name, column in found.items() if column is not None}


def _flattened(table: Any, path: str) -> Any:
    """Until it has a column of that name, or no structs are left."""
    while path not in table.column_names and (flat := table.flatten()).column_names != table.column_names:
        table = flat
    return table


def _column_at(table: Any, path: str) -> Any:
    """None if there is none."""
    table = _flattened(table, path)
    return table.column(path) if path in table.column_names else None


def text_column(table: Any, span: Span, source: Source) -> Any:
    if (column := _column_at(table, source.field)) is None:
        raise UserError(f"{span.file.location}: {no_field(source, _flattened(table, source.field).column_names)}.")
    wanted = r"list<\w+: u?int" if source.format == "tokens" else r"^(dictionary<values=)?(large_)?(string|binary|null)"
    if source.reads_text and not re.search(wanted, str(column.type)):
        remedy = "Check text_field. Lists of ids, and only those, need `format: tokens`, and messages `format: chat`"
        raise UserError(f"{span.file.location}: the field {source.field!r} holds {column.type}. {remedy}.")
    return column


def table_bytes(names: list[str], source: Source) -> int:
    """How much to decode at once. Ids without labels stay in arrays, and all else becomes Python's objects."""
    return 2**26 if source.format == "tokens" and "labels" not in names else 2**22


def small_tables(batch: Any, rows_before: int, span: Span, source: Source) -> Iterator[Any]:
    """A batch in slices that stay small when their dictionaries and views are written out."""
    import pyarrow

    names = names_to_read(pyarrow.table(batch), span, source)
    limit = table_bytes(names, source)
    for first in range(0, len(batch), _ROWS_MEASURED_AT_ONCE):
        table = pyarrow.table(batch.slice(first, _ROWS_MEASURED_AT_ONCE))
        sizes = np.sum([decoded_bytes(_column_at(table, name).chunk(0)) for name in names], axis=0)
        ends, start = np.cumsum(sizes), 0
        while start < len(table):
            if sizes[start] > MAX_DOCUMENT_BYTES and not span.file.lenient:
                raise too_large(span, rows_before + first + start + 1)
            fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + limit, "right"))
            stop = min(max(fitting, start + 1), start + MOST_TABLE_ROWS, len(table))
            yield table.slice(start, stop - start)
            start = stop


def decoded_bytes(array: Any) -> np.ndarray:
    """For each value, about what it takes once nothing in it is shared."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        sizes = np.append(decoded_bytes(array.dictionary), 0)
        return sizes[array.indices.cast(pyarrow.int64()).fill_null(-1).to_numpy()]
    if isinstance(array, pyarrow.RunEndEncodedArray):
        runs = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), "right")
        return decoded_bytes(array.values)[runs]
    if isinstance(array, pyarrow.StructArray):
        return sum(map(decoded_bytes, array.flatten()), np.full(len(array), OBJECT_BYTES))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
        offsets = array.offsets.to_numpy()
        return _sums(array.values, offsets[:-1], offsets[1:])
    if isinstance(array, pyarrow.ListViewArray | pyarrow.LargeListViewArray):
        return _sums(array.values, array.offsets.to_numpy(), array.offsets.to_numpy() + array.sizes.to_numpy())
    if isinstance(array, pyarrow.FixedSizeListArray):
        starts = (array.offset + np.arange(len(array))) * array.type.list_size
        return _sums(array.values, starts, starts + array.type.list_size)
    if str(array.type) in ("string_view", "binary_view"):  # Each view has 16 bytes, and begins with its length.
        return np.frombuffer(array.buffers()[1], "<i4")[4 * array.offset :: 4][: len(array)].astype(np.int64)
    if re.fullmatch("(large_)?(string|binary)", str(array.type)):
        return pyarrow.compute.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(array), 8)


def _sums(values: Any, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The decoded bytes of each range of `values`."""
    import pyarrow

    lengths = (stops - starts).astype(np.int64)
    if pyarrow.types.is_primitive(values.type) or not lengths.any():
        return 8 * lengths
    first = int(starts.min())
    before = np.append(0, np.cumsum(decoded_bytes(values[first : int(stops.max())])))
    return before[stops - first] - before[starts - first]


def table_rows(tables: Iterable[Any], columns: list[str], number: int, span: Span, source: Source) -> Iterator[FileRow]:
    """`columns` are all of the file's, and `number` of its rows come before the first table."""
    for table in tables:
        rows = _own_rows(table, columns, number, span, source)
        if others := {name: column.to_pylist() for name, column in _other_columns(table, span, source).items()}:
            for index, row in enumerate(rows):
                yield WithCells(row, number + index + 1, {name: cells[index] for name, cells in others.items()})
        else:
            yield from rows
        number += len(table)


def _own_rows(
    table: Any, columns: list[str], number: int, span: Span, source: Source
) -> Iterator[PlainRow | ChatRecord]:
    """One for each of the table's, except that ids come all at once if nothing else is read."""
    import pyarrow
    import pyarrow.compute

    names = _own_names(table, span, source)
    if source.format == "chat":
        others = [name for name in columns if name not in names]
        for record in table.select(names).to_pylist(maps_as_pydicts="lossy"):
            yield ChatRecord(span, number := number + 1, record, others, has_other_types=True)
    elif not source.reads_text:
        yield from [b""] * len(table)
    elif source.format != "tokens":
        for text in text_column(table, span, source).cast(pyarrow.large_binary()).to_pylist():
            yield checked(text or b"", span, number := number + 1, source)
    elif len(names) == 1:
        column = text_column(table, span, source).combine_chunks()
        lengths = [length or 0 for length in pyarrow.compute.list_value_length(column).to_pylist()]
        ids = column.flatten().to_numpy(zero_copy_only=False)
        if source.columns:
            yield from (IdRows(ids[a:b], [b - a]) for a, b in pairwise([0, *accumulate(lengths)]))
        else:
            yield IdRows(ids, lengths)
    else:
        ids_column = text_column(table, span, source)
        for ids, labels in zip(ids_column.to_pylist(), table["labels"].to_pylist(), strict=True):
            yield ids_row(ids or [], labels, span, number := number + 1)
