"""The groups of processes among which a model is split, and a process's part of the whole model's gradients."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from pipeline.model.config import ModelConfig
from pipeline.model.expert_parallel import ExpertGroup, expert_parameters, split_experts
from pipeline.model.process_group import ProcessGroup
from pipeline.model.tensor_parallel import shard_model, tensor_plan
from pipeline.runtime.mesh import Mesh


@dataclass(frozen=True)
class Split:
    """None for each kind of parallelism that a launch doesn't have."""

    sequence: ProcessGroup | None = None
    tensor: ProcessGroup | None = None
    expert: ExpertGroup | None = None

    @classmethod
    def that_sends_nothing(cls, mesh: Mesh) -> Self:
        """For a proxy model, which takes the same memory in a process of its own."""
        sequence, tensor = (mesh.along(dimension) for dimension in ("sequence", "tensor"))
        return cls(
            ProcessGroup(sequence) if sequence.count > 1 else None,
            ProcessGroup(tensor) if tensor.count > 1 else None,
            ExpertGroup(mesh.along_experts, ProcessGroup(mesh.expert_holders)) if mesh.expert > 1 else None,
        )

    def apply(self, model: Any, config: ModelConfig) -> None:
        """Leave a stock model with this process's part of each parameter."""
        if self.expert:
            split_experts(model, self.expert)
        if self.tensor:
            shard_model(model, tensor_plan(config), self.tensor)

    def parts(self, config: ModelConfig, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What `apply` would leave of `tensors`, which are named and shaped as whole parameters are."""
        parts = dict(tensors)
        if self.expert:
            for name in expert_parameters(config.meta_model) & parts.keys():
                parts[name] = parts[name][self.expert.processes.share(len(parts[name]))]
        if self.tensor:
            for name, placement in tensor_plan(config).placements.items():
                if name in parts:
                    parts[name] = placement.shard(parts[name], self.tensor.processes)
        return parts

    def reduced_gradients(self, model: Any, config: ModelConfig) -> dict[str, torch.Tensor]:
        """By name, as an engine would reduce them after a pass in which every process had the same blocks."""
        experts = expert_parameters(config.meta_model)
        summed = tensor_plan(config).summed if self.tensor else set()
        gradients = {}
        for name, parameter in model.named_parameters():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if self.expert and name in experts:
                holders = self.expert.holders
                gradient = holders.all_reduce(gradient) / (holders.size * self.expert.processes.count)
            elif self.sequence:
                gradient = self.sequence.all_reduce(gradient) / self.sequence.size
            gradients[name] = self.tensor.all_reduce(gradient) if self.tensor and name in summed else gradient
        return gradients


UNSPLIT = Split()
