"""Each of `pipeline check`'s checks, with the fault that it is for. `test_on_slurm.py` runs it with no recipe."""

import json
import os
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import UserError, load_recipe
from pipeline.checking import machine, speed, stock
from pipeline.checking.check import check
from pipeline.cli import app
from pipeline.launch.parallelism import Parallelism
from pipeline.parallel import Engine
from pipeline.runs.checkpoints.saving import Saver
from pipeline.training.trainer import Trainer
from tests.checking.faults import hurry, spoil_the_losss_gradient
from tests.runs_for_tests import LLAMA, run_command


@pytest.fixture(autouse=True)
def quick_and_without_data(project, monkeypatch):
    hurry(monkeypatch)
    Path("corpus.txt").unlink()


def checked(*overrides):
    return {each.name: each for each in check(load_recipe("recipe.yaml", overrides), Parallelism()).checks}


def command(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.attn_pdrop=0.1", "train.precision=fp16", "train.micro_batch_size=3"],
        [*LLAMA, "optimizer.name=muon", "train.precision=bf16", "model.mask_documents=true"],
    ],
)
def test_a_sound_set_up_passes_and_leaves_nothing_behind(overrides):
    done = command("recipe.yaml", *overrides, "checkpoint.mirror=mirror", "trackers=[tensorboard]", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["passed"], report["engine"], report["processes"]) == (0, True, "single", 1)
    checks = {each["name"]: each for each in report["checks"]}
    assert f"train.precision={checks['model']['measured']['precision']}" in overrides
    assert checks["loss and gradients"]["measured"]["gradient_error"] > 1e-4  # so it really was in 16 bits
    assert checks["save and resume"]["measured"]["update_error"] == 0
    assert [path.name for path in Path().iterdir()] == ["recipe.yaml"]


def lose_the_optimizers_state(patch):
    patch.setattr(Engine, "load_optimizer", lambda engine, checkpoint: None)


def lose_adams_count_of_steps(patch):
    sound = Engine.load_optimizer

    def load(engine, checkpoint):
        sound(engine, checkpoint)
        for shard in engine.shards:
            engine.optimizer.state_of(shard.owner)["step"].zero_()

    patch.setattr(Engine, "load_optimizer", load)


def flip_a_bit_on_the_disk(patch):
    sound = Saver._commit

    def commit(saver, draft, final, *others):
        sound(saver, draft, final, *others)
        content = bytearray((shard := final / "shard-00000.safetensors").read_bytes())
        content[-1] ^= 1
        shard.write_bytes(content)

    patch.setattr(Saver, "_commit", commit)


def drop_a_micro_batch(patch):
    sound = Trainer.compute_gradients
    patch.setattr(Trainer, "compute_gradients", lambda trainer, step, batches: sound(trainer, step, batches[:1]))


def block_the_cache(patch):
    patch.setenv("PIPELINE_CACHE", "recipe.yaml/cache")


@pytest.mark.parametrize(
    ("plant", "name", "words"),
    [
        (spoil_the_losss_gradient, "loss and gradients", "gradients by up to 2.0e-02"),
        (drop_a_micro_batch, "one process", "Beside a plain run with no accumulation, losses differ by"),
        (lose_the_optimizers_state, "save and resume", "came back changed"),
        (lose_adams_count_of_steps, "save and resume", "Beside an unbroken run, losses differ"),
        (flip_a_bit_on_the_disk, "save and resume", "The checkpoint is damaged"),
        (block_the_cache, "cache", "Not a directory"),
    ],
)
def test_a_fault_in_one_process_fails_its_own_check_and_no_other(plant, name, words, monkeypatch):
    plant(monkeypatch)
    [failed] = [each for each in checked().values() if not each.passed]
    assert failed.name == name and words in failed.detail


def test_a_crash_still_gives_the_table_and_the_json_and_exits_1(monkeypatch):
    def crash(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access\nand advice")

    monkeypatch.setattr(Trainer, "compute_gradients", crash)
    done = command("recipe.yaml", "--output", "check.json")
    report = json.loads(Path("check.json").read_text())
    assert (done.exit_code, report["passed"], report["tokens_per_second"]) == (1, False, None)
    assert "in crash" in report["checks"][-1]["measured"]["traceback"]
    table = " ".join(done.stdout.split())
    assert "ok loss and gradients" in table and "FAILED speed RuntimeError: CUDA error: an illegal memory" in table


def test_mistakes_are_refused_before_any_work():
    with pytest.raises(UserError, match="in a folder that exists"):
        command("--output", "nowhere/check.json")
    with pytest.raises(UserError, match=r"Did you mean train\.precision"):
        command("train.precison=bf16")


def test_speed_is_the_whole_models_even_where_fewer_layers_are_timed(monkeypatch):
    monkeypatch.setattr(stock, "typical", lambda seconds: 0.5)
    monkeypatch.setattr(stock, "measure", lambda *_: stock.Result(64.0, 1, 8))
    whole = checked()
    flops_per_token = 6 * (2 * 12 * 32**2 + 257 * 32) + 12 * 2 * 32 * 16  # matrices, the output layer, attention
    assert whole["speed"].measured["tokens_per_second"] == pytest.approx(128 / 0.5)
    assert whole["speed"].measured["mfu"] == pytest.approx(256 * flops_per_token / 1e10, rel=0.05)
    assert whole["stock Trainer"].measured["ratio"] == pytest.approx(4)

    monkeypatch.setattr(speed, "_LONGEST_STEP_SECONDS", 0)
    cut = checked()["speed"]
    one_layer = 6 * (12 * 32**2 + 257 * 32) + 12 * 32 * 16
    assert cut.measured["tokens_per_second"] == pytest.approx(256 * one_layer / flops_per_token, rel=0.05)
    assert "from 1 of 2 layers" in cut.detail


def test_a_device_that_is_slow_only_once_is_not_named():
    rounds = iter([[9.0, 1.0, 1.0, 9.0], [9.0, 8.0, 1.0, 9.0], *[[9.0, 1.0, 1.0, 9.0]] * 3])
    assert machine.find_slow(lambda: next(rounds), 0.75) == ([9, 8, 1, 9], [2])


@pytest.mark.slow
def test_faults_among_four_processes_are_found_and_their_place_is_named(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    run_command([sys.executable, "-m", "tests.checking.faults"])
    found = json.loads(Path("found.json").read_text())

    def failed(fault):
        return {each["name"]: each["detail"] for each in found[fault] if not each["passed"]}

    assert "differs from another process's copy" in failed("gradients_that_are_never_shared")["same weights"]
    [(name, detail)] = failed("gradients_that_are_summed_and_not_averaged").items()
    assert name == "one process" and "gradient norms by 3.0e+00" in detail

    apart = failed("a_wrong_kernel_in_one_process_which_also_has_folders_of_its_own")
    assert all(apart[name].startswith("In process 2 (") for name in ("loss and gradients", "run folder", "cache"))
    assert "Not tried" in apart["save and resume"] and not list(Path().rglob(".pipeline-check-*"))

    assert failed("a_slow_device")["matmul"].startswith("Slow: process 2 (host1), down to")
    between, within = (each["detail"] for each in found["a_slow_link"] if not each["passed"])
    assert between.startswith("Slow between nodes: node 2 (host2), down to")
    assert within.startswith("Slow within a node: node 1 (host1), down to")
    assert failed("an_all_reduce_that_corrupts") == {"all-reduce": "It gave wrong sums to process 2 (host1)."}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux")
def test_zero_in_bf16_with_no_launcher_is_compared_with_a_run_that_rounds_its_weights_too():
    script = "import pytest; from tests.checking.faults import hurry; hurry(pytest.MonkeyPatch()); "
    script += "from pipeline.cli import main; main()"
    overrides = "train.precision=bf16", "model.initializer_range=0.5"  # large weights, whose rounding matters
    command = [sys.executable, "-c", script, "check", "recipe.yaml", *overrides, "--launch", "zero1", "--json"]
    environment = os.environ | {"PYTHONPATH": f"{Path(__file__).parents[2]}:{os.environ['PYTHONPATH']}"}
    report = json.loads(run_command(command, env=environment, check=False).stdout)
    assert (report["engine"], [each for each in report["checks"] if not each["passed"]]) == ("zero1", [])
