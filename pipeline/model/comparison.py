"""Our forward and backward pass against stock transformers', for `train.verify` and `pipeline check`."""

from dataclasses import dataclass, replace
from itertools import pairwise, product

import torch
from torch.nn.functional import cross_entropy

from pipeline.data.loader import Batch
from pipeline.migrations.model_configs import balances_as_released
from pipeline.model.config import ModelConfig
from pipeline.model.experts import choose_kernel
from pipeline.model.forward import ForwardSettings, TrainingModel, kernels
from pipeline.model.introspection import routers
from pipeline.model.probe import probe, quietly
from pipeline.model.split import UNSPLIT, Split
from pipeline.model.stock_routing import StockRouters
from pipeline.model.weights import empty_model, fill, initial_weights
from pipeline.store.marks import IGNORED

# The relative error allowed in any one parameter's gradient. A tenth of it is allowed in the loss. Each is several
# times that format's rounding, and far below what a wrong mask, scale or shift gives.
_TOLERANCES = {torch.float32: 1e-3, "tf32": 2e-2, torch.float16: 2e-2, torch.bfloat16: 8e-2, "fp8": 0.5}
_LABELLED_TOKENS = 2048  # eager attention's memory grows with the square of this
_FP16_SCALE = 2.0**10


@dataclass(frozen=True)
class StockComparison:
    loss_error: float
    """Of the next-token loss, or of the routers' if that is larger."""
    gradient_error: float
    """The largest of any parameter, relative to the size of that parameter's gradient."""
    worst_parameter: str
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.loss_error <= self.tolerance / 10 and self.gradient_error <= self.tolerance  # false for NaN

    def __str__(self) -> str:
        return (
            f"the loss differs from stock transformers' by {self.loss_error:.1e} and gradients by up to "
            f"{self.gradient_error:.1e} ({self.worst_parameter}), where {self.tolerance:.0e} is allowed"
        )


def compare_with_stock(
    config: ModelConfig,
    settings: ForwardSettings,
    rows: int,
    block_size: int,
    device: torch.device,
    split: Split = UNSPLIT,
) -> StockComparison:
    """On every kind of layer, and a micro-batch of the real shape, so that the same kernels are chosen.

    Stock transformers runs in fp32 with eager attention, and without dropout. To keep that quick and small, only the
    start of the last row has labels, and a window that is longer than its documents is shortened. The
    processes of a `split` call this together, and each compares its own part of our model with that of the whole one.
    """
    length = min(block_size, _LABELLED_TOKENS)
    never = 1e-12 if config.settings.get("attn_pdrop") else 0.0  # it drops nothing, but takes dropout's kernel
    config = config.shallow.without_randomness().changed(attn_pdrop=never)
    config = config.with_windows(max(2, length // 4), if_within=range(length // 2, block_size))
    generator, draw = torch.Generator().manual_seed(0), initial_weights(config, seed=0)
    weights = {name: draw(name) for name in config.roles}
    for name, role in config.roles.items():
        if role.kind in ("norm", "bias"):  # they start at 1 and 0, which would hide a kernel that ignored them
            weights[name] += 0.1 * torch.randn(weights[name].shape, generator=generator)
        weights[name] = weights[name].to(device)

    tokens = torch.randint(config.shape.vocab_size, (rows, block_size + 1), generator=generator).to(device)
    starts = sorted({0, length // 3, length // 2}) if settings.mask_documents else [0]
    positions = torch.cat([part - part[:1] for part in torch.arange(block_size).tensor_split(starts[1:])])
    batch = Batch.blank(rows, block_size, device)._replace(
        input_ids=tokens[:, :-1].contiguous(), positions=positions.to(device).repeat(rows, 1)
    )
    batch.labels[-1, :length] = tokens[-1, 1 : length + 1]

    ours, stock = (fill(empty_model(config.to_transformers()), weights.__getitem__).train() for _ in range(2))
    has_router_loss = bool(config.balancing.loss_weight) and not balances_as_released(stock.config)
    with kernels(device, settings), quietly():
        scale = _FP16_SCALE if settings.dtype == torch.float16 else 1
        prediction = TrainingModel(ours, config, settings, split).to(device).predict(batch, scale / length)
        losses, routing = [prediction.loss / length], prediction.routing
        if routing and has_router_loss:
            losses.append(routing.losses(batch.labels != IGNORED)[-1])
        (torch.stack(losses).sum() * scale).backward()

    with kernels(device, ForwardSettings(tuned_kernels=False)), quietly():
        stock.config._attn_implementation = "eager"
        choose_kernel(stock, grouped=False)
        stock_routers = StockRouters(stock, routing.choices[:, -1, :length]) if routing else None
        by_document = []
        for start, stop in pairwise([*starts, length]):
            ids = batch.input_ids[-1:, start:stop]
            by_document.append(
                stock_routers.logits(ids, start) if stock_routers else stock(input_ids=ids, use_cache=False).logits
            )
        logits = torch.cat(by_document, dim=1)[0]
        expected_losses = [cross_entropy(logits, batch.labels[-1, :length])]
        if stock_routers and has_router_loss:
            expected_losses.append(stock_routers.loss())
        (sum(expected_losses) + settings.z_weight * logits.logsumexp(dim=1).square().mean()).backward()

    # A gradient that should be zero, as a key's bias has, is all rounding. It is judged against the others' size.
    expected = split.parts(config, {name: p.grad for name, p in stock.named_parameters() if p.grad is not None})
    found = {name: gradient / scale for name, gradient in split.reduced_gradients(ours, config).items()}
    floor = 1e-3 * torch.stack([gradient.norm() for gradient in expected.values()]).max()
    errors = {
        name: ((found[name] - gradient).norm() / gradient.norm().clamp(min=floor)).nan_to_num(torch.inf).item()
        for name, gradient in expected.items()
    }
    worst = max(errors, key=errors.__getitem__)
    tf32 = settings.dtype == torch.float32 and device.type == "cuda" and settings.tuned_kernels
    tolerance = _TOLERANCES["fp8" if settings.fp8 else "tf32" if tf32 else settings.dtype]
    loss_error = (torch.stack(losses) / torch.stack(expected_losses) - 1).abs().max().item()
    return StockComparison(loss_error, errors[worst], worst, tolerance)


def fallbacks(settings: ForwardSettings) -> list[ForwardSettings]:
    """`settings`, and then each way to give some of it up, fastest first. The precision never changes."""
    dearest_first = ("fused", "compiled_loss", "compiled", "tuned_kernels", "cudnn_attention")
    switches = [name for name in dearest_first if getattr(settings, name)]
    states = (dict(zip(switches, each, strict=True)) for each in product([True, False], repeat=len(switches)))
    ways = (replace(settings, **state) for state in states)  # type: ignore[arg-type]
    # Where even the loss can't be compiled, layers can't.
    ways = (way for way in ways if way.compiled_loss or not (way.compiled and settings.compiled_loss))
    return [way for way in ways if way.fused or not (way.compiled_loss or way.cudnn_attention)]


def describe(settings: ForwardSettings) -> str:
    compiled = (
        "compiled" if settings.compiled else "only the loss compiled" if settings.compiled_loss else "not compiled"
    )
    kernels = "unfused" if not settings.fused else "tuned" if settings.tuned_kernels else "standard"
    return f"{compiled}, {kernels} kernels" + (", cuDNN's attention" if settings.cudnn_attention else "")


def describe_paths(config: ModelConfig, settings: ForwardSettings) -> str:
    """Which parts of the model take our path, and which the stock one."""
    capabilities = probe(config)
    paths = ["the chunked loss" if capabilities.output_layer and settings.fused else "the stock output layer"]
    if config.shape.attention_windows:
        paths.append("our attention" if capabilities.our_attention else "stock attention")
    if routers(config.meta_model):
        kernel = "grouped experts" if capabilities.grouped_experts and settings.fused else "a loop over experts"
        paths.append(f"{kernel} {config.balancing}")
    if settings.fp8:
        paths.append(
            f"{settings.fp8} fp8 in the layers" + (", but not the experts" if routers(config.meta_model) else "")
        )
    return ", ".join(paths)
