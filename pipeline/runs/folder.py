"""Where things are in a run folder."""

import itertools
import json
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, cast

import xxhash

from pipeline.filesystem.atomic import move, read_versioned, write_json
from pipeline.filesystem.run_progress import has_progress
from pipeline.migrations.run_folders import reason_says_diverged
from pipeline.runs.model_files import damage_to_model
from pipeline.runs.records import CpuPrecision, Identity, RunRecord, Summary
from pipeline.terminal.console import warn_once

FORMAT = 1
RECORD_COPY = "run-copy.json"

State = Literal["running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class Status:
    state: State
    step: int
    reason: str
    """Why it stopped: `SIGTERM`, `SIGINT`, `SIGUSR1`, `stop file`, `max_minutes`, `stop_at_step`, or an error."""
    launch: str = ""
    """Which launch wrote it."""
    diverged: bool = False
    """It failed on a loss, gradient or weights that had blown up, or it finished worse than it began."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record(self) -> Path:
        """The format version, the run's identity and its token stores. This file makes a folder a run folder."""
        return self.path / "run.json"

    def record_copy(self, step: int) -> Path:
        return self.checkpoints / f"step-{step}" / RECORD_COPY

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def discarded_metrics(self) -> Path:
        """The lines of steps that were taken again, after a crash or a rollback."""
        return self.path / "discarded-metrics.jsonl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def evaluations(self) -> Path:
        """What `pipeline eval` found for the run's checkpoints."""
        return self.path / "evaluations.jsonl"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def rollbacks(self) -> Path:
        return self.path / "rollbacks.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def last_save(self) -> Path:
        """The step of the latest save. It tells a run whose checkpoints were lost from one that never had any."""
        return self.path / "last-save.json"

    @property
    def setup(self) -> Path:
        """The model's config and its tokenizer, which with a checkpoint make a model."""
        return self.path / "setup"

    def config_from(self, step: int) -> Path:
        """The model's config from that step on, where a stage changes it."""
        return self.setup / f"config-from-step-{step}.json"

    def config_file_at(self, step: int) -> Path:
        firsts = [int(path.stem.rpartition("-")[2]) for path in self.setup.glob("config-from-step-*.json")]
        begun = [first for first in firsts if first <= max(1, step)]
        return self.config_from(max(begun)) if begun else self.setup / "config.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def stop_file(self) -> Path:
        return self.path / "STOP"

    @property
    def slurm(self) -> Path:
        """What `pipeline submit` keeps: the script, its recipe, and the job's logs."""
        return self.path / "slurm"

    @property
    def resume_command(self) -> str:
        """It goes on with the recipe of the latest launch."""
        return shlex.join(["pipeline", "train", str(self.recipe), f"run_dir={self.path}", "train.stop_at_step=null"])

    @property
    def contents(self) -> list[Path]:
        """The files and folders that training writes, and whose loss would matter."""
        files = [self.recipe, self.metrics, self.events, self.status, self.summary, self.rollbacks]
        return [*files, self.checkpoints, self.setup, self.model]

    @property
    def has_progress(self) -> bool:
        """Whether any step was ever recorded. Until then there is nothing here to lose."""
        return has_progress(self.path)

    @property
    def has_ended(self) -> bool:
        """It trained to its last step, and has its summary. That is enough if its status.json is lost."""
        status = self.read_status()
        return (status is None or status.state == "finished") and self.read_summary() is not None

    @property
    def is_finished(self) -> bool:
        """It also has a whole model."""
        return self.has_ended and damage_to_model(self.model) is None

    def is_finished_at(self, step: int) -> bool:
        """A finished run goes on when it gains a stage."""
        return self.is_finished and (self.read_summary() or {}).get("steps") == step

    @property
    def has_diverged(self) -> bool:
        status = self.read_status()
        return status.diverged if status else (self.read_summary() or {}).get("diverged", False)

    def set_model_aside(self) -> Path | None:
        """Make room for another model. The present one and its summary move to a folder of their own, if it exists."""
        if not any(self.model.glob("*")) and not self.summary.exists():
            return None
        summary = self.read_summary()
        stem = f"model-step-{exported_step(summary)}" if summary else "model-earlier"
        stem += "-damaged" if any(self.model.glob("*")) and damage_to_model(self.model) else ""
        aside = _free_name(self.path / stem)
        if self.model.is_symlink() and any(self.model.glob("*")):  # Both models stay on the disk that it leads to.
            target = self.model.resolve()
            aside.symlink_to(target.rename(_free_name(target.with_name(f"{target.name}-{stem}"))))
            target.mkdir()
        elif any(self.model.glob("*")):
            self.model.rename(aside)
        aside.mkdir(exist_ok=True)
        if self.summary.exists():
            move(self.summary, aside / self.summary.name)
        return aside

    def read_record(self) -> RunRecord | None:
        """None if the folder has no run.json. If that is damaged, each checkpoint has a copy."""
        if not self.record.is_file():
            return None
        if record := _read_record(self.record):
            return record
        for folder in sorted(self.checkpoints.glob("step-*"), key=lambda path: (len(path.name), path), reverse=True):
            if record := _read_record(folder / RECORD_COPY):
                return record
            if manifest := read_side_file(folder / "checkpoint.json", "identity", version=sys.maxsize):
                return RunRecord(id=None, identity=manifest["identity"], corpus=None, branched_from=None)
        return RunRecord(id=None, identity={}, corpus=None, branched_from=None)

    @property
    def cpu_precision(self) -> CpuPrecision:
        """Only a run that chose bf16 records its choice."""
        return "bf16" if (self.read_record() or {}).get("bf16_on_cpu") else "fp32"

    def read_identity(self) -> Identity:
        """Empty if the folder holds no run, or has lost every record of which."""
        record = self.read_record()
        return record["identity"] if record else {}

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record, {**record, "checksum": _checksum(record)})

    def read_summary(self) -> Summary | None:
        return cast(Summary | None, read_side_file(self.summary, "steps"))

    def read_status(self) -> Status | None:
        if not (values := read_side_file(self.status, "state", "step", "reason")):
            return None
        diverged = values.get("diverged", reason_says_diverged(str(values["reason"])))
        return Status(values["state"], values["step"], values["reason"], values.get("launch", ""), diverged)

    def write_status(self, state: State, step: int, reason: str = "", launch: str = "", diverged: bool = False) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        write_json(
            self.status, {"format": FORMAT, "time": time} | asdict(Status(state, step, reason, launch, diverged))
        )


def _free_name(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def exported_step(summary: Summary) -> int:
    """The step whose weights are in model/. A summary that doesn't say is from when that was always the last."""
    return summary.get("exported_step", summary["steps"])


def stage_ends(identity: Identity) -> dict[str, int]:
    return {stage["name"]: stage["last_step"] for stage in identity.get("stages", ())}


def _checksum(record: Mapping[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps({k: v for k, v in record.items() if k != "checksum"}).encode())


def matches_its_checksum(record: Mapping[str, Any]) -> bool:
    """The first release wrote none."""
    return record.get("checksum") in (None, _checksum(record))


def _read_record(path: Path) -> RunRecord | None:
    record = read_side_file(path, "id", "identity", "corpus", "branched_from")
    if record and not matches_its_checksum(record):
        warn_once(f"{path} is damaged, and is ignored. Training writes it anew.")
        return None
    return cast(RunRecord | None, record)


def read_side_file(path: Path, *keys: str, version: int = FORMAT) -> dict[str, Any] | None:
    """A JSON file that a run can do without. Damage to it gets a warning, and it then counts as absent."""
    try:
        values = read_versioned(path, version)
        return values | {key: values[key] for key in keys}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError):
        warn_once(f"{path} is damaged, and is ignored. Training writes it anew.")
        return None
