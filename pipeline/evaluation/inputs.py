"""The model under evaluation: loading it, and the limits on what it can be given."""

from pathlib import Path

from pipeline.errors import UserError
from pipeline.model.loading import LoadedModel, load_model
from pipeline.model.location import trained_context
from pipeline.model.rotary import sets_of_type
from pipeline.runs.checkpoints.finding import CheckpointGone
from pipeline.runtime.devices import from_every_process

Model = str | Path | LoadedModel
"""A run folder, checkpoint, model folder or Hub name, or a model that is already loaded."""

_CONTEXT_OF_UNLIMITED_MODELS = 2048  # lm-evaluation-harness's choice too
_TRIES_TO_AGREE = 5
_NO_CHECKPOINT, _GONE = -1, -2  # in place of a step


def load(model: Model) -> LoadedModel:
    return model if isinstance(model, LoadedModel) else load_model(model)


def load_together(model: Model) -> LoadedModel:
    """The same weights in every process, though a run that is training replaces its checkpoints meanwhile."""
    for _ in range(_TRIES_TO_AGREE):
        try:
            loaded = load(model)
        except CheckpointGone:
            from_every_process(_GONE)
            raise
        checkpoint = loaded.location.checkpoint if loaded.location else None
        steps = set(from_every_process(checkpoint.manifest.state.step if checkpoint else _NO_CHECKPOINT))
        if _GONE in steps:
            raise CheckpointGone(f"{model} was removed while the processes were reading it.")
        if len(steps) == 1:
            return loaded
    raise UserError(f"The processes keep finding different checkpoints of {model}. Give one checkpoint's own path.")


def context_size(loaded: LoadedModel, wanted: int | None = None) -> int:
    """`wanted` if the model can take that many tokens, and by default as many as it was trained on."""
    limit: int | None = getattr(loaded.model.config.get_text_config(), "max_position_embeddings", None)
    if wanted is None:
        return trained_context(loaded.model.config) or _CONTEXT_OF_UNLIMITED_MODELS
    is_dynamic = sets_of_type(getattr(loaded.model.config, "rope_parameters", None), "dynamic")  # it has no limit
    if limit and wanted > limit and not is_dynamic:
        raise UserError(f"--block-size is {wanted}, but {loaded.description} takes at most {limit} tokens. Lower it.")
    return wanted


def check_counts(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < 1:
            raise UserError(f"--{name.replace('_', '-')} should be at least 1, not {value}.")


def check_text(text: str, name: str) -> None:
    """Python passes on an argument's undecodable bytes as lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid UTF-8 at character {error.start + 1}. Convert it to UTF-8.") from None


def not_finite(loaded: LoadedModel) -> UserError:
    return UserError(f"{loaded.description} predicts NaN or infinity: its weights are damaged. Use another checkpoint.")
