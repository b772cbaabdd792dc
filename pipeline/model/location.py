"""What a MODEL argument names: a run, its best step or a stage's last, a checkpoint, a model folder or a Hub name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pipeline.errors import UserError
from pipeline.migrations.run_folders import trained_context_in
from pipeline.model.plain_weights import refuse_other_contents, weight_files
from pipeline.runs.checkpoints.finding import find_checkpoint, split_name
from pipeline.runs.checkpoints.format import MANIFEST, Checkpoint, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.model_files import damage_to_model, damage_to_setup
from pipeline.runs.stages import damage_to_stage_configs

# Our keys in config.json.
TRAINED_CONTEXT = "clm_pipeline_trained_context"
"""The longest blocks that the model was trained on. Its later positions may be untrained."""
OWN_FAMILY = "clm_pipeline_architecture"
"""The `module:name` of a user's own model."""


@dataclass(frozen=True)
class ModelLocation:
    files: str
    """The folder or Hub name that has the config and the tokenizer, and the weights unless `checkpoint` has them."""
    description: str
    checkpoint: Checkpoint | None = None
    config_file: Path | None = None
    """In a run's setup/, that of the checkpoint's stage."""

    @property
    def config(self) -> str:
        """What `AutoConfig` reads."""
        return str(self.config_file or self.files)

    def read_config(self) -> dict[str, Any]:
        from transformers import AutoConfig

        with reporting_failures(self.files):
            self.register_own_family()
            config: dict[str, Any] = AutoConfig.from_pretrained(self.config, trust_remote_code=False).to_dict()
        return config | self.unrecorded_context(config)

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
        """`TRAINED_CONTEXT` for a run from before that key."""
        tokens = trained_context_in(self.run.recipe) if self.run and TRAINED_CONTEXT not in config else None
        return {TRAINED_CONTEXT: tokens} if tokens else {}


def trained_context(config: Any) -> int | None:
    """Of a transformers config. None for a published model that has no limit."""
    return getattr(config, TRAINED_CONTEXT, None) or getattr(config.get_text_config(), "max_position_embeddings", None)


def read_config(name: str | Path) -> dict[str, Any]:
    """A model's config, with every field filled in."""
    return locate(name, verify=False).read_config()


def stored_config(run: RunFolder, step: int) -> dict[str, Any]:
    """The same for a run's model at one of its steps."""
    return ModelLocation(str(run.setup), str(run.path), config_file=run.config_file_at(step)).read_config()


def read_generation_config(folder: str | Path) -> Any:
    """None if this folder has none."""
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(folder) if Path(folder, "generation_config.json").is_file() else None


def locate(name: str | Path, verify: bool = True) -> ModelLocation:
    """`verify=False` skips reading a checkpoint through, for callers that want only the config or tokenizer."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.record.is_file() and any(run.model.glob("*")):
        if damage := damage_to_model(run.model):
            raise UserError(f"{run.model}/{damage}. {_mending(run)}")
        return ModelLocation(str(run.model), str(name))
    is_run = split_name(path) is not None or run.record.is_file()
    if is_run or (path / MANIFEST).is_file() or path.parent.name == run.checkpoints.name:
        checkpoint = find_checkpoint(path, Checkpoint.hold_and_verify if verify else Checkpoint.visible_damage)
        run, step = checkpoint.run, checkpoint.manifest.state.step
        require_setup(checkpoint)
        description = f"{name} at step {step}" if is_run else str(name)
        return ModelLocation(str(run.setup), description, checkpoint, run.config_file_at(step))
    if path.exists():
        refuse_other_contents(path)
        if not (path / "config.json").is_file():
            if weight_files(path):
                raise UserError(
                    f"{name} has weights, but no config.json. Put the model's there or, to train it, name that config "
                    "as model.config_from."
                )
            raise UserError(f"{name} is neither a run folder nor a model folder: it has no run.json or config.json.")
        return ModelLocation(str(path), str(name))
    if path.is_absolute() or len(path.parts) > 2 or str(name).startswith(".") or path.parts[:1] == ("runs",):
        raise UserError(f"There is no folder {name}.")
    return ModelLocation(str(name), str(name))


def require_setup(checkpoint: Checkpoint) -> None:
    """A checkpoint makes a model only with the config and tokenizer in its run's setup/."""
    run = checkpoint.run
    if not run.record.is_file():
        raise UserError(
            f"{checkpoint.path} is outside its run folder, whose setup/ has the model's config and tokenizer. Move it "
            "back into that run's checkpoints/, or put a link to it there and give the link's path."
        )
    if damage := damage_to_setup(run.setup) or damage_to_stage_configs(run, checkpoint.manifest.state.step):
        raise UserError(f"{run.setup}/{damage}. {_mending(run)}")


def _mending(run: RunFolder) -> str:
    if not saved_steps(run):
        return "The run has no checkpoint to write it again from, so restore it from a copy."
    return f"`{run.resume_command}` writes it again."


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
