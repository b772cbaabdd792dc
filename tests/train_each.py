"""Launched by `runs_for_tests.train_each`. Among a run's overrides, `POISON` spoils the last process's fifth pass,
`UNREADABLE` takes away its fifth step's tokens, `refused` prints the error that the run must raise,
`PWD=FOLDER` runs it there, and any other `NAME=VALUE` in capitals is for its environment. On a CPU too, every run
logs its norms often, and runs ahead of the device as on a GPU.

It fails if a process group would time out before the watchdog, or if gloo still has a thread when Python shuts down."""

import atexit
import json
import os
import sys
from contextlib import chdir, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.distributed_c10d import _world

from pipeline import RunFailed, UserError
from pipeline.recipe import TrainSettings
from pipeline.runtime.devices import barrier
from pipeline.runtime.processes import Processes
from pipeline.training import norms, run_ahead
from tests.runs_for_tests import POISON, UNREADABLE, poisoned, train_here, unreadable


@atexit.register  # first, so that it runs last
def fail_if_gloo_has_threads():
    names = [file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")]
    if any("gloo" in name for name in names):
        print(f"gloo's threads are still there at exit: {names}", file=sys.stderr, flush=True)
        os._exit(1)


def group_timeouts():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return {group._get_backend(device).options._timeout for group in _world.pg_map}


run_ahead.DEVICE_TYPES, norms.EVERY_STEPS = ("cuda", "cpu"), 3
processes = Processes.from_launcher()
for words in json.loads(sys.argv[1]):
    is_last = processes.rank == processes.count - 1
    variables = dict(word.split("=", 1) for word in words if word[0].isupper())
    with (
        patch.object(*poisoned({5})) if POISON in words and is_last else nullcontext(),
        patch.object(*unreadable(5)) if UNREADABLE in words and is_last else nullcontext(),
        patch.dict(os.environ, variables) if variables else nullcontext(),
        chdir(variables.get("PWD", ".")),
    ):
        try:
            train_here(*(word for word in words if word[0].islower() and word not in (POISON, UNREADABLE, "refused")))
        except (UserError, RunFailed) as error:
            if "refused" not in words:
                raise
            print(error)
    barrier()
longer_than_the_watchdog = timedelta(minutes=TrainSettings.model_fields["stall_minutes"].default + 30)
assert group_timeouts() <= {longer_than_the_watchdog}, group_timeouts()
