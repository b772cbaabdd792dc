"""The best checkpoint, exports, samples, tasks, lineage and the mirror."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from typer.testing import CliRunner

from pipeline import Callback, UserError, load_recipe
from pipeline.cli import app
from pipeline.cluster.plan import make_plan
from pipeline.evaluation.tasks import evaluate_tasks
from pipeline.model.loading import load_model
from pipeline.runs.checkpoints.format import Checkpoint, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.training.export import export_checkpoint
from tests.runs_for_tests import curve, events, metrics, prose, train_here

pytestmark = pytest.mark.usefixtures("project")


class Forget(Callback):
    def on_step_end(self, run):
        if run.step > 9:
            run.model.transformer.wte.weight.data.mul_(0.7)


def test_the_best_step_is_kept_over_restarts_and_named_wherever_a_model_is():
    overrides = "checkpoint={keep_best: true, keep: 1}", "eval.every_steps=3"
    train_here(*overrides, "train.stop_at_step=13", callbacks=[Forget()])
    summary = train_here(*overrides, callbacks=[Forget()]).summary
    assert min(curve(keys=["val_loss"]).items(), key=lambda item: item[1])[0][0] == summary["best"]["step"] == 9
    assert saved_steps(RunFolder(Path("run"))) == [20, 9]
    best = Checkpoint(Path("run/checkpoints/step-9")).reader().weights("transformer.wte.weight")
    assert "Exported step 9" in CliRunner().invoke(app, ["export", "run:best", "best"]).stdout
    assert all(torch.equal(load_model(name).model.lm_head.weight, best) for name in ("run:best", "best"))
    assert f"{summary['best']['val_loss']:.4f}" in Path("best/README.md").read_text()
    train_here("run_dir=branch", "train.branch_from=run:best", "train.stop_at_step=10")
    assert events("start", "branch")[0]["step"] == 9
    averaged = CliRunner().invoke(app, ["export", "run", "mean", "--average", "2"], catch_exceptions=False)
    assert "the mean of 2 checkpoints up to step 20" in averaged.stdout
    with pytest.raises(UserError, match="already there"):
        export_checkpoint("run", Path("best"))


def test_a_best_step_that_was_not_kept_names_the_key():
    train_here(callbacks=[Forget()])
    with pytest.raises(UserError, match=r"at step 10, which wasn't kept\. checkpoint\.keep_best"):
        load_model("run:best")


def test_a_released_checkpoint_exports():
    shutil.copytree(Path(__file__).parents[1] / "formats/1/run", "old")
    export_checkpoint("old", Path("model"))
    stored = load_file("old/checkpoints/step-5/shard-00000.safetensors")
    assert all(torch.equal(w, stored[f"weights/{name}"]) for name, w in load_file("model/model.safetensors").items())


def test_each_validation_has_samples_with_seeds_of_their_own_unless_turned_off():
    Path("corpus.txt").write_text("a" * 3000)  # so that all prompts are the same
    summary = train_here("optimizer.lr=1e-9", "eval.sample_tokens=8", "data.validation=0").summary
    assert [event["step"] for event in events("sample")] == [10] * 3 + [20] * 3
    assert len({sample["text"] for sample in summary["samples"]}) == 3
    quiet = "run_dir=quiet", "eval.samples=0", "data.validation=0"
    assert CliRunner().invoke(app, ["train", "recipe.yaml", *quiet]).exit_code == 0
    assert not events("sample", "quiet")


@pytest.mark.parametrize("masked", [False, True])
def test_tasks_during_training_have_the_scores_that_eval_gives(masked):
    rows = [{"text": prose(seed, words=3)} for seed in range(12)]
    Path("last-word.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = train_here("eval.tasks=last-word.jsonl", f"model.mask_documents={masked}").summary
    assert summary["tasks"]["last-word"] == pytest.approx(evaluate_tasks("run", ["last-word.jsonl"]).tasks["last-word"])
    assert [line["step"] for line in metrics() if "tasks" in line] == [10, 20]
    assert "| last-word | 12 | acc {acc:.1%}, perplexity ".format(**summary["tasks"]["last-word"]) in (
        Path("run/model/README.md").read_text()
    )


def test_continued_pretraining_shows_each_validation_set_before_and_after(reference):
    Path("digits.txt").write_text("".join(str(n**3) for n in range(400)))
    Path("more-digits.txt").write_text("".join(str(n**5) for n in range(900, 914)))
    Path("prose.txt").write_text(prose(seed=5, words=100))
    data = "data.sources=digits.txt", "data.validation=[more-digits.txt, prose.txt]", "license=mit"
    data += (f"data.cache_dir={reference.parent / 'cache'}",)
    command = ["train", "recipe.yaml", f"model.init_from={reference / 'model'}", *data]
    said = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    sets, card = json.loads(Path("run/summary.json").read_text())["validation"], ModelCard.load("run/model/README.md")
    assert (
        sets["prose"]["after"] > sets["prose"]["before"]
        and sets["more-digits"]["after"] < sets["more-digits"]["before"]
    )
    assert "| prose | {before:.4f} | {after:.4f} |".format(**sets["prose"]) in card.text and card.data.license == "mit"
    assert "prose: loss {before:.4f} before, {after:.4f} after, which is worse".format(**sets["prose"]) in said


def test_the_card_accounts_for_the_whole_lineage():
    Path("other.txt").write_text(prose(seed=1))
    train_here("run_dir=parent", "train.steps=40")
    branch = (
        "train.branch_from=parent",
        "train.steps=60",
        "data.sources=[{files: corpus.txt, weight: 1}, {files: other.txt, weight: 3}]",
    )
    assert make_plan(load_recipe("recipe.yaml", branch)).tokens == 20 * 128
    train_here(*branch, "train.stop_at_step=41")
    shutil.rmtree("parent")
    train_here(*branch)
    card = Path("run/model/README.md").read_text()
    assert "| corpus | 75.0% |" in card and "| other | 25.0% |" in card
    assert "| parent | 1 to 40 | corpus 100% |" in card and "| run | 41 to 60 | corpus 25%, other 75% |" in card


def test_a_branch_warns_of_a_jump_in_the_learning_rate_and_can_ramp_from_its_parents(capsys):
    train_here("run_dir=parent")
    branch = "train.branch_from=parent", "train.steps=40", "optimizer.schedule=wsd", "optimizer.min_lr_fraction=0"
    train_here(*branch, "run_dir=jumps", "train.stop_at_step=21")
    assert "jumps from 5.00e-04 to 5.00e-03 at step 21" in capsys.readouterr().err
    train_here(*branch, "run_dir=warms", "optimizer.branch_ramp_steps=9", "train.stop_at_step=23")
    train_here(*branch, "run_dir=warms", "optimizer.branch_ramp_steps=9")
    train_here(*branch, "run_dir=cools", "optimizer.branch_ramp_steps=20")
    assert "jumps" not in capsys.readouterr().err
    assert [line["lr"] for line in metrics("warms")[19:30]] == pytest.approx([5e-4 * min(n, 10) for n in range(1, 12)])
    assert [line["lr"] for line in metrics("cools")[19:]] == pytest.approx([5e-4 * n / 20 for n in range(20, -1, -1)])


def test_after_the_machine_is_lost_the_same_command_resumes_from_the_mirror(reference, project):
    mirror = f"checkpoint.mirror=file://{project}/far"
    train_here(mirror, "train.stop_at_step=8")
    shutil.rmtree("run")
    with pytest.raises(UserError, match="holds a different run: seed was 0"):
        train_here(mirror, "seed=1")
    train_here(mirror)
    assert [event["step"] for event in events("start")] == [0, 8] and curve() == curve(reference)
    assert Path("far/model/model.safetensors").read_bytes() == (reference / "model/model.safetensors").read_bytes()
    shutil.rmtree("run")
    assert train_here(mirror).reason == "already finished"
