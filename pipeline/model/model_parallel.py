"""Whether a model can be split as a launch asks. Sizes are counted, and the rest is tried in threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Barrier
from typing import Any

import torch

from pipeline.errors import UserError
from pipeline.launch.parallelism import Parallelism
from pipeline.model import attention
from pipeline.model.config import ModelConfig
from pipeline.model.expert_parallel import check_experts
from pipeline.model.families import EXPERT_WIDTHS
from pipeline.model.fp8 import check_fp8
from pipeline.model.probe import probe, proxy_model, quietly
from pipeline.model.process_group import ProcessGroup
from pipeline.model.tensor_parallel import shard_model, tensor_plan
from pipeline.recipe import Recipe
from pipeline.runtime.mesh import Dimension, Mesh
from pipeline.runtime.processes import Processes

_LENGTH, _INNER_WIDTH, _HEAD_WIDTH = 12, 16, 16


def check_launch(recipe: Recipe, config: ModelConfig, parallelism: Parallelism) -> None:
    """Refuse what this launch can't do with this model. `recipe` is resolved."""
    check_layout(config, parallelism.mesh, recipe.data.block_size)
    if recipe.train.precision == "fp8":
        check_fp8(config, parallelism, recipe.data.block_size)


def check_layout(config: ModelConfig, mesh: Mesh, block_size: int) -> None:
    """Refuse a layout that would not give one process's losses."""
    if mesh.expert > 1:
        check_experts(config, mesh.expert)
    for dimension in ("tensor", "sequence"):
        reason = _obstacle(config, dimension) if getattr(mesh, dimension) > 1 else None
        if reason:
            raise UserError(f"This {config.family.model_type} can't have {dimension} parallelism: {reason}.")
    if mesh.tensor * mesh.sequence == 1:
        return
    sizes = possible_sizes(config, block_size)
    if mesh.tensor not in sizes:
        raise UserError(
            f"Tensor parallelism of {mesh.tensor} doesn't divide this model's {config.shape.n_head} heads, its "
            f"{config.shape.n_kv_head} key-value heads and its inner width of {config.shape.n_inner}. Set tp_size "
            f"to one of {', '.join(map(str, sizes))}."
        )
    if mesh.sequence not in sizes[mesh.tensor]:
        raise UserError(
            f"Sequence parallelism of {mesh.sequence} doesn't divide both a block of {block_size:,} tokens and the "
            f"{config.shape.n_head // mesh.tensor} heads that it would share out. Set sp_size to one of "
            f"{', '.join(map(str, sizes[mesh.tensor]))}."
        )
    for dimension in ("tensor", "sequence"):
        count = getattr(mesh, dimension)
        if count > 1 and not _agrees(config, dimension, next(n for n in range(2, count + 1) if count % n == 0)):
            raise UserError(
                f"This {config.family.model_type} can't have {dimension} parallelism: tried on a few tokens, it "
                "doesn't give one process's results. Use fsdp.yaml."
            )


def possible_sizes(config: ModelConfig, block_size: int) -> dict[int, list[int]]:
    """For each size of tensor parallelism that divides the model, those of sequence parallelism that go with it."""
    heads, plan, sides = config.shape.n_head, tensor_plan(config), {config.shape.n_kv_head}
    for name, placement in plan.placements.items():
        if config.roles[name].kind == "matrix":  # the vocabulary may be sharded unevenly
            sides.add(config.meta_model.get_parameter(name).shape[placement.dim] // placement.parts)
    return {
        tensor: [n for n in range(1, heads + 1) if heads % (tensor * n) == 0 == block_size % n]
        for tensor in range(1, heads + 1)
        if not any(side % tensor for side in (heads, *sides))
    }


def _obstacle(config: ModelConfig, dimension: Dimension) -> str | None:
    """What a trial on a few tokens would not show."""
    if dimension == "tensor":
        if not tensor_plan(config).regions:
            return "its config has no base_model_tp_plan. Use fsdp.yaml or sp.yaml"
        if config.settings.get("attn_pdrop"):
            return "each process would drop the same elements of its heads. Set model.attn_pdrop=0, or use sp.yaml"
        return None
    stock = config.meta_model.config
    rope = str(getattr(stock, "rope_parameters", ""))
    if "longrope" in rope or "dynamic" in rope or getattr(stock, "attn_temperature_tuning", False):
        return "its attention depends on the length of its input. Use fsdp.yaml or tp.yaml"
    return None


@dataclass(frozen=True)
class _ThreadGroup(ProcessGroup):
    """Threads in the place of processes. Each leaves its tensor on `board` for the others."""

    barrier: Any = None
    board: dict[int, torch.Tensor] = field(default_factory=dict)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._every(tensor).sum(dim=0)

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._every(tensor)[:, self.rank].clone()

    def _every(self, tensor: torch.Tensor) -> torch.Tensor:
        self.board[self.rank] = tensor
        self.barrier.wait()
        every = torch.stack([self.board[rank] for rank in range(self.size)])
        self.barrier.wait()
        return every


@lru_cache(maxsize=16)
def _agrees(config: ModelConfig, dimension: Dimension, count: int) -> bool:
    """With narrow heads the trial takes a moment at any size. A family may tie other keys to their width, though."""
    if config.shape.n_embd > (width := _HEAD_WIDTH * config.shape.n_head):
        narrowed = config.changed(n_embd=width, head_dim=_HEAD_WIDTH)
        with suppress(Exception):
            if _agrees_in_threads(narrowed, dimension, count):
                return True
    return _agrees_in_threads(config, dimension, count)


def _agrees_in_threads(config: ModelConfig, dimension: Dimension, count: int) -> bool:
    """Whether `count` threads give one process's hidden states, and its gradients of norms, biases and routers."""
    narrow = {name: _INNER_WIDTH * count for name in EXPERT_WIDTHS if getattr(config.meta_model.config, name, None)}
    config = config.shallow.with_values(**narrow)
    if not isinstance(config.settings.get("n_inner"), list):
        config = config.changed(n_inner=_INNER_WIDTH * count)
    capabilities, length = probe(config), max(1, min(_LENGTH, config.shape.n_positions or _LENGTH) // count) * count
    if not (capabilities.output_layer if dimension == "tensor" else capabilities.our_attention):
        return False
    with quietly():
        whole, *parts = (proxy_model(config, torch.Generator().manual_seed(0)) for _ in range(1 + count))
    plan, barrier, board = tensor_plan(config), Barrier(count, timeout=60), dict[int, torch.Tensor]()
    ids = torch.randint(len(whole.get_input_embeddings().weight), (1, length), generator=torch.Generator())
    small = [name for name, role in config.roles.items() if role.kind in ("norm", "bias", "router")]
    small = [name for name in small if name not in plan.placements]

    def results(model: Any, group: ProcessGroup | None) -> list[torch.Tensor]:
        by_tensor, by_sequence = (group, None) if dimension == "tensor" else (None, group)
        for name, parameter in model.named_parameters():
            parameter.requires_grad = name in small
        if by_tensor:
            shard_model(model, plan, by_tensor)
        if capabilities.our_attention:
            model.config._attn_implementation = attention.ATTENTION
        rows = attention.Rows(torch.arange(length)[None], isolated=False, group=by_sequence)
        with rows.described() as inputs:
            states = model.base_model(input_ids=rows.shard(ids), use_cache=False, **inputs)[0]
        states = by_sequence.gather(states, 1) if by_sequence else states
        if states.requires_grad:
            states.backward(torch.randn(states.shape, generator=torch.Generator()))
        found = [states.detach()]
        for name in small:
            if (gradient := model.get_parameter(name).grad) is not None:
                copies = 1 if by_tensor and name in plan.summed else count
                found.append(group.all_reduce(gradient) / copies if group else gradient)
        return found

    def in_thread(rank: int) -> list[torch.Tensor]:
        try:
            return results(parts[rank], _ThreadGroup(Processes(rank, count), None, barrier, board))
        except Exception:  # whatever a model raises at shapes that it doesn't expect
            barrier.abort()
            return []

    with quietly(), torch.enable_grad(), ThreadPoolExecutor(count) as threads:
        expected, (found, *_) = results(whole, None), threads.map(in_thread, range(count))
    floor = 1e-3 * max(each.norm() for each in expected)
    return len(found) == len(expected) and all(
        (ours - theirs).norm() <= 1e-3 * max(theirs.norm(), floor) for ours, theirs in zip(found, expected, strict=True)
    )
