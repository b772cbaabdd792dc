"""A model's perplexity on documents. docs/reference/evaluation.md defines the method."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from pydantic import ValidationError
from torch.nn.functional import cross_entropy

from pipeline.errors import UserError
from pipeline.evaluation.inputs import Model, check_counts, context_size, load_together, not_finite
from pipeline.evaluation.predictor import Predictor, batches
from pipeline.evaluation.token_files import StoredIds, format_of, read_ids
from pipeline.evaluation.validation_sets import RunEvaluation, RunSets, run_of
from pipeline.evaluation.windows import Sliding, Window
from pipeline.ingest.coverage import Coverage
from pipeline.ingest.documents import read_documents
from pipeline.ingest.format_detection import Findings
from pipeline.ingest.readers import HOW_TO_SKIP
from pipeline.model.loading import LoadedModel
from pipeline.recipe import Source
from pipeline.recipe.validation_errors import explain
from pipeline.runtime.devices import joined_processes, sum_over_processes
from pipeline.runtime.processes import Processes
from pipeline.terminal.console import Progress, duration, say
from pipeline.tokenization.tokenizer import Tokenizer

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
    fingerprint: str = ""
    """Equal where the same tokens were scored in the same windows."""


def evaluate(
    model: Model,
    files: str | Path | Sequence[str | Path] | None = None,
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
    dtype: str | None = None,
) -> Evaluation | RunEvaluation:
    """Score each token of each document in `files` (paths, folders or globs) once, or else a run's validation sets.

    `block_size` is by default the context that was trained, and `stride` the block size. The other options are those
    of a recipe's source. Under a launcher, the processes share the work and each returns the whole result.
    """
    check_counts(block_size=block_size, stride=stride)
    reading = {
        "text_field": text_field,
        "split_on": split_on,
        "encoding": encoding,
        "delimiter": delimiter,
        "skip_bad_rows": skip_bad_rows,
        "format": format_of(files or (), format),
        "records": records,
        "separator": separator,
        "dtype": dtype,
    }
    if files is None:
        refuse_options_for_files(stride, reading)
        run_of(model)  # so that a model that has none is refused before it is downloaded
        with joined_processes():
            loaded = load_together(model)
            return RunSets.of(loaded, block_size).evaluate(loaded)
    documents = documents_in(files=files, **reading)
    with joined_processes():
        loaded = load_together(model)
        result = Text.read(documents, loaded, block_size, stride).evaluate(loaded)
    return replace(result, method=f"{result.method}, any broken rows skipped") if skip_bad_rows else result


def refuse_options_for_files(stride: int | None, reading: Mapping[str, object]) -> None:
    """Where there are no files. `reading` has the keys of a recipe's source."""
    given = [key for key, value in reading.items() if value and value != Source.model_fields[key].default]
    if given or stride:
        option = given[0].replace("_", "-") if given else "stride"
        raise UserError(f"--{option} is for files to measure perplexity on. Give some, or leave it out.")


@dataclass(frozen=True)
class Text:
    """Documents, tokenized and cut into windows, for any checkpoint of one model."""

    windows: list[Window]
    sliding: Sliding
    documents: int
    bytes: int
    lost_bytes: int
    words: int
    fingerprint: str

    @classmethod
    def read(
        cls, documents: Iterator[str | StoredIds], loaded: LoadedModel, block_size: int | None, stride: int | None
    ) -> Self:
        """Reads every document first, so that a broken row at the end isn't found after an hour of scoring."""
        tokenizer, block_size = loaded.tokenizer, context_size(loaded, block_size)
        sliding, windows = Sliding(block_size, stride or block_size), list[Window]()
        document_count = byte_count = word_count = 0
        coverage, findings = Coverage(tokenizer), Findings()
        fingerprint = xxhash.xxh3_64(f"{sliding.block_size} {sliding.stride}".encode())
        for text, ids in _tokenized(documents, tokenizer):
            windows += sliding.windows(ids)
            coverage.examine([text.encode()], [ids[1:]], findings)
            fingerprint.update(ids.data)
            document_count += 1
            byte_count += len(text.encode())
            word_count += sum(1 for _ in _WORD.finditer(text))
        if not windows:
            raise UserError(f"The tokenizer of {loaded.description} finds no tokens in this text. Give other files.")
        for warning in findings.text_warnings():
            say(f"warning: {warning}")
        # Sorted, so that a batch needs little padding and each process gets the same mix of lengths.
        windows.sort(key=lambda window: len(window.tokens), reverse=True)
        lost_bytes = findings["lost"].size
        return cls(windows, sliding, document_count, byte_count, lost_bytes, word_count, fingerprint.hexdigest())

    def evaluate(self, loaded: LoadedModel) -> Evaluation:
        processes, sliding, lost = Processes.from_launcher(), self.sliding, self.lost_bytes
        with joined_processes():
            nats, tokens = sum_over_processes(_score(loaded, self.windows[processes.rank :: processes.count]))
        if not math.isfinite(nats):
            raise not_finite(loaded)
        return Evaluation(
            loss=nats / tokens,
            perplexity=_perplexity(nats, tokens),
            bits_per_byte=nats / (self.bytes - lost) / math.log(2) if 2 * lost <= self.bytes else None,
            word_perplexity=_perplexity(nats, self.words) if 100 * lost <= self.bytes else None,
            tokens=int(tokens),
            documents=self.documents,
            bytes=self.bytes,
            words=self.words,
            model=loaded.description,
            block_size=sliding.block_size,
            stride=sliding.stride,
            method=(
                f"each document on its own after the start token (id {loaded.tokenizer.start_id}), each token scored "
                f"once, block size {sliding.block_size}, stride {sliding.stride}, fp32"
                f"{f', {lost:,} bytes lost by the tokenizer' if lost else ''}"
            ),
            lost_bytes=lost,
            fingerprint=self.fingerprint,
        )


def _tokenized(documents: Iterator[str | StoredIds], tokenizer: Tokenizer) -> Iterator[tuple[str, np.ndarray]]:
    """Each document's text, and its ids after the start token."""
    start = [tokenizer.start_id]
    for document in documents:
        if isinstance(document, str):
            yield document, np.fromiter(chain(start, chain.from_iterable(tokenizer.encode_chunks(document))), np.int32)
            continue
        with _advice_as_options():
            for ids in document.documents(tokenizer):
                yield tokenizer.decode(ids.tolist()), np.append(start, ids).astype(np.int32)


def documents_in(**settings: object) -> Iterator[str | StoredIds]:
    """Reads the first document at once, so that a wrong path or field is reported before a model is downloaded."""
    if settings.get("dtype") and settings.get("format") != "tokens":
        raise UserError("--dtype is for files of ids. Add --format tokens, or leave it out.")
    try:
        source = Source.model_validate(settings)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    documents = _read(source)
    first = next(documents, None)
    if first is None:
        raise UserError(f"There is no text in {', '.join(source.files or ())}. Give files that hold some.")
    return chain([first], documents)


def _read(source: Source) -> Iterator[str | StoredIds]:
    with _advice_as_options():
        yield from read_ids(source) if source.format == "tokens" else read_documents(source)


@contextmanager
def _advice_as_options() -> Iterator[None]:
    """The readers' advice is for a recipe."""
    try:
        yield
    except UserError as error:
        message = str(error).replace(HOW_TO_SKIP, "To skip such rows, add --skip-bad-rows.")
        raise UserError(message.replace("format: tokens", "--format tokens")) from None


def _score(loaded: LoadedModel, windows: list[Window]) -> list[float]:
    """The total loss in nats, and the number of tokens that it is over."""
    predictor = Predictor(loaded.model)
    nats, tokens, done, started = 0.0, 0, 0, time.monotonic()
    work = sum(len(window.tokens) for window in windows)
    with Progress(work) as progress:
        for batch in batches(windows, lambda window: len(window.tokens) - 1, predictor.pass_tokens):
            # Summed at once: small tensors kept between slices would stop glibc from reusing the slices' memory.
            for logits, targets in predictor.scored_logits(batch):
                nats += cross_entropy(logits, targets, reduction="none").cpu().double().sum().item()
                tokens += len(targets)
            done += sum(len(window.tokens) for window in batch)
            left = duration((time.monotonic() - started) * (work - done) / done)
            progress.update(done, f"scored {done / work:.0%}, {left} left")
    return [nats, tokens]


def _perplexity(nats: float, count: float) -> float | None:
    try:
        return math.exp(nats / count)
    except (OverflowError, ZeroDivisionError):
        return None
