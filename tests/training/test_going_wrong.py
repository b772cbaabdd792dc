"""Runs that diverge, that can't fit, and whose side files are damaged."""

import errno
import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import Callback, RunFailed, UserError
from pipeline.cli import app
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.terminal.console import warn_once
from pipeline.training import export
from tests.runs_for_tests import curve, events, metrics, poisoned, run_command, status, train_here

pytestmark = pytest.mark.usefixtures("project")


def test_the_count_of_skipped_steps_survives_restarts_and_the_good_checkpoints_stay(monkeypatch):
    often = "checkpoint={every_steps: 1, keep: 2}", "train.max_skipped_steps=6"
    train_here(*often, "train.stop_at_step=5")
    monkeypatch.setattr(*poisoned(range(100)))
    train_here(*often, "train.stop_at_step=9")
    for _ in range(2):
        with pytest.raises(RunFailed, match="not finite for 6 steps in a row, up to step 11"):
            train_here(*often)
    assert saved_steps(RunFolder(Path("run"))) == [10, 9, 5, 4]


def test_a_run_that_ends_worse_than_it_began_says_so():
    said = CliRunner().invoke(app, ["train", "recipe.yaml", "optimizer.lr=10"]).stdout
    assert "diverged, and ended worse than it began" in said and "finished" not in said
    assert (
        json.loads(Path("run/summary.json").read_text())["diverged"]
        and status()["diverged"]
        and train_here("optimizer.lr=10").diverged
    )
    assert "This run diverged" in Path("run/model/README.md").read_text()
    assert not train_here("run_dir=sound").summary["diverged"]


@pytest.mark.parametrize("steps", [6, 20])
def test_a_model_whose_loss_is_not_finite_is_never_exported(steps):
    for _ in range(3):
        with pytest.raises(RunFailed, match="not finite"):
            train_here("optimizer.lr=1e30", f"train.steps={steps}", "checkpoint.every_steps=4")
    assert not Path("run/model").exists() and (status()["state"], status()["diverged"]) == ("failed", True)


def test_only_divergence_counts_as_divergence_whatever_the_folder_is_called():
    class FullDisk(Callback):
        def on_step_end(self, run):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunFailed, match="retry-diverged"):
        train_here("run_dir=retry-diverged", callbacks=[FullDisk()])
    assert not RunFolder(Path("retry-diverged")).has_diverged


@pytest.mark.parametrize(
    ("state", "reason", "diverged"),
    [
        ("failed", "The gradient was not finite for 10 steps in a row, up to step 25. Start a new run", True),
        ("failed", "The run has diverged: its loss jumped at step 31, and 2 rollbacks have not mended that.", True),
        ("failed", "weights/transformer.wte.weight is not finite at step 1, so that step was not saved.", True),
        ("failed", "The loss at step 6 is not finite, so the model was not exported. Start a new run", True),
        ("failed", "lm_head.weight in my run/step-6 is not finite, so the model was not exported.", True),
        ("finished", "diverged: it ended worse than it began", True),
        ("failed", "Could not write to retry-diverged/not finite: No space left on device.", False),
    ],
)
def test_a_released_status_says_whether_its_run_diverged(state, reason, diverged):
    Path("status.json").write_text(json.dumps({"format": 1, "state": state, "step": 6, "reason": reason}))
    assert RunFolder(Path()).has_diverged == diverged


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def spoil_a_byte(path):
    path.write_bytes(b"\xff" + path.read_bytes()[1:])


@pytest.mark.parametrize(
    ("file", "harm", "warning"),
    [
        ("status.json", halve, "status.json is damaged"),
        ("run.json", lambda path: path.write_text(""), "run.json is damaged"),
        ("run.json", lambda path: path.write_text("[]"), "run.json is damaged"),
        ("run.json", lambda path: path.write_text(path.read_text().replace('"id"', '"ie"')), "run.json is damaged"),
        ("run.json", lambda path: path.write_text(path.read_text().replace("0.005", "0.007")), "run.json is damaged"),
        ("metrics.jsonl", halve, "metrics.jsonl has lost steps"),
        ("events.jsonl", spoil_a_byte, "events.jsonl, line 1: damaged"),
    ],
)
def test_damage_to_a_side_file_gets_a_warning_and_costs_nothing(file, harm, warning, reference, capsys):
    warn_once.cache_clear()
    train_here("train.stop_at_step=10")
    run_id = json.loads(Path("run/run.json").read_text())["id"]
    harm(Path("run", file))
    with pytest.raises(UserError, match="seed was 0"):
        train_here("seed=1")
    summary = train_here().summary
    assert warning in capsys.readouterr().err and json.loads(Path("run/run.json").read_text())["id"] == run_id
    assert curve().items() <= curve(reference).items() and summary["val_loss"] == metrics(reference)[-1]["val_loss"]
    assert summary["initial_val_loss"] == events("validation", reference)[0]["val_loss"]


def test_a_damaged_summary_is_written_again():
    summary = train_here().summary
    halve(Path("run/summary.json"))
    assert train_here().summary["val_loss"] == summary["val_loss"] and len(events("start")) == 1


def test_a_failed_write_of_the_model_is_explained_and_a_rerun_mends_it(monkeypatch):
    def no_room(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"Could not write run/model: .*No space"):
        patch.setattr(export, "write_weights", no_room)
        train_here()
    assert status()["state"] == "failed" and train_here().state == "finished"


@pytest.mark.parametrize(
    ("override", "cause"),
    [("train.batch_tokens=1e12", "a step of 1,000,000,000,000 tokens"), ("model.n_embd=1e6", "a model of 24,000,3")],
)
def test_what_cannot_fit_is_refused_before_any_data_is_read(override, cause):
    with pytest.raises(UserError, match=f"With {cause}.*train.check_memory=false"):
        train_here(override)
    assert not Path("run").exists() and not list(Path("cache").rglob("*.npy"))


def test_the_memory_check_can_be_overruled(monkeypatch):
    monkeypatch.setattr("pipeline.planning.fit.available_bytes", lambda *_: 1000)
    with pytest.raises(UserError, match="check_memory"):
        train_here()
    assert train_here("train.check_memory=false").state == "finished"


def test_a_key_that_an_older_run_lacks_counts_as_its_default():
    shutil.copytree(Path(__file__).parents[1] / "formats/1", ".", dirs_exist_ok=True)
    for override, change in (("optimizer.branch_ramp_steps=5", "was 0"), ("model.architecture=llama", "was gpt2")):
        with pytest.raises(UserError, match=f"{override.partition('=')[0]} {change}"):
            train_here(override)


@pytest.mark.slow
def test_a_changed_recipe_is_refused_without_importing_torch():
    train_here("train.stop_at_step=1")
    done = run_command([sys.executable, "-X", "importtime", "-m", "pipeline", "train", "recipe.yaml", "seed=1"], False)
    assert "seed was 0 and is now 1" in done.stderr and " torch\n" not in done.stderr


def test_a_job_that_was_taken_over_does_not_mark_the_new_one_as_failed():
    class TakenOver(Callback):
        def on_step_end(self, run):
            RunFolder(run.run_dir).write_status("running", 1, launch="another")
            raise RuntimeError("Connection closed by peer")

    with pytest.raises(RunFailed, match="Lost contact"):
        train_here(callbacks=[TakenOver()])
    assert status()["state"] == "running" and not events("end")
