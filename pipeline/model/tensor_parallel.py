"""Tensor parallelism: each process has some of the heads, of each MLP's width, and of the vocabulary.

transformers' `tp_plan` says which matrices to shard. The module that holds a row-wise one is a tensor-parallel region:
its input is copied to the region, and that matrix's products are reduced from it. The shards are plain tensors, so that
FSDP, the fused optimizers and our matmuls take them as they take any others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pipeline.model.config import ModelConfig
from pipeline.model.introspection import is_experts
from pipeline.model.linear import autocast
from pipeline.model.placement import Placement
from pipeline.model.process_group import ProcessGroup

# transformers 5.27 has none for it.
_GPT2_PLAN = {"h.*.attn.c_attn": "colwise", "h.*.mlp.c_fc": "colwise", "h.*.c_proj": "rowwise"}


@dataclass(frozen=True)
class TensorPlan:
    placements: dict[str, Placement]
    """By parameter name. Every process has the whole of any other."""
    styles: dict[str, str]
    """By module name."""
    regions: list[str]
    summed: set[str]
    """Whole parameters inside a region, of whose gradient each process finds only a part."""


def tensor_plan(config: ModelConfig) -> TensorPlan:
    model = config.meta_model
    given = _GPT2_PLAN if config.family.model_type == "gpt2" else model.config.base_model_tp_plan or {}

    def style_of(name: str) -> str:
        inner = name.removeprefix(f"{model.base_model_prefix}.")
        return next((style for pattern, style in given.items() if fnmatchcase(inner, pattern)), "")

    styles = {name: style_of(name) for name, _ in model.named_modules() if f"{name}.weight" in config.roles}
    regions = list({name.rpartition(".")[0]: 0 for name, style in styles.items() if style.startswith("rowwise")})
    styles = {name: style for name, style in styles.items() if name.rpartition(".")[0] in regions}
    placements, summed = {}, set()
    for name, module in model.named_modules():
        if given and is_experts(module) and all(p.ndim == 3 for p in module.parameters()):
            styles[name] = "experts"
    tokens = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    for name, parameter in model.named_parameters():
        (path, _, leaf), role = name.rpartition("."), config.roles[name]
        style = styles.get(path) or (style_of(name) if path in regions else "")
        if style == "experts":
            style = "rowwise" if "down" in leaf else "colwise"
        outputs = parameter.ndim - 1 if role.transposed else max(0, parameter.ndim - 2)
        if parameter in tokens:
            placements[name] = Placement(0)
        elif style.startswith("colwise"):
            fused = config.roles.get(f"{path}.weight", role).parts if style == "colwise" else 1
            placements[name] = Placement(outputs, fused)
        elif style.startswith("rowwise"):
            if parameter.ndim > 1:
                placements[name] = Placement(2 * parameter.ndim - 3 - outputs)
        elif name.startswith(tuple(f"{region}." for region in regions)):
            summed.add(name)
    return TensorPlan(placements, styles, regions, summed)


def shard_model(model: Any, plan: TensorPlan, group: ProcessGroup) -> None:
    """Leave a stock model with this process's shard of each parameter. Its logits are then those of its own ids."""
    first_id = group.processes.share(len(model.get_input_embeddings().weight)).start
    shards = {
        parameter: nn.Parameter(
            plan.placements[name].shard(parameter.detach(), group.processes), parameter.requires_grad
        )
        for name, parameter in model.named_parameters()
        if name in plan.placements
    }
    for name, module in model.named_modules():
        module._parameters |= {leaf: shards[p] for leaf, p in module._parameters.items() if p in shards}
        style = plan.styles.get(name, "")
        if isinstance(module, Conv1D):
            module.nx, module.nf = module.weight.shape
        if name in plan.regions:
            module.register_forward_pre_hook(partial(_copy_states_to_region, group), with_kwargs=True)
            if hasattr(module, "split_size"):  # where GPT-2 separates its queries from its keys
                module.split_size //= group.size
        if style == "experts":
            module.register_forward_pre_hook(partial(_copy_inputs_to_region, group))
        if style == "rowwise_split_input":
            module.register_forward_pre_hook(lambda _, inputs: group.shard(inputs[0], -1))
        if style == "colwise_gather_output":
            module.register_forward_hook(lambda _, __, outputs: group.gather(outputs, outputs.ndim - 1))
        if style.startswith(("rowwise", "experts")):
            module.register_forward_hook(partial(_reduce_products, group))
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(partial(_own_ids, first_id))
    embedding.register_forward_hook(
        lambda module, _, vectors: group.reduce_from_region(vectors * module.is_own[..., None])
    )


@contextmanager
def whole_output_layer(model: Any, group: ProcessGroup) -> Iterator[None]:
    """For scoring tasks and writing samples, which want every token's logit at a few positions."""
    layer, vocabulary = model.get_output_embeddings(), model.config.vocab_size
    own = dict(layer._parameters)
    for leaf, shard in layer.named_parameters():
        whole = shard.new_zeros(vocabulary, *shard.shape[1:])
        whole[group.processes.share(vocabulary)] = shard
        layer._parameters[leaf] = group.all_reduce(whole)
    try:
        yield
    finally:
        layer._parameters |= own


def _copy_states_to_region(
    group: ProcessGroup, module: nn.Module, arguments: tuple, options: dict[str, Any]
) -> tuple[tuple, dict]:
    """Cast first, so that the gradient travels in 16 bits, and several matmuls keep one copy."""
    if arguments:
        return (group.copy_to_region(autocast(arguments[0])), *arguments[1:]), options
    return arguments, options | {"hidden_states": group.copy_to_region(autocast(options["hidden_states"]))}


def _copy_inputs_to_region(group: ProcessGroup, module: nn.Module, arguments: tuple) -> tuple:
    """The states, and the weight that the router gives each expert."""
    return tuple(group.copy_to_region(each) if each.is_floating_point() else each for each in arguments)


def _reduce_products(group: ProcessGroup, module: nn.Module, inputs: tuple, products: torch.Tensor) -> torch.Tensor:
    if (bias := getattr(module, "bias", None)) is not None:  # every process has added it
        products = products - (bias.detach() * (1 - 1 / group.size)).to(products.dtype)
    return group.reduce_from_region(products)


def _own_ids(first_id: int, module: Any, inputs: tuple) -> torch.Tensor:
    ids = (inputs[0] - first_id).clamp(0, len(module.weight) - 1)
    module.is_own = ids == inputs[0] - first_id
    return ids
