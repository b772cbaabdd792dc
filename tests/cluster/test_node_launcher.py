import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs_for_tests import launcher

HANGS = """
import os, re, signal, time
signal.signal(signal.SIGTERM, lambda *_: print("heard", flush=True))
caught = lambda: int(re.search(r"SigCgt:(.*)", open(f"/proc/{os.getppid()}/status").read())[1], 16)
while not caught() >> (signal.SIGTERM - 1) & 1:  # until the launcher has seen this process
    time.sleep(0.01)
print("ready", flush=True)
time.sleep(3600)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")
def test_a_process_gets_the_signal_and_is_killed_if_it_has_not_saved_in_time():
    Path("hangs.py").write_text(HANGS)
    options = launcher("ddp", processes=1)[3:]
    command = [sys.executable, "-m", "pipeline.cluster.node_launcher", "run/slurm/1", "--save-seconds=1", "--"]
    with subprocess.Popen([*command, *options, "hangs.py"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as node:
        assert node.stdout.readline() == b"ready\n"
        node.terminate()
        output, errors = node.communicate(timeout=120)  # which ends only when the process has closed its output too
    assert (node.returncode, output) == (137, b"heard\n") and b"Raise --save-seconds" in errors
