"""The training loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.data.loader import Batch
from pipeline.data.order import stable_seed
from pipeline.devices import all_reduce
from pipeline.model.forward import TrainingModel
from pipeline.parallel import Engine
from pipeline.recipe import Recipe
from pipeline.recipe.schedule import Schedule
from pipeline.runs.checkpoints.format import RunState
from pipeline.training import stability
from pipeline.training.callbacks import Callbacks
from pipeline.training.checkpointer import Checkpointer
from pipeline.training.logger import Logger
from pipeline.training.sampler import Sampler
from pipeline.training.stopping import Stopper
from pipeline.training.validation import Validator


@dataclass
class Trainer:
    recipe: Recipe
    engine: Engine
    schedule: Schedule
    sampler: Sampler
    validator: Validator
    checkpointer: Checkpointer
    callbacks: Callbacks
    logger: Logger
    stopper: Stopper
    state: RunState

    def fit(self) -> str | None:
        """Train to the last step and return None, or stop early, saved, and return why."""
        self._begin()
        started, last_step = time.perf_counter() - self.state.seconds, self.schedule.steps
        batches = self._batches()
        while True:
            step = self.state.step + 1
            metrics = self._measured_step(step, batches)
            self.callbacks.fire("on_step_end", step, metrics)
            if step == last_step or self.validator.is_due(step):
                self._validate(step, metrics)
            metrics["seconds"] = time.perf_counter() - started
            self.logger.step(metrics)
            self.state = stability.advance(self.state, metrics)

            if self.recipe.train.on_spike == "rollback" and stability.has_jumped(self.state):
                self.state = self.checkpointer.roll_back(self.state)
                batches = self._batches()
                continue
            stability.refuse_to_go_on_if_diverged(self.state, self.recipe.train.max_skipped_steps)
            overdue, reason = self.stopper.agree(step, self.checkpointer.is_overdue())
            if step == last_step or reason:
                self.checkpointer.save(self.state, wait=True)
                self.callbacks.fire("on_end", step)
                return reason if step < last_step else None
            if overdue or self.checkpointer.is_due(self.state):
                self.checkpointer.save(self.state)
            self.checkpointer.check()

    def train_step(self, step: int, micro_batches: list[Batch]) -> dict[str, torch.Tensor]:
        """Forward, backward, clip, optimizer step. It returns tensors, so as not to wait for the device."""
        engine, batch_tokens = self.engine, self.recipe.train.batch_tokens
        loss_scale = self.state.loss_scale or 1.0
        # Engines average gradients over processes, so this makes the summed losses a mean over the step's tokens.
        scale = engine.spec.parallelism.processes.count / batch_tokens * loss_scale

        losses = []
        for batch in micro_batches:
            with engine.accumulating(last=batch is micro_batches[-1]):
                loss = engine.forward(self.compute_loss, batch, scale)
                engine.backward(loss.sum() * scale)
            losses.append(loss.detach())
            self.stopper.heartbeat()
        loss, *extra_loss = all_reduce(torch.stack(losses).sum(dim=0)) / batch_tokens

        grad_norm = engine.gradient_norm() / loss_scale
        skip = stability.should_skip(self.state, loss, grad_norm, self.recipe.train.on_spike)
        engine.optimizer.scale_gradients(loss_scale * clip_divisor(grad_norm, self.recipe.optimizer.clip), skip)
        engine.optimizer.set_learning_rates(self.schedule.learning_rates(step))
        engine.optimizer_step()
        results = {"loss": loss, "grad_norm": grad_norm, "skipped": skip}
        return results | ({"extra_loss": extra_loss[0]} if extra_loss else {})

    def compute_loss(self, model: TrainingModel, batch: Batch, gradient_scale: float) -> torch.Tensor:
        """The next-token loss, and after it what callbacks add, if any do. Both are sums over the batch's tokens."""
        hidden = model.hidden_states(batch.input_ids)
        return torch.stack(
            [model.loss(hidden, batch.labels, gradient_scale), *self.callbacks.extra_loss(batch, hidden)]
        )

    def _begin(self) -> None:
        step = self.state.step
        self.callbacks.fire("on_start", step)
        if step == self.schedule.branch_step and not self.state.first_metrics:
            metrics: dict[str, Any] = {}
            self._validate(step, metrics, samples=False)
            self.logger.before_training(step, metrics)
            self.state = self.state.replace(first_metrics=metrics)
        if self.recipe.train.on_spike == "rollback" and not self.checkpointer.has_saved(step):
            self.checkpointer.save(self.state)  # so that there is always one to go back to

    def _batches(self) -> Iterator[list[Batch]]:
        return self.sampler.batches(self.validator.loader, self.state.step + 1, self.schedule.steps)

    def _measured_step(self, step: int, batches: Iterator[list[Batch]]) -> dict[str, Any]:
        began, model, tokens = time.perf_counter(), self.recipe.model, self.recipe.train.batch_tokens
        if model.resid_pdrop or model.attn_pdrop or model.embd_pdrop or self.callbacks:  # no random state to save
            torch.manual_seed(stable_seed(self.recipe.seed, step, self.engine.spec.parallelism.processes.rank))
        self.callbacks.run.step = step
        results = {name: value.item() for name, value in self.train_step(step, next(batches)).items()}
        metrics: dict[str, Any] = {"step": step, "tokens": self.state.tokens + tokens}
        metrics["lr"] = self.schedule.learning_rates(step)["lr"]
        metrics |= results | self.logger.speed(time.perf_counter() - began) | {"loss_scale": self.state.loss_scale}
        if stability.is_spike(self.state, metrics["loss"], metrics["grad_norm"]):
            metrics["spike"] = True
            self.logger.spike(metrics, self.sampler.blocks(step))
        return {name: value for name, value in metrics.items() if value is not None and value is not False}

    def _validate(self, step: int, metrics: dict[str, Any], samples: bool = True) -> None:
        metrics |= self.validator.run()
        if samples:
            self.logger.samples(step, self.validator.samples())
        self.callbacks.fire("on_evaluate", step, metrics)


def clip_divisor(grad_norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    """What to divide gradients by, as `clip_grad_norm_` would. A `max_norm` of 0 turns clipping off."""
    return ((grad_norm + 1e-6) / max_norm).clamp(min=1.0) if max_norm else torch.ones_like(grad_norm)
