"""`eval RUN`: a run's own validation sets, scored in the blocks in which it validated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.loader import Batch, Loader
from pipeline.data.scoring import Scoring
from pipeline.errors import UserError
from pipeline.evaluation.inputs import Model, context_size, not_finite
from pipeline.evaluation.predictor import Predictor, batches
from pipeline.model.loading import LoadedModel
from pipeline.model.location import locate
from pipeline.runs.folder import RunFolder
from pipeline.runs.lineage import prepare_corpus
from pipeline.runs.stored_recipe import stored_recipe
from pipeline.runtime.devices import joined_processes, sum_over_processes
from pipeline.runtime.processes import Processes
from pipeline.store.marks import IGNORED
from pipeline.terminal.console import Progress

_BLOCKS_AT_A_TIME = 32


@dataclass(frozen=True)
class SetEvaluation:
    loss: float
    """Nats per token."""
    perplexity: float | None
    bits_per_byte: float | None
    tokens: int
    fingerprint: str


@dataclass(frozen=True)
class RunEvaluation:
    loss: float | None
    """As `val_loss`: a weighted mean of the sets that `data.validation` gives. None if there are only others."""
    perplexity: float | None
    bits_per_byte: float | None
    tokens: int
    """Of the sets that are part of `loss`."""
    sets: dict[str, SetEvaluation]
    model: str
    block_size: int


class _Document(NamedTuple):
    """As much of it as is in one block."""

    input_ids: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class RunSets:
    """For any checkpoint of one run."""

    scoring: Scoring
    loader: Loader

    @classmethod
    def of(cls, loaded: LoadedModel, block_size: int | None = None) -> Self:
        run = run_of(loaded)
        recipe = stored_recipe(run)
        block_size = context_size(loaded, block_size or recipe.data.block_size)
        corpus, record = prepare_corpus(recipe), run.read_record()
        validated_on = (record["corpus"] or {}).get("streams") if record else None
        if validated_on is not None and set(validated_on) != set(corpus.record()["streams"]):
            cause = f" ({', '.join(corpus.changed_files)})" if corpus.changed_files else ""
            raise UserError(
                f"The files of {run.path} no longer give the text that it was validated on{cause}. Put them back as "
                "they were, or give files to measure perplexity on."
            )
        if not corpus.sets:
            raise UserError(f"{run.path} held no text out. Give files to measure perplexity on, or --task.")
        processes, mask_documents = Processes.from_launcher(), recipe.model.mask_documents
        loader = Loader(block_size, _BLOCKS_AT_A_TIME, processes, torch.device("cpu"), mask_documents)
        return cls(Scoring.of(corpus, recipe.eval, block_size), loader)

    def evaluate(self, loaded: LoadedModel) -> RunEvaluation:
        scoring, sets, bytes_per_token = self.scoring, {}, {}
        for name, stream in scoring.streams.items():
            with joined_processes():
                nats, tokens, text_bytes = sum_over_processes(self._score(loaded, name))
            if not math.isfinite(nats):
                raise not_finite(loaded)
            is_whole = scoring.scores_all_of(name)
            bytes_per_token[name] = stream.text_bytes / stream.labelled if is_whole else text_bytes / tokens
            figures = _figures(nats / tokens, bytes_per_token[name])
            sets[name] = SetEvaluation(*figures, int(tokens), scoring.fingerprints[name])
        loss = scoring.mean({name: each.loss for name, each in sets.items()})
        tokens, block_size = sum(sets[name].tokens for name in scoring.shares), self.loader.block_size
        if not scoring.shares:
            return RunEvaluation(None, None, None, tokens, sets, loaded.description, block_size)
        return RunEvaluation(
            *_figures(loss, scoring.mean(bytes_per_token)), tokens, sets, loaded.description, block_size
        )

    def _score(self, loaded: LoadedModel, name: str) -> list[float]:
        """This process's total loss in nats, and the tokens and bytes that it is over."""
        loader, offsets = self.loader.with_block_size(self.scoring.block_sizes[name]), self.scoring.offsets[name]
        predictor, passes = Predictor(loaded.model), loader.passes(len(offsets))
        nats, tokens, text_bytes = 0.0, 0, 0
        with Progress(passes) as progress:
            for done, batch in enumerate(loader.once(self.scoring.streams[name], offsets), 1):
                labels = batch.labels[batch.labels != IGNORED].numpy()
                nats += summed_loss(predictor, batch)
                tokens += len(labels)
                text_bytes += int(loaded.tokenizer.token_bytes[labels].sum())
                progress.update(done, f"{name}: scored {done / passes:.0%}")
        return [nats, tokens, text_bytes]


def run_of(model: Model) -> RunFolder:
    location = model.location if isinstance(model, LoadedModel) else locate(model, verify=False)
    if location is None or location.run is None:
        raise UserError(
            f"{location.description if location else 'This model'} is not a run, so it has no validation sets. Give "
            "either files to measure perplexity on, or --task and the tasks to score."
        )
    return location.run


def summed_loss(predictor: Predictor, batch: Batch) -> float:
    """In nats, over a loader's batch. Wherever its positions start again, what follows is read alone."""
    documents = sorted(_documents(batch), key=lambda document: len(document.labels), reverse=True)
    nats = 0.0
    for group in batches(documents, lambda document: len(document.labels), predictor.pass_tokens):
        input_ids = pad_sequence([document.input_ids for document in group], batch_first=True)
        labels = pad_sequence([document.labels for document in group], True, padding_value=IGNORED).flatten()
        places = (labels != IGNORED).nonzero()[:, 0]
        left = labels[places].to(predictor.device)
        inputs = predictor.padded_inputs(input_ids, [len(document.input_ids) for document in group])
        for logits in predictor.logits(inputs, places):
            nats += cross_entropy(logits, left[: len(logits)], reduction="none").cpu().double().sum().item()
            left = left[len(logits) :]
    return nats


def _documents(batch: Batch) -> Iterator[_Document]:
    """Those that have a label."""
    starts: list[int] = (batch.positions.flatten() == 0).nonzero()[1:, 0].tolist()
    input_ids, labels = (tensor.flatten().tensor_split(starts) for tensor in (batch.input_ids, batch.labels))
    return (each for each in map(_Document, input_ids, labels) if (each.labels != IGNORED).any())


def _figures(loss: float, bytes_per_token: float) -> tuple[float, float | None, float | None]:
    """The loss, the perplexity and bits per byte. Special tokens stand for no bytes."""
    perplexity = math.exp(loss) if loss < 700 else None
    return loss, perplexity, loss / math.log(2) / bytes_per_token if bytes_per_token else None
