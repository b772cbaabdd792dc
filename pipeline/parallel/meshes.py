"""torch's device meshes and process groups for a launch's `Mesh`."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pipeline.model.expert_parallel import ExpertGroup
from pipeline.model.process_group import ProcessGroup
from pipeline.model.split import UNSPLIT, Split
from pipeline.runtime.mesh import Mesh

# Shared by the engines of all stages, since each new process group holds GPU memory for good.
_grids: dict[tuple, DeviceMesh] = {}


@dataclass(frozen=True)
class DeviceMeshes:
    weights: DeviceMesh
    """What FSDP shards over. Its last dimension is `shard`, after `replicate` if there are replicas."""
    experts: DeviceMesh | None
    """The same for a process's own experts, under expert parallelism."""
    split: Split


def device_meshes(mesh: Mesh, device: torch.device) -> DeviceMeshes:
    """Every process must call this together."""
    shards = mesh.shard * mesh.sequence
    dimensions = ("replicate", "shard") if mesh.replicate > 1 else ("shard",)
    tensors = {"tensor": mesh.tensor} if mesh.tensor > 1 else {}
    weights = _grid(device, replicate=mesh.replicate, shard=shards, **tensors)
    tensor = ProcessGroup(mesh.along("tensor"), weights.get_group("tensor")) if tensors else None
    sequence = expert = experts = None
    if mesh.sequence > 1:
        blocks = _grid(device, data=mesh.data.count, sequence=mesh.sequence, **tensors)
        sequence = ProcessGroup(mesh.along("sequence"), blocks.get_group("sequence"))
    if mesh.expert > 1:
        holders = mesh.expert_holders
        grid = _grid(device, replicate=mesh.replicate, shard=holders.count, expert=mesh.expert, **tensors, alone=1)
        expert = ExpertGroup(mesh.along_experts, ProcessGroup(holders, grid.get_group("shard")), grid)
        experts = grid[dimensions]
    return DeviceMeshes(weights[dimensions], experts, Split(sequence, tensor, expert))


def split_for(mesh: Mesh, device: torch.device) -> Split:
    return device_meshes(mesh, device).split if mesh.splits_model else UNSPLIT


def release_meshes() -> None:
    """Makes them let go of their process groups. torch's own caches keep the meshes themselves for good."""
    for grid in _grids.values():
        grid._pg_registry.clear()
    _grids.clear()


def _grid(device: torch.device, **sizes: int) -> DeviceMesh:
    key = dist.group.WORLD, device.type, *sizes.items()
    if key not in _grids:
        _grids[key] = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return _grids[key]
