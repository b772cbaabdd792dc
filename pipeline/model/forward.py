"""The forward pass: a stock model's own modules, called from token ids to a loss."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from pipeline.model import attention, gelu, matmul
from pipeline.model.config import ModelConfig
from pipeline.model.loss import choose_head, next_token_loss

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class ForwardSettings:
    """How the model is computed."""

    dtype: torch.dtype = torch.float32
    compiled: bool = False
    gradient_checkpointing: bool = False
    mask_documents: bool = False
    sharded_weights: bool = False
    """Whether weights are gathered for each use, as under FSDP and ZeRO-3, so that nothing may keep a copy of them."""
    tuned_kernels: bool = True
    """Our GELU, oneDNN, TF32, and cuDNN's, flex and variable-length attention, each where it applies."""
    fused: bool = True
    """The chunked loss and fused attention. Without them it is plain matmuls and softmaxes."""


class TrainingModel(torch.nn.Module):
    """The module that engines wrap. The loss is inside `forward`, where a sharded output layer is gathered for it.

    It calls the blocks itself. A stock model's `forward` syncs the host to look for packed sequences and, once
    compiled, builds a dense mask that rules out flash attention (transformers 5.27).
    """

    def __init__(self, model: PreTrainedModel, config: ModelConfig, settings: ForwardSettings) -> None:
        super().__init__()
        self.model: PreTrainedModel = matmul.speed_up(model, always=settings.sharded_weights)
        if settings.tuned_kernels:
            gelu.speed_up(model)
        self.architecture = config.architecture
        self.settings = settings
        self._head_dim = config.shape.attention_width // config.shape.n_head
        self._attention_dropout = config.settings.get("attn_pdrop", 0.0)
        tensor_scales = (settings.compiled or settings.mask_documents) and attention.scale_by_tensors(model)
        model.config._attn_implementation = attention.ATTENTION if settings.mask_documents or tensor_scales else "sdpa"
        if settings.compiled:
            for block in self.architecture.blocks(model):
                block.compile(dynamic=False)

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(self, *arguments)`. Whatever uses the weights goes through here, since engines hook this call."""
        return function(self, *arguments)

    def loss(self, hidden: torch.Tensor, labels: torch.Tensor, gradient_scale: float = 1.0) -> torch.Tensor:
        """The summed loss of `labels` `[rows, length]`, which are already shifted, given `hidden_states`."""
        settings, weight = self.settings, self.model.get_output_embeddings().weight
        if settings.fused:
            head = choose_head(weight, settings.dtype, gradient_scale, settings.compiled)
            return next_token_loss(hidden, weight, labels, head)
        with self.autocast(hidden.device):
            logits = torch.nn.functional.linear(hidden, weight)
        return cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def hidden_states(self, input_ids: torch.Tensor) -> torch.Tensor:
        """`[rows, length]` to `[rows, length, width]`, ready for the output layer."""
        settings, device = self.settings, input_ids.device
        positions = torch.arange(input_ids.shape[1], device=device)[None]
        masking: dict[str, Any] = {}
        if settings.mask_documents:
            positions = attention.document_positions(input_ids, self.model.config.eos_token_id)
            if settings.tuned_kernels and attention.can_flex(device, self._head_dim, self._attention_dropout):
                masking["documents"] = attention.block_mask(positions)
            else:
                varlen = settings.tuned_kernels and device.type == "cuda" and self._head_dim % 8 == 0
                masking["documents"] = attention.Documents(positions, varlen)
        with self.autocast(device):
            hidden, keywords = self.architecture.embed(self.model, input_ids, positions)
            for block in self.architecture.blocks(self.model):
                if settings.gradient_checkpointing and self.training:
                    hidden = checkpoint(block, hidden, use_reentrant=False, **keywords, **masking)
                else:
                    hidden = block(hidden, **keywords, **masking)
            return self.architecture.final_norm(self.model)(hidden)

    def autocast(self, device: torch.device) -> torch.autocast:
        # Its cache would hold a 16-bit copy of every layer, and each is used only once.
        dtype = self.settings.dtype
        return torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False)


@contextmanager
def kernels(device: torch.device, settings: ForwardSettings) -> Iterator[None]:
    """torch's process-wide switches, as `settings` wants them. Forward and backward passes both belong inside."""
    with ExitStack() as stack:
        if settings.compiled or settings.mask_documents:  # FlexAttention is compiled even where blocks aren't
            # Past its recompile limit torch runs eager without a word, and earlier runs in this process count too.
            # `optimize_ddp` cuts graphs at DDP's buckets to let reductions overlap. Ours end with each block as it is.
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=256, optimize_ddp=False))
        if not settings.tuned_kernels:
            stack.callback(setattr, matmul, "ONEDNN", matmul.ONEDNN)
            matmul.ONEDNN = False
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] * settings.fused + [SDPBackend.MATH]
        if device.type == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if settings.tuned_kernels else "highest")
            if settings.tuned_kernels and torch.cuda.get_device_capability(device) >= (9, 0):
                backends.insert(0, SDPBackend.CUDNN_ATTENTION)  # ahead of flash attention on Hopper and later
        if device.type == "cuda" or not settings.fused:
            stack.enter_context(sdpa_kernel(backends, set_priority=True))
        yield
