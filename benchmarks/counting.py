"""Counts the memory and traffic in one process of a job of any size, on torch's fake process group and fake tensors.

Nothing is computed, sent or allocated, so the counts are exact, and the same on any machine. It is for FSDP and ZeRO:
DDP's reducer needs real tensors.
"""

import gc
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from pipeline.data.loader import Batch
from pipeline.launch.parallelism import Parallelism, find_launch
from pipeline.model.forward import DTYPES, ForwardSettings
from pipeline.model.introspection import experts_per_token
from pipeline.model.loss import WholeHead, loss_chunk_tokens, next_token_loss
from pipeline.model.probe import probe
from pipeline.model.weights import parameter_shapes
from pipeline.parallel import EngineSpec, build_engine, meshes, zero
from pipeline.planning.inputs import planned_config
from pipeline.recipe import Recipe
from pipeline.runtime.processes import Processes

GPUS_PER_NODE = 8
# For each of torch's collectives: which argument is the whole tensor, and how often a ring sends that round.
_COLLECTIVES = {
    "allreduce_": ("all-reduce", 0, 2),
    "reduce_": ("reduce", 0, 1),
    "broadcast_": ("broadcast", 0, 1),
    "allgather_": ("all-gather", 0, 1),
    "_allgather_base_": ("all-gather", 0, 1),
    "allgather_into_tensor_coalesced_": ("all-gather", 0, 1),
    "reduce_scatter_": ("reduce-scatter", 1, 1),
    "_reduce_scatter_base_": ("reduce-scatter", 1, 1),
    "alltoall_base_": ("all-to-all", 1, 1),
    "barrier": ("barrier", 0, 0),
}
_FUNCTIONAL = {"all_reduce": ("all-reduce", 2), "all_to_all_single": ("all-to-all", 1)}


@dataclass(frozen=True)
class Counts:
    """Of one step."""

    peak_bytes: int
    held_bytes: int
    """Between steps."""
    sent_bytes: Counter[str]
    exposed_bytes: int
    """Those sent after the step's last matmul, which no compute can hide."""
    activation_bytes: int
    """Held as our loss begins, beyond `held_bytes`. The weights that are gathered then are among them."""


class Meter(TorchDispatchMode):
    """Follows every tensor's storage from the operator that makes it until it is freed, and every collective."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.live = self.peak = self.exposed = self.before_loss = 0
        self.sent: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.prim.device.default and DTensor not in types:  # most calls, so it has a short way
            return arguments[0].fake_device
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local tensors
        if operator is torch.ops.aten._local_scalar_dense.default:  # DeepSpeed reads norms, and whether they overflowed
            return 1.0 if arguments[0].is_floating_point() else False
        if operator._opname == "wait_tensor":  # a fake one would be a new tensor
            return arguments[0]
        if operator.namespace == "c10d":
            kind, whole, rounds = _COLLECTIVES[operator._opname]
            size = dist.ProcessGroup.unbox(next(a for a in arguments if isinstance(a, torch.ScriptObject))).size()
            sent = rounds * sum(tensor.nbytes for tensor in tree_leaves(arguments[whole])) * (size - 1) // size
            self.sent[kind] += sent
            self.exposed += sent
        elif operator.namespace == "_c10d_functional" and operator._opname in _FUNCTIONAL:
            kind, rounds = _FUNCTIONAL[operator._opname]
            size = _resolve_process_group(arguments[-1]).size()
            self.sent[kind] += rounds * arguments[0].nbytes * (size - 1) // size
        elif operator is torch.ops.aten.mm.default:
            self.exposed = 0
        result = operator(*arguments, **keywords or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


def in_fake_job(processes: int, function: Callable[..., Counts], *arguments: Any) -> Counts:
    """Calls `function` as the first of `processes`, in a fork, since DeepSpeed remembers the first job that it sees."""
    with ProcessPoolExecutor(1, get_context("fork"), _join, (processes,)) as fork:
        return fork.submit(function, *arguments).result()


def _join(processes: int) -> None:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(processes))
    dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")  # DeepSpeed checks alignments
    torch.set_num_threads(1)  # OpenMP would wait for threads that the fork left behind
    gc.freeze()


def count(build: Callable[[], Callable[[], None]], steps: int = 2) -> Counts:
    """`build` returns a function that trains for a step. The last step is the one counted."""
    meter, resize = Meter(), torch.UntypedStorage.resize_

    def resize_and_note(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:  # how FSDP frees weights
        meter.note(resize(storage, size))
        return storage

    def loss_as_on_a_gpu(hidden: Any, weight: Any, labels: Any, head: Any, *_: Any, **__: Any) -> Any:
        meter.before_loss = meter.live
        return next_token_loss(hidden, weight, labels, head, loss_chunk_tokens(len(weight), on_gpu=True))

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        meter,
        patch.object(torch.UntypedStorage, "resize_", resize_and_note),
        patch("torch.utils.swap_tensors", _swap),
        patch.object(meshes, "init_device_mesh", _disable_current_modes()(init_device_mesh)),
        patch.object(zero.deepspeed.runtime.zero.partitioned_param_coordinator, "assert_ints_same_as_other_ranks"),
        patch("torch.chunk", _chunk),
        # The choices that are made on a GPU.
        patch("pipeline.model.attention.LONGEST_UNFUSED_ON_CPU", 0),
        patch("pipeline.model.matmul.uses_onednn", lambda: False),
        patch("pipeline.model.forward.choose_head", lambda _, dtype, *rest: WholeHead(dtype, 1, 128, shard=rest[-1])),
        patch("pipeline.model.forward.next_token_loss", loss_as_on_a_gpu),
    ):
        step = build()
        for _ in range(steps):
            gc.collect()
            meter.peak, meter.sent = meter.live, Counter()
            step()
        return Counts(meter.peak, meter.live, meter.sent, meter.exposed, meter.before_loss - meter.live)


def _chunk(tensor: torch.Tensor, chunks: int, dim: int = 0) -> list[torch.Tensor]:
    """`torch.chunk`, with one view for all that are of one size. A fake tensor has no values, and is slow to make."""
    size = -(-tensor.shape[dim] // chunks)
    whole, rest = divmod(tensor.shape[dim], size)
    return [tensor.narrow(dim, 0, size)] * whole + [tensor.narrow(dim, whole * size, rest)] * bool(rest)


def _swap(one: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which would refuse fake tensors for the weak references that they have."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    for slot in DTensor.__slots__ if isinstance(one, DTensor) else ():
        ours, theirs = getattr(one, slot), getattr(other, slot)
        setattr(one, slot, theirs)
        setattr(other, slot, ours)
    torch._C._swap_tensor_impl(one, other)


def engine_spec(recipe: Recipe, launch: str) -> EngineSpec:
    """For a recipe that gives its precision and micro-batch."""
    processes = Processes(0, dist.get_world_size(), min(GPUS_PER_NODE, dist.get_world_size()))
    parallelism, train = Parallelism.from_launch_file(find_launch(launch), processes), recipe.train
    forward = ForwardSettings(
        DTYPES[train.precision], False, train.gradient_checkpointing, sharded_weights=parallelism.shards_weights
    )
    size = int(train.micro_batch_size)
    steps = -(-parallelism.blocks_per_process(recipe) // size)
    config, block_size = planned_config(recipe)[0], recipe.data.block_size
    return EngineSpec(
        config, forward, recipe.optimizer, parallelism, torch.device("cpu"), block_size, train.batch_tokens, size, steps
    )


def count_engine(recipe: Recipe, launch: str) -> Counts:
    spec = engine_spec(recipe, launch)
    shapes = parameter_shapes(spec.config)
    probe(spec.config)  # which needs real tensors, and remembers

    def build() -> Callable[[], None]:
        engine = build_engine(spec, lambda name: torch.empty(shapes[name]))
        batch = Batch.blank(spec.micro_batch_size, spec.block_size, spec.device)

        def step() -> None:
            for left in reversed(range(spec.accumulation_steps)):
                with engine.accumulating(last=not left):
                    engine.backward(engine.forward(lambda model: model.predict(batch).loss))
            engine.optimizer.scale_gradients(engine.gradient_norm(), torch.zeros((), dtype=torch.bool))
            engine.optimizer_step()

        return step

    # Experts' processes ask each other how many tokens are coming, which a fake tensor can't say. All send alike.
    mesh, tokens = spec.parallelism.mesh, spec.micro_batch_size * spec.block_size // spec.parallelism.sequence
    even = tokens * experts_per_token(spec.config.meta_model.config) // mesh.expert if mesh.expert > 1 else 0
    with patch.object(FakeTensor, "tolist", lambda _: [[even] * mesh.expert] * 2) if even else nullcontext():
        return count(build, steps=3 if spec.parallelism.zero_stage == 3 else 2)  # it prefetches by its first steps
