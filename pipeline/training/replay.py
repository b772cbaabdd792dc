"""The text that one step of a run read, worked out again from its folder."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypedDict

from pipeline.corpus.prepared import Corpus
from pipeline.errors import UserError
from pipeline.recipe import Recipe
from pipeline.runs.branching import recorded_origin
from pipeline.runs.checkpoints.finding import find_checkpoint
from pipeline.runs.checkpoints.format import Checkpoint, checkpoint_path, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import changes, steps_taken
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.rollbacks import read_rollbacks
from pipeline.runs.sampler import Sampler
from pipeline.runs.stored_recipe import stored_recipe


class ShownBlock(TypedDict):
    source: str
    offset: int
    """In tokens, from the start of the source's round, or of what was unread of it when the stage began."""
    text: str


class Replay(NamedTuple):
    recipe: Recipe
    corpus: Corpus
    sampler: Sampler


def replay(run_dir: Path, step: int) -> Replay:
    """The run's data, ready to give `step`. After a rollback, as the step read it the last time."""
    run = RunFolder(run_dir)
    if not (record := run.read_record()) or not record["identity"]:
        raise UserError(f"{run_dir} is not a run folder: it has no run.json.")
    recipe, origin = stored_recipe(run), recorded_origin(record)
    if origin.is_trainers and step <= origin.step:
        raise UserError(f"Trainer took the steps up to {origin.step}, and what they read is unknown.")
    if origin.branch and step <= origin.step:
        parent = origin.branch.path
        raise UserError(f"{run_dir} branched from {parent} at step {origin.step}. Ask that run about step {step}.")
    timeline = origin.timeline(recipe)
    if step > timeline.last_step:
        raise UserError(f"{run_dir} ends at step {timeline.last_step}.")
    corpus = prepare_corpus(recipe)
    if changed := changes(record["identity"], Sampler(recipe, corpus, timeline).identity):
        raise UserError(f"What {run_dir} read can't be shown, since {changed[0]}.")

    stage, saved = timeline.stage_at(step), [Checkpoint(checkpoint_path(run, at)) for at in saved_steps(run)]
    manifests = [checkpoint.manifest for checkpoint in saved if not checkpoint.visible_damage()]
    timeline = replace(timeline, rollbacks=read_rollbacks(run, manifests[0].state.rollbacks if manifests else ()))
    if steps_taken(run) > stage.last_step:  # Only a stage's own checkpoints say where its text began.
        manifests = [each for each in manifests if stage.first_step <= each.state.step <= stage.last_step]
        if not manifests:
            raise UserError(
                f"{run_dir} has no checkpoint left of the stage {stage.name}. Restore step-{stage.last_step}."
            )
    if not manifests and origin.branch and not origin.is_trainers:
        manifests = [find_checkpoint(Path(origin.branch.path), Checkpoint.visible_damage).manifest]
        if manifests[0].checksum != origin.branch.checksum:
            raise UserError(f"{run_dir} has no checkpoint, and {origin.branch.path} has moved on since it branched.")
    return Replay(
        recipe.during(stage), corpus, Sampler(recipe, corpus, timeline, next(iter(manifests), None)).rewound()
    )


def read_step(run_dir: Path, step: int) -> list[ShownBlock]:
    sampler = replay(run_dir, step).sampler
    blocks = zip(sampler.places(step), sampler.texts(step), strict=True)
    return [{"source": source, "offset": offset, "text": text} for (source, offset), text in blocks]
