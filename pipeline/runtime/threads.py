"""As many threads as there are cores free for them.

torch's threads meet after every operator. One that is waiting for a core holds up all the others, so on a busy machine
two threads are several times slower than one.
"""

import os
import time

import psutil
import torch

from pipeline.runtime.processes import Processes, chosen_threads

_SECONDS_BETWEEN_LOOKS = 0.25
_ENOUGH_OF_A_CORE = 0.6


class Threads:
    """Call `adapt` often, from the thread that computes. It leaves alone a number that the user has fixed."""

    def __init__(self, device: torch.device) -> None:
        self._processes = Processes.from_launcher()
        self._adapts = device.type == "cpu" and self._processes.cores > 1 and not chosen_threads()
        self._last = self._look()

    def adapt(self) -> None:
        if not self._adapts or time.monotonic() - self._last[0] < _SECONDS_BETWEEN_LOOKS:
            return
        now = self._look()
        seconds, used, idle = (after - before for after, before in zip(now, self._last, strict=True))
        self._last = now
        cores = (used + idle / self._processes.count_on_node) / seconds
        threads = max(1, min(self._processes.cores, int(cores + 1 - _ENOUGH_OF_A_CORE)))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _look(self) -> tuple[float, float, float]:
        """The time, this process's seconds on cores, and the seconds for which its cores had no work."""
        cores = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        mine = [cores[index] for index in allowed if index < len(cores)]
        idle = sum(core.idle + getattr(core, "iowait", 0) for core in mine)
        return time.monotonic(), time.process_time(), idle
