"""A model's perplexity on documents. docs/evaluation.md defines the method."""

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from torch.nn.functional import cross_entropy

from pipeline.console import Progress, duration, say
from pipeline.devices import joined_processes, sum_over_processes
from pipeline.errors import UserError
from pipeline.evaluation.inputs import Model, check_counts, context_size, load, not_finite
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.windows import Sliding, Window
from pipeline.ingest.coverage import Coverage
from pipeline.ingest.documents import read_documents
from pipeline.ingest.readers import HOW_TO_SKIP
from pipeline.ingest.screening import Findings
from pipeline.model.loading import LoadedModel
from pipeline.processes import Processes
from pipeline.recipe import Source
from pipeline.recipe.mistakes import explain

# A CPU is fastest while a batch's activations stay in its caches. An accelerator needs more to be kept busy.
_BATCH_TOKENS_ON_CPU = 1024
_BATCH_TOKENS_ON_ACCELERATOR = 8192

_WORD = re.compile(r"\S+")


@dataclass(frozen=True)
class Evaluation:
    loss: float
    """Nats per token."""
    perplexity: float | None
    bits_per_byte: float | None
    """Over the bytes that the tokenizer keeps. None if it loses most of them."""
    word_perplexity: float | None
    """None if there are no words, if over 1% of the text is lost, or if it is too large for a float."""
    tokens: int
    documents: int
    bytes: int
    words: int
    model: str
    block_size: int
    stride: int
    method: str
    lost_bytes: int = 0
    """Of `bytes`, those that the tokenizer dropped or made into unknown tokens."""


def evaluate(
    model: Model,
    files: str | Path | Sequence[str | Path],
    *,
    block_size: int | None = None,
    stride: int | None = None,
    text_field: str = "text",
    split_on: str = "file",
    encoding: str = "utf-8",
    delimiter: str | None = None,
    skip_bad_rows: bool = False,
    format: str | None = None,
    records: str | None = None,
    separator: str | None = None,
) -> Evaluation:
    """Score each token of each document in `files` (paths, folders or globs) once.

    `block_size` is by default the model's context, and `stride` the block size. The other options are those of a
    recipe's source. Under a launcher, the processes share the work and each returns the whole result.
    """
    check_counts(block_size=block_size, stride=stride)
    documents = _documents(
        files=files,
        text_field=text_field,
        split_on=split_on,
        encoding=encoding,
        delimiter=delimiter,
        skip_bad_rows=skip_bad_rows,
        format=format,
        records=records,
        separator=separator,
    )
    loaded = load(model)
    block_size = context_size(loaded, block_size)
    sliding = Sliding(block_size, stride or block_size)

    # Everything is read first, so that a broken row at the end doesn't come to light after an hour of scoring.
    windows: list[Window] = []
    document_count = byte_count = word_count = 0
    coverage, findings = Coverage(loaded.tokenizer), Findings()
    for text in documents:
        ids = np.fromiter(chain([loaded.start_id], chain.from_iterable(loaded.tokenizer.encode_chunks(text))), np.int32)
        windows += sliding.windows(ids)
        coverage.examine([text.encode()], [ids[1:]], findings)
        document_count += 1
        byte_count += len(text.encode())
        word_count += sum(1 for _ in _WORD.finditer(text))
    if not windows:
        raise UserError(f"The tokenizer of {loaded.description} finds no tokens in this text. Give other files.")
    lost_bytes = findings["lost"].size
    for warning in findings.text_warnings():
        say(f"warning: {warning}")

    # Sorted, so that a batch needs little padding and each process gets the same mix of lengths.
    windows.sort(key=lambda window: len(window.tokens), reverse=True)
    processes = Processes.from_launcher()
    with joined_processes():
        nats, tokens = sum_over_processes(_score(loaded, windows[processes.rank :: processes.count]))
    if not math.isfinite(nats):
        raise not_finite(loaded)

    return Evaluation(
        loss=nats / tokens,
        perplexity=_perplexity(nats, tokens),
        bits_per_byte=nats / (byte_count - lost_bytes) / math.log(2) if 2 * lost_bytes <= byte_count else None,
        word_perplexity=_perplexity(nats, word_count) if 100 * lost_bytes <= byte_count else None,
        tokens=int(tokens),
        documents=document_count,
        bytes=byte_count,
        words=word_count,
        model=loaded.description,
        block_size=sliding.block_size,
        stride=sliding.stride,
        method=(
            f"each document on its own after the start token (id {loaded.start_id}), each token scored once, "
            f"block size {sliding.block_size}, stride {sliding.stride}, fp32"
            f"{', any broken rows skipped' if skip_bad_rows else ''}"
            f"{f', {lost_bytes:,} bytes lost by the tokenizer' if lost_bytes else ''}"
        ),
        lost_bytes=lost_bytes,
    )


def _documents(**settings: object) -> Iterator[str]:
    """Reads the first document at once, so that a wrong path or field is reported before a model is downloaded."""
    try:
        source = Source.model_validate(settings)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    documents = _read(source)
    if (first := next(documents, None)) is None:
        raise UserError(f"There is no text in {', '.join(source.files or ())}. Give files that hold some.")
    return chain([first], documents)


def _read(source: Source) -> Iterator[str]:
    try:
        yield from read_documents(source)
    except UserError as error:  # the readers' advice is for a recipe
        raise UserError(str(error).replace(HOW_TO_SKIP, "To skip such rows, add --skip-bad-rows.")) from None


def _score(loaded: LoadedModel, windows: list[Window]) -> list[float]:
    """The total loss in nats, and the number of tokens that it is over."""
    predictor = Predictor(loaded.model)
    on_cpu = loaded.model.device.type == "cpu"
    nats, tokens, done, started = 0.0, 0, 0, time.monotonic()
    work = sum(len(window.tokens) for window in windows)
    with Progress(work) as progress:
        for batch in _batches(windows, _BATCH_TOKENS_ON_CPU if on_cpu else _BATCH_TOKENS_ON_ACCELERATOR):
            # Summed at once: small tensors kept between slices would stop glibc from reusing the slices' memory.
            for logits, targets in predictor.scored_logits(batch):
                nats += cross_entropy(logits, targets, reduction="none").cpu().double().sum().item()
                tokens += len(targets)
            done += sum(len(window.tokens) for window in batch)
            left = duration((time.monotonic() - started) * (work - done) / done)
            progress.update(done, f"scored {done / work:.0%}, {left} left")
    return [nats, tokens]


def _batches(longest_first: list[Window], batch_tokens: int) -> Iterator[list[Window]]:
    start = 0
    while start < len(longest_first):
        count = max(1, batch_tokens // (len(longest_first[start].tokens) - 1))
        yield longest_first[start : start + count]
        start += count


def _perplexity(nats: float, count: float) -> float | None:
    try:
        return math.exp(nats / count)
    except (OverflowError, ZeroDivisionError):
        return None
