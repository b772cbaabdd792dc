"""The layers' matmuls in 8 bits, by torchao. Its own conversion skips GPT-2's `Conv1D`, so ours call its matmul."""

from importlib.util import find_spec
from typing import Any

import torch

from pipeline.errors import UserError
from pipeline.launch.parallelism import Parallelism
from pipeline.model.config import ModelConfig
from pipeline.model.introspection import is_experts, layers

_MULTIPLE = 16  # of every side of an fp8 matmul


def check_fp8(config: ModelConfig, parallelism: Parallelism, block_size: int) -> None:
    if parallelism.zero_stage == 3:
        raise UserError("Under ZeRO-3, fp8's matmuls would keep every layer's weights gathered. Use fsdp.yaml.")
    matrices = (p for name, p in config.meta_model.named_parameters() if config.roles[name].kind == "matrix")
    sides = {side for matrix in matrices if matrix.ndim == 2 for side in matrix.shape}
    if block_size % (_MULTIPLE * parallelism.sequence) or all(s % (_MULTIPLE * parallelism.tensor) for s in sides):
        raise UserError(
            f"train.precision fp8 needs each process's part of a block, and of the model's widths, to be a multiple of "
            f"{_MULTIPLE}. Change data.block_size or the widths, or use bf16."
        )


def check_device(device: torch.device) -> None:
    if not find_spec("torchao"):
        raise UserError("train.precision fp8 needs torchao: pip install 'clm-pipeline[fp8]'.")
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)):
        raise UserError("train.precision fp8 needs an L4, an L40S, an H100 or a later GPU. Set it to auto.")


def convert(model: Any, emulate: bool) -> None:
    """After `linear.replace_layers`. Each tensor is scaled by its largest value at each use, so there is no state."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    stock = Float8Linear(_MULTIPLE, _MULTIPLE, device="meta", config=Float8LinearConfig(emulate=emulate))
    kernels, settings = stock.linear_mm_config, stock.config

    def multiply(inputs: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        products = matmul_with_hp_or_float8_args.apply(inputs, matrix, kernels, settings)
        return products if bias is None else products + bias.to(products.dtype)

    # A router's choice would hang on the rounding, so what lies beside stacked experts is left alone.
    beside_experts = {child for m in model.modules() if any(map(is_experts, m.children())) for child in m.children()}
    linear: list[Any] = [m for m in layers(model).modules() if hasattr(m, "in_fp8") and m not in beside_experts]
    if not (aligned := [m for m in linear if not any(side % _MULTIPLE for side in m.weight.shape)]):
        raise UserError(f"train.precision fp8 finds no matrix whose sides are multiples of {_MULTIPLE}. Use bf16.")
    for module in aligned:
        module.in_fp8 = multiply
