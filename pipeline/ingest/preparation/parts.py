"""Cutting a source into parts, the units of work. They depend on the files alone, so all processes agree on them."""

from dataclasses import astuple, dataclass

from pipeline.ingest.cache import key_of
from pipeline.ingest.files import InputFile
from pipeline.ingest.readers import Span, can_split
from pipeline.recipe.schema import Source

SMALLEST_PART_BYTES = 2**23

# Enough parts to keep many cores busy, and yet shards that are large, as cluster file systems like them.
_LARGEST_PART_BYTES = 2**29
_PARTS_WANTED = 256


@dataclass(frozen=True)
class Part:
    key: str
    """Changes when one of the part's files does."""
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)


def part_bytes(files: list[InputFile]) -> int:
    """A power of two, so that fixing a file seldom moves the bounds of the parts before it."""
    even = sum(file.size for file in files) // _PARTS_WANTED
    return min(max(SMALLEST_PART_BYTES, 2 ** even.bit_length()), _LARGEST_PART_BYTES)


def plan_parts(files: list[InputFile], source: Source) -> list[Part]:
    """Large files are split where their format allows it. Small ones are grouped, unless that may cost a download."""
    limit = part_bytes(files)
    groups: list[list[Span]] = []
    room = 0
    for file in files:
        count = -(-file.size // limit) if file.size > limit and can_split(file, source) else 1
        for index in range(count):
            span = Span(file, file.size * index // count, file.size * (index + 1) // count)
            if not groups or span.size > room or (file.is_remote and (source.hub or source.max_tokens)):
                groups.append([])
                room = limit
            groups[-1].append(span)
            room -= span.size
    return [Part(key_of([limit, *map(astuple, spans)]), tuple(spans)) for spans in groups]
