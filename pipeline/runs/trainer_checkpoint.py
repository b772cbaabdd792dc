"""A `checkpoint-N` folder of transformers' Trainer: its step, and the files that hold its optimizer's state.

Those files are pickles. They are read with `weights_only`, so no code in them runs.
"""

import json
import math
import re
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from pipeline.errors import UserError
from pipeline.recipe.pretrained import TRAINER_STATE

_WEIGHTS = ("model*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin")
_HASHED_BYTES = 2**20


def newest_trainer_checkpoint(output_dir: Path) -> Path | None:
    """Of those that are whole. Trainer writes its state last."""
    names = (re.fullmatch(r"checkpoint-(\d+)", file.parent.name) for file in output_dir.glob(f"*/{TRAINER_STATE}"))
    newest = max(filter(None, names), key=lambda name: int(name[1]), default=None)
    return output_dir / newest[0] if newest else None


class _Counts(BaseModel):
    """What we read of Trainer's state."""

    global_step: PositiveInt
    num_input_tokens_seen: NonNegativeInt | None = None
    max_steps: int = 0
    num_train_epochs: float = 0


@dataclass(frozen=True)
class TrainerCheckpoint:
    path: Path

    @classmethod
    def find(cls, name: str) -> "TrainerCheckpoint":
        """Refuses one that can't be branched from as it is."""
        checkpoint = cls(Path(name))
        newest = newest_trainer_checkpoint(checkpoint.path)
        if newest:
            raise UserError(
                f"train.branch_from: {name} is Trainer's output_dir. Name one of its checkpoints, such as {newest}."
            )
        if not checkpoint.path.is_dir():
            newest = newest_trainer_checkpoint(checkpoint.path.parent)
            raise UserError(
                f"There is no checkpoint at {name}." + (f" The newest there is {newest}." if newest else "")
            )
        step, commands = checkpoint.step, list(checkpoint._gathering_commands())
        if commands:
            raise UserError(
                f"train.branch_from: {name} is sharded, in files that can't be read without running code from them. "
                f"If you trust it, gather it with `{' && '.join(map(shlex.join, commands))}`, and rerun."
            )
        if not checkpoint._optimizer_file.is_file():
            raise checkpoint.refusal(f"has no optimizer.pt for its step {step:,}, as with Trainer's save_only_model")
        return checkpoint

    @property
    def step(self) -> int:
        return int(self._state["global_step"])

    @property
    def tokens(self) -> int | None:
        """Trainer counts them only with `include_num_input_tokens_seen`."""
        return self._state["num_input_tokens_seen"] or None

    def last_step(self, epochs: float) -> int | None:
        """Where Trainer would have ended, if it was training for that many epochs. It records them rounded up."""
        steps, is_same_length = self._state["max_steps"], self._state["num_train_epochs"] == math.ceil(epochs)
        return int(steps) if is_same_length and steps > self.step else None

    @property
    def checksum(self) -> str:
        """Of its state and the end of its weights, which is enough to tell two runs apart."""
        digest = xxhash.xxh3_128(json.dumps(self._state, sort_keys=True).encode())
        for path in self._weight_files[-1:]:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _HASHED_BYTES))
                digest.update(file.read())
        return digest.hexdigest()

    @property
    def universal(self) -> Path | None:
        """What DeepSpeed's `ds_to_universal` has made of it: a folder for each parameter, with its fp32 tensors."""
        files = sorted(self.path.glob("*/zero/optimizer_state.pt"))
        return files[0].parent if files else None

    @cached_property
    def optimizer(self) -> Mapping[str, Any]:
        """The optimizer's `state_dict`. Its tensors are mapped, and read when they are used."""
        saved = self.load(self._optimizer_file)
        for wrapper in ("optimizer", "optimizer_state_dict"):  # FSDP's and ZeRO-3's
            saved = saved.get(wrapper, saved) if isinstance(saved, dict) else saved
        groups = saved.get("param_groups") if isinstance(saved, dict) else None
        if not (groups and all({"lr", "betas", "eps", "weight_decay"} <= group.keys() for group in groups)):
            raise self.refusal("was not trained with AdamW")
        return dict(saved)

    @property
    def learning_rate(self) -> float:
        """That of the step which Trainer would have taken next."""
        return float(self.optimizer["param_groups"][0]["lr"])

    def load(self, file: Path) -> Any:
        import torch

        # DeepSpeed stores objects of its own beside the settings. They are not needed, so nothing is imported for them.
        try:
            is_zip = zipfile.is_zipfile(file)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
            with torch.serialization.safe_globals([(_Unread, name) for name in names if name.startswith("deepspeed.")]):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)
        except UnpicklingError:
            raise self.refusal(f"has in {file.name} more than tensors, and we run no code from a checkpoint") from None
        except (OSError, RuntimeError, EOFError, ValueError):
            raise UserError(f"train.branch_from: {file} is missing or damaged. Choose another checkpoint.") from None

    def refusal(self, problem: str) -> UserError:
        return UserError(
            f"train.branch_from: {self.path} {problem}. To start from its weights alone, with a new optimizer, give it "
            "as model.init_from instead."
        )

    @cached_property
    def _state(self) -> dict[str, Any]:
        try:
            state = json.loads((self.path / TRAINER_STATE).read_bytes())
            return dict(state) | _Counts.model_validate(state).model_dump()
        except (OSError, ValueError, TypeError):
            raise UserError(
                f"{self.path} is not a whole checkpoint: {TRAINER_STATE} is missing or unreadable. Choose another."
            ) from None

    @property
    def _weight_files(self) -> list[Path]:
        return sorted(file for pattern in _WEIGHTS for file in self.path.glob(pattern))

    @property
    def _optimizer_file(self) -> Path:
        if self.universal:
            return self.universal / "optimizer_state.pt"
        of_fsdp = self.path / "optimizer.bin"
        return of_fsdp if of_fsdp.is_file() else self.path / "optimizer.pt"

    def _gathering_commands(self) -> Iterator[list[str]]:
        """Those still to be run, for a checkpoint of DeepSpeed, or of FSDP with `SHARDED_STATE_DICT`."""
        here, zero = str(self.path), self.path / f"global_step{self.step}"
        fsdp_weights, fsdp_optimizer = self.path / "pytorch_model_fsdp_0", self.path / "optimizer_0"
        if zero.is_dir() and not self.universal:
            folders = ["--input_folder", str(zero), "--output_folder", f"{zero}_universal"]
            yield ["python", "-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state"]
        if zero.is_dir() and not self._weight_files:
            yield ["python", str(self.path / "zero_to_fp32.py"), here, here]
        if fsdp_weights.is_dir() and not self._weight_files:
            yield ["accelerate", "merge-weights", str(fsdp_weights), here]
        if fsdp_optimizer.is_dir() and not self._optimizer_file.is_file():
            files = [str(fsdp_optimizer), str(self.path / "optimizer.bin")]
            yield ["python", "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", *files]


class _Unread:
    """In the place of an object in a pickle."""

    def __init__(self, *arguments: Any) -> None:
        pass
