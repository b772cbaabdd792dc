"""Runs as one Slurm array. Each task is the job that `pipeline submit` would write for its run."""

import getpass
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.cluster import slurm
from pipeline.cluster.request import JobRequest
from pipeline.cluster.submission import Submission
from pipeline.errors import RunFailed
from pipeline.experiments.grid import ExperimentRun
from pipeline.filesystem.atomic import write_text
from pipeline.runs.folder import RunFolder
from pipeline.terminal.console import say


def queued_job(output: Path) -> str | None:
    """The id of an array that was submitted for `output` and is still waiting or running."""
    ours = {path.read_text() for path in (output / "slurm").glob("*/job-id")}
    if not ours or not shutil.which("squeue"):
        return None
    query = ["squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%F"]
    # SQUEUE_PARTITION and its kin, from the user's profile, would filter the array out.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(query, capture_output=True, text=True, env=environment)
    if answer.returncode:
        raise RunFailed(f"Slurm doesn't say whether these runs are still queued ({answer.stderr.strip()}). Try again.")
    return min(ours.intersection(answer.stdout.split()), default=None)


def submit(runs: Sequence[ExperimentRun], output: Path, request: JobRequest, jobs: int | None = None) -> str:
    """Queue `runs`, at most `jobs` at a time, and return the array's id. A refused array leaves no scripts."""
    drafts = [slurm.draft_job(run.recipe, request) for run in runs]
    for warning in dict.fromkeys(warning for draft in drafts for warning in draft.warnings):
        say(f"warning: {warning}")
    submission = Submission.next_in(RunFolder(output))
    memory = max((draft.memory_gibibytes for draft in drafts if draft.memory_gibibytes is not None), default=None)
    directives = replace(request, memory_gibibytes=memory).directives(output.absolute().name, submission.log_pattern)
    script = [
        "#!/bin/bash",
        "# Written by `pipeline sweep` or `pipeline ladder`.",
        *(f"#SBATCH {directive}" for directive in directives),
        "# One task more than there are runs. Slurm gives the last the array's own job id, under which a run that",
        "# requeues itself would requeue all the others too.",
        f"#SBATCH --array=0-{len(runs)}{f'%{jobs}' if jobs else ''}",
        "",
        f'log={_quoted(submission.path)}/job-"$SLURM_JOB_ID".log',
        "train() {  # the run's submission, its script, and its name among the sweep's logs",
        '  ln -sf "$log" "$1"/',
        '  ln -sf "$log" "$3.job-$SLURM_JOB_ID.log"',
        '  exec bash "$2"',
        "}",
        'case "$SLURM_ARRAY_TASK_ID" in',
        *(
            f"  {task}) train {_quoted(draft.submission.path, draft.submission.script, run.log.with_suffix(''))} ;;"
            for task, (run, draft) in enumerate(zip(runs, drafts, strict=True))
        ),
        "esac",
    ]
    try:
        for run, draft in zip(runs, drafts, strict=True):
            run.log.parent.mkdir(parents=True, exist_ok=True)
            draft.submission.path.mkdir(parents=True)
            for path, text in draft.files.items():
                write_text(path, text)
        files = {submission.script: "\n".join(script) + "\n"}
        job_id = slurm.submit(
            slurm.JobDraft(submission, files, [], memory_gibibytes=memory, partitions=request.partitions)
        )
    except Exception:
        for draft in drafts:
            shutil.rmtree(draft.submission.path, ignore_errors=True)
        raise
    write_text(submission.path / "job-id", job_id)
    return job_id


def _quoted(*paths: Path) -> str:
    return shlex.join(str(path.absolute()) for path in paths)
