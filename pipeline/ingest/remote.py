"""Files at fsspec URLs."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import xxhash

from pipeline.errors import RunFailed, UserError
from pipeline.ingest.hub_client import hub_requests

_DOWNLOAD_BYTES = 2**24
_STALL_SECONDS = 60
# What the various file systems call the things that change when a file is written.
_VERSION_FIELDS = {"etag", "mtime", "lastmodified", "last-modified", "last_modified", "created", "updated", "md5hash"}
_VERSION_FIELDS |= {"content-md5", "digest", "crc", "blob_id", "generation"}


class DownloadFailed(RunFailed):
    """The network failed, which says nothing about the file. Trying again may work."""


def requests_for(url: str) -> AbstractContextManager[None]:
    return hub_requests(url) if "hf://" in url else nullcontext()


def list_files(pattern: str) -> list[tuple[str, int, int]]:
    """The URL, size and a hash of the version of each file that a URL names. It may be a folder's, or a glob."""
    import fsspec

    system, path = fsspec.url_to_fs(pattern)
    is_web = pattern.startswith(("http://", "https://"))
    if "*" in path or not (is_web or system.exists(path)):
        found = system.glob(path, detail=True)
    else:
        found = {path: system.info(path)}
    files: dict[str, dict] = {}
    for name, info in found.items():
        # A web server's folder is a page of links, which look like files of no size.
        if info["type"] == "directory" or (is_web and name.endswith("/")):
            below = system.find(name, detail=True).items()
            files |= {inner: about for inner, about in below if "/." not in "/" + inner.removeprefix(name)}
        elif name == path or not name.rpartition("/")[2].startswith("."):
            files[name] = info
    _, chained, outer = pattern.partition("::")  # as in zip://*.txt::s3://bucket/texts.zip
    listed = []
    for name, info in files.items():
        info = system.info(name) if info.get("size") is None else info
        version = sorted((key.lower(), str(value)) for key, value in info.items() if key.lower() in _VERSION_FIELDS)
        url = f"{pattern.partition('://')[0]}://{name}::{outer}" if chained else system.unstrip_protocol(name)
        listed.append((url, info.get("size") or 0, xxhash.xxh32_intdigest(str(version).encode())))
    return listed


class Download(io.RawIOBase):
    """A remote file, whose errors can't be mistaken for those of a damaged one."""

    def __init__(self, url: str, size: int, needs_seeking: bool) -> None:
        self._url = url
        self._file = self._attempt(self._open, size, needs_seeking)

    def _open(self, size: int, needs_seeking: bool) -> Any:
        import fsspec

        if not self._url.startswith(("http://", "https://")):
            self._system, path = fsspec.url_to_fs(self._url)  # Kept, since an archive's closes its files with it.
            return self._system.open(path, "rb", block_size=_DOWNLOAD_BYTES)
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)  # By default, 5 minutes in all.
        system = fsspec.filesystem("http", client_kwargs={"timeout": timeout})
        # Not every web server serves ranges, so they are asked for only where a format needs them.
        if needs_seeking and size <= _DOWNLOAD_BYTES:
            return io.BytesIO(system.cat_file(self._url))
        return system.open(self._url, "rb", block_size=_DOWNLOAD_BYTES if needs_seeking else 0)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with requests_for(self._url):
                return action(*arguments)
        except (UserError, RunFailed):  # The Hub refuses, or has been waited for already.
            raise
        except Exception as error:  # The HTTP client's own exceptions share no base class with OSError.
            raise DownloadFailed(f"Downloading {self._url} failed ({error}). Run again to carry on.") from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        return self._attempt(self._file.readinto, buffer)
