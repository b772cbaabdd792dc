"""The checkpoint format, and whether a checkpoint is whole. It belongs to no engine: fp32 tensors, by parameter name.

`step-N/` holds a safetensors file from each process, and `checkpoint.json`, which has the run's state, each file's
size and checksum, and the tensors' layouts. A tensor is named `KIND/NAME`. The kind is `weights` or an optimizer's
state, and the name a parameter's; or the kind is `buffer`, for a buffer that no longer has a new model's values.

A file holds a tensor whole, or else a range of its elements, flat. Under tensor parallelism that is a range of the
elements that a `FlatPlacement` picks out. `migrations.checkpoints` says what earlier formats lack.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from pydantic_core import to_json

from pipeline.data.state import Stored
from pipeline.filesystem.atomic import read_versioned
from pipeline.filesystem.links import paths_through_links
from pipeline.migrations.checkpoints import contents_by_file
from pipeline.runs.checkpoints.layout import FileContents, Layout, layouts_of
from pipeline.runs.checkpoints.reading import TensorReader
from pipeline.runs.checkpoints.state import RunState
from pipeline.runs.checkpoints.tensor_file import TensorFile
from pipeline.runs.folder import RunFolder
from pipeline.runs.records import Identity
from pipeline.runtime.processes import Processes

if TYPE_CHECKING:
    import torch

FORMAT = 5
MANIFEST = "checkpoint.json"


class ShardFile(Stored):
    file: str
    size_bytes: int
    checksum: str


class Manifest(Stored):
    format: int
    state: RunState
    identity: Identity
    shards: list[ShardFile]
    layouts: list[Layout]
    extra: str = "{}"
    """The rest of the optimizer's state, and the callbacks', as `checkpoints.extra_state` writes it."""
    checksum: str = ""
    """Of the other fields, as they are stored. A branch knows its parent by it."""

    def sealed_json(self) -> str:
        """With its checksum, so that a changed digit in the state is found too."""
        stored = json.loads(self.model_dump_json(exclude={"checksum"}))  # as a reader will see it, with null for NaN
        return to_json(stored | {"checksum": _checksum_of(stored)}, indent=1).decode()


def _checksum_of(stored: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(to_json({key: value for key, value in stored.items() if key != "checksum"}))


def write_tensors(tensors: dict[str, "torch.Tensor"], path: Path) -> None:
    from safetensors.torch import save_file

    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors 0.8 ignores the umask, and locks teammates out


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    _held: dict[str, TensorFile] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The open files, by name, once `hold_and_verify` has been called."""

    @property
    def run(self) -> RunFolder:
        """Any part of the path may be a link: to this checkpoint, or from a run's checkpoints/ to another disk."""
        for path in paths_through_links(self.path):
            run = RunFolder(path.parent.parent.resolve())
            if run.record.is_file():
                break
        return run

    @property
    def manifest(self) -> Manifest:
        return self._parsed[0]

    @cached_property
    def _parsed(self) -> tuple[Manifest, bool]:
        """The manifest, and whether it matches its checksum."""
        stored = read_versioned(self.path / MANIFEST, FORMAT)
        is_intact = stored.get("checksum") == _checksum_of(stored)
        contents = contents_by_file(stored)
        if contents is not None:
            stored["layouts"] = layouts_of(map(FileContents.model_validate, contents))
        return Manifest.model_validate(stored), is_intact

    def visible_damage(self) -> str | None:
        """What is wrong with it, as far as can be told without reading the tensors."""
        try:
            manifest, is_intact = self._parsed
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        if not is_intact:
            return f"{MANIFEST} doesn't match its checksum"
        for shard in manifest.shards:
            try:
                size = (self.path / shard.file).stat().st_size
            except FileNotFoundError:
                return f"{shard.file} is missing"
            if size != shard.size_bytes:
                return f"{shard.file} has {size:,} bytes of {shard.size_bytes:,}"
        return None

    def damage(self, processes: Processes | None = None) -> str | None:
        """What is wrong with it, if anything. Each of `processes` reads only its share of the files."""
        if problem := self.visible_damage():
            return problem
        shards = self.manifest.shards
        for shard in shards[(processes or Processes()).share(len(shards))]:
            try:
                if file_checksum(self.path / shard.file) != shard.checksum:
                    return f"{shard.file} doesn't match its checksum"
            except FileNotFoundError:
                return f"{shard.file} is missing"
        return None

    def hold_and_verify(self) -> str | None:
        """As `damage`. Its files are opened first, and so stay readable if a run that is training removes them."""
        if problem := self.visible_damage():
            return problem
        for shard in self.manifest.shards:
            try:
                self._held[shard.file] = TensorFile(self.path / shard.file)
            except OSError:
                return f"{shard.file} is missing or unreadable"
        return self.damage()

    def reader(self) -> TensorReader:
        files = [shard.file for shard in self.manifest.shards]
        return TensorReader(self.path, files, self.manifest.layouts, self._held)


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step}"


def saved_steps(run: RunFolder) -> list[int]:
    """The steps that have a checkpoint, newest first."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.checkpoints.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)
