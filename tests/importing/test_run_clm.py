"""`import run_clm`. The expected values come from transformers' own Trainer and configs."""

import json
import os
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
from typer.testing import CliRunner

from pipeline import UserError
from pipeline.cli import app
from pipeline.importing.run_clm import import_run_clm
from pipeline.launch.parallelism import Parallelism
from pipeline.model.config import build_config
from pipeline.optimizers.optimizer import Optimizer
from pipeline.recipe import Recipe
from pipeline.recipe.schedule import Schedule
from pipeline.tokenization.tokenizer import load_tokenizer
from tests.runs_for_tests import events, metrics, prose, run_command, status

SMALL = "--model_type gpt2 --config_overrides n_layer=1,n_head=1,n_embd=8,vocab_size=9"
TEXT = "--tokenizer_name ./tokenizer --train_file corpus.txt --do_train"


@pytest.fixture(autouse=True)
def text_and_tokenizer(private_folders):
    Path("corpus.txt").write_text(prose(words=1000))
    Path("tokenizer").mkdir()
    load_tokenizer("bytes").save(Path("tokenizer"))


def imported(flags="", start=f"{SMALL} {TEXT}"):
    return import_run_clm(shlex.split(f"{start} {flags}"))


def recipe_for(flags="", start=f"{SMALL} {TEXT}"):
    return Recipe.model_validate(imported(flags, start).recipe)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--warmup_steps 0.13 --weight_decay 0.1 --adam_beta2=0.95 --learning-rate 1e-3 --max_grad 0.5 --seed 3",
        "--lr_scheduler_type cosine --warmup_steps 4 --gradient_accumulation_steps 3",
        "--lr_scheduler_type constant --warmup_steps 4 --per_device_train_batch_size 2",
        "--lr_scheduler_type constant_with_warmup --warmup_steps 4",
        "--lr_scheduler_type polynomial --warmup_steps 4",
        "--lr_scheduler_type cosine_with_restarts",
        """--lr_scheduler_type cosine_warmup_with_min_lr --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'
        --warmup_steps 4""",
        """--lr_scheduler_type warmup_stable_decay --warmup_steps 4
        --lr_scheduler_kwargs '{"num_decay_steps": 9, "decay_type": "linear"}'""",
        """--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{"min_lr": 1e-5}'""",
    ],
)
def test_the_optimizer_the_schedule_and_the_batch_are_trainers(flags):
    flags += " --max_steps 40"
    [arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses([*shlex.split(flags), "--use_cpu"])
    recipe = recipe_for(f"{flags} --block_size 16")
    config = build_config(recipe.model, 16, 257, 0)
    model = AutoModelForCausalLM.from_config(config.to_transformers())
    trainer = Trainer(model, arguments)
    trainer.create_optimizer_and_scheduler(40)

    ours, groups = recipe.optimizer, trainer.optimizer.param_groups
    assert (ours.betas, ours.eps, ours.clip) == (groups[0]["betas"], groups[0]["eps"], arguments.max_grad_norm)
    assert recipe.batch_blocks == arguments.train_batch_size * arguments.gradient_accumulation_steps
    assert recipe.seed == arguments.seed and not imported(flags).no_equal
    optimizer, names = Optimizer(model, config, ours, None), {value: name for name, value in model.named_parameters()}
    decays = {
        name: group["weight_decay"]
        for group, each in zip(optimizer.groups, optimizer.names, strict=True)
        for name in each
    }
    assert decays == {names[parameter]: group["weight_decay"] for group in groups for parameter in group["params"]}
    theirs = [arguments.learning_rate * trainer.lr_scheduler.lr_lambdas[0](step) for step in range(40)]
    assert [Schedule(ours, 40).learning_rates(step)["lr"] for step in range(1, 41)] == pytest.approx(theirs, abs=1e-12)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", "n_layer=2,n_head=2,n_embd=16,vocab_size=9,scale_attn_weights=false"),
        ("llama", "hidden_size=32,num_hidden_layers=2,intermediate_size=24,head_dim=2,vocab_size=300"),
        ("qwen3", "hidden_size=32,num_hidden_layers=2,intermediate_size=24,head_dim=2,vocab_size=300"),
        ("qwen3_moe", "hidden_size=64,num_hidden_layers=1,num_experts=8,vocab_size=300"),
    ],
)
def test_a_new_model_computes_what_run_clms_does(model_type, overrides):
    theirs = CONFIG_MAPPING[model_type]()
    theirs.update_from_string(overrides)
    theirs.vocab_size = max(theirs.vocab_size, 257)
    recipe = recipe_for(start=f"--model_type {model_type} --config_overrides {overrides} {TEXT}")
    ours = build_config(recipe.model, recipe.data.block_size, 257, 0).to_transformers()
    stock, model = (AutoModelForCausalLM.from_config(config) for config in (theirs, ours))
    model.load_state_dict(stock.state_dict())

    def with_dropout(model):
        torch.manual_seed(0)
        return model.train()(torch.arange(8)[None]).logits

    torch.testing.assert_close(with_dropout(model), with_dropout(stock))


def test_a_continued_model_keeps_its_config_and_gives_the_block_size():
    for folder in ("model", "config"):
        CONFIG_MAPPING["gpt2"](n_positions=48).save_pretrained(folder)
    flags = f"--model_name_or_path ./model --config_name ./config {TEXT}"
    result = imported(start=flags)
    assert result.recipe["model"] == {"init_from": "./model", "grow": True} and "config_name" in result.no_equal
    assert result.recipe["data"]["block_size"] == 48
    Path("model/config.json").unlink()
    result = imported(start=flags)
    assert result.recipe["model"]["config_from"] == "./config" and not result.no_equal


def test_each_flag_without_an_equal_is_named_and_no_value_is():
    flags = "--label_smoothing_factor 0.1 --optim adafactor --save_strategy epoch --lerning_rate 1 --token_dropout 1"
    harmless = "--token SECRET --logging_steps 5 --no_use_fast_tokenizer --auto_find_batch_size False"
    result = CliRunner().invoke(app, shlex.split(f"import run_clm -- {SMALL} {TEXT} {flags} {harmless}"))
    assert Recipe.model_validate(yaml.safe_load(result.stdout)).train.epochs == 3
    assert re.findall(r"warning: (--\w+)", result.stderr) == flags.split()[::2]
    assert "Did you mean --learning_rate?" in result.stderr and "SECRET" not in result.output
    assert "trained: --token, --logging_steps, --use_fast_tokenizer, --auto_find_batch_size." in result.stderr


@pytest.mark.parametrize(
    ("launcher", "blocks"),
    [
        ("python run_clm.py", 8),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun --nnodes=3 --nproc-per-node 2 examples/run_clm.py", 48),
        ("deepspeed --num_gpus 4 run_clm.py", 32),
        ("accelerate launch --num_machines 2 --num_processes 4 run_clm.py", 32),
    ],
)
def test_a_whole_command_says_how_many_gpus_shared_the_batch(launcher, blocks):
    result = imported(start=f"{launcher} {SMALL} {TEXT}")
    assert Recipe.model_validate(result.recipe).batch_blocks == blocks
    assert any("--gpus N" in note for note in result.notes) == launcher.startswith("python")


def test_a_json_file_of_arguments_is_read_as_the_flags_are():
    values = {"model_type": "gpt2", "tokenizer_name": "./tokenizer", "train_file": "corpus.txt", "do_train": True}
    values |= {"bf16": True, "fp16": False, "report_to": ["wandb"], "warmup_ratio": 0.1, "block_size": None}
    Path("arguments.json").write_text(json.dumps(values))
    as_flags = imported(start=f"--model_type gpt2 {TEXT} --bf16 --report_to wandb --warmup_ratio 0.1")
    assert import_run_clm(["arguments.json"]) == as_flags
    recipe = Recipe.model_validate(as_flags.recipe)
    assert (recipe.train.precision, recipe.trackers, recipe.optimizer.warmup_fraction) == ("bf16", ["wandb"], 0.1)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.json", '{"body": "x", "id": 1}\n{"body": "y", "id": 2}', "body"),
        ("a.json", '\ufeff [{"id": 1, "text": "x"}]', "text"),
        ("a.csv", "\ufeffbody,id\r\nx,1", "body"),
    ],
)
def test_the_text_is_in_the_column_text_or_else_in_the_first(name, content, field):
    Path(name).write_text(content, encoding="utf-8")
    data = recipe_for(f"--train_file {name} --validation_file {name}").data
    assert data.sources[0].field == data.validation_sources[0].field == field


@pytest.mark.parametrize("splits", [["train"], ["train", "validation"]])
def test_a_datasets_own_validation_split_is_used_if_it_has_one(splits):
    import datasets

    datasets.DatasetDict({split: datasets.Dataset.from_dict({"text": ["x"]}) for split in splits}).save_to_disk("set")
    data = recipe_for("--dataset_name ./set --validation_split_percentage 10").data
    assert [source.split for source in data.validation_sources] == splits[1:]
    assert len(splits) == 2 or data.validation == 0.1


def test_a_datasets_text_is_in_its_first_column_if_none_is_named_text():
    Path("set").mkdir()
    for split in ("train", "validation"):
        Path(f"set/{split}.jsonl").write_text('{"content": "x", "licence": "y"}\n')
    data = recipe_for("--dataset_name ./set").data
    assert data.sources[0].field == data.validation_sources[0].field == "content"


def test_a_deepspeed_jsons_own_values_decide_and_the_recipe_then_agrees_with_it():
    optimizer = {"type": "AdamW", "params": {"lr": 3e-4, "weight_decay": 0.01}}
    scheduler = {"type": "WarmupLR", "params": {"warmup_num_steps": 7}}
    batch = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    config = {"zero_optimization": {"stage": 2}, "optimizer": optimizer, "scheduler": scheduler} | batch
    Path("ds.json").write_text(json.dumps(config | {"fp16": {"enabled": True}}))
    recipe = recipe_for("--deepspeed ds.json --lr_scheduler_type cosine --max_steps 20")
    Parallelism.from_launch_file(Path("ds.json")).check(recipe)
    assert Schedule(recipe.optimizer, 20).learning_rates(20)["lr"] == 3e-4
    assert (recipe.batch_blocks, recipe.train.precision, len(recipe.optimizer.decay)) == (6, "fp16", 4)


def test_trainers_folder_is_left_alone_and_its_checkpoint_is_branched_from():
    for step in (9, 10):
        Path(f"out/checkpoint-{step}").mkdir(parents=True)
        state = {"global_step": step, "max_steps": 31, "num_train_epochs": 3}
        Path(f"out/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    Path("out/checkpoint-11").mkdir()  # which Trainer didn't finish
    assert any("--resume_from_checkpoint out/checkpoint-10" in note for note in imported("--output_dir out").notes)
    longer = recipe_for("--output_dir out --resume_from_checkpoint True --num_train_epochs 4").train
    assert (longer.branch_from, longer.epochs) == ("out/checkpoint-10", 4)
    recipe = recipe_for("--output_dir out --resume_from_checkpoint out/checkpoint-9")
    assert (recipe.run_dir, recipe.train.branch_from, recipe.train.steps) == ("out-pipeline", "out/checkpoint-9", 31)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give run_clm's flags"),
        ("gpt2 --do_train", "'gpt2' is not a flag"),
        (TEXT, "needs --model_name_or_path, --config_name or --model_type"),
        (f"{SMALL} --tokenizer_name ./tokenizer", "nothing to train on"),
        (f"{SMALL} {TEXT} --learning_rate $LR", "--learning_rate is '$LR', which is not a number"),
        (f"{SMALL} {TEXT} --bf16 maybe", "neither true nor false"),
        (f"{SMALL} {TEXT} --output_dir", "--output_dir takes one value, and has none"),
        (f"{SMALL} {TEXT} --config_overrides n_layers=2", "transformers refuses --config_overrides"),
        (f"{SMALL} {TEXT} --adam_beta1 2", "no valid recipe: optimizer.betas"),
    ],
)
def test_a_mistaken_command_is_refused_in_words(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        imported(flags, start="")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed needs Linux")
def test_the_guide_leads_from_a_command_to_a_model_through_ones_own_sbatch_file():
    """With a little text and a tokenizer of bytes. The job is one node, and shell functions stand in for Slurm."""
    page = (Path(__file__).parents[2] / "docs/guides/run-clm.md").read_text()
    page = page.replace("openai-community/gpt2", "./tokenizer").replace("\\\n", "")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    Path("ds_config.json").write_text(blocks["json"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        script = blocks["bash"].replace("29500", str(probe.getsockname()[1]))
    slurm = 'scontrol() { echo 127.0.0.1; }; srun() { shift 2; "$@"; }\n'
    job = {"SLURM_NNODES": "1", "PET_LOCAL_ADDR": "127.0.0.1", "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    printed = ""
    for command in re.findall(r"^\$ (.*)", page, re.MULTILINE):
        command, _, output = command.partition(" > ")
        program, *arguments = shlex.split(command)
        if program == "sbatch":
            run_command(["bash", "-c", slurm + script], env=os.environ | job)
            continue
        result = CliRunner().invoke(app, ["--local_rank=0", *arguments])  # as the deepspeed launcher calls it
        assert result.exit_code == 0, result.exception
        printed += result.stderr
        if output:
            assert yaml.safe_load(result.stdout) == yaml.safe_load(blocks["yaml"])
            Path(output).write_text(result.stdout.replace("50257", "257"))
    assert [line for line in re.findall(r"^(?:note|warning): .*", page, re.MULTILINE) if line not in printed] == []
    assert (status("out")["state"], events("start", "out")[0]["engine"]) == ("finished", "zero2")
    assert len(metrics("out")) == -(-0.95 * len(prose(words=1000)) // 1024)
    assert AutoModelForCausalLM.from_pretrained("out/model").config.resid_pdrop == 0.1
