import json
import os
import sys
import tomllib
from pathlib import Path

import pytest

from tests.runs_for_tests import metrics, pipeline_command, run_command

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["train", "tiny", "optimizer.rl=1"], 2)])
def test_help_and_recipe_errors_do_not_wait_for_torch(arguments, code):
    done = run_command([sys.executable, "-X", "importtime", "-m", "pipeline", *arguments], check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code and "typer" in imported and not imported & {"torch", "transformers"}


def test_a_mistake_is_one_line_on_stderr():
    done = run_command(pipeline_command("train", "gpt2-smal"), check=False)
    message = "error: gpt2-smal is neither a file nor a shipped name. Did you mean gpt2-small?\n"
    assert (done.returncode, done.stdout, done.stderr) == (2, "", message)


def test_recipes_lists_and_prints_what_is_shipped():
    listing = run_command(pipeline_command("recipes")).stdout
    assert all(
        f"  {path.stem} " in listing for folder in ("recipes", "launch") for path in (ROOT / folder).glob("*.yaml")
    )
    assert run_command(pipeline_command("recipes", "zero3")).stdout == (ROOT / "launch/zero3.yaml").read_text()
    assert "optimizer" in json.loads(run_command(pipeline_command("recipes", "--schema")).stdout)["properties"]


@pytest.mark.slow
def test_a_wheel_installed_elsewhere_finds_its_files_and_trains(project):
    run_command([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", str(ROOT)])
    [wheel] = Path("dist").glob("*.whl")
    run_command([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", str(wheel)])
    environment = os.environ | {"PYTHONPATH": str(project / "site")}

    def installed(*arguments):
        return run_command([sys.executable, "site/bin/pipeline", *arguments], env=environment)

    assert Path(installed("recipes", "zero2", "--path").stdout.strip()).is_relative_to(project / "site")
    done = installed("train", "shakespeare", "data.sources=corpus.txt", "train.steps=3")
    assert len(metrics("runs/shakespeare")) == 3
    assert "before training" in done.stdout and "pipeline generate runs/shakespeare" in done.stdout
    assert "step 3/3  loss" in done.stderr and "tokens/s" in done.stderr and "\x1b" not in done.stderr
    installed("report", "runs/shakespeare", "--output", "report.html")
    assert "shakespeare" in Path("report.html").read_text()
    assert "#SBATCH" in installed("submit", "recipe.yaml", "--dry-run").stdout


def test_a_flag_in_place_of_an_override_is_told_the_form():
    done = run_command(pipeline_command("train", "tiny", "--steps", "3"), check=False)
    assert done.returncode == 2 and "Write dotted.key=value" in done.stderr


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert run_command(pipeline_command("--version")).stdout == f"{version}\n"


@pytest.mark.slow
def test_a_file_that_a_callback_leaves_open_is_written_at_exit(project):
    Path("mine.py").write_text(
        "from pipeline import Callback\n\n"
        "class Notes(Callback):\n"
        "    def on_start(self, run):\n"
        "        self.me, self.file = self, open('notes.txt', 'w')\n"
        "        self.file.write('began')\n"
    )
    run_command(pipeline_command("train", "recipe.yaml", "train.steps=1", "callbacks=mine:Notes"))
    assert Path("notes.txt").read_text() == "began"
