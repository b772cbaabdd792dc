"""The process group: joining it, and checking that all are about to train the same thing in the same place."""

import atexit
import gc
import json
import os
import secrets
import time
from collections.abc import Mapping
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.distributed import distributed_c10d

from pipeline.data.permutation import stable_seed
from pipeline.errors import UserError
from pipeline.launch.parallelism import Parallelism
from pipeline.model.weights import checksum
from pipeline.parallel.meshes import release_meshes
from pipeline.runs.checkpoints.format import Checkpoint, saved_steps
from pipeline.runs.folder import RunFolder
from pipeline.runs.records import Identity
from pipeline.runtime.devices import barrier, from_every_process, pick_device, same_in_every_process, sum_over_processes
from pipeline.runtime.processes import Processes

_SECONDS_TO_APPEAR = 20  # on a network file system


def join_processes(parallelism: Parallelism, stall_minutes: float) -> torch.device:
    """Returns this process's device."""
    device, processes = pick_device(), parallelism.processes
    if not dist.is_initialized() and (processes.count > 1 or parallelism.engine != "ddp"):
        # These would keep the world's group for good, as a default argument, if they were imported after it is made.
        import_module("torch.distributed.nn")
        if parallelism.engine == "deepspeed":
            import_module("pipeline.parallel.zero")
        # The watchdog, which explains itself, should fire before a collective times out.
        backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(minutes=stall_minutes + 30)
        # Groups that are made later, as by a device mesh or DeepSpeed, get torch's default and not the world's.
        distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
        alone = {} if "MASTER_ADDR" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group(backend, timeout=timeout, **alone)  # type: ignore[arg-type]
    PartialState(cpu=device.type == "cpu")  # Accelerate's view of the group, for its trackers and users' callbacks
    torch.set_num_threads(processes.threads)
    if dist.is_initialized() and dist.get_world_size() != processes.count:
        raise UserError(f"The launcher started {processes.count} processes, but torch has {dist.get_world_size()}.")
    return device


def leave_processes() -> None:
    """Wait for the others, so that none is still sending when this one's connections close."""
    if dist.is_initialized():
        barrier()
        atexit.unregister(end_process_groups)
        atexit.register(end_process_groups)


def end_process_groups() -> None:
    """A gloo thread that frees a tensor needs the GIL, and aborts the process if Python has begun to shut down.

    A group's threads end only with the last reference to it. DeepSpeed leaves some in its modules, and in cycles that
    pass through autograd and so are never collected. This runs at exit, and takes them from whatever still has them.
    """
    groups = list(distributed_c10d._world.pg_map)
    if dist.is_initialized():
        dist.destroy_process_group()
    release_meshes()
    for holder in gc.get_referrers(*groups) if groups else ():
        attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for name in [name for name, value in attributes.items() if type(value) is dist.ProcessGroup]:
            attributes[name] = None
    gc.collect()


def damage_to(checkpoint: Checkpoint, processes: Processes) -> str | None:
    """What is wrong with it, if anything. Each process reads a share of its files."""
    problem = checkpoint.damage(processes)
    [problems] = sum_over_processes([problem is not None])
    return problem or ("a shard doesn't match its checksum" if problems else None)


def new_launch_id(processes: Processes) -> str:
    """A new random name, the same in every process."""
    return f"{int(sum_over_processes([secrets.randbits(40) * processes.is_main])[0]):x}"


def take_main_weights(model: torch.nn.Module) -> None:
    """Give every process the main one's weights. Where they already have them, it costs only a checksum."""
    if dist.is_initialized() and not same_in_every_process(checksum(model.parameters())):
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)


def check_agreement(
    run: RunFolder, identity: Identity, settings: Mapping[str, Any], processes: Processes, launch_id: str
) -> None:
    """`settings` may change between launches, but decide when processes communicate."""
    if processes.count == 1:
        return
    marker = run.path / f".launch-{launch_id}"
    if processes.is_main:
        marker.touch()
    barrier()
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    views = [
        (marker.exists(), f"doesn't see the main process's {run.path}. Put run_dir on a file system that all share"),
        (identity, "has another recipe or other data than the main process. Give every node the same ones"),
        *((value, f"has other {name} than the main process. Give all the same") for name, value in settings.items()),
        (saved_steps(run), f"sees other checkpoints in {run.checkpoints} than the main process does. Launch again"),
    ]
    try:
        for view, problem in views:
            seen = from_every_process(stable_seed(json.dumps(view, sort_keys=True)) % 2**52)
            if others := [rank for rank, digest in enumerate(seen) if digest != seen[0]]:
                raise UserError(f"Process {others[0]} {problem}.")
    finally:
        if processes.is_main:
            marker.unlink()
