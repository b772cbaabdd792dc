"""What a job runs on each node: `accelerate launch`, kept from killing the processes while they save.

torch's launcher answers SIGTERM by killing its processes, after a fixed 30 seconds in torch 2.11. It then fails, and
srun ends the other nodes. It handles signals only on the main thread, so we run it on another, and pass them on.
"""

import logging
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil
import typer

from pipeline.cluster.submission import Submission
from pipeline.runs.last_copy import LastCopy

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_LOOK_SECONDS = 0.1

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(folder: Path, arguments: list[str], save_seconds: int = typer.Option()) -> None:
    """`folder` is the submission's, and `arguments` are for `accelerate launch`."""
    from accelerate.commands.launch import launch_command, launch_command_parser

    def run_launcher() -> None:
        try:
            launch_command(launch_command_parser().parse_args(arguments))
        except Exception:  # A process that crashed could not wait for itself.
            LastCopy(Submission(folder).run).wait(after_failure=True)
            raise

    launchers_log = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    launchers_log.addFilter(lambda record: "running on a child thread" not in record.getMessage())
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until there are processes, any signal ends this one at once.
    launch = ThreadPoolExecutor(1, "launcher").submit(run_launcher)
    while not (launch.done() or _processes()):
        time.sleep(_LOOK_SECONDS)

    deadline = float("inf")

    def pass_on(number: int, frame: FrameType | None) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + save_seconds)
        _send(signal.SIGTERM)  # Slurm may have signalled them too, and after a second SIGINT they would not save.

    for number in _SIGNALS:
        signal.signal(number, pass_on)
    while not launch.done():
        if time.monotonic() > deadline:  # The job needs the time that is left to requeue.
            print(f"error: Still running {save_seconds} seconds after SIGTERM. Raise --save-seconds.", file=sys.stderr)
            _send(signal.SIGKILL)
            os._exit(128 + signal.SIGKILL)  # The launcher's thread may be waiting for a process that can't die.
        time.sleep(_LOOK_SECONDS)
    launch.result()


def _processes() -> list[psutil.Process]:
    """Those that the launcher has started to do the work. It also runs other programs, to look at the machine."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" in child.environ():
                found.append(child)
    return found


def _send(number: signal.Signals) -> None:
    for process in _processes():
        with suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    app()
