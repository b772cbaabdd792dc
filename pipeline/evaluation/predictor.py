"""The one way in which a stock causal model is run without gradients: to score tokens, or to write some.

A block of 8,192 tokens has 1.6 GB of GPT-2's logits but 25 MB of hidden states. So the model runs up to its output
layer, and that layer is applied only where it is wanted, a slice at a time. It is always in fp32: GPT-2's logits are
near -90, where bf16 moves in steps of 0.5.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from pipeline.evaluation.windows import Window
from pipeline.model.matmul import fastest_exact_level, fp32_precision
from pipeline.model.rotary import sets_of_type
from pipeline.model.rotary_by_length import unscaled_tokens

# A CPU is fastest while activations stay in its caches, and above 32 MiB glibc would fetch fresh pages for every slice.
# An accelerator needs more to be kept busy.
_PASS_TOKENS_ON_CPU, _PASS_TOKENS_ON_ACCELERATOR = 1024, 8192
_SLICE_LOGITS_ON_CPU, _SLICE_LOGITS_ON_ACCELERATOR = 8_000_000, 2**27

Call = Callable[[Callable[[Any], Any]], Any]
"""`call(function)` returns `function(stock_model)`. With sharded weights, all processes must make as many calls."""

Item = TypeVar("Item")


class Predictor:
    def __init__(self, model: Any, device: torch.device | None = None, call: Call | None = None) -> None:
        """A model that an engine holds is run by way of `call`, and its weights may be freed after each."""
        self._model, self._call, self.device = model, call, device or model.device
        self.config = model.config.get_text_config()
        self.generation = model.generation_config
        self.pass_tokens = _PASS_TOKENS_ON_CPU if self.device.type == "cpu" else _PASS_TOKENS_ON_ACCELERATOR
        self.unscaled_tokens = unscaled_tokens(self.config)
        """A longer text has other rotary frequencies, so the model must be told where each ends by `position_ids`."""
        self._one_token = {"input_ids": torch.zeros((1, 1), dtype=torch.long)}

    def logits(self, inputs: dict[str, Tensor], places: Tensor, most_places: int = 0) -> Iterator[Tensor]:
        """Slices `[places, vocabulary]` of the logits at `places`, which count tokens over all rows of `inputs`.

        Processes that share a model's weights give one `most_places`, the greatest, so as to make as many calls.
        """
        places = places.to(self.device)
        most_logits = _SLICE_LOGITS_ON_CPU if self.device.type == "cpu" else _SLICE_LOGITS_ON_ACCELERATOR
        slices = math.ceil(max(len(places), most_places) / max(1, most_logits // self.config.vocab_size))
        if slices <= 1:
            yield self._forward(lambda states, _: states.flatten(0, 1)[places][None], inputs)[0]
            return
        is_plain, kept = self._has_plain_logits, []

        def keep(states: Tensor, layer: Any) -> Tensor:
            kept.extend([states.flatten(0, 1)[places].float(), *_in_fp32(layer, copy=self._call is not None)])
            return states[:1, :1]

        self._forward(keep, inputs)
        states, weight, bias = kept
        for part in states.tensor_split(slices):
            with self._matmuls():
                logits = linear(part, weight, bias) if is_plain else self._through_model(part)
            yield logits

    def padded_inputs(self, input_ids: Tensor, lengths: Sequence[int]) -> dict[str, Tensor]:
        """For texts of these lengths, one to a row, that are padded on the right."""
        inputs = {"input_ids": input_ids}
        if input_ids.shape[1] > self.unscaled_tokens:
            inputs["position_ids"] = pad_sequence([torch.arange(length) for length in lengths], batch_first=True)
        return inputs

    def scored_logits(self, windows: Sequence[Window]) -> Iterator[tuple[Tensor, Tensor]]:
        """Slices of logits `[places, vocabulary]` and their targets `[places]`, for the scored tokens in order."""
        # Padding is on the right, where a causal model needs no mask to ignore it.
        tokens = pad_sequence([torch.from_numpy(window.tokens) for window in windows], batch_first=True).long()
        scored = torch.zeros(tokens[:, 1:].shape, dtype=torch.bool)
        for row, window in zip(scored, windows, strict=True):
            row[len(window.tokens) - 1 - window.scored : len(window.tokens) - 1] = True
        targets = tokens[:, 1:][scored].to(self.device)
        inputs = self.padded_inputs(tokens[:, :-1], [len(window.tokens) - 1 for window in windows])
        for logits in self.logits(inputs, scored.flatten().nonzero()[:, 0]):
            yield logits, targets[: len(logits)]
            targets = targets[len(logits) :]

    def write(
        self, prompts: Sequence[list[int]], choose: Callable[[Tensor], list[int]], context_tokens: int
    ) -> Iterator[list[int]]:
        """Each prompt's next token, for ever. `choose` picks them from logits `[prompts, vocabulary]`.

        Prompts may differ in length only if the model `obeys_masks`.
        """
        ids = pad_sequence([torch.tensor(row) for row in prompts], True, padding_value=-1, padding_side="left")
        is_padded, past = bool((ids < 0).any()), dict[str, Cache]()
        switches_frequencies = bool(sets_of_type(getattr(self.config, "rope_parameters", None), "longrope"))
        while True:
            if switches_frequencies and ((ids >= 0).sum(dim=1) == self.unscaled_tokens + 1).any():
                past = {}  # Its keys have the short text's frequencies.
            if ids.shape[1] > context_tokens:  # every token moves to a new position, so nothing in the cache holds
                ids, past = ids[:, -context_tokens:], {}
            new = slice(-1 if past else 0, None)  # a model that gives no cache reads everything again
            inputs = {"input_ids": ids[:, new].clamp(min=0)}
            if is_padded:
                seen = (ids >= 0).long()
                inputs |= {"attention_mask": seen, "position_ids": (seen.cumsum(1) - seen)[:, new]}
            tokens = choose(self._forward(lambda states, _: states[:, -1:], inputs, past)[:, 0])
            yield tokens
            ids = torch.cat([ids, torch.tensor(tokens)[:, None]], 1)

    @cached_property
    def obeys_masks(self) -> bool:
        """Whether the model knows a token's place from `position_ids`, and what it may see from the mask alone.

        One with ALiBi or a recurrent state doesn't.
        """
        attends = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in self._cache_layers)
        if not (attends and self._model.is_backend_compatible()):
            return False

        def last_logits(tokens: list[int], positions: list[int]) -> Tensor:
            sees = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
            sees[..., 3, 2] = False
            inputs = {"input_ids": torch.tensor([tokens]), "position_ids": torch.tensor([positions])}
            return next(self.logits(inputs | {"attention_mask": as_mask(sees)}, torch.tensor([3])))

        first = last_logits([3, 4, 5, 6], [0, 1, 2, 2])
        moved, hidden, visible = (
            float((last_logits(*changed) - first).abs().max())
            for changed in (([3, 4, 5, 6], [0, 1, 2, 3]), ([3, 4, 7, 6], [0, 1, 2, 2]), ([3, 7, 5, 6], [0, 1, 2, 2]))
        )
        # Not quite 0, since an expert's matmul rounds by how many tokens it is given.
        return moved > 0 and hidden < 1e-4 * visible

    @cached_property
    def window_tokens(self) -> float:
        """How far back its narrowest layer sees. A mask that we give takes the place of that rule."""
        return min((getattr(layer, "sliding_window", math.inf) for layer in self._cache_layers), default=math.inf)

    @cached_property
    def _cache_layers(self) -> list[Any]:
        """transformers' own reading of what kind each layer is."""
        return list(DynamicCache(config=self.config).layers)

    @cached_property
    def _has_plain_logits(self) -> bool:
        """Gemma 2, Cohere and others cap or scale their logits. This is tried on states that make large ones."""
        products = []

        def large(states: Tensor, layer: Any) -> Tensor:
            states = torch.linspace(-100, 100, states.shape[-1], device=self.device)[None, None]
            products.append(linear(states, *_in_fp32(layer)) if _is_linear(layer) else states.new_empty(0))
            return states

        return torch.equal(self._forward(large, self._one_token), products[0])

    def _through_model(self, states: Tensor) -> Tensor:
        return self._forward(lambda *_: states[None], self._one_token)[0]

    @torch.no_grad()
    def _forward(
        self, swap: Callable[[Tensor, Any], Tensor], inputs: dict[str, Tensor], past: dict[str, Cache] | None = None
    ) -> Tensor:
        """The logits of `swap(states, output layer)`, in place of those of the states. `past` is brought up to date."""

        def run(model: Any) -> Tensor:
            layer = model.get_output_embeddings()
            own_forward = layer.forward

            # In the layer's own forward pass, and not in a hook, since only there are sharded weights whole.
            def in_fp32(states: Tensor) -> Tensor:
                with torch.autocast(self.device.type, enabled=False):
                    states = swap(states, layer)
                    if _is_linear(layer):
                        return linear(states.float(), *_in_fp32(layer))
                return own_forward(states).float()

            layer.forward = in_fp32
            try:
                on_device = {name: tensor.to(self.device) for name, tensor in inputs.items()}
                output = model(**on_device, **(past or {}), use_cache=past is not None)
            finally:
                del layer.forward
            if past is not None:  # A model takes its cache back under the name that it gave it.
                past.update({name: value for name, value in output.items() if isinstance(value, Cache)})
            return output.logits

        with self._matmuls():
            return self._call(run) if self._call else run(self._model)

    def _matmuls(self) -> AbstractContextManager[None]:
        """An engine's run has chosen its own."""
        return nullcontext() if self._call else fp32_precision(fastest_exact_level(self.device))


def as_mask(sees: Tensor) -> Tensor:
    """What is added to the attention scores, which is the form that eager attention takes as well as fused."""
    return torch.where(sees, 0.0, -math.inf)


def batches(longest_first: Sequence[Item], length: Callable[[Item], int], tokens: int) -> Iterator[Sequence[Item]]:
    """As many at a time as make `tokens`, once they are padded."""
    start = 0
    while start < len(longest_first):
        count = max(1, tokens // length(longest_first[start]))
        yield longest_first[start : start + count]
        start += count


def _is_linear(layer: Any) -> bool:
    return type(layer).forward is torch.nn.Linear.forward


def _in_fp32(layer: Any, copy: bool = False) -> tuple[Tensor, Any]:
    weight, bias = layer.weight, getattr(layer, "bias", None)
    return weight.to(torch.float32, copy=copy), None if bias is None else bias.to(torch.float32, copy=copy)
