"""`pipeline sweep`: train what is still to train of a grid, then rank its arms."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.cluster.request import Request
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.experiments import array, local
from pipeline.experiments.grid import Arm, Grid, Run, make_grid
from pipeline.locks import lease, try_acquire
from pipeline.processes import under_launcher
from pipeline.report.comparison import Comparison, Group
from pipeline.report.history import History, read_history
from pipeline.report.runs import write_comparison
from pipeline.report.summary import group_json
from pipeline.storage import write_json


@dataclass(frozen=True)
class SweepResult:
    grid: Grid
    comparison: Comparison
    """Its groups are the grid's arms."""
    edges: list[str]
    """The keys whose best value is the least or the greatest that was tried."""
    failed: list[Run]
    job_id: str | None
    """The Slurm array that is to train the unfinished runs."""

    @property
    def report(self) -> Path:
        return self.grid.output / "report.html"

    @property
    def is_complete(self) -> bool:
        return not any(group.unfinished for group in self.comparison.groups)

    def as_json(self) -> dict[str, Any]:
        folders = {arm.name: [run.recipe.run_dir for run in arm.runs] for arm in self.grid.arms}
        return {
            "arms": [group_json(group) | {"runs": folders[group.name]} for group in self.comparison.ranked],
            "decisive": self.comparison.decisive,
            "complete": self.is_complete,
            "at_edge": self.edges,
            "notes": self.comparison.notes,
            "failed": [run.recipe.run_dir for run in self.failed],
            "job_id": self.job_id,
            "report": str(self.report),
        }


def sweep(
    recipe: str | Path,
    overrides: Sequence[str] = (),
    *,
    vary: Sequence[str] = (),
    seeds: int = 1,
    output: str | Path | None = None,
    jobs: int | None = None,
    submit: Request | None = None,
) -> SweepResult:
    """Train every combination of `vary`'s values with each seed, here or on Slurm. A second call carries on."""
    grid = make_grid(recipe, overrides, vary, seeds, output)
    with alone_in(grid.output, "sweep"):
        failed, job_id = complete(grid.runs, grid.output, jobs, submit)
        groups = [_group(arm) for arm in grid.arms]
        refuse_changed_corpus(run for group in groups for run in group.runs)
        edges = dict(_edges(Comparison(groups)))
        result = SweepResult(grid, Comparison(groups, list(edges.values())), list(edges), failed, job_id)
        write_comparison(result.comparison, result.report)
        write_json(grid.output / "sweep.json", result.as_json())
    return result


def complete(
    runs: Sequence[Run], output: Path, jobs: int | None = None, submit: Request | None = None
) -> tuple[list[Run], str | None]:
    """Train those of `runs` that have no result, or queue them. Returns the runs that failed, and the array's id."""
    for run in runs:
        run.refuse_changed_recipe()
    if not (to_do := [run for run in runs if not run.has_result]):
        return [], None
    if job_id := array.queued_job(output):
        say(f"Job {job_id} is still in the queue, so nothing more is started.")
        return [], job_id
    if done := len(runs) - len(to_do):
        say(f"{done} of {len(runs)} runs are already done.")
    for run in to_do:
        run.write_recipe()
    if submit:
        return [], array.submit(to_do, output, submit, jobs)
    local.prepare(to_do)
    return local.train(to_do, jobs), None


@contextmanager
def alone_in(output: Path, command: str) -> Iterator[None]:
    """Holds the folder, so that no run is started twice."""
    if under_launcher():
        raise UserError(f"A {command} starts its own processes, one for each GPU. Run it without a launcher.")
    output.mkdir(parents=True, exist_ok=True)
    if not try_acquire(claim := lease(output / f".{command}.lock")):
        raise UserError(f"Another {command} is running in {output}. To see it: pipeline report {output}")
    try:
        yield
    finally:
        claim.release()


def _group(arm: Arm) -> Group:
    started = [read_history(run.folder.path, run.name) for run in arm.runs if run.folder.recipe.exists()]
    return Group(arm.name, arm.settings, started, not_started=len(arm.runs) - len(started))


def refuse_changed_corpus(runs: Iterable[History]) -> None:
    first_with: dict[str, History] = {}
    for run in (run for run in runs if run.is_finished):
        first = first_with.setdefault(str(run.recipe["data"]), run)
        if first.identity.get("data.sources") != run.identity.get("data.sources"):
            raise UserError(
                f"The corpus changed between {first.path} and {run.path}, so they can't be compared. "
                "Delete the runs that had the wrong one, and run the command again."
            )


def _edges(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each numeric key whose best value has nothing tried beyond it, with advice."""
    best = comparison.ranked[0]
    if not best.loss or any(group.unfinished for group in comparison.groups):
        return
    for key, value in best.settings.items():
        tried = [group.settings[key] for group in comparison.groups]
        if not all(type(other) in (int, float) for other in tried) or len(set(tried)) < 2:
            continue
        if value == max(tried):
            yield key, f"The best {key}, {value}, is at the edge of the grid. Try higher values."
        elif value == min(tried) and value:  # no setting goes below 0
            yield key, f"The best {key}, {value}, is at the edge of the grid. Try lower values."
