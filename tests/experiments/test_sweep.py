import json
import os
import shutil
import signal
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from pipeline import UserError, train
from pipeline.cli import app
from pipeline.experiments.grid import make_grid
from pipeline.experiments.local import wait_for_orphans
from pipeline.experiments.sweep import sweep
from pipeline.report.runs import compare_runs
from pipeline.runs import mirror
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.folder import RunFolder
from tests.cluster.conftest import slurm  # noqa: F401
from tests.runs_for_tests import assert_same_curve, events, metrics, pipeline_command, prose, run_command, train_here

pytestmark = pytest.mark.usefixtures("project")


def trained(vary, seeds=1, overrides=()):
    """A sweep whose runs were trained in this process, which is quicker than starting one for each."""
    for run in make_grid("recipe.yaml", overrides, vary, seeds, "out").runs:
        if not run.has_result:
            run.write_recipe()
            train(run.recipe)
    return sweep("recipe.yaml", overrides, vary=vary, seeds=seeds, output="out")


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_arms_are_ranked_by_their_runs_losses_and_a_best_value_at_the_edge_is_pointed_out():
    result = trained(["optimizer.lr=1e-5,5e-3"], seeds=2).as_json()
    assert [arm["settings"] for arm in result["arms"]] == [{"optimizer.lr": 5e-3}, {"optimizer.lr": 1e-5}]
    for arm in result["arms"]:
        losses = [json.loads(Path(run, "summary.json").read_text())["val_loss"] for run in arm["runs"]]
        assert (arm["mean"], arm["std"]) == pytest.approx((statistics.mean(losses), statistics.stdev(losses)))
    assert (result["decisive"], result["at_edge"]) == (True, ["optimizer.lr"])
    assert "Try higher values" in Path(result["report"]).read_text()
    assert [group.loss.mean for group in compare_runs(["out"]).ranked] == [arm["mean"] for arm in result["arms"]]
    assert trained(["optimizer.lr=1e-5,5e-3,3"]).edges == []


def two_sources():
    Path("digits.txt").write_text(" ".join(str(n**3) for n in range(1500)))
    return ["data.sources=[corpus.txt, digits.txt]"]


def assert_paired_changes(result):
    """From the runs' own summaries, with t for two degrees of freedom."""
    control, arm = sorted(result["arms"], key=lambda arm: arm["position"])
    old, new = (
        [json.loads(Path(run, "summary.json").read_text())["val_sources"] for run in a["runs"]] for a in (control, arm)
    )
    assert control["versus_first"] is None and arm["name"] == "digits.weight=0.5"
    assert control["mean"] == pytest.approx(statistics.mean(loss for sets in old for loss in sets.values()))
    for name in ("corpus", "digits"):
        changes = [after[name] - before[name] for before, after in zip(old, new, strict=True)]
        mean, margin = statistics.mean(changes), 4.302653 * statistics.stdev(changes) / 3**0.5
        found = arm["versus_first"]["val_sources"][name]
        assert (found["change"], found["low"], found["high"]) == pytest.approx((mean, mean - margin, mean + margin))
    assert (
        arm["versus_first"]["val_sources"]["digits"]["different"]
        and "better on val_loss and digits" in result["verdict"]
    )


def test_an_ablation_scores_every_arm_on_every_source_and_pairs_the_seeds():
    result = trained(["data.sources.digits.weight=0.0,0.5"], seeds=3, overrides=two_sources())
    assert_paired_changes(result.as_json())
    assert compare_runs(["out"]).verdict == result.comparison.verdict


def test_an_ablation_from_a_checkpoint_keeps_its_sets_and_its_one_starting_point():
    train_here("run_dir=base", "train.stop_at_step=5")
    settings = [*two_sources(), "train.branch_from=base"]
    assert_paired_changes(trained(["data.sources.digits.weight=0,0.5"], seeds=3, overrides=settings).as_json())
    train_here("run_dir=base", "train.stop_at_step=6")
    with pytest.raises(UserError, match="base has moved on"):
        sweep("recipe.yaml", settings, vary=["data.sources.digits.weight=0,0.5,0.7"], seeds=3, output="out")


@pytest.mark.parametrize("vary", ["data.sources=corpus.txt,digits.txt", "eval.max_tokens=32,64"])
def test_arms_that_share_no_validation_tokens_are_refused_before_any_is_trained(vary):
    two_sources()
    with pytest.raises(UserError, match="validated on different tokens"):
        sweep("recipe.yaml", vary=[vary], output="out")
    assert not Path("out/runs").exists()


def test_a_released_sweep_is_read_rightly_and_takes_more_seeds():
    shutil.copytree(Path(__file__).with_name("released_sweep"), ".", dirs_exist_ok=True)
    own = [json.loads(path.read_text())["val_sources"] for path in sorted(Path("out/runs").glob("*/summary.json"))]
    assert [group.loss.mean for group in compare_runs(["out"]).groups] == [statistics.fmean(s.values()) for s in own]
    result = trained(["data.sources.1.weight=0.1,9"], seeds=2)
    assert result.is_complete and all(group.loss.std for group in result.comparison.groups)


def test_results_of_another_recipe_or_corpus_are_not_passed_off_as_this_one():
    trained(["optimizer.lr=5e-3"])

    def again(*overrides):
        return sweep("recipe.yaml", overrides, vary=["optimizer.lr=5e-3"], output="out")

    assert again("train.micro_batch_size=2", "license=mit", "train.tokens=2560").is_complete
    Path("more.txt").write_text(prose(seed=2))
    for change, message in [
        ("train.steps=30", "train.steps was 20 and is now 30"),
        ("eval.max_tokens=32", "eval.max_tokens was"),
        ("data.validation=0.1", "data.validation was 0.02 and is now 0.1"),
        ("data.sources.1.files=more.txt", "data.sources.more.files"),
        ("data.sources.1.files=missing.txt", "missing.txt"),
    ]:
        with pytest.raises(UserError, match=message):
            again(change)
    Path("corpus.txt").write_text(prose(seed=1))
    with pytest.raises(UserError, match=r"The corpus changed.*its files hold other text"):
        again()
    Path("corpus.txt").unlink(), shutil.rmtree("cache")
    assert again().is_complete


def test_a_sweep_whose_mirror_failed_says_so_and_completes_the_copy_later(monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", ())
    [run] = trained([]).grid.runs
    command = ["sweep", "recipe.yaml", "checkpoint.mirror=far/away", "-o", "out"]
    Path("far").write_text("in the way")
    assert "did not reach their mirror" in str(CliRunner().invoke(app, command).exception)
    Path("far").unlink()
    assert CliRunner().invoke(app, command).exit_code == 0
    assert RunFolder(Path("far/away", run.name)).is_finished


@pytest.mark.slow
def test_a_damaged_summary_is_written_again():
    before = trained([])
    before.grid.runs[0].folder.summary.write_text('{"form')
    assert len(compare_runs(["out"]).groups) == 1
    assert sweep("recipe.yaml", output="out").as_json() == before.as_json()
    assert before.grid.runs[0].folder.is_finished


@pytest.mark.slow
def test_a_killed_sweeps_run_saves_and_stops_and_the_next_sweep_waits_for_that():
    [run] = make_grid("recipe.yaml", ["train.steps=1M"], [], 1, "out").runs
    with psutil.Popen(pipeline_command("sweep", "recipe.yaml", "train.steps=1M", "-o", "out")) as process:
        wait_until(lambda: metrics(run.folder.path) or process.poll() is not None)
        [orphan] = [child for child in process.children() if "train" in child.cmdline()]
        process.kill()
    try:
        wait_for_orphans([run])
        status = run.folder.read_status()
        assert status.reason == "launcher died" and max(saved_steps(run.folder)) == status.step
    finally:
        with suppress(psutil.NoSuchProcess):
            orphan.kill()


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_to_the_same_losses_and_a_diverged_run_is_a_result():
    settings = ["train.steps=150", "train.max_skipped_steps=2"]
    command = pipeline_command(
        "sweep", "recipe.yaml", *settings, "--vary=optimizer.lr=5e-4,1e30", "-o", "out", "--json"
    )
    first = "out/runs/optimizer.lr=0.0005,seed=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: metrics(first) or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        stopped = json.loads(process.communicate(timeout=120)[0])
    assert (stopped["complete"], stopped["failed"], len(list(Path("out/runs").iterdir()))) == (False, [], 1)

    # Two GPUs in name only, on which the runs fall back to the CPU.
    with psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"CUDA_VISIBLE_DEVICES": "97,98"}) as process:
        wait_until(lambda: len(list(Path("out/logs").iterdir())) == 2 and len(process.children()) == 2)
        wait_until(lambda: all("train" in child.cmdline() for child in process.children()))
        assert sorted(child.environ()["CUDA_VISIBLE_DEVICES"] for child in process.children()) == ["97", "98"]
        result = json.loads(process.communicate(timeout=300)[0])
    assert (process.returncode, result["complete"], [arm["diverged"] for arm in result["arms"]]) == (0, True, [0, 1])
    assert [start["step"] > 0 for start in events("start", first)] == [False, True]
    train_here("run_dir=unbroken", "optimizer.lr=5e-4", *settings)
    assert_same_curve(first, "unbroken")

    again = run_command(command)
    assert json.loads(again.stdout) == result and "Training" not in again.stderr


@pytest.mark.slow
def test_a_run_that_fails_is_reported_with_its_reason_and_is_not_a_result():
    Path("run-sweep/runs/seed=0/setup").mkdir(parents=True)
    Path("run-sweep/runs/seed=0/setup/notes.txt").write_text("mine")
    done = run_command(pipeline_command("sweep", "recipe.yaml", "--json"), check=False)
    result = json.loads(done.stdout)
    assert (done.returncode, result["complete"], result["failed"]) == (1, False, ["run-sweep/runs/seed=0"])
    assert "its setup would be lost" in done.stderr


@pytest.mark.slow
def test_an_array_trains_every_run_and_is_not_queued_twice(slurm):  # noqa: F811
    options = ["--vary=optimizer.lr=1e-4,5e-3", "--output=it's $HOME %j", "--submit", "--gpus-per-node=0", "--json"]

    def submit():
        return json.loads(slurm.run(*pipeline_command("sweep", "recipe.yaml", *options, "--sbatch=--hold")).stdout)

    job_id = submit()["job_id"]
    assert submit()["job_id"] == job_id
    assert "MinMemoryNode=0 " in slurm.run("scontrol", "show", "job", job_id).stdout
    slurm.run("scontrol", "release", job_id)
    wait_until(lambda: time.sleep(0.5) or not slurm.run("squeue", "--noheader").stdout)
    result = submit()
    logs = [log.read_text() for log in Path("it's $HOME %j/logs").iterdir()]
    assert (result["complete"], result["job_id"]) == (True, None), logs
    assert [arm["settings"]["optimizer.lr"] for arm in result["arms"]] == [5e-3, 1e-4]
    assert len(logs) == 2 and not any(f"of job {job_id}," in log for log in logs)  # no run has the whole array's id
