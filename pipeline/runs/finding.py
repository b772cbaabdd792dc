"""The run folders that a user means by some paths."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.runs.folder import RunFolder


def find_runs(paths: Sequence[str | Path]) -> list[RunFolder]:
    """Each once. A sweep's or a ladder's folder stands for those of its runs that have started."""
    found = {run.resolve(): RunFolder(run) for path in paths for run in _runs_in(Path(path))}
    if not found:
        raise UserError("Give at least one run folder.")
    for run in found.values():
        if not run.record.is_file():
            raise UserError(_why_not_a_run(run.path))
    return list(found.values())


def _runs_in(path: Path) -> list[Path]:
    names = [recipe.stem for recipe in sorted(path.glob("recipes/*.yaml"))]
    with suppress(OSError, ValueError, KeyError, TypeError):  # In the order given, since the first is the control.
        arms = json.loads((path / "sweep.json").read_bytes())["arms"]
        position = {Path(run).name: arm["position"] for arm in arms for run in arm["runs"]}
        names.sort(key=lambda name: position.get(name, len(arms)))
    listed = (RunFolder(path / "runs" / name) for name in names)
    return [run.path for run in listed if run.record.is_file() and run.recipe.is_file()] or [path]


def _why_not_a_run(path: Path) -> str:
    if not path.exists():
        return f"{path} doesn't exist. Give the run_dir of a run."
    if inside := sorted(str(child) for child in path.glob("*") if RunFolder(child).record.is_file()):
        return f"{path} is not a run folder, but holds some. Name them: {' '.join(inside[:5])}"
    return f"{path} is not a run folder: it has no run.json. Give the run_dir of a run that has started."
