"""The text that one step of a run read, worked out again from its folder."""

from pathlib import Path

from pipeline.data.corpus import prepare
from pipeline.errors import UserError
from pipeline.recipe import load_recipe
from pipeline.runs.branching import find_origin, recorded_origin
from pipeline.runs.checkpoints.format import Checkpoint, newest_checkpoint
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import changes
from pipeline.runs.rollbacks import read_rollbacks
from pipeline.training.sampler import Sampler


def read_step(run_dir: Path, step: int) -> list[dict[str, str | int]]:
    """Each block's source, token offset and text. After a rollback, those that the step read the last time."""
    run = RunFolder(run_dir)
    if not (record := run.read_record()) or not record["identity"]:
        raise UserError(f"{run_dir} is not a run folder: it has no run.json.")
    recipe, branch = load_recipe(run.recipe, {"run_dir": str(run_dir)}), recorded_origin(record).branch
    if branch and step <= branch.step:
        raise UserError(f"{run_dir} branched from {branch.path} at step {branch.step}. Ask that run about step {step}.")
    if step > (last := record["identity"]["train.steps"]):
        raise UserError(f"{run_dir} ends at step {last}.")
    corpus = prepare(recipe.data, record["corpus"])
    sampler = Sampler(recipe, corpus)
    if changed := changes(record["identity"], sampler.identity):
        raise UserError(f"What {run_dir} read can't be shown, since {changed[0]}.")
    sampler.rollbacks = read_rollbacks(run)
    if checkpoint := newest_checkpoint(run, Checkpoint.visible_damage) or find_origin(recipe).parent:
        sampler.go_on_from(checkpoint.manifest)
    length = recipe.data.block_size + 1
    return [
        {
            "source": name,
            "offset": at,
            "text": corpus.tokenizer.decode(sampler.streams[name].read(at, at + length).tolist()),
        }
        for name, at in sampler.blocks(step)
    ]
