"""A run's steps from first to last: its stages, where it branched from another run, and its rollbacks."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from pipeline.recipe import OptimizerSettings, Stage
from pipeline.recipe.schedule import Schedule
from pipeline.recipe.schema.stages import stage_at, tokens_through
from pipeline.runs.records import LineageEntry
from pipeline.runs.rollbacks import Rollback


@dataclass(frozen=True)
class BranchPoint:
    path: str
    """`train.branch_from`, as it was given."""
    step: int
    tokens: int
    checksum: str
    learning_rates: dict[str, float] | None = None
    """The parent's, at `step`."""
    lineage: list[LineageEntry] = field(default_factory=list)
    """What each earlier run trained on, oldest first."""
    from_trainer: bool = False
    """The checkpoint is one of transformers' Trainer, and nothing is known of the text that it read."""
    scaled_for_tokens: int | None = None
    """The length that the parent's optimizer was scaled to, if it had `optimizer.base_tokens`."""


@dataclass(frozen=True)
class Timeline:
    """It answers for any step, in any order, and never changes: a rollback makes a new one.

    Steps count from 1, and a branch goes on counting from its parent's. A recipe without `stages` has one, unnamed.
    """

    stages: tuple[Stage, ...]
    optimizer: OptimizerSettings
    branch: BranchPoint | None = None
    rollbacks: tuple[Rollback, ...] = ()

    @property
    def start_step(self) -> int:
        """The step after which this run's own steps begin: 0, or a branch's checkpoint."""
        return self.branch.step if self.branch else 0

    @property
    def trainer_steps(self) -> int:
        """The first steps, if transformers' Trainer took them. The sources are unread after those."""
        return self.branch.step if self.branch and self.branch.from_trainer else 0

    @property
    def last_step(self) -> int:
        return self.stages[-1].last_step

    @property
    def has_stages(self) -> bool:
        return self.stages[0].name is not None

    @cached_property
    def schedule(self) -> Schedule:
        rates, tokens = (self.branch.learning_rates, self.branch.scaled_for_tokens) if self.branch else (None, None)
        return Schedule(self.optimizer, self.last_step, self.start_step, rates, self.stages, tokens)

    def stage_at(self, step: int) -> Stage:
        return stage_at(self.stages, step)

    def learning_rates(self, step: int) -> dict[str, float]:
        return self.schedule.learning_rates(step)

    def tokens_after(self, step: int) -> int:
        """Those that are left to train on."""
        return tokens_through(self.stages, self.last_step) - tokens_through(self.stages, step)

    def batches_through(self, step: int) -> int:
        """Those drawn by the end of `step`: one for each step, and those that rollbacks passed over."""
        return step + sum(rollback.batches for rollback in self.rollbacks if rollback.step <= step)

    def rolled_back(self, first_step: int, last_step: int) -> Self:
        """The timeline in which `first_step` reads what the step after `last_step` would have."""
        earlier = [
            replace(rollback, step=first_step) if first_step < rollback.step <= last_step else rollback
            for rollback in self.rollbacks
        ]
        return replace(self, rollbacks=(*earlier, Rollback(first_step, last_step + 1 - first_step)))
