"""A copy of a run at an fsspec URL, kept up to date in the background, for when the machine is lost.

The copy is laid out as the run folder is. Object stores can't rename a folder, so each checkpoint, like `setup/` and
`model/`, gets a receipt that lists its files and their checksums. The receipt is written last and removed first, and a
folder without one doesn't count.
"""

import json
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import fsspec

from pipeline.console import duration, say
from pipeline.errors import RunFailed, UserError
from pipeline.runs.checkpoints.format import file_checksum
from pipeline.runs.folder import RECORD_COPY, RunFolder, matches_its_checksum
from pipeline.runs.identity import Identity, changes, refuse_another_run
from pipeline.storage import sync

FORMAT = 1
RECEIPT = ".mirrored.json"
RETRY_SECONDS: tuple[float, ...] = (2, 5, 15)

_LOOK_SECONDS = 5  # Checkpoints appear in the background too, some time after the step that asked for them.
_SIDE_FILE_SECONDS = 60
_FILES_AT_ONCE = 4
_SIDE_SUFFIXES = (".json", ".jsonl", ".yaml", ".html")
_RECORD, _SETUP, _MODEL, _LOGS = "run.json", "setup", "model", "logs"
_CHECKPOINT = re.compile(r"checkpoints/step-(\d+)")
_SCRATCH = ".mirror-"

T = TypeVar("T")


class _File(NamedTuple):
    size_bytes: int
    modified_ns: int
    checksum: str = ""


_Files = dict[str, _File]


class _Changed(Exception):
    """A folder was rotated away or replaced while it was being copied."""


class Mirror:
    """For the run's main process: `restore` before the run folder is read, and `sync` once it is locked and rewound."""

    def __init__(self, url: str, run_folder: RunFolder | str | Path) -> None:
        self._run = RunFolder(Path(run_folder.path if isinstance(run_folder, RunFolder) else run_folder).absolute())
        self._store = _Store(url, self._run.path)
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._closing = self._abandoned = self._up_to_date = False
        self._problem: str | None = None
        self._folders_copied: dict[str, _Files] | None = None
        self._side_files_copied: _Files = {}
        self._copied_at = 0.0

    def restore(self, identity: Identity | None = None) -> int | None:
        """If the run folder is behind the mirror's newest whole checkpoint, fill it in and return that step.

        A mirror of another run is refused: by `identity`, before anything is downloaded, or by the folder's own record.
        """
        refuse_another_run(self._run, {})  # a folder of other things
        has_checkpoint = bool(_checkpoints_in(self._run))
        for seconds in (*RETRY_SECONDS, None):
            self._store.damaged.clear()
            try:
                return self._restore(identity)
            except UserError:
                raise
            except Exception as error:  # Each file system has exceptions of its own.
                problem = f"checkpoint.mirror {self._store.name} can't be used ({_reason(error)})."
            if has_checkpoint:
                say(f"warning: {problem} Going on from the run folder.")
                return None
            if seconds is not None:
                time.sleep(seconds)
        raise RunFailed(
            f"{problem} {self._run.path} has no checkpoint, and the mirror may have one. Check the URL, the "
            "credentials and the network, or unset checkpoint.mirror to start afresh."
        )

    def sync(self) -> None:
        """Have the mirror brought up to date, and kept so until `close`. It returns at once, and never raises."""
        if self._thread is None and not self._closing:
            with suppress(RuntimeError):  # no thread to be had: the next call tries again
                thread = threading.Thread(target=self._keep_up, name="mirror", daemon=True)
                thread.start()
                self._thread = thread
        self._wake.set()

    def close(self, timeout_seconds: float = 1800) -> bool:
        """Wait for a last copy, and return whether it was made. An outage gets a few tries, not the whole timeout."""
        if self._thread is None:
            return False
        self._closing = True
        self._wake.set()
        self._thread.join(min(2, timeout_seconds))
        if self._thread.is_alive() and timeout_seconds > 2:
            say(f"Waiting up to {duration(timeout_seconds)} for the last copy to {self._store.name}.")
            self._thread.join(timeout_seconds - 2)
        self._abandoned = True
        if not self._up_to_date:
            say(f"warning: {self._store.name} is behind {self._run.path}. Run the same command again to complete it.")
        return self._up_to_date

    def _restore(self, identity: Identity | None) -> int | None:
        store, run = self._store, self._run
        there = store.checkpoints()
        self._refuse_another_run(run.read_record() if run.has_progress else None, bool(there), identity)
        here = _newest_step(_checkpoints_in(run))
        if here < 0:
            store.try_writing()  # A bucket that doesn't exist lists as an empty one does.
        if not (newer := [name for name in there if _step(name) > here]):
            return None
        run.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=run.path) as scratch:
            draft = Path(scratch)
            if not (name := next((name for name in newer if store.download(name, draft)), None)):
                if here >= 0:
                    return None
                raise UserError(f"Every checkpoint in {store.name} is damaged. Delete them to start again.")
            # The older ones too, such as the best, for rotation to decide on. Milestones can be many, and stay behind.
            older = [other for other in there if _step(other) < _step(name) and not _is_kept(there[other])]
            lacking = [other for other in reversed(older) if not (run.path / other).exists()]
            folders = [folder for folder in (_SETUP, _MODEL, *lacking) if store.download(folder, draft)]
            side_files = store.side_files()
            for file in side_files:
                store.download_file(file, draft / file)
            # The checkpoint comes after its records. Until it is there, a rerun restores everything again.
            for item in (_RECORD, *(file for file in side_files if file != _RECORD), *folders, name):
                (target := run.path / item).parent.mkdir(parents=True, exist_ok=True)
                if target.is_dir():
                    shutil.rmtree(target)
                (draft / item).replace(target)
                sync(target.parent)
        say(f"Restored step {_step(name)} from {store.name}.")
        return _step(name)

    def _refuse_another_run(
        self, mine: dict[str, Any] | None, has_checkpoint: bool, identity: Identity | None = None
    ) -> None:
        remedy = "Choose another checkpoint.mirror."
        if (theirs := self._store.record()) is None:
            ours = {_SETUP, _MODEL, _LOGS, "checkpoints", "recipe.yaml", "metrics.jsonl", "summary.json"}
            if taken := ours.intersection(self._store.entries("")):
                raise UserError(
                    f"{self._store.name} is not a run's mirror, and its {min(taken)} would be lost. {remedy}"
                )
            return
        if mine and mine["id"] is None:  # Its record is lost, so only the recipe can say which run this is.
            mine = None
        if mine and mine["id"] == theirs["id"]:
            return
        if changed := changes(theirs["identity"], mine["identity"] if mine else identity or {}):
            raise UserError(f"{self._store.name} holds a different run: {'; '.join(changed)}. {remedy}")
        if mine and has_checkpoint:  # With none, it is this run's own first try, on a machine that was lost.
            raise UserError(f"{self._store.name} holds another run than {self._run.path} does. {remedy}")

    def _keep_up(self) -> None:
        for leftover in self._run.path.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        last_tries = iter(RETRY_SECONDS)
        while not self._abandoned:
            self._wake.clear()
            is_last = self._closing
            try:
                is_whole = self._copy(is_last)
            except _Changed:
                continue
            except Exception as error:
                refused = isinstance(error, UserError)
                outage = f"Can't copy to {self._store.name} ({_reason(error)}). The run goes on, and so do the tries."
                if self._problem is None or (refused and self._problem != str(error)):
                    self._problem = str(error) if refused else outage
                    say(f"warning: {self._problem}")
                seconds = next(last_tries, None) if is_last else RETRY_SECONDS[0]
                if seconds is None or (is_last and refused):
                    return
                time.sleep(seconds)
                continue
            if self._problem:
                self._problem = None
                say(f"Copying to {self._store.name} works again.")
            if is_last:
                self._up_to_date = is_whole
                return
            self._wake.wait(_LOOK_SECONDS)
            time.sleep(0 if self._closing else 0.1)  # so that a `sync` at every step costs the run nothing

    def _copy(self, is_last: bool) -> bool:
        """One pass. Returns whether the mirror then has all that the run folder had when it began."""
        store, run = self._store, self._run
        if not run.record.is_file():
            return False
        here = _checkpoints_in(run)
        folders = {name: files for name in (_SETUP, *here, _MODEL) if (files := _files_in(run.path / name))}
        side_files_are_due = is_last or time.monotonic() - self._copied_at >= _SIDE_FILE_SECONDS
        if folders == self._folders_copied and not side_files_are_due:
            return True

        there = store.checkpoints()
        self._refuse_another_run(run.read_record(), bool(there))
        if (ahead := _newest_step(there)) > _newest_step(here):
            raise UserError(f"{store.name} has step {ahead}, so it is left alone until {run.path} gets that far.")
        self._copy_side_files()  # first, because a checkpoint must never be ahead of the metrics
        for name in (_SETUP, *here[:1], _MODEL):
            if name in folders:
                self._copy_folder(name, folders[name], there.get(name) or store.receipt(name))
        if here and here[0] in folders:
            self._remove_rotated(here, there)
        for name in here[1:]:
            # Where the store is slower than the saves, only milestones hold up the newest checkpoint.
            if name in folders and (_is_kept(folders[name]) or _checkpoints_in(run)[:1] == here[:1]):
                self._copy_folder(name, folders[name], there.get(name))
        self._folders_copied, self._copied_at = folders, time.monotonic()
        return True

    def _copy_side_files(self) -> None:
        run = self._run
        files = {f"{_LOGS}/{name}": file for name, file in _files_in(run.path / _LOGS).items()}
        files |= {
            path.name: _describe(path) for path in run.path.iterdir() if _is_side_file(path.name) and path.is_file()
        }
        if self._store.record() != run.read_record():  # The mirror is new, or was emptied.
            self._side_files_copied = {}
        for name in sorted(files, key=lambda name: name != _RECORD):
            if self._side_files_copied.get(name) != files[name]:
                self._store.write(name, (run.path / name).read_bytes())
                self._side_files_copied[name] = files[name]

    def _copy_folder(self, name: str, files: _Files, receipt: _Files | None) -> None:
        store, known = self._store, receipt or {}
        differing = [file for file in files if file not in known or known[file][:2] != files[file][:2]]
        if not differing and known.keys() == files.keys():
            return
        with _pinned(self._run.path / name, files, self._run.path) as source:
            checksums = dict(
                zip(differing, _in_threads(lambda file: file_checksum(source / file), differing), strict=True)
            )
            new = [file for file in differing if file not in known or known[file].checksum != checksums[file]]
            if not known.keys().isdisjoint(new):
                store.remove(f"{name}/{RECEIPT}")
            _in_threads(lambda file: None if self._abandoned else store.upload(source / file, f"{name}/{file}"), new)
        if self._abandoned:
            raise _Changed
        listed = {file: files[file]._replace(checksum=checksums.get(file) or known[file].checksum) for file in files}
        store.write_receipt(name, listed)
        for file in known.keys() - files.keys():
            store.remove(f"{name}/{file}")

    def _remove_rotated(self, here: list[str], there: dict[str, _Files]) -> None:
        """Called when the newest of `here` is whole in the mirror."""
        for name in self._store.checkpoint_folders():
            if name not in here and not _is_kept(there.get(name, {})):
                self._store.remove_folder(name)


class _Store:
    """The far side. Names are relative to the URL.

    It keeps to fsspec's calls on single files and folders. The others take brackets for a glob, and `exists` and `find`
    take an outage for an absence.
    """

    def __init__(self, url: str, run_path: Path) -> None:
        self._url = url
        self.damaged: set[str] = set()  # as if they had no receipt, until they are copied afresh
        self.name = re.sub(r"(?<=://)[^/]*@|\?.*", "", url)  # without credentials
        protocol, path = fsspec.core.split_protocol(url.rpartition("::")[2])
        try:
            fsspec.get_filesystem_class(protocol or "file")
        except (ImportError, ValueError) as error:
            raise UserError(f"checkpoint.mirror {self.name} can't be used: {error}.") from None
        if protocol in (None, "file", "local"):
            mirror, run = Path(path).expanduser().resolve(), run_path.resolve()
            if mirror.is_relative_to(run) or run.is_relative_to(mirror):
                raise UserError(f"checkpoint.mirror {self.name} overlaps run_dir. Choose a place on another disk.")

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        fs, root = fsspec.url_to_fs(self._url, skip_instance_cache=True)
        return fs, root.rstrip("/")

    @property
    def _fs(self) -> Any:
        return self._connection[0]

    def _path(self, name: str) -> str:
        return f"{self._connection[1]}/{name}".rstrip("/")

    def entries(self, folder: str) -> dict[str, bool]:
        """Each name in `folder`, and whether it is a folder."""
        self._fs.invalidate_cache()
        try:
            listing = self._fs.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        below = [entry for entry in listing if entry["name"].strip("/") != self._path(folder).strip("/")]
        return {PurePosixPath(entry["name"]).name: entry["type"] == "directory" for entry in below}

    def files_below(self, folder: str) -> Iterator[str]:
        for name, is_folder in self.entries(folder).items():
            if name != "..":
                yield from self.files_below(f"{folder}/{name}") if is_folder else [f"{folder}/{name}"]

    def side_files(self) -> list[str]:
        top = [name for name, is_folder in self.entries("").items() if _is_side_file(name) and not is_folder]
        return [*top, *(name for name in self.files_below(_LOGS) if "/." not in name)]

    def checkpoint_folders(self) -> list[str]:
        return _newest_first([f"checkpoints/{name}" for name in self.entries("checkpoints")])

    def checkpoints(self) -> dict[str, _Files]:
        """Those that were copied to the end, newest first."""
        names = self.checkpoint_folders()
        return {name: files for name, files in zip(names, _in_threads(self.receipt, names), strict=True) if files}

    def record(self) -> dict[str, Any] | None:
        """If it is damaged, the copy that each checkpoint has."""
        if (content := self._read(_RECORD)) is None:
            return None
        if record := _parse_record(content):
            return record
        for folder in self.checkpoint_folders():
            if record := _parse_record(self._read(f"{folder}/{RECORD_COPY}")):
                return record
        raise UserError(f"{self.name}/{_RECORD} is not a run's record. Choose another checkpoint.mirror.")

    def receipt(self, folder: str) -> _Files | None:
        content = None if folder in self.damaged else self._read(f"{folder}/{RECEIPT}")
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            receipt = json.loads(content or b"")
            if receipt["format"] > FORMAT:
                raise UserError(f"{self.name} was written by a later release. Upgrade clm-pipeline.")
            if not any(name.startswith("/") or ".." in name.split("/") for name in receipt["files"]):
                return {name: _File(**file) for name, file in receipt["files"].items()}
        return None

    def write_receipt(self, folder: str, files: _Files) -> None:
        receipt = {"format": FORMAT, "files": {name: file._asdict() for name, file in files.items()}}
        self.write(f"{folder}/{RECEIPT}", json.dumps(receipt, indent=1).encode())
        self.damaged.discard(folder)

    def download(self, folder: str, parent: Path) -> bool:
        """Whether the mirror has `folder` whole, in which case `parent` now has it too."""

        def is_whole(name: str) -> bool:
            target = parent / folder / name
            if f"{folder}/{name}" not in present:
                return False
            self.download_file(f"{folder}/{name}", target)
            os.utime(target, ns=(files[name].modified_ns,) * 2)  # so that it isn't taken for new, and sent back
            return file_checksum(target) == files[name].checksum

        if not (files := self.receipt(folder) or {}):
            return False
        present = set(self.files_below(folder))
        for name, whole in zip(files, _in_threads(is_whole, [*files]), strict=True):
            if not whole:
                say(f"Passing over {self.name}/{folder}: {name} is missing or doesn't match its checksum.")
                shutil.rmtree(parent / folder, ignore_errors=True)
                self.damaged.add(folder)
                return False
        return True

    def download_file(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(self._path(name), str(target))
        sync(target)

    def upload(self, source: Path, name: str) -> None:
        self._make_parent(name)
        self._fs.put_file(str(source), self._path(name))

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all, which an object store does by itself."""
        if self._fs.async_impl:
            self._fs.pipe_file(self._path(name), content)
            return
        self._make_parent(name)
        draft = self._path(str(PurePosixPath(name).with_name(f".{PurePosixPath(name).name}.draft")))
        self._fs.pipe_file(draft, content)
        self._fs.mv(draft, self._path(name))

    def try_writing(self) -> None:
        self.write(".probe", b"")
        self.remove(".probe")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def remove_folder(self, folder: str) -> None:
        self.remove(f"{folder}/{RECEIPT}")
        files = list(self.files_below(folder))
        _in_threads(self.remove, files)
        inner = {
            str(parent) for file in files for parent in PurePosixPath(file).parents if parent.is_relative_to(folder)
        }
        for name in sorted({folder, *inner}, reverse=True):
            with suppress(OSError, ValueError):  # an object store has no folders
                self._fs.rmdir(self._path(name))

    def _read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def _make_parent(self, name: str) -> None:
        if not self._fs.async_impl:  # s3fs would make a bucket of a misspelt name
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)


@contextmanager
def _pinned(folder: Path, files: _Files, scratch_parent: Path) -> Iterator[Path]:
    """Hard links to the folder's files, which outlast its rotation. Or else a slow store would never get one whole."""
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=scratch_parent, ignore_cleanup_errors=True) as scratch:
        source = Path(scratch)
        try:
            for name in files:
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                (source / name).hardlink_to(folder / name)
        except OSError:  # It has just gone, or the file system has no hard links.
            source = folder
        if _files_in(folder) != files:
            raise _Changed
        try:
            yield source
        finally:
            if _files_in(source) != files:
                raise _Changed


def _parse_record(content: bytes | None) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(content or b"")
        record = {**record, "id": record["id"], "identity": record["identity"]}
        return record if matches_its_checksum(record) else None
    return None


def _files_in(folder: Path) -> _Files:
    """Empty if the folder isn't there, or goes meanwhile."""
    try:
        names = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        files = {name: _describe(path) for name, path in names.items() if name != RECEIPT}
    except FileNotFoundError:
        return {}
    return files if folder.is_dir() else {}


def _describe(path: Path) -> _File:
    status = path.stat()
    return _File(status.st_size, status.st_mtime_ns)


def _is_side_file(name: str) -> bool:
    return name.endswith(_SIDE_SUFFIXES) and not name.startswith(".")


def _is_kept(checkpoint: _Files) -> bool:
    return "KEEP" in checkpoint


def _checkpoints_in(run: RunFolder) -> list[str]:
    return _newest_first([f"checkpoints/{path.name}" for path in run.checkpoints.glob("step-*")])


def _newest_first(names: list[str]) -> list[str]:
    return sorted(filter(_CHECKPOINT.fullmatch, names), key=_step, reverse=True)


def _step(checkpoint: str) -> int:
    return int(checkpoint.rpartition("-")[2])


def _newest_step(checkpoints: Sequence[str] | dict[str, _Files]) -> int:
    return max(map(_step, checkpoints), default=-1)


def _in_threads(action: Callable[[str], T], names: Sequence[str]) -> list[T]:
    """Unlike those of `concurrent.futures`, these threads don't keep the process from exiting if the store hangs."""
    if len(names) < 2:
        return list(map(action, names))
    with ThreadPool(_FILES_AT_ONCE) as threads:
        return threads.map(action, names, chunksize=1)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
