"""Whether a job should go back in the queue, from how its launch ended and how far its work has got."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from pipeline.checking.results import counted
from pipeline.recipe import Recipe
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.folder import RunFolder, Status
from pipeline.store.cache import Cache

_USERS_REASONS = ("stop file", "stop_at_step", "callback", "max_minutes")


@dataclass(frozen=True)
class SavedProgress:
    """The work that a restart would not have to do again."""

    step: int
    prepared: int
    """Finished shards, stores and tokenizers in the cache. It only matters whether this changes."""

    @classmethod
    def of(cls, recipe: Recipe) -> "SavedProgress":
        cache = Cache(recipe.data.cache_dir)
        prepared = [
            *cache.segments.glob("*"),
            *cache.stores.glob("*/*"),
            *cache.work.glob("*/*/*.npz"),
            *cache.index.glob("*.json"),
        ]
        return cls(max(saved_steps(RunFolder(Path(recipe.run_dir))), default=0), len(prepared))


@dataclass(frozen=True)
class Ending:
    exit_code: int
    status: Status | None
    """What this launch left in status.json. None if it wrote nothing there."""
    interruption: str | None
    """Why Slurm is about to take the nodes away, if it is."""
    stop_file_waits: bool = False
    mirror_is_behind: bool = False
    """The launch was killed before the mirror's last copy ended."""

    @property
    def is_failure(self) -> bool:
        """While Slurm is taking the nodes away, only a failure that the run itself recorded counts."""
        state = self.status.state if self.status else None
        return state == "failed" or (self.exit_code != 0 and not self.interruption and state in (None, "running"))


@dataclass(frozen=True)
class Verdict:
    why: str
    requeue: bool = False
    exit_code: int = 0


def decide(
    ending: Ending, starts: Sequence[SavedProgress], now: SavedProgress, max_idle_starts: int, early_failures: int = 0
) -> Verdict:
    """`starts` has the progress at each of the job's starts, this one last.

    `early_failures` is how many starts in a row, up to this one, have failed within their first hour.
    """
    status, failure = ending.status, ending.exit_code or 1
    stopped = status if status and status.state == "stopped" else None
    if stopped and (stopped.reason in _USERS_REASONS or not ending.interruption):
        return Verdict(f"Stopped at step {stopped.step} ({stopped.reason}). Submit again to go on.")
    if status and status.state == "finished" and ending.interruption and ending.mirror_is_behind:
        return Verdict(f"{ending.interruption}, and the mirror is still behind. Requeueing.", requeue=True)
    if (ending.exit_code == 0 and not stopped) or (status and status.state == "finished"):
        return Verdict("The work is finished.")
    if ending.stop_file_waits:
        return Verdict("The launch ended before it could obey the stop file. Delete that, and submit again to go on.")
    if status and status.diverged:  # The same batches would do it again, even from a checkpoint saved on the way.
        return Verdict("The run has diverged, so it is not tried again. See above.", exit_code=failure)
    if early_failures >= max_idle_starts:
        times = counted(early_failures, "time")
        return Verdict(f"Giving up: the launch failed within an hour, {times} in a row. See above.", exit_code=failure)
    if ending.interruption:
        return give_up(starts, now, max_idle_starts) or Verdict(f"{ending.interruption}. Requeueing.", requeue=True)
    if status and now.step > starts[-1].step:  # with no status it was refused, and the checkpoint is another job's
        return Verdict(f"The launch failed after saving step {now.step}. Requeueing to try from there.", requeue=True)
    return Verdict("The launch failed with no new checkpoint, so it is not tried again. See above.", exit_code=failure)


def give_up(starts: Sequence[SavedProgress], now: SavedProgress, max_idle_starts: int) -> Verdict | None:
    idle = len(list(takewhile(lambda start: start == now, reversed(starts))))
    if idle < max_idle_starts:
        return None
    return Verdict(
        f"Giving up after {counted(idle, 'start')} in a row with no progress. Submit again with a longer --time "
        "or --save-seconds, or in a partition with less preemption.",
        exit_code=1,
    )
