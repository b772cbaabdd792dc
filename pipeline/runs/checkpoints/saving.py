"""Writes checkpoints in the background, each process its own share.

Training pauses only while tensors are copied to host memory. Threads then write them into a draft folder, each leaving
a receipt. Threads can't use collectives, so the main process's thread waits for the receipts, and then renames the
draft. Only after that are older checkpoints removed.
"""

import shutil
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from safetensors import SafetensorError

from pipeline.errors import Diverged, RunFailed
from pipeline.filesystem.atomic import sync, write_json, write_text
from pipeline.recipe import CheckpointSettings
from pipeline.runs.checkpoints import format as checkpoint
from pipeline.runs.checkpoints.extra_state import pack
from pipeline.runs.checkpoints.format import Manifest, ShardFile, checkpoint_path, file_checksum
from pipeline.runs.checkpoints.layout import WHOLE, FileContents, layouts_of
from pipeline.runs.checkpoints.reading import BUFFER
from pipeline.runs.checkpoints.rotation import mark, rotate
from pipeline.runs.checkpoints.state import RunState
from pipeline.runs.folder import FORMAT, RECORD_COPY, RunFolder
from pipeline.runs.records import Identity
from pipeline.runtime.mesh import FlatPlacement
from pipeline.runtime.processes import Processes


@dataclass(frozen=True)
class ShardToSave:
    """A range of the elements in one parameter's `placement`, for this process to write."""

    parameter: str
    shape: torch.Size
    start: int
    stop: int
    tensors: dict[str, torch.Tensor]
    """Flat, by kind: the weights, and the optimizer's state for them."""
    placement: FlatPlacement

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.shape.numel()


class ShardReceipt(ShardFile, FileContents):
    """A process leaves one beside its file, once that is on the disk."""


def _contents_of(parts: Sequence[ShardToSave], tensors: Iterable[str]) -> FileContents:
    """Of the file that holds `parts`. `tensors` names everything in it."""
    split = [part for part in parts if not part.is_whole]
    return FileContents(
        tensors=[*tensors],
        ranges={part.parameter: (part.start, part.stop) for part in split},
        shapes={part.parameter: [*part.shape] for part in split if not part.placement.index_in_whole(part.start)},
        cuts={part.parameter: part.placement for part in parts if part.placement != WHOLE},
    )


class Saver:
    """`launch_id` names this launch's drafts, so that a straggler from a killed job can't write into them."""

    def __init__(
        self,
        run: RunFolder,
        settings: CheckpointSettings,
        identity: Identity,
        processes: Processes,
        launch_id: str,
    ) -> None:
        self._run = run
        self._settings = settings
        self._identity = identity
        self._processes = processes
        self._launch_id = launch_id
        self._copies: dict[str, torch.Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._abandoned = threading.Event()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error:  # let a write that is under way finish, but don't wait long for a process that may be dead
            timer = threading.Timer(5, self._abandoned.set)
            timer.daemon = True
            timer.start()
        self._thread.shutdown()

    def save(
        self,
        state: RunState,
        parts: Sequence[ShardToSave],
        buffers: Mapping[str, torch.Tensor],
        extra: Any,
        wait: bool = False,
    ) -> None:
        """`extra` is whatever else must come back. Of it and of `buffers`, the main process's are the ones kept."""
        self.wait()
        packed, tensors = pack(extra if self._processes.is_main else {})
        if self._processes.is_main:
            tensors |= {f"{BUFFER}/{name}": each.to("cpu", copy=True).contiguous() for name, each in buffers.items()}
        copies = {}
        for part in parts:
            for kind, flat in part.tensors.items():
                name, tensor = f"{kind}/{part.parameter}", flat.view(part.shape) if part.is_whole else flat
                if wait and tensor.is_cpu:  # it stays still until it is written
                    tensors[name] = tensor
                    continue
                copy = self._copies.pop(name, None)  # kept from the last save, since new pages are slow
                if copy is None or copy.shape != tensor.shape:
                    copy = torch.empty_like(tensor, device="cpu")
                tensors[name] = copies[name] = copy.copy_(tensor)
        self._copies |= copies
        self._writing = self._thread.submit(self._write, tensors, _contents_of(parts, tensors), state, packed)
        if wait:
            self.wait()

    def check(self) -> None:
        """Raise the error of a background write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, tensors: dict[str, torch.Tensor], contents: FileContents, state: RunState, extra: str) -> None:
        final = checkpoint_path(self._run, state.step)
        draft = final.with_name(f".draft-{state.step}-{self._launch_id}")
        try:
            draft.mkdir(parents=True, exist_ok=True)
            self._write_share(tensors, contents, draft, state.step)
            if self._processes.is_main:
                self._commit(draft, final, state, extra)
        except (OSError, SafetensorError) as error:
            self._give_up(
                draft, f"Could not write {final}: {error}. Earlier checkpoints are whole: mend that and rerun."
            )

    def _write_share(self, tensors: dict[str, torch.Tensor], contents: FileContents, draft: Path, step: int) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float32 and not name.startswith(("extra/", f"{BUFFER}/")):
                values = tensor.numpy()  # numpy keeps to this thread, where torch would take the cores from training
                if not -float("inf") < values.min() <= values.max() < float("inf"):
                    self._give_up(draft, f"{name} is not finite at step {step}, so that step was not saved.", Diverged)
        path = draft / f"shard-{self._processes.rank:05}.safetensors"
        checkpoint.write_tensors(tensors, path)
        sync(path)
        receipt = ShardReceipt(
            file=path.name, size_bytes=path.stat().st_size, checksum=file_checksum(path), **dict(contents)
        )
        write_text(path.with_suffix(".receipt"), receipt.model_dump_json())

    def _give_up(self, draft: Path, reason: str, kind: type[RunFailed] = RunFailed) -> None:
        """Free this process's space, and tell the main process's thread not to wait."""
        for path in draft.glob(f"*shard-{self._processes.rank:05}*"):
            path.unlink(missing_ok=True)
        if self._processes.is_main:
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.is_dir():
            write_text(draft / f"{self._processes.rank}.{kind.__name__}", reason)
        raise kind(reason)

    def _commit(self, draft: Path, final: Path, state: RunState, extra: str) -> None:
        while len(receipts := sorted(draft.glob("*.receipt"))) < self._processes.count:
            for kind in (Diverged, RunFailed):
                for failure in draft.glob(f"*.{kind.__name__}"):
                    self._give_up(draft, failure.read_text(encoding="utf-8"), kind)
            if self._abandoned.wait(0.02):
                return
        shards = [ShardFile.model_validate_json(receipt.read_bytes()) for receipt in receipts]
        layouts = layouts_of(FileContents.model_validate_json(receipt.read_bytes()) for receipt in receipts)
        manifest = Manifest(
            format=checkpoint.FORMAT, state=state, identity=self._identity, shards=shards, layouts=layouts, extra=extra
        )
        write_text(draft / checkpoint.MANIFEST, manifest.sealed_json())
        for receipt in receipts:
            receipt.unlink()
        if self._run.record.exists():
            shutil.copyfile(self._run.record, draft / RECORD_COPY)
        mark(draft, state, self._settings)
        if self._run.metrics.exists():
            sync(self._run.metrics)  # a checkpoint must never be ahead of the record
        sync(draft)
        draft.rename(final)
        sync(final.parent)
        write_json(self._run.last_save, {"format": FORMAT, "step": state.step})
        rotate(self._run, state, self._settings)
