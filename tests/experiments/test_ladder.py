import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline import UserError, load_recipe, train
from pipeline.experiments.ladder import ladder, make_ladder
from pipeline.experiments.proxy_runs import choose_rungs
from pipeline.experiments.sweep import sweep
from pipeline.migrations import ladders
from pipeline.report.forecast import read_forecast
from tests.report.conftest import browser  # noqa: F401
from tests.runs_for_tests import pipeline_command, run_command, train_here, write_project

SETTINGS = ["model.n_embd=64", "model.n_layer=1", "train.steps=200", "notes=<script>alert(1)</script>"]


@pytest.fixture(scope="module")
def trained_rungs(tmp_path_factory):
    """Trained in this process, which is quicker than starting one for each."""
    folder = tmp_path_factory.mktemp("ladder")
    write_project(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PIPELINE_CACHE", str(folder / "cache"))
        for run in make_ladder("recipe.yaml", SETTINGS, 0.25, "out").runs:
            run.write_recipe()
            train(run.recipe)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(trained_rungs, tmp_path):
    shutil.copytree(trained_rungs, tmp_path, dirs_exist_ok=True)


def climb(*overrides, **options):
    return ladder("recipe.yaml", [*SETTINGS, *overrides], output="out", **options)


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def test_the_forecast_is_from_the_rungs_own_losses_and_is_drawn_beside_the_recipes(browser):  # noqa: F811
    before = climb()
    assert [(rung.val_loss, rung.tokens, rung.parameters) for rung in before.rungs] == [
        tuple(summary(rung.run_dir)[key] for key in ("val_loss", "tokens", "parameters")) for rung in before.rungs
    ]
    assert before.recipe.val_loss is None and before.spent <= 0.25
    actual = train_here(*SETTINGS).summary["val_loss"]
    after = climb()
    assert (after.forecast, after.recipe.val_loss) == (before.forecast, actual)

    drawn = browser(after.report, "return all('.chart').map((chart) => chart.data.map((trace) => trace.name))")
    assert {"forecast", "actual"} < set(drawn[0]) and f"best: n_embd {after.best_size.n_embd}" in drawn[1]


def test_another_recipes_run_in_the_same_folder_is_not_taken_for_the_actual_loss():
    train_here(*SETTINGS, "train.steps=5")
    assert climb().recipe.val_loss is None


def test_the_best_size_is_a_recipe_with_about_the_same_flops():
    result = climb()
    best = make_ladder("recipe.yaml", [*SETTINGS, *result.best_size.overrides], 0.25, "other").target
    assert (best.shape.parameters, best.tokens) == (result.best_size.parameters, result.best_size.tokens)
    assert 0.95 < best.flops / result.recipe.flops <= 1


def test_rungs_of_another_recipe_are_refused_and_so_is_a_sweep_in_a_ladders_folder():
    climb()
    for dry_run in (False, True):
        with pytest.raises(UserError, match=r"optimizer\.lr was 0\.005 and is now 0\.001"):
            climb("optimizer.lr=1e-3", dry_run=dry_run)
    with pytest.raises(UserError, match="is a ladder"):
        sweep("recipe.yaml", output="out")


def test_a_rung_that_diverged_is_left_out_of_the_fit_with_a_note():
    whole = climb()
    run = make_ladder("recipe.yaml", SETTINGS, 0.25, "out").runs[0]
    run.folder.write_status("failed", 5, diverged=True)
    result = climb()
    assert (result.rungs[0].state, result.rungs[0].val_loss) == ("diverged", None)
    assert result.forecast != whole.forecast and "1 of the rungs diverged" in " ".join(result.notes)


def test_a_rung_that_exported_an_earlier_step_counts_with_its_last():
    rung = climb().rungs[0]
    exported = {"exported_step": 1, "val_loss": 0.5}
    Path(rung.run_dir, "summary.json").write_text(json.dumps(summary(rung.run_dir) | exported))
    assert climb().rungs[0].val_loss == rung.val_loss


@pytest.mark.parametrize("exponent", [0, 0.05])
def test_rungs_that_gain_nothing_get_a_note_and_an_interval_that_reaches_their_loss(exponent):
    for rung in climb().rungs:
        loss = 3 * (rung.n_embd / 16) ** exponent
        Path(rung.run_dir, "summary.json").write_text(json.dumps(summary(rung.run_dir) | {"val_loss": loss}))
    result = climb()
    assert result.forecast.high > loss and "the law doesn't hold" in " ".join(result.notes)


def test_a_stored_forecast_is_read_only_for_its_own_recipe():
    result = climb()
    same = [*SETTINGS, "seed=7", "train={tokens: 25600}", "run_dir=elsewhere"]
    assert read_forecast("out", load_recipe("recipe.yaml", same)) == result
    with pytest.raises(UserError, match=r"forecasts another recipe: model\.n_layer was 1 and is now 3"):
        read_forecast("out", load_recipe("recipe.yaml", [*SETTINGS, "model.n_layer=3"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"low"', '"lo"'), r"forecast\.low"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "format 2"),
        (lambda text: json.dumps(json.loads(text) | {"forecast": None, "complete": False}), "had not finished"),
    ],
)
def test_a_result_that_cannot_be_used_says_why(change, message):
    climb()
    path = Path("out/ladder.json")
    path.write_text(change(path.read_text()))
    with pytest.raises(UserError, match=message):
        read_forecast(path, load_recipe("recipe.yaml", SETTINGS))


@pytest.mark.slow
def test_the_command_trains_the_missing_rung_and_plan_shows_the_forecast():
    expected = climb().as_json()
    shutil.rmtree(expected["rungs"][0]["run_dir"])
    command = pipeline_command("ladder", "recipe.yaml", *SETTINGS, "--output=out", "--json")
    done = run_command([sys.executable, *command[1:]])
    assert json.loads(done.stdout) == expected
    assert "5 of 6 runs are already done" in done.stderr
    planned = run_command(pipeline_command("plan", "recipe.yaml", *SETTINGS, "--ladder=out", "--json"))
    assert json.loads(planned.stdout)["forecast"] == expected["forecast"]


def test_a_ladder_that_began_with_narrow_heads_goes_on_with_them():
    settings = [*SETTINGS, "model.n_head=4"]
    new = make_ladder("recipe.yaml", settings, 0.25, "old")
    target = replace(new.target, least_heads=ladders.LEAST_HEADS)
    released = replace(new, target=target, rungs=choose_rungs(target, 0.25))
    assert [rung.shape.n_head for rung in released.rungs] != [rung.shape.n_head for rung in new.rungs]
    train(released.runs[-1].recipe.with_train(stop_at_step=1))
    assert make_ladder("recipe.yaml", settings, 0.25, "old").runs == released.runs
