"""`model.init: local` for GPT-2: initial weights with which it attends to the last few tokens from its first step.

With random positions, a model spends a good part of its training on finding out which of them are neighbours. Here they
are sinusoids, in coordinates of their own, so a shift in position is a rotation. A head whose keys are its queries,
rotated so, then looks a fixed number of tokens back. These are ordinary weights, and training may undo them.
"""

import math

import torch

from pipeline.model.config import ModelConfig
from pipeline.model.weights import Weights

_SHORTEST_PERIOD = 3
_DISTANCES = 4
_PEAK_SCORE = 12.0


def with_local_gpt2_attention(weights: Weights, config: ModelConfig) -> Weights:
    """In the first half of the layers, each head gives half of its coordinates to this. The rest stay random."""
    shape, settings = config.shape, config.settings
    head = shape.n_embd // shape.n_head
    waves = head // 4
    periods = torch.logspace(
        math.log2(_SHORTEST_PERIOD), math.log2(max(shape.n_positions, _SHORTEST_PERIOD)), waves, 2, dtype=torch.float64
    )
    frequencies, reserved = 2 * math.pi / periods, slice(2 * waves)

    def positions() -> torch.Tensor:
        """As long as a random embedding, so that they are half of a normalised input's squared length."""
        angles = torch.arange(shape.n_positions)[:, None] * frequencies
        return (
            torch.cat([angles.sin(), angles.cos()], 1) * settings["initializer_range"] * (shape.n_embd / waves) ** 0.5
        )

    def shift(distance: int) -> torch.Tensor:
        """Takes a position to the one `distance` later."""
        cos, sin = (distance * frequencies).cos().diag(), (distance * frequencies).sin().diag()
        return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])

    def aim(fused: torch.Tensor, layer: int) -> None:
        divisor = head**0.5 if settings["scale_attn_weights"] else 1.0
        divisor *= layer + 1 if settings["scale_attn_by_inverse_layer_idx"] else 1
        size = (_PEAK_SCORE * divisor / (shape.n_embd / 2)) ** 0.5
        queries, keys, _ = fused[reserved].unflatten(1, (3, shape.n_head, head)).unbind(1)
        for index in range(shape.n_head):
            queries[:, index, reserved] = size * shift(0)
            keys[:, index, reserved] = size * shift(1 + index % _DISTANCES)

    def draw(name: str) -> torch.Tensor:
        values = weights(name)
        if name.endswith("wpe.weight"):
            values.zero_()[:, reserved] = positions()
        elif name.endswith("wte.weight"):
            values[:, reserved] = 0
        elif name.endswith(("c_attn.weight", "c_fc.weight")):
            values[reserved] = 0
            layer = int(name.split(".")[2])
            if "c_attn" in name and 2 * layer < shape.n_layer:
                aim(values, layer)
        return values

    return draw
