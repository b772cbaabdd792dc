"""What the trainer asks of an engine. Every process must make the same calls in the same order.

An engine says which `Piece` of each parameter this process holds. Saving, loading and gathering are written once, here,
in terms of those, which is why a checkpoint belongs to no engine.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from pipeline.mesh import Cut
from pipeline.model.config import ModelConfig
from pipeline.model.forward import ForwardSettings, TrainingModel
from pipeline.model.weights import Weights, fill, skeleton
from pipeline.optimizers.optimizer import Optimizer
from pipeline.parallelism import Parallelism
from pipeline.recipe import OptimizerSettings
from pipeline.runs.checkpoints.format import WEIGHTS, Checkpoint
from pipeline.runs.checkpoints.packing import unpack
from pipeline.runs.checkpoints.saving import Part


@dataclass(frozen=True)
class EngineSpec:
    config: ModelConfig
    forward: ForwardSettings
    optimizer: OptimizerSettings
    parallelism: Parallelism
    device: torch.device
    block_size: int
    batch_tokens: int
    micro_batch_size: int
    accumulation_steps: int

    @property
    def unsplit_pass(self) -> tuple[int, int]:
        """The rows and length of a pass that one process could make alone in about the same memory."""
        return max(1, self.micro_batch_size // self.parallelism.tensor), self.block_size // self.parallelism.sequence


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a parameter's `cut`, which lie at `offset` in a tensor that the optimizer has."""

    parameter: str
    shape: torch.Size
    start: int
    stop: int
    owner: torch.Tensor
    offset: int = 0
    cut: Cut = field(default_factory=Cut)
    is_copy: bool = False
    """Whether tensor parallelism leaves it whole, and another process answers for it."""

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """The same elements of a tensor that is shaped like the whole parameter."""
        return self.cut.take(whole.contiguous().flatten(), self.start, self.stop)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements of `owner`, or of a tensor shaped like it."""
        return tensor.detach().reshape(-1)[self.offset : self.offset + self.stop - self.start]


class Engine(ABC):
    model: TrainingModel
    optimizer: Optimizer
    pieces: list[Piece]
    """One for every parameter, though it may be empty."""

    def __init__(self, spec: EngineSpec, start: Weights | Checkpoint) -> None:
        self.spec = spec
        self.mesh = spec.parallelism.mesh
        self.replicas = self.mesh.along("replicate")
        """This process's place among those that hold the same pieces."""
        self._wrapped: Any = None

    @abstractmethod
    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Around a micro-batch's forward and backward pass. After the `last`, gradients are averaged over processes."""

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self.model, *arguments)`, in training mode."""
        if not self.model.training:
            self._wrapped.train()
        return self._wrapped(function, *arguments)

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    @abstractmethod
    def gradient_norm(self) -> torch.Tensor:
        """Of the whole model's gradient, the same in every process."""

    def gradient(self, piece: Piece) -> torch.Tensor | None:
        """Flat, between `gradient_norm` and `optimizer_step`."""
        return None if piece.owner.grad is None else piece.of(piece.owner.grad)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over this engine's processes, in place and with no host sync."""
        if self.spec.parallelism.processes.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def once(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a sum over processes, in which only one of those that read the same blocks should count."""
        return tensor if self.mesh.along("sequence", "tensor").is_main else torch.zeros_like(tensor)

    def gather(self, piece: Piece, part: torch.Tensor | None) -> torch.Tensor:
        """The whole tensor, given each process's `part` of it."""
        whole = torch.zeros(piece.shape.numel(), device=self.spec.device)
        if self.replicas.is_main and part is not None and not piece.is_copy:
            piece.cut.put(whole, part, piece.start)
        return self.sum(whole).view(piece.shape)

    @abstractmethod
    def optimizer_step(self) -> None:
        """Update the weights, and clear the gradients."""

    @torch.no_grad()
    def evaluate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`forward`, without dropout or gradients."""
        if self.model.training:
            self._wrapped.eval()
        return self._wrapped(function, *arguments)

    def weights_changed(self) -> None:  # noqa: B027
        """Bring whatever the forward pass uses up to date with the pieces."""

    def close(self) -> None:  # noqa: B027
        """After its last use, so that its memory is freed with the last reference to it."""

    def parts_to_save(self) -> list[Part]:
        """What this process holds, or an equal share of it if others hold the same."""
        pieces = [piece for piece in self.pieces if not piece.is_copy]
        tensors = [{WEIGHTS: piece.owner} | self._state(piece, elementwise=True) for piece in pieces]
        sizes = [(piece.stop - piece.start) * len(kinds) for piece, kinds in zip(pieces, tensors, strict=True)]
        mine, parts, before = self.replicas.share(sum(sizes)), [], 0
        for piece, kinds, size in zip(pieces, tensors, sizes, strict=True):
            first, last = (min(max(0, edge - before), size) // len(kinds) for edge in (mine.start, mine.stop))
            if first < last:
                flat = {kind: piece.of(tensor)[first:last] for kind, tensor in kinds.items()}
                parts.append(
                    Part(piece.parameter, piece.shape, piece.start + first, piece.start + last, flat, piece.cut)
                )
            before += size
        return parts

    def other_optimizer_state(self) -> dict[str, Any]:
        """What isn't in `parts_to_save`, such as Adam's count of steps."""
        by_parameter = {piece.parameter: self._state(piece, elementwise=False) for piece in self.pieces}
        return {"parameters": by_parameter} | self.optimizer.shared_state()

    def load(self, checkpoint: Checkpoint) -> None:
        self.load_weights(checkpoint)
        self.load_optimizer(checkpoint)

    def load_weights(self, source: Weights | Checkpoint) -> None:
        reader = source.reader() if isinstance(source, Checkpoint) else None
        for piece in self.pieces:
            if piece.start == piece.stop:
                continue
            if reader:
                piece.of(piece.owner).copy_(
                    reader.elements(WEIGHTS, piece.parameter, piece.start, piece.stop, piece.cut)
                )
            elif callable(source):
                piece.of(piece.owner).copy_(piece.take(source(piece.parameter)))
        self.weights_changed()

    def load_optimizer(self, checkpoint: Checkpoint) -> None:
        reader, device = checkpoint.reader(), self.pieces[0].owner.device
        saved = unpack(checkpoint.manifest.extra, reader, device, only="optimizer")
        self.optimizer.set_states({})  # first, so that two states are never held at once
        states: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        for piece in self.pieces:
            state, kinds = states[piece.owner], reader.kinds(piece.parameter)
            for kind in (kind for kind in kinds if kind != WEIGHTS):
                values = reader.elements(
                    kind,
                    piece.parameter,
                    *((piece.start, piece.stop) if piece.start < piece.stop else (0, 1)),
                    cut=piece.cut,
                )
                if kind not in state:
                    state[kind] = torch.zeros_like(piece.owner, dtype=values.dtype, requires_grad=False)
                piece.of(state[kind]).copy_(values)
            if "exp_avg" in kinds and not saved:  # format 1 kept one count for all parameters
                state["step"] = torch.tensor(float(checkpoint.manifest.state.updates), device=device)
            state.update(saved.get("parameters", {}).get(piece.parameter, {}))
            if not self.optimizer.counts_on_device(piece.owner) and torch.is_tensor(state.get("step")):
                state["step"] = state["step"].cpu()  # or each step would wait for the device, once for each parameter
        self.optimizer.set_states(states)
        self.optimizer.load_shared_state(saved)

    @contextmanager
    def whole_model(self) -> Iterator[PreTrainedModel]:
        """The stock model with whole fp32 weights, gathered in every process. Changes to them are kept."""
        parameters = dict(self._gathered_model.named_parameters())
        for piece in self.pieces:
            parameters[piece.parameter].data = self.gather(piece, piece.of(piece.owner))
        yield self._gathered_model
        self.load_weights(lambda name: parameters[name].detach())
        for parameter in parameters.values():
            parameter.data, parameter.grad = parameter.new_empty(0), None

    @cached_property
    def _gathered_model(self) -> PreTrainedModel:
        return fill(skeleton(self.spec.config.to_transformers()), lambda name: torch.empty(0, device=self.spec.device))

    def _state(self, piece: Piece, elementwise: bool) -> dict[str, Any]:
        return {
            kind: value
            for kind, value in self.optimizer.state_of(piece.owner).items()
            if (torch.is_tensor(value) and value.shape == piece.owner.shape) == elementwise
        }


def norm_of(gradients: list[torch.Tensor]) -> torch.Tensor:
    if not gradients[0].is_cpu:
        return torch.nn.utils.get_total_norm(gradients)
    # Row by row, because torch 2.13's fp32 norm of a large tensor on the CPU loses digits.
    rows = [torch.linalg.vector_norm(gradient, dim=-1).reshape(-1) for gradient in gradients]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64).float()
