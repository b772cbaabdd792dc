"""What a batch script becomes: it runs `srun`, then ends the job or requeues it.

Before the time limit and on preemption, Slurm sends SIGTERM to the job's step alone, and the job goes on running. When
Slurm ends the job itself, as after `scancel`, this process gets SIGTERM too, and waits for the step to save. If that
was a preemption under `PreemptMode=CANCEL`, it first asks for the job back.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import typer

from pipeline.cluster import controller
from pipeline.cluster.restarts import Ending, SavedProgress, Verdict, decide, give_up
from pipeline.cluster.submission import Submission
from pipeline.errors import UserError
from pipeline.recipe import load_recipe
from pipeline.runs import journal
from pipeline.runs.folder import RunFolder, Status
from pipeline.runs.last_copy import LastCopy

# Slurm checks time limits now and then, so its warning may come this much earlier than asked.
_EARLY_SECONDS = 60
# Hardware fails now and then in any long run. Failures that keep coming sooner than this have another cause.
_EARLY_FAILURE_SECONDS = 3600
_LOG_TAIL_BYTES = 2**16


def supervise(submission: Submission, command: list[str], warning_seconds: int, max_idle_starts: int) -> Verdict:
    job_id, recipe = os.environ["SLURM_JOB_ID"], load_recipe(submission.recipe)
    run, progress = RunFolder(Path(recipe.run_dir)), SavedProgress.of(recipe)
    starts = [SavedProgress(**line) for line in journal.read_lines(submission.starts(job_id))]
    if verdict := give_up(starts, progress, max_idle_starts):  # Slurm also requeues jobs without asking them
        return verdict
    journal.append(submission.starts(job_id), asdict(progress))
    _log(f"Start {len(starts) + 1} of job {job_id}, on {os.environ['SLURM_JOB_NODELIST']}.")

    ended_by_slurm = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ended_by_slurm.set())
    earlier_status, began = _modified(run.status), time.monotonic()
    log_start = _size(submission.log(job_id))

    def new_status() -> Status | None:
        with suppress(UserError, OSError, ValueError, KeyError, TypeError):  # a damaged side file must not end the job
            return run.read_status() if _modified(run.status) != earlier_status else None
        return None

    with subprocess.Popen(command) as step:
        while step.poll() is None and not ended_by_slurm.is_set():
            time.sleep(0.1)
        status, exit_code = new_status(), step.poll()
        interruption = None if exit_code is None else _interruption(job_id, warning_seconds, status)
        if exit_code is None or ended_by_slurm.is_set():
            goes_on = not run.stop_file.exists() and (status is None or status.state not in ("finished", "failed"))
            # Now, and not after the save, which may outlast KillWait and so this process.
            if goes_on and _cancelled_by_preemption(job_id, submission.log(job_id), log_start):
                _log("Preemption has cancelled this job. Requeueing.")
                controller.requeue(job_id, even_if_ended=True)
            return Verdict("Slurm has ended this job.")

    ending = Ending(exit_code, status, interruption, run.stop_file.exists(), LastCopy(run).is_owed)
    failures = submission.early_failures(job_id)
    if ending.is_failure and time.monotonic() - began < _EARLY_FAILURE_SECONDS:
        step_reached, reason = (status.step, status.reason) if status else (progress.step, "")
        journal.append(failures, {"step": step_reached, "exit_code": exit_code, "reason": reason})
    else:
        failures.unlink(missing_ok=True)
    early_failures = len(list(journal.read_lines(failures)))
    return decide(ending, [*starts, progress], SavedProgress.of(recipe), max_idle_starts, early_failures)


def _interruption(job_id: str, warning_seconds: int, status: Status | None) -> str | None:
    if (job := controller.job_state(job_id)) is None:
        # A needless start costs minutes, and a run that waits for someone to notice costs days.
        return None if status and status.state == "failed" else "Slurm doesn't say whether it interrupted the job"
    if job.preempted_at:
        return "The job was preempted"
    if job.ends_at and job.ends_at - time.time() <= warning_seconds + _EARLY_SECONDS:
        return "The time limit is near"
    return None


def _cancelled_by_preemption(job_id: str, log: Path, log_start: int) -> bool:
    """While a job's processes end, squeue shows it as COMPLETING, whoever ended it. Only the log says why."""
    job = controller.job_state(job_id)
    if job and job.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return False  # Slurm has requeued it.
    if job and job.preempted_at and job.preempted_at == job.ends_at:
        return True  # There was no grace time, in which its user could have cancelled it.
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log_start, _size(log) - _LOG_TAIL_BYTES))
        return re.search(rf"\*\*\* JOB {job_id} ON .* DUE TO PREEMPTION".encode(), file.read()) is not None
    return False


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _log(message: str) -> None:
    print(f"{time.strftime('%F %T')} pipeline: {message}", file=sys.stderr, flush=True)


def main(
    folder: Path, command: list[str], warning_seconds: int = typer.Option(), max_idle_starts: int = typer.Option()
) -> None:
    verdict = supervise(Submission(folder), command, warning_seconds, max_idle_starts)
    _log(verdict.why)
    if verdict.requeue and not controller.requeue(os.environ["SLURM_JOB_ID"]):
        _log("Slurm didn't requeue the job. Submit again to go on.")
        sys.exit(1)
    sys.exit(verdict.exit_code)


if __name__ == "__main__":
    typer.run(main)
