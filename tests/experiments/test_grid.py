from pathlib import Path

import pytest

from pipeline import UserError, load_recipe
from pipeline.experiments.grid import make_grid
from pipeline.experiments.sweep import sweep


def grid(*vary, seeds=1, overrides=()):
    return make_grid("tiny", overrides, vary, seeds, "out")


def test_every_combination_gets_every_seed_and_the_first_seeds_come_first():
    runs = grid("optimizer.lr=1e-3, 3e-3", "model.n_layer=1,2", seeds=2, overrides=["seed=5"]).runs
    found = [(run.recipe.seed, run.recipe.optimizer.lr, run.recipe.model.n_layer) for run in runs]
    assert found == [(seed, lr, layers) for seed in (5, 6) for lr in (1e-3, 3e-3) for layers in (1, 2)]
    assert runs[0].folder.path == Path("out/runs/model.n_layer=1,optimizer.lr=0.001,seed=5")
    runs[0].write_recipe()
    assert load_recipe(runs[0].recipe_file) == runs[0].recipe


def test_a_run_keeps_its_folder_however_its_values_are_spelled_and_ordered():
    [one], [other] = (
        grid("optimizer.lr=1e-3", "train.steps=1K").runs,
        grid("train.steps=1000", "optimizer.lr=.001").runs,
    )
    assert one == other


@pytest.mark.parametrize(
    ("vary", "values"),
    [
        ("optimizer.betas=[0.9,0.95],[0.8, 0.99]", [[0.9, 0.95], [0.8, 0.99]]),
        ("model={n_layer: 1, n_embd: 64},{n_layer: 2}", ["{n_layer: 1, n_embd: 64}", "{n_layer: 2}"]),
        ("data.sources.0.name='a,b',it's,../$X,../$x", ["a,b", "it's", "../$X", "../$x"]),
        ("optimizer.warmup_steps=null,0", [None, 0]),
    ],
)
def test_values_may_hold_commas_and_each_gets_a_plain_folder_of_its_own(vary, values):
    made = grid(vary)
    assert [value for arm in made.arms for value in arm.settings.values()] == values
    assert len({run.name.lower() for run in made.runs}) == len(values)
    assert {run.folder.path.parent for run in made.runs} == {Path("out/runs")}


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["optimizer.lr"], "should be KEY=A,B"),
        (["optimizer.lr=1,,2"], "no value left out"),
        (["optimizer.lrr=1,2"], "Did you mean optimizer.lr"),
        (["model.n_embd=64,66"], r"not divisible.*with model.n_embd=66"),
        (["optimizer.lr=1e-3,0.001"], "make the same recipe"),
        (["optimizer.lr=1", "optimizer.lr=2"], "twice"),
        (["seed=1,2"], "Use --seeds"),
        (["data.validation=0,0.1"], "Hold some data out"),
        ([f"{key}=1,2,3,4,5,6,7,8,9,10" for key in "abcdefghi"], "1,000,000,000 runs"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(vary, message):
    with pytest.raises(UserError, match=message):
        sweep("tiny", vary=vary, output="out")
    assert not Path("out").exists()


def test_arms_have_short_names_that_show_what_differs():
    sources = ["data.sources=[web/, texts/plays.txt]"]
    assert [arm.name for arm in grid("data.sources.plays.max_tokens=1K,2K", overrides=sources).arms] == [
        "plays.max_tokens=1000",
        "plays.max_tokens=2000",
    ]
    mixture = "[{files: /datasets/the/whole/web/, weight: 9}, {files: /datasets/old/plays.txt, weight: %s}]"
    assert [arm.name for arm in grid(f"data.sources={mixture % 1},{mixture % 2.5}").arms] == [
        "data.sources=…1",
        "data.sources=…2.5",
    ]
    names = [arm.name for arm in grid(f"notes=a{'x' * 99}a,a{'x' * 99}b", "optimizer.lr=1,2").arms]
    assert len(set(names)) == 4 and max(map(len, names)) < 60
