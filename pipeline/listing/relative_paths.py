"""A file's path below the fixed part of the glob that names it, which stays the same when the corpus moves."""

# ruff: noqa: PTH100

import os
import re
import sysconfig
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from pipeline.listing.files import ARCHIVES, STDLIB, InputFile, is_url, split_at_existing
from pipeline.listing.globs import braces_as_wildcards
from pipeline.listing.hub_client import without_commit


def with_relative_paths(files: Iterable[InputFile], patterns: Sequence[str]) -> list[InputFile]:
    """Where several patterns lead to a file, the outermost counts.

    A file that is named outright has only its name. Such an archive is like a folder that is named, and has none.
    """
    roots = {_fixed_part(pattern) for pattern in patterns}
    return [replace(file, relative_path=_below(file, roots)) for file in files]


def from_separate_roots(patterns: Sequence[str]) -> list[str]:
    """A pattern for each fixed part that lies inside no other."""
    by_root = {_fixed_part(pattern): pattern for pattern in reversed(patterns)}
    outermost = [pattern for root, pattern in by_root.items() if _path_below(root, by_root) is None or not root]
    return outermost[::-1]


def _fixed_part(pattern: str) -> str:
    pattern = pattern.removeprefix("file://")
    if pattern == STDLIB:
        return _comparable(sysconfig.get_path("stdlib"))
    if is_url(pattern):
        pattern = braces_as_wildcards(InputFile(pattern, 0).path)
        start, wildcard, _ = re.sub(r"[?\[]", "*", pattern).partition("*")
        return _comparable(start[: start.rfind("/") + 1] if wildcard else start)
    return _comparable(os.path.abspath(pattern if os.path.lexists(pattern) else split_at_existing(pattern)[0]))


def _comparable(location: str) -> str:
    """fsspec may spell a protocol in another way than the pattern did, and the Hub's files have a commit."""
    return without_commit(location).rpartition("://")[2].strip("/")


def _below(file: InputFile, roots: set[str]) -> str:
    path = _comparable(file.path)
    below = _path_below(path, roots)
    if below is not None:
        return below
    return "" if file.format in ARCHIVES else path.rpartition("/")[2]


def _path_below(path: str, roots: Container[str]) -> str | None:
    """The outermost of the `roots` that it is inside, if any."""
    if "" in roots:
        return path
    return next((path[slash.end() :] for slash in re.finditer("/", path) if path[: slash.start()] in roots), None)
