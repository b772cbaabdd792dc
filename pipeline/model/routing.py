"""What the routers of a mixture of experts did with a micro-batch: their scores, their choices, and the loads."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pipeline.model.introspection import experts_per_token


@dataclass(frozen=True)
class Routing:
    logits: torch.Tensor
    """`[routers, rows, length, experts]`."""
    choices: torch.Tensor
    """`[routers, rows, length, experts for each token]`."""

    def loads(self, counted: torch.Tensor) -> torch.Tensor:
        """`[routers, rows, experts]`: how many of each block's `counted` `[rows, length]` tokens each expert got."""
        weights = counted[None, :, :, None].float().expand_as(self.choices)
        counts = torch.zeros_like(self.logits[:, :, 0], dtype=torch.float32)
        return counts.scatter_add_(2, self.choices.flatten(2), weights.flatten(2))

    def losses(self, counted: torch.Tensor) -> torch.Tensor:
        """`[rows]`: the Switch Transformer's load-balancing loss of each block, as a mean over layers.

        It multiplies two means over tokens. transformers takes them over the micro-batch, so that its loss depends on
        how a step is split up. Over one block, it doesn't. Even loads give the number of experts for each token.
        """
        probabilities = (self.logits.float().softmax(dim=-1) * counted[:, :, None]).sum(dim=2)
        products = (self.loads(counted) * probabilities).sum(dim=-1).mean(dim=0)
        return self.logits.shape[-1] * products / counted.sum(dim=1).clamp(min=1).square()


@dataclass(frozen=True)
class RouterScores:
    """Which of a router's outputs scores every expert. Families return theirs in any order."""

    index: int
    """Among those outputs that have a number for each expert."""
    are_probabilities: bool = False
    """They are logits otherwise."""

    def logits(self, candidates: list[torch.Tensor]) -> torch.Tensor:
        scores = candidates[self.index]
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self.are_probabilities else scores


class Routers:
    """Records the outputs of a model's routers during a forward pass. `names` is from `routers`."""

    def __init__(self, model: Any, names: dict[str, int], scores: RouterScores | None = None) -> None:
        self.modules = [model.get_submodule(name) for name in names]
        self.scores = scores
        self._experts, self._chosen = next(iter(names.values())), experts_per_token(model.config)
        for module in self.modules:
            module.register_forward_hook(_remember)

    def take(self, rows: int) -> Routing:
        """What the last forward pass recorded. A router that returns no choices takes its highest scores."""
        assert self.scores
        logits, choices = [], []
        for module in self.modules:
            candidates = self._candidates(module)
            scores = self.scores.logits(candidates)
            chosen = next((each for each in module.routed if self._is_choice(each)), None)
            chosen = scores.topk(self._chosen).indices if chosen is None else chosen
            logits.append(scores.reshape(rows, -1, self._experts))
            choices.append(chosen.reshape(rows, -1, self._chosen))
            # Gradient checkpointing will run the router again, and its outputs would keep half a layer's activations.
            if (output := candidates[self.scores.index]).requires_grad:
                output.register_hook(partial(_forget, module))
            _forget(module)
        return Routing(torch.stack(logits), torch.stack(choices))

    def identify_scores(self) -> RouterScores | None:
        """From a pass with random weights, in which only logits can be negative. None if no output will do."""
        by_index = [torch.stack(each).detach() for each in zip(*map(self._candidates, self.modules), strict=True)]
        logits = [RouterScores(index) for index, each in enumerate(by_index) if each.min() < 0]
        sums = (each.sum(dim=-1) for each in by_index)
        shares = [RouterScores(index, True) for index, each in enumerate(sums) if (each - 1).abs().max() < 1e-3]
        return next(iter(logits + shares), RouterScores(0) if by_index else None)

    def _candidates(self, module: Any) -> list[torch.Tensor]:
        return [each for each in module.routed if each.is_floating_point() and each.shape[-1] == self._experts]

    def _is_choice(self, output: torch.Tensor) -> bool:
        return not output.is_floating_point() and output.ndim > 1 and output.shape[-1] == self._chosen


def _remember(module: Any, inputs: Any, outputs: Any) -> None:
    """Keeps the outputs on the module. Appending them to a list would compile each layer anew."""
    module.routed = tuple(filter(torch.is_tensor, outputs if isinstance(outputs, tuple) else (outputs,)))


def _forget(module: Any, *gradient: torch.Tensor) -> None:
    module.routed = None
