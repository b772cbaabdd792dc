"""Commands on a run that is training, which removes a checkpoint at the worst moment for them."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pipeline import UserError, evaluate
from pipeline.evaluation.checkpoints import evaluate_each
from pipeline.runs.checkpoints import format
from pipeline.training import export
from pipeline.training.export import export_checkpoint
from pipeline.training.worst_blocks import worst_blocks
from tests.runs_for_tests import train_here

# Where a reader may be when the run moves on.
MOMENTS = [(format, "read_versioned"), (format, "TensorFile"), (format, "file_checksum")]


@pytest.fixture
def moves_on(project, monkeypatch):
    """The run has steps 2 and 4. At the first call of the function given, it saves 6 and 8, and removes the others."""
    train_here("train.stop_at_step=8", "checkpoint={every_steps: 2, keep: 4}", "eval.samples=0")
    Path("later").mkdir()
    for step in (6, 8):
        shutil.move(f"run/checkpoints/step-{step}", "later")

    def at(module, name):
        function = getattr(module, name)

        def racing(*arguments):
            for checkpoint in list(Path("later").iterdir()):
                shutil.move(checkpoint, "run/checkpoints")
                shutil.rmtree(f"run/checkpoints/step-{int(checkpoint.name[5:]) - 4}")
            return function(*arguments)

        monkeypatch.setattr(module, name, racing)

    return at


@pytest.mark.parametrize("average", [1, 2])
@pytest.mark.parametrize("moment", MOMENTS, ids=lambda moment: moment[1])
def test_export_takes_the_checkpoint_that_has_replaced_the_one_it_found(moves_on, moment, average, capsys):
    moves_on(*moment)
    assert export_checkpoint("run", Path("out"), average).manifest.state.step == 8
    assert "damaged" not in capsys.readouterr().err


def test_a_checkpoint_that_goes_once_it_is_verified_is_still_exported(moves_on):
    export_checkpoint("run", Path("before"), 2)
    moves_on(export, "summarize")
    assert export_checkpoint("run", Path("out"), 2).manifest.state.step == 4
    found, expected = (load_file(f"{name}/model.safetensors") for name in ("out", "before"))
    assert not Path("run/checkpoints/step-4").exists() and all(found[key].equal(expected[key]) for key in expected)


def test_eval_names_the_step_that_it_scored(moves_on):
    moves_on(format, "file_checksum")
    result = evaluate("run", "corpus.txt")
    assert result.model == "run at step 8" and result.loss == evaluate("run/checkpoints/step-8", "corpus.txt").loss


def test_scores_are_recorded_for_the_step_that_was_loaded(moves_on):
    from pipeline.evaluation import checkpoints

    moves_on(checkpoints, "asdict")
    assert [line["step"] for line in evaluate_each("run", ["corpus.txt"], all_checkpoints=True)] == [2]


def test_the_worst_blocks_are_scored_by_a_checkpoint_that_is_still_there(moves_on):
    moves_on(format, "TensorFile")
    assert worst_blocks(Path("run"), 3, 1)[0][0].checkpoint_step == 6


def test_a_checkpoint_that_is_named_and_has_gone_is_not_called_damaged(moves_on):
    moves_on(format, "file_checksum")
    with pytest.raises(UserError, match=r"no checkpoint at .*step-4\. That run has kept step-8, step-6"):
        export_checkpoint("run/checkpoints/step-4", Path("out"))
