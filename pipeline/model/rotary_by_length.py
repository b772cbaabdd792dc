"""Rotary positions whose frequencies depend on the length of the text: `dynamic` and `longrope` scaling.

transformers takes that length from the longest row of a batch, and under `dynamic` also from earlier batches. A text's
logits would then depend on what it was batched with. Here each text gets the frequencies that it would have by itself.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from pipeline.model import rotary

BY_DOCUMENT = "clm_pipeline_rotary_by_document"
"""Our key in a run's config. A run that began without it goes on with transformers' own rule."""


def unscaled_tokens(config: Any) -> float:
    """Of a transformers config: the length up to which its frequencies stay the same. For most, infinity."""
    lengths = [
        config.max_position_embeddings if keys["rope_type"] == "dynamic" else keys["original_max_position_embeddings"]
        for keys in rotary.sets_of_type(getattr(config, "rope_parameters", None), "dynamic", "longrope")
    ]
    return min(lengths, default=math.inf)


def scale_each_document(model: Any) -> None:
    """A document begins wherever `position_ids` is 0."""
    limit = unscaled_tokens(model.config.get_text_config())
    for module in model.modules() if limit < math.inf else ():
        if "Rotary" in type(module).__name__:
            module.forward = partial(_by_document, partial(type(module).forward, module), limit)


def _by_document(
    stock: Callable[..., Any], limit: float, states: Tensor, position_ids: Tensor, *arguments: Any, **options: Any
) -> Any:
    """What the stock module returns: cosines and sines, `[rows, length, width]`."""

    def afresh(positions: Tensor) -> Any:
        stock(states, torch.zeros_like(positions[..., :1]), *arguments, **options)  # a short text resets the module
        return stock(states, positions, *arguments, **options)

    if position_ids.max() < limit:
        return afresh(position_ids)
    # Multimodal families give a position for each of an image's axes first. For text these are equal.
    lengths = _document_lengths(position_ids[0] if position_ids.ndim == 3 else position_ids)
    lengths = torch.where(lengths > limit, lengths, 0)
    result = None
    for length in lengths.unique():
        is_chosen = lengths == length
        found = afresh(position_ids * is_chosen)
        result = found if result is None else tree_map(partial(torch.where, is_chosen[..., None]), found, result)
    return result


def _document_lengths(positions: Tensor) -> Tensor:
    """`[rows, length]`: for each token, the length of its document."""
    documents = (positions == 0).cumsum(dim=1)
    longest = positions.new_zeros(len(positions), positions.shape[1] + 1)
    return longest.scatter_reduce(1, documents, positions + 1, "amax").gather(1, documents)
