"""GPT-2's GELU for a CPU, where torch's kernel for it spends its time in a slow `tanh`, forward and again backward.

Since 1 + tanh(u) = 2 sigmoid(2u), the same function is x sigmoid(Ax + Bx³). Its derivative is formed from that sigmoid
in the forward pass, and kept in place of the input.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.activations import GELUTanh, NewGELUActivation

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A


def speed_up(model: torch.nn.Module) -> None:
    """A published GPT-2's `gelu_new` is the same function too. On a GPU it becomes one kernel, in place of eight."""
    for name, module in list(model.named_modules()):
        if type(module) in (GELUTanh, NewGELUActivation):
            model.set_submodule(name, _GELU().train(module.training))


@contextmanager
def stock_kernel() -> Iterator[None]:
    """For users' own calls of the model, which may want a second derivative."""
    before, _GELU.tuned = _GELU.tuned, False
    try:
        yield
    finally:
        _GELU.tuned = before


class _GELU(GELUTanh):
    tuned = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.tuned and input.is_cpu and torch.compiler.is_compiling():  # which computes in fp32 from any input
            return input * torch.sigmoid(input * (_A + _B * input * input))
        if not (self.tuned and input.is_cpu and input.dtype == torch.float32):
            return super().forward(input)
        if input.requires_grad and torch.is_grad_enabled():
            return _WithDerivative.apply(input)
        return _gate(input).mul_(input)


def _gate(x: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(x.new_tensor(_A), x, x, value=_B).mul_(x).sigmoid_()


class _WithDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        gate = _gate(x)
        y = x * gate
        # gate + (1 - gate) y (A + 3Bx²)
        ctx.save_for_backward(torch.addcmul(x.new_tensor(_A), x, x, value=3 * _B).mul_(y).lerp_(x.new_ones(()), gate))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():  # `once_differentiable` would let a second derivative through without this term
            raise RuntimeError("The CPU's GELU has no second derivative. Set model.activation_function to gelu.")
        return ctx.saved_tensors[0].mul_(gradient)
