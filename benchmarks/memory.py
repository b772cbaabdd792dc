"""`pipeline plan`'s memory beside the peak of a real run. Exits 1 if any is more than 15% off.

    python benchmarks/memory.py [--gpu]

On a CPU the peak is the main process's resident size. On a GPU it is what tensors took, so the plan's `runtime` part is
left out.
"""

import argparse
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch
from harness import GPT2_VOCABULARY, describe_machine, run, scratch, train_command, write_recipe

from pipeline import load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.runtime.hardware import identify

CHECKPOINTING, MUON = "train.gradient_checkpointing=true", "optimizer.name=muon"
BF16, LLAMA = "train.precision=bf16", "model.architecture=llama"
STOCK_OUTPUT_LAYER = "model={architecture: bert, config: {is_decoder: true}}"
# engine, processes, layers, width, vocabulary, block size, blocks a pass, passes, overrides
CPU_CASES = [
    ("single", 1, 4, 256, GPT2_VOCABULARY, 256, 8, 1, []),
    ("single", 1, 12, 768, GPT2_VOCABULARY, 1024, 1, 2, []),
    ("single", 1, 8, 256, 257, 512, 16, 1, []),
    ("single", 1, 8, 256, 257, 512, 16, 1, [CHECKPOINTING]),
    ("single", 1, 8, 512, 257, 128, 4, 2, [MUON, "checkpoint.every_steps=2"]),
    *((name, 2, 8, 512, GPT2_VOCABULARY, 256, 1, 2, []) for name in ("ddp", "zero1", "zero2", "zero3", "fsdp")),
    ("single", 1, 2, 256, GPT2_VOCABULARY, 256, 8, 1, [STOCK_OUTPUT_LAYER]),
    ("single", 1, 8, 512, GPT2_VOCABULARY, 512, 4, 1, [BF16]),
    ("single", 1, 16, 256, 257, 256, 16, 1, [CHECKPOINTING, LLAMA, BF16]),
    ("single", 1, 4, 256, 257, 2048, 2, 2, [LLAMA]),
    *((name, 2, 12, 384, 257, 256, 2, 1, [LLAMA]) for name in ("zero1", "zero2", "zero3", "fsdp")),
]
GPU_CASES = [
    ("single", 1, 12, 768, GPT2_VOCABULARY, 1024, 8, 2, []),
    ("single", 1, 12, 768, GPT2_VOCABULARY, 1024, 16, 2, [CHECKPOINTING]),
    ("single", 1, 24, 1024, GPT2_VOCABULARY, 1024, 4, 2, []),
    ("single", 1, 8, 512, 257, 2048, 16, 2, [MUON]),
    *((engine, 1, 12, 768, GPT2_VOCABULARY, 1024, 8, 2, []) for engine in ("zero2", "zero3", "fsdp")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--cases", type=int, nargs="*", help="which ones, counted from 0")
    parser.add_argument("--rehearse", action="store_true", help="one tiny case, whose error doesn't count")
    options = parser.parse_args()
    device = getattr(identify(torch.cuda.get_device_name()), "name", "h100") if options.gpu else "cpu"
    cases, errors = GPU_CASES if options.gpu else CPU_CASES, []
    cases = [("single", 1, 1, 32, 257, 16, 2, 1, [])] if options.rehearse else cases
    cases = [case for case in cases if not case[0].startswith("zero") or find_spec("deepspeed")]
    print(f"{describe_machine()}\n\n| Engine | Layers, width, vocabulary | A pass | Planned | Measured | Error |")
    print("|---|---|---|---|---|---|")
    with scratch():
        for case in options.cases or range(len(cases)):
            engine, processes, layers, width, vocabulary, block_size, blocks, passes, overrides = cases[case]
            batch_tokens = processes * passes * blocks * block_size
            path = write_recipe(
                layers,
                width,
                vocabulary,
                block_size,
                steps=4,
                batch_tokens=batch_tokens,
                micro_batch_size=blocks,
                cpu_precision="fp32",
            )
            launch = "ddp" if engine == "single" else engine
            memory = make_plan(load_recipe(path, overrides), processes, device, launch).chosen.memory
            planned = memory.total - memory.runtime * options.gpu
            shutil.rmtree("run", ignore_errors=True)
            run(train_command(path, "run_dir=run", *overrides, engine=engine, processes=processes))
            measured = json.loads(Path("run/summary.json").read_text())["hardware"]["peak_memory_bytes"]
            errors.append(planned / measured - 1)
            where = ", ".join([f"{engine} x {processes}", *(f"`{override}`" for override in overrides)])
            print(
                f"| {where} | {layers}, {width}, {vocabulary} | {blocks} x {block_size} | {planned / 1e9:.2f} GB "
                f"| {measured / 1e9:.2f} GB | {errors[-1]:+.0%} |",
                flush=True,
            )
    raise SystemExit(max(map(abs, errors)) > 0.15 and not options.rehearse)


if __name__ == "__main__":
    main()
