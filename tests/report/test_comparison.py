import json
import random
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from pipeline.cli import app
from pipeline.report.comparison import Figure, p_value
from pipeline.report.runs import compare_runs, write_report
from tests.report.test_runs import MARKUP, traces


@pytest.fixture
def finished(make_run):
    """A run for each loss, with seeds from 0. None is a run that diverged."""

    def make(lr, losses, line=lambda loss: {}, **options):
        for seed, loss in enumerate(losses):
            changes = {5: {"val_loss": 4.0 + seed} | line(4.0), 10: {"val_loss": loss} | line(loss)}
            folder = make_run(f"{lr}-{seed}", changes=changes, overrides={"optimizer.lr": lr, "seed": seed}, **options)
            folder.write_status(*(("finished", 10) if loss else ("failed", 10, "", "", True)))
        return [f"{lr}-{seed}" for seed in range(len(losses))]

    return make


def evaluated(loss):
    tasks = {"quiz": {"examples": 4, "acc": 0.5, "acc_norm": 1 / loss, "stderr": 0.1}}
    return {"val_sources": {"books": loss - 1, "code": loss + 1}, "tasks": tasks}


def report(*arguments):
    return CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False).stdout


@pytest.mark.parametrize(("counts", "t"), [((2, 2), 4.3027), ((2, 3), 3.1824), ((3, 3), 2.7764), ((4, 5), 2.3646)])
def test_the_published_critical_values_of_t_give_five_percent(counts, t):
    gap = t * (1 / counts[0] + 1 / counts[1]) ** 0.5
    assert p_value(Figure(0, 1), counts[0], Figure(gap, 1), counts[1]) == pytest.approx(0.05, abs=1e-5)


@pytest.mark.parametrize(("arms", "seeds"), [(2, 2), (5, 3)])
def test_settings_that_are_equally_good_seldom_have_a_clear_winner(arms, seeds):
    draws, wins = random.Random(0), 0
    for _ in range(1000):
        figures = [Figure.of([draws.gauss(3, 0.01) for _ in range(seeds)]) for _ in range(arms)]
        best, second, *_ = sorted(figures, key=lambda figure: figure.mean)
        wins += p_value(best, seeds, second, seeds) < 0.05
    assert wins < 71  # 5%, and three standard errors


@pytest.mark.parametrize(
    ("first", "second", "decisive", "note"),
    [
        ([2.0, 2.01], [2.5, 2.51], True, "clear of the seeds' noise"),
        ([2.0, 2.4], [2.1, 2.5], False, "within the seeds' noise"),
        ([2.0, 2.0], [2.0, 2.0], False, "within the seeds' noise"),
        ([2.0], [3.0], False, "one seed can't show"),
        ([2.0, 2.1], [None, None], True, "never diverged"),
        ([2.0, 2.1], [1.0, None], False, "never diverged"),
        ([None], [None], False, "every setting diverged"),
    ],
)
def test_the_verdict(finished, first, second, decisive, note):
    comparison = compare_runs(finished(0.1, first) + finished(0.2, second))
    assert (comparison.decisive, comparison.ranked[0].settings) == (decisive, {"optimizer.lr": 0.1})
    assert note in comparison.notes[0]


@pytest.mark.parametrize(("key", "note"), [("data.tokenizer", "tokenizers differ"), ("data.sources", "the same text")])
def test_losses_that_do_not_compare_get_no_verdict(finished, key, note):
    runs = finished(0.1, [2.0, 2.01]) + finished(0.2, [2.5, 2.51])
    for record in (Path(run, "run.json") for run in runs):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"identity": {key: record.parent.name[:3]}}))
    comparison = compare_runs(runs)
    assert not comparison.decisive and note in comparison.notes[0]


def test_seeds_are_averaged_at_a_step_that_all_have_reached(finished, make_run):
    make_run("behind", steps=7, changes={5: {"val_loss": 6.0}}, overrides={"optimizer.lr": 0.1, "seed": 9})
    [group] = compare_runs([*finished(0.1, [2.0, 2.2]), "behind"]).groups
    assert (group.step, group.loss, group.state) == (5, Figure(5.0, 1.0), "1 unfinished")


def test_a_repeat_with_the_same_seed_is_not_another_seed(make_run):
    make_run("a")
    make_run("b", overrides={"train.micro_batch_size": 2})
    make_run("c", overrides={"train.micro_batch_size": 4, "seed": 1})
    assert [[run.name for run in group.runs] for group in compare_runs("abc").groups] == [["a", "c"], ["b"]]


def test_a_group_is_named_by_what_sets_it_apart_and_the_table_lists_the_rest(finished, make_run):
    for seed in (0, 1):
        llama = {"model.architecture": "llama", "model.n_kv_head": 2, "train.steps": 9, "optimizer.lr": 0.1}
        make_run(f"llama-{seed}", overrides=llama | {"seed": seed})
    text = report(*finished(0.1, [2.0, 2.1]), *finished(0.2, [3.0, 3.1]), "llama-0", "llama-1", "--table")
    assert "\nmodel.architecture=llama optimizer.lr=0.1 " in text
    assert "Other settings that differ: model.n_kv_head, model.activation_function, train.steps." in text


def test_a_branch_has_its_first_validation_after_those_that_it_inherited(make_run):
    losses = {step: {"val_loss": loss} for step, loss in {3: 5.0, 6: 4.0, 10: 3.0}.items()}
    make_run("branch", changes=losses, events=[{"event": "validation", "step": 6, "val_loss": 4.5}])
    write_report(["branch"], "report.html")
    assert traces("loss-tokens")["branch: validation loss"] == [(300, 5), (600, 4.5), (1000, 3)]


def test_the_table_and_the_json_have_each_validation_set_and_task(finished):
    runs = finished(0.2, [4.0, 4.0], evaluated) + finished(0.1, [2.0, 2.5], evaluated)
    title, best = (" ".join(line.split()) for line in report(*runs, "--table").splitlines()[:2])
    assert title == "state seeds step val_loss bits/byte val_loss/books val_loss/code quiz acc_norm"
    assert best == "optimizer.lr=0.1 finished 2 10 2.2500 ± 0.3536 \u2013 1.2500 ± 0.3536 3.2500 ± 0.3536 45.0% ± 7.1%"
    result = json.loads(report(*runs, "--json"))
    group = result["groups"][0]
    assert (group["runs"], group["mean"], group["val_sources"]["code"]["mean"]) == (["0.1-0", "0.1-1"], 2.25, 3.25)
    assert result["runs"][0]["tasks"] == {"quiz": {"acc": 0.5, "acc_norm": 0.25}}
    assert not Path("report.html").exists()


def test_seeds_are_drawn_as_their_mean_in_a_band_without_one_that_diverged(finished):
    write_report(finished(0.1, [1.0, 2.0, 3.0, None], lambda loss: evaluated(loss or 1)), "report.html")
    name = "0.1-0 and 3 more"
    assert traces("loss-validation") == {
        f"{name}: validation loss": [(500, 5), (1000, 2)],
        f"{name}: validation loss band": [(500, 4), (1000, 1), (1000, 3), (500, 6)],
    }
    assert traces("task-acc_norm-1")[f"{name}: quiz acc_norm"] == [(500, 0.25), (1000, 0.611111)]


@pytest.mark.slow
def test_a_browser_shows_groups_spikes_samples_and_notes(finished, browser):
    events = [
        {"event": "spike", "step": 4, "loss": 9.5, "grad_norm": None, "action": "skip", "sources": {MARKUP: [3, 8]}},
        {"event": "rollback", "step": 6, "to_step": 2},
        *({"event": "sample", "step": step, "prompt": "a", "text": f"{step}\n\n\n\nb"} for step in (5, 10)),
    ]
    runs = finished(0.3, [None, None]) + finished(0.2, [3.0], events=events) + finished(0.1, [2.0, 2.1], evaluated)
    recipe = Path("0.2-0/recipe.yaml")
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"notes": MARKUP, "tags": ["baseline"]}))
    write_report(runs, "report.html")
    page = browser(
        "report.html",
        """
        const drawn = () => all("#lr .scatterlayer .trace").length;
        const before = drawn();
        all(".shows-run")[2].click();
        return {
          ranking: rows("#ranking").map((row) => row.slice(0, 3)), drawn: [before, drawn()],
          spikes: rows("#spikes"), notes: texts(".described bdi"), elements: all("img, b").length,
          samples: all(".sample").filter((sample) => sample.checkVisibility()).map((sample) => sample.textContent),
          dots: all("#by-seed .point").length,
        };
        """,
    )
    assert page == {
        "ranking": [
            ["optimizer.lr=0.1", "finished", "2"],
            ["0.2-0", "finished", "1"],
            ["optimizer.lr=0.3", "diverged", "2"],
        ],
        "drawn": [2, 3],
        "spikes": [
            ["0.2-0", "4", "9.500", "\u2013", "skip", f"{MARKUP}: 3, 8"],
            ["0.2-0", "6", "\u2013", "\u2013", "rolled back to step 2", ""],
        ],
        "notes": [MARKUP, "baseline"],
        "elements": 0,
        "samples": ["a10\n\nb"],
        "dots": 3,
    }


def test_a_run_from_before_a_key_existed_is_a_seed_of_that_keys_default(finished):
    runs = finished(0.001, [3.0, 3.1])
    recipe = yaml.safe_load((path := Path(runs[0], "recipe.yaml")).read_text())
    del recipe["model"]["init"], recipe["eval"]["subset"]
    path.write_text(yaml.safe_dump(recipe))
    assert [len(group.runs) for group in compare_runs(runs).groups] == [2]
