"""Processes that compute one forward pass together, and the collectives between them, with their gradients.

They are torch's functional collectives, which the compiler traces, so a split layer is still one graph. Waiting for
one only orders the GPU's streams, and the compiler may move other work before it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import _functional_collectives as collectives

from pipeline.runtime.processes import Processes


@dataclass(frozen=True)
class ProcessGroup:
    """One dimension of the mesh."""

    processes: Processes
    torch_group: Any = None
    """Without one nothing is sent, which lets a proxy model take the same memory in a process of its own."""

    @property
    def rank(self) -> int:
        return self.processes.rank

    @property
    def size(self) -> int:
        return self.processes.count

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the group, as a new tensor. Autograd doesn't follow it."""
        sent = tensor.detach().contiguous()
        if self.torch_group is None:
            return sent.clone()
        return collectives.wait_tensor(collectives.all_reduce(sent, "sum", self.torch_group))

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sends row `i` of `[size, ...]` to rank `i`, and returns the rows received. Autograd doesn't follow it."""
        sent = tensor.detach().contiguous()
        if self.torch_group is None:
            return sent.clone()
        return collectives.wait_tensor(collectives.all_to_all_single(sent, None, None, self.torch_group))

    def copy_to_region(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where a replicated tensor enters the tensor-parallel region. Its gradient is all-reduced."""
        return _CopyToRegion.apply(tensor, self)

    def reduce_from_region(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where partial results leave that region. They are all-reduced."""
        return _ReduceFromRegion.apply(tensor, self)

    def exchange(self, tensor: torch.Tensor, scatter_dim: int, gather_dim: int) -> torch.Tensor:
        """An all-to-all with a gradient: each process gets a shard of one dimension, and the whole of another."""
        shards = tensor.unflatten(scatter_dim, (self.size, -1)).movedim(scatter_dim, 0)
        return _AllToAll.apply(shards, self).movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)

    def gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """An all-gather along `dim`. Its gradient is a reduce-scatter."""
        return self.exchange(tensor.expand(self.size, *tensor.shape), 0, dim + 1)[0]

    def shard(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """This process's shard of a tensor that all have."""
        return tensor.chunk(self.size, dim)[self.rank]


class _CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.group.all_reduce(gradient), None


class _ReduceFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        return group.all_reduce(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return group.all_to_all(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.group.all_to_all(gradient), None
