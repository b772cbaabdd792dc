"""Checkpoints of many processes, which are played here one after another. The whole tensors say what is right."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pipeline import UserError
from pipeline.recipe import CheckpointSettings
from pipeline.runs.checkpoints.format import Checkpoint
from pipeline.runs.checkpoints.saving import Saver, ShardToSave
from pipeline.runs.checkpoints.state import DataState, RunState
from pipeline.runs.checkpoints.tensor_file import TensorFile, TensorFileWriter
from pipeline.runs.folder import RunFolder
from pipeline.runtime.mesh import FlatPlacement
from pipeline.runtime.processes import Processes

MATRIX = torch.arange(96.0).view(8, 12)
STATE = RunState.initial(DataState(order_format=1, digests=[], blocks_used=[], position=0))


def saved(processes, layers):
    """Each layer's matrix is cut into two blocks of columns, and half of the processes share each block."""
    run = RunFolder(Path(f"run-{processes}-{layers}"))
    for rank in reversed(range(processes)):
        columns = slice(6 * (rank % 2), 6 * (rank % 2) + 6)
        share = Processes(rank // 2, processes // 2).share(48)
        block, placement = MATRIX[:, columns].flatten()[share], FlatPlacement(12, columns.start, columns.stop)
        parts = [
            ShardToSave(f"h.{layer}", MATRIX.shape, share.start, share.stop, {"weights": block + layer}, placement)
            for layer in range(layers)
        ]
        with Saver(run, CheckpointSettings(), {}, Processes(rank, processes), "launch") as saver:
            saver.save(STATE, parts, {}, {}, wait=True)
    return Checkpoint(run.checkpoints / "step-0")


def test_another_layer_adds_as_much_to_the_manifest_however_many_processes_there_are():
    def size(processes, layers):
        return (saved(processes, layers).path / "checkpoint.json").stat().st_size

    few, many = (size(processes, 40) - size(processes, 20) for processes in (4, 16))
    assert many <= few + 16  # Each file's size may have another digit.


def test_any_range_of_any_placement_is_read():
    reader = saved(10, 2).reader()
    assert torch.equal(reader.weights("h.1"), MATRIX + 1)
    for first, last in ((0, 12), (6, 12), (4, 8)):
        expected = MATRIX[:, first:last].flatten()
        for start in range(len(expected)):
            for stop in {start + 1, min(start + 13, len(expected)), len(expected)}:
                found = reader.elements("weights", "h.0", start, stop, FlatPlacement(12, first, last))
                assert torch.equal(found, expected[start:stop])
    for parameter, stop in (("h.2", 1), ("h.0", 97)):
        with pytest.raises(UserError, match=f"lacks some of weights/{parameter}"):
            reader.elements("weights", parameter, 0, stop)


def test_a_process_opens_only_the_file_that_has_its_share():
    checkpoint = saved(8, 1)
    for file in checkpoint.path.glob("shard-0000[!5].safetensors"):
        file.unlink()
    found = checkpoint.reader().elements("weights", "h.0", 24, 36, FlatPlacement(12, 6, 12))
    assert torch.equal(found, MATRIX[4:6, 6:].flatten())


@pytest.mark.parametrize("released", [False, True])
def test_a_changed_range_is_damage(released):
    source = Path(__file__).parents[1] / "formats/3-tensor/run/checkpoints/step-5" if released else saved(4, 1).path
    path = Path(shutil.copytree(source, "changed"), "checkpoint.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored))
    assert Checkpoint(path.parent).damage() is None
    ranges = stored["shards"][0]["ranges"].values() if released else stored["layouts"][0]["placements"][0]["ranges"]
    next(iter(ranges))[1] -= 1
    path.write_text(json.dumps(stored))
    assert Checkpoint(path.parent).damage() == "checkpoint.json doesn't match its checksum"


def test_files_are_read_and_written_as_safetensors_does():
    tensors = {"b": MATRIX.T, "a": MATRIX[0].bfloat16(), "count": torch.tensor(7), "mask": MATRIX[1, :3] > 12}
    tensors["nothing"] = torch.empty(0, 3)
    save_file({name: each.contiguous() for name, each in tensors.items()}, "theirs", {"format": "pt"})
    writer = TensorFileWriter(Path("ours"), {name: each.to("meta") for name, each in tensors.items()})
    for name, tensor in tensors.items():
        writer.write(name, tensor)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    file = TensorFile(Path("theirs"))
    torch.testing.assert_close({name: file.tensor(name) for name in tensors}, tensors, rtol=0, atol=0)
