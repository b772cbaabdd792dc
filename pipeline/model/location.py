"""What a MODEL argument names: a run folder, its best step, a checkpoint, a model folder or a Hub name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from pipeline.errors import UserError
from pipeline.runs.checkpoints.format import BEST, MANIFEST, Checkpoint, find_checkpoint
from pipeline.runs.folder import RunFolder

# A key in config.json that marks a model as ours, so that its documents start with its EOS.
ORIGIN_MARK = "documents_start_with_eos"


@dataclass(frozen=True)
class ModelLocation:
    files: str
    """The folder or Hub name that has the config and the tokenizer, and the weights unless `checkpoint` has them."""
    description: str
    checkpoint: Checkpoint | None = None


def locate(name: str | Path, verify: bool = True) -> ModelLocation:
    """`verify=False` skips reading a checkpoint through, for callers that want only the config or tokenizer."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.record.is_file() and run.model.is_dir():
        return ModelLocation(str(run.model), str(name))
    best = path.name.endswith(BEST) and not path.exists()
    if best or run.record.is_file() or (path / MANIFEST).is_file() or path.parent.name == run.checkpoints.name:
        checkpoint = find_checkpoint(path, Checkpoint.damage if verify else Checkpoint.visible_damage)
        if not checkpoint.run.setup.is_dir():
            raise UserError(f"{name} is outside its run folder, whose setup/ has the model's config and tokenizer.")
        step = checkpoint.path.name.replace("-", " ")
        description = f"{name} at {step}" if best or run.record.is_file() else str(name)
        return ModelLocation(str(checkpoint.run.setup), description, checkpoint)
    if path.exists():
        if not (path / "config.json").is_file():
            raise UserError(f"{name} is neither a run folder nor a model folder: it has no run.json or config.json.")
        return ModelLocation(str(path), str(name))
    if path.is_absolute() or len(path.parts) > 2 or str(name).startswith(".") or path.parts[:1] == ("runs",):
        raise UserError(f"There is no folder {name}.")
    return ModelLocation(str(name), str(name))


@contextmanager
def reporting_failures(name: str | Path) -> Iterator[None]:
    """Turns transformers' failures to find or read a model into one line."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        if Path(name).expanduser().exists():
            raise UserError(f"Can't load the model in {name}: {reason}") from None
        raise UserError(
            f"{name} is not a folder, and can't be loaded from the Hub. Check the name and the network. ({reason})"
        ) from None


def is_hub_name(name: str | None) -> bool:
    return (
        name is not None
        and name.count("/") == 1
        and not name.startswith((".", "/", "runs/"))
        and not Path(name).exists()
    )
