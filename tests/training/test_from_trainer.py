"""Branches from checkpoints that transformers' own Trainer wrote. Its next update says what is right."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from transformers import AutoModelForCausalLM

from pipeline import UserError
from pipeline.training.replay import read_step
from tests.runs_for_tests import curve, metrics, train_here
from tests.training.published import IDS_OF_ONE_BLOCK, leave_model_out_of_recipe, train_with_trainer

AS_TRAINER = (
    "optimizer={lr: 1e-2, betas: [0.9, 0.999], eps: 1e-5, weight_decay: 0.3, clip: 1}",
    "optimizer={schedule: wsd, decay_fraction: 0, warmup_steps: 0}",
    "data={sources: [{files: ids.jsonl, format: tokens}], validation: 0}",
    "train={batch_tokens: 16, steps: 3, verify: false}",
    "eval.samples=0",
)


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Trainer's output_dir for each family, with checkpoints 2 and 3."""
    folder = tmp_path_factory.mktemp("trainer")
    for kind in ("gpt2", "qwen2_moe", "ernie4_5_moe"):
        train_with_trainer(kind, folder / kind)
    return folder


@pytest.fixture(autouse=True)
def own_copy(project, outputs):
    leave_model_out_of_recipe()
    shutil.copytree(outputs / "gpt2", "out")
    Path("ids.jsonl").write_text(json.dumps({"input_ids": IDS_OF_ONE_BLOCK}) + "\n")


def assert_same_weights(ours, theirs):
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2_moe", "ernie4_5_moe"])
def test_the_next_update_is_trainers(kind, outputs, capsys):
    result = train_here(f"train.branch_from={outputs / kind}/checkpoint-2", *AS_TRAINER)
    assert_same_weights("run/model", outputs / kind / "checkpoint-3")
    assert [(line["step"], line["tokens"]) for line in metrics()] == [(3, 48)] and result.summary["steps"] == 3
    said = capsys.readouterr().err
    assert "place in the data is unknown" in said and "warning" not in said


def test_so_it_is_on_a_cosine_with_the_override_that_the_launch_gives(capsys):
    train_with_trainer("gpt2", "cosine", schedule="cosine")
    recipe = "train.branch_from=cosine/checkpoint-2", *AS_TRAINER, "optimizer={schedule: cosine, min_lr_fraction: 0}"
    train_here(*recipe, "run_dir=ahead")
    assert "differ from Trainer's: optimizer.schedule_lags=true" in capsys.readouterr().err
    train_here(*recipe, "optimizer.schedule_lags=true")
    assert_same_weights("run/model", "cosine/checkpoint-3")


def test_a_branch_reads_from_the_beginning_resumes_without_trainers_files_and_can_be_branched_from(capsys):
    branch = "train={branch_from: out/checkpoint-2, steps: 6}", "eval.samples=0", "checkpoint.keep_steps=[4]"
    train_here(*branch, "run_dir=unbroken")
    said = capsys.readouterr().err
    assert (
        "'optimizer.betas=[0.9,0.999]' optimizer.eps=1e-05 optimizer.weight_decay=0.3" in said
        and "would have been 1.00e-02" in said
    )
    train_here(*branch, "train.stop_at_step=1")  # which takes no step
    train_here(*branch, "train.stop_at_step=4")
    train_here("model.init_from=out/checkpoint-2", "run_dir=new", "train.steps=1", "eval.samples=0")
    assert read_step(Path("run"), 3) == read_step(Path("new"), 1)
    shutil.rmtree("out")
    train_here(*branch)
    assert curve() == curve("unbroken")
    Path("recipe.yaml").write_text(Path("run/recipe.yaml").read_text())
    train_here("run_dir=child", "train.branch_from=run/checkpoints/step-4")
    assert curve("child", ["loss"]) == curve("run", ["loss"])


def test_other_betas_leave_the_corrected_moments_as_they_were():
    train_here(
        "train.branch_from=out/checkpoint-2", *AS_TRAINER, "optimizer.betas=[0.5,0.5]", "checkpoint.keep_steps=[2]"
    )
    ours = load_file("run/checkpoints/step-2/shard-00000.safetensors")["exp_avg_sq/transformer.wte.weight"]
    theirs = torch.load("out/checkpoint-2/optimizer.pt")["state"][0]["exp_avg_sq"]
    torch.testing.assert_close(ours / (1 - 0.5**2), theirs / (1 - 0.999**2))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_of_fsdp_is_read_once_it_is_gathered_as_the_refusal_says():
    folder = Path("out/checkpoint-2")
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (2, 1)]
    optimizer = torch.optim.AdamW(groups)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder / "optimizer_0")
    for file in ("optimizer.pt", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (folder / file).unlink()
    recipe = f"train.branch_from={folder}", "model.init_from=out/checkpoint-3", *AS_TRAINER
    with pytest.raises(UserError, match=r"is sharded.*format_utils dcp_to_torch") as refusal:
        train_here(*recipe)
    dcp_to_torch_save(*shlex.split(str(refusal.value).split("`")[1])[-2:])
    train_here(*recipe)
    assert_same_weights("run/model", "out/checkpoint-3")


def test_deepspeeds_universal_checkpoint_gives_the_moments_and_the_fp32_weights():
    folder = Path("out/checkpoint-2")
    (folder / "global_step2").mkdir()
    with pytest.raises(UserError, match="ds_to_universal --input_folder out/checkpoint-2/global_step2 "):
        train_here(f"train.branch_from={folder}")
    model, saved = AutoModelForCausalLM.from_pretrained(folder), torch.load(folder / "optimizer.pt")
    zero = folder / "global_step2_universal/zero"
    in_groups = sorted(model.named_parameters(), key=lambda named: named[1].ndim == 1)
    for number, (name, parameter) in enumerate(in_groups):
        (zero / name).mkdir(parents=True)
        for kind, tensor in (saved["state"][number] | {"fp32": parameter.detach()}).items():
            torch.save(tensor if kind == "step" else {"param": tensor}, zero / name / f"{kind}.pt")
    torch.save({"param_groups": saved["param_groups"]}, zero / "optimizer_state.pt")
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "optimizer.pt").unlink()
    train_here(f"train.branch_from={folder}", *AS_TRAINER)
    assert_same_weights("run/model", "out/checkpoint-3")


class LeavesAFile:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def without_a_parameter(saved):
    saved["param_groups"][1]["params"].pop()
    return saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved | {"more": LeavesAFile()}, "we run no code from a checkpoint"),
        (lambda saved: saved | {"param_groups": [{"lr": 1, "params": [0]}]}, "not trained with AdamW"),
        (lambda saved: saved | {"state": {0: {"state1": 0}}}, "not trained with plain AdamW"),
        (without_a_parameter, "Some were frozen"),
    ],
    ids=["code", "Adafactor", "8-bit", "frozen"],
)
def test_an_optimizer_that_cannot_be_taken_over_is_refused(change, message):
    file = "out/checkpoint-2/optimizer.pt"
    torch.save(change(torch.load(file)), file)
    with pytest.raises(UserError, match=f"{message}.*model.init_from"):
        train_here("train.branch_from=out/checkpoint-2")
    assert not Path("ran").exists() and not Path("run").exists()


def test_a_mistaken_branch_or_run_dir_is_refused_with_what_to_do():
    Path("out/checkpoint-3/optimizer.pt").unlink()
    Path("out/checkpoint-10").mkdir()
    Path("odd").mkdir()
    Path("odd/trainer_state.json").write_text('{"global_step": 2.5}')
    Path("megatron/iter_0001000").mkdir(parents=True)
    branch = "train.branch_from=out/checkpoint-2"
    for overrides, message in [
        (["run_dir=out"], "set train.branch_from=out/checkpoint-3"),
        (["run_dir=megatron"], "another tool's iter_0001000"),
        (["train.branch_from=out"], "such as out/checkpoint-3"),
        (["train.branch_from=out/checkpoint-3"], "has no optimizer.pt"),
        (["train.branch_from=out/checkpoint-10"], "not a whole checkpoint"),
        (["train.branch_from=odd"], "trainer_state.json is missing or unreadable"),
        ([branch, "train.steps=2"], "is at step 2"),
        ([branch, "optimizer.name=muon"], "optimizer.name is muon"),
        ([branch, "model.n_layer=3"], "but train.branch_from out/checkpoint-2 has 2"),
        ([branch, "data.chat_template=chatml"], "tokens or positions that this recipe adds"),
    ]:
        with pytest.raises(UserError, match=message):
            train_here(*overrides)
    assert train_here("run_dir=out", branch, *AS_TRAINER).state == "finished"
