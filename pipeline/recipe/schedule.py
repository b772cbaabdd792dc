"""The learning rate as a function of the step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pipeline.recipe import OptimizerSettings
from pipeline.recipe.scaling import scaled_to_run
from pipeline.recipe.schema.stages import Stage, stage_at, tokens_through

_DEFAULT_WARMUP_SHARE = 0.02
_DEFAULT_FLOORS = {"cosine": 0.1, "linear": 0.0, "wsd": 0.0}


@dataclass(frozen=True)
class Schedule:
    settings: OptimizerSettings
    steps: int
    branch_step: int = 0
    parent_learning_rates: Mapping[str, float] | None = None
    """At `branch_step`, for `optimizer.branch_ramp_steps` to start from."""
    stages: Sequence[Stage] = ()
    parent_scaled_for_tokens: int | None = None

    @property
    def warmup_steps(self) -> int:
        steps, fraction = self.settings.warmup_steps, self.settings.warmup_fraction
        if steps is not None:
            return steps
        return round(_DEFAULT_WARMUP_SHARE * self.span) if fraction is None else math.ceil(fraction * self.span)

    @property
    def floor(self) -> float:
        """The final learning rate, as a fraction of the peak."""
        given = self.settings.min_lr_fraction
        return _DEFAULT_FLOORS[self.settings.schedule] if given is None else given

    @property
    def lags(self) -> bool:
        """Whether it goes by the steps before this one, as the schedules of transformers' Trainer do."""
        given = self.settings.schedule_lags
        return self.settings.schedule == "linear" if given is None else given

    @property
    def scaled_for_tokens(self) -> int:
        """The length that `optimizer.base_tokens` is compared with. Neither a new stage nor a branch changes it."""
        return self.parent_scaled_for_tokens or round(self.span * self.stages[0].batch_tokens)

    @cached_property
    def scaled_settings(self) -> OptimizerSettings:
        """What the optimizer is given."""
        if not self.stages:
            return self.settings
        batch_tokens = self.stages[0].batch_tokens
        return scaled_to_run(self.settings, batch_tokens, self.scaled_for_tokens / batch_tokens)

    def learning_rates(self, step: int) -> dict[str, float]:
        """`lr` and `muon_lr` at `step`, which counts from 1 to `steps`."""
        ramp_end = min(self.steps, self.branch_step + self.settings.branch_ramp_steps)
        if self.parent_learning_rates and step < ramp_end:
            done, end = (step - self.branch_step) / (ramp_end - self.branch_step), self.learning_rates(ramp_end)
            return {key: start + done * (end[key] - start) for key, start in self.parent_learning_rates.items()}
        return {key: getattr(self.scaled_settings, key) * self._share_of_peak(step) for key in ("lr", "muon_lr")}

    def _share_of_peak(self, step: int) -> float:
        if self.stages and (stage := stage_at(self.stages, step)).lr:
            start, end = stage.lr
            return end + (start - end) * (stage.last_step - step) / stage.steps
        if step == 0:
            return 0.0
        settings, span = self.settings, self.span
        done = min(span, self._done(step - 1 if self.lags else step))
        warmup = self.warmup_steps if settings.warmup_steps is None else self._done(self.warmup_steps)
        if warmup and done <= warmup:
            return done / max(1, warmup)
        if settings.schedule == "cosine":
            height = (1 + math.cos(math.pi * (done - warmup) / (span - warmup))) / 2
        elif settings.schedule == "linear":
            height = (span - done) / (span - warmup)
        else:
            decay = min(round(settings.decay_fraction * span), span - warmup)
            height = min(1.0, (span - done) / decay) if decay else 1.0
        return self.floor + (1 - self.floor) * height

    def _done(self, step: int) -> float:
        """The schedule goes by tokens, which it counts in batches of the first stage."""
        if len(self.stages) < 2:
            return step
        return tokens_through(self.stages, step) / self.stages[0].batch_tokens + max(0, step - self.steps)

    @property
    def span(self) -> float:
        """Its length, in batches of the first stage."""
        tokens = self.settings.schedule_tokens
        return tokens / self.stages[0].batch_tokens if tokens else self._done(self.steps)
