"""How much host memory the processes on this node may take: the node's own, unless their job or container has less."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_limit_bytes() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_limits(), *_slurm_limits()])


def _cgroup_limits() -> Iterator[int]:
    """A limit may be on any group above ours. A container sees its own group as the root."""
    try:
        lines = _OWN_CGROUPS.read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            root, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # "max" is no limit
                yield int((root / folder / name).read_text(encoding="utf-8"))


def _slurm_limits() -> Iterator[int]:
    """Some clusters enforce these without cgroups, and a container may hide the cgroup."""
    if "SLURMD_NODENAME" not in os.environ:  # salloc's shell has the job's variables, but is on the login node
        return

    def number(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    for megabytes in (
        number("MEM_PER_NODE"),
        number("MEM_PER_CPU") * number("CPUS_ON_NODE"),
        number("MEM_PER_GPU") * number("GPUS_ON_NODE"),
    ):
        # 0 is the whole node, and a cluster that doesn't schedule memory says that its nodes have 1 MB.
        if megabytes > 1:
            yield megabytes * 2**20
