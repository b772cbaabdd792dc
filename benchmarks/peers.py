"""The trainers that we are compared with. Each reads the same tokens, and runs in a process of its own.

Run as a script, this file is `transformers.Trainer`.
"""

import json
import pickle
import re
import sys
import time
from dataclasses import asdict, dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Work:
    layers: int
    width: int
    vocabulary: int
    block_size: int
    micro_batch_size: int
    passes: int
    steps: int
    warm_up: int
    on_gpu: bool = False
    model: dict[str, Any] | None = None
    """Other keys of our recipe's `model`."""
    bf16_on_cpu: bool = False

    @property
    def in_bf16(self) -> bool:
        return self.on_gpu or self.bf16_on_cpu

    @property
    def heads(self) -> int:
        return max(4, self.width // 64)

    @property
    def batch_tokens(self) -> int:
        return self.block_size * self.micro_batch_size * self.passes


def write_nanogpt_data(name: str, train: np.ndarray, validation: np.ndarray, vocabulary: int | None) -> None:
    """Without a vocabulary size, nanoGPT takes GPT-2's and pads it, which is its fastest."""
    folder = Path("data", name)
    folder.mkdir(parents=True, exist_ok=True)
    train.astype(np.uint16).tofile(folder / "train.bin")
    validation.astype(np.uint16).tofile(folder / "val.bin")
    (folder / "meta.pkl").unlink(missing_ok=True)
    if vocabulary:
        (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocabulary}))


def nanogpt_command(checkout: Path, *arguments: str, **options: object) -> list[str]:
    """Its `train.py`, run from our working directory, where it looks for its data and its option parser."""
    if not Path("configurator.py").exists():
        Path("configurator.py").symlink_to(checkout / "configurator.py")
    return [
        sys.executable,
        str(checkout / "train.py"),
        *arguments,
        *(f"--{key}={value}" for key, value in options.items()),
    ]


def nanogpt_options(work: Work, compiled: bool) -> dict[str, object]:
    return {
        "dataset": "tokens",
        "n_layer": work.layers,
        "n_head": work.heads,
        "n_embd": work.width,
        "bias": True,
        "block_size": work.block_size,
        "batch_size": work.micro_batch_size,
        "gradient_accumulation_steps": work.passes,
        "max_iters": work.steps - 1,
        "eval_iters": 1,
        "device": "cuda" if work.on_gpu else "cpu",
        "dtype": "bfloat16" if work.in_bf16 else "float32",
        "compile": compiled,
    }


def nanogpt_step_seconds(output: str) -> list[float]:
    return [float(milliseconds) / 1000 for milliseconds in re.findall(r"^iter \d+: .* time ([\d.]+)ms", output, re.M)]


def trainer_command(work: Work, best: bool) -> list[str]:
    return [sys.executable, __file__, json.dumps({"work": asdict(work), "best": best})]


def run_trainer(work: Work, best: bool) -> None:
    """With its defaults, or tuned: compiled, with one-kernel GELU, no cache, and on a GPU a padded vocabulary."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: object, **options: object) -> None:
            if work.on_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    tokens = torch.from_numpy(np.fromfile("data/tokens/train.bin", np.uint16).astype(np.int64))
    # Enough for every step in one epoch, so that no batch is short.
    needed = islice(cycle(tokens.split(work.block_size)[:-1]), work.steps * work.passes * work.micro_batch_size)
    blocks = [{"input_ids": block, "labels": block} for block in needed]
    config = AutoConfig.from_pretrained("config")  # our own run's
    config.use_cache = not best
    if best and work.on_gpu:
        config.vocab_size = -(-work.vocabulary // 128) * 128
    if config.model_type == "gpt2" and not best:
        config.activation_function = "gelu_new"
    if hasattr(config, "output_router_logits"):  # without which it has no router loss
        config.output_router_logits = True
    arguments = TrainingArguments(
        output_dir="trainer",
        max_steps=work.steps,
        per_device_train_batch_size=work.micro_batch_size,
        gradient_accumulation_steps=work.passes,
        bf16=work.in_bf16,
        use_cpu=not work.on_gpu,
        save_strategy="no",
        report_to=[],
        **({"torch_compile": True, "optim": "adamw_torch_fused", "logging_nan_inf_filter": False} if best else {}),
    )
    Trainer(AutoModelForCausalLM.from_config(config), arguments, train_dataset=blocks, callbacks=[Clock()]).train()
    seconds = [later - earlier for earlier, later in pairwise(ends)]
    gpu_bytes = torch.cuda.max_memory_allocated() if work.on_gpu else None
    Path("trainer.json").write_text(json.dumps({"seconds": seconds, "gpu_bytes": gpu_bytes}))


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    run_trainer(Work(**request["work"]), request["best"])
