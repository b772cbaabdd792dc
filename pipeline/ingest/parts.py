"""Parts, the units in which a source is tokenized. They depend on the files alone, so all processes agree on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pipeline.ingest.readers import Span, cut_points
from pipeline.listing.files import InputFile
from pipeline.recipe.schema import Source
from pipeline.store.cache import key_of

SMALLEST_PART_BYTES = 2**23

# Enough parts to keep many cores busy, and yet segments that are large, as cluster file systems like them.
_LARGEST_PART_BYTES = 2**29
_PARTS_WANTED = 256


@dataclass(frozen=True)
class Part:
    spans: tuple[Span, ...]
    segment_bytes: int
    """After this much text a segment ends, and so the work is saved."""
    stratum: tuple[float, float] = (0.0, 1.0)
    """Only the rows that fall in this range are taken, when they are spread evenly from 0 to 1."""
    most_tokens: int | None = None

    def __str__(self) -> str:
        return self.spans[0].file.location

    @cached_property
    def key(self) -> str:
        """Changes when one of the part's files does."""
        spans = [[*span.file.identity, span.start, span.stop] for span in self.spans]
        return key_of([spans, self.stratum, self.most_tokens])

    @cached_property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def whole_parts(files: Sequence[InputFile], source: Source) -> list[Part]:
    """All of the files, in order. Large ones are split where their format allows it."""
    limit = _part_bytes(sum(file.size for file in files))
    return grouped([span for file in files for span in split(file, source, limit)], source)


def split(file: InputFile, source: Source, piece_bytes: int) -> list[Span]:
    if file.size <= piece_bytes:
        return [Span.whole(file)]
    return [Span(file, start, stop) for start, stop in pairwise(cut_points(file, source, piece_bytes))]


def grouped(spans: Sequence[Span], source: Source) -> list[Part]:
    """Small spans share a part, unless losing that part's work would mean downloading several files again."""
    limit = _part_bytes(sum(span.size for span in spans))
    groups: list[list[Span]] = []
    room = 0
    for span in spans:
        if not groups or span.size > room or (source.hub and span.file.is_remote and span.size == span.file.size):
            groups.append([])
            room = limit
        groups[-1].append(span)
        room -= span.size
    # Only a file that can't be split fills more than one segment. Downloads fail more, so they save more often.
    return [Part(tuple(group), limit * (1 if group[0].file.is_remote else 4)) for group in groups]


def _part_bytes(total_bytes: int) -> int:
    """A power of two, so that fixing a file seldom moves the bounds of the parts before it."""
    return min(max(SMALLEST_PART_BYTES, 2 ** (total_bytes // _PARTS_WANTED).bit_length()), _LARGEST_PART_BYTES)
