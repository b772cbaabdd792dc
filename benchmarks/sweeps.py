"""Sweeps of small runs, for the benchmarks that compare losses.

The runs train in a pool of one-thread processes, since importing torch would take longer than many of them do. So
seconds are those of one core while the others are busy, validation included.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path

from harness import scratch

from pipeline import train
from pipeline.data.corpus import prepare
from pipeline.experiments.grid import ExperimentRun, Grid, make_grid
from pipeline.runtime.processes import Processes

QUIET = [
    "trackers=[]",
    "eval={samples: 0, every_steps: null, target_loss: null}",
    "train={compile: false, precision: fp32}",
]


@dataclass(frozen=True)
class Sweep:
    name: str
    recipe: str
    overrides: Sequence[str]
    vary: Sequence[str] = ()
    seeds: int = 1

    def grid(self) -> Grid:
        return make_grid(self.recipe, [*QUIET, *self.overrides], self.vary, self.seeds, self.name)


@contextmanager
def trainer(keep: Path | None) -> Iterator[Callable[[Sequence[Sweep | ExperimentRun]], None]]:
    """A function that trains the unfinished of some sweeps or runs of one corpus, in `keep` or a temporary folder."""
    cores, os.environ["PIPELINE_THREADS"] = Processes().cores, "1"
    with scratch(keep), multiprocessing.get_context("spawn").Pool(cores) as pool:

        def train_all(wanted: Sequence[Sweep | ExperimentRun]) -> None:
            runs = [run for each in wanted for run in (each.grid().runs if isinstance(each, Sweep) else [each])]
            for run in runs:
                run.refuse_changed_recipe()
                if run.folder.has_progress and run.changed_data():
                    raise SystemExit(f"{run.folder.path} was trained on other text. Choose another --keep.")
            if left := [run for run in runs if not run.has_result]:
                prepare(left[0].recipe.data)
                pool.map(train_quietly, left, chunksize=1)

        yield train_all


def train_quietly(run: ExperimentRun) -> None:
    run.write_recipe()
    run.log.parent.mkdir(exist_ok=True)
    with run.log.open("a") as log, redirect_stderr(log):
        train(run.recipe)
