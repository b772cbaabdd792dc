"""What a DeepSpeed JSON says of the optimizer and the schedule, which the recipe decides."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.launch.deepspeed_config import DeepSpeedFile, is_number
from pipeline.launch.problems import LaunchProblem, as_arguments
from pipeline.recipe import Recipe
from pipeline.recipe.schedule import Schedule

_ADAMS = ("adamw", "adam", "fusedadam", "cpuadam", "deepspeedcpuadam")
_SHAPES: dict[str, dict[str, Any]] = {
    "WarmupLR": {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.0},
    "WarmupDecayLR": {"optimizer.schedule": "linear"},
    "WarmupCosineLR": {"optimizer.schedule": "cosine"},
}
# The later of two wins, as the scheduler's peak replaces the optimizer's learning rate.
_RECIPE_KEYS = {
    "gradient_clipping": "optimizer.clip",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.betas": "optimizer.betas",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weight_decay",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup_steps",
    "scheduler.params.total_num_steps": "train.steps",
    "scheduler.params.cos_min_ratio": "optimizer.min_lr_fraction",
}
# What no recipe can change, with the value that we train by. Other `params` only choose among DeepSpeed's kernels.
_FIXED = {
    "optimizer.params.adam_w_mode": True,
    "optimizer.params.bias_correction": True,
    "optimizer.params.amsgrad": False,
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_min_ratio": 0,
    "scheduler.params.warmup_type": "linear",
    "scheduler.params.last_batch_iteration": -1,
}
_KERNELS = ("torch_adam", "fused", "foreach", "fp32_optimizer_states")


@dataclass(frozen=True)
class StatedValue:
    """A value that the file gives to a key of the recipe."""

    file_key: str
    value: Any


def stated_values(file: DeepSpeedFile) -> dict[str, StatedValue]:
    """By the recipe's dotted key."""
    given = {key: file.get(key) for key in _RECIPE_KEYS if _is_well_formed(key, file.get(key))}
    return {_RECIPE_KEYS[key]: StatedValue(key, value) for key, value in given.items()}


def schedule_shape(file: DeepSpeedFile) -> dict[str, Any]:
    """The overrides that give the shape of the file's scheduler, if it has one."""
    return _SHAPES.get(str(file.get("scheduler.type")), {})


def beyond_any_recipe(file: DeepSpeedFile) -> Iterator[str]:
    """The problems of the two blocks that no override can mend."""
    optimizer, scheduler = file.get("optimizer.type"), file.get("scheduler.type")
    blocks = {
        "optimizer": str(optimizer or "adamw").lower() in _ADAMS,
        "scheduler": str(scheduler or "WarmupLR") in _SHAPES,
    }
    if not blocks["optimizer"]:
        why = "has lossy communication, which is" if str(optimizer).lower().startswith(("onebit", "zeroone")) else "is"
        yield f"optimizer.type {optimizer} {why} not supported. Remove the block, and set optimizer.name."
    if not blocks["scheduler"]:
        yield f"scheduler.type {scheduler} is not supported. Remove the block, and set optimizer.schedule."
    given = [f"{block}.params.{name}" for block in blocks if blocks[block] for name in file.section(f"{block}.params")]
    for key in (*given, "gradient_clipping"):
        value = file.get(key)
        if value is None or key.rpartition(".")[2] in _KERNELS:
            continue
        if key in _RECIPE_KEYS and not _is_well_formed(key, value):
            kind = "a list of two numbers" if key.endswith("betas") else "a number of 0 or more"
            yield f"{key} is {json.dumps(value)}, and should be {kind}."
        elif key in _FIXED and value != _FIXED[key]:
            yield f"{key} is {json.dumps(value)}, and only {json.dumps(_FIXED[key])} is supported."
        elif key not in _RECIPE_KEYS and key not in _FIXED:
            yield f"{key} has no equal in a recipe. Remove it."


def disagreements(file: DeepSpeedFile, recipe: Recipe) -> Iterator[LaunchProblem]:
    stated = stated_values(file)
    for key, given in stated.items():
        ours = _value_in(recipe, key, stated)
        if _agree(given.value, ours):
            continue
        overrides = {key: given.value}
        if key == "train.steps" and recipe.stages:
            overrides = {"optimizer.schedule_tokens": given.value * recipe.train.batch_tokens}
        elif key == "train.steps" and recipe.optimizer.schedule_tokens:
            overrides["optimizer.schedule_tokens"] = None
        elif key in ("optimizer.lr", "optimizer.weight_decay"):  # which would otherwise be scaled again
            bases = ("base_batch_tokens", "base_tokens")
            overrides |= {f"optimizer.{name}": None for name in bases if getattr(recipe.optimizer, name)}
        if given.file_key.startswith("scheduler."):
            overrides |= _other_shape(file, recipe)
        in_recipe = "depends on train.epochs" if ours is None else f"is {json.dumps(ours)}"
        yield LaunchProblem(f"it has {given.file_key} {json.dumps(given.value)}, but {key} {in_recipe}.", overrides)


def who_decides(file: DeepSpeedFile, recipe: Recipe) -> str | None:
    """The line for a file that has an optimizer or a scheduler."""
    blocks = [block for block in ("optimizer", "scheduler") if block in file.values]
    if not blocks:
        return None
    optimizer = _schedule(recipe).scaled_settings
    line = (
        f"the recipe decides the {' and the '.join(blocks)}, not {file.name}: {optimizer.name} at a learning rate of "
        f"{optimizer.lr:g}, on the {optimizer.schedule} schedule."
    )
    if shape := _other_shape(file, recipe):
        line += f" For the shape of its {file.get('scheduler.type')}, set {as_arguments(shape)}."
    return line


def _other_shape(file: DeepSpeedFile, recipe: Recipe) -> dict[str, Any]:
    shape = schedule_shape(file)
    return {key: value for key, value in shape.items() if getattr(recipe.optimizer, key.partition(".")[2]) != value}


def _schedule(recipe: Recipe) -> Schedule:
    stages = recipe.resolved_stages()
    return Schedule(recipe.optimizer, stages[-1].last_step, stages=stages)


def _value_in(recipe: Recipe, key: str, stated: dict[str, StatedValue]) -> Any:
    """With its default worked out. None if that takes the corpus."""
    schedule = _schedule(recipe)
    optimizer = schedule.scaled_settings
    is_open = recipe.train.has_open_length and not optimizer.schedule_tokens
    if key == "train.steps":
        return None if is_open else round(schedule.span)
    if key == "optimizer.warmup_steps" and optimizer.warmup_steps is None:
        # A default that agrees now would no longer, once the run has been given the file's length.
        length = stated.get("train.steps")
        if length:
            return Schedule(optimizer.model_copy(update={"schedule_tokens": None}), length.value).warmup_steps
        return None if is_open else schedule.warmup_steps
    return schedule.floor if key == "optimizer.min_lr_fraction" else getattr(optimizer, key.partition(".")[2])


def _is_well_formed(key: str, value: Any) -> bool:
    if key.endswith("betas"):
        return isinstance(value, list) and len(value) == 2 and all(map(is_number, value))
    return is_number(value)


def _agree(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list):
        return all(map(math.isclose, theirs, ours))
    return ours is not None and math.isclose(theirs, ours)
