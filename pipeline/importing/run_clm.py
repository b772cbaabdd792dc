"""`import run_clm`: the recipe for a command, with Trainer's defaults wherever the command is silent."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.errors import UserError
from pipeline.importing.command import processes_started_by, split_command, without_equal
from pipeline.importing.data import import_data
from pipeline.importing.flags import Flags
from pipeline.importing.model import import_model
from pipeline.launch import deepspeed_recipe
from pipeline.launch.deepspeed_config import DeepSpeedFile, read_deepspeed_json
from pipeline.recipe import Recipe
from pipeline.recipe.overrides import RecipeValues, overridden
from pipeline.recipe.pretrained import TRAINER_STATE
from pipeline.recipe.validation_errors import explain
from pipeline.runs.trainer_checkpoint import TrainerCheckpoint, newest_trainer_checkpoint

_ADAMWS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")
_CONSTANT = {"schedule": "wsd", "decay_fraction": 0}
_LAGS = {"schedule_lags": True}


@dataclass(frozen=True)
class Imported:
    recipe: RecipeValues
    no_equal: dict[str, str]
    """By flag, what the run does instead."""
    harmless: list[str]
    """The other flags that have no equal. They changed nothing that is trained."""
    notes: list[str]


def import_run_clm(words: Sequence[str], processes: int | None = None) -> Imported:
    """`words` are the script's flags, or the whole command. `processes` is the number that the command ran on."""
    launcher, flags = split_command(words)
    notes: list[str] = []
    deepspeed = _deepspeed(flags, notes)
    model = import_model(flags, notes)
    data = import_data(flags, model.block_size, notes)
    data |= ({"tokenizer": model.tokenizer} if model.tokenizer else {}) | {"block_size": model.block_size}
    batch_blocks = _batch_blocks(flags, processes or processes_started_by(launcher), deepspeed, notes)
    folder = Path(str(flags.text("output_dir", "trainer_output")))
    resumed = _resumed_checkpoint(flags, folder, notes)
    train = _length(flags, resumed, notes) | _train(flags, batch_blocks * model.block_size)
    if resumed:
        train["branch_from"] = str(resumed)
    recipe = {
        "run_dir": _run_dir(folder, resumed, notes),
        "seed": flags.integer("seed", 42),
        "data": data,
        "model": model.settings,
        "train": train,
        "optimizer": _optimizer(flags, train.get("steps")),
        "checkpoint": _checkpoint(flags, train.get("steps")),
        "eval": _evaluation(flags, train.get("steps"), model.block_size),
        "trackers": _trackers(flags),
    }
    if run_name := flags.text("run_name"):
        recipe["notes"] = run_name
    if deepspeed:
        recipe = _under_deepspeed(recipe, deepspeed, notes)
    if not flags.switch("do_train"):
        notes.append("Without --do_train, run_clm didn't train. This recipe does, and `pipeline eval` only scores.")
    flags.switch("do_eval")  # A run is always validated.
    notes.append("Each document begins with a start token. run_clm added only what its tokenizer adds by itself.")
    try:
        Recipe.model_validate(recipe)
    except ValidationError as error:
        raise UserError(f"These flags make no valid recipe: {explain(error)}") from None
    return Imported(recipe, *without_equal(flags), list(dict.fromkeys(notes)))


def _deepspeed(flags: Flags, notes: list[str]) -> DeepSpeedFile | None:
    name = flags.text("deepspeed")
    if name is None:
        return None
    if not Path(name).is_file():
        raise UserError(f"--deepspeed {name} is not a file. Its optimizer and scheduler decide, so it has to be read.")
    file = read_deepspeed_json(name)
    notes.append(f"Launch with {shlex.join(['--deepspeed', name])}, as before.")
    notes += [
        f"{name} will be refused: {each}" for each in (*file.problems(), *deepspeed_recipe.beyond_any_recipe(file))
    ]
    return file


def _batch_blocks(flags: Flags, processes: int | None, deepspeed: DeepSpeedFile | None, notes: list[str]) -> int:
    size = flags.integer("per_device_train_batch_size", flags.integer("per_gpu_train_batch_size", 8))
    steps = flags.integer("gradient_accumulation_steps", 1)
    if deepspeed:
        size = deepspeed.count("train_micro_batch_size_per_gpu") or size
        steps = deepspeed.count("gradient_accumulation_steps") or steps
    if deepspeed and (blocks := deepspeed.count("train_batch_size")):
        return blocks
    if processes is None:
        notes.append("train.batch_tokens is for a command that ran on one GPU. If it had more, pass --gpus N.")
    return size * steps * (processes or 1)


def _length(flags: Flags, resumed: Path | None, notes: list[str]) -> dict[str, Any]:
    """Our epochs come to a few steps more or fewer than Trainer's, which would move a resumed schedule."""
    steps, epochs = flags.integer("max_steps"), flags.number("num_train_epochs", 3)
    if steps <= 0 and resumed and (resumed / TRAINER_STATE).is_file():
        steps = TrainerCheckpoint(resumed).last_step(epochs) or 0
        if steps:
            notes.append(f"train.steps is the step at which Trainer would have ended, as {resumed} records it.")
    return {"steps": steps} if steps > 0 else {"epochs": epochs}


def _train(flags: Flags, batch_tokens: int) -> dict[str, Any]:
    train: dict[str, Any] = {"batch_tokens": batch_tokens, "precision": _precision(flags)}
    if flags.switch("gradient_checkpointing") | flags.switch("activation_checkpointing"):
        train["gradient_checkpointing"] = True
    if flags.switch("torch_compile"):
        train["compile"] = True
    return train


def _precision(flags: Flags) -> str:
    """Weights that are loaded in 16 bits compute in 16 bits too."""
    mixed = [kind for kind in ("bf16", "fp16") if flags.switch(kind)]
    for name in ("dtype", "torch_dtype"):
        dtype = flags.text(name, "float32")
        if dtype != "float32":
            flags.leave_unread(name)
            mixed += {"bfloat16": ["bf16"], "float16": ["fp16"]}.get(str(dtype), [])
    return mixed[0] if mixed else "fp32"


def _resumed_checkpoint(flags: Flags, folder: Path, notes: list[str]) -> Path | None:
    named, newest = flags.text("resume_from_checkpoint"), newest_trainer_checkpoint(folder)
    if named and named.lower() != "true":
        return Path(named)
    if named and not newest:
        raise UserError(f"--resume_from_checkpoint is {named}, and {folder} has no checkpoint. Give its path.")
    if newest and not named:
        notes.append(
            f"The run starts afresh. To go on from Trainer's last step, add --resume_from_checkpoint {newest}."
        )
    return newest if named else None


def _run_dir(folder: Path, resumed: Path | None, notes: list[str]) -> str:
    """A folder that has Trainer's files stays Trainer's."""
    if not (
        any(folder.glob("checkpoint-*")) or (folder / "config.json").exists() or (resumed and resumed.parent == folder)
    ):
        return str(folder)
    notes.append(f"{folder} has Trainer's files, so run_dir is a folder beside it.")
    return f"{folder}-pipeline"


def _optimizer(flags: Flags, steps: int | None) -> dict[str, Any]:
    if flags.text("optim", _ADAMWS[0]) not in _ADAMWS:
        flags.leave_unread("optim")
    optimizer = {
        "lr": flags.number("learning_rate", 5e-5),
        "betas": [flags.number("adam_beta1", 0.9), flags.number("adam_beta2", 0.999)],
        "eps": flags.number("adam_epsilon", 1e-8),
        "weight_decay": flags.number("weight_decay", 0.0),
        "clip": max(0.0, flags.number("max_grad_norm", 1.0)),
    }
    ratio = flags.number("warmup_ratio", 0)
    warmup = flags.number("warmup_steps", 0) or ratio  # Since transformers 5, the steps too may be a fraction.
    if 0 < warmup < 1 and not steps:
        warming = {"warmup_fraction": warmup}
    else:
        warming = {"warmup_steps": math.ceil(warmup * (steps or 0)) if 0 < warmup < 1 else int(warmup)}
    if flags.text("lr_scheduler_type") == "constant":
        warming = {"warmup_steps": 0}
    return optimizer | _schedule(flags, optimizer["lr"], steps) | warming


def _schedule(flags: Flags, peak: Any, steps: int | None) -> dict[str, Any]:
    kind = flags.text("lr_scheduler_type", "linear")
    try:
        given = json.loads(flags.text("lr_scheduler_kwargs") or "{}")
        decay_type = given.pop("decay_type", "cosine")
        options = {name: float(value) for name, value in given.items()}
    except (ValueError, TypeError, AttributeError):  # Those that are not numbers choose shapes that we don't have.
        options, decay_type = {}, None
        flags.leave_unread("lr_scheduler_kwargs")
    lowest = options.pop("min_lr", None) or options.pop("lr_end", 1e-7 if kind == "polynomial" else 0)
    floor = options.pop("min_lr_rate", None) or options.pop("min_lr_ratio", None) or (lowest / peak if peak else 0)

    schedule: dict[str, Any]
    if kind == "constant":
        schedule = _CONSTANT
    elif kind == "constant_with_warmup":
        schedule = _CONSTANT | _LAGS
    elif kind in ("cosine", "cosine_with_restarts", "cosine_with_min_lr"):
        schedule = {"schedule": "cosine", "min_lr_fraction": floor} | _LAGS
    elif kind == "cosine_warmup_with_min_lr":  # the only one of Trainer's that counts steps as we do
        schedule = {"schedule": "cosine", "min_lr_fraction": floor}
    elif kind == "warmup_stable_decay" and steps and "num_decay_steps" in options:
        decay_fraction = options.pop("num_decay_steps") / steps
        schedule = {"schedule": "wsd", "decay_fraction": decay_fraction, "min_lr_fraction": floor} | _LAGS
        if decay_type != "linear" or floor:  # Its warm-up starts from the floor.
            flags.leave_unread("lr_scheduler_type")
    else:
        schedule = {"schedule": "linear"} | ({"min_lr_fraction": floor} if floor else {})
        if kind not in ("linear", "polynomial"):
            flags.leave_unread("lr_scheduler_type")
    if options not in ({}, {"power": 1}):
        flags.leave_unread("lr_scheduler_kwargs")
    return schedule


def _interval(flags: Flags, strategy: str, default: str, name: str, usual: float, steps: int | None) -> int | None:
    """In steps. An interval in epochs, or as a share of a run in epochs, isn't known before the text is tokenized."""
    kind, every = flags.text(strategy, default), flags.number(name, usual)
    if kind != "steps":
        if kind != "no":
            flags.leave_unread(strategy)
        return None
    if every < 1 and not steps:
        flags.leave_unread(name)
        return None
    return (math.ceil(every * (steps or 0)) if every < 1 else int(every)) or None


def _checkpoint(flags: Flags, steps: int | None) -> dict[str, Any]:
    every, limit = (
        _interval(flags, "save_strategy", "steps", "save_steps", 500, steps),
        flags.integer("save_total_limit"),
    )
    checkpoint: dict[str, Any] = {"every_steps": every}
    if limit > 0:
        checkpoint["keep"] = limit
    elif every:
        checkpoint["keep_every_steps"] = every
    if flags.switch("load_best_model_at_end"):
        checkpoint["keep_best"] = True
        flags.leave_unread("load_best_model_at_end")
    return checkpoint


def _evaluation(flags: Flags, steps: int | None, block_size: int) -> dict[str, Any]:
    strategy = "evaluation_strategy" if "evaluation_strategy" in flags else "eval_strategy"
    usual = flags.number("logging_steps", 500)
    flags.leave_unread("logging_steps")
    evaluation: dict[str, Any] = {
        "every_steps": _interval(flags, strategy, "no", "eval_steps", usual, steps),
        "samples": 0,
    }
    if samples := flags.integer("max_eval_samples"):
        evaluation |= {"max_tokens": samples * block_size, "subset": "first"}
    return evaluation


def _trackers(flags: Flags) -> list[str]:
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    names = [name for name in flags.words("report_to") if name != "none"]
    if not set(names) <= LOGGER_TYPE_TO_CLASS.keys():
        flags.leave_unread("report_to")
    return [name for name in names if name in LOGGER_TYPE_TO_CLASS]


def _under_deepspeed(recipe: RecipeValues, file: DeepSpeedFile, notes: list[str]) -> RecipeValues:
    """Under Trainer, the JSON's own values and its scheduler replace those of the flags."""
    if shape := deepspeed_recipe.schedule_shape(file):
        old_shape = ("decay_fraction", "min_lr_fraction", "schedule_lags")
        recipe["optimizer"] = {key: value for key, value in recipe["optimizer"].items() if key not in old_shape}
    if shape.get("optimizer.schedule") == "cosine":
        shape = shape | {"optimizer.min_lr_fraction": 0.0001}  # DeepSpeed's default
    stated = {key: given.value for key, given in deepspeed_recipe.stated_values(file).items()}
    if span := stated.pop("train.steps", None):
        stated["optimizer.schedule_tokens"] = span * recipe["train"]["batch_tokens"]
    if "optimizer.warmup_steps" in stated:
        recipe["optimizer"].pop("warmup_fraction", None)
    for kind in file.precisions.values():
        stated["train.precision"] = kind
    recipe = overridden(recipe, (shape | stated).items())
    optimizer = recipe["optimizer"]
    if "optimizer" in file.values and optimizer["weight_decay"]:  # DeepSpeed's own optimizer has one group.
        optimizer["decay"] = ["matrices", "embeddings", "norms", "biases"]
    warms_up = optimizer.get("warmup_steps") or optimizer.get("warmup_fraction")
    if shape and warms_up and file.get("scheduler.params.warmup_type") != "linear":
        notes.append(f"The warm-up is linear. That of the scheduler in {file.name} followed a logarithm.")
    return recipe
