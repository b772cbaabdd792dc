"""`model.init: local` for Llama and Qwen3: initial weights that attend to the last few tokens, and look for repeats.

Every token's embedding gets the same first coordinate. A query and a key that read only that coordinate differ just by
their rotary angles, so a query that is turned back by a few positions looks that many tokens back.

Two heads also start as an induction circuit (Olsson et al., 2022). One in the first layer copies the previous token
into coordinates of its own. A later one matches those with the current token, and so finds what followed it before.
These are ordinary weights, and training may undo them.
"""

import re

import torch

from pipeline.errors import UserError
from pipeline.model.config import ModelConfig
from pipeline.model.weights import Weights, empty_model

_EMBEDDING = "model.embed_tokens.weight"
_DISTANCES = 4
_CONSTANT_SHARE = 0.25  # of an embedding's squared length
_PEAK_SCORE = 13.0
# As multiples of a random matrix's output: a local head's reading of the constant, and the circuit's of a token.
_LOCAL_GAIN, _CIRCUIT_GAIN = 3.0, 2.5
_CIRCUIT_OUTPUT = 0.04  # which is left for training to turn up
_RANDOM_LOGITS, _COPIED_LOGITS = 0.3, 2.0  # the parts of an untied output layer
_FINAL_GAIN = 2.5  # of the last norm, so that the logits can grow sooner


def with_local_rotary_attention(weights: Weights, config: ModelConfig) -> Weights:
    """The first half of the layers look back, by their fast rotations. The next one matches, by its slow ones."""
    shape = config.shape
    width, head = shape.n_embd, shape.attention_width // shape.n_head
    if head < 8:  # The recipe refuses what it can see of this.
        raise UserError(f"model.init: local needs heads that are at least 8 wide, and these are {head}.")
    frequencies = empty_model(config.shallow.to_transformers()).base_model.rotary_emb.inv_freq
    local_layers, fast, copied = max(1, shape.n_layer // 2), head // 4, min(head, (width - 1) // 3)
    slow = min(copied // 2, max(head // 8, int((frequencies * shape.n_positions <= 1).sum())))
    # Each picks out some coordinates: of a token itself, of the one before it, and of the one that the circuit finds.
    current, previous, predicted = torch.eye(1 + 3 * copied, width)[1:].split(copied)
    if "lm_head.weight" not in config.roles:  # A tied output layer knows a token by its own coordinates.
        predicted = current
    # A local query's squared length is of the constant and of the random weights, here in units of the latter's.
    of_constant, of_random = _LOCAL_GAIN**2 * fast / head, 1 - _CONSTANT_SHARE
    peak_unit = (_PEAK_SCORE / head**0.5 / of_constant) ** 0.5
    has_head_norms = any(name.endswith("q_norm.weight") for name in config.roles)

    def look_back(pairs: torch.Tensor, is_query: bool, unit: float) -> None:
        """`pairs` is `[heads, 2, rotations, width]`, and `unit` the size of a random matrix's outputs."""
        distances = 1 + torch.arange(len(pairs)) % _DISTANCES if is_query else torch.zeros(len(pairs))
        angles = -distances[:, None] * frequencies[:fast]
        constant = (width * _CONSTANT_SHARE) ** 0.5  # after the layer's norm
        pairs[:, :, :fast, 0] = torch.stack([angles.cos(), angles.sin()], dim=1) * (_LOCAL_GAIN * unit / constant)

    def match(pairs: torch.Tensor, is_query: bool, unit: float) -> None:
        pairs[0] = 0
        read = (current if is_query else previous)[: 2 * slow].view(2, slow, width)
        pairs[0, :, head // 2 - slow :] = _CIRCUIT_GAIN * unit * read

    def in_layer(values: torch.Tensor, layer: int, module: str) -> None:
        unit, is_in_circuit = values.std().item() * width**0.5, layer in (0, local_layers)
        if module in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            values[:, 0] = 0
        if module in ("q_proj", "k_proj") and layer <= local_layers:
            aim = look_back if layer < local_layers else match
            aim(values.unflatten(0, (-1, 2, head // 2)), module == "q_proj", unit)
            if not has_head_norms:  # which would set the size of the scores
                values *= peak_unit / unit
        elif module in ("q_norm", "k_norm"):
            values *= max(1.0, peak_unit * (of_constant + of_random) ** 0.5)
        elif module == "v_proj" and is_in_circuit:
            values[:copied] = _CIRCUIT_GAIN * unit * current
        elif module == "o_proj" and is_in_circuit:
            values[:, :copied] = _CIRCUIT_OUTPUT * (previous if layer == 0 else predicted).T

    def draw(name: str) -> torch.Tensor:
        values = weights(name)
        if found := re.search(r"layers\.(\d+)\.\w+\.(\w+)\.weight$", name):
            in_layer(values, int(found[1]), found[2])
        elif name == "model.norm.weight":
            values *= _FINAL_GAIN
        elif name == _EMBEDDING:
            values[:, 0] = values.std() * (width * _CONSTANT_SHARE / of_random) ** 0.5
            values[:, 1 + copied : 1 + 2 * copied] = 0
        elif name == "lm_head.weight":
            values = _RANDOM_LOGITS * values + _COPIED_LOGITS * weights(_EMBEDDING) @ current.T @ predicted
            values[:, 0] = 0
        return values

    return draw
