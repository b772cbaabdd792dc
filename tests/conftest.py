import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, and threads that spin while waiting for a busy core are many times slower than one thread.
os.environ.update(PIPELINE_THREADS="1", OMP_NUM_THREADS="1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # An S3 client must not look for a login beyond the test's own.
os.environ["PYTHONPATH"] = ":".join(filter(None, [str(Path(__file__).with_name("startup")), os.getenv("PYTHONPATH")]))
# Exact comparisons need the CPU, and several processes can't share a GPU. `make gpu-check` sets this variable.
if not os.environ.get("PIPELINE_TEST_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", **{"ACCELERATE_USE_CPU": "true"} if sys.platform == "darwin" else {})
    sys.modules["torchao"] = None  # as in startup/sitecustomize.py. The tests of fp8 bring it back

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks through what has been imported


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Each test has a working directory and a token cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def project(tmp_path):
    """A working directory with `recipe.yaml` and its corpus."""
    from tests.runs_for_tests import write_project

    write_project(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The folder of the test recipe's run, unbroken and in one process."""
    from tests.runs_for_tests import train_here, write_project

    folder = tmp_path_factory.mktemp("reference")
    write_project(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_here("data.cache_dir=cache")
    return folder / "run"
