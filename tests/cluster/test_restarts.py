import shutil
import signal
import sys
from pathlib import Path

import pytest

from pipeline import load_recipe
from pipeline.cluster import controller
from pipeline.cluster.restarts import Ending, SavedProgress, decide
from pipeline.cluster.submission import Submission
from pipeline.cluster.supervisor import supervise
from pipeline.data import corpus
from pipeline.runs.folder import Status
from tests.cluster.private_cluster import write_program

PREEMPTED = "The job was preempted"
NOTHING, TEN, TWENTY = SavedProgress(0, 0), SavedProgress(10, 0), SavedProgress(20, 0)


def outcome(ending, starts=(TEN,), now=TWENTY):
    verdict = decide(ending, starts, now, max_idle_starts=3)
    return "requeue" if verdict.requeue else verdict.exit_code


@pytest.mark.parametrize("interruption", [None, PREEMPTED])
@pytest.mark.parametrize("reason", ["stop file", "stop_at_step", "max_minutes"])
def test_a_stop_that_the_user_asked_for_never_requeues(reason, interruption):
    assert outcome(Ending(143 if interruption else 0, Status("stopped", 20, reason), interruption)) == 0


def test_a_stop_file_that_was_not_obeyed_yet_keeps_the_job_from_requeueing():
    assert outcome(Ending(143, None, PREEMPTED, stop_file_waits=True)) == 0


def test_sigterm_requeues_only_when_slurm_is_taking_the_nodes():
    saved = Status("stopped", 20, "SIGTERM")
    assert outcome(Ending(143, saved, PREEMPTED)) == "requeue"
    assert outcome(Ending(143, saved, None)) == 0


def test_a_run_that_finished_as_it_was_interrupted_is_not_requeued():
    assert outcome(Ending(143, Status("finished", 20, ""), PREEMPTED)) == 0


def test_a_finished_run_comes_back_for_a_last_copy_that_slurm_cut_short():
    assert outcome(Ending(137, Status("finished", 20, ""), PREEMPTED, mirror_is_behind=True)) == "requeue"


@pytest.mark.parametrize("status", [Status("failed", 25, "Lost contact"), Status("running", 10, "")])
def test_a_failure_is_tried_again_only_after_a_new_checkpoint(status):
    assert outcome(Ending(137, status, None), now=TWENTY) == "requeue"
    assert outcome(Ending(137, status, None), now=TEN) == 137


def test_a_refused_launch_fails_the_job_even_if_it_prepared_data():
    assert outcome(Ending(2, None, None), [NOTHING], SavedProgress(0, 5)) == 2


def test_a_launch_that_found_the_folder_locked_does_not_take_the_other_jobs_progress_for_its_own():
    assert outcome(Ending(2, None, None), [TEN], TWENTY) == 2


def test_only_idle_starts_in_a_row_count():
    killed_early = Ending(143, None, PREEMPTED)
    assert outcome(killed_early, [NOTHING, NOTHING, TEN, TEN], TEN) == "requeue"
    assert outcome(killed_early, [NOTHING, TEN, TEN, TEN], TEN) == 1
    assert outcome(killed_early, [TEN, TEN, TEN], TWENTY) == "requeue"


def test_tokenizing_counts_as_progress(project):
    recipe = load_recipe("recipe.yaml")
    before = SavedProgress.of(recipe)
    corpus.prepare(recipe.data)
    assert outcome(Ending(143, None, PREEMPTED), [before] * 3, SavedProgress.of(recipe)) == "requeue"


@pytest.mark.parametrize("interruption", [None, PREEMPTED])
def test_a_diverged_run_is_not_tried_again_even_after_a_new_checkpoint(interruption):
    assert outcome(Ending(1, Status("failed", 25, "", diverged=True), interruption)) == 1
    assert outcome(Ending(1, Status("failed", 25, "Could not write to retry-diverged"), interruption)) == "requeue"


def supervised(script):
    """One start of job 7, whose step is some Python. `run` is its run folder."""
    submission = Submission(Path("run/slurm/1"))
    submission.path.mkdir(parents=True, exist_ok=True)
    shutil.copy("recipe.yaml", submission.recipe)
    start = "import pathlib, pipeline.runs.folder as f; run = f.RunFolder(pathlib.Path('run'))"
    return supervise(submission, [sys.executable, "-c", f"{start}; {script}"], 195, max_idle_starts=3)


@pytest.fixture
def in_a_job(project, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "node1")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(controller, "_QUERY_WAITS", (0, 0))
    monkeypatch.setattr(controller, "_REQUEUE_WAITS", (0, 0))
    return lambda name, text: write_program(name, text, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("squeue", ["exit 0", "echo 'Socket timed out' >&2; exit 1"])
def test_a_silent_controller_requeues_an_interrupted_run_and_not_a_failed_one(in_a_job, squeue):
    in_a_job("squeue", squeue)
    assert supervised("run.write_status('stopped', 5, 'SIGTERM'); exit(143)").requeue
    assert supervised("run.write_status('failed', 5, 'Out of memory'); exit(1)").exit_code == 1


@pytest.mark.slow
def test_a_run_that_keeps_failing_after_new_checkpoints_is_given_up(in_a_job):
    in_a_job("squeue", "echo N/A Unknown 0")
    save = "(run.checkpoints / 'step-{0}').mkdir(parents=True); run.write_status('failed', {0}, 'Oops'); exit(1)"
    verdicts = [supervised(save.format(step)) for step in (10, 20, 30)]
    assert [verdict.requeue for verdict in verdicts] == [True, True, False]
    assert "3 times in a row" in verdicts[-1].why


@pytest.mark.slow
def test_a_busy_controller_is_asked_again(in_a_job):
    in_a_job("squeue", "[ -e asked ] && echo 1700000000 1700000060 2; touch asked")
    in_a_job("scontrol", "[ -e told ] && exit; touch told; echo 'Socket timed out' >&2; exit 1")
    assert controller.job_state("7") == controller.JobState(1700000000, 1700000060, 2)
    assert controller.requeue("7")
