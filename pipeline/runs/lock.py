"""The lock that keeps two jobs from training in one run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import Timeout

from pipeline import locks
from pipeline.errors import RunFailed, UserError
from pipeline.runs.folder import RunFolder


class RunLock:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._path = run.path / ".lock"
        self._lease = locks.Lease(
            self._path, lease_duration=locks.LEASE_SECONDS, heartbeat_interval=1, thread_local=False
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        self._run.path.mkdir(parents=True, exist_ok=True)
        first_seen = self._renewed_at()

        def holder_is_alive() -> bool:
            return self._renewed_at() not in (first_seen, None)

        try:
            self._lease.acquire(timeout=2 * locks.LEASE_SECONDS, poll_interval=0.2, cancel_check=holder_is_alive)
        except Timeout:
            raise UserError(
                f"Another job is training in {self._run.path}. Stop it (touch {self._run.stop_file}), "
                "or choose another run_dir."
            ) from None
        try:
            yield
        finally:
            self._lease.release()

    @property
    def lost(self) -> bool:
        """Whether another job took the folder over while this one was frozen."""
        return self._lease.compromise is not None

    def check(self) -> None:
        if self.lost:
            raise RunFailed(f"This job no longer holds the lock on {self._run.path}, so it writes nothing more there.")

    def _renewed_at(self) -> int | None:
        with suppress(FileNotFoundError):
            return locks.fresh_stat(self._path).st_mtime_ns
        return None
