from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from pipeline.filesystem import locks
from pipeline.runs import last_copy
from pipeline.runs.folder import RunFolder
from pipeline.runs.last_copy import LastCopy


@pytest.fixture
def copy(monkeypatch):
    monkeypatch.setattr(last_copy, "_SECONDS_TO_BEGIN", 0)
    monkeypatch.setattr(last_copy, "_LOOK_SECONDS", 0.01)
    return LastCopy(RunFolder(Path()))


def test_a_process_that_failed_waits_for_a_copy_that_has_begun_and_for_no_other(copy):
    with ThreadPoolExecutor() as others, copy.promised():
        finished = others.submit(copy.wait)
        copy.wait(after_failure=True)
        copy.begin()
        failed = others.submit(copy.wait, after_failure=True)
        assert not wait([finished, failed], timeout=0.1).done
    assert not copy.is_owed


def test_nobody_waits_for_a_main_process_that_was_killed(copy, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    copy.begin()
    copy.wait()
    assert copy.is_owed
