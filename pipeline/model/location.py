"""What a MODEL argument names: a run, its best step or a stage's last, a checkpoint, a model folder or a Hub name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from pipeline.errors import UserError
from pipeline.runs.checkpoints.format import MANIFEST, Checkpoint, find_checkpoint
from pipeline.runs.folder import RunFolder, split_name

# Our keys in config.json.
TRAINED_CONTEXT = "clm_pipeline_trained_context"
"""The longest blocks that the model was trained on. Its later positions may be untrained."""
OWN_FAMILY = "clm_pipeline_architecture"
"""The `module:name` of a user's own model."""
BUFFERS = "clm_pipeline_buffers"
"""Only in a run's setup/: what `model.init_from` had learned outside its parameters, which no checkpoint holds."""


@dataclass(frozen=True)
class ModelLocation:
    files: str
    """The folder or Hub name that has the config and the tokenizer, and the weights unless `checkpoint` has them."""
    description: str
    checkpoint: Checkpoint | None = None

    @property
    def config(self) -> str:
        """What `AutoConfig` reads. A checkpoint has that of its stage."""
        saved = self.checkpoint
        return str(saved.run.config_at(saved.manifest.state.step)) if saved else self.files

    @property
    def run(self) -> RunFolder | None:
        """The run whose setup/ or model/ this is."""
        files = Path(self.files)
        run = RunFolder(files.parent)
        return run if files in (run.setup, run.model) and run.record.is_file() else None

    def register_own_family(self) -> None:
        """Only for a run. No model that was downloaded gets to name a module to import."""
        from pipeline.model.families import find_family

        if self.run and (reference := json.loads(Path(self.files, "config.json").read_bytes()).get(OWN_FAMILY)):
            find_family(reference)

    def unrecorded_context(self, config: Mapping[str, Any]) -> dict[str, int]:
        """`TRAINED_CONTEXT` for a run from before that key, whose recipe tells unless it continued another model."""
        if TRAINED_CONTEXT in config or not self.run or not self.run.recipe.is_file():
            return {}
        match yaml.safe_load(self.run.recipe.read_bytes()):
            case {"model": {"init_from": None}, "data": {"block_size": int(tokens)}}:
                return {TRAINED_CONTEXT: tokens}
        return {}


def trained_context(config: Any) -> int | None:
    """Of a transformers config. None for a published model that has no limit."""
    return getattr(config, TRAINED_CONTEXT, None) or getattr(config.get_text_config(), "max_position_embeddings", None)


def read_config(name: str | Path) -> dict[str, Any]:
    """A model's config, with every field filled in."""
    from transformers import AutoConfig

    location = locate(name, verify=False)
    with reporting_failures(name):
        location.register_own_family()
        config: dict[str, Any] = AutoConfig.from_pretrained(location.config, trust_remote_code=False).to_dict()
    return config | location.unrecorded_context(config)


def read_generation_config(folder: str | Path) -> Any:
    """None if this folder has none."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(folder) if Path(folder, "generation_config.json").is_file() else None


def locate(name: str | Path, verify: bool = True) -> ModelLocation:
    """`verify=False` skips reading a checkpoint through, for callers that want only the config or tokenizer."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.record.is_file() and run.model.is_dir():
        return ModelLocation(str(run.model), str(name))
    named = split_name(path)
    if named or run.record.is_file() or (path / MANIFEST).is_file() or path.parent.name == run.checkpoints.name:
        checkpoint = find_checkpoint(path, Checkpoint.damage if verify else Checkpoint.visible_damage)
        if not checkpoint.run.setup.is_dir():
            raise UserError(f"{name} is outside its run folder, whose setup/ has the model's config and tokenizer.")
        step = checkpoint.path.name.replace("-", " ")
        description = f"{name} at {step}" if named or run.record.is_file() else str(name)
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
