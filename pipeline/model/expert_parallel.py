"""Expert parallelism: each process has some of every layer's experts, and tokens travel to theirs and back.

transformers' `apply_expert_parallelism` moves the tokens. As under tensor parallelism, the shards are plain tensors.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

from pipeline.errors import UserError
from pipeline.model.config import ModelConfig
from pipeline.model.introspection import is_experts
from pipeline.model.linear import autocast
from pipeline.model.process_group import ProcessGroup
from pipeline.runtime.processes import Processes

_SENDS_TOKENS, _HAS_ONE_FOR_EACH_EXPERT = "ep_dispatch_experts", "grouped_gemm"
# A process's memory grows with the tokens that its experts are sent, so room is left for this much of an even share.
BUSIEST_SHARE = 1.5


@dataclass(frozen=True)
class ExpertGroup:
    """The processes that between them have every expert once."""

    processes: Processes
    holders: ProcessGroup
    """Those of this replica that are given the same experts, and among which FSDP shards them."""
    mesh: Any = None
    """With the dimensions `expert` and `alone`. Without one nothing is sent, as in a `ProcessGroup`."""


def expert_parameters(model: nn.Module) -> set[str]:
    """The names of those that expert parallelism shards, along their first dimension."""
    modules = ((name, module) for name, module in model.named_modules() if is_experts(module))
    return {name for prefix, module in modules for name, _ in module.named_parameters(prefix)}


def check_experts(config: ModelConfig, size: int) -> None:
    """Refuse a model whose experts can't be split among so many processes."""
    model, family, experts = config.meta_model, config.family.model_type, config.shape.experts
    if not experts:
        raise UserError(f"This {family} has no experts, so it can't have expert parallelism. Use fsdp.yaml.")
    if not find_spec("transformers.distributed.expert_parallel"):
        raise UserError(
            f"Expert parallelism needs apply_expert_parallelism, which transformers {transformers.__version__} lacks. "
            "Upgrade to 5.27 or later, or use fsdp.yaml."
        )
    plan = getattr(model.config, "base_model_ep_plan", None) or {}
    wanted = dict.fromkeys(expert_parameters(model), _HAS_ONE_FOR_EACH_EXPERT) | _dispatch_plan(model)
    for name, style in sorted(wanted.items()):
        inner = name.removeprefix(f"{model.base_model_prefix}.")
        if not any(fnmatchcase(inner, pattern) and style == planned for pattern, planned in plan.items()):
            raise UserError(
                f"This {family} can't have expert parallelism: its config's base_model_ep_plan doesn't split {inner} "
                "by expert. Use fsdp.yaml."
            )
    if experts % size:
        sizes = ", ".join(str(each) for each in range(2, experts + 1) if experts % each == 0)
        raise UserError(f"Expert parallelism of {size} doesn't divide {experts} experts. Set ep to one of {sizes}.")


def split_experts(model: Any, group: ExpertGroup) -> None:
    """Leave a stock model with this process's experts. All of the group must then make each pass together."""
    plan = _dispatch_plan(model)
    modules = [model.get_submodule(name) for name in plan]
    for module in modules:
        mine = group.processes.share(module.num_experts)
        module.num_experts = mine.stop - mine.start
        for leaf, whole in list(module.named_parameters()):
            module.register_parameter(leaf, nn.Parameter(whole.detach()[mine].clone(), whole.requires_grad))
        # Cast first, so that tokens travel in 16 bits.
        module.register_forward_pre_hook(lambda _, inputs: (autocast(inputs[0]), *inputs[1:]))
        if group.mesh is None:
            module.forward = partial(_as_if_sent, module.forward, module.num_experts)
    if group.mesh is not None:
        from transformers.distributed.expert_parallel import apply_expert_parallelism

        apply_expert_parallelism(model, group.mesh["expert"], group.mesh["alone"], plan, "all_to_all")
        for module in modules:  # how many tokens arrive differs in each pass
            module.forward = torch.compiler.disable(module.forward)


def _dispatch_plan(model: nn.Module) -> dict[str, str]:
    return {name: _SENDS_TOKENS for name, module in model.named_modules() if is_experts(module)}


def _as_if_sent(
    forward: Any, own_experts: int, states: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Takes the memory that the group's busiest process would. Its results mean nothing."""
    tokens = torch.arange(int(len(states) * BUSIEST_SHARE), device=states.device) % len(states)
    return forward(states[tokens], choices[tokens] % own_experts, weights[tokens])[: len(states)]
