"""The model's config in each stage."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.model.config import ModelConfig, build_config
from pipeline.model.families import find_family
from pipeline.model.location import TRAINED_CONTEXT, stored_config
from pipeline.model.probe import check_model
from pipeline.model.unused_keys import unused_keys
from pipeline.model.weights import parameter_shapes
from pipeline.recipe import Recipe, Stage
from pipeline.recipe.schema.model import CONFIG_KEYS, SHAPE_KEYS
from pipeline.runs.branching import Origin
from pipeline.runs.folder import RunFolder
from pipeline.runs.identity import stages_in
from pipeline.runs.model_files import damage_to_file
from pipeline.runs.stages import stages_with_own_config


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
    model, longest = recipe.model, max(stage.block_size for stage in recipe.resolved_stages())
    is_open = not model.n_positions and (model.grow or not model.init_from)
    if not (is_open and any(role.kind == "positions" for role in config.roles.values())):
        return config
    positions = max(longest, config.settings["n_positions"])
    config = config.changed(n_positions=positions)
    return config.with_values(n_ctx=positions) if config.values.get("n_ctx") else config


def stored_stage_configs(run: RunFolder, recipe: Recipe, origin: Origin) -> dict[int, ModelConfig]:
    """Those that `run` has for the stages that it shares with `recipe`. If it is a parent, of those that it had begun.

    A run goes on with these, whatever a later release would make of the same stages.
    """
    timeline = origin.timeline(recipe)
    stages, last_step = timeline.stages, timeline.last_step if run.path == Path(recipe.run_dir) else origin.step
    identity = (run.read_record() or {}).get("identity")
    configs = {}
    for was, now in zip(stages_in(identity) if identity else (), stages, strict=False):
        is_same = (was.first_step, was.block_size, was.config) == (now.first_step, now.block_size, now.config)
        if not is_same or now.first_step > last_step:
            break
        if damage_to_file(run.config_from(now.first_step)) is None:
            configs[now.first_step] = config_in_setup(run, now.first_step)
    return configs


def config_in_setup(run: RunFolder, step: int) -> ModelConfig:
    values = stored_config(run, step)
    return ModelConfig(find_family(values.pop("model_type")), values)


def config_in_step(base: ModelConfig, by_first_step: Mapping[int, ModelConfig], step: int) -> ModelConfig:
    """`by_first_step` is from `stage_configs`."""
    begun = [first_step for first_step in by_first_step if first_step <= step]
    return by_first_step[max(begun)] if begun else base


def stage_configs(
    recipe: Recipe, base: ModelConfig, stored: Mapping[int, ModelConfig] | None = None
) -> dict[int, ModelConfig]:
    """By its first step, the config of each stage in which that changes. Those in `stored` are not built again."""
    configs: dict[int, ModelConfig] = {}
    config, given = base, {stage.name: stage.config for stage in recipe.stages}
    for stage, context in stages_with_own_config(recipe.resolved_stages(), recipe.data.block_size):
        if stored and stage.first_step in stored:
            config = _with_settings_of(base, stored[stage.first_step], stage)
        else:
            with naming(stage):
                config = _next_config(recipe, config, given[str(stage.name)] or {}, context)
        configs[stage.first_step] = config
    return configs


def _with_settings_of(base: ModelConfig, stored: ModelConfig, stage: Stage) -> ModelConfig:
    """A branch may have another dropout, or the like, than its parent. A stage's own `config` still comes first."""
    family = base.family
    changeable = {family.field(key): key for key in CONFIG_KEYS if key not in SHAPE_KEYS and family.field(key)}
    own = {family.canonical(name) for name in stage.config or {}}
    changes = {
        str(field): base.settings[key]
        for field, key in changeable.items()
        if field not in own and base.settings[key] != stored.settings[key]
    }
    return stored.with_values(**changes) if changes else stored


def _next_config(recipe: Recipe, before: ModelConfig, changes: Mapping[str, Any], context: int) -> ModelConfig:
    """The config of a stage, from that of the stage before. `context` is the longest block so far."""
    inherited = before.to_transformers().to_dict()

    def build(keys: Mapping[str, Any]) -> ModelConfig:
        only_these = dict.fromkeys(["architecture", *CONFIG_KEYS]) | {"config": keys, "grow": True}
        settings = recipe.model.model_copy(update=only_these)
        return build_config(settings, context, before.shape.vocab_size, 0, inherited, keeps_balancing=True)

    try:
        config = build(changes)
        old, new = parameter_shapes(before), parameter_shapes(config)
        reshaped = [name for name in old | new if old.get(name) != new.get(name)]
        if reshaped:
            raise UserError(
                f"its config or block_size would change the weights, such as {reshaped[0]}. A stage may change only "
                "what has none. For more learned positions, start a new run with model.init_from and model.grow."
            )
        check_model(recipe, config)
    except UserError as error:  # the keys are the stage's own
        raise UserError(str(error).replace("model.config", "config")) from None
    for key, reason in unused_keys(changes, build, has_weights=True).items():
        raise UserError(f"config.{key} would have no effect, since {reason}. Leave it out.")
    return config.with_values(**{TRAINED_CONTEXT: max(context, before.values.get(TRAINED_CONTEXT, 0))})
