"""DeepSpeed JSONs as Trainer's users have them, and the launchers that they start them with."""

import json
import os
import shlex
from pathlib import Path

import pytest

from pipeline import UserError, load_recipe
from pipeline.cluster.plan import command_for, make_plan
from pipeline.cluster.request import JobRequest
from pipeline.cluster.slurm import draft_job
from pipeline.launch import deepspeed_keys
from pipeline.launch.parallelism import Parallelism
from pipeline.runtime.processes import Processes, under_launcher
from pipeline.terminal.console import note_once

pytestmark = pytest.mark.usefixtures("project")

TWO = Processes(0, 2, 2)
OPTIMIZER = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-8, "torch_adam": True}}
SCHEDULER = {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": 5e-3, "warmup_num_steps": 3}}


def launch_of(config):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    return Parallelism.from_launch_file(Path("ds.json"), TWO)


def refusal(launch, *overrides):
    with pytest.raises(UserError) as raised:
        launch.check(load_recipe("recipe.yaml", overrides))
    return str(raised.value)


def test_blocks_that_are_auto_or_agree_are_accepted_and_the_rest_is_named(capsys):
    note_once.cache_clear()
    zero = {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 2e8, "overlap_comm": "auto"}
    others = {"steps_per_print": 10, "wall_clock_breakdown": False, "amp": {"enabled": "auto"}}
    launch = launch_of({"optimizer": OPTIMIZER, "scheduler": SCHEDULER, "zero_optimization": zero} | others)
    launch.check(load_recipe("recipe.yaml"))
    assert launch.deepspeed.zero_settings == {"stage": 2, "reduce_bucket_size": 200_000_000}
    decides, unused = capsys.readouterr().err.splitlines()
    assert decides.startswith("note: the recipe decides the optimizer and the scheduler, not ds.json")
    assert decides.endswith("WarmupLR, set optimizer.schedule=wsd optimizer.decay_fraction=0.0.")
    assert unused.endswith("no effect here: steps_per_print, zero_optimization.round_robin_gradients.")


@pytest.mark.parametrize(
    "length", ["train.steps=20", "train.epochs=1", "stages=[{name: a, steps: 5}, {name: b, steps: 5}]"]
)
def test_one_message_gives_overrides_that_end_every_disagreement(length):
    optimizer = {"type": "Adam", "params": {"lr": 3e-5, "betas": [0.8, 0.999], "weight_decay": "3e-7"}}
    scheduler = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 500, "total_num_steps": 4000}}
    batch = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}
    launch = launch_of(
        {"optimizer": optimizer, "scheduler": scheduler, "gradient_clipping": 1, "bf16": {"enabled": True}} | batch
    )
    overrides = shlex.split(refusal(launch, length, "train.precision=fp32").splitlines()[-1])
    if length.startswith("stages"):  # The schedule's length in tokens was for the batch that has now changed.
        overrides += shlex.split(refusal(launch, length, *overrides).splitlines()[-1])
    recipe = load_recipe("recipe.yaml", [length, "train.precision=fp32", *overrides])
    launch.check(recipe)
    settings = recipe.optimizer
    assert (settings.lr, settings.betas, settings.weight_decay, settings.clip) == (3e-5, (0.8, 0.999), 3e-7, 1)
    assert (settings.schedule, settings.warmup_steps, recipe.batch_blocks) == ("linear", 500, 24)


def test_one_message_names_every_problem():
    zero = {"stage": 3, "zero_quantized_gradients": True, "overlap_com": True, "reduce_bucket_size": "large"}
    zero |= {"offload_param": {"device": "nvme"}, "offload_optimizer": {"device": "cpu", "ratio": 0.3}}
    config = {
        "zero_optimization": zero,
        "communication_data_type": "bf16",
        "gradient_cliping": 1,
        "train_batch_size": 4,
    }
    config |= {"optimizer": {"type": "OneBitAdam"}, "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1}}}
    header, *lines = refusal(launch_of(config), "optimizer.name=muon").splitlines()
    expected = [
        "Did you mean gradient_clipping?",
        "Did you mean overlap_comm?",
        'reduce_bucket_size is "large", and should be a number',
        "zero_quantized_gradients is lossy communication",
        "communication_data_type bf16 is lossy communication",
        "offload_param is to NVMe",
        "ratio 0.3 is partial offload",
        "OneBitAdam has lossy communication",
        "warmup_min_lr is 1, and only 0 is supported",
        "muon needs whole matrices",
        "train_batch_size 4, but train.batch_tokens makes 8 blocks",
    ]
    assert header == "ds.json has 11 problems:" and lines[-1] == "  train.batch_tokens=64"
    assert [part for part, line in zip(expected, lines, strict=False) if part not in line] == []


@pytest.mark.parametrize("value", [[], {"a": [1]}, "text", -1, 1.5, True, [None, {}]], ids=str)
def test_a_value_of_any_type_is_taken_or_refused_in_words(value):
    nested = "zero_optimization.stage zero_optimization.offload_optimizer zero_optimization.cpu_offload fp16.enabled"
    nested += " optimizer.type optimizer.params optimizer.params.betas scheduler.type scheduler.params.total_num_steps"
    recipe, refused = load_recipe("recipe.yaml"), []
    for key in (*deepspeed_keys.TOP_LEVEL, *nested.split()):
        config = value
        for name in reversed(key.split(".")):
            config = {name: config}
        try:
            launch = launch_of(config)
            launch.check(recipe)
            assert launch.deepspeed.zero_settings["stage"] in (0, 1, 2)
        except UserError:
            refused.append(key)
    assert "optimizer.params.betas" in refused and "steps_per_print" not in refused


CPU = {"device": "cpu"}


@pytest.mark.parametrize(
    ("zero", "name", "settings"),
    [
        ({"stage": 2, "cpu_offload": True}, "zero2-offload", {"stage": 2, "offload_optimizer": CPU}),
        ({"stage": 2, "cpu_offload": False, "offload_param": {"device": "none"}}, "zero2", {"stage": 2}),
        (
            {"stage": 3, "cpu_offload_params": True, "cpu_offload_use_pin_memory": False, "max_reuse_distance": 1e3},
            "zero3",
            {"stage": 3, "offload_param": CPU | {"pin_memory": False}, "stage3_max_reuse_distance": 1000},
        ),
        ({"stage": 3, "stage3_gather_fp16_weights_on_model_save": True}, "zero3", {"stage": 3}),
        ({"stage": "auto", "offload_optimizer": {"device": "auto"}}, "zero2", {"stage": 2}),
        (True, "zero1", {"stage": 1}),
        ({"stage": 0}, "ddp", {"stage": 0}),
    ],
)
def test_older_spellings_mean_what_todays_do(zero, name, settings):
    launch = launch_of({"zero_optimization": zero, "bfloat16": {"enabled": True}})
    launch.check(load_recipe("recipe.yaml"))
    assert (launch.name, launch.deepspeed.zero_settings) == (name, settings)
    assert launch.resolve(load_recipe("recipe.yaml")).train.precision == "bf16"


def test_every_zero_key_of_deepspeed_is_known():
    fields = pytest.importorskip("deepspeed.runtime.zero.config").DeepSpeedZeroConfig.model_fields
    theirs = {*fields, *(field.alias for field in fields.values() if field.alias)}
    keys = deepspeed_keys
    assert theirs <= {*keys.ZERO_KEYS, *keys.RENAMED, *keys.OLD_OFFLOADS, keys.OLD_PIN_MEMORY}
    assert {*keys.ZERO_SWITCHES, *keys.ZERO_SIZES} <= theirs


def test_comments_and_trailing_commas_are_read_as_deepspeed_reads_them():
    Path("ds.json").write_text('{\n  // mine\n  "zero_optimization": {"stage": 3,},\n}', encoding="utf-16")
    assert Parallelism.from_launch_file(Path("ds.json")).name == "zero3"
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3')
    with pytest.raises(UserError, match="is not JSON"):
        Parallelism.from_launch_file(Path("ds.json"))


@pytest.mark.parametrize("name", ["DS.JSON", "ds_config"])
def test_a_json_may_have_any_name(name):
    Path(name).write_text('{"zero_optimization": {"stage": 1}}')
    assert Parallelism.from_launch_file(Path(name)).name == "zero1"


def test_the_launchers_flags_fill_in_what_is_auto(monkeypatch):
    launch_of({"zero_optimization": {"stage": "auto", "offload_optimizer": {"device": "auto"}}})
    given = {"CONFIG_FILE": "ds.json", "ZERO_STAGE": "3", "OFFLOAD_OPTIMIZER_DEVICE": "cpu"}
    variables = {f"ACCELERATE_DEEPSPEED_{name}": value for name, value in given.items()}
    monkeypatch.setattr(os, "environ", variables | {"ACCELERATE_USE_DEEPSPEED": "true"})
    assert Parallelism.from_environment().name == "zero3-offload"
    with pytest.raises(UserError, match="has chosen an engine, and so does fsdp"):
        Parallelism.from_environment("fsdp")
    launch_of({})
    with pytest.raises(UserError, match="stage 2, and the launch file makes it 3"):
        Parallelism.from_environment()


def test_accumulation_steps_alone_choose_only_the_micro_batch():
    recipe = launch_of({"gradient_accumulation_steps": 10}).resolve(load_recipe("recipe.yaml"))
    assert (recipe.train.micro_batch_size, recipe.train.batch_tokens) == (1, 128)


def test_the_variables_of_deepspeeds_launcher_are_understood(monkeypatch):
    variables = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "LOCAL_SIZE": "4", "CROSS_RANK": "1"}
    monkeypatch.setattr(os, "environ", variables)
    launch = Parallelism.from_environment("hsdp")
    assert under_launcher() and (launch.processes, launch.shards) == (Processes(5, 8, 4), 4)


def test_plan_and_submit_take_the_json_itself_and_refuse_what_train_would():
    recipe = load_recipe("recipe.yaml")
    launch_of({"zero_optimization": {"stage": 3, "cpu_offload": True}, "optimizer": OPTIMIZER})
    plan = make_plan(recipe, 2, "h100", "ds.json")
    assert plan.chosen.memory == next(each for each in plan.options if each.launch == "zero3-offload").memory
    assert command_for(plan, ["r"]) == "torchrun --standalone --nproc_per_node 2 -m pipeline train r --launch ds.json"

    request = JobRequest(nodes=2, gpus=0, launch="ds.json")
    job = draft_job(recipe, request)
    job.submission.path.mkdir(parents=True)
    for path, text in job.files.items():
        path.write_text(text)
    launch_of({"optimizer": {"type": "Lamb"}})
    assert Parallelism.from_launch_file(job.submission.launch).name == "zero3-offload"
    for command in (lambda: make_plan(recipe, 2, "h100", "ds.json"), lambda: draft_job(recipe, request)):
        with pytest.raises(UserError, match="Lamb is not supported"):
            command()
