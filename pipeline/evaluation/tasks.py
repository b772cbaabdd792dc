"""A model's zero-shot scores, by lm-evaluation-harness's method. docs/evaluation.md defines it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.console import Progress
from pipeline.devices import joined_processes, sum_over_processes
from pipeline.errors import UserError
from pipeline.evaluation.inputs import Model, always_has_start_token, check_counts, context_size, load, not_finite
from pipeline.evaluation.likelihood import Call, Likelihoods, Request
from pipeline.ingest.preparation.encoder import Encoder, try_engines
from pipeline.ingest.tasks import Example, Task, load_tasks
from pipeline.ingest.tokenizer import Tokenizer
from pipeline.model.loading import LoadedModel
from pipeline.processes import Processes

_CHARACTERS_WORTH_AN_ENGINE = 1_500_000

Scores = dict[str, dict[str, Any]]
"""By task: `examples`, `acc` and its `stderr`, and `acc_norm` or `perplexity` with a `_stderr` of its own."""


@dataclass(frozen=True)
class TaskEvaluation:
    tasks: Scores
    model: str
    block_size: int


class TaskScorer:
    """Tokenizes tasks once, and scores them as often as asked. Every process builds one from the same tasks.

    `config` is the model's own, and `block_size` the most tokens that it is given. `start_id` stands in for an empty
    context, and with `always_start` it goes before every context.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        tokenizer: Tokenizer,
        config: Any,
        *,
        block_size: int,
        device: torch.device,
        rank: int = 0,
        world_size: int = 1,
        start_id: int | None = None,
        always_start: bool = False,
    ) -> None:
        self._tasks = tasks
        start = tokenizer.start_id if start_id is None else start_id
        examples = [requests for task in tasks for requests in _encode(task, tokenizer, start, always_start)]
        self._likelihoods = Likelihoods(examples, config, block_size, device, rank, world_size)
        self.passes = self._likelihoods.passes
        """How many times scoring uses `call`: the same in every process."""

    @classmethod
    def of(cls, loaded: LoadedModel, tasks: Sequence[Task], block_size: int | None = None) -> "TaskScorer":
        """For a whole model in each of the launcher's processes."""
        processes = Processes.from_launcher()
        return cls(
            tasks,
            loaded.tokenizer,
            loaded.model.config,
            block_size=context_size(loaded, block_size),
            device=loaded.model.device,
            rank=processes.rank,
            world_size=processes.count,
            start_id=loaded.start_id,
            always_start=always_has_start_token(loaded),
        )

    def score(
        self,
        call: Call,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor,
        on_pass: Callable[[], object] = lambda: None,
    ) -> Scores:
        """Every process gets all the scores. Those of a task on which the model predicts NaN are NaN.

        The model should be in eval mode. `sum_over_ranks` is used once, on a float64 tensor on the CPU.
        """
        return self.summarize(self.by_example(call, sum_over_ranks, on_pass))

    def summarize(self, results: dict[str, list[np.ndarray]]) -> Scores:
        return {task.name: _scores(task, results[task.name]) for task in self._tasks}

    def by_example(
        self,
        call: Call,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor,
        on_pass: Callable[[], object] = lambda: None,
    ) -> dict[str, list[np.ndarray]]:
        """For each example, [choices, 2]: the log-likelihood, and how many tokens were not the likeliest."""
        totals = sum_over_ranks(self._likelihoods.run(call, on_pass)).cpu().numpy()
        sizes = [len(example.pairs) for task in self._tasks for example in task.examples]
        parts = iter(np.split(totals, np.cumsum(sizes)))
        return {task.name: [next(parts) for _ in task.examples] for task in self._tasks}


def evaluate_tasks(
    model: Model, tasks: str | Path | Sequence[str | Path], *, limit: int | None = None, block_size: int | None = None
) -> TaskEvaluation:
    """Score `tasks`, which are names or files. Under a launcher, the processes share the examples."""
    check_counts(limit=limit, block_size=block_size)
    read = load_tasks(map(str, [tasks] if isinstance(tasks, str | Path) else tasks), limit=limit)
    loaded = load(model)
    scorer, passes = TaskScorer.of(loaded, read, block_size), count(1)
    with joined_processes(), Progress(scorer.passes) as progress:
        scores = scorer.score(
            lambda function, *tensors: function(loaded.model, *tensors),
            lambda part: part.new_tensor(sum_over_processes(part.flatten().tolist())).view_as(part),
            lambda: progress.update(done := next(passes), f"scored {done / scorer.passes:.0%}"),
        )
    if any(math.isnan(task["acc"]) for task in scores.values()):
        raise not_finite(loaded)
    return TaskEvaluation(scores, loaded.description, context_size(loaded, block_size))


def _encode(task: Task, tokenizer: Tokenizer, start_id: int, always_start: bool) -> Iterator[list[Request]]:
    """The continuation's tokens are those of the whole text that come after as many as the context has by itself.

    White space at the context's end belongs to the continuation, as it does in a tokenizer's words.
    """
    pairs = [pair for example in task.examples for pair in example.pairs]
    texts = sorted({text for context, choice in pairs for text in (context.rstrip(), f"{context} {choice}")})
    ids = dict(zip(texts, _token_ids(texts, tokenizer), strict=True))
    for number, example in enumerate(task.examples, 1):
        requests = []
        for context, choice in example.pairs:
            before = ids[context.rstrip()]
            if not (after := ids[f"{context} {choice}"][len(before) :]):
                raise UserError(f"{task.name}, example {number}: the model's tokenizer finds no tokens in {choice!r}.")
            requests.append(Request([start_id, *before] if always_start or not before else before, after))
        yield requests


def _token_ids(texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """By the engine that `prepare` would choose, if there is enough text to repay loading it."""
    if sum(map(len, texts)) < _CHARACTERS_WORTH_AN_ENGINE:
        return tokenizer.encode_batch(texts)
    engine = try_engines(tokenizer, texts[:: 1 + len(texts) // 200]).engine
    return [ids.tolist() for ids in Encoder(tokenizer, engine, threads=1).encode([text.encode() for text in texts])]


def _scores(task: Task, results: list[np.ndarray]) -> dict[str, Any]:
    scores: dict[str, Any] = {"examples": len(results)}
    values = np.array([_judge(task, *pair) for pair in zip(task.examples, results, strict=True)])
    if not all(np.isfinite(result).all() for result in results):
        values[:] = np.nan
    for metric, column in zip(task.metrics, values.T, strict=True):
        mean = float(column.mean())
        error = float(column.std(ddof=1)) / math.sqrt(len(column)) if len(column) > 1 else None
        if metric == "perplexity":  # its error is to first order, where the harness draws a bootstrap
            mean = math.exp(min(mean, 700))
            error = error and error * mean
        scores |= {metric: mean, "stderr" if metric == "acc" else f"{metric}_stderr": error}
    return scores


def _judge(task: Task, example: Example, result: np.ndarray) -> list[float]:
    """What the example adds to each of the task's metrics. For perplexity, that is its loss."""
    log_likelihoods, misses = result.T
    if "perplexity" in task.metrics:
        return [misses[0] == 0, -log_likelihoods[0]]
    with np.errstate(divide="ignore", invalid="ignore"):
        by_character = log_likelihoods / [len(choice) for _, choice in example.pairs]
    right = {"acc": log_likelihoods.argmax() == example.answer, "acc_norm": by_character.argmax() == example.answer}
    return [float(right[metric]) for metric in task.metrics]
