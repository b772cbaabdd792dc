"""`pipeline train`, as users run it, beside `transformers.Trainer` and nanoGPT.

    python benchmarks/throughput.py vocabulary 124m bytes --nanogpt PATH_TO_A_CHECKOUT

All have the same shape, batch, precision, dropout (none) and threads, and take turns. Speed is from the median step
after warming up, over all rounds. Memory is the process's peak, from start to exit.
"""

import argparse
import json
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import GPT2_VOCABULARY, describe_machine, run, scratch, step_seconds, train_command, write_recipe
from peers import Work, nanogpt_command, nanogpt_options, nanogpt_step_seconds, trainer_command, write_nanogpt_data

from pipeline import load_recipe
from pipeline.data.corpus import prepare
from pipeline.model import matmul
from pipeline.model.config import build_config

ROWS = {
    "vocabulary": Work(4, 256, GPT2_VOCABULARY, 256, micro_batch_size=8, passes=1, steps=7, warm_up=3),
    "124m": Work(12, 768, GPT2_VOCABULARY, 1024, micro_batch_size=1, passes=1, steps=6, warm_up=3),
    "bytes": Work(4, 128, 257, 64, micro_batch_size=12, passes=1, steps=120, warm_up=20),
    "h100": Work(12, 768, GPT2_VOCABULARY, 1024, micro_batch_size=32, passes=16, steps=10, warm_up=3, on_gpu=True),
}
BASELINE = "Trainer, defaults"
# What we tell glibc on a CPU. Trainer at its best gets it too.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

Measurement = tuple[list[float], int | None]
"""Each step's seconds, and the peak memory."""


def ours(work: Work, *overrides: str, **environment: str) -> Measurement:
    shutil.rmtree("run", ignore_errors=True)
    finished = run(train_command("recipe.yaml", "run_dir=run", *overrides), environment)
    gpu_bytes = json.loads(Path("run/summary.json").read_text())["hardware"]["peak_memory_bytes"]
    return step_seconds("run", work.warm_up), gpu_bytes if work.on_gpu else finished.peak_bytes


def trainer(work: Work, best: bool) -> Measurement:
    finished = run(trainer_command(work, best), KEEP_FREED_MEMORY if best else None)
    result = json.loads(Path("trainer.json").read_text())
    return result["seconds"][work.warm_up :], result["gpu_bytes"] or finished.peak_bytes


def nanogpt(work: Work, checkout: Path, compiled: bool) -> Measurement:
    finished = run(nanogpt_command(checkout, **nanogpt_options(work, compiled)))
    return nanogpt_step_seconds(finished.output)[work.warm_up :], None if work.on_gpu else finished.peak_bytes


def contenders(work: Work, checkout: Path | None) -> dict[str, Callable[[], Measurement]]:
    # A real run on a GPU is long enough for `compile: auto`, and these few steps are not.
    same = [f"train.micro_batch_size={work.micro_batch_size}", *["train.compile=true"] * work.on_gpu]
    found = {"pipeline": partial(ours, work, *same)}
    if matmul.ONEDNN and not work.on_gpu:
        found["pipeline, PIPELINE_MATMUL=torch"] = partial(ours, work, *same, PIPELINE_MATMUL="torch")
    if not work.on_gpu:
        found["pipeline, compiled"] = partial(ours, work, *same, "train.compile=true")
    found |= {BASELINE: partial(trainer, work, False), "Trainer, at its best": partial(trainer, work, True)}
    if checkout:
        found["nanoGPT" + ", compiled" * work.on_gpu] = partial(nanogpt, work, checkout, compiled=work.on_gpu)
    return found


def compare(name: str, rounds: int, checkout: Path | None, only: list[str]) -> None:
    work = ROWS[name]
    path = write_recipe(
        work.layers, work.width, work.vocabulary, work.block_size, steps=work.steps, batch_tokens=work.batch_tokens
    )
    stream = prepare(load_recipe(path).data).sources[0].train
    tokens = stream.read(0, min(len(stream), 1_000_000))
    write_nanogpt_data("tokens", tokens, tokens, None if work.vocabulary == GPT2_VOCABULARY else work.vocabulary)
    where = (torch.device("cuda"), torch.bfloat16) if work.on_gpu else (torch.device("cpu"), torch.float32)
    seconds, memory, rates = defaultdict(list), defaultdict(list), []
    for _ in range(rounds):
        for who, measure in contenders(work, checkout).items():
            if not only or who in (*only, BASELINE):
                rates.append(matmul.flops_per_second(*where))
                steps, peak = measure()
                seconds[who] += steps
                memory[who] += [peak] if peak else []

    shape = build_config(load_recipe(path).model, work.block_size, work.vocabulary, 0).shape
    rate, speeds = (
        statistics.median(rates),
        {who: work.batch_tokens / statistics.median(s) for who, s in seconds.items()},
    )
    print(f"\n{name}: {work.batch_tokens:,} tokens a step. The machine multiplies at {rate / 1e9:,.0f} GFLOP/s.\n")
    print("| | Tokens/s | To Trainer | Peak memory | Share of the multiply rate |\n|---|---|---|---|---|")
    for who, speed in speeds.items():
        peak = f"{statistics.median(memory[who]) / 1e9:.2f} GB" if memory[who] else "not known"
        share = speed * shape.flops_per_token(work.block_size) / rate
        print(f"| {who} | {speed:,.0f} | {speed / speeds[BASELINE]:.2f}x | {peak} | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--nanogpt", type=lambda path: Path(path).resolve(), help="a checkout of karpathy/nanoGPT")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", action="append", default=[], help="a contender to run beside the default Trainer")
    options = parser.parse_args()
    print(describe_machine())
    with scratch():
        for name in options.rows:
            compare(name, options.rounds, options.nanogpt, options.only)


if __name__ == "__main__":
    main()
