"""tar and zip: the files in one are read as those of a folder are."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from io import BufferedReader
from pathlib import PurePosixPath
from typing import Any, cast

from pipeline.errors import UserError
from pipeline.ingest.files import ARCHIVES, InputFile


def members(stream: BufferedReader, archive: InputFile) -> Iterator[tuple[InputFile, BufferedReader]]:
    declared = None if archive.declared in ARCHIVES else archive.declared
    for name, size, member in _in_tar(stream) if archive.format == "tar" else _in_zip(stream, archive):
        file = InputFile(f"{archive.path}/{name}", size, declared=declared)
        if any(part.startswith((".", "__MACOSX")) and part != ".." for part in PurePosixPath(name).parts):
            continue
        if not file.needs_seeking:
            yield file, BufferedReader(member, 2**16)
            continue
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(member, copy)
            copy.seek(0)
            yield file, cast(BufferedReader, copy)


def _in_tar(stream: BufferedReader) -> Iterator[tuple[str, int, Any]]:
    tar: Any
    with tarfile.open(fileobj=stream, mode="r|*") as tar:
        tar.fileobj.seekable = lambda: False  # Python 3.11 asks, and has no answer.
        while entry := tar.next():
            tar.members.clear()  # It would keep them all.
            if entry.isfile():
                yield entry.name, entry.size, tar.extractfile(entry)
        # tarfile takes a header that is missing or damaged for the end. At the real end only zeros are left.
        if {any(block) for block in iter(lambda: tar.fileobj.read(2**16), b"")} != {False}:
            raise tarfile.ReadError("it doesn't end as a tar archive does")


def _in_zip(stream: BufferedReader, archive: InputFile) -> Iterator[tuple[str, int, Any]]:
    try:
        with zipfile.ZipFile(stream) as folder:
            for entry in sorted(folder.infolist(), key=lambda entry: entry.filename):
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, folder.open(entry)
    except RuntimeError as error:  # It has a password, or a compression method that zipfile lacks.
        raise UserError(f"{archive.location} can't be read ({error}). Unpack it.") from None
