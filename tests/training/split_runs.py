"""As a program: what `test_splitting` needs done in four processes, which are forked so as to import only once.

A job is a layout, such as `tp=2,ep=2`, and either a run's overrides or a check's name.
"""

import json
import os
import socket
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM  # noqa: F401

from pipeline import RunFailed
from pipeline.launch.files import launcher_variables, read_launch_file
from pipeline.model import process_group
from pipeline.parallel import fsdp  # noqa: F401
from pipeline.runtime.devices import barrier
from pipeline.runtime.mesh import Mesh
from pipeline.runtime.processes import Processes
from pipeline.training import export, norms  # noqa: F401
from tests.checking.faults import hurry, whole_check
from tests.runs_for_tests import UNREADABLE, train_here, unreadable

PROCESSES = 4


def gradients_of_one_process_only(patch):
    patch.setattr(process_group._CopyToRegion, "backward", staticmethod(lambda ctx, gradient: (gradient, None)))


def gradients_that_are_not_sent_back(patch):
    patch.setattr(process_group._AllToAll, "backward", staticmethod(lambda ctx, gradient: (gradient, None)))


def no_fault(patch):
    pass


_CHECKS = gradients_of_one_process_only, gradients_that_are_not_sent_back, no_fault
CHECKS = {each.__name__: each for each in _CHECKS}
MISPLACED, FAILING_ALONE = "misplaced", "failing_alone"


def _work(rank, port, jobs):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(PROCESSES), LOCAL_WORLD_SIZE=str(PROCESSES), LOCAL_RANK=str(rank))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    norms.EVERY_STEPS = 3
    for layout, job in jobs:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("gc.collect", lambda *_: 0)
            for name, value in launcher_variables(read_launch_file(Path(layout))).items():
                patch.setenv(name, value)
            if isinstance(job, str):
                hurry(patch)
                CHECKS[job](patch)
                patch.setattr("pipeline.model.model_parallel._agrees", lambda *_: True)  # which would find it first
                found = {each.name: asdict(each) for each in whole_check()}
                if rank == 0:
                    Path(f"{job}.json").write_text(json.dumps(found))
            elif UNREADABLE in job:
                if rank == PROCESSES - 1:
                    patch.setattr(*unreadable(5))
                with pytest.raises(RunFailed, match="saved at step 4"):
                    train_here(*(word for word in job if word != UNREADABLE))
            elif MISPLACED in job:  # each process of a pair has the other's experts
                patch.setattr(Mesh, "along_experts", property(lambda mesh: Processes(1 - mesh.rank % 2, 2)))
                with pytest.raises(RunFailed, match="No way to compute this model"):
                    train_here(*(word for word in job if word != MISPLACED))
            elif FAILING_ALONE in job:
                patch.setattr("pipeline.parallel.failures._SECONDS_FOR_THE_OTHERS", 0.5)
                if rank == 1:
                    patch.setattr("pipeline.parallel.base.compare_with_stock", lambda *_: 1 / 0)
                train_here(*(word for word in job if word != FAILING_ALONE))
            else:
                train_here(*job)
        barrier()


if __name__ == "__main__":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.start_processes(_work, (port, json.loads(sys.argv[1])), PROCESSES, start_method="fork")
