"""The loop: running ahead of the device, the wall clock, threads, and tokens that can't be read."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from pipeline import RunFailed
from pipeline.model.weights import checksum
from pipeline.runtime import threads
from pipeline.runtime.devices import pick_device
from pipeline.runtime.processes import Processes
from pipeline.training import run_ahead, trainer
from pipeline.training.logger import Logger
from pipeline.training.pending_metrics import DeviceEvent
from tests.runs_for_tests import curve, events, metrics, poisoned, status, train_here, unreadable

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def order(monkeypatch):
    """Runs ahead as on a GPU. It lists each step's forward pass as +step, and its line in the log as -step."""
    calls, compute, log = [], trainer.Trainer.compute_gradients, Logger.step
    monkeypatch.setattr(run_ahead, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(run_ahead, "LONGEST_STEP_SECONDS", 600)
    monkeypatch.setattr(trainer.Trainer, "compute_gradients", lambda t, s, b: calls.append(s) or compute(t, s, b))
    monkeypatch.setattr(Logger, "step", lambda logger, line: calls.append(-line["step"]) or log(logger, line))
    return calls


def test_running_ahead_changes_no_result_and_waits_where_a_step_is_validated_or_saved(reference, order):
    train_here("checkpoint.every_steps=7")
    assert order[:22] == [1, -1, 2, -2, 3, 4, -3, 5, -4, 6, -5, 7, -6, -7, 8, 9, -8, 10, -9, -10, 11, 12]
    assert curve() == curve(reference) and [event["step"] for event in events("checkpoint")] == [7, 14, 20]


def test_running_ahead_stops_within_two_steps_of_a_request_and_resumes_exactly(reference, order, monkeypatch):
    update = trainer.Trainer.update
    with monkeypatch.context() as patch:
        stopping = lambda t, step, results: (step == 4 and Path("run/STOP").touch()) or update(t, step, results)  # noqa: E731
        patch.setattr(trainer.Trainer, "update", stopping)
        assert (train_here().step, status()["reason"]) == (6, "stop file")
    train_here()
    assert curve() == curve(reference)


def test_running_ahead_skips_and_fails_at_the_same_steps(order, monkeypatch):
    monkeypatch.setattr(*poisoned({5, *range(12, 99)}))
    with pytest.raises(RunFailed, match="not finite for 3 steps in a row, up to step 14"):
        train_here("train.max_skipped_steps=3")
    assert [line["step"] for line in metrics() if line.get("skipped")] == [5, 12, 13, 14]


@pytest.mark.parametrize("ahead", [False, True])
def test_a_run_that_cannot_read_its_tokens_saves_first(ahead, reference, request, monkeypatch):
    if ahead:
        request.getfixturevalue("order")
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match=r"the disk is gone.*saved at step 6"):
        patch.setattr(*unreadable(step=7))
        train_here()
    assert (status()["state"], metrics()[-1]["step"]) == ("failed", 6)
    train_here()
    assert events("start")[-1]["step"] == 6 and curve() == curve(reference)


def test_speed_is_by_the_wall_clock(monkeypatch):
    """On a clock that only logging moves."""
    clock, log = SimpleNamespace(now=0.0), Logger.step
    monkeypatch.setattr("pipeline.training.pending_metrics.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Logger, "step", lambda *given: setattr(clock, "now", clock.now + 4) or log(*given))
    monkeypatch.setattr(Logger, "before_training", lambda *given: None)
    monkeypatch.setattr(DeviceEvent, "seconds_since", lambda self, earlier: self._time - earlier._time or 1.0)
    train_here("train.steps=3")
    assert [line["tokens_per_second"] for line in metrics()] == [128, 128 / 4, 128 / 4]


@pytest.mark.parametrize(
    ("cores", "on_node", "used", "idle", "expected"),
    [
        (8, 1, 7.9, 0.0, 8),
        (8, 1, 1.0, 7.0, 8),
        (8, 1, 4.0, 0.0, 4),
        (2, 1, 1.33, 0.0, 1),
        (2, 1, 0.3, 0.0, 1),
        (4, 2, 1.0, 4.0, 3),
    ],
)
def test_threads_follow_the_cores_that_are_free(cores, on_node, used, idle, expected, monkeypatch):
    chosen, looks = [], iter([(-1.0, 0.0, 0.0), (0.0, used, idle)])
    monkeypatch.delenv("PIPELINE_THREADS")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_node))
    monkeypatch.setattr(Processes, "cores", cores)
    monkeypatch.setattr(threads.Threads, "_look", lambda self: next(looks))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 0)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    threads.Threads(torch.device("cpu")).adapt()
    assert chosen == [expected]


@pytest.mark.parametrize(
    "edit",
    [lambda w: w.flip(0), lambda w: w.flip(1), lambda w: -w, lambda w: w.roll(4096), lambda w: w.T.reshape(w.shape)],
)
def test_the_weights_checksum_sees_permutations_and_sign_flips(edit):
    first, second = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))
    assert checksum([first, second]) == checksum([first.clone(), second.clone()])
    assert checksum([first, second]) not in (checksum([edit(first), second]), checksum([second, first]))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 6),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "job"}, 6),
        ({"OMP_NUM_THREADS": "3", "TORCHELASTIC_RUN_ID": "job"}, 3),
        ({"OMP_NUM_THREADS": "3", "PIPELINE_THREADS": "2"}, 2),
    ],
)
def test_a_users_number_of_threads_is_obeyed_and_a_launchers_is_not(variables, expected, monkeypatch):
    chosen = []
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr("os.environ", variables | {"ACCELERATE_USE_CPU": "true"})
    monkeypatch.setattr("torch.set_num_threads", chosen.append)
    pick_device()
    assert chosen == [expected]
