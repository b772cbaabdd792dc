"""Validation: the loss on a fixed subset of the held-out blocks, tasks and samples. All processes take part."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from pipeline.corpus.prepared import Corpus
from pipeline.data.loader import Batch, Loader
from pipeline.data.scoring import Scoring
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.tasks import TaskScorer
from pipeline.model.forward import TrainingModel, kernels
from pipeline.model.location import trained_context
from pipeline.model.tensor_parallel import whole_output_layer
from pipeline.parallel import Engine
from pipeline.recipe import Recipe
from pipeline.runs.records import GeneratedSample, Metrics
from pipeline.runtime.devices import all_reduce, sum_over_processes
from pipeline.store.marks import IGNORED
from pipeline.store.shards import UnreadableTokens
from pipeline.tasks.loading import AnyTask
from pipeline.terminal.console import warn_once
from pipeline.training.samples import choose_prompts, write_samples


@dataclass(frozen=True)
class _SetScore:
    """Means over the tokens that were scored of one validation set."""

    loss_nats: float
    bytes_per_token: float


class Validator:
    def __init__(
        self,
        recipe: Recipe,
        corpus: Corpus,
        tasks: Sequence[AnyTask],
        engine: Engine,
        loader: Loader,
        heartbeat: Callable[[], None],
    ) -> None:
        self.loader = replace(loader, mask_documents=recipe.model.mask_documents)
        self._recipe = recipe
        self._corpus = corpus
        self._engine = engine
        self._heartbeat = heartbeat
        self._scoring = Scoring.of(corpus, recipe.eval, loader.block_size)
        self._sum_device = loader.device if loader.device.type == "cuda" else "cpu"  # MPS has no float64
        self._context = trained_context(engine.model.model.config) or loader.block_size
        self._prompts = choose_prompts(recipe, corpus, self._context)
        self._scorer = TaskScorer(tasks, corpus.tokenizer, self._context, loader.processes) if tasks else None
        if not self._scoring.shares:
            _name_unused_settings(recipe)

    def is_due(self, step: int) -> bool:
        every = self._recipe.eval.every_steps
        return every is not None and step % every == 0

    def run(self) -> Metrics:
        metrics = self._losses()
        if self._scorer:
            metrics["tasks"] = self._scorer.score(
                self._predictor, lambda part: all_reduce(self._engine.once(part).to(self._sum_device))
            )
        return metrics

    def samples(self) -> list[GeneratedSample]:
        return write_samples(self._recipe, self._corpus.tokenizer, self._prompts, self._context, self._predictor)

    @property
    def _predictor(self) -> Predictor:
        """Built on each use. It refers to this object, and that cycle would keep the model in memory after training."""
        return Predictor(self._engine.model.model, self.loader.device, self._call_stock)

    def _call_stock(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        """Call `function(stock_model, *tensors)` without compiling or cuDNN, which would prepare for each new shape."""
        settings, device = self._engine.spec.forward, self._engine.spec.device
        with (
            torch.compiler.set_stance("force_eager") if settings.compiled else nullcontext(),
            kernels(device, replace(settings, tuned_kernels=False, cudnn_attention=False))
            if device.type == "cuda"
            else nullcontext(),
        ):
            self._heartbeat()
            return self._engine.evaluate(_on_stock_model, device, function, *tensors)

    def _losses(self) -> Metrics:
        """The `val_*` metrics. There is a `val_loss` only if `data.validation` holds text out."""
        scoring = self._scoring
        if not scoring.streams:
            return {}
        scores = {name: self._score(name) for name in scoring.streams}
        losses = {name: score.loss_nats for name, score in scores.items()}
        fingerprints = Metrics(val_fingerprint=scoring.fingerprint, val_fingerprints=scoring.fingerprints)
        if not scoring.shares:  # Each set's loss stands in its place, named as trackers and reports name it.
            by_name = cast(Metrics, {f"val_loss/{name}": loss for name, loss in losses.items()})
            return by_name | Metrics(val_sources=losses) | fingerprints

        loss = scoring.mean(losses)
        metrics = Metrics(val_loss=loss, val_perplexity=math.inf if loss > 700 else math.exp(loss))
        bytes_per_token = scoring.mean({name: score.bytes_per_token for name, score in scores.items()})
        if bytes_per_token:  # special tokens stand for no text
            metrics["val_bits_per_byte"] = loss / math.log(2) / bytes_per_token
        metrics |= fingerprints
        if len(losses) > 1:
            metrics["val_sources"] = losses
        return metrics

    def _score(self, name: str) -> _SetScore:
        stream, offsets = self._scoring.streams[name], self._scoring.offsets[name]
        loader = self.loader.with_block_size(self._scoring.block_sizes[name])
        token_bytes = torch.from_numpy(self._corpus.tokenizer.token_bytes.astype("int64")).to(loader.device)
        batches, failure = loader.once(stream, offsets), None
        loss_sums, token_counts, byte_counts = [], [], []
        for _ in range(loader.passes(len(offsets))):
            try:
                batch = None if failure else next(batches)
            except UnreadableTokens as error:
                batch, failure = None, error
            # A process that can't read still makes its passes, since the others are waiting for it.
            batch = batch or Batch.blank(loader.micro_batch_size, loader.block_size, loader.device)
            loss_sums.append(
                self._engine.evaluate(_summed_loss, batch, stream.is_masked and not self._corpus.one_per_block)
            )
            is_labelled = batch.labels != IGNORED
            token_counts.append(is_labelled.sum())
            byte_counts.append((token_bytes[batch.labels.clamp(min=0)] * is_labelled).sum())
            self._heartbeat()
        # Processes that read the same blocks add to every total alike, which leaves the ratios as they are.
        nats, tokens, text_bytes, failed = sum_over_processes(
            [math.fsum(map(float, loss_sums)), sum(map(int, token_counts)), sum(map(int, byte_counts)), bool(failure)]
        )
        if failed:
            raise failure or UnreadableTokens("Another process can't read its held-out tokens.")
        if self._scoring.scores_all_of(name):
            # The store counted the text itself, which a tokenizer that normalises can't give back.
            return _SetScore(nats / tokens, stream.text_bytes / stream.labelled)
        return _SetScore(nats / tokens, text_bytes / tokens)


def _name_unused_settings(recipe: Recipe) -> None:
    """For a run that has no `val_loss`."""
    settings = {"eval.target_loss": recipe.eval.target_loss, "checkpoint.keep_best": recipe.checkpoint.keep_best}
    for key, value in settings.items():
        if value:
            warn_once(
                f"{key} has no effect: it goes by val_loss, and this run holds no text out. Set data.validation to a "
                "share, or to the files to validate on. eval.sets have no part in val_loss."
            )


def _on_stock_model(
    model: TrainingModel, device: torch.device, function: Callable[..., Any], *tensors: torch.Tensor
) -> Any:
    """Autocast begins here, inside the engine's call, since DeepSpeed turns off any that it finds."""
    whole_vocabulary = whole_output_layer(model.model, model.tensor) if model.tensor else nullcontext()
    with whole_vocabulary, model.autocast(device):
        return function(model.model, *tensors)


def _summed_loss(model: TrainingModel, batch: Batch, isolated: bool) -> torch.Tensor:
    return model.predict(batch, isolated=isolated).loss
