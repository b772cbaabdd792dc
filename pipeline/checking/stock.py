"""Times `transformers.Trainer`, in a process of its own: in ours it would take the launch's engine for its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

import torch

from pipeline.model.config import ModelConfig
from pipeline.recipe import Recipe
from pipeline.runtime.devices import is_out_of_memory, peak_memory_bytes
from pipeline.runtime.processes import Processes

_MOST_STEPS, _TIMING_SECONDS, _TIMEOUT_SECONDS = 12, 6, 90
# What launchers set, and Accelerate reads.
_LAUNCH_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_", "PMI_", "OMPI_", "MV2_", "MPI_")
_ENGINE_VARIABLES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def timed_enough(seconds: list[float]) -> bool:
    """Given each step's so far. The first doesn't count: it compiles, and makes the optimizer's state."""
    return len(seconds) >= _MOST_STEPS or sum(seconds[1:]) >= _TIMING_SECONDS


def typical(seconds: list[float]) -> float:
    return median(seconds[len(seconds) // 2 :])


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    peak_bytes: int
    micro_batch_size: int


class _Request(TypedDict):
    """What the process that runs stock `Trainer` is given, as JSON."""

    folder: str
    block_size: int
    rows: int
    blocks: int
    arguments: dict[str, bool]
    """For `TrainingArguments`."""


def measure(
    recipe: Recipe, config: ModelConfig, blocks: int, device: torch.device, processes: Processes
) -> Result | str:
    """With steps of `blocks`, or why that couldn't be done."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCH_VARIABLES + _ENGINE_VARIABLES)}
    environment["OMP_NUM_THREADS"] = str(processes.threads)
    if device.type == "cuda":  # given more, it would use them all
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    train = recipe.train
    arguments = {"bf16": train.precision in ("bf16", "fp8"), "fp16": train.precision == "fp16"}
    arguments["use_cpu"] = device.type == "cpu"
    arguments["gradient_checkpointing"] = train.gradient_checkpointing
    block_size, rows = recipe.data.block_size, int(train.micro_batch_size)
    with TemporaryDirectory() as folder:
        config.to_transformers().save_pretrained(folder)
        request = _Request(folder=folder, block_size=block_size, rows=rows, blocks=blocks, arguments=arguments)
        command = [sys.executable, "-m", __name__, json.dumps(request)]
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return f"it took more than {_TIMEOUT_SECONDS} s"
        if done.returncode:
            return f"it ended with code {done.returncode}, saying {done.stderr.strip().rpartition(chr(10))[2][:200]!r}"
        return Result(**json.loads(Path(folder, "result.json").read_bytes()))


def _train(folder: str, block_size: int, rows: int, blocks: int, arguments: dict[str, Any]) -> Result:
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    micro_batches, config = -(-blocks // rows), AutoConfig.from_pretrained(folder)
    settings = TrainingArguments(
        folder,
        max_steps=_MOST_STEPS,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=micro_batches,
        save_strategy="no",
        report_to=[],
        **arguments,
    )
    seconds: list[float] = []

    class Clock(TrainerCallback):
        ended = time.perf_counter()

        def on_step_end(self, settings: Any, state: Any, control: Any, **others: Any) -> None:
            next(others["model"].parameters()).flatten()[0].item()  # waits for the device
            seconds.append(time.perf_counter() - self.ended)
            self.ended, control.should_training_stop = time.perf_counter(), timed_enough(seconds)

    tokens = torch.randint(config.vocab_size, (micro_batches * rows, block_size))
    examples = [{"input_ids": block, "labels": block} for block in tokens] * _MOST_STEPS
    Trainer(AutoModelForCausalLM.from_config(config), settings, train_dataset=examples, callbacks=[Clock()]).train()
    return Result(tokens.numel() / typical(seconds), peak_memory_bytes(settings.device), rows)


def _main(request: _Request) -> None:
    """It holds all of a micro-batch's logits, and so may need a smaller one than ours."""
    from pipeline.runtime.devices import release_memory

    while True:
        try:
            result = _train(**request)
            break
        except RuntimeError as error:
            if not is_out_of_memory(error) or request["rows"] == 1:
                raise
        request["rows"] //= 2
        release_memory()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
    Path(request["folder"], "result.json").write_text(json.dumps(asdict(result)), encoding="utf-8")


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
