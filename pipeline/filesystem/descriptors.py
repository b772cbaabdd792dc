"""Keeping many files open."""

import os
import resource
from collections.abc import Callable
from functools import cache
from pathlib import Path

_WANTED_DESCRIPTORS = 16384


class OpenFile:
    """Closes with its last reference, so a thread can finish a read of a file that a cache has dropped."""

    descriptor = -1

    def __init__(self, path: str | Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit, `os` may go first.
        if self.descriptor >= 0:
            close(self.descriptor)


@cache
def raise_descriptor_limit() -> int:
    """From the usual 1,024. Returns how many files the process can count on opening."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(_WANTED_DESCRIPTORS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):  # macOS has a limit below the one that it reports
            return soft
    return wanted
