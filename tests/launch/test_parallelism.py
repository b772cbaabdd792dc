"""Launch files that contradict the recipe. The variables are those that `accelerate launch` sets."""

import dataclasses
import os
import re
from pathlib import Path

import pytest
import yaml

from pipeline import UserError, load_recipe
from pipeline.launch.parallelism import Parallelism
from pipeline.recipe.shipped import LAUNCH, shipped
from pipeline.runtime.processes import Processes
from tests.runs_for_tests import pipeline_command, run_command

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("variable", "value", "override", "message"),
    [
        ("USE_MEGATRON_LM", "true", "seed=0", "Megatron-LM, which is not supported"),
        ("MIXED_PRECISION", "fp4", "seed=0", "fp4, which is not supported"),
        ("MIXED_PRECISION", "fp16", "train.precision=bf16", "train.precision is bf16, but mixed_precision"),
        ("DYNAMO_BACKEND", "INDUCTOR", "train.compile=false", "train.compile is False, but dynamo_backend"),
        ("GRADIENT_ACCUMULATION_STEPS", "3", "train.micro_batch_size=2", "takes 4 micro-batches of 2 blocks"),
    ],
)
def test_a_contradiction_stops_the_run_with_the_reason(variable, value, override, message, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_{variable}", value)
    with pytest.raises(UserError, match=message):
        Parallelism.from_environment().resolve(load_recipe("recipe.yaml", [override]))


def test_a_launch_file_settles_what_the_recipe_leaves_open(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    train = Parallelism.from_environment().resolve(load_recipe("recipe.yaml")).train
    assert (train.precision, train.micro_batch_size) == ("bf16", 2)


OWN_LAUNCH_FILES = [
    {"distributed_type": "MULTI_GPU", "mixed_precision": "bf16", "dynamo_config": {"dynamo_backend": "INDUCTOR"}},
    {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": "auto", "gradient_clipping": "auto"},
    },
    {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.25,
            "offload_param_device": "none",
        },
    },
    {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": False}},
    {"distributed_type": "FSDP", "fsdp_config": {"fsdp_reshard_after_forward": "HYBRID_SHARD"}},
    {
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_version": 2},
        "parallelism_config": {"parallelism_config_dp_replicate_size": 2, "parallelism_config_dp_shard_size": 1},
    },
]


def readings(config):
    """What `train` makes of a launch file by way of Accelerate's own code, and what `plan` and `submit` make of it."""
    from accelerate.commands import launch
    from accelerate.utils import launch as prepare

    path = Path("own.yaml")
    path.write_text(yaml.safe_dump({"num_processes": 4} | config))
    arguments = launch.launch_command_parser().parse_args(["--config_file", str(path), "--main_process_port", "0", "x"])
    arguments, _, _ = launch._validate_launch_command(arguments)
    arguments.deepspeed_fields_from_accelerate_config, count = "", 4
    if arguments.use_deepspeed:
        variables = prepare.prepare_deepspeed_cmd_env(arguments)[1]
    elif arguments.multi_gpu or arguments.use_fsdp:
        variables = prepare.prepare_multi_gpu_env(arguments)
    else:
        variables, count = prepare.prepare_simple_launcher_cmd_env(arguments)[1], 1

    def outcome(read):
        try:
            parallelism = read()
            parallelism.check(recipe)
            return parallelism, parallelism.resolve(recipe).train
        except UserError as error:
            return str(error).replace("own.yaml", "The launch file")

    recipe = load_recipe("recipe.yaml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", variables | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)})
        in_train = outcome(Parallelism.from_environment)
    assert in_train == outcome(lambda: Parallelism.from_launch_file(path, Processes(0, count, count))), config
    return in_train


@pytest.mark.parametrize("launch", [*shipped(LAUNCH), *OWN_LAUNCH_FILES], ids=str)
def test_a_launch_file_means_to_submit_what_accelerate_makes_it_mean_to_train(launch):
    parallelism, _ = readings(
        launch if isinstance(launch, dict) else yaml.safe_load(shipped(LAUNCH)[launch].read_text())
    )
    assert isinstance(launch, dict) or parallelism.name == launch


# A value for each key, and what then holds of the launch and of the recipe's `train`.
OBEYED = {
    "mixed_precision": ("bf16", lambda launch, train: train.precision == "bf16"),
    "dynamo_backend": ("INDUCTOR", lambda launch, train: train.compile is True),
    "zero_stage": (3, lambda launch, train: launch.name == "zero3"),
    "offload_optimizer_device": ("cpu", lambda launch, train: launch.offload_optimizer),
    "offload_param_device": ("cpu", lambda launch, train: "offload_param" in launch.deepspeed.zero_settings),
    "deepspeed_config_file": ("ds.json", lambda launch, train: launch.name == "zero1"),
    "gradient_accumulation_steps": (2, lambda launch, train: train.micro_batch_size == 1),
    "fsdp_sharding_strategy": ("HYBRID_SHARD", lambda launch, train: launch.name == "hsdp"),
    "fsdp_reshard_after_forward": (False, lambda launch, train: not launch.reshard_after_forward),
    "fsdp_activation_checkpointing": (True, lambda launch, train: train.gradient_checkpointing),
    "fsdp_auto_wrap_policy": ("ep=2", lambda launch, train: launch.layout == "ep=2"),
    "parallelism_config_dp_replicate_size": (2, lambda launch, train: launch.shards == 2),
    "parallelism_config_dp_shard_size": (4, lambda launch, train: launch.shards == 4),
    "parallelism_config_sp_size": (2, lambda launch, train: launch.mesh.sizes == (1, 2, 2, 1)),
    "parallelism_config_tp_size": (4, lambda launch, train: launch.mesh.sizes == (1, 1, 1, 4)),
}
REFUSED = {
    "gradient_clipping": 3.0,
    "dynamo_backend": "TENSORRT",
    "dynamo_mode": "max-autotune",
    "fsdp_offload_params": True,
    "fsdp_activation_checkpointing_offload": True,
    "fsdp_ignored_modules": "lm_head",
    **{f"parallelism_config_{name}_size": 2 for name in ("dp_shard", "cp")},
}
NO_CONCERN_OF_THE_RUN = {
    "it picks the engine": "distributed_type use_(deepspeed|fsdp|parallelism_config) multi_gpu .*_config",
    "the launcher obeys it": "help config_file quiet (use_)?cpu num_.* gpu_ids same_network machine_rank main_.* tee "
    "log_dir role rdzv_.* max_restarts monitor_interval module no_python training_script.* "
    "deepspeed_(hostfile|.*_filter|multinode_launcher)",
    "it matters only with something that is refused": "compute_environment aws_.* (use_)?megatron_lm.* tpu.* vm "
    "env downcast_bf16 command(s|_file) mpirun_hostfile offload_.*_nvme_path parallelism_config_[cs]p_(?!size).*",
    "it tunes what we do in our own way, with the same results": "fp8_.* debug enable_cpu_affinity dynamo_use_.* "
    "zero3_(init_flag|save_16bit_model) deepspeed_moe_layer_cls_names fsdp_(version|min_num_params|"
    "transformer_layer_cls_to_wrap|(for|back)ward_prefetch|state_dict_type|use_orig_params|cpu_ram_efficient_loading|"
    "sync_module_states)",
}


def test_every_key_that_accelerate_knows_is_obeyed_refused_or_harmless():
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser

    known = {action.dest for action in launch_command_parser()._actions}
    known |= {field.name for field in dataclasses.fields(ClusterConfig)}
    harmless = re.compile("|".join(" ".join(NO_CONCERN_OF_THE_RUN.values()).split()))
    assert {key for key in known if not harmless.fullmatch(key)} == {*OBEYED, *REFUSED} & known


def launch_files(key, value):
    """With the key in each spelling that Accelerate takes, under the engine that it is for and under the others."""
    section = next(
        (f"{name}_config" for name in ("fsdp", "dynamo", "parallelism") if key.startswith(name)), "deepspeed_config"
    )
    spellings = {key, re.sub("^(fsdp|dynamo)_", "", key)}
    configs = [{key: value}] if key == "mixed_precision" else [{section: {name: value}} for name in spellings]
    own = "DEEPSPEED" if section == "deepspeed_config" else "FSDP"
    for kind in (own, *{"NO", "MULTI_GPU", "FSDP", "DEEPSPEED"} - {own}):
        for config in configs:
            yield kind == own, {"distributed_type": kind, "fsdp_config": {"fsdp_version": 2}} | config


@pytest.mark.parametrize("key", OBEYED)
def test_a_key_is_obeyed_alike_by_train_plan_and_submit(key):
    Path("ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    value, holds = OBEYED[key]
    for applies, config in launch_files(key, value):
        reading = readings(config)
        assert not applies or holds(*reading), config


@pytest.mark.parametrize("key", REFUSED)
def test_a_key_is_refused_alike_by_train_plan_and_submit(key):
    for applies, config in launch_files(key, REFUSED[key]):
        reading = readings(config)
        assert not applies or isinstance(reading, str), config


def test_keys_from_older_launch_files_are_read_as_accelerate_reads_them():
    _, train = readings({"distributed_type": "MULTI_GPU", "fp16": True, "dynamo_backend": "INDUCTOR"})
    assert (train.precision, train.compile) == ("fp16", True)


def test_processes_that_mpirun_started_are_refused_since_each_would_train_alone(monkeypatch):
    Path("own.yaml").write_text("distributed_type: MULTI_CPU\nmpirun_config: {mpirun_hostfile: hosts}")
    with pytest.raises(UserError, match="mpirun"):
        Parallelism.from_launch_file(Path("own.yaml"))
    monkeypatch.setattr(os, "environ", {"OMPI_COMM_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"})
    with pytest.raises(UserError, match="mpirun"):
        Parallelism.from_environment()


@pytest.mark.slow
def test_a_mistake_is_reported_once_for_all_processes():
    done = run_command(pipeline_command("train", "recipe.yaml", "optimizer.rl=1", engine="ddp"), check=False)
    assert done.returncode and done.stderr.count("optimizer.rl is not a setting") == 1
    assert "pipeline/recipe" not in done.stderr


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("fsdp_config: {fsdp_auto_wrap_policy: ep=3}", "ep=3, which doesn't divide the 4 processes"),
        ("fsdp_config: {fsdp_auto_wrap_policy: ep8}", "write it as ep=8"),
        ("fsdp_config: {fsdp_auto_wrap_policy: tp=2}", "write it as ep=8"),
        ("parallelism_config: {parallelism_config_ep_size: 2}", "`pipeline recipes ep` shows how"),
    ],
)
def test_a_size_of_expert_parallelism_that_cannot_be_obeyed_is_refused(section, message):
    Path("mine.yaml").write_text(f"distributed_type: FSDP\n{section}")
    with pytest.raises(UserError, match=message):
        Parallelism.from_launch_file(Path("mine.yaml"), Processes(0, 4, 4)).check(load_recipe("tiny"))
