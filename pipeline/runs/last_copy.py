"""Keeps a launch's other processes from exiting while the main one makes the mirror's last copy.

A launcher, or srun, may kill every process once one has exited. The copy can take longer than a collective may, and
after a failure no collective can be trusted, so the main process tells the others through a file.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.filesystem import locks
from pipeline.runs.folder import RunFolder

_RENEW_SECONDS = 1
_LOOK_SECONDS = 0.1
# For the main process to meet a failure that all have met, give up a save, and close its trackers.
_SECONDS_TO_BEGIN = 20


class LastCopy:
    """Its file is renewed for as long as the copy is to come, and is empty until the copy has begun."""

    def __init__(self, run: RunFolder) -> None:
        self._path = run.path.absolute() / ".last-copy"

    @contextmanager
    def promised(self) -> Iterator[None]:
        """For the main process, from the mirror's start to its close."""
        over = threading.Event()

        def renew() -> None:
            while not over.wait(_RENEW_SECONDS):
                with suppress(OSError):
                    self._path.touch()

        self._write("")
        thread = threading.Thread(target=renew, name="last copy", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            with suppress(OSError):
                self._path.unlink()

    def begin(self) -> None:
        self._write("begun")

    @property
    def is_owed(self) -> bool:
        """After a launch: whether its main process was killed before the copy ended."""
        return self._path.exists()

    def wait(self, after_failure: bool = False) -> None:
        """Until the copy has ended, or the main process has died.

        After a failure, only if the copy begins soon: the main process may be in a collective, waiting for this one.
        """
        began = renewed = time.monotonic()
        stamp = None
        with suppress(OSError):  # The file is gone.
            while time.monotonic() - renewed < locks.LEASE_SECONDS:
                file = locks.fresh_stat(self._path)
                if after_failure and not file.st_size and time.monotonic() - began > _SECONDS_TO_BEGIN:
                    return
                if file.st_mtime_ns != stamp:
                    stamp, renewed = file.st_mtime_ns, time.monotonic()
                time.sleep(_LOOK_SECONDS)

    def _write(self, text: str) -> None:
        with suppress(OSError):  # A full or read-only disk must not keep the run from its mirror.
            self._path.write_text(text, encoding="utf-8")
