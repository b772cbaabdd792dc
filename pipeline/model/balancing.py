"""How a mixture of experts is kept balanced: by its routers' biases where it has them, and else by a loss.

A new run writes both strengths into its model's config. So it keeps them whatever the defaults become, and a stage can
change them as it changes any other key.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import nn

from pipeline.migrations.model_configs import BALANCED, balances_as_released
from pipeline.model.introspection import experts_per_token, routers

LOSS_WEIGHT, BIAS_RATE = "router_aux_loss_coef", "router_bias_update_rate"
_JETMOES_LOSS_WEIGHT = "aux_loss_coef"
KEYS = {LOSS_WEIGHT, BIAS_RATE, _JETMOES_LOSS_WEIGHT}
_BIASES = ("e_score_correction_bias", "expert_bias")
_HASH_TABLE = "tid2eid"
_DEFAULT_BIAS_RATE = 0.001  # DeepSeek-V3's
# For one expert a token, since the loss grows with their number. Most config classes say 0.001, which leaves a short
# run's busiest expert with three times its share.
_DEFAULT_LOSS_WEIGHT = 0.06


@dataclass(frozen=True)
class Balancing:
    loss_weight: float = 0.0
    bias_rate: float = 0.0
    """How far each step moves a bias."""

    def __str__(self) -> str:
        ways = [f"moving biases by {self.bias_rate:g}"] if self.bias_rate else []
        ways += [f"a router loss of weight {self.loss_weight:g}"] if self.loss_weight else []
        return f"balanced by {' and '.join(ways)}" if ways else "with no balancing"


def balancing_of(model: Any) -> Balancing:
    if not routers(model):
        return Balancing()
    is_as_released = balances_as_released(model.config)
    weight_key = LOSS_WEIGHT if is_as_released else _loss_weight_key(model.config)
    rate = getattr(model.config, BIAS_RATE, None) if balancing_biases(model) and not is_as_released else None
    return Balancing(getattr(model.config, weight_key, None) or 0.0, rate or 0.0)


def why_unused(model: Any, key: str) -> str:
    """Of one of `KEYS`, which is not 0 and has changed nothing."""
    if not routers(model):
        return "the model has no experts"
    if balances_as_released(model.config):
        return "this run keeps the balancing of the earlier release that began it"
    if key == BIAS_RATE:
        return "its routers have no bias to update"
    return f"this family's router loss has its weight in {_loss_weight_key(model.config)}"


def _loss_weight_key(config: Any) -> str:
    return _JETMOES_LOSS_WEIGHT if hasattr(type(config), _JETMOES_LOSS_WEIGHT) else LOSS_WEIGHT


def values_for_new_run(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields to add to its config. What the recipe or a published config has `given` stays."""
    if not routers(model):
        return {}
    if balancing_biases(model):
        defaults = {BIAS_RATE: _DEFAULT_BIAS_RATE}
    else:
        defaults = {_loss_weight_key(model.config): _DEFAULT_LOSS_WEIGHT / experts_per_token(model.config)}
    return {name: value for name, value in defaults.items() if given.get(name) is None} | {BALANCED: True}


def balancing_biases(model: nn.Module) -> dict[int, str]:
    """By the router's place in `routers`, the name of the bias that it adds to its scores when it chooses."""
    found = {}
    for index, router in enumerate(routers(model)):
        prefix = router.rpartition(".")[0]  # some families keep it beside the router
        block = model.get_submodule(prefix)
        for name, _ in (*block.named_buffers(prefix), *block.named_parameters(prefix)):
            if name.rpartition(".")[2] in _BIASES:
                found[index] = name
    return found


def keep_biases_as_buffers(model: Any) -> None:
    """A few families make them frozen parameters, which engines would shard and round. A model's file is the same."""
    if balances_as_released(model.config):
        return
    for holder, leaf in product(model.modules(), _BIASES):
        if (parameter := holder._parameters.pop(leaf, None)) is not None:
            shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves a parameter empty
            holder.register_buffer(leaf, torch.zeros(shape, dtype=torch.float32))


def even_hash_tables(model: Any) -> dict[str, torch.Tensor]:
    """By name, tables that deal the vocabulary out among the experts, for routers that choose by the token's id.

    transformers leaves such a table at 0, which in a new model would send every token to the first expert.
    """
    tables = {}
    for name, experts in routers(model).items():
        if (table := getattr(model.get_submodule(name), _HASH_TABLE, None)) is not None:
            tables[f"{name}.{_HASH_TABLE}"] = torch.arange(table.numel()).view(table.shape) % experts
    return tables
