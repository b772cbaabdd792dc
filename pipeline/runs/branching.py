"""A run that carries on from another's checkpoint: where it starts, what it may change, and its whole lineage."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.recipe import Decides, OptimizerSettings, Recipe
from pipeline.recipe.schedule import Schedule
from pipeline.recipe.schema.stages import stage_at, tokens_through
from pipeline.runs.checkpoints.format import Checkpoint, RunState, find_checkpoint, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import Identity, changes, settings_identity, stages_in


@dataclass(frozen=True)
class BranchPoint:
    path: str
    """`train.branch_from`, as it was given."""
    step: int
    tokens: int
    checksum: str
    learning_rates: dict[str, float] | None = None
    """The parent's, at `step`."""
    lineage: list[dict[str, Any]] = field(default_factory=list)
    """What each earlier run trained on, oldest first."""


@dataclass(frozen=True)
class Origin:
    """Where a run's first step starts from."""

    branch: BranchPoint | None = None
    parent: Checkpoint | None = None
    """The checkpoint to branch from, until this run has one of its own."""

    @property
    def step(self) -> int:
        return self.branch.step if self.branch else 0

    @property
    def tokens(self) -> int:
        return self.branch.tokens if self.branch else 0

    def identity(self, recipe: Recipe) -> Identity:
        """As far as the recipe decides it. A branch that can't carry on from its checkpoint is refused."""
        identity = settings_identity(recipe, self.step, self.tokens)
        identity["train.branch_from"] = f"step {self.step} ({self.branch.checksum[:12]})" if self.branch else "not set"
        self.check(identity)
        return identity

    def schedule(self, identity: Identity) -> Schedule:
        settings = {key.removeprefix("optimizer."): identity[key] for key in identity if key.startswith("optimizer.")}
        rates = self.branch.learning_rates if self.branch else None
        return Schedule(OptimizerSettings(**settings), identity["train.steps"], self.step, rates, stages_in(identity))

    def check(self, identity: Identity) -> None:
        if not (parent := self.parent):
            return
        fixed = ["data.tokenizer", *(key for key in identity if Recipe.mark(key) is Decides.MODEL)]
        if identity["model.init_from"]:  # whose weights would go unused
            fixed.append("model.init_from")
        if changed := changes(parent.manifest.identity, {key: identity[key] for key in fixed if key in identity}):
            raise UserError(
                f"A branch keeps its checkpoint's model, optimizer and tokenizer, but {'; '.join(changed)}. "
                f"Its settings are in {parent.run.recipe}, and data.tokenizer={parent.run.setup} is its tokenizer."
            )
        if identity["train.steps"] <= self.step:
            raise UserError(
                f"train.branch_from is at step {self.step}, and this run would end at step {identity['train.steps']}. "
                "train.steps and train.tokens count from the start of the first run: raise the one that is set."
                if "stages" not in identity
                else f"train.branch_from is at step {self.step}, where the stages have ended. Add one after them."
            )
        stages, config = stages_in(identity), stage_at(stages_in(parent.manifest.identity), self.step).config
        if "stages" in identity and (tokens := tokens_through(stages, self.step)) != self.tokens:
            raise UserError(
                f"train.branch_from has had {self.tokens:,} tokens in {self.step:,} steps, and these stages give those "
                f"steps {tokens:,}. Stages count from the start of the first run: list its steps as they were taken."
            )
        if config and stage_at(stages, self.step).config != config:
            raise UserError(f"At train.branch_from a stage had set the config {config}. Keep that stage in the branch.")


def find_origin(recipe: Recipe) -> Origin:
    if (path := recipe.train.branch_from) is None:
        return Origin()
    run = RunFolder(Path(recipe.run_dir))
    recorded = recorded_origin(run.read_record())
    if recorded.branch and recorded.branch.path == path and saved_steps(run):
        return recorded  # the parent may be gone by now
    parent = find_checkpoint(Path(path), Checkpoint.visible_damage)
    if parent.run.path == run.path.resolve():
        raise UserError(f"train.branch_from starts a new run, so it needs a run_dir other than {run.path}.")
    state = parent.manifest.state
    rates = recorded_origin(parent.run.read_record()).schedule(parent.manifest.identity).learning_rates(state.step)
    return Origin(
        BranchPoint(path, state.step, state.tokens, parent.manifest.checksum, rates, lineage(parent.run, state)), parent
    )


def recorded_origin(record: dict[str, Any] | None) -> Origin:
    return Origin(BranchPoint(**record["branched_from"]) if record and record["branched_from"] else None)


def lineage(run: RunFolder, state: RunState) -> list[dict[str, Any]]:
    """Each run or stage that led to `state`, oldest first, with the tokens that it read from each source."""
    record = run.read_record() or {}
    if "mixture" not in record:
        return []
    origin, identity = recorded_origin(record), record["identity"]
    found = list(origin.branch.lineage if origin.branch else ())
    digests = [identity["data.sources"], *(mixture["data.sources"] for mixture in identity.get("data.mixtures", ()))]
    for stage, uses, read in zip(
        stages_in(identity), record.get("mixtures", [record["mixture"]]), digests, strict=True
    ):
        first, last = max(stage.first_step, origin.step + 1), min(stage.last_step, state.step)
        if first > last:
            continue
        tokens = (last + 1 - first) * stage.batch_tokens
        sources = [
            {
                "name": use["name"],
                "digest": digest,
                "tokens": use["tokens"],
                "trained_tokens": round(use["share"] * tokens),
            }
            for use, digest in zip(uses, read, strict=True)
        ]
        entry = {"run": run.path.resolve().name, "id": record["id"], "first_step": first, "last_step": last}
        entry |= {"init_from": identity["model.init_from"], "datasets": record.get("datasets", []), "sources": sources}
        if stage.name:
            entry |= {"stage": stage.name, "batch_tokens": stage.batch_tokens, "block_size": stage.block_size}
        found.append(entry)
    return found


def record_of(origin: Origin) -> dict[str, Any] | None:
    return asdict(origin.branch) if origin.branch else None
