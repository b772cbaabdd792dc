"""Every recipe key, with its type, default and meaning. docs/recipe.md and the JSON Schema are generated from this."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from pipeline.recipe.schema.data import DataSettings, Source, TrainedTokenizer
from pipeline.recipe.schema.evaluation import EvalSettings, TaskChoice
from pipeline.recipe.schema.model import ModelSettings
from pipeline.recipe.schema.training import CheckpointSettings, OptimizerSettings, TrainSettings
from pipeline.recipe.values import CountOrZero, Decides, Location, Settings, Texts, as_list, name_or_import

__all__ = [
    "CheckpointSettings",
    "DataSettings",
    "EvalSettings",
    "ModelSettings",
    "OptimizerSettings",
    "Recipe",
    "Settings",
    "Source",
    "TaskChoice",
    "TrainSettings",
    "TrainedTokenizer",
]


class Recipe(Settings):
    """What to train. The launch file says where."""

    decides = Decides.NOTHING

    run_dir: Location = "runs/default"
    """The run folder. By default `runs/` and the recipe's name."""
    seed: Annotated[CountOrZero, Decides.RUN] = 0
    """Decides the initial weights, the order of blocks, and dropout."""
    data: DataSettings
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    trackers: Texts = ["tensorboard"]
    """Any trackers that Accelerate knows, such as `tensorboard` and `wandb`."""
    callbacks: Annotated[
        list[Annotated[str, name_or_import()]],
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
        Decides.RESULTS,
    ] = []
    """Your own `Callback` classes, each as `module:name`."""
    license: Annotated[str, BeforeValidator(lambda name: name or "unknown")] = "unknown"
    """The model card's licence, as the Hub names it, such as `mit` or `apache-2.0`."""
    notes: str = ""
    """Anything that you want to remember about the run. Reports show it."""
    tags: Texts = []
    """Labels for the run, shown in reports and given to W&B."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        match values := _with_blanks_empty(cls, values):
            case {"model": {"init_from": str() | Path() as name}, "data": dict(data)} if data.get("tokenizer") is None:
                return values | {"data": data | {"tokenizer": tokenizer_of(str(name))}}
        return values

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        block, batch = self.data.block_size, self.train.batch_tokens
        if batch % block:
            nearest = max(1, round(batch / block)) * block
            raise ValueError(f"train.batch_tokens {batch} is not a multiple of data.block_size {block}. Try {nearest}")
        if (self.model.n_positions or block) < block:
            raise ValueError(f"model.n_positions {self.model.n_positions} is less than data.block_size {block}")
        return self

    @model_validator(mode="after")
    def _target_can_be_seen(self) -> Self:
        if self.eval.target_loss and not (self.data.validation or self.eval.sets):
            raise ValueError("eval.target_loss is a validation loss, and data.validation is 0. Hold some data out")
        return self

    @property
    def batch_blocks(self) -> int:
        return self.train.batch_tokens // self.data.block_size

    def with_train(self, **changes: Any) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})


def tokenizer_of(model: str) -> str:
    """Where a model's tokenizer is. That of a run, `RUN:best` or a checkpoint is in the run's setup/."""
    path = Path(model).expanduser()
    runs = [path, Path(str(path).rpartition(":")[0] or path)]
    runs += [path.parent.parent] if path.parent.name == "checkpoints" else []
    return next((str(run / "setup") for run in runs if (run / "setup/tokenizer.json").is_file()), model)


def _with_blanks_empty(section: type[Settings], values: Any) -> Any:
    """YAML reads `notes:` and `tags:`, with nothing after them, as null."""
    if not isinstance(values, dict):
        return values
    filled = dict(values)
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Settings) and name in values:
            filled[name] = _with_blanks_empty(kind, values[name])
        elif values.get(name, ...) is None and (isinstance(field.default, list | dict) or field.default == ""):
            filled[name] = type(field.default)()
    return filled
