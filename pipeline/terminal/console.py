"""Messages and progress, on stderr and from the main process only."""

import os
import time
from functools import cache
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as RichProgress

from pipeline.runtime.processes import Processes, under_launcher

_SECONDS_BETWEEN_LINES = 10.0


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, but a run shouldn't be lost because nobody is reading."""
        self.quiet = True


def _relayed_to_terminal() -> bool:
    """accelerate 1.16 gives a single process a pipe for stderr, and copies from it to its own."""
    return under_launcher() and os.path.realpath(f"/proc/{os.getppid()}/fd/2").startswith("/dev/pts/")


# Users' text is printed as it is: no markup, no emoji codes, no wrapping.
stderr = _Stderr(
    stderr=True,
    force_terminal=_relayed_to_terminal() or None,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
)


def say(message: str) -> None:
    if Processes.from_launcher().is_main:
        stderr.print(message)


def say_unused(key: str, reason: str) -> None:
    say(f"note: {key} is not used, since {reason}.")


@cache
def warn_once(message: str) -> None:
    say(f"warning: {message}")


@cache
def note_once(message: str) -> None:
    say(f"note: {message}")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def perplexity(value: float | None) -> str:
    """None is one that was too large to record."""
    return "infinite" if value is None else f"{value:,.2f}" if value < 1e7 else f"{value:.1e}"


def size(count_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= scale:
            return f"{count_bytes / scale:.1f} {unit}"
    return f"{count_bytes:.0f} B"


class Progress:
    """A bar on a terminal. Elsewhere, a plain line for the first update, the last, and every ten seconds."""

    def __init__(self, total: float | None) -> None:
        self._total = total
        self._last_line = float("-inf")
        self._bar = RichProgress(
            BarColumn(bar_width=14),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (stderr.is_terminal and Processes.from_launcher().is_main),
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: float, text: str) -> None:
        if not self._bar.disable:
            self._bar.update(self._task, completed=done, description=text)
        elif done == self._total or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(text)
