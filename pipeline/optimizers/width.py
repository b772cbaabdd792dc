"""`optimizer.base_width`: the maximal update parametrisation (muP; Yang et al., 2022), for a stock model.

muP multiplies the logits by 1/width, and a stock model has no such factor. But its final norm's gain and bias multiply
them too, so these start and move that much less. That holds for a tied output layer as well as a separate one.
"""

from typing import NamedTuple

from transformers import PreTrainedModel

from pipeline.model.config import ModelConfig
from pipeline.model.weights import Weights, skeleton


class Factors(NamedTuple):
    initial: float = 1.0
    adamw_lr: float = 1.0
    """Muon's needs none: an orthogonal update changes a layer's output by as much at any width."""


def width_factors(model: PreTrainedModel, config: ModelConfig, base_width: int | None) -> dict[str, Factors]:
    """By parameter name."""
    ratio = (base_width or config.shape.n_embd) / config.shape.n_embd
    final_norm = set(config.architecture.final_norm(model).parameters())
    factors = {}
    for name, parameter in model.named_parameters():
        if parameter in final_norm:
            factors[name] = Factors(ratio, ratio)
        else:
            factors[name] = Factors(ratio**0.5, ratio) if config.architecture.role(name).kind == "matrix" else Factors()
    return factors


def scaled_weights(weights: Weights, config: ModelConfig, base_width: int | None) -> Weights:
    factors = width_factors(skeleton(config.to_transformers()), config, base_width)
    return lambda name: weights(name).mul_(factors[name].initial)
