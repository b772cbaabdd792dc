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
from pipeline.ingest.readers.rows import is_bomb, unpacks_too_far
from pipeline.ingest.readers.streams import decompressed_by_content
from pipeline.listing.files import ARCHIVES, InputFile

_MOST_NESTED = 8
_MOST_HEADER_BYTES = 2**24
_LONG_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class _TarEntry(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It reads a long header whole."""
        if self.type in _LONG_HEADERS and self.size > _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header has {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def members(stream: BufferedReader, archive: InputFile, depth: int) -> Iterator[tuple[InputFile, BufferedReader]]:
    """`depth` is the number of archives that this one is in."""
    if depth >= _MOST_NESTED:
        raise UserError(f"{archive.location} is inside {depth} other archives. One may contain itself. Leave it out.")
    declared = None if archive.declared in ARCHIVES else archive.declared
    for name, size, member in _in_tar(stream) if archive.format == "tar" else _in_zip(stream, archive):
        below = "/".join(part for part in (archive.relative_path, *name.split("/")) if part not in ("", "."))
        file = InputFile(
            f"{archive.path}/{name}", size, declared=declared, lenient=archive.lenient, relative_path=below
        )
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
    # tarfile 3.11 would unpack each block whole, however large it becomes.
    with tarfile.open(fileobj=decompressed_by_content(stream), mode="r|", tarinfo=_TarEntry) as tar:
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
                # zipfile 3.11 limits what it unpacks at once only for deflate.
                is_unlimited = entry.compress_type != zipfile.ZIP_DEFLATED and not archive.lenient
                if is_unlimited and is_bomb(entry.file_size, entry.compress_size):
                    raise unpacks_too_far(archive, f"a file, {entry.filename},", entry.file_size, "Unpack it")
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, folder.open(entry)
    except RuntimeError as error:  # It has a password, or a compression method that zipfile lacks.
        raise UserError(f"{archive.location} can't be read ({error}). Unpack it.") from None
