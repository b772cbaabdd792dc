import json
from pathlib import Path

import pytest

from pipeline import UserError, evaluate
from pipeline.evaluation import inputs
from pipeline.evaluation.tasks import evaluate_tasks
from pipeline.runs.journal import read_lines
from tests.runs_for_tests import prose, train_here


@pytest.fixture(autouse=True)
def held_out():
    Path("texts").mkdir()
    for seed, name in enumerate("ab", 1):
        Path(f"texts/{name}.txt").write_text(prose(seed, 20))
    Path("cloze.jsonl").write_text('{"text": "the cat"}\n{"text": "a dog"}\n')


def test_every_checkpoint_is_loaded_once_and_its_scores_are_kept_in_the_run(project, command, monkeypatch):
    train_here("train.steps=4", "checkpoint={every_steps: 2, keep: 2}")
    loaded, load_model = [], inputs.load_model
    monkeypatch.setattr(inputs, "load_model", lambda name: loaded.append(Path(name).name) or load_model(name))
    printed = command("eval", "run", "texts", "--task", "cloze.jsonl", "--all-checkpoints", "--per-file")
    assert loaded == ["step-2", "step-4"]
    assert [row.split()[:2] for row in printed.splitlines()[1:5]] == [[f"texts/{n}.txt", s] for n in "ab" for s in "24"]

    command("eval", "run", "corpus.txt", "--per-file")  # adds to the last step's line
    lines = list(read_lines(Path("run/evaluations.jsonl")))
    assert [(line["step"], line["tokens"], len(line["files"])) for line in lines] == [(2, 256, 2), (4, 512, 3)]
    for line in lines:
        checkpoint = f"run/checkpoints/step-{line['step']}"
        assert line["tasks"] == evaluate_tasks(checkpoint, "cloze.jsonl").tasks
        for name, figures in line["files"].items():
            assert figures["loss"] == pytest.approx(evaluate(checkpoint, name).loss)
    assert len({figures["fingerprint"] for line in lines for figures in line["files"].values()}) == 3


def test_any_model_is_scored_by_file_but_only_a_run_has_checkpoints(byte_model, command):
    [line] = json.loads(command("eval", byte_model, "texts", "--per-file", "--json"))["evaluations"]
    assert (line["step"], list(line["files"])) == (None, ["texts/a.txt", "texts/b.txt"])
    with pytest.raises(UserError, match="needs a run folder"):
        command("eval", byte_model, "texts", "--all-checkpoints")
