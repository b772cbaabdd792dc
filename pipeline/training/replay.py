"""The text that one step of a run read, worked out again from its folder."""

from pathlib import Path
from typing import NamedTuple

from pipeline.data.corpus import Corpus
from pipeline.data.statistics import shown_block
from pipeline.errors import UserError
from pipeline.recipe import Recipe, load_recipe
from pipeline.recipe.schema.stages import stage_at
from pipeline.runs.branching import find_origin, recorded_origin
from pipeline.runs.checkpoints.format import Checkpoint, checkpoint_path, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import changes, steps_taken
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.rollbacks import read_rollbacks
from pipeline.training.sampler import Sampler


class Replay(NamedTuple):
    recipe: Recipe
    corpus: Corpus
    sampler: Sampler


def replay(run_dir: Path, step: int) -> Replay:
    """The run's data, ready to give `step`. After a rollback, as the step read it the last time."""
    run = RunFolder(run_dir)
    if not (record := run.read_record()) or not record["identity"]:
        raise UserError(f"{run_dir} is not a run folder: it has no run.json.")
    recipe, branch = load_recipe(run.recipe, {"run_dir": str(run_dir)}), recorded_origin(record).branch
    if branch and step <= branch.step:
        raise UserError(f"{run_dir} branched from {branch.path} at step {branch.step}. Ask that run about step {step}.")
    if step > (last := record["identity"]["train.steps"]):
        raise UserError(f"{run_dir} ends at step {last}.")
    corpus = prepare_corpus(recipe)
    sampler = Sampler(recipe, corpus)
    if changed := changes(record["identity"], sampler.identity):
        raise UserError(f"What {run_dir} read can't be shown, since {changed[0]}.")
    sampler.rollbacks = read_rollbacks(run)
    stage = stage_at(recipe.timeline(), step)
    # Only a stage's own checkpoints say where its text began.
    has_ended = stage.name is not None and steps_taken(run) > stage.last_step
    steps = [at for at in saved_steps(run) if not has_ended or stage.first_step <= at <= stage.last_step]
    if has_ended and not steps:
        raise UserError(f"{run_dir} has no checkpoint left of the stage {stage.name}. Restore step-{stage.last_step}.")
    saved = (Checkpoint(checkpoint_path(run, at)) for at in steps)
    if checkpoint := next((each for each in saved if not each.visible_damage()), None) or find_origin(recipe).parent:
        sampler.go_on_from(checkpoint.manifest, step)
    sampler.move_to(step)
    return Replay(recipe.during(stage), corpus, sampler)


def read_step(run_dir: Path, step: int) -> list[dict[str, str | int]]:
    """Each block's source, token offset and text."""
    recipe, corpus, sampler = replay(run_dir, step)
    size = recipe.data.block_size
    return [
        {"source": name, "offset": at, "text": shown_block(sampler.streams[name], at, size, corpus.tokenizer)}
        for name, at in sampler.blocks(step)
    ]
