"""Matmuls by the fastest library that torch carries for this CPU, and linear layers that use them.

torch 2.13 sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, also inside torch, uses
it, and is twice as fast there. Everywhere else, and with `PIPELINE_MATMUL=torch`, these are torch's own matmuls.
"""

import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_CPU_INFO = Path("/proc/cpuinfo")

# An operator of our own, so that torch.compile calls it as it is.
_operators = torch.library.Library("clm_pipeline", "FRAGMENT")
_operators.define("linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")


def _onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN has only a reference kernel for other strides
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


_operators.impl("linear", _onednn_linear, "CPU")
_operators.impl("linear", lambda inputs, weight, bias: inputs.new_empty(*inputs.shape[:-1], len(weight)), "Meta")


def onednn_works() -> bool:
    """torch has no public way to ask for oneDNN, so its private operator is tried before it is trusted."""
    inputs, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    try:
        return torch.equal(_onednn_linear(inputs, weight, weight[:, 0].clone()), inputs @ weight.T + weight[:, 0])
    except (AttributeError, RuntimeError):
        return False


def _prefers_onednn() -> bool:
    if chosen := os.environ.get("PIPELINE_MATMUL"):
        return chosen == "onednn"
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and _CPU_INFO.exists() and "AuthenticAMD" in _CPU_INFO.read_text()


ONEDNN = _prefers_onednn() and onednn_works()


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear`, for where autograd isn't recording: `[..., k]` and `[n, k]` give `[..., n]`."""
    if not (ONEDNN and inputs.is_cpu and inputs.dtype == torch.float32):
        return torch.nn.functional.linear(inputs, weight, bias)
    matmul = torch.ops.clm_pipeline.linear if torch.compiler.is_compiling() else _onednn_linear
    return matmul(inputs, weight, bias)


def add_weight_gradient(total: torch.Tensor, outputs: torch.Tensor, inputs: torch.Tensor) -> None:
    """`total [n, k] += outputs.T @ inputs`, from `[tokens, n]` and a narrower `[tokens, k]`."""
    if ONEDNN and total.is_cpu:  # it copies a transposed left operand, and can't add in place
        total += linear(inputs.T, outputs.T).T.contiguous()
    else:
        total.addmm_(outputs.T, inputs)


def flops_per_second(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """This machine's best FLOP/s on large matmuls, measured now."""
    side = 1536 if device.type == "cpu" else 8192
    matrix, best = torch.randn(side, side, device=device, dtype=dtype), float("inf")
    for _ in range(12):
        began = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


def speed_up(model: torch.nn.Module, always: bool = False) -> torch.nn.Module:
    """Replace a model's linear layers, all but its output layer, where ours are faster, or `always`.

    Names and parameters stay as they are. Ours keep only the parameter itself for the backward pass. Under autocast
    torch would keep a 16-bit copy of each matrix, and so with sharded weights the whole model on every GPU.
    """
    if always or (ONEDNN and next(model.parameters()).is_cpu):
        output_layer = model.get_output_embeddings()  # type: ignore[operator]
        for name, layer in list(model.named_modules()):
            if type(layer) in (Conv1D, torch.nn.Linear) and layer is not output_layer:
                with torch.device("meta"):
                    ours = (
                        _Conv1D(layer.nf, layer.nx)
                        if isinstance(layer, Conv1D)
                        else _Linear(layer.in_features, layer.out_features)
                    )
                ours.weight, ours.bias = layer.weight, layer.bias
                model.set_submodule(name, ours.train(layer.training))
    return model


class _Conv1D(Conv1D):
    in_fp8: Any = None
    """Set by `fp8.convert`. It is for training: validation scores the model as it will be exported."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.in_fp8 is not None and self.training:
            return self.in_fp8(autocast(x), self.weight, self.bias)
        return _Matmul.apply(autocast(x), self.weight, self.bias, True)


class _Linear(torch.nn.Linear):
    in_fp8: Any = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.in_fp8 is not None and self.training:
            return self.in_fp8(autocast(x), self.weight.T, self.bias)
        return _Matmul.apply(autocast(x), self.weight, self.bias, False)


def autocast(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


class _Matmul(torch.autograd.Function):
    """`[..., k]` to `[..., n]`, in the inputs' precision. The weight is `[n, k]`, or `[k, n]` if `transposed`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, transposed: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.transposed, ctx.has_bias = transposed, bias is not None
        matrix = weight.to(inputs.dtype)
        return linear(inputs, matrix.T if transposed else matrix, None if bias is None else bias.to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        rows, row_gradients, matrix = inputs.flatten(0, -2), gradient.flatten(0, -2), weight.to(inputs.dtype)
        left, right = (rows, row_gradients) if ctx.transposed else (row_gradients, rows)
        # oneDNN copies a transposed left operand, so the narrower of the two goes on the left.
        if rows.is_cpu and left.shape[1] > right.shape[1]:
            weight_gradient = linear(right.T, left.T).T.contiguous()
        else:
            weight_gradient = linear(left.T, right.T)
        inputs_gradient = linear(gradient, matrix if ctx.transposed else matrix.T)
        bias_gradient = row_gradients.sum(0).to(weight.dtype) if ctx.has_bias else None
        return inputs_gradient, weight_gradient.to(weight.dtype), bias_gradient, None
