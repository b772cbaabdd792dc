"""Refusing a JSON record, before it is parsed, if what it holds besides its text would take too much memory."""

import re

import numpy as np

from pipeline.errors import UserError
from pipeline.ingest.readers.conversations import LAYOUT_FIELDS
from pipeline.ingest.readers.rows import Span
from pipeline.recipe.schema import Source
from pipeline.tokenization.templates.chat import REASONING_KEYS

ALWAYS_FITS_BYTES = 2**22

_MOST_OTHER_BYTES = 400_000_000
_VALUE_BYTES = 80  # of a Python object and its place in a list or dict
_COPIES_OF_A_STRING = 4  # the line, the parser's copy, and a str of two bytes a character
_MOST_DEPTH = 1024  # as in orjson. ijson 3.6 takes memory by the square of the depth.
_SCAN_BYTES = 2**20
_UNSCANNED_BYTES = 2**13
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = rb'"(?:[^"\\]++|\\.)*+"?'
_STRING_OR_PAIR = re.compile(rb"(%b)(?:\s*:\s*(%b))?" % (_STRING, _STRING), re.DOTALL)
_CHAT_KEYS = ("content", "value", "text", "completion", "input", "output", *LAYOUT_FIELDS, *REASONING_KEYS)


class RecordMeter:
    """Follows JSON as it goes to the parser, in pieces that are not cut inside an escape."""

    def __init__(self, span: Span, source: Source) -> None:
        self._span, self._holds_ids = span, source.format == "tokens"
        keys = (source.field, source.field.rpartition(".")[2], *(_CHAT_KEYS if source.format == "chat" else ()))
        self._text_keys = {f'"{key}"'.encode() for key in keys}
        self._unscanned = b""
        self._in_string, self._depth = False, 0
        self._record_bytes = self._other_bytes = 0

    def next_record(self) -> None:
        self._record_bytes = self._other_bytes = 0

    def add(self, data: bytes, line: int) -> None:
        if self._span.file.lenient:
            return
        self._unscanned += data
        if len(self._unscanned) < _UNSCANNED_BYTES:
            return
        data, self._unscanned = self._unscanned, b""
        self._record_bytes += len(data)
        plain = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b'\\"' in data else data
        for start in range(0, len(plain), _SCAN_BYTES):
            self._count_values(plain[start : start + _SCAN_BYTES], line)
        if self._record_bytes > ALWAYS_FITS_BYTES:
            for match in _STRING_OR_PAIR.finditer(data):
                if match.start(2) >= 0 and match[1] not in self._text_keys:
                    self._count(_COPIES_OF_A_STRING * (match.end(2) - match.start(2)), line)

    def _count_values(self, plain: bytes, line: int) -> None:
        marks = np.frombuffer(plain.translate(None, _NOT_MARKS), np.uint8)
        if not len(marks):
            return
        in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._in_string
        self._in_string, outside = bool(in_string[-1]), marks[~in_string]
        opens = (outside == ord("[")) | (outside == ord("{"))
        closes = (outside == ord("]")) | (outside == ord("}"))
        depths = self._depth + np.cumsum(opens.astype(np.int8) - closes)
        if depths.max(initial=0) > _MOST_DEPTH:
            raise UserError(f"{self._span.place(line)}: the JSON is nested over {_MOST_DEPTH:,} deep. Fix the file.")
        self._depth += int(opens.sum()) - int(closes.sum())
        commas = int((outside == ord(",")).sum())  # Between ids they are the document itself.
        self._count(_VALUE_BYTES * int(opens.sum()) + (4 if self._holds_ids else _VALUE_BYTES) * commas, line)

    def _count(self, other_bytes: int, line: int) -> None:
        self._other_bytes += other_bytes
        if self._other_bytes > _MOST_OTHER_BYTES:
            raise UserError(
                f"{self._span.place(line)}: one JSON value holds too much besides a document's text to be read in a "
                "few hundred MB. Write the file again as JSON Lines, without its large fields. In pandas, use "
                '`to_json(orient="records", lines=True)`.'
            )
