"""A run that is a sequence of stages."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline import Callback, UserError, load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.cluster.preflight import refuse_hopeless_run
from pipeline.experiments.ladder import make_ladder
from pipeline.model.loading import load_model
from pipeline.recipe import dump_recipe
from pipeline.report.history import read_history
from pipeline.runs.checkpoints.format import saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.training import setup
from pipeline.training.export import export_checkpoint
from pipeline.training.replay import read_step
from tests.runs_for_tests import (
    LLAMA,
    assert_same_curve,
    curve,
    events,
    metrics,
    poisoned,
    prose,
    train_each,
    train_here,
    write_masked_rows,
    write_project,
)

pytestmark = pytest.mark.usefixtures("project")

STAGES = """stages=[
  {name: main, steps: 4, weights: {corpus: 1}},
  {name: anneal, tokens: 700, weights: {corpus: 1, other: 3}, batch_tokens: 256, lr: [1, 0.25]},
  {name: long, steps: 2, block_size: 64, lr: [0.2, 0], config: {rope_parameters: {rope_theta: 50}}}]"""
STAGED = *LLAMA, "data.sources=[corpus.txt, other.txt]", "optimizer.schedule=wsd", "eval.samples=0", STAGES
MORE = "stages.3={name: more, steps: 2, lr: [0.1, 0]}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_project(folder)
        Path("other.txt").write_text(prose(1).upper())
        train_here(*STAGED, "run_dir=whole", "checkpoint.keep=1", "checkpoint.keep_steps=[0, 2]")
    return folder


@pytest.fixture
def whole(project, finished):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return RunFolder(Path("whole"))


def test_each_stage_has_its_own_batch_mixture_and_rates(whole):
    lines = metrics("whole")
    assert [line["stage"] for line in lines] == ["main"] * 4 + ["anneal"] * 3 + ["long"] * 2
    assert [line["tokens"] for line in lines] == [128, 256, 384, 512, 768, 1024, 1280, 1536, 1792]
    assert [line["lr"] / 5e-3 for line in lines] == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.75, 0.5, 0.25, 0.1, 0])
    read = [Counter(block["source"] for block in read_step(whole.path, step)) for step in (4, 5, 8)]
    assert read == [{"corpus": 8}, {"corpus": 4, "other": 12}, {"corpus": 1, "other": 3}]
    assert len({line["val_fingerprint"] for line in lines if "val_loss" in line}) == 1
    assert saved_steps(whole) == [9, 7, 4, 2, 0]
    history, card = read_history(whole, ""), (whole.model / "README.md").read_text()
    assert (history.stage_starts, len(history.launches)) == ({"anneal": 5, "long": 8}, 1)
    assert "| whole:long (batches of 256 tokens, in blocks of 64) | 8 to 9 | corpus 25%, other 75% |" in card


def test_a_stage_names_its_model_whose_loss_is_what_the_next_step_had(whole):
    export_checkpoint("whole:anneal", Path("short"))
    short, long = (AutoModelForCausalLM.from_pretrained(name).config for name in ("short", "whole/model"))
    assert (short.rope_parameters["rope_theta"], short.max_position_embeddings) == (10000, 16)
    assert (long.rope_parameters["rope_theta"], long.max_position_embeddings) == (50, 64)
    assert load_model("whole:long").model.config.rope_parameters == long.rope_parameters
    model = AutoModelForCausalLM.from_pretrained("short", config=long)
    ids = torch.tensor([list(block["text"].encode()) for block in read_step(whole.path, 8)])
    assert model(ids, labels=ids).loss.item() == pytest.approx(metrics("whole")[7]["loss"], abs=1e-5)
    with pytest.raises(UserError, match=r"no stage mian.*main or anneal or long or best"):
        load_model("whole:mian")


def test_stages_that_change_nothing_give_the_plain_run():
    train_here("run_dir=plain", "train.steps=10", "eval.samples=0")
    train_here("stages=[{name: a, steps: 4}, {name: b, tokens: 768}]", "eval.samples=0")
    assert curve(keys=("loss", "lr")) == curve("plain", ("loss", "lr"))


def test_the_schedule_goes_by_tokens():
    stages = "stages=[{name: a, steps: 4}, {name: b, steps: 2, batch_tokens: 256}]"
    train_here(stages, "optimizer={schedule: wsd, warmup_steps: 0, decay_fraction: 1, lr: 0.008}", "eval.samples=0")
    assert [line["lr"] for line in metrics()] == pytest.approx([0.007, 0.006, 0.005, 0.004, 0.002, 0])


def test_a_run_that_dies_around_a_boundary_resumes_exactly(whole):
    class Die(Callback):
        def on_step_end(self, run):
            if run.step == 8:
                raise KeyboardInterrupt

    for step in (3, 4, 5):
        assert train_here(*STAGED, f"train.stop_at_step={step}").step == step
    with pytest.raises(KeyboardInterrupt):
        train_here(*STAGED, callbacks=[Die()])
    train_here(*STAGED)
    assert curve() == curve("whole")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "sp"])
def test_another_engine_goes_through_the_same_stages(whole, engine):
    train_here(*STAGED, "train.stop_at_step=3")
    train_each(engine, 2, STAGED)
    assert_same_curve("run", "whole")


def test_another_anneal_is_one_command(whole):
    train_here(*STAGED, "train.branch_from=whole:main", "run_dir=same")
    assert curve("same", ["loss"]) == curve("whole", ["loss"])
    train_here(*STAGED, "train.branch_from=whole:main", "stages.anneal.steps=1", "stages.anneal.weights.corpus=0")
    assert {block["source"] for block in read_step(Path("run"), 5)} == {"other"}
    lineage = json.loads(Path("run/summary.json").read_text())["lineage"]
    assert [(each["run"], each["stage"], each["last_step"]) for each in lineage] == [
        ("whole", "main", 4),
        ("run", "anneal", 5),
        ("run", "long", 7),
    ]


def test_a_finished_run_gains_a_stage_and_keeps_its_steps_and_model():
    train_here("train.steps=5", "eval.samples=0")
    before, weights = curve(), Path("run/model/model.safetensors").read_bytes()
    stages = "stages=[{name: main, steps: 5}, {name: more, steps: 2}]", "eval.samples=0", "checkpoint.keep=1"
    with pytest.raises(UserError, match=r"other learning rates to the 5 steps.*Give stages\.more\.lr"):
        train_here(*stages)
    stages = *stages, "stages.more.lr=[0.1, 0]"
    refuse_hopeless_run(load_recipe("recipe.yaml", stages), RunFolder(Path("run")))
    train_here(*stages, "train.stop_at_step=6")
    assert load_model("run").description == "run at step 6"
    assert train_here(*stages).summary["steps"] == 7
    assert before.items() <= curve().items() and Path("run/model-step-5/model.safetensors").read_bytes() == weights
    assert load_model("run:main").description == "run:main at step 5"
    Path("recipe.yaml").write_text(Path("run/recipe.yaml").read_text())
    train_here("run_dir=again")
    assert curve("again") == curve()


def test_only_stages_that_have_not_begun_may_change(whole):
    train_here(*STAGED, "train.stop_at_step=5", "stages.long.steps=7", "stages.long.lr=[1, 1]", MORE)
    for change, message in {
        "stages.anneal.lr=[1, 0]": "anneal, which has begun, had lr",
        "stages.main.steps=5": "main, which has begun, had steps 4 and now has 5",
        "stages.anneal.weights.other=1": "anneal had other weights",
    }.items():
        with pytest.raises(UserError, match=message):
            train_here(*STAGED, change)
    train_here(*STAGED)
    assert curve() == curve("whole")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("stages.anneal.weights.cod=1", "stages.anneal.weights has cod, and the sources are corpus, other"),
        ("stages.long.block_size=96", "stages.long.batch_tokens 256 is not a multiple of its block_size 96"),
        ("stages.long.name=main", "stages.main is there twice"),
        ("stages.long.name=best", "not `best`"),
        ("stages.long.step=3", "Did you mean stages.2.steps"),
        ("train.steps=3", "stages replace train.steps"),
        ("stages.long.config.rope_parameter=3", "stages.long: .*Did you mean rope_parameters"),
        ("stages.long.config.rope_parameters={factor: 4}", "stages.long: .*needs a rope_type"),
        ("stages.long.config.rope_parameters={factor: 4}", "stages.long: .*needs a rope_type"),
        ("stages.long.config.rope_parameters={rope_type: yarn, factor: 4}", "yarn needs original_max_position"),
        ("stages.long.config.mlp_bias=true", "stages.long: .*would change the weights"),
        ("stages.long={block_size: 1B, batch_tokens: 1B}", "stages.long: .*needs about"),
    ],
)
def test_a_mistake_is_refused_by_name_before_any_data_is_read(mistake, message):
    with pytest.raises(UserError, match=message):
        train_here(*STAGED, mistake)  # whose other.txt isn't there


def test_a_boundary_that_moves_the_loss_is_no_spike_and_a_jump_before_it_is_undone(monkeypatch):
    Path("other.txt").write_text(prose(1).upper())
    stages = "stages=[{name: a, steps: 26, weights: {corpus: 1}}, {name: b, steps: 10, weights: {other: 1}}]"
    monkeypatch.setattr(*poisoned({25, 26}, factor=5))
    train_here("data.sources=[corpus.txt, other.txt]", stages, "train.on_spike=rollback", "eval.samples=0")
    losses = [line["loss"] for line in metrics()]
    assert losses[26] > losses[25] + 1 and not any("spike" in line for line in metrics())
    assert [(event["step"], event["jump_step"]) for event in events("rollback")] == [(26, 25)]


def test_learned_positions_are_there_for_the_longest_stage():
    train_here("stages=[{name: a, steps: 1}, {name: b, steps: 1, block_size: 32}]", "eval.samples=0")
    configs = [load_model(name).model.config for name in ("run:a", "run")]
    assert [(each.n_positions, each.clm_pipeline_trained_context) for each in configs] == [(32, 16), (32, 32)]


def test_a_plan_has_each_stage(whole):
    plan, size = make_plan(load_recipe("recipe.yaml", STAGED), 2), Path("other.txt").stat().st_size
    assert (plan.steps, plan.tokens) == (9, 1792) and plan.hours == sum(stage.hours for stage in plan.stages)
    assert plan.stages[1].epochs["other"] == pytest.approx(0.75 * 768 / size)
    huge = make_plan(load_recipe("recipe.yaml", [*STAGED, "stages.long={block_size: 1B, batch_tokens: 1B}"]))
    assert [stage.fits for stage in huge.stages] == [True, True, False] and not huge.chosen.fits
    with pytest.raises(UserError, match=r"stages\.long: .*would change the weights"):
        make_plan(load_recipe("recipe.yaml", [*STAGED, "stages.long.config.mlp_bias=true"]))


def test_the_planned_layout_is_the_fastest_over_all_stages():
    recipe = load_recipe("llama-8b")
    assert make_plan(recipe, 512).hours < make_plan(recipe, 512, launch="sp=16").hours


def test_rows_with_labels_are_never_cut_and_slow_only_their_own_stage(monkeypatch):
    write_masked_rows()
    settings = (
        "data={sources: [corpus.txt, {files: masked.jsonl, format: tokens, name: m}], validation: 0}",
        "stages=[{name: a, steps: 1, weights: {corpus: 1}}, {name: b, steps: 1, weights: {m: 1}}]",
    )
    with pytest.raises(
        UserError, match=r"line 4: not even its first answer ends within a block of 8 tokens.* needs 14"
    ):
        train_here(*settings, "stages.b.block_size=8")
    build, isolated = setup.build_engine, []
    monkeypatch.setattr(
        setup, "build_engine", lambda spec, start: isolated.append(spec.forward.mask_documents) or build(spec, start)
    )
    train_here(*settings)
    assert isolated == [False, True]


def test_a_ladder_scales_every_stage():
    longer = "stages.main.tokens=8M", "stages.anneal.tokens=1.5M", "stages.long.tokens=500K"
    ladder = make_ladder("recipe.yaml", [*STAGED, *longer], 0.25, None)
    for run in ladder.runs:
        Path("rung.yaml").write_text(dump_recipe(run.recipe))
        tokens = [stage.tokens for stage in load_recipe("rung.yaml").resolved_stages()]
        assert [each / sum(tokens) for each in tokens] == pytest.approx([0.8, 0.15, 0.05], abs=0.002)
    assert sum(rung.flops for rung in ladder.rungs) <= 0.25 * ladder.target.flops


def test_rates_that_are_given_as_shares_are_refused_with_the_shares_that_were_meant():
    with pytest.raises(UserError, match=r"stages\.long\.lr .* train at 1\.5e-05 at most.* write \[0\.6, 0\]"):
        train_here(*STAGED, "stages.long.lr=[3e-3, 0]")
    with pytest.raises(UserError, match=r"stages\.long\.lr"):
        make_plan(load_recipe("recipe.yaml", [*STAGED, "stages.long.lr=[0, 0.009]"]))
    stages = "stages=[{name: a, steps: 1, lr: [0, 0]}, {name: b, steps: 1, lr: [0.01, 0.001]}]"
    assert train_here(stages, "eval.samples=0").state == "finished"


def test_an_average_never_mixes_weights_that_had_other_rotary_settings(whole):
    with pytest.raises(UserError, match=r"step 7, .* with another rope_parameters than step 9.*At most 1"):
        export_checkpoint("whole", Path("mean"), average=2)
    assert export_checkpoint("whole:anneal", Path("mean"), average=2).manifest.state.step == 7
    train_here(
        *STAGED, "stages.long.config=null", "stages.long.config={attention_dropout: 0.1}"
    )  # on which no logit depends
    assert export_checkpoint("run", Path("longer"), average=3).manifest.state.step == 9


@pytest.mark.parametrize(
    ("second", "first_bad_step"), [("weights: {other: 1}", 8), ("weights: {corpus: 1}, lr: [1, 1]", 6)]
)
def test_a_jump_early_in_a_stage_is_rolled_back(second, first_bad_step, monkeypatch):
    """A stage that changes only the learning rate is judged by the one before it, from its first step."""
    Path("other.txt").write_text(prose(1).upper())
    stages = f"stages=[{{name: a, steps: 5, weights: {{corpus: 1}}}}, {{name: b, steps: 12, {second}}}]"
    monkeypatch.setattr(*poisoned(range(first_bad_step, first_bad_step + 8), factor=3))
    train_here("data.sources=[corpus.txt, other.txt]", stages, "train.on_spike=rollback", "eval.samples=0")
    assert [(event["jump_step"], event["to_step"]) for event in events("rollback")] == [(first_bad_step, 5)]
    assert max(line["loss"] for line in metrics()) < 6.5


def test_a_branchs_dropout_takes_effect_in_a_stage_that_its_parent_had_begun():
    longer = "{name: long, steps: 4, block_size: 32, config: {embd_pdrop: 0.3}}"
    common = f"stages=[{{name: main, steps: 2}}, {longer}]", "eval.samples=0"
    train_here(*common, "run_dir=parent", "checkpoint.keep_steps=[4]")
    train_here(*common, "train.branch_from=parent/checkpoints/step-4", "model={attn_pdrop: 0.2, embd_pdrop: 0.1}")
    config = json.loads(Path("run/model/config.json").read_text())
    assert (config["attn_pdrop"], config["embd_pdrop"]) == (0.2, 0.3)
    assert metrics()[4]["loss"] != metrics("parent")[4]["loss"]
