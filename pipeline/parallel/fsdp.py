"""FSDP2, on torch's `fully_shard`: each process has some rows of every parameter, and gathers a layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from pipeline.mesh import DIMENSIONS
from pipeline.model.anatomy import Role, layers
from pipeline.model.forward import TrainingModel
from pipeline.model.precision import accept_16_bit_weights
from pipeline.model.weights import Weights, skeleton
from pipeline.optimizers.muon import orthogonalize_layers, working_dtype
from pipeline.optimizers.optimizer import Optimizer
from pipeline.parallel.base import Engine, EngineSpec, Piece, norm_of
from pipeline.runs.checkpoints.format import Checkpoint


class FsdpEngine(Engine):
    def __init__(self, spec: EngineSpec, start: Weights | Checkpoint) -> None:
        super().__init__(spec, start)
        self._shard = self.mesh.along("shard")
        mesh = init_device_mesh(spec.device.type, self.mesh.sizes[:2], mesh_dim_names=DIMENSIONS[:2])
        self._group = mesh.get_group("shard")
        mesh = mesh if self.replicas.count > 1 else mesh["shard"]

        stock = skeleton(spec.config.to_transformers())
        self.optimizer = Optimizer(stock, spec.config, spec.optimizer, self._orthogonalize)
        self.model = TrainingModel(stock, spec.config, spec.forward).train()
        # Layers are gathered in bf16, to which autocast would round their matrices anyway, and summed in fp32.
        gathered = torch.bfloat16 if spec.forward.dtype == torch.bfloat16 else None
        policy = MixedPrecisionPolicy(gathered, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._layers: list[Any] = list(layers(stock))
        for layer in self._layers:
            if gathered:
                accept_16_bit_weights(layer)
            fully_shard(
                layer, mesh=mesh, mp_policy=policy, reshard_after_forward=spec.parallelism.reshard_after_forward
            )
        self._wrapped = fully_shard(self.model, mesh=mesh)
        # Each layer is gathered while the one before it computes. For the backward pass torch arranges that itself.
        for module, following in pairwise([self._wrapped, *self._layers]):
            module.set_modules_to_forward_prefetch([following])
        buffers = dict(self.model.named_buffers())
        self.model.to_empty(device=spec.device)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])

        # The optimizer gets plain tensors, on which torch's fused kernels take no time to dispatch.
        self._sharded: dict[str, Any] = dict(stock.named_parameters())
        self.pieces = []
        for name, parameter in self._sharded.items():
            local, row = parameter.to_local().detach(), parameter.shape[1:].numel()
            first = row * sum(self._rows(len(parameter))[: self._shard.rank])
            self.pieces.append(Piece(name, parameter.shape, first, first + local.numel(), local))
        self.optimizer.move_to_shards({piece.parameter: piece.owner for piece in self.pieces}, "FSDP")
        self.load_weights(start)

    @contextmanager
    def accumulating(self, last: bool) -> Iterator[None]:
        self._wrapped.set_requires_all_reduce(last)  # between replicas. Within one, every micro-batch is reduced
        yield

    def gradient_norm(self) -> torch.Tensor:
        for piece in self.pieces:
            gradient = self._sharded[piece.parameter].grad
            piece.owner.grad = None if gradient is None else gradient.to_local()
        trained = [p.grad for group in self.optimizer.groups for p in group["params"] if p.grad is not None]
        square = norm_of(trained).double().square()
        dist.all_reduce(square, group=self._group)
        return square.sqrt().float()

    def optimizer_step(self) -> None:
        self.optimizer.step()
        for piece in self.pieces:
            piece.owner.grad = self._sharded[piece.parameter].grad = None

    def weights_changed(self) -> None:
        for module in (self._wrapped, *self._layers):  # after a forward pass with no backward, some stay gathered
            module.reshard()

    def _rows(self, rows: int) -> list[int]:
        """How many of a parameter's rows each process has."""
        each = -(-rows // self._shard.count)
        return [max(0, min(each, rows - rank * each)) for rank in range(self._shard.count)]

    def _orthogonalize(self, stack: torch.Tensor, role: Role, shape: torch.Size) -> torch.Tensor:
        """Each process is sent all the rows of some layers, and sends the results back the same way."""
        if len(shape) == 3:  # experts are shared out whole
            return orthogonalize_layers(stack, role) if len(stack) else stack
        rows, ranks, columns = self._rows(shape[0]), range(self._shard.count), shape[1]
        counts = [len(stack[replace(self._shard, rank=rank).share(len(stack))]) for rank in ranks]
        mine = counts[self._shard.rank]
        scattered, gathered = [count * stack.shape[1] for count in counts], [mine * count for count in rows]

        received = stack.new_empty(sum(gathered), columns)
        dist.all_to_all_single(received, stack.flatten(0, 1), gathered, scattered, group=self._group)
        parts = [part.view(mine, count, columns) for part, count in zip(received.split(gathered), rows, strict=True)]
        results = torch.cat(parts, dim=1)
        results = orthogonalize_layers(results, role) if mine else results.to(working_dtype(stack.device))
        sent = torch.cat([part.flatten(0, 1) for part in results.split(rows, dim=1)])
        returned = sent.new_empty(sum(scattered), columns)
        dist.all_to_all_single(returned, sent, scattered, gathered, group=self._group)
        return returned.view(stack.shape)
