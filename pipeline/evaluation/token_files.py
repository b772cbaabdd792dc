"""Files of token ids, as documents to score."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.errors import UserError
from pipeline.ingest import ready_ids
from pipeline.ingest.documents import check_readable, list_source
from pipeline.ingest.readers import BrokenRow, Span, SpanReader
from pipeline.ingest.readers.rows import IdRows, LabelledIds
from pipeline.listing.files import InputFile
from pipeline.recipe import Source
from pipeline.terminal.console import say
from pipeline.tokenization.tokenizer import Tokenizer


class StoredIds(NamedTuple):
    """A file of ids. It takes the tokenizer to find its documents."""

    file: InputFile
    source: Source

    def documents(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Without their start and end tokens, which gives the ids of each document's text."""
        for is_stream, rows in groupby(_rows(self.file, self.source, tokenizer), lambda row: row.is_packed):
            if is_stream:
                yield from self._divided(np.concatenate([row.ids for row in rows]), tokenizer)
            else:
                yield from (each for row in rows for ids in row.each() for each in self._divided(ids, tokenizer))

    def _divided(self, ids: np.ndarray, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        try:
            ids = ready_ids.checked(ids, self.file.location, tokenizer)
        except UserError as error:  # whose advice is for a recipe
            problem = str(error).rpartition(" Set data.tokenizer")[0] or str(error)
            raise UserError(f"{problem} Check --dtype, and that this model's tokenizer made the ids.") from None
        bounds = np.flatnonzero((ids == tokenizer.start_id) | (ids == tokenizer.end_id))
        for start, stop in zip([0, *(bounds + 1)], [*bounds, len(ids)], strict=True):
            if start < stop:
                yield ids[start:stop]


def format_of(files: str | Path | Sequence[str | Path], given: str | None) -> str | None:
    """`tokens` if none is `given` and the files' names say so."""
    names = [files] if isinstance(files, str | Path) else files
    are_ids = bool(names) and all(str(name).endswith((".bin", ".npy")) for name in names)
    return "tokens" if are_ids and not given else given


def read_ids(source: Source) -> Iterator[StoredIds]:
    listing = list_source(source)
    for warning in listing.passed_over:
        say(f"warning: {warning}")
    check_readable(source, listing.files)
    yield from (StoredIds(file, source) for file in listing.files)


def _rows(file: InputFile, source: Source, tokenizer: Tokenizer) -> Iterator[IdRows]:
    for row in SpanReader(Span.whole(file), source, tokenizer=tokenizer).rows():
        if isinstance(row, BrokenRow) and not source.skip_bad_rows:
            raise row.error()
        if isinstance(row, LabelledIds):
            if not row.labelled[1:].all():
                raise UserError(
                    f"{file.location} has tokens without labels, and `eval` scores every token of a file. To score "
                    "only the labelled ones, list it in a recipe's eval.sets."
                )
            yield IdRows(row.ids, [len(row.ids)])
        elif isinstance(row, np.ndarray):  # a block of a binary file
            yield IdRows(row, [len(row)], is_packed=True)
        elif isinstance(row, IdRows) and len(row.ids):
            yield row
