"""A `run_dir` in which another tool has saved a model. A new run there would look as if it went on from that."""

import re
import shlex
from pathlib import Path

from pipeline.errors import UserError
from pipeline.recipe import Recipe
from pipeline.runs.folder import RunFolder
from pipeline.runs.trainer_checkpoint import newest_trainer_checkpoint

# As Accelerate's examples, DeepSpeed, Megatron, torchtitan, OLMo, Lightning, nanoGPT and `save_pretrained` name them.
_CHECKPOINT_NAME = re.compile(
    r"(checkpoint|ckpt|(global_)?step|iter|epoch)[-_]?\d+|checkpoint|.*\.ckpt|(ckpt|checkpoint).*\.pth?"
    r"|model(-\d+-of-\d+)?\.safetensors|pytorch_model.*\.bin"
)


def refuse_other_checkpoints(recipe: Recipe) -> None:
    """Unless the run has begun there already, or starts from one of them."""
    run = RunFolder(Path(recipe.run_dir))
    start = recipe.train.branch_from or recipe.model.init_from
    if run.record.is_file() or (start and Path(start).resolve().is_relative_to(run.path.resolve())):
        return
    newest = newest_trainer_checkpoint(run.path)
    if newest:
        raise UserError(
            f"run_dir {run.path} holds checkpoints of transformers' Trainer, and a run doesn't resume from those by "
            f"itself. To go on from the newest, set {shlex.quote(f'train.branch_from={newest}')}. To start again, "
            "choose another run_dir."
        )
    found = sorted(path.name for path in run.path.glob("*") if _CHECKPOINT_NAME.fullmatch(path.name))
    if found:
        raise UserError(
            f"run_dir {run.path} holds another tool's {found[-1]}, which this run would not go on from. Choose another "
            "run_dir. To start from its weights, give model.init_from a folder of them in transformers' format, or "
            "give train.branch_from a checkpoint of Trainer."
        )
