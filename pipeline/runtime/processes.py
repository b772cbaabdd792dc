"""This process's rank among those that the launcher started, read without importing torch."""

import os
from dataclasses import dataclass

# A sweep's own process id, for the runs that it starts.
STARTED_BY = "PIPELINE_STARTED_BY"


def launcher_pid() -> int | None:
    """The process without which this one should not train on."""
    return os.getppid() if under_launcher() else int(os.environ.get(STARTED_BY, 0)) or None


def under_launcher() -> bool:
    """Whether `accelerate launch`, `torchrun` or `deepspeed` started this process."""
    return any(name in os.environ for name in ("ACCELERATE_DYNAMO_BACKEND", "TORCHELASTIC_RUN_ID", "CROSS_RANK"))


def chosen_threads() -> int | None:
    """The number of torch's threads, if the user has fixed it."""
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # it may have a number for each level
    if not openmp.isdecimal() or (openmp == "1" and under_launcher()):  # launchers set 1 if the user has set none
        openmp = "0"
    return int(os.environ.get("PIPELINE_THREADS") or openmp) or None


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1
    count_on_node: int = 1

    @classmethod
    def from_launcher(cls) -> "Processes":
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            count=int(os.environ.get("WORLD_SIZE", 1)),
            # The second name is DeepSpeed's.
            count_on_node=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1),
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This process's share of the cores that the job may use on its node. `PIPELINE_THREADS` overrides it."""
        if chosen := os.environ.get("PIPELINE_THREADS"):
            return int(chosen)
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, allowed // self.count_on_node)

    @property
    def threads(self) -> int:
        """The most that torch may use in this process."""
        return chosen_threads() or self.cores

    def share(self, items: int) -> slice:
        """This process's part of `items` things. Parts are contiguous and differ in size by at most one."""
        return slice(items * self.rank // self.count, items * (self.rank + 1) // self.count)
