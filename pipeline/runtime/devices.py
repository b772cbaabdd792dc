"""The device that this process computes on, and sums over the launcher's processes."""

import ctypes
import gc
import os
import platform
import resource
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pipeline.errors import UserError
from pipeline.runtime.processes import Processes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def pick_device(cpu: bool = False) -> torch.device:
    """This process's GPU, or else Apple's, or else its share of the cores."""
    processes = Processes.from_launcher()
    torch.set_num_threads(processes.threads)  # accelerate 1.16 would leave each process one thread
    if not cpu and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("true", "1"):
        if torch.cuda.is_available():
            found = torch.cuda.device_count()
            if processes.count_on_node > found:
                raise UserError(f"{processes.count_on_node} processes share {found} GPUs. Lower --num_processes.")
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
            return device
        if torch.backends.mps.is_available() and processes.count == 1:
            return torch.device("mps")
    _keep_freed_memory()
    return torch.device("cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


@cache
def can_compile(device: torch.device) -> bool:
    """Whether what `torch.compile` calls on is installed."""
    has_tools = shutil.which("gcc") and find_spec("triton") if device.type == "cuda" else shutil.which("g++")
    return bool(has_tools) and Path(sysconfig.get_path("include"), "Python.h").exists()


@cache
def compile_once(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def peak_memory_bytes(device: torch.device) -> int:
    """The most that this process has held: in tensors on a GPU, or else resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    # cuDNN and cuBLAS take workspace outside torch's allocator, and report a lack of it in words of their own.
    signs = "out of memory", "can't allocate memory", "ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR", "mha_graph.execute"
    return isinstance(error, RuntimeError) and any(sign in str(error).replace("->", ".") for sign in signs)


def release_freed_memory() -> None:
    """Between large tensors that are each used once. glibc would keep the gaps that they leave, and those add up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and every step would fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def joined_processes() -> Iterator[None]:
    """Lets `sum_over_processes` reach the launcher's other processes, if there are any."""
    if Processes.from_launcher().count == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(days=1))  # shares of a long evaluation can end far apart
    yield
    dist.barrier()
    dist.destroy_process_group()


def sum_over_processes(values: Sequence[float]) -> list[float]:
    if not dist.is_initialized():
        return list(values)
    total = torch.tensor(values, dtype=torch.float64, device="cuda" if "nccl" in dist.get_backend() else "cpu")
    dist.all_reduce(total)
    return total.tolist()


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over processes, in place and with no host sync."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def barrier() -> None:
    sum_over_processes([0])


def from_every_process(value: float) -> list[float]:
    """Each process's `value`, by rank."""
    processes = Processes.from_launcher() if dist.is_initialized() else Processes()
    return sum_over_processes([value * (rank == processes.rank) for rank in range(processes.count)])


def same_in_every_process(value: float) -> bool:
    return len(set(from_every_process(value))) == 1
