"""The start of a branch from a checkpoint of transformers' Trainer: its optimizer's state, and what the launch says."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from pipeline.errors import UserError
from pipeline.migrations.model_configs import BALANCED
from pipeline.model.config import ModelConfig
from pipeline.model.weights import Weights, parameter_shapes
from pipeline.optimizers.trainer_state import TrainerAdamState
from pipeline.parallel import Engine
from pipeline.planning.inputs import config_on_disk
from pipeline.recipe import OptimizerSettings, Recipe
from pipeline.runs.timeline import Timeline
from pipeline.runs.trainer_checkpoint import TrainerCheckpoint
from pipeline.terminal.console import say

_DECAY_GROUPS = ("matrices", "embeddings", "norms", "biases")
_SIMILAR_RATE = 0.05


def check_trainer_checkpoint(recipe: Recipe, config: ModelConfig) -> None:
    """`config` is what the recipe makes of the checkpoint's model."""
    values = config_on_disk(recipe.model) or {}
    saved = ModelConfig(config.family, {key: value for key, value in values.items() if key != "model_type"})
    checkpoint = TrainerCheckpoint.find(str(recipe.train.branch_from))
    if parameter_shapes(_as_in_trainer(saved)) != parameter_shapes(_as_in_trainer(config)):
        raise checkpoint.refusal("has no optimizer state for the tokens or positions that this recipe adds")
    _adam_state(checkpoint, config)


def _as_in_trainer(config: ModelConfig) -> ModelConfig:
    """With routers' biases as parameters, in the families that make them so."""
    return config.with_values(**{BALANCED: False}) if config.values.get(BALANCED) else config


def _adam_state(checkpoint: TrainerCheckpoint, config: ModelConfig) -> TrainerAdamState:
    """A new model has such biases frozen. `from_pretrained` thaws them, which gives them places in the optimizer."""
    with suppress(UserError):
        return TrainerAdamState(checkpoint, config.meta_model)
    return TrainerAdamState(checkpoint, _as_in_trainer(config).meta_model)


class TrainerStart:
    def __init__(self, recipe: Recipe, config: ModelConfig) -> None:
        self._recipe, self._config = recipe, config
        self._checkpoint = TrainerCheckpoint.find(str(recipe.train.branch_from))
        self._adam = _adam_state(self._checkpoint, config)

    def weights(self, of_its_model: Weights) -> Weights:
        def most_exact(name: str) -> Tensor:
            master = self._adam.master_weights(name)
            return of_its_model(name) if master is None else master

        return most_exact

    def load_optimizer(self, engine: Engine) -> None:
        engine.load_adam(partial(self._adam.moments, betas=self._recipe.optimizer.betas), self._adam.updates)

    def announce(self, timeline: Timeline) -> None:
        checkpoint, step = self._checkpoint, timeline.start_step
        say(f"Branching from Trainer's {checkpoint.path}, with its weights, AdamW's moments and its {step:,} steps")
        say(
            "note: Trainer's place in the data is unknown, so each source starts from its beginning. The model may "
            "have seen any of that text, and of the held-out text too."
        )
        if not checkpoint.tokens:
            say("note: Trainer didn't count its tokens, so its steps are taken to have had this recipe's batch size.")
        theirs, ours = checkpoint.learning_rate, timeline.learning_rates(step + 1)["lr"]
        overrides = list(self._overrides(self._recipe.optimizer))
        lagging = replace(timeline, optimizer=timeline.optimizer.model_copy(update={"schedule_lags": True}))
        if not math.isclose(ours, theirs) and math.isclose(lagging.learning_rates(step + 1)["lr"], theirs):
            overrides.append("optimizer.schedule_lags=true")
        if overrides:
            say(f"warning: the recipe's optimizer settings apply, and differ from Trainer's: {' '.join(overrides)}")
        if not (self._recipe.optimizer.branch_ramp_steps or math.isclose(ours, theirs, rel_tol=_SIMILAR_RATE)):
            say(
                f"warning: step {step + 1:,} has a learning rate of {ours:.2e}, where Trainer's would have been "
                f"{theirs:.2e}. Give the recipe its schedule, or set optimizer.branch_ramp_steps=N to get from one to "
                "the other over N steps."
            )

    def _overrides(self, ours: OptimizerSettings) -> Iterator[str]:
        """Those that would make the recipe's AdamW the same as Trainer's."""
        groups, decayed = self._adam.groups, self._adam.decayed
        theirs = {"betas": tuple(map(float, groups[0]["betas"])), "eps": groups[0]["eps"]}
        theirs["weight_decay"] = max(group["weight_decay"] for group in groups)
        if decayed:
            roles = [role for name, role in self._config.roles.items() if name in decayed]
            if any(role.decays(ours.decay) != (name in decayed) for name, role in self._config.roles.items()):
                theirs["decay"] = [kind for kind in _DECAY_GROUPS if any(role.decays([kind]) for role in roles)]
        for key, value in theirs.items():
            if value != getattr(ours, key):
                written = json.dumps(value, separators=(",", ":")).replace('"', "")
                yield f"'optimizer.{key}={written}'" if "[" in written else f"optimizer.{key}={written}"
