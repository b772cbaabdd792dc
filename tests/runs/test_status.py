import json
import os
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline import Callback
from pipeline.cli import app
from pipeline.runs import journal, lock
from tests.runs_for_tests import Job, metrics, train_here

pytestmark = pytest.mark.usefixtures("project")


def ask(run="run"):
    [answer] = json.loads(CliRunner().invoke(app, ["status", run, "--json"], catch_exceptions=False).stdout)
    return answer


def test_a_run_is_alive_until_it_falls_silent_and_then_stopped_and_finished():
    seen = []

    class Look(Callback):
        def on_step_end(self, run):
            if run.step == 8:
                seen.append(ask())
                for name in ("status.json", "metrics.jsonl"):
                    os.utime(Path("run", name), (time.time() - 600,) * 2)
                seen.append(ask())

    train_here("train.stop_at_step=10", callbacks=[Look()])
    assert [(each["state"], each["step"], each["steps"]) for each in seen] == [("alive", 7, 20), ("stalled", 7, 20)]
    lines, stopped = metrics(), ask()
    assert (stopped["state"], stopped["loss"], stopped["checkpoint_step"]) == ("stopped", lines[-1]["loss"], 10)
    assert stopped["seconds_left"] == pytest.approx((lines[9]["seconds"] - lines[0]["seconds"]) / 9 * 10)
    train_here()
    assert (ask()["state"], ask()["seconds_left"]) == ("finished", 0)
    journal.append(Path("run/metrics.jsonl"), metrics()[-1] | {"stage": "anneal"})
    assert CliRunner().invoke(app, ["status", "run"]).stdout.splitlines()[1].split()[:4] == [
        "run",
        "finished",
        "anneal",
        "20/20",
    ]


@pytest.mark.slow
def test_a_killed_run_is_dead_here_and_from_another_host(monkeypatch):
    monkeypatch.setattr(lock, "_MISSED_RENEWALS_SECONDS", 2)
    with Job("train.steps=1M") as job:
        job.wait_for_step(3)
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: "elsewhere")
            assert ask()["state"] == "alive"
    assert (ask()["state"], ask()["step"]) == ("dead", len(metrics()))
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    os.utime("run/.lock", (time.time() - 60,) * 2)
    assert ask()["state"] == "dead"


def test_a_journal_is_read_backwards_over_long_lines_and_damage():
    lines = [{"step": step, "text": "x" * 7**step} for step in range(7)]
    Path("log").write_text("".join(f"{json.dumps(line)}\n\0\0\n\n" for line in lines) + '{"step": 9}')
    assert journal.last_lines(Path("log"), 99) == lines
    journal.rewind(Path("log"), 5)
    assert Path("log").read_text().endswith(json.dumps(lines[5]) + "\n")
