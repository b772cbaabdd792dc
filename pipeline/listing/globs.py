"""What a glob means, for local files, URLs and `exclude` alike. wcmatch does the matching.

It is imported only for a glob, so that `make gpu-check` runs on a machine that has little more than torch.
"""

import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import UserError
from pipeline.listing.hub_client import without_commit

if TYPE_CHECKING:
    from wcmatch.glob import WcMatcher

_MOST_ALTERNATIVES = 100_000
_BRACES = re.compile(r"\{[^{}]*(?:,|\.\.)[^{}]*\}")


def alternatives(pattern: str) -> list[str]:
    """The pattern with its braces written out, as a shell does for `*.{html,txt}` or `part-{00..15}.tar`."""
    if not _BRACES.search(pattern):
        return [pattern]
    import bracex

    try:
        return bracex.expand(pattern.replace("\\", "\\\\"), limit=_MOST_ALTERNATIVES)
    except bracex.ExpansionLimitException:
        raise UserError(f"The braces in {pattern} stand for over {_MOST_ALTERNATIVES:,} names. Use `*`.") from None


def braces_as_wildcards(pattern: str) -> str:
    while _BRACES.search(pattern):
        pattern = _BRACES.sub("*", pattern)
    return pattern


def has_wildcards(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def readings(pattern: str) -> list[str]:
    """In wcmatch's syntax. Brackets are first part of a name, as in `c4 [part 1]/*.gz`, and only then a set."""
    escaped = pattern.replace("\\", "\\\\")
    return list(dict.fromkeys([escaped.replace("[", "\\["), escaped]))


def matches(path: str, reading: str) -> bool:
    """Whether the glob names `path` or a folder above it. A hidden name matches only if its dot is spelled out."""
    return _matcher((reading, f"{reading}/**"), hidden=False).match(path)


@lru_cache(maxsize=256)
def _matcher(patterns: tuple[str, ...], hidden: bool) -> "WcMatcher[str]":
    from wcmatch import glob

    return glob.compile(patterns, flags=glob.GLOBSTAR | (glob.DOTGLOB if hidden else 0), limit=0)


class Exclusions:
    """A source's `exclude`. A glob matches at any depth, unless it is a URL or begins with `/`, `./`, `../` or `~/`."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._matchers = {pattern: _matcher(tuple(_exclusion_globs(pattern)), hidden=True) for pattern in patterns}
        self._working_folder = f"{Path.cwd()}/" if patterns else ""
        self.unused = list(self._matchers)
        """The patterns that have matched nothing so far."""

    def cover(self, location: str) -> bool:
        """`location` is an absolute path or a URL. A folder's ends in a slash."""
        if not self._matchers:
            return False
        url_or_path = without_commit(location).partition("::")[0]
        # Where the project happens to be kept, such as /home/me/drafts/, is no reason to leave out its files.
        relative = url_or_path.removeprefix(self._working_folder)
        matching = [
            pattern
            for pattern, matcher in self._matchers.items()
            if matcher.match(url_or_path if _is_anchored(pattern) else relative)
        ]
        self.unused = [pattern for pattern in self.unused if pattern not in matching]
        return bool(matching)


def _is_anchored(pattern: str) -> bool:
    return pattern.startswith(("/", "./", "../", "~/")) or "://" in pattern


def _exclusion_globs(pattern: str) -> Iterator[str]:
    for alternative in alternatives(without_commit(pattern.removeprefix("file://"))):
        if not _is_anchored(pattern):
            alternative = f"**/{alternative}"
        elif "://" not in alternative:
            alternative = os.path.abspath(Path(alternative).expanduser())  # noqa: PTH100 (resolve would follow links)
        for reading in readings(alternative.rstrip("/")):
            yield from (reading, f"{reading}/**")
