"""The launch's processes and nodes: what they are, and how to hear from them all."""

import platform
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from pipeline.checking.results import counted
from pipeline.runtime.devices import device_name
from pipeline.runtime.memory_limit import memory_limit_bytes
from pipeline.runtime.processes import Processes
from pipeline.terminal.console import size

Value = TypeVar("Value")

_PACKAGES = ("clm-pipeline", "torch", "transformers", "accelerate", "deepspeed", "triton")
_MOST_NAMED = 8


def gather(value: Value) -> list[Value]:
    """Each process's `value`, by rank."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@dataclass(frozen=True)
class Nodes:
    processes: Processes
    device: torch.device
    hosts: list[str]
    """By rank."""

    @classmethod
    def meet(cls, processes: Processes, device: torch.device) -> Self:
        return cls(processes, device, gather(socket.gethostname()))

    @property
    def ranks(self) -> list[list[int]]:
        """Of each node's processes."""
        each, count = self.processes.count_on_node, self.processes.count
        return [list(range(first, min(count, first + each))) for first in range(0, count, each)]

    def name(self, ranks: Iterable[int]) -> str:
        """These processes in words, and as a node where they are all of one."""
        chosen, names = set(ranks), []
        for index, node in enumerate(self.ranks):
            host = self.hosts[node[0]]
            if len(self.ranks) > 1 and chosen >= set(node):
                names.append(f"node {index} ({host})")
            else:
                gpu = "GPU {} of " if self.device.type == "cuda" else ""
                names += [f"process {rank} ({gpu.format(rank - node[0])}{host})" for rank in node if rank in chosen]
        others = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + others

    def first_problem(self, problems: Sequence[str | None]) -> str | None:
        """Given each process's problem, if it has one: the first of them, and who has any."""
        ranks = [rank for rank, problem in enumerate(problems) if problem]
        if not ranks:
            return None
        return problems[ranks[0]] if len(ranks) == len(problems) else f"In {self.name(ranks)}: {problems[ranks[0]]}"

    def hardware(self) -> str:
        mine = f"{counted(self.processes.cores, 'core')} of {_processor()}"
        if self.device.type != "cpu":
            mine = f"{device_name(self.device)} ({size(device_bytes(self.device, self.processes))}) and {mine}"
        kinds = "; ".join(f"{counted(n, 'process', 'es')} with {kind}" for kind, n in Counter(gather(mine)).items())
        return f"{counted(len(self.ranks), 'node')} with {size(memory_limit_bytes())} of memory; {kinds}"

    def versions(self) -> dict[str, str]:
        """Where processes differ, all of theirs."""
        found = {"python": platform.python_version()}
        for package in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                found[package] = metadata.version(package)
        if self.device.type == "cuda":
            found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
            if dist.is_nccl_available():
                found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
            with suppress(OSError):
                found["driver"] = Path("/sys/module/nvidia/version").read_text(encoding="utf-8").strip()
        found["system"] = platform.platform()
        every = gather(found)
        return {name: "/".join(dict.fromkeys(each.get(name, "none") for each in every)) for name in found}


def device_bytes(device: torch.device, processes: Processes) -> int:
    """The memory that one process has to train in."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_limit_bytes() // processes.count_on_node


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
