"""Memory and bytes sent in one process of a large job: ours beside stock DeepSpeed's, and beside what `plan` says.

    python benchmarks/sharding.py stock [OVERRIDE…]  # exits 1 if we take more memory or send more than stock DeepSpeed
    python benchmarks/sharding.py plan [OVERRIDE…]   # exits 1 if `plan` is off by 10% in memory or 2% in bytes sent

Both run the real engines on fake tensors and torch's fake process group: see `counting.py`. Stock DeepSpeed is
transformers' own model and loss, fused AdamW, and DeepSpeed's defaults but for bf16 with gradients summed in fp32.
"""

import argparse
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext

import torch
from counting import Counts, count, count_engine, engine_spec, in_fake_job
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from pipeline import Recipe, load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.launch.parallelism import layout_sizes
from pipeline.parallel.zero import deepspeed


def count_stock(recipe: Recipe, launch: str) -> Counts:
    spec = engine_spec(recipe, launch)
    stage = spec.parallelism.zero_stage
    config = {
        "train_micro_batch_size_per_gpu": spec.micro_batch_size,
        "gradient_accumulation_steps": spec.accumulation_steps,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }

    def build() -> Callable[[], None]:
        deepspeed.init_distributed("fake", verbose=False)
        with deepspeed.zero.Init(config_dict_or_path=config) if stage == 3 else nullcontext(), no_init_weights():
            model = AutoModelForCausalLM.from_config(spec.config.to_transformers(), dtype=torch.bfloat16).train()
            model.tie_weights()
        if recipe.train.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        adamw = torch.optim.AdamW(model.parameters(), fused=True)
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)
        tokens = torch.zeros(spec.micro_batch_size, spec.block_size, dtype=torch.long)

        def step() -> None:
            for _ in range(spec.accumulation_steps):
                engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
                engine.step()

        return step

    return count(build)


def beside_stock(jobs: list[tuple[str, int, Recipe]]) -> bool:
    print("| Launch | Peak memory | Sent in a step | Of that, after the last matmul |\n|---|---|---|---|")
    passed = True
    for launch, processes, recipe in jobs:
        counts = {"ours": in_fake_job(processes, count_engine, recipe, launch)}
        counts["stock"] = in_fake_job(processes, count_stock, recipe, launch)
        passed &= counts["ours"].peak_bytes <= counts["stock"].peak_bytes
        passed &= counts["ours"].sent_bytes.total() <= counts["stock"].sent_bytes.total()
        if launch == "zero3":
            counts["ours in fp32"] = in_fake_job(processes, count_engine, recipe.with_train(precision="fp32"), launch)
            passed &= counts["ours"].sent_bytes.total() <= 0.8 * counts["ours in fp32"].sent_bytes.total()
        for name, each in counts.items():
            figures = each.peak_bytes, each.sent_bytes.total(), each.exposed_bytes
            print(f"| `{launch}`, {name} | {' | '.join(f'{n / 1e9:.2f} GB' for n in figures)} |", flush=True)
    return passed


def beside_plan(jobs: list[tuple[str, int, Recipe]]) -> bool:
    print("| Launch | Memory, planned | Counted | Error | Sent, planned | Counted | Error | Activations |")
    print("|---" * 8 + "|")
    passed = True
    for launch, processes, recipe in jobs:
        plan = make_plan(recipe, processes, "h100", launch).chosen
        counts, cells = in_fake_job(processes, count_engine, recipe, launch), []
        for planned, counted, allowed in (
            (plan.memory.total - plan.memory.runtime, counts.peak_bytes, 0.1),
            (plan.sent_bytes, counts.sent_bytes.total(), 0.02),
        ):
            cells += [f"{planned / 1e9:.2f} GB", f"{counted / 1e9:.2f} GB", f"{planned / counted - 1:+.1%}"]
            passed &= abs(planned / counted - 1) <= allowed
        print(
            f"| `{launch}` x {processes:,} | {' | '.join(cells)} | {counts.activation_bytes / 1e9:.2f} GB |", flush=True
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("beside", choices=["stock", "plan"])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--recipe", default="gpt-6.7b")
    parser.add_argument("--micro-batches", type=int, help="in a step: 2 beside stock, and 1 beside plan")
    parser.add_argument(
        "--launch",
        nargs="+",
        help="NAME or NAME:PROCESSES, as fsdp:64 or tp=8:64. ZeRO's work here grows with the number",
    )
    options = parser.parse_intermixed_args()
    compare, processes, micro_batches, launches = {
        "stock": (beside_stock, 8, 2, ["zero1", "zero2", "zero3"]),
        "plan": (beside_plan, 1024, 1, ["fsdp", "hsdp", "zero1:8", "zero2:8", "zero3:8"]),
    }[options.beside]
    recipe = load_recipe(options.recipe, ["train.precision=bf16", "train.micro_batch_size=1", *options.overrides])
    recipe = recipe.during(max(recipe.resolved_stages(), key=lambda stage: stage.block_size))
    warnings.simplefilter("ignore", FutureWarning)
    jobs = []
    for launch, _, given in (word.partition(":") for word in options.launch or launches):
        size = int(given or processes)
        readers = size // math.prod(layout_sizes(launch).get(key, 1) for key in ("tp", "sp"))
        blocks = readers * (options.micro_batches or micro_batches) * int(recipe.train.micro_batch_size)
        jobs.append((launch, size, recipe.with_train(batch_tokens=blocks * recipe.data.block_size)))
    raise SystemExit(not compare(jobs))


if __name__ == "__main__":
    main()
