"""Tells everyone what happened: the run folder, the trackers and the terminal. Only the main process does."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS

from pipeline.console import Progress, duration, perplexity, say
from pipeline.display import task_scores
from pipeline.processes import Processes
from pipeline.recipe import Recipe
from pipeline.runs import journal
from pipeline.runs.folder import FORMAT, RunFolder, read_side_file
from pipeline.runs.lock import RunLock
from pipeline.storage import write_json


class Logger:
    """`peak_tokens_per_second` is at the hardware's full FLOP/s, where that is known."""

    def __init__(
        self, run: RunFolder, lock: RunLock, recipe: Recipe, steps: int, peak_tokens_per_second: float | None
    ) -> None:
        self._run = run
        self._lock = lock
        self._recipe = recipe
        self._steps = steps
        self._peak = peak_tokens_per_second
        self._is_main = Processes.from_launcher().is_main
        self._trackers: dict[str, Any] = {}
        self._progress = Progress(steps)
        self._speeds: list[float] = []

    @contextmanager
    def logging(self, first_step: int) -> Iterator[None]:
        try:
            for name in self._recipe.trackers if self._is_main else ():
                self._start_tracker(name, first_step)
            with self._progress:
                yield
        finally:
            for tracker in self._trackers.values():
                tracker.finish()

    def speed(self, step_seconds: float) -> dict[str, float]:
        speed = self._recipe.train.batch_tokens / step_seconds
        return {"tokens_per_second": speed} | ({"mfu": speed / self._peak} if self._peak else {})

    def event(self, event: str, step: int, **details: Any) -> None:
        if self._is_main:
            self._lock.check()
            journal.append_event(self._run.events, event, step, **details)

    def before_training(self, step: int, validation: dict[str, Any]) -> None:
        if validation:
            self.event("validation", step, **validation)
            self._track(step, validation)

    def between_steps(self, step: int, values: dict[str, Any]) -> None:
        self.event("log", step, **values)
        self._track(step, values)

    def samples(self, step: int, samples: list[dict[str, str]]) -> None:
        for sample in samples:
            self.event("sample", step, **sample)

    def spike(self, metrics: dict[str, Any], blocks: list[tuple[str, int]]) -> None:
        step, loss, norm, action = metrics["step"], metrics["loss"], metrics["grad_norm"], self._recipe.train.on_spike
        sources = dict(Counter(source for source, _ in blocks))
        self.event("spike", step, loss=loss, grad_norm=norm, action=action, sources=sources, blocks=blocks)
        say(
            f"step {step}: a spike{', skipped' * metrics['skipped']}: loss {loss:.4g}, gradient norm {norm:.3g}. "
            f"`pipeline batch {self._run.path} {step}` prints its text."
        )

    def rollback(self, step: int, jump_step: int, to_step: int, batches: int) -> None:
        self.event("rollback", step, jump_step=jump_step, to_step=to_step, batches=batches)
        say(
            f"step {step}: the loss has stayed high since step {jump_step}. "
            f"Rolling back to step {to_step}, and going past {batches} batches."
        )
        if self._is_main:
            journal.rewind(self._run.metrics, to_step)
        if "tensorboard" in self._trackers:
            self._trackers["tensorboard"].finish()
            self._start_tracker("tensorboard", to_step + 1)

    def step(self, metrics: dict[str, Any]) -> None:
        if not self._is_main:
            return
        self._lock.check()
        journal.append(self._run.metrics, metrics)
        step = metrics["step"]
        self._track(step, metrics)
        if "skipped" in metrics and "spike" not in metrics:
            say(f"step {step}: skipped, because its gradient is not finite")
        self._speeds = [*self._speeds[-19:], metrics["tokens_per_second"]]
        speed = sorted(self._speeds)[len(self._speeds) // 2]
        left = duration((self._steps - step) * self._recipe.train.batch_tokens / speed)
        mfu = f"  MFU {metrics['mfu']:.0%}" if "mfu" in metrics else ""
        text = f"step {step}/{self._steps}  loss {metrics['loss']:.3f}  lr {metrics['lr']:.2e}  {speed:,.0f} tokens/s"
        self._progress.update(step, f"{text}{mfu}  {left} left")

    def _start_tracker(self, name: str, first_step: int) -> None:
        """Each keeps one curve over restarts: TensorBoard forgets steps to be done again, and the others reopen."""
        run, recipe, mlflow_file = self._run, self._recipe, self._run.path / "mlflow.json"
        options: dict[str, Any] = {}
        if name == "tensorboard":
            options = {"purge_step": first_step}
        elif name == "wandb":
            options = {"id": (run.read_record() or {}).get("id"), "resume": "allow", "dir": str(run.path)}
            options |= {"name": run.path.name, "notes": recipe.notes or None, "tags": recipe.tags or None}
        elif name == "mlflow":
            options = {"run_id": (read_side_file(mlflow_file, "run_id") or {}).get("run_id"), "run_name": run.path.name}
        kind = LOGGER_TYPE_TO_CLASS[name]
        folder = [str(run.path / "logs")] * kind.requires_logging_directory
        tracker = kind(os.environ.get("WANDB_PROJECT", "clm-pipeline"), *folder, **options)
        tracker.start()
        self._trackers[name] = tracker
        if name == "wandb":
            tracker.store_init_configuration(recipe.model_dump(mode="json"))
        elif name == "mlflow":
            write_json(mlflow_file, {"format": FORMAT, "run_id": tracker.tracker.info.run_id})

    def _track(self, step: int, metrics: dict[str, Any]) -> None:
        if self._trackers:
            numbers = dict(_numbers({{"val_sources": "val_loss/"}.get(key, key): v for key, v in metrics.items()}))
            numbers.pop("step", None)
            for tracker in self._trackers.values():
                tracker.log(numbers, step=step)
        if "val_loss" in metrics:
            parts = "".join(f", {name} {loss:.4f}" for name, loss in metrics.get("val_sources", {}).items())
            parts += f", perplexity {perplexity(metrics['val_perplexity'])}"
            say(f"step {step}: validation loss {metrics['val_loss']:.4f}{parts}")
        for name, scores in metrics.get("tasks", {}).items():
            say(f"step {step}: {name} {task_scores(scores)}")


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key.removesuffix('/')}/")
        elif isinstance(value, int | float):
            yield prefix + key, float(value)
