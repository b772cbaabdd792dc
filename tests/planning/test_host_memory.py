import pytest

from pipeline import load_recipe
from pipeline.cluster.plan import make_plan
from pipeline.planning.fit import available_bytes
from pipeline.runtime import memory_limit

MEGABYTE = 2**20


def test_a_node_holds_its_share_of_a_checkpoint_and_of_an_offloaded_optimizer():
    recipe = load_recipe("gpt-6.7b")
    one, two = (make_plan(recipe, gpus, launch="zero3") for gpus in (8, 16))
    offloaded = make_plan(recipe, 8, launch="zero3-offload")
    with_headroom = 1.25 * one.parameters
    assert one.host_memory_bytes - two.host_memory_bytes == pytest.approx(12 / 2 * with_headroom)
    assert offloaded.host_memory_bytes - one.host_memory_bytes == pytest.approx(20 * with_headroom)


@pytest.mark.parametrize(
    ("own", "files", "variables", "megabytes"),
    [
        ("0::/job/step/task", {"job/memory.max": 300 * MEGABYTE, "job/step/memory.max": "max"}, {}, 300),
        ("0::/outside/the/container", {"memory.max": 200 * MEGABYTE}, {}, 200),
        ("4:memory:/job\n3:cpu:/other\n0::/", {"memory/job/memory.limit_in_bytes": 100 * MEGABYTE}, {}, 100),
        ("0::/", {}, {"MEM_PER_NODE": 400}, 400),
        ("0::/", {}, {"MEM_PER_CPU": 100, "CPUS_ON_NODE": 5}, 500),
        ("0::/", {}, {"MEM_PER_GPU": 300, "GPUS_ON_NODE": 2}, 600),
        ("0::/", {"memory.max": 700 * MEGABYTE}, {"MEM_PER_NODE": 0}, 700),
        ("0::/", {"memory.max": 700 * MEGABYTE}, {"MEM_PER_NODE": 1}, 700),
    ],
)
def test_processes_share_the_memory_of_their_job(own, files, variables, megabytes, tmp_path, monkeypatch):
    for name, value in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(memory_limit, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory_limit, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert available_bytes(processes=2, card=None) == megabytes * MEGABYTE // 2
