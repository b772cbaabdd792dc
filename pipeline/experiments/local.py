"""Runs on this machine, one to a GPU, each a `pipeline train` of its own."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from pipeline.experiments.grid import ExperimentRun
from pipeline.runs.journal import last_line
from pipeline.runtime.processes import STARTED_BY, Processes
from pipeline.terminal.console import Progress, duration, say

_PIPELINE = (sys.executable, "-m", "pipeline")
_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class _Job:
    run: ExperimentRun
    process: subprocess.Popen[bytes]
    began: float


@dataclass
class _Slot:
    """A place for one run at a time, with its own GPU if there are any."""

    environment: dict[str, str]
    job: _Job | None = None


def wait_for_orphans(runs: Sequence[ExperimentRun]) -> None:
    """The runs of a sweep that was killed save and stop by themselves. Until they have, they hold their GPUs."""
    commands = [_arguments(run) for run in runs]

    def orphans() -> list[int]:
        return [p.pid for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[-2:] in commands]

    if found := orphans():
        say(f"Waiting for an earlier command's runs to save and stop (process {', '.join(map(str, found))}).")
    while found and orphans():
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def train(runs: Sequence[ExperimentRun], jobs: int | None = None) -> list[ExperimentRun]:
    """Train or resume `runs`, `jobs` at a time, and return those that failed. One that diverges has not failed.

    After SIGINT or SIGTERM, the runs under way save and stop, and no more begin.
    """
    slots, waiting, failed = _slots(jobs, len(runs)), list(runs), []
    count = "1 run" if len(runs) == 1 else f"{len(runs)} runs"
    say(f"Training {count}, {len(slots)} at a time. Logs are in {runs[0].log.parent}.")
    ended = 0
    with _stopping(slots) as stop, Progress(len(runs)) as progress:
        while (waiting and not stop.is_set()) or any(slot.job for slot in slots):
            for slot in slots:
                if slot.job and slot.job.process.poll() is not None:
                    run, process, began = slot.job.run, slot.job.process, slot.job.began
                    slot.job = None
                    ended += 1
                    if process.returncode and not run.has_result and not stop.is_set():
                        failed.append(run)
                    outcome = f"{_outcome(run, run in failed)} ({duration(time.monotonic() - began)})"
                    say(f"[{ended}/{len(runs)}] {run.name}: {outcome}")
                if not slot.job and waiting and not stop.is_set():
                    slot.job = _start(waiting.pop(0), slot.environment)
            if steps := [last_line(slot.job.run.folder.metrics).get("step", 0) for slot in slots if slot.job]:
                progress.update(ended, f"{ended} of {len(runs)} done; training at step {', '.join(map(str, steps))}")
                time.sleep(_SECONDS_BETWEEN_LOOKS)
    return failed


def _slots(jobs: int | None, runs: int) -> list[_Slot]:
    gpus = _gpus()
    count = min(jobs or len(gpus) or 1, runs)
    # A run that is alone adjusts its own threads to what else the machine is doing.
    threads = {"PIPELINE_THREADS": str(Processes(count_on_node=count).threads)} if count > 1 else {}
    return [
        _Slot(
            {**threads, **os.environ, STARTED_BY: str(os.getpid())}
            | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {})
        )
        for n in range(count)
    ]


def _gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them, found without importing torch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        listed = subprocess.run(["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"], capture_output=True)
        visible = "" if listed.returncode else listed.stdout.decode()
    return [gpu for gpu in (visible or "").replace(",", " ").split() if gpu != "-1"]


def _arguments(run: ExperimentRun) -> list[str]:
    return ["train", str(run.recipe_file.resolve())]


def _start(run: ExperimentRun, environment: dict[str, str]) -> _Job:
    run.log.parent.mkdir(parents=True, exist_ok=True)
    with run.log.open("ab") as log:
        command = [*_PIPELINE, *_arguments(run)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    return _Job(run, process, time.monotonic())


def _outcome(run: ExperimentRun, failed: bool) -> str:
    if run.folder.has_diverged:
        return "diverged"
    if failed:
        return "failed. " + run.log.read_text(errors="replace").strip().rpartition("\n")[2]
    return "finished" if run.folder.is_finished else f"ended at step {last_line(run.folder.metrics).get('step', 0)}"


@contextmanager
def _stopping(slots: list[_Slot]) -> Iterator[threading.Event]:
    stop = threading.Event()

    def processes() -> list[subprocess.Popen[bytes]]:
        return [slot.job.process for slot in slots if slot.job]

    def ask_to_stop(*_: object) -> None:
        # Always SIGTERM: a terminal sends its SIGINT to the runs too, and after a second one they quit without saving.
        stop.set()
        for process in processes():
            process.terminate()

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread
    }
    try:
        yield stop
    finally:
        ask_to_stop()  # there are runs left only if this process has failed
        for process in processes():
            process.wait()
        for number, handler in before.items():
            signal.signal(number, handler)
