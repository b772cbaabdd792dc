"""Starts processes as `accelerate launch` would, but forked from one that has already imported the libraries.

For a small model, imports are nine tenths of what a launch costs.
"""

import multiprocessing
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from pipeline.launch.files import launcher_variables, read_launch_file
from pipeline.recipe.shipped import LAUNCH

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(f"pipeline.training.{name}" for name in ("train", "setup", "export")),
        *(f"pipeline.parallel.{name}" for name in ("ddp", "fsdp", "zero")),
        "deepspeed.module_inject.auto_ep_layer",
        *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "glm4_moe")),
    ]
)
LOG = Path("launch.log")


def start(engine: str, processes: int, function: Callable[..., Any], *arguments: Any) -> list[BaseProcess]:
    """Each calls `function(*arguments)`, and writes to `LOG`. Under `hsdp` they are told that they are two nodes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    on_node = processes // 2 if engine == "hsdp" else processes
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": on_node}
    shared |= launcher_variables(read_launch_file(LAUNCH / f"{'ddp' if engine == 'single' else engine}.yaml"))
    LOG.write_text("")
    workers: list[BaseProcess] = []
    for rank in range(processes):
        variables = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank % on_node}
        workers.append(_CONTEXT.Process(target=_work, args=(variables, function, arguments), daemon=True))
        workers[-1].start()
    return workers


def launch(engine: str, processes: int, function: Callable[..., Any], *arguments: Any) -> None:
    """`start`, and wait for the end."""
    running = start(engine, processes, function, *arguments)
    while running:
        wait([worker.sentinel for worker in running])
        if any(worker.exitcode for worker in running):
            raise SystemExit(f"{engine} x {processes} failed:\n{LOG.read_text()[-4000:]}")
        running = [worker for worker in running if worker.exitcode != 0]


def _work(variables: dict[str, Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    log = os.open(LOG, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    function(*arguments)
