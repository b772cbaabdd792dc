"""`pipeline train`, as users run it, beside `transformers.Trainer` and nanoGPT.

    python benchmarks/throughput.py vocabulary 124m bytes gemma2 experts --nanogpt PATH_TO_A_CHECKOUT

All have the same model, batch, precision, dropout (none) and threads, and take turns. Ours picks its own micro-batch.
On a CPU it takes the first steps of a long run, and so decides for itself whether to compile.
A step is timed from the end of the last one, so loading and logging count. Speed is from the median step after warming
up, over all rounds. Memory is the process's peak, from start to exit. A contender that fails is named, and
the rest go on.
"""

import argparse
import json
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from harness import GPT2_VOCABULARY, describe_machine, run, scratch, step_seconds, train_command, write_recipe
from peers import Work, nanogpt_command, nanogpt_options, nanogpt_step_seconds, trainer_command, write_nanogpt_data

from pipeline import load_recipe
from pipeline.data.corpus import prepare
from pipeline.model import matmul
from pipeline.model.config import build_config

GEMMA = {"architecture": "gemma2", "n_kv_head": 2, "n_inner": 1024, "config": {"sliding_window": 128}}
EXPERTS = {"architecture": "olmoe", "n_inner": 256, "config": {"num_experts": 8, "num_experts_per_tok": 2}}
ROWS = {
    "vocabulary": Work(4, 256, GPT2_VOCABULARY, 256, micro_batch_size=8, passes=1, steps=7, warm_up=3),
    "124m": Work(12, 768, GPT2_VOCABULARY, 1024, micro_batch_size=1, passes=1, steps=6, warm_up=3),
    "bytes": Work(4, 128, 257, 64, micro_batch_size=12, passes=1, steps=400, warm_up=40),
    "gemma2": Work(4, 256, GPT2_VOCABULARY, 512, micro_batch_size=4, passes=1, steps=7, warm_up=3, model=GEMMA),
    "experts": Work(4, 256, GPT2_VOCABULARY, 256, micro_batch_size=8, passes=1, steps=7, warm_up=3, model=EXPERTS),
    # Trainer holds a micro-batch's logits, and 32 blocks are the most that then fit in 80 GB.
    "h100": Work(12, 768, GPT2_VOCABULARY, 1024, micro_batch_size=32, passes=16, steps=10, warm_up=4, on_gpu=True),
    "rehearsal": Work(1, 32, 257, 16, micro_batch_size=2, passes=1, steps=4, warm_up=2),
}
TUNED = "Trainer, tuned"
LONG_RUN_STEPS = 100_000
COMPILED = "train.compile=true"
# What we tell glibc on a CPU. The tuned Trainer gets it too.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

Measurement = tuple[list[float], int | None]
"""Each step's seconds, and the peak memory."""


def write_work(work: Work) -> Path:
    train = {"steps": work.steps, "batch_tokens": work.batch_tokens}
    # A real run on a GPU is long enough for `compile: auto`, and these few steps are not.
    train |= {"compile": True} if work.on_gpu else {"precision": "bf16" if work.in_bf16 else "fp32"}
    return write_recipe(work.layers, work.width, work.vocabulary, work.block_size, work.model, **train)


def ours(work: Work, *overrides: str) -> Measurement:
    shutil.rmtree("run", ignore_errors=True)
    if not work.on_gpu and work is not ROWS["rehearsal"]:
        overrides = (f"train={{steps: {LONG_RUN_STEPS}, stop_at_step: {work.steps}}}", *overrides)
    finished = run(train_command("recipe.yaml", "run_dir=run", "eval.samples=0", *overrides))
    print(*(line for line in finished.output.splitlines() if "falling back" in line or "compiled;" in line), sep="\n")
    peak = finished.peak_bytes
    if work.on_gpu:
        peak = json.loads(Path("run/summary.json").read_text())["hardware"]["peak_memory_bytes"]
    return step_seconds("run", work.warm_up), peak


def trainer(work: Work, best: bool) -> Measurement:
    finished = run(trainer_command(work, best), KEEP_FREED_MEMORY if best else None)
    result = json.loads(Path("trainer.json").read_text())
    return result["seconds"][work.warm_up :], result["gpu_bytes"] or finished.peak_bytes


def nanogpt(work: Work, checkout: Path) -> Measurement:
    finished = run(nanogpt_command(checkout, **nanogpt_options(work, compiled=work.on_gpu)))
    return nanogpt_step_seconds(finished.output)[work.warm_up :], None if work.on_gpu else finished.peak_bytes


def contenders(work: Work, checkout: Path | None, only: list[str]) -> dict[str, Callable[[], Measurement]]:
    found = {"ours": partial(ours, work), TUNED: partial(trainer, work, True)}
    found["Trainer, defaults"] = partial(trainer, work, False)
    if checkout and not work.model:
        found["nanoGPT"] = partial(nanogpt, work, checkout)
    if not only:
        return found
    found["ours, compiled"] = partial(ours, work, COMPILED)
    found["ours, flash attention"] = partial(ours, work, COMPILED, "train.attention_kernel=flash")
    return {name: found[name] for name in only}


def compare(name: str, rounds: int, checkout: Path | None, only: list[str], bf16: bool) -> bool:
    """Whether every contender ran."""
    work = replace(ROWS[name], bf16_on_cpu=True) if bf16 else ROWS[name]
    recipe = load_recipe(write_work(work))
    stream = prepare(recipe.data).sources[0].train
    tokens = stream.read(0, min(len(stream), 1_000_000))
    write_nanogpt_data("tokens", tokens, tokens, None if work.vocabulary == GPT2_VOCABULARY else work.vocabulary)
    config = build_config(recipe.model, work.block_size, work.vocabulary, 0)
    config.to_transformers().save_pretrained("config")

    where = torch.device("cuda" if work.on_gpu else "cpu"), torch.bfloat16 if work.in_bf16 else torch.float32
    seconds, memory, rates, failed = defaultdict(list), defaultdict(list), [], False
    for _ in range(rounds):
        for who, measure in contenders(work, checkout, only).items():
            rates.append(matmul.flops_per_second(*where) if name != "rehearsal" else 1e9)
            torch.cuda.empty_cache()
            try:
                steps, peak = measure()
            except SystemExit as failure:
                failed = not print(f"{who}: {failure}", flush=True)
                continue
            print(f"{who}: {work.batch_tokens / statistics.median(steps):,.0f} tokens/s", flush=True)
            seconds[who] += steps
            memory[who] += [peak] if peak else []

    rate = statistics.median(rates)
    speeds = {who: work.batch_tokens / statistics.median(steps) for who, steps in seconds.items()}
    baseline = TUNED if TUNED in speeds else next(iter(speeds), "")
    print(f"\n{name}: {work.batch_tokens:,} tokens a step. The machine multiplies at {rate / 1e9:,.0f} GFLOP/s.\n")
    print(f"| | Tokens/s | To {baseline} | Peak memory | Share of the multiply rate |\n|---|---|---|---|---|")
    for who, speed in speeds.items():
        peak = f"{statistics.median(memory[who]) / 1e9:.2f} GB" if memory[who] else "not known"
        share = speed * config.shape.flops_per_token(work.block_size) / rate
        print(f"| {who} | {speed:,.0f} | {speed / speeds[baseline]:.2f}x | {peak} | {share:.0%} |", flush=True)
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--nanogpt", type=lambda path: Path(path).resolve(), help="a checkout of karpathy/nanoGPT")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--bf16", action="store_true", help="on a CPU, in place of fp32")
    names = ["ours", "ours, compiled", "ours, flash attention", TUNED, "Trainer, defaults", "nanoGPT"]
    parser.add_argument(
        "--only", nargs="+", default=[], choices=names, help="contenders, and the only way to a variant"
    )
    options = parser.parse_args()
    print(describe_machine())
    with scratch():
        ran = [compare(name, options.rounds, options.nanogpt, options.only, options.bf16) for name in options.rows]
    raise SystemExit(not all(ran))


if __name__ == "__main__":
    main()
