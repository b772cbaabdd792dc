"""What is recorded of a step, and getting it off the device without waiting for that."""

import time
from collections.abc import Mapping
from typing import Any, TypedDict

import torch


class Metrics(TypedDict, total=False):
    """A line of `metrics.jsonl`, which also has whatever callbacks log."""

    step: int
    stage: str
    tokens: int
    seconds: float
    lr: float
    loss: float
    """The mean next-token loss over the labelled tokens."""
    labelled_tokens: int
    source_loss: dict[str, float]
    z_loss: float
    router_loss: float
    extra_loss: float
    expert_load: float
    grad_norm: float
    norms: dict[str, dict[str, float]]
    loss_scale: float
    skipped: bool
    spike: bool
    tokens_per_second: float
    mfu: float
    val_loss: float
    val_perplexity: float
    val_bits_per_byte: float
    val_sources: dict[str, float]
    val_fingerprint: str
    val_fingerprints: dict[str, str]
    tasks: dict[str, dict[str, Any]]


class Moment:
    """When a device has done all that it had been given by now."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._time = time.perf_counter()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for the moment to come."""
        if self._event and earlier._event:
            self._event.synchronize()
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


class Reading:
    """A step's results, on their way to the host in one copy."""

    def __init__(self, step: int, results: Mapping[str, torch.Tensor]) -> None:
        self.step = step
        self._shapes = {name: value.shape for name, value in results.items()}
        flat = torch.cat([value.float().flatten() for value in results.values()])
        self._values = flat.to("cpu", non_blocking=flat.is_cuda)
        self.ended = Moment(flat.device)

    def values(self) -> dict[str, Any]:
        """As numbers and lists, once `ended` has come."""
        parts = self._values.split([shape.numel() for shape in self._shapes.values()])
        return {
            name: part.view(shape).tolist() for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
