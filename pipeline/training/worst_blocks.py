"""The blocks of one step that a checkpoint finds hardest, to trace a spike to its text."""

from dataclasses import dataclass
from pathlib import Path

import torch

from pipeline.data.loader import Loader
from pipeline.errors import UserError
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.validation_sets import summed_loss
from pipeline.model.loading import load_model
from pipeline.runs.checkpoints.finding import CheckpointGone
from pipeline.runs.checkpoints.format import checkpoint_path, saved_steps
from pipeline.runs.checkpoints.rotation import stable_steps
from pipeline.runs.folder import RunFolder
from pipeline.runtime.processes import Processes
from pipeline.store.marks import IGNORED
from pipeline.training.replay import replay


@dataclass(frozen=True)
class ScoredBlock:
    source: str
    offset: int
    text: str
    loss: float
    """The mean over its labelled tokens."""
    checkpoint_step: int


def worst_blocks(run_dir: Path, step: int, count: int) -> tuple[list[ScoredBlock], float]:
    """Highest loss first, and the median loss of all the step's blocks."""
    run, (recipe, _, sampler) = RunFolder(run_dir), replay(run_dir, step)
    # The step's own loss was that of the weights before it.
    nearest, predictor = _nearest_checkpoint(run, step - 1)
    size = recipe.data.block_size
    rows = next(sampler.batches(Loader(size, 1, Processes(), torch.device("cpu")), step, step))
    losses = torch.tensor([summed_loss(predictor, row) / max(1, int((row.labels != IGNORED).sum())) for row in rows])
    places, texts, blocks = sampler.places(step), sampler.texts(step), []
    for index in losses.argsort(descending=True, stable=True)[:count].tolist():
        source, offset = places[index]
        blocks.append(ScoredBlock(source, offset, texts[index], float(losses[index]), nearest))
    return blocks, float(losses.median())


def _nearest_checkpoint(run: RunFolder, step: int) -> tuple[int, Predictor]:
    """Its step and model. Those saved during a jump find every block hard, so any other is preferred."""
    while saved := stable_steps(run) or saved_steps(run):
        nearest = min(saved, key=lambda each: (abs(each - step), each))
        try:
            return nearest, Predictor(load_model(checkpoint_path(run, nearest)).model)
        except CheckpointGone:
            if nearest in saved_steps(run):  # a broken link, and not one that the run has just removed
                raise
    raise UserError(f"{run.path} has no checkpoint yet to score the blocks with. Leave out --worst.")
