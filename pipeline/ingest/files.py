"""Which files a source names, and what each one is."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath

from pipeline.errors import MissingFiles, RunFailed, UserError
from pipeline.ingest import remote

STDLIB = "python://stdlib"
ARCHIVES = ("tar", "zip")
RECORD_FORMATS = ("json", "jsonl", "csv", "parquet", "arrow")

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".tar": "tar",
    ".zip": "zip",
}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_SHORT_ENDINGS = {".tgz": ".tar.gz", ".tbz2": ".tar.bz2", ".txz": ".tar.xz", ".tzst": ".tar.zst"}
# Other people's packages, test suites, and generated tables.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class InputFile:
    location: str
    """An absolute path or a URL. A file in an archive has its name there added."""
    size: int
    changed: tuple[int, int] = (0, 0)
    """The times of the last write and of the last change to the inode. No tool can set the second one back. At a
    URL, the first is a hash of what the server says of the file's version."""
    declared: str | None = field(default=None, compare=False)
    """The source's `format`."""

    @classmethod
    def at(cls, path: str | Path) -> "InputFile":
        status = Path(path).stat()
        return cls(os.path.abspath(path), status.st_size, (status.st_mtime_ns, status.st_ctime_ns))  # noqa: PTH100

    @property
    def is_remote(self) -> bool:
        return not self.location.startswith("/")

    @property
    def path(self) -> str:
        """`location`, less a URL's query, or the URL of the archive that it is chained to."""
        return re.sub(r"::[^\]]*$|\?\w[^/]*=.*", "", self.location) if self.is_remote else self.location

    @cached_property
    def _name(self) -> PurePosixPath:
        path = PurePosixPath(self.path.lower())
        return path.with_suffix(_SHORT_ENDINGS[path.suffix]) if path.suffix in _SHORT_ENDINGS else path

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self._name.suffix)

    @cached_property
    def extension(self) -> str:
        return (self._name.with_suffix("") if self.compression else self._name).suffix

    @cached_property
    def format(self) -> str:
        """An archive stays one, and `declared` is then about the files in it. Records may hold tokens or chats."""
        named = _FORMATS.get(self.extension, "text")
        if self.declared == "chat":
            return "jsonl" if named == "text" else named
        holds_declared = named in ARCHIVES or (self.declared == "tokens" and named not in ("text", "csv"))
        return named if holds_declared and self.declared not in ARCHIVES else self.declared or named

    @property
    def needs_seeking(self) -> bool:
        return self.format in ("parquet", "arrow", "zip")


def find_files(patterns: list[str]) -> list[InputFile]:
    """The files that paths, folders, globs and URLs name, each once, sorted by path."""
    found: dict[str, InputFile] = {}
    for pattern in map(_without_file_scheme, patterns):
        try:
            files = _at_url(pattern) if is_url(pattern) else [InputFile.at(path) for path in _expand(pattern)]
        except FileNotFoundError as error:
            raise MissingFiles(f"{error.filename} is a link to nothing. Restore its target, or remove it.") from None
        except PermissionError as error:
            raise UserError(f"{error.filename} can't be read: permission denied. Check its permissions.") from None
        if not files:
            where = "" if Path(pattern).is_absolute() or is_url(pattern) else f" in {Path.cwd()}"
            raise MissingFiles(f"No file matches {pattern}{where}. Check the path or glob.")
        found.update((file.location, file) for file in files)
    return [found[location] for location in sorted(found)]


def sibling(file: InputFile, extension: str) -> InputFile | None:
    """The file beside this one that has its name and another extension."""
    location = re.sub(r"\.\w+$", "", file.path) + extension + file.location.removeprefix(file.path)
    with suppress(MissingFiles):
        return find_files([location])[0]
    return None


def is_url(pattern: str) -> bool:
    return "://" in pattern and pattern != STDLIB


def _without_file_scheme(pattern: str) -> str:
    return pattern.removeprefix("file://")


def _at_url(pattern: str) -> list[InputFile]:
    try:
        with remote.requests_for(pattern):
            return [InputFile(url, size, (version, 0)) for url, size, version in remote.list_files(pattern)]
    except (UserError, RunFailed):
        raise
    except Exception as error:  # Each file system has its own, and fsspec's names the package to install.
        reason = " ".join(str(error.__cause__ or error).split())[:200] or type(error).__name__
        raise MissingFiles(f"{pattern} can't be found ({reason}). Check the URL, the network and your login.") from None


def would_match(pattern: str, file: Path) -> bool:
    """Whether `file`, which need not exist yet, would be among those that a path, folder or glob names."""

    def match(wanted: tuple[str, ...], parts: tuple[str, ...]) -> bool:
        if not wanted or not parts:
            return not wanted and not any(part.startswith(".") for part in parts)
        visible = not parts[0].startswith(".")
        if wanted[0] == "**":
            return match(wanted[1:], parts) or (visible and match(wanted, parts[1:]))
        fits = wanted[0] == parts[0] or (visible and fnmatchcase(parts[0], wanted[0]))
        return fits and match(wanted[1:], parts[1:])

    if is_url(pattern := _without_file_scheme(pattern)):
        return False
    path, file = Path(pattern).resolve(), file.resolve()
    return path == file if path.is_file() else match(path.parts, file.parts)


def _expand(pattern: str) -> Iterator[str]:
    if pattern == STDLIB:
        for path in _walk(sysconfig.get_path("stdlib"), _NOT_STDLIB):
            if path.endswith(".py") and "_sysconfigdata" not in path and Path(path).exists():
                yield path
        return
    for match in _matches(pattern):
        if Path(match).is_dir():
            yield from _walk(match, set())
        elif Path(match).exists() and not Path(match).is_file():
            raise UserError(f"{match} is a pipe or a device, which can't be read twice. Save its text to a file.")
        else:
            yield match


def _matches(pattern: str) -> list[str]:
    """Brackets are first taken as part of a name, as in `c4 [part 1]/*.gz`, and only then as a set of characters."""
    if os.path.lexists(pattern):
        return [pattern]
    literal = next((parent for parent in Path(pattern).parents if os.path.lexists(parent)), Path())
    rest = str(Path(pattern).relative_to(literal))
    for attempt in (rest.replace("[", "[[]"), rest):
        if matches := glob.glob(attempt, root_dir=literal, recursive=True):  # noqa: PTH207 (Path.glob finds hidden files)
            return [str(literal / match) for match in matches]
    return []


def _walk(folder: str, left_out: set[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every file below `folder` that isn't hidden. Links are followed, except back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name in left_out:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, left_out, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path
