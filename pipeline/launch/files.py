"""Reading a launch file, and turning it into the environment variables that `accelerate launch` would set."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.launch import deepspeed_keys
from pipeline.recipe.parsing import StockLoader, read_yaml
from pipeline.recipe.shipped import LAUNCH, find
from pipeline.recipe.validation_errors import near_miss
from pipeline.terminal.console import warn_once

LaunchFile = dict[str, Any]
"""An Accelerate config. Its keys are Accelerate's to define, and `submit` copies those that we don't read."""

SUPPORTED = "Use DDP, FSDP or DeepSpeed ZeRO: `pipeline recipes` lists a launch file for each."
_LAYOUT = re.compile(r"(?:(tp|sp|ep|replicas)=\d+(?:,(?=.)(?!.*\b\1=)|$))+")
# A launch file's keys, and the variables in which `accelerate launch` hands them on.
DEEPSPEED_VARIABLES = {
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
# The fields of Accelerate's `ClusterConfig`, which can't be imported without torch, and two from older files.
TOP_LEVEL_KEYS = """compute_environment distributed_type mixed_precision use_cpu debug num_processes machine_rank
num_machines gpu_ids main_process_ip main_process_port rdzv_backend same_network main_training_function
enable_cpu_affinity fp8_config deepspeed_config fsdp_config parallelism_config megatron_lm_config mpirun_config
dynamo_config downcast_bf16 tpu_name tpu_zone tpu_use_cluster tpu_use_sudo command_file commands tpu_vm tpu_env
fp16 dynamo_backend""".split()  # noqa: SIM905
# The keys within sections that change the run.
_SECTION_KEYS = [
    *DEEPSPEED_VARIABLES,
    *(f"parallelism_config_{name}_size" for name in ("dp_replicate", "dp_shard", "tp", "sp", "cp")),
    *(f"fsdp_{name}" for name in ("sharding_strategy", "reshard_after_forward", "activation_checkpointing")),
    "dynamo_backend",
]


def find_launch(name: str | Path) -> Path:
    """A file, a shipped one's name, or a layout, which `read_launch_file` takes in place of a file."""
    return Path(name) if layout_sizes(name) else find(name, LAUNCH)


def layout_sizes(name: str | Path) -> dict[str, int]:
    """A layout's sizes, such as those of `tp=2,ep=8`. Nothing for any other name."""
    pairs = (pair.split("=") for pair in str(name).split(",")) if _LAYOUT.fullmatch(str(name)) else ()
    return {key: int(size) for key, size in pairs}


def parallelism_config(sizes: Mapping[str, int]) -> dict[str, int]:
    """Those of a layout's sizes that Accelerate has keys for, by those keys."""
    names = {"tp": "tp", "sp": "sp", "replicas": "dp_replicate"}
    return {f"parallelism_config_{names[key]}_size": size for key, size in sizes.items() if key in names}


def read_launch_file(path: Path) -> LaunchFile:
    """What Accelerate would read from the file, from `fsdp.yaml` with a layout's sizes, or from one that names this
    DeepSpeed JSON."""
    if sizes := layout_sizes(path):
        fsdp = read_launch_file(LAUNCH / "fsdp.yaml")
        fsdp["fsdp_config"] |= {"fsdp_auto_wrap_policy": f"ep={sizes['ep']}"} if "ep" in sizes else {}
        return fsdp | {"parallelism_config": parallelism_config(sizes)}
    if is_deepspeed_json(path):
        return {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": str(path)}}
    config = read_json(path) if path.suffix == ".json" else read_yaml(path, StockLoader)
    if not isinstance(config, dict) or config.get("distributed_type") is None:
        raise UserError(
            f"{path} is not an Accelerate config with a distributed_type, nor a DeepSpeed JSON. "
            "`pipeline recipes ddp` prints a launch file."
        )
    if config.get("compute_environment") != "AMAZON_SAGEMAKER":  # which has other keys, and is refused as a whole
        _refuse_unknown_keys(config, path)
    return config | {"distributed_type": config["distributed_type"] or "NO"}  # YAML reads a bare NO as false


def is_deepspeed_json(path: Path) -> bool:
    """Trainer takes one under any name."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    may_be_json = path.suffix.lower() == ".json" or (not is_yaml and path.is_file() and _begins_with_brace(path))
    config = read_json(path) if may_be_json else None
    if not isinstance(config, dict) or "distributed_type" in config:
        return False
    return not config.keys().isdisjoint(deepspeed_keys.TOP_LEVEL)


def _begins_with_brace(path: Path) -> bool:
    with path.open("rb") as file:
        return file.peek().lstrip().startswith(b"{")


def read_json(path: Path) -> Any:
    """As DeepSpeed reads it, which allows comments and trailing commas. YAML would refuse tabs as indentation."""
    content = path.read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, RecursionError, IndexError, OverflowError):
            import hjson

            return hjson.loads(content.decode(json.detect_encoding(content)), object_pairs_hook=dict)
        raise UserError(f"{path} is not JSON: {error}.") from None


def _refuse_unknown_keys(config: LaunchFile, path: Path) -> None:
    """Accelerate refuses any at the top, but only once a job has started. In a section it ignores them silently."""
    for key in config:
        if key not in TOP_LEVEL_KEYS:
            meant = near_miss(key, TOP_LEVEL_KEYS)
            remedy = f"Did you mean {meant}?" if meant else "Remove it, or indent it under its section."
            raise UserError(f"{path}: {key} is not a top-level key of an Accelerate config. {remedy}")
    for key in _options(config):
        if key == "parallelism_config_ep_size":
            raise UserError(f"{path}: Accelerate has no {key}. `pipeline recipes ep` shows how to split experts.")
        meant = near_miss(key, _SECTION_KEYS)
        if meant and meant != key:
            raise UserError(f"{path}: {key} is not a key of an Accelerate config. Did you mean {meant}?")


def launcher_variables(config: LaunchFile) -> dict[str, str]:
    """What `accelerate launch` would set, given this launch file."""
    kinds = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
    kind = config["distributed_type"]
    if kind not in kinds:
        raise unsupported(f"distributed_type {kind}", f"Set it to one of {', '.join(kinds)}.")
    if config.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise unsupported("SageMaker", SUPPORTED)
    options, one_process = _options(config), kind in ("NO", "MULTI_CPU")
    if one_process and options.get("mpirun_hostfile"):
        raise unsupported("mpirun", "Use ddp.yaml, which starts CPU processes too.")
    precision = config.get("mixed_precision", "fp16" if config.get("fp16") else None)
    variables = {f"ACCELERATE_USE_{kind}": "true", "ACCELERATE_MIXED_PRECISION": precision or "no"}
    for key, value in options.items():
        if kind == "DEEPSPEED" and key in DEEPSPEED_VARIABLES:
            variables[DEEPSPEED_VARIABLES[key]] = value
        elif kind != "DEEPSPEED" and key.startswith("dynamo_"):
            variables[f"ACCELERATE_{key.upper()}"] = value or "no"
        elif (kind == "FSDP" and key.startswith("fsdp_")) or (
            not one_process and key.startswith("parallelism_config_")
        ):
            variables[key.upper()] = value
        elif key.startswith(("dynamo_", "fsdp_")) or key in (config.get("parallelism_config") or ()):
            warn_once(
                f"`accelerate launch` does nothing with {key} as this launch file has it, so neither will the run."
            )
    return {name: str(value) for name, value in variables.items()}


def _options(config: LaunchFile) -> dict[str, Any]:
    """The keys of all sections, as Accelerate pools them. Three sections lend their name to a key that lacks it."""
    options = {"dynamo_backend": config.get("dynamo_backend")}  # where older files have it
    for name, section in config.items():
        if name.endswith("_config") and section:
            if not isinstance(section, dict):
                raise UserError(f"The launch file has a {name} that is not a mapping of keys to values.")
            prefix = name.removesuffix("config") if name in ("fsdp_config", "dynamo_config", "fp8_config") else ""
            options |= {prefix + str(key).removeprefix(prefix): value for key, value in section.items()}
    return {key: value for key, value in options.items() if value is not None}


def unsupported(what: str, remedy: str) -> UserError:
    return UserError(f"The launch file asks for {what}, which is not supported. {remedy}")
