"""A source together with the files that it stands for right now."""

import os
import time
from dataclasses import dataclass
from functools import cached_property

from pipeline.errors import UserError
from pipeline.ingest.cache import Cache, key_of
from pipeline.ingest.documents import as_declared, source_files
from pipeline.ingest.files import RECORD_FORMATS, InputFile, would_match
from pipeline.ingest.hub import is_on_hub
from pipeline.recipe.schema import Source


@dataclass(frozen=True)
class Input:
    source: Source
    files: list[InputFile]

    @classmethod
    def find(cls, source: Source, cache: Cache) -> "Input":
        """A dataset on the Hub is looked up once. That pins its commit, and later calls need no network."""
        if is_on_hub(source):
            listed = cache.once(_listing_key(source), lambda: [[f.location, f.size] for f in source_files(source)])
            return cls(source, as_declared((InputFile(location, size) for location, size in listed), source))
        for pattern in source.files or ():
            if would_match(pattern, cache.index / "entry.json"):
                raise UserError(
                    f"{pattern} takes in the cache, {cache.root}. Set data.cache_dir to a folder elsewhere."
                )
        files = source_files(source)
        _outwait_clock(files)
        return cls(source, files)

    @staticmethod
    def needs_network(source: Source, cache: Cache) -> bool:
        return is_on_hub(source) and cache.recall(_listing_key(source)) is None

    @property
    def reading(self) -> list:
        """The settings that decide which documents the files give."""
        source = self.source
        # Only where they are set, so that keys from before they existed stay valid.
        later = source.model_dump(include={"format", "records", "separator", "dtype"}, exclude_none=True)
        return [
            source.text_field,
            source.split_on,
            source.delimiter,
            source.encoding,
            source.max_tokens,
            not source.hub,
            *later.items(),
        ]

    @cached_property
    def key(self) -> str:
        """Changes with any edit to a file, and with `reading`."""
        return key_of([self.reading, [[file.location, file.size, file.changed] for file in self.files]])

    def file_shared_with(self, other: "Input") -> InputFile | None:
        """One whose text both read, under any of its names."""
        sizes = {file.size for file in self.files}
        theirs = {os.path.realpath(file.location) for file in other.files if file.size in sizes}
        same_field = (self.source.field, self.source.records) == (other.source.field, other.source.records)
        shared = (file for file in self.files if os.path.realpath(file.location) in theirs)
        return next((file for file in shared if same_field or file.format not in RECORD_FORMATS), None)

    def require_unchanged(self) -> None:
        for file in self.files:
            if not file.is_remote and InputFile.at(file.location) != file:
                raise UserError(f"{file.location} changed while it was being read. Run again when it is complete.")


def _listing_key(source: Source) -> str:
    return key_of(["dataset", source.hub, source.config, source.split, source.revision])


def _outwait_clock(files: list[InputFile]) -> None:
    """A second edit within one tick of the file system's clock leaves the times as they are, so read after the tick."""
    newest_ns = max(file.changed[1] for file in files)
    tick_seconds = 0.02 if newest_ns % 10**9 else 2.0
    time.sleep(min(max(0, newest_ns / 1e9 + tick_seconds - time.time()), tick_seconds))
