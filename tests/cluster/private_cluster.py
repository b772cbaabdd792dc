"""A test's handle on the cluster that `two-node-slurm` starts."""

import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.runs_for_tests import pipeline_command, run_command

_PATIENCE_SECONDS = 600


def write_program(name, text, monkeypatch):
    """A stand-in, first on the PATH."""
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
    return path


@contextmanager
def running_cluster():
    # Not under tmp_path: Slurm's sockets are in this folder, and their paths can't be long.
    with tempfile.TemporaryDirectory(prefix="slurm") as state:
        # The cluster lasts until its input is closed, so it also ends if pytest is killed.
        command = [Path(__file__).with_name("two-node-slurm"), state, "sh", "-c", "echo ready; exec cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "ready\n"
            [first] = psutil.Process(process.pid).children()
            yield Cluster(first, Path(state))


@dataclass
class Cluster:
    first_process: psutil.Process
    state: Path

    def run(self, *command, check=True):
        enter = ["nsenter", f"--target={self.first_process.pid}", "--net", "--uts", "--mount", "--pid", "--wd=."]
        environment = os.environ | {"SLURM_CONF": str(self.state / "slurm.conf")}
        return run_command([*enter, *map(str, command)], check=check, env=environment)

    def submit(self, *arguments, recipe=("recipe.yaml",), within=()):
        answer = json.loads(self.run(*within, *pipeline_command("submit", *recipe, *arguments, "--json")).stdout)
        return SlurmJob(self, answer["job_id"], Path(answer["log"]))

    def preempt(self):
        """Take both nodes for a moment."""
        self.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    def processes_with(self, **variables):
        found = []
        for process in self.first_process.children(recursive=True):
            with suppress(psutil.Error):
                if variables.items() <= process.environ().items():
                    found.append(process)
        return found


@dataclass
class SlurmJob:
    cluster: Cluster
    id: str
    log_path: Path

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.cluster.run("scontrol", "show", "job", self.id).stdout)[1]

    @property
    def is_over(self):
        return self["JobState"] not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED")

    def wait_until(self, condition, interval=0.05):
        """Fails as soon as the job is over without it."""
        began = asked = time.monotonic()
        while not condition():
            if time.monotonic() - asked > 2:
                asked = time.monotonic()
                assert (not self.is_over and asked - began < _PATIENCE_SECONDS) or condition(), self.log
            time.sleep(interval)

    def end(self):
        """Its last state, and how often it was requeued."""
        self.wait_until(lambda: self.is_over, interval=0.5)
        return self["JobState"], int(self["Restarts"])
