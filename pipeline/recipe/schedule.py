"""The learning rate as a function of the step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.recipe import OptimizerSettings

_DEFAULT_WARMUP_SHARE = 0.02
_DEFAULT_FLOORS = {"cosine": 0.1, "wsd": 0.0}


@dataclass(frozen=True)
class Schedule:
    settings: OptimizerSettings
    steps: int
    branch_step: int = 0
    parent_learning_rates: Mapping[str, float] | None = None
    """At `branch_step`, for `optimizer.branch_ramp_steps` to start from."""

    @property
    def warmup_steps(self) -> int:
        given = self.settings.warmup_steps
        return round(_DEFAULT_WARMUP_SHARE * self.steps) if given is None else given

    def learning_rates(self, step: int) -> dict[str, float]:
        """`lr` and `muon_lr` at `step`, which counts from 1 to `steps`."""
        ramp_end = min(self.steps, self.branch_step + self.settings.branch_ramp_steps)
        if self.parent_learning_rates and step < ramp_end:
            done, end = (step - self.branch_step) / (ramp_end - self.branch_step), self.learning_rates(ramp_end)
            return {key: start + done * (end[key] - start) for key, start in self.parent_learning_rates.items()}
        return {key: getattr(self.settings, key) * self._share_of_peak(step) for key in ("lr", "muon_lr")}

    def _share_of_peak(self, step: int) -> float:
        settings, steps, warmup = self.settings, self.steps, self.warmup_steps
        floor = _DEFAULT_FLOORS[settings.schedule] if settings.min_lr_fraction is None else settings.min_lr_fraction
        if step <= warmup:
            return step / max(1, warmup)
        if settings.schedule == "cosine":
            height = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        else:
            decay = min(round(settings.decay_fraction * steps), steps - warmup)
            height = min(1.0, (steps - step) / decay) if decay else 1.0
        return floor + (1 - floor) * height
