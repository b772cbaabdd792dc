"""What the folders that a recipe starts from decide for the keys that it leaves out."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

TRAINER_STATE = "trainer_state.json"


def tokenizer_of(model: str) -> str:
    """Where a model's tokenizer is. That of a run, `RUN:best` or a checkpoint is in the run's setup/."""
    path = _path(model)
    runs = [path, Path(str(path).rpartition(":")[0] or path)]
    runs += [path.parent.parent] if path.parent.name == "checkpoints" else []
    return next((str(run / "setup") for run in runs if (run / "setup/tokenizer.json").is_file()), model)


def lacks_tokenizer(name: str) -> bool:
    """Whether this is a folder without one, as a checkpoint of transformers' Trainer can be."""
    folder = _path(name)
    return folder.is_dir() and not (any(folder.glob("tokenizer*")) or (folder / "vocab.json").exists())


def tokenizer_for(weights: str, *relatives: Any) -> str:
    """The weights' own. If they have none, that of the first of the models named beside them that may have one."""
    names = [str(name).removesuffix("/config.json") for name in (weights, *relatives) if name]
    tokenizers = [tokenizer_of(name) for name in names if not name.endswith(".json")]
    return next((name for name in tokenizers if not lacks_tokenizer(name)), tokenizer_of(weights))


def is_from_trainer(branch_from: str, run_dir: str) -> bool:
    """Whether transformers' Trainer wrote this folder. If it has been deleted since, the run's record tells."""
    folder = _path(branch_from)
    if (folder / "run.json").exists() or (folder / "checkpoint.json").exists():
        return False
    if not folder.exists():
        with suppress(OSError, ValueError, KeyError, TypeError):
            return bool(json.loads((_path(run_dir) / "run.json").read_bytes())["branched_from"].get("from_trainer"))
    has_its_files = (folder / TRAINER_STATE).is_file() or any(folder.glob(f"checkpoint-*/{TRAINER_STATE}"))
    return has_its_files or re.fullmatch(r"checkpoint-\d+", folder.name) is not None


def starting_from_trainer(model: dict[str, Any], checkpoint: str) -> dict[str, Any]:
    """The `model` keys of a branch from Trainer's checkpoint, whose weights are read as `init_from`'s are.

    The recipe may still name what Trainer began with. That serves if the checkpoint has no config.
    """
    began_with = model.get("init_from") if model.get("init_from") != checkpoint else None
    has_config = (_path(checkpoint) / "config.json").is_file()
    return model | {
        "init_from": checkpoint,
        "config_from": None if has_config else model.get("config_from") or began_with,
    }


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on ~unknown-user)
