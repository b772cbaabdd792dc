"""`make gpu-check`, rehearsed on a CPU, so that a typo never costs GPU time."""

import json
import runpy
import sys
import tarfile
from pathlib import Path

import pytest

from tests.runs_for_tests import run_command

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"
GPU_CHECK = runpy.run_path(str(SCRIPT))
EXPECTED = {
    "figures": {"check.json": '"passed": true', "throughput.log": "| Trainer, tuned |", "profile.txt": "aten::"},
    "train": {"summary.json": '"fell_back": false', "eval.log": "erplexity"},
    "tests": {"tests.log": " passed"},
    "engines": {"engines.log": "test_check_passes_on_every_gpu"},
    "fp8": {"fp8.json": '"precision": "fp8"'},
    "memory": {"memory.log": "| single x 1 |"},
}


def archive(part):
    with tarfile.open(f"found/{part}.tar.gz") as files:
        return {Path(each.name).name: files.extractfile(each).read().decode() for each in files if each.isfile()}


@pytest.mark.slow
@pytest.mark.parametrize("part", GPU_CHECK["parts"](False))
def test_each_part_runs_end_to_end_and_writes_one_archive(part, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling is tested elsewhere, and takes minutes
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # with our --basetemp, the inner pytest would empty it
    Path("lacking").mkdir()
    for package in ("wcmatch", "bracex"):  # which a GPU machine may not have
        Path(f"lacking/{package}.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(Path("lacking").resolve()), prepend=":")
    done = run_command([sys.executable, SCRIPT, "found", part, "--rehearse"], check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in Path("found").iterdir()] == [f"{part}.tar.gz"]
    for name, words in EXPECTED[part].items():
        assert words in archive(part)[name]


def test_a_part_goes_on_after_a_step_fails_or_overruns_and_keeps_the_callers_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/opt/wheels")
    Path("found").mkdir()
    step = GPU_CHECK["Step"]
    steps = [step("a", ["-c", "1 / 0"]), step("b", ["-c", "import time; time.sleep(600)"], 0.2)]
    assert not GPU_CHECK["run_part"](
        "p", [*steps, step("c", ["-c", "import sys; print(sys.path)"])], Path("found").resolve()
    )
    outcomes = [each["outcome"] for each in json.loads(archive("p")["steps.json"]).values()]
    assert outcomes == ["failed", "out of time", "ok"] and "/opt/wheels" in archive("p")["c.log"]


def test_the_real_parts_name_recipes_that_load():
    from pipeline import load_recipe

    [train] = [step.arguments for step in GPU_CHECK["parts"](False)["train"] if step.name == "train"]
    assert load_recipe(train[3], train[4:]).batch_blocks == 64
