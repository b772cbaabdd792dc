"""Each stage's model, and whether it will fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pipeline.errors import UserError
from pipeline.model.config import ModelConfig, build_config
from pipeline.model.location import TRAINED_CONTEXT
from pipeline.model.probe import check_model
from pipeline.model.weights import parameter_shapes
from pipeline.recipe import Recipe, Stage


@contextmanager
def naming(stage: Stage) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not stage.name:
            raise
        raise UserError(f"stages.{stage.name}: {error}") from None


def with_all_positions(recipe: Recipe, config: ModelConfig) -> ModelConfig:
    """Learned positions are weights, so a new model has the longest stage's from the start."""
    model, longest = recipe.model, max(stage.block_size for stage in recipe.timeline())
    is_open = not model.n_positions and (model.grow or not model.init_from)
    if not (is_open and any(role.kind == "positions" for role in config.roles.values())):
        return config
    config = config.changed(n_positions=(positions := max(longest, config.settings["n_positions"])))
    return config.with_values(n_ctx=positions) if config.values.get("n_ctx") else config


def stage_configs(recipe: Recipe, base: ModelConfig) -> dict[int, ModelConfig]:
    """By its first step, the config of each stage in which that changes."""
    configs: dict[int, ModelConfig] = {}
    changes, context = dict[str, object](), recipe.data.block_size
    for stage in recipe.timeline():
        if stage.config == changes and stage.block_size <= context:
            continue
        changes, context = stage.config, max(context, stage.block_size)
        during = recipe.during(replace(stage, block_size=context))
        with naming(stage):
            config = build_config(during.model, context, base.shape.vocab_size, 0, base.to_transformers().to_dict())
            old, new = parameter_shapes(base), parameter_shapes(config)
            if other := [name for name in old | new if old.get(name) != new.get(name)]:
                raise UserError(
                    f"its config or block_size would change the weights, such as {other[0]}. A stage may change only "
                    "what has none. For more learned positions, start a new run with model.init_from and model.grow."
                )
            check_model(during, config)
        configs[stage.first_step] = config.with_values(
            **{TRAINED_CONTEXT: max(context, base.values.get(TRAINED_CONTEXT, 0))}
        )
    return configs
