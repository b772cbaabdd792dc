"""A stock model's routers, as the reference for ours: made to choose the same experts, and asked for their own loss."""

import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from pipeline.model.balancing import even_hash_tables
from pipeline.model.introspection import layers, routers

_LINEAR = torch.nn.functional.linear


class StockRouters(TorchFunctionMode):
    """Where two experts are nearly tied, rounding decides between them, and gradients would then differ by far more."""

    def __init__(self, model: Any, choices: torch.Tensor) -> None:
        """`choices` `[routers, tokens, chosen]` are for one block, whose documents are then run in turn."""
        super().__init__()
        self._model, self._block_choices, self._choices = model, choices, choices
        self._experts = next(iter(routers(model).values()))
        self._family_loss = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        # DeepSeek-V4 doesn't report the routers that go by a token's id, and fails if it has no others.
        self._reports_logits = self._family_loss is not None and not even_hash_tables(model)
        self._running: int | None = None
        self._products: dict[int, torch.Tensor] = {}
        self._by_document: list[torch.Tensor] = []
        for index, name in enumerate(routers(model)):
            model.get_submodule(name).register_forward_pre_hook(lambda *_, now=index: setattr(self, "_running", now))
            model.get_submodule(name).register_forward_hook(lambda *_: setattr(self, "_running", None))

    def logits(self, input_ids: torch.Tensor, start: int) -> torch.Tensor:
        """The model's, for the document that begins at that place in the block."""
        self._choices = self._block_choices[:, start : start + input_ids.shape[1]]
        options = {"output_router_logits": True} if self._reports_logits else {}
        # Once ZeRO-3 has built a model, `linear` is a function of DeepSpeed's, in which a product can't be followed.
        with self, patch.object(torch.nn.functional, "linear", _LINEAR):
            output = self._model(input_ids=input_ids, use_cache=False, **options)
        # Unless the family reports each layer's logits for its own loss, they are the routers' last matmuls.
        reported = (getattr(output, "router_logits", None) or ()) if self._reports_logits else ()
        is_by_layer = len(reported) == len(self._choices) <= len(layers(self._model))
        scores = reported if is_by_layer else [self._products[index] for index in range(len(self._choices))]
        self._by_document.append(torch.stack([each.flatten(0, -2)[:, : self._experts] for each in scores]))
        return output.logits

    def loss(self) -> torch.Tensor:
        """transformers' balancing loss of the block, as a mean over layers."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func  # which dense runs never need

        loss_of_layers = self._family_loss or load_balancing_loss_func
        self._choices, losses = self._block_choices, []
        for index, logits in enumerate(torch.cat(self._by_document, dim=1)):
            self._running = index
            with self:
                losses.append(loss_of_layers((logits,), self._experts, self._choices.shape[-1]))
        return torch.stack(losses).mean()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self._running is None:
            return result
        if function is _LINEAR:
            self._products[self._running] = result
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores, chosen = args[0], self._choices[self._running]
        if scores.shape[-2:-1] != chosen.shape[:1] or self._experts % scores.shape[-1]:  # a ranking within groups
            return result
        if scores.shape[-1] < self._experts:  # a choice of groups, which must include those of the chosen experts
            groups = chosen // (self._experts // scores.shape[-1])
            chosen = scores.detach().flatten(0, -2).scatter(1, groups, torch.inf).topk(result.indices.shape[-1]).indices
        if chosen.numel() != result.indices.numel():
            return result
        chosen = chosen.reshape_as(result.indices)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))
