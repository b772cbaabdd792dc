"""The speed that a plan assumes."""

from dataclasses import dataclass

from pipeline.model.shape import Shape
from pipeline.planning.traffic import Transfer
from pipeline.recipe import Recipe
from pipeline.runtime.hardware import Gpu

# Shares of the peak FLOP/s. The GPUs' are guesses at a compiled run, and the CPU's is from benchmarks/throughput.py.
_USUAL_MFU = {"bf16": 0.40, "fp16": 0.25, "cpu": 0.6}
_WITH_RECOMPUTATION = 3 / 4


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    """Over all processes."""
    basis: str


def computing_share(
    flops: float, weights: list[Transfer], activations: list[Transfer], per_node: int, card: Gpu
) -> float:
    """Of a step in which a process does so many `flops`. It waits for activations, and for weights that come late."""
    computing = flops / (card.flops * _USUAL_MFU["bf16"])
    beside, waiting = (sum(each.seconds(per_node) for each in kind) for kind in (weights, activations))
    return computing / max(beside, computing + waiting)


def assumed_speed(
    recipe: Recipe, shape: Shape, gpus: int, card: Gpu | None, precision: str, mfu: float | None
) -> Speed:
    if card:
        peak, usual = card.flops * gpus, _USUAL_MFU["bf16" if card.has_bf16 else "fp16"]
        if precision == "fp32":  # TF32 has half the 16-bit FLOP/s, and older cards an eighth
            usual /= 2 if card.has_bf16 else 8
        of_peak = f"{card.flops / 1e12:,.0f} TFLOP/s on each GPU"
    else:
        from pipeline.model.forward import DTYPES
        from pipeline.model.matmul import flops_per_second
        from pipeline.runtime.devices import pick_device
        from pipeline.runtime.processor import has_fast_bf16

        dtype = DTYPES["bf16" if precision == "bf16" and has_fast_bf16() else "fp32"]
        peak, usual = flops_per_second(pick_device(cpu=True), dtype), _USUAL_MFU["cpu"]
        of_peak = f"the {peak / 1e9:,.0f} GFLOP/s at which this machine multiplies matrices"
    share = mfu or usual * (_WITH_RECOMPUTATION if recipe.train.gradient_checkpointing else 1)
    how = "as given" if mfu else "under every launch file. --mfu or --measure replaces this guess"
    return Speed(
        peak * share / shape.flops_per_token(recipe.data.block_size), f"MFU is {share:.0%} of {of_peak}, {how}."
    )
