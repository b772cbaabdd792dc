"""Which library multiplies fp32 matrices on this CPU, and how fast a device multiplies.

torch 2.13 sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, also inside torch, uses
it, and is twice as fast there. torch calls oneDNN once it is allowed to round fp32 to bf16. oneDNN has such kernels
only for Intel's AMX, so on other processors it multiplies in full fp32 all the same.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch.nn.functional import linear

from pipeline.runtime.processor import is_amd_with_avx512

_THROUGH_ONEDNN = "medium"


@contextmanager
def fp32_precision(level: str) -> Iterator[None]:
    """`level` is one of `torch.set_float32_matmul_precision`'s, and holds for the whole process."""
    # torch refuses to say its level once a program has set either of these itself, so we infer it from them.
    cuda, onednn = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = cuda.fp32_precision, onednn.fp32_precision
    level_before = "medium" if before == ("tf32", "bf16") else "high" if before[0] == "tf32" else "highest"
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level_before)
        cuda.fp32_precision, onednn.fp32_precision = before


def fastest_exact_level(device: torch.device) -> str:
    """For `fp32_precision`: the fastest level at which this device rounds no input."""
    return _THROUGH_ONEDNN if device.type == "cpu" and uses_onednn() else "highest"


@cache
def uses_onednn() -> bool:
    chosen = os.environ.get("PIPELINE_MATMUL")
    return (chosen == "onednn" if chosen else is_amd_with_avx512()) and _onednn_keeps_every_bit()


@torch.autocast("cpu", enabled=False)
def _onednn_keeps_every_bit() -> bool:
    """Nothing promises it, so it is tried: on a vector, a matrix and a batch, each of which has its own kernel."""
    matrix, identity = 1 + torch.arange(256.0**2).view(256, 256) * 2**-23, torch.eye(256)
    pairs = [(matrix[1:2], identity), (matrix, identity), (matrix.view(2, 128, 256), identity.repeat(2, 1, 1))]
    with fp32_precision(_THROUGH_ONEDNN):
        return all(torch.equal(left @ right, left) for left, right in pairs)


def flops_per_second(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """This machine's best FLOP/s on large matmuls, measured now."""
    side = 1536 if device.type == "cpu" else 8192
    matrix, best = torch.randn(side, side, device=device, dtype=dtype), float("inf")
    with fp32_precision(fastest_exact_level(device)):
        for _ in range(12):
            began = time.perf_counter()
            linear(matrix, matrix)[0, 0].item()
            best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best
