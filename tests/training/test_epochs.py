"""A length in `train.epochs`."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from pipeline import UserError, load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.experiments.ladder import make_ladder
from pipeline.runs.branching import Origin
from pipeline.runs.epochs import with_length_for_corpus
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.sampler import Sampler
from pipeline.training.replay import read_step
from tests.runs_for_tests import curve, metrics, prose, train_here, write_masked_rows

pytestmark = pytest.mark.usefixtures("project")

# 640 bytes after a start token are 40 blocks, and so 5 steps.
FIVE_STEPS = "data.sources=short.txt", "data.validation=0", "eval.samples=0"


@pytest.fixture(autouse=True)
def short_text(project):
    Path("short.txt").write_text(prose()[:639] + ".")


def sampler_for(*overrides):
    recipe = load_recipe("recipe.yaml", overrides)
    corpus = prepare_corpus(recipe)
    return Sampler(with_length_for_corpus(recipe, corpus, Origin()), corpus)


def test_a_run_in_epochs_is_the_run_in_steps_through_a_stop_a_lost_folder_and_a_branch():
    train_here(*FIVE_STEPS, "train.steps=10", "run_dir=in-steps")
    two_epochs = *FIVE_STEPS, "train.epochs=2", "checkpoint.mirror=mirror"
    train_here(*two_epochs, "train.stop_at_step=4")
    with pytest.raises(UserError, match=r"different run: train.epochs was 2.0 and is now 3.0\. "):
        train_here(*FIVE_STEPS, "train.epochs=3")
    shutil.rmtree("run")
    assert train_here(*two_epochs).step == 10
    assert curve(keys=("loss", "lr")) == curve("in-steps", ("loss", "lr"))
    assert read_step(Path("run"), 10) == read_step(Path("in-steps"), 10)
    stored = load_recipe("run/recipe.yaml").train
    assert (stored.epochs, stored.steps) == (2, None)

    branch = *FIVE_STEPS, "run_dir=branch", "train.branch_from=run"
    with pytest.raises(UserError, match="would end at step 5"):
        train_here(*branch, "train.epochs=1")
    train_here(*branch, "train.epochs=2.5")
    assert metrics("branch")[-1]["step"] == 13


@pytest.mark.parametrize("kind", ["stream", "labelled rows"])
def test_each_block_is_read_once_in_an_epoch(kind):
    overrides = FIVE_STEPS if kind == "stream" else write_masked_rows()
    sampler = sampler_for(*overrides, "train.epochs=1", "train.batch_tokens=16")
    blocks = (len(sampler.corpus.sources[0].train) - 1) // 16
    read = Counter(place for step in range(1, sampler.timeline.last_step + 1) for place in sampler.places(step))
    assert len(read) == blocks and set(read.values()) == {1}


@pytest.mark.parametrize(("is_large", "tolerance"), [(False, 0.002), (True, 0.1)])
def test_an_epoch_is_of_what_is_selected(is_large, tolerance, monkeypatch):
    """Each document has 99 bytes, and every other one quotes a benchmark."""
    if is_large:
        monkeypatch.setattr("pipeline.ingest.rounds.WHOLE_BELOW_BYTES", 10_000)
        monkeypatch.setattr("pipeline.ingest.rounds.FIRST_ROUND_BYTES", 40_000)
    question = "who of us has seen how far an old red fox can run in one day "
    Path("benchmark.txt").write_text(question)
    texts = [((question if number % 2 else "") + prose(number, 40))[:98] + "." for number in range(2000)]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    overrides = "data.sources=rows.jsonl", "data.validation=0", "data.decontaminate=benchmark.txt", "train.epochs=0.5"
    sampler = sampler_for(*overrides)
    assert sampler.corpus.sources[0].rounds.is_last(0) != is_large
    assert sampler.timeline.tokens_after(0) == pytest.approx(50_000, rel=tolerance)


def test_plan_estimates_an_epoch_until_it_has_been_counted():
    recipe = load_recipe("recipe.yaml", [*FIVE_STEPS, "train.epochs=3"])
    estimated = make_plan(recipe, gpu="cpu")
    assert estimated.steps == 15 and "An epoch is 640 tokens" in estimated.assumptions[0]
    prepare_corpus(recipe)
    counted = make_plan(recipe, gpu="cpu")
    assert counted.steps == 15 and "An epoch" not in counted.assumptions[0]
    with pytest.raises(UserError, match="needs the size of"):
        make_plan(load_recipe("recipe.yaml", ["data.sources=[{hub: some/data}]", "train.epochs=1"]))


def test_epochs_are_refused_where_another_length_decides():
    with pytest.raises(UserError, match=r"stages replace train\.epochs"):
        load_recipe("recipe.yaml", ["stages=[{name: a, steps: 2}]", "train.epochs=1"])
    with pytest.raises(UserError, match=r"Give the same length as train\.tokens"):
        make_ladder("recipe.yaml", ["train.epochs=1"], 0.25, None)
    assert load_recipe("recipe.yaml", ["train.epochs=1", "train.steps=3"]).train.epochs is None
