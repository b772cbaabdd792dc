"""One reader for each file format. Each yields rows: a document as UTF-8, exactly as it is in the file."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from io import BufferedReader

from pipeline.ingest import screening
from pipeline.ingest.files import ARCHIVES, InputFile
from pipeline.ingest.readers import archives, json_rows, tables, text, tokens
from pipeline.ingest.readers.rows import HOW_TO_SKIP, BrokenRow, Conversation, Row, Span
from pipeline.ingest.readers.streams import decompressed, open_raw, reporting_damage
from pipeline.recipe.schema import Source

__all__ = ["HOW_TO_SKIP", "BrokenRow", "Conversation", "Row", "Span", "SpanReader", "can_split"]

_READERS = {
    "text": text.text_rows,
    "json": json_rows.json_rows,
    "jsonl": json_rows.json_rows,
    "csv": tables.csv_rows,
    "parquet": tables.parquet_rows,
    "arrow": tables.arrow_rows,
    "tokens": tokens.token_rows,
}


class SpanReader:
    """The rows that begin within a span. What its files turn out to be is noted in `findings`."""

    def __init__(self, span: Span, source: Source, findings: screening.Findings | None = None) -> None:
        self._span, self._source, self._findings = span, source, findings or screening.Findings()
        self._raw: BufferedReader | None = None
        self._count = 0

    @property
    def bytes_read(self) -> int:
        position = self._raw.tell() if self._raw and not self._raw.closed else 0
        return min(max(0, position - self._span.start), self._span.size)

    def rows(self, only_screen: bool = False) -> Generator[Row, None, None]:
        with reporting_damage(self._span, self._source, lambda: self._count), open_raw(self._span.file) as self._raw:
            yield from self._parse(self._raw, self._span, only_screen)

    def _parse(self, raw: BufferedReader, span: Span, only_screen: bool = False) -> Iterator[Row]:
        stream = raw if raw.peek().startswith(screening.LFS_POINTER) else decompressed(raw, span.file)
        if self._source.format == "tar" and span.file.format == "text" and screening.is_tar(stream.peek()):
            span = Span.whole(replace(span.file, declared="tar"))  # OpenWebText is a tar archive of such files.
        if not self._findings.admit(stream.peek(), span.file, self._source, span.start, span.size) or only_screen:
            return
        if span.file.format not in ARCHIVES:
            for row in _READERS[span.file.format](stream, span, self._source):
                self._count += 1
                yield row
            return
        for file, member in archives.members(stream, span.file):
            self._count = 0
            self._findings.note_name(file, file.location.removeprefix(span.file.path), member.peek())
            with reporting_damage(Span.whole(file), self._source, lambda: self._count):
                yield from self._parse(member, Span.whole(file))


def can_split(file: InputFile, source: Source) -> bool:
    """Whether a reader can start at any byte of the file and find the next row."""
    if file.is_remote or file.compression or not source.encoding.startswith("utf-8"):
        return False
    if file.format in ("json", "jsonl"):
        with open_raw(file) as stream:
            return json_rows.holds_lines(stream, file, source)
    return file.format == "parquet" or (file.format == "text" and source.text_unit in ("line", "paragraph"))
