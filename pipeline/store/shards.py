"""Tokens as files: a folder of 1-D `.npy` shards which, in name order, are one stream.

Beside them lies a checksum for each 4 kB page of each shard. A read checks the pages that it touches, which the kernel
fetches whole anyway, so the cost follows the tokens read and not the size of the store.
"""

import os
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

import numpy as np
import xxhash
from numpy.lib.format import dtype_to_descr, write_array_header_1_0

from pipeline.errors import UserError
from pipeline.filesystem.atomic import sync, write_json
from pipeline.filesystem.descriptors import OpenFile, raise_descriptor_limit
from pipeline.store import marks
from pipeline.store.tokens import CHUNK_TOKENS, Tokens, TokenType

PLAIN_FORMAT, MARKED_FORMAT = 1, 2
MANIFEST = "manifest.json"
CHECKSUMS = "checksums.xxh3"
HEADER_BYTES = 128  # NumPy pads a 1-D array's header to this, whatever its length.

_PAGE_BYTES = 4096
_CHECKSUM_BYTES = 4
_FEW_FILES = 4
# A stream with no checksums has only the digest of all its tokens. Up to this size, every process can afford that.
_QUICK_DIGEST_BYTES = 2**28


class UnreadableTokens(UserError):
    """A store is gone or damaged, or its disk has failed."""


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class Marking:
    """What the manifest says of a marked stream."""

    masked: bool = False
    """Its documents have tokens without labels, as conversations do. They are never cut, and don't see each other."""
    padding: int = 0
    packed_from: str | None = None
    """The digest of the stream whose documents these are, if they have been fitted into blocks."""


class ShardWriter:
    """Appends to a `.npy` file, whose length goes into the header at the end."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.tokens = 0
        self._dtype = dtype
        self._file = path.open("w+b")
        self._file.seek(HEADER_BYTES)

    def write(self, tokens: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(tokens, self._dtype).data)
        self.tokens += len(tokens)

    def mark(self, start_id: int) -> None:
        """Turn what has been written into marked tokens. It goes backwards, since they may take more room."""
        for first in reversed(range(0, self.tokens, CHUNK_TOKENS)):
            self._file.seek(HEADER_BYTES + first * self._dtype.itemsize)
            content = self._file.read(min(CHUNK_TOKENS, self.tokens - first) * self._dtype.itemsize)
            self._file.seek(HEADER_BYTES + first * marks.DTYPE.itemsize)
            self._file.write(marks.marked(np.frombuffer(content, self._dtype), start_id).data)
        self._dtype = marks.DTYPE
        self._file.seek(HEADER_BYTES + self.tokens * marks.DTYPE.itemsize)

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._file:
            if error is None:
                header = {"descr": dtype_to_descr(self._dtype), "fortran_order": False, "shape": (self.tokens,)}
                self._file.seek(0)
                write_array_header_1_0(self._file, header)
                self._file.flush()
                os.fsync(self._file.fileno())


def write_manifest(
    folder: Path, dtype: np.dtype, documents: int, text_bytes: int, marking: Marking | None = None
) -> str:
    """Make the shards in `folder` a stream, and return its digest: XXH3-128 of the tokens as they are stored."""
    paths = sorted(folder.glob("*.npy"))
    shards = {path.name: (path.stat().st_size - HEADER_BYTES) // dtype.itemsize for path in paths}
    with _new_checksums(folder) as checksums:
        digest = _digest(paths, checksums)
    manifest = {
        "format": MARKED_FORMAT if marking else PLAIN_FORMAT,
        "dtype": dtype.name,
        "tokens": sum(shards.values()),
        "documents": documents,
        "text_bytes": text_bytes,
        "digest": digest,
        "shards": shards,
    }
    if marking:
        manifest |= {"marking": asdict(marking), "labelled": sum(map(_count_labelled, paths))}
    write_json(folder / MANIFEST, manifest)
    sync(folder)
    return digest


def _count_labelled(shard: Path) -> int:
    with shard.open("rb") as file:
        file.seek(HEADER_BYTES)
        chunks = iter(lambda: file.read(CHUNK_TOKENS * marks.DTYPE.itemsize), b"")
        return sum(int(marks.is_labelled(np.frombuffer(chunk, marks.DTYPE)).sum()) for chunk in chunks)


def _digest(shards: Sequence[str | Path], checksums: BinaryIO | None = None) -> str:
    """Read the shards through. The same pass can write their pages' checksums."""
    digest = xxhash.xxh3_128()
    for path in shards:
        with Path(path).open("rb") as file:
            header = HEADER_BYTES
            while pages := memoryview(file.read(256 * _PAGE_BYTES)):
                digest.update(pages[header:])
                header = 0
                if checksums:
                    checksums.write(_checksums(pages))
    return digest.hexdigest()


def _checksums(pages: memoryview) -> bytes:
    """The last four bytes of each page's XXH3-64."""
    starts = range(0, len(pages), _PAGE_BYTES)
    return b"".join([xxhash.xxh3_64_digest(pages[at : at + _PAGE_BYTES])[-_CHECKSUM_BYTES:] for at in starts])


@contextmanager
def _new_checksums(folder: Path) -> Iterator[BinaryIO]:
    draft = folder / f".{CHECKSUMS}.{uuid.uuid4().hex[:8]}"
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(folder / CHECKSUMS)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _open_files() -> Callable[[str, int], OpenFile]:
    """For all streams together, with half of the process's descriptors."""
    # `written` tells apart two streams that were at one path in turn.
    return lru_cache(maxsize=raise_descriptor_limit() // 2)(lambda path, written: OpenFile(path))


def damaged(folder: Path, file: str | Path, problem: str) -> UnreadableTokens:
    """For a file of the stream in `folder`."""
    whole = folder if folder.parent.name == "segments" else folder.parent
    return UnreadableTokens(f"{file} {problem}. Copy the store again, or delete {whole} to prepare it afresh.")


class Shards(Tokens):
    """`vocab_size` lets shards that have no checksums notice the flipped bits that make an impossible token."""

    def __init__(
        self, path: Path, digest: str, lengths: Mapping[str, int], token_type: TokenType, vocab_size: int | None
    ) -> None:
        self.path, self.digest, self.type, self.vocab_size = path, digest, token_type, vocab_size
        self._written = (path / MANIFEST).stat().st_ctime_ns
        self._shards = [str(path / name) for name in lengths]
        self._starts = [0, *accumulate(lengths.values())]
        self._sizes = [HEADER_BYTES + tokens * self.dtype.itemsize for tokens in lengths.values()]
        self._first_pages = [0, *accumulate(-(-size // _PAGE_BYTES) for size in self._sizes)]
        in_parallel(self._require_size, self._shards, self._sizes)
        self._checksums = str(path / CHECKSUMS) if (path / CHECKSUMS).exists() else None
        if self._checksums:
            self._require_size(self._checksums, self._first_pages[-1] * _CHECKSUM_BYTES)
        self._digest_is_due = not self._checksums and sum(self._sizes) <= _QUICK_DIGEST_BYTES

    def __len__(self) -> int:
        return self._starts[-1]

    def read_stored(self, start: int, stop: int) -> np.ndarray:
        starts = self._starts
        tokens = np.empty(stop - start, self.dtype)
        position = start
        try:
            if self._digest_is_due:
                self._require_digest()
            while position < stop:
                shard = bisect_right(starts, position) - 1
                count = min(stop - position, starts[shard + 1] - position, 2**24)
                done = position - start
                tokens[done : done + count] = self._read_shard(shard, position - starts[shard], count)
                position += count
        except OSError as error:
            raise UnreadableTokens(f"The tokens in {self.path} can't be read: {error.strerror}.") from error
        return tokens

    def add_checksums(self) -> None:
        """Read a stream through and, if it matches its digest, write the checksums that it lacks or has lost."""
        with _new_checksums(self.path) as checksums:
            self._require_digest(checksums)
        self._checksums, self._written = str(self.path / CHECKSUMS), (self.path / CHECKSUMS).stat().st_ctime_ns

    def _read_shard(self, shard: int, first: int, count: int) -> np.ndarray:
        path, width = self._shards[shard], self.dtype.itemsize
        page, skipped = divmod(HEADER_BYTES + first * width, _PAGE_BYTES)
        whole_pages = -(-(skipped + count * width) // _PAGE_BYTES) * _PAGE_BYTES
        offset = page * _PAGE_BYTES
        pages = self._pread(path, offset, min(whole_pages, self._sizes[shard] - offset))
        tokens = np.frombuffer(pages, self.dtype, count, skipped)
        if self._checksums:
            found = _checksums(memoryview(pages))
            if found != self._pread(self._checksums, (self._first_pages[shard] + page) * _CHECKSUM_BYTES, len(found)):
                where = f"bytes {offset:,} to {offset + len(pages):,}"
                raise self._damaged(path, f"is damaged: {where} don't match their checksums")
        elif self.vocab_size and not self.type.is_marked and (largest := tokens.max()) >= self.vocab_size:
            raise self._damaged(path, f"is damaged: it has token {largest}, in a vocabulary of {self.vocab_size:,}")
        return tokens

    def _pread(self, path: str, offset: int, size: int) -> bytes:
        try:
            file = _open_files()(path, self._written)
        except FileNotFoundError:
            raise self._damaged(path, "was removed while in use") from None
        content = os.pread(file.descriptor, size, offset)
        while len(content) < size:
            if not (more := os.pread(file.descriptor, size - len(content), offset + len(content))):
                raise self._damaged(path, "was cut short while in use")
            content += more
        return content

    def _require_digest(self, checksums: BinaryIO | None = None) -> None:
        if _digest(self._shards, checksums) != self.digest:
            suspects = self._shards[0] if len(self._shards) == 1 else f"One of the shards in {self.path}"
            raise self._damaged(suspects, f"is damaged: the tokens don't match the digest in {MANIFEST}")
        self._digest_is_due = False

    def _require_size(self, path: str, expected: int) -> None:
        try:
            found = Path(path).stat().st_size
        except FileNotFoundError:
            raise self._damaged(path, "is missing") from None
        if found != expected:
            raise self._damaged(path, f"has {found:,} bytes instead of {expected:,}")

    def _damaged(self, file: str | Path, problem: str) -> UnreadableTokens:
        return damaged(self.path, file, problem)


def in_parallel(function: Callable[..., object], *arguments: Sequence[object]) -> None:
    """For calls that on a network file system are each a round trip."""
    if len(arguments[0]) <= _FEW_FILES:
        list(map(function, *arguments))
        return
    with ThreadPoolExecutor(32, "shards") as threads:
        list(threads.map(function, *arguments))
