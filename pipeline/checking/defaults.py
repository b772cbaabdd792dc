"""What is checked when no recipe is given. No torch, since `submit` asks too."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.launch.parallelism import Parallelism
from pipeline.recipe import Recipe, load_recipe


def default_recipe(on_gpu: bool, overrides: Sequence[str] = ()) -> Recipe:
    """It has AdamW, which every engine takes. Its data is never read."""
    return load_recipe("gpt2-small" if on_gpu else "tiny", ["run_dir=runs/check", "optimizer.name=adamw", *overrides])


def for_any_batch(parallelism: Parallelism) -> Parallelism:
    """Without what the launch file repeats of one recipe's batch."""
    file = parallelism.deepspeed
    if file:
        file = replace(file, values={key: value for key, value in file.values.items() if key != "train_batch_size"})
    return replace(parallelism, accumulation_steps=None, deepspeed=file)
