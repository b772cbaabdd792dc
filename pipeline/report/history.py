"""What a run folder says about its run, finished or not."""

import json
from array import array
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.report.settings import read_settings
from pipeline.runs.folder import RunFolder, Status
from pipeline.runs.journal import read_lines

_COLUMNS = ("step", "tokens", "seconds", "loss", "lr", "grad_norm", "tokens_per_second", "mfu", "skipped")
_CORPUS = ("sources", "weights")
_TASK_METRICS = ("acc", "acc_norm", "perplexity")

TaskScores = dict[tuple[str, str], float]
"""By task and metric."""


@dataclass(frozen=True)
class Validation:
    step: int
    loss: float | None
    perplexity: float | None
    bits_per_byte: float | None
    sources: dict[str, float]

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "Validation":
        figures = line["val_loss"], line.get("val_perplexity"), line.get("val_bits_per_byte")
        return cls(line["step"], *figures, line.get("val_sources", {}))


@dataclass(frozen=True)
class Launch:
    start: dict[str, Any]
    """The `start` event: its step, time, engine, processes, device and so on."""
    end: dict[str, Any] | None = None
    """None while it runs, and if it crashed."""


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    text: str


@dataclass(frozen=True)
class History:
    name: str
    record: dict[str, Any]
    recipe: dict[str, Any]
    status: Status | None
    metrics: dict[str, np.ndarray]
    """Columns with one value per step, NaN where the step has none."""
    validations: list[Validation]
    launches: list[Launch]
    samples: list[Sample]
    path: Path = Path()
    diverged: bool = False
    task_scores: dict[int, TaskScores] = field(default_factory=dict)
    """By step."""
    spikes: list[dict[str, Any]] = field(default_factory=list)
    rollbacks: list[dict[str, Any]] = field(default_factory=list)

    @property
    def seed(self) -> int:
        return int(self.recipe.get("seed", 0))

    @property
    def notes(self) -> str:
        return self.recipe.get("notes") or ""

    @property
    def tags(self) -> list[str]:
        return self.recipe.get("tags") or []

    @property
    def identity(self) -> dict[str, Any]:
        return self.record.get("identity") or {}

    @property
    def is_finished(self) -> bool:
        return self.status is not None and self.status.state == "finished"

    @property
    def validated_on(self) -> str:
        """Equal for runs whose `val_loss` is over the same text, with its parts weighted alike."""
        validation = self.recipe["data"].get("validation")
        held_out_of = [] if isinstance(validation, list) else [self.identity.get(f"data.{key}") for key in _CORPUS]
        return json.dumps([validation, held_out_of, self.recipe.get("eval", {}).get("subset")], sort_keys=True)

    @property
    def skipped_steps(self) -> np.ndarray:
        return self.metrics["step"][self.metrics["skipped"] == 1]

    def last(self, column: str) -> float | None:
        known = self._known(column)
        return float(known[-1]) if known.size else None

    def median(self, column: str) -> float | None:
        known = self._known(column)
        return float(np.median(known)) if known.size else None

    def at(self, column: str, steps: np.ndarray) -> np.ndarray:
        """A running total, `tokens` or `seconds`, once each of `steps` was done."""
        return np.interp(steps, np.append(0, self.metrics["step"]), np.append(0, self.metrics[column]))

    def _known(self, column: str) -> np.ndarray:
        return self.metrics[column][np.isfinite(self.metrics[column])]


def check_run_folder(path: Path) -> None:
    if RunFolder(path).record.is_file():
        return
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Give the run_dir of a run.")
    if inside := sorted(str(child) for child in path.glob("*") if RunFolder(child).record.is_file()):
        raise UserError(f"{path} is not a run folder, but holds some. Name them: {' '.join(inside[:5])}")
    raise UserError(f"{path} is not a run folder: it has no run.json. Give the run_dir of a run that has started.")


def read_history(path: Path, name: str) -> History:
    folder = RunFolder(path)
    try:
        metrics, evaluated = _read_metrics(folder.metrics)
        events = list(read_lines(folder.events))
        # The one before the first step. In a branch it comes after those that were inherited.
        evaluated += [event for event in events if event["event"] == "validation"][-1:]
        by_step = {line["step"]: line for line in sorted(evaluated, key=lambda line: line["step"])}
        return History(
            name=name,
            record=folder.read_record() or {},
            recipe=read_settings(folder.recipe),
            status=folder.read_status(),
            metrics=metrics,
            validations=[Validation.from_line(line) for line in by_step.values() if "val_loss" in line],
            launches=_launches(events),
            samples=_samples(events),
            path=path,
            diverged=folder.has_diverged,
            task_scores={step: _task_scores(line["tasks"]) for step, line in by_step.items() if line.get("tasks")},
            spikes=[event for event in events if event["event"] == "spike"],
            rollbacks=[event for event in events if event["event"] == "rollback"],
        )
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        raise UserError(f"{path}: a record of this run is damaged ({error!r}). Restore it, or leave it out.") from None


def _read_metrics(path: Path) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
    """The columns, and the lines that hold an evaluation."""
    values = array("d")  # a million steps take 72 MB here, and ten times that as dictionaries
    evaluated = []
    for line in read_lines(path):
        values.extend([np.nan if value is None else value for value in map(line.get, _COLUMNS)])
        if "val_loss" in line or "tasks" in line:
            evaluated.append(line)
    return dict(zip(_COLUMNS, np.asarray(values).reshape(-1, len(_COLUMNS)).T, strict=True)), evaluated


def _task_scores(tasks: dict[str, dict[str, Any]]) -> TaskScores:
    every = {(task, metric): scores.get(metric) for task, scores in tasks.items() for metric in _TASK_METRICS}
    return {key: float(value) for key, value in every.items() if value is not None}


def _launches(events: list[dict[str, Any]]) -> list[Launch]:
    launches = []
    for event in events:
        if event["event"] == "start":
            launches.append(Launch(event))
        elif event["event"] == "end" and launches:
            launches[-1] = replace(launches[-1], end=event)
    return launches


def _samples(events: list[dict[str, Any]]) -> list[Sample]:
    """In step order. A step that was repeated, after a crash or a rollback, keeps its later samples."""
    together = groupby(events, key=lambda event: (event["event"], event.get("step", 0)))
    by_step = {step: list(samples) for (kind, step), samples in together if kind == "sample"}
    return [Sample(step, sample["prompt"], sample["text"]) for step in sorted(by_step) for sample in by_step[step]]
