"""Each process's host memory as the model grows, and what it parses of a checkpoint that 1,024 processes saved.

    python benchmarks/host_memory.py              # loading, resuming and exporting
    python benchmarks/host_memory.py --manifest   # 1,024 processes

Put another checkout on PYTHONPATH to measure that one. It needs Linux.

The model is a Mixtral, published in bf16 with a tensor for each expert, and it grows in depth. Two FSDP processes
continue it, stop and resume, and one process exports it. A figure is the largest rise in any process's resident memory,
mapped files included, from before the command until its engine is built. On a CPU the process's own shard of the
weights and the optimizer is in host memory too, so that is subtracted from the peak while the engine is being built.

With `--manifest`, the real saver writes each process's file in turn, with FSDP's ranges of a Llama's parameters and of
AdamW's state, but only one number for each tensor. A new process then opens the checkpoint as a resuming one does.
"""

import argparse
import json
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

import forking
import torch
from harness import describe_machine, scratch
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline import load_recipe, train
from pipeline.recipe import CheckpointSettings
from pipeline.runs.checkpoints.format import Checkpoint
from pipeline.runs.checkpoints.saving import Saver, ShardToSave
from pipeline.runs.checkpoints.state import DataState, RunState
from pipeline.runs.folder import RunFolder
from pipeline.runtime.mesh import FlatPlacement
from pipeline.runtime.processes import Processes
from pipeline.tokenization.tokenizer import load_tokenizer
from pipeline.training import setup
from pipeline.training.export import export_checkpoint

DEPTHS, PROCESSES, MANY_PROCESSES = (2, 4, 8, 16), 2, 1024
MIXTRAL = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
MIXTRAL |= {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
LLAMAS = {
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}
RECIPE = """
run_dir: run
model: {init_from: published}
data: {sources: corpus.txt, block_size: 16, validation: 0}
train: {steps: 10, batch_tokens: 32, micro_batch_size: 1, precision: fp32, compile: false, verify: false}
eval: {samples: 0}
checkpoint: {keep: 2}
"""


def peak_bytes() -> int:
    """Of resident memory, since the last call."""
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(kilobytes)


def resident_bytes() -> int:
    peak_bytes()
    return peak_bytes()


def report(figures: Any) -> None:
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(figures))


def largest(engine: str, processes: int, *call: Any) -> Any:
    """Of what the processes report."""
    forking.launch(engine, processes, *call)
    return max(json.loads(Path(f"{rank}.json").read_text()) for rank in range(processes))


def publish(layers: int) -> None:
    config = AutoConfig.for_model("mixtral", num_hidden_layers=layers, **MIXTRAL)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained("published", max_shard_size="100MB")
    load_tokenizer("bytes").pretrained.save_pretrained("published")
    report(model.num_parameters())


def train_until(step: int) -> None:
    before, build = resident_bytes(), setup._engine

    def measured(*arguments: Any) -> Any:
        until_now, engine = peak_bytes(), build(*arguments)
        owners = [shard.owner for shard in engine.shards]
        states = [value for owner in owners for value in engine.optimizer.state_of(owner).values()]
        report(max(until_now, peak_bytes() - sum(tensor.nbytes for tensor in owners + states)) - before)
        return engine

    setup._engine = measured
    train(load_recipe("recipe.yaml", [f"train.stop_at_step={step}"]))


def export(average: int) -> None:
    before = resident_bytes()
    export_checkpoint("run", Path(f"export-{average}"), average)
    report(peak_bytes() - before)


def as_the_model_grows() -> None:
    Path("corpus.txt").write_text(" ".join(map(str, range(2000))))
    Path("recipe.yaml").write_text(RECIPE)
    print(f"| Parameters | In fp32 | `init_from` | Resuming | Export | With `--average 2` |\n{'|---' * 6}|")
    for layers in DEPTHS:
        parameters = largest("single", 1, publish, layers)
        sizes = [4 * parameters, *(largest("fsdp", PROCESSES, train_until, step) for step in (1, 2))]
        sizes += [largest("single", 1, export, average) for average in (1, 2)]
        print(f"| {parameters / 1e6:.0f}M | {' | '.join(f'{size / 1e6:,.0f} MB' for size in sizes)} |", flush=True)
        for folder in ("published", "run", "export-1", "export-2"):
            shutil.rmtree(folder)


def save_as_many(name: str) -> None:
    with torch.device("meta"):
        config = AutoConfig.for_model("llama", vocab_size=128256, num_key_value_heads=8, **LLAMAS[name])
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).named_parameters()}
    state = RunState.initial(DataState(order_format=1, digests=[], blocks_used=[], position=0))
    for rank in reversed(range(MANY_PROCESSES)):  # The main process waits for the others.
        parts = []
        for parameter, shape in shapes.items():
            share = -(-shape[0] // MANY_PROCESSES) * shape[1:].numel()
            start, stop = rank * share, min(shape.numel(), (rank + 1) * share)
            tensors = {kind: torch.zeros(1, dtype=torch.int32) for kind in ("weights", "exp_avg", "exp_avg_sq")}
            if start < stop:
                parts.append(ShardToSave(parameter, shape, start, stop, tensors, FlatPlacement()))
        with Saver(RunFolder(Path(name)), CheckpointSettings(), {}, Processes(rank, MANY_PROCESSES), "0") as saver:
            saver.save(state, parts, {}, {}, wait=True)
    report(len(shapes))


def open_checkpoint(path: Path) -> None:
    before, began = resident_bytes(), time.process_time()
    checkpoint = Checkpoint(path)
    if damage := checkpoint.damage(Processes(0, MANY_PROCESSES)):
        raise SystemExit(damage)
    checkpoint.reader().elements("weights", "model.norm.weight", 0, 1)
    report([time.process_time() - began, peak_bytes() - before])


def with_many_processes() -> None:
    print(f"| Llama | Parameter tensors | `checkpoint.json` | CPU time to open it | Memory |\n{'|---' * 5}|")
    for name in LLAMAS:
        tensors, path = largest("single", 1, save_as_many, name), Path(name, "checkpoints/step-0")
        seconds, memory = largest("single", 1, open_checkpoint, path)
        size = (path / "checkpoint.json").stat().st_size
        print(f"| {name} | {tensors} | {size / 1e6:.2f} MB | {seconds:.2f} s | {memory / 1e6:,.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--manifest", action="store_true")
    measure = with_many_processes if parser.parse_args().manifest else as_the_model_grows
    print(f"{describe_machine()}\n")
    with scratch():
        measure()


if __name__ == "__main__":
    main()
