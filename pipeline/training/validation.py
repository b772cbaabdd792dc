"""Validation: the loss on a fixed subset of the held-out blocks, tasks and samples. All processes take part."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from pipeline.data.corpus import Corpus
from pipeline.data.loader import Batch, Loader
from pipeline.devices import all_reduce, sum_over_processes
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.tasks import TaskScorer
from pipeline.ingest.tasks import AnyTask
from pipeline.model.forward import TrainingModel, kernels
from pipeline.model.location import trained_context
from pipeline.parallel import Engine
from pipeline.recipe import Recipe
from pipeline.training.samples import write_samples


def spread_offsets(tokens: int, block_size: int, max_tokens: int, subset: str = "spread") -> Sequence[int]:
    """Every block of a stream, the short last one too. Over the cap, as many as fit: evenly spaced, or the `first`."""
    every = range(0, tokens - 1, block_size)
    if tokens - 1 <= max_tokens:
        return every
    count = max(1, max_tokens // block_size)
    return every[:count] if subset == "first" else [every[index * len(every) // count] for index in range(count)]


class Validator:
    """Each source gets an equal part of the cap. Their losses are averaged by weight, or else by size."""

    def __init__(
        self,
        recipe: Recipe,
        corpus: Corpus,
        tasks: Sequence[AnyTask],
        engine: Engine,
        loader: Loader,
        heartbeat: Callable[[], None],
    ) -> None:
        self.loader = loader
        self._recipe = recipe
        self._corpus = corpus
        self._engine = engine
        self._heartbeat = heartbeat
        self._streams = {s.name: s.validation for s in corpus.sources if s.validation and len(s.validation) > 1}
        weights = {s.name: s.weight for s in corpus.sources if s.name in self._streams and s.weight}
        by_size = {name: len(stream) - 1.0 for name, stream in self._streams.items()}
        self._weights = weights if len(weights) == len(self._streams) else by_size
        self._sum_device = loader.device if loader.device.type == "cuda" else "cpu"  # MPS has no float64
        self._predictor = Predictor(engine.model.model, loader.device, self._call_stock)
        self._context = trained_context(engine.model.model.config) or loader.block_size
        self._scorer = TaskScorer(tasks, corpus.tokenizer, self._context, loader.processes) if tasks else None

    def is_due(self, step: int) -> bool:
        return (every := self._recipe.eval.every_steps) is not None and step % every == 0

    def run(self) -> dict[str, Any]:
        metrics = self._losses()
        if self._scorer:
            metrics["tasks"] = self._scorer.score(self._predictor, lambda part: all_reduce(part.to(self._sum_device)))
        return metrics

    def samples(self) -> list[dict[str, str]]:
        return write_samples(self._recipe, self._corpus, self._context, self._predictor)

    def _call_stock(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        """`function(stock_model, *tensors)`. Its shapes vary, and each would be compiled, or planned by cuDNN."""
        settings, device = self._engine.spec.forward, self._engine.spec.device
        with (
            torch.compiler.set_stance("force_eager") if settings.compiled else nullcontext(),
            kernels(device, replace(settings, tuned_kernels=False)) if device.type == "cuda" else nullcontext(),
            self._engine.model.autocast(device),
        ):
            self._heartbeat()
            return self._engine.evaluate(lambda model, *inputs: function(model.model, *inputs), *tensors)

    def _losses(self) -> dict[str, Any]:
        """The `val_*` metrics, or none if nothing is held out."""
        losses, bytes_per_token, block_size = {}, {}, self.loader.block_size
        settings = self._recipe.eval
        for name, stream in self._streams.items():
            offsets = spread_offsets(
                len(stream), block_size, settings.max_tokens // len(self._streams), settings.subset
            )
            sums = []
            for batch in self.loader.once(stream, offsets):
                sums.append(self._engine.evaluate(_summed_loss, batch))
                self._heartbeat()
            [total] = sum_over_processes([math.fsum(map(float, sums))])
            losses[name] = total / sum(min(block_size, len(stream) - 1 - offset) for offset in offsets)
            bytes_per_token[name] = stream.text_bytes / (len(stream) - 1)
        if not losses:
            return {}
        loss = self._mean(losses)
        return {
            "val_loss": loss,
            "val_perplexity": math.inf if loss > 700 else math.exp(loss),
            "val_bits_per_byte": loss / math.log(2) / self._mean(bytes_per_token),
        } | ({"val_sources": losses} if len(losses) > 1 else {})

    def _mean(self, by_source: dict[str, float]) -> float:
        return sum(self._weights[name] * value for name, value in by_source.items()) / sum(self._weights.values())


def _summed_loss(model: TrainingModel, batch: Batch) -> torch.Tensor:
    return model.loss(model.hidden_states(batch.input_ids), batch.labels)
