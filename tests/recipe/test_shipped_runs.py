"""Each shipped recipe trains, cut down, on stand-ins for its datasets, and fits the launches that are named for it."""

import json
import math
import re
from pathlib import Path

import datasets
import pytest
from typer.testing import CliRunner

from pipeline import load_recipe, train
from pipeline.cli import app
from pipeline.cluster.plan import make_plan
from pipeline.recipe import dump_recipe
from pipeline.recipe.shipped import RECIPES, shipped
from tests.data.corpora import texts_in
from tests.recipe.dataset_stand_ins import LAYOUTS, write_stand_ins
from tests.runs_for_tests import metrics

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    write_stand_ins(folder)
    return folder


@pytest.fixture
def beside_the_stand_ins(stand_ins, monkeypatch):
    """With one cache, since most recipes read the same dataset."""
    monkeypatch.chdir(stand_ins)
    monkeypatch.setenv("PIPELINE_CACHE", str(stand_ins / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", stand_ins / "datasets-cache")


def cut_down(name, run_dir, validation=0.05):
    """It keeps its sources, their weights, its family, its optimizer and its stages."""
    whole = load_recipe(name)
    assert {source.hub for source in whole.data.sources} <= {None, *LAYOUTS}
    small = {"run_dir": str(run_dir), "trackers": [], "eval.samples": 0, "eval.max_tokens": 64}
    small |= {"train.batch_tokens": 128, "train.verify": False, "data.tokenizer": "bytes", "data.block_size": 8}
    small["model"] = {"n_layer": 4 if name == "smollm3-3b" else 1, "n_head": 2, "n_kv_head": None, "n_embd": 32}
    small |= {"model.n_inner": 16, "model.vocab_size": 320, "optimizer.warmup_steps": 1000}
    small["optimizer.base_width"] = whole.optimizer.base_width and 32  # or muP would scale up the first logits
    if whole.data.validation_sources:
        for key, sources in (("sources", whole.data.sources), ("validation", whole.data.validation)):
            for index, source in enumerate(sources):
                small[f"data.{key}.{index}.files"] = [url.removeprefix("hf://datasets/") for url in source.files]
    else:
        small["data.validation"] = validation
    for stage in whole.resolved_stages():
        cut = {"steps": 2, "block_size": 8 * stage.block_size // whole.data.block_size}
        small |= {f"stages.{stage.name}": cut} if stage.name else {"train.steps": 2}
    return load_recipe(name, small)


@pytest.mark.usefixtures("beside_the_stand_ins")
@pytest.mark.parametrize("name", shipped(RECIPES))
def test_a_shipped_recipe_trains_through_all_its_stages_on_its_own_sources(name, tmp_path):
    recipe = cut_down(name, tmp_path / "run")
    result = train(recipe)
    lines = metrics(result.run_dir)
    assert result.state == "finished"
    assert [line.get("stage") for line in lines[::2]] == [stage.name for stage in load_recipe(name).resolved_stages()]
    assert all(line["loss"] == pytest.approx(math.log(320), abs=0.3) for line in lines)
    assert math.isfinite(result.summary["val_loss"])
    published = {"smollm3-3b": 5e6, "olmo2-1b": 5e5, "smollm2-135m": 1e4, "olmoe-1b-7b": 1e4, "pythia-160m": 1e4}
    if name in published:
        config = json.loads((result.run_dir / "model/config.json").read_text())
        assert (config["rope_parameters"]["rope_theta"], config["vocab_size"]) == (published[name], 320)


def files_trained_on(name, folder):
    """By source."""
    (folder / "recipe.yaml").write_text(dump_recipe(cut_down(name, folder / "run", validation=0)))
    result = CliRunner().invoke(app, ["prepare", str(folder / "recipe.yaml"), "--json"], catch_exceptions=False)
    sources = json.loads(result.stdout)["sources"]
    return {each["name"]: {text.split()[0] for text in texts_in(each["train"]["path"])} for each in sources}


@pytest.mark.usefixtures("beside_the_stand_ins")
@pytest.mark.parametrize(
    ("name", "source", "dataset"),
    [
        ("olmo2-1b", "olmo-mix", "allenai/olmo-mix-1124"),
        ("olmoe-1b-7b", "olmoe-mix", "allenai/OLMoE-mix-0924"),
        ("smollm3-3b", "code", "bigcode/starcoderdata"),
    ],
)
def test_a_mix_with_a_folder_for_each_subset_gives_text_from_them_all(name, source, dataset, tmp_path):
    assert files_trained_on(name, tmp_path)[source] == set(LAYOUTS[dataset].files)


@pytest.mark.usefixtures("beside_the_stand_ins")
def test_olmo2s_anneal_reads_all_of_dolminos_maths_but_gsm8ks_test_set(tmp_path):
    maths = {file for file in LAYOUTS["allenai/dolmino-mix-1124"].files if file.startswith("data/math/")}
    assert files_trained_on("olmo2-1b", tmp_path)["math"] == maths - {"data/math/gsm8k/socratic/test/0.jsonl.zst"}


def test_olmo2s_anneal_has_the_proportions_on_dolminos_card():
    recipe = load_recipe("olmo2-1b")
    main, anneal = recipe.resolved_stages()
    percent = {recipe.trained_sources[name].config: 100 * weight for name, weight in anneal.weights.items()}
    on_the_card = {"dclm": 47.2, "flan": 16.6, "pes2o": 5.85, "wiki": 7.11, "stackexchange": 2.45, "math": 20.8}
    assert percent == pytest.approx(on_the_card)
    assert list(main.weights) == ["olmo-mix"]


def launches_in_commands():
    """The recipe, GPUs and launch of each command that trains a shipped recipe, in its comments or the manual."""
    pages = [*shipped(RECIPES).values(), ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    lines = [line for page in pages for line in page.read_text().splitlines()]
    for line in lines:
        command = re.search(r"pipeline (submit|train) ([\w.-]+)", line)
        if not command or command[2] not in shipped(RECIPES):
            continue
        options = dict(re.findall(r"--([\w-]+) ([\w=,]+)", line))
        if "nodes" in options:
            yield command[2], int(options["nodes"]) * int(options["gpus-per-node"]), options.get("launch", "ddp")
        elif "num_processes" in options:
            sequence = options.get("parallelism_config_sp_size")
            launch = f"sp={sequence}" if sequence else re.search(r"pipeline recipes (\S+) --path", line)[1]
            yield command[2], int(options["num_processes"]), launch


LAUNCHES = sorted({*launches_in_commands(), ("gpt-6.7b", 8, "zero3"), ("gpt-6.7b", 8, "fsdp")})


@pytest.mark.parametrize(("name", "gpus", "launch"), LAUNCHES)
def test_every_stage_fits_the_launch_that_is_named_for_its_recipe(name, gpus, launch):
    plan = make_plan(load_recipe(name), gpus, "h100", launch)
    assert plan.chosen.fits
    assert all(stage.fits for stage in plan.stages or ())


@pytest.mark.parametrize("name", sorted(shipped(RECIPES).keys() - {name for name, _, _ in LAUNCHES}))
def test_a_recipe_that_names_no_launch_fits_one_gpu(name, monkeypatch):
    monkeypatch.setattr("pipeline.listing.remote.list_files", lambda pattern: [(pattern, 10**9, 0)])
    assert make_plan(load_recipe(name), 1, "t4" if name == "mini" else "h100", "ddp").chosen.fits
