"""Runs a layer's experts as grouped matmuls, in the precision of autocast."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from pipeline.model.introspection import is_experts

_EXPERTS = "clm_pipeline"
_ALIGNMENT = 8  # grouped matmuls need rows of whole 16 bytes


def can_group(model: Any) -> bool:
    experts = list(filter(is_experts, model.modules()))
    sides = (side for module in experts for p in module.parameters() if p.ndim == 3 for side in p.shape[1:])
    return (
        bool(experts) and all(hasattr(m, "is_transposed") for m in experts) and not any(s % _ALIGNMENT for s in sides)
    )


def choose_kernel(model: Any, grouped: bool) -> None:
    model.config._experts_implementation = _EXPERTS if grouped else "eager"


class _Autocast:
    """An experts module whose matrices read as 16-bit."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self._module, self._dtype = module, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value.to(self._dtype) if isinstance(value, torch.Tensor) and value.ndim == 3 else value


def _grouped(module: Any, hidden: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """transformers 5.27 multiplies in the weights' own precision, and a GPU's fp32 grouped matmul is a loop."""
    if torch.is_autocast_enabled(hidden.device.type):
        module = _Autocast(module, torch.get_autocast_dtype(hidden.device.type))
    return _STOCK_GROUPED(module, hidden, *arguments, **options)


_STOCK_GROUPED = ExpertsInterface()["grouped_mm"]
ExpertsInterface.register(_EXPERTS, _grouped)
