"""Submitted jobs on a real two-node cluster."""

import json
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pipeline import load_recipe
from pipeline.data import corpus
from tests.cluster.private_cluster import SlurmJob
from tests.data.corpora import missing
from tests.runs_for_tests import assert_same_curve, events, metrics, pipeline_command, prose, status, train_here

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

AWKWARD = """it's "my" $HOME `id` 100%j #1"""
ENDLESS = "train.steps=1000000"


def freeze_in_training(job, run, start):
    """So that the run can't finish before it is interrupted. Slurm sends SIGCONT with its SIGTERM."""
    job.wait_until(lambda: len(events("start", run)) == start)
    first_step = events("start", run)[-1]["step"]
    job.wait_until(lambda: len(metrics(run)) >= first_step + 5)
    for process in job.cluster.processes_with(RANK="1"):
        process.suspend()


SLOW_MIRROR = """
import atexit, os, time
from pipeline import Callback
from pipeline.runs.mirror import Mirror

class SlowMirror(Callback):
    def on_end(self, run):
        close = Mirror.close

        def slowly(mirror):
            time.sleep(1)
            is_alone = os.path.exists(f"left-at-{run.step}")
            print(f"last copy: {close(mirror)}, alone: {is_alone}", flush=True)

        Mirror.close = slowly
        atexit.register(os.makedirs, f"left-at-{run.step}", exist_ok=True)
"""


def test_zero2_on_two_nodes_keeps_its_losses_and_its_mirror_through_the_time_limit_and_preemption(slurm):
    # Long enough to be caught in training twice, at a rate that doesn't amplify rounding over so many steps.
    run, settings = f"runs/{AWKWARD}", ("train.steps=150", "optimizer.lr=5e-4")
    Path("slow.py").write_text(SLOW_MIRROR)
    mirrored = "checkpoint.mirror=far", "callbacks=[slow:SlowMirror]"
    impatient = "--setup=export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=0"  # in place of torch 2.11's 30 seconds
    where = "--nodes=2", "--gpus-per-node=0", "--launch=zero2", "--time=60"
    job = slurm.submit(f"run_dir={run}", *settings, *mirrored, impatient, *where)
    Path("recipe.yaml").rename("moved.yaml")  # the job has its own copy

    freeze_in_training(job, run, start=1)
    minutes_used = int(job["RunTime"].split(":")[1])
    slurm.run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes_used + 3}")  # within the time to save
    job.wait_until(lambda: "Requeueing" in job.log and job["Restarts"] == "1", 0.2)
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    freeze_in_training(job, run, start=2)
    slurm.preempt()
    Path("moved.yaml").rename("recipe.yaml")
    train_here("run_dir=unbroken", *settings)

    assert job.end() == ("COMPLETED", 2), job.log
    assert re.findall(r"pipeline: (.*)\. Requeueing", job.log) == ["The time limit is near", "The job was preempted"]
    starts, ends = events("start", run), events("end", run)
    assert [(start["engine"], start["processes"]) for start in starts] == [("zero2", 2)] * 3
    assert [end["reason"] for end in ends] == ["SIGTERM", "SIGTERM", ""]
    assert [start["step"] for start in starts[1:]] == [end["step"] for end in ends[:2]]  # no step is done twice
    assert_same_curve(run, "unbroken")
    assert re.findall("last copy: (.*)", job.log) == ["True, alone: False"] * 3
    assert Path("far/model/config.json").exists()


def test_one_gpu_job_saves_and_returns_when_preempted_without_grace_and_saves_for_good_on_scancel(slurm):
    Path("mine.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\ngpu_ids: '3'\nmixed_precision: 'no'\n")
    job = slurm.submit(ENDLESS, "--launch=mine.yaml", "--partition=abrupt", "--setup=export CUDA_VISIBLE_DEVICES=")
    job.wait_until(metrics, 0.2)
    assert job["TresPerNode"] == "gres:gpu:1"
    assert job["MinMemoryNode"] == "0"  # all of it, since these nodes have less than a GPU's process is planned to need

    slurm.preempt()
    job.wait_until(lambda: len(events("start")) == 2, 0.2)
    slurm.run("scancel", job.id)

    assert job.end() == ("CANCELLED", 1), job.log
    first, second = events("end")
    assert (first["reason"], second["reason"]) == ("SIGTERM", "SIGTERM")
    assert events("start")[1]["step"] == first["step"]
    assert Path(f"run/checkpoints/step-{status()['step']}").is_dir()


def test_a_check_with_no_recipe_and_no_network_passes_on_two_nodes_and_leaves_only_its_result(slurm):
    job = slurm.submit("--check", "--nodes=2", "--gpus-per-node=0", "--launch=zero2", recipe=())

    assert job.end() == ("COMPLETED", 0), job.log
    report = json.loads(job.log_path.with_name("check.json").read_text())
    assert (report["passed"], report["engine"], report["processes"]) == (True, "zero2", 2)
    checks = {check["name"]: check for check in report["checks"]}
    assert "all nodes share it" in checks["run folder"]["detail"] and job.log.count("All passed") == 1
    theirs = checks["stock Trainer"]["measured"]
    assert report["tokens_per_second"] / 2 == pytest.approx(theirs["ratio"] * theirs["tokens_per_second"])
    assert [path.name for path in Path("runs/check").iterdir()] == ["slurm"] and not list(Path().glob(".pipeline*"))


def stuck_before_training():
    """A set-up line that makes the launch hang, as a dead file server would."""
    Path("stuck/accelerate").mkdir(parents=True)
    Path("stuck/accelerate/__init__.py").write_text("import time\nprint('stuck', flush=True)\ntime.sleep(3600)\n")
    return "--setup=export PYTHONPATH=stuck${PYTHONPATH:+:$PYTHONPATH}"


def test_restarts_that_make_no_progress_stop(slurm):
    job = slurm.submit(stuck_before_training(), "--max-idle-starts=2", "--setup=export SQUEUE_PARTITION=urgent")
    for start in (1, 2):
        job.wait_until(lambda start=start: job.log.count("stuck\n") == start, 0.2)
        slurm.preempt()

    assert job.end() == ("FAILED", 1), job.log
    assert "The job was preempted. Requeueing" in job.log
    assert "Giving up after 2 starts in a row with no progress" in job.log


def test_a_job_cancelled_while_it_is_being_preempted_stays_cancelled(slurm):
    # Its `scontrol requeue` is held back until the job has been cancelled, which is the worst moment.
    Path("bin").mkdir()
    Path("bin/scontrol").write_text(
        '#!/bin/bash\ntrap "" TERM\nPATH=${PATH#*:}\n[ "$1" = requeue ] && scancel $SLURM_JOB_ID\nexec scontrol "$@"\n'
    )
    Path("bin/scontrol").chmod(0o755)
    job = slurm.submit(stuck_before_training(), "--setup=PATH=$PWD/bin:$PATH")
    job.wait_until(lambda: "stuck\n" in job.log, 0.2)
    slurm.preempt()

    assert job.end() == ("CANCELLED", 0), job.log
    assert "Requeueing" in job.log


@pytest.mark.parametrize("partition", ["cancel", "cancel-later"])
def test_a_job_that_preemption_cancels_comes_back_and_one_that_its_user_cancels_does_not(slurm, partition):
    stuck = stuck_before_training()
    if partition == "cancel-later":  # It outlasts the grace time, as a slow save would.
        Path("stuck/accelerate/__init__.py").write_text(
            "import signal, time\n"
            "signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.SIG_DFL))\n"
            "print('stuck', flush=True)\ntime.sleep(3600)\n"
        )
    job = slurm.submit(stuck, f"--partition={partition}")
    job.wait_until(lambda: "stuck\n" in job.log, 0.2)
    slurm.preempt()
    job.wait_until(lambda: job.log.count("stuck\n") == 2, 0.2)
    slurm.run("scancel", job.id)
    for process in slurm.processes_with(SLURM_PROCID="0", SLURM_STEP_ID="0"):
        with suppress(psutil.Error):
            process.kill()

    assert job.end() == ("CANCELLED", 1), job.log
    assert job.log.count("Preemption has cancelled this job. Requeueing.") == 1


def test_prepare_shares_the_files_among_the_nodes_even_if_submitted_from_another_job(slurm, monkeypatch):
    folder = Path(f"{AWKWARD}\nand \\ more")
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text((name + prose(name, words=250) + "\n") * 5000)  # 5 MB, which is a part
    overrides = [f"data.sources.0={folder}", "data.sources.0.split_on=line"]
    # Each node notes the piece that it is about to publish, and waits until the other has one too.
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(
        "import glob, os, sys, time\n"
        "def note(event, arguments):\n"
        "    if event == 'os.rename' and str(arguments[1]).endswith('-0.json'):\n"
        "        open(f'piece-by-{os.environ[\"SLURMD_NODENAME\"]}', 'a').write('x')\n"
        "        while len(glob.glob('piece-by-*')) < 2:\n"
        "            time.sleep(0.1)\n"
        "sys.addaudithook(note)\n"
    )
    hook = "--setup=export PYTHONPATH=hook${PYTHONPATH:+:$PYTHONPATH}"
    shell = "srun", "--ntasks=1", "--mem-per-cpu=500", "--cpu-bind=mask_cpu:1"
    job = slurm.submit(*overrides, "--prepare", "--nodes=2", "--sbatch=--cpus-per-task=2", hook, within=shell)

    assert job["MinMemoryNode"] == "4G"
    assert job.end() == ("COMPLETED", 0), job.log
    assert [Path(f"piece-by-node{node}").read_text() for node in (1, 2)] == ["x", "x"]
    data = load_recipe("recipe.yaml", overrides).data
    assert missing(data) == []
    shared = corpus.prepare(data).record()
    monkeypatch.setenv("PIPELINE_CACHE", "another cache")
    assert corpus.prepare(data).record() == shared
    assert not Path("run/run.json").exists()


def test_slurm_reads_options_as_typed_and_over_the_environment_and_a_refused_job_leaves_nothing(slurm, monkeypatch):
    refused = slurm.run(*pipeline_command("submit", "recipe.yaml", "--partition=nowhere"), check=False)
    assert refused.returncode == 2
    assert "invalid partition" in refused.stderr.lower()
    assert not list(Path("run/slurm").iterdir())

    comment = f"{AWKWARD} \\n"
    variables = {"TIMELIMIT": "5", "PARTITION": "abrupt", "GPUS_PER_NODE": "4", "NO_REQUEUE": "1", "ACCOUNT": "lab"}
    for name, value in (variables | {"MEM_PER_CPU": "100"}).items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    options = "--time=60", "--partition=main", "--sbatch=--hold", f"--sbatch=--comment={comment}"
    done = slurm.run(*pipeline_command("submit", "recipe.yaml", *options))
    [job_id, kept] = slurm.run("squeue", "--noheader", "--format=%i\n%k").stdout.splitlines()
    assert kept == comment
    assert f"Submitted job {job_id}." in done.stdout
    job = SlurmJob(slurm, job_id, Path(f"run/slurm/1/job-{job_id}.log").absolute())
    assert str(job.log_path) in done.stdout
    fields = [job[name] for name in ("TimeLimit", "Partition", "TresPerNode", "Requeue", "Account", "MinMemoryCPU")]
    assert fields == ["01:00:00", "main", "gres:gpu:1", "1", "lab", "100M"]
