"""What `train.precision: auto` means on a CPU, on processors that are only said to have bf16, or to lack it."""

from pathlib import Path

import pytest

from pipeline import UserError, load_recipe, train
from pipeline.cluster.plan import make_plan
from pipeline.experiments import local
from pipeline.experiments.sweep import sweep
from pipeline.planning import precision
from pipeline.training import resuming
from tests.runs_for_tests import EXPERTS, assert_same_curve, events, train_here

pytestmark = pytest.mark.usefixtures("project")

WIDE = ["model={n_layer: 1, n_embd: 256}", "train={steps: 4, batch_tokens: 32}", "eval={samples: 0, max_tokens: 64}"]


@pytest.fixture
def processor(monkeypatch):
    def having(bf16):
        for module in (precision, resuming):
            monkeypatch.setattr(module, "has_fast_bf16", lambda: bf16)

    having(bf16=True)
    return having


def precisions(run="run"):
    return [event["precision"] for event in events("start", run)]


@pytest.mark.parametrize(
    ("has_bf16", "overrides", "expected"),
    [
        (True, [], "bf16"),
        (False, [], "fp32"),
        (True, ["model.n_embd=128"], "fp32"),
        (True, EXPERTS, "fp32"),
        (True, ["train.precision=fp32"], "fp32"),
        (True, ["train.cpu_precision=fp32"], "fp32"),
        (False, ["train.cpu_precision=bf16", "model.n_embd=32"], "bf16"),
    ],
)
def test_a_new_run_and_its_plan_choose_by_the_processor_and_the_model(processor, has_bf16, overrides, expected):
    processor(has_bf16)
    assert make_plan(load_recipe("recipe.yaml", [*WIDE, *overrides]), gpu="cpu").precision == expected
    train_here(*WIDE, *overrides, "train.steps=1")
    assert precisions() == [expected]


@pytest.mark.parametrize("began_with_bf16", [True, False])
def test_a_run_and_its_branch_keep_the_choice_on_another_processor(processor, began_with_bf16, capsys):
    processor(began_with_bf16)
    chosen = "bf16" if began_with_bf16 else "fp32"
    train_here(*WIDE, "run_dir=unbroken")
    train_here(*WIDE, "train.stop_at_step=2")
    processor(not began_with_bf16)
    assert make_plan(load_recipe("recipe.yaml", WIDE), gpu="cpu").precision == chosen
    train_here(*WIDE, "run_dir=branch", "train.branch_from=run")
    train_here(*WIDE)
    assert precisions() == [chosen] * 2 and precisions("branch") == [chosen]
    assert_same_curve("run", "unbroken", tolerance=0)
    assert ("slow on this processor" in capsys.readouterr().err) == began_with_bf16


def test_a_run_that_began_in_fp32_by_request_stays_so_and_says_that_the_key_is_too_late(processor, capsys):
    train_here(*WIDE, "train.stop_at_step=2", "train.precision=fp32")
    train_here(*WIDE, "train.cpu_precision=bf16")
    assert precisions() == ["fp32"] * 2
    assert "train.cpu_precision" in capsys.readouterr().err


def test_every_stage_has_the_runs_precision(processor):
    train_here(*WIDE, "train.steps=null", "stages=[{name: a, steps: 1}, {name: b, steps: 1, block_size: 32}]")
    assert precisions() + [event["precision"] for event in events("stage")] == ["bf16"] * 2


@pytest.mark.parametrize(("first", "expected"), [("256,288", "bf16"), ("32,256", "fp32"), ("32", "fp32")])
def test_a_sweeps_arms_share_one_precision_and_so_do_those_added_later(processor, first, expected, monkeypatch):
    def train_in_this_process(runs, jobs):
        for run in runs:
            train(run.recipe_file)
        return []

    monkeypatch.setattr(local, "train", train_in_this_process)
    for widths in (first, "32,256,288"):
        sweep("recipe.yaml", [*WIDE, "train.steps=1"], vary=[f"model.n_embd={widths}"], output="out")
    assert [precisions(run) for run in Path("out/runs").iterdir()] == [[expected]] * 3
    other = "fp32" if expected == "bf16" else "bf16"
    with pytest.raises(UserError, match=f"train.cpu_precision was {expected} and is now {other}"):
        changed = [*WIDE, "train.steps=1", f"train.cpu_precision={other}"]
        sweep("recipe.yaml", changed, vary=["model.n_embd=256,320"], output="out")
