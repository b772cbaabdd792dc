"""A model's scores on tasks, by lm-evaluation-harness's method. docs/reference/tasks.md defines it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.errors import UserError
from pipeline.evaluation.answering import OnProgress, Sum, write_answers
from pipeline.evaluation.chats import task_prompts
from pipeline.evaluation.inputs import Model, check_counts, context_size, load_together, not_finite
from pipeline.evaluation.likelihood import LikelihoodRequest, Likelihoods
from pipeline.evaluation.metrics import Response, Scores, file_scores, harness_scores
from pipeline.evaluation.predictor import Predictor
from pipeline.evaluation.windows import Sliding
from pipeline.model.loading import LoadedModel
from pipeline.recipe.schema import TaskChoice
from pipeline.runtime.devices import joined_processes, sum_over_processes
from pipeline.runtime.processes import Processes
from pipeline.tasks.files import ChatPrompt, Likelihood, Task
from pipeline.tasks.harness import GenerationRequest, Rolling
from pipeline.tasks.loading import AnyTask, load_tasks
from pipeline.terminal.console import Progress
from pipeline.tokenization.encoder import Encoder, try_engines
from pipeline.tokenization.tokenizer import Tokenizer

_CHARACTERS_WORTH_AN_ENGINE = 1_500_000

TaskNames = str | Path | Sequence[str | Path]


@dataclass(frozen=True)
class TaskEvaluation:
    tasks: Scores
    model: str
    block_size: int


class TaskScorer:
    """Tokenizes tasks once, and scores them as often as asked. Every process builds one from the same tasks.

    `block_size` is the most tokens that the model is given.
    """

    def __init__(self, tasks: Sequence[AnyTask], tokenizer: Tokenizer, block_size: int, processes: Processes) -> None:
        self._tasks = [(task, list[Any](task.requests)) for task in tasks]
        self._tokenizer, self.block_size, self._processes = tokenizer, block_size, processes
        asked = [request for _, requests in self._tasks for request in requests]
        self._generations = [request for request in asked if isinstance(request, GenerationRequest)]
        self._scored = list(dict.fromkeys(request for request in asked if not isinstance(request, GenerationRequest)))
        self._parts = _encode(self._scored, tokenizer, block_size)
        self._layouts: dict[bool, Likelihoods] = {}

    @classmethod
    def of(
        cls, loaded: LoadedModel, tasks: Sequence[AnyTask], block_size: int | None = None, chat: bool = False
    ) -> "TaskScorer":
        """A scorer for a model that each of the launcher's processes holds whole.

        With `chat`, the tasks were read through its template, so their text spells special tokens.
        """
        tokenizer = loaded.tokenizer.parsing_special_tokens if chat else loaded.tokenizer
        return cls(tasks, tokenizer, context_size(loaded, block_size), Processes.from_launcher())

    def score(self, predictor: Predictor, sum_over_ranks: Sum = lambda tensor: tensor) -> Scores:
        """Every process gets all the scores. Those of a task on which the model predicts NaN are NaN.

        The model should be in eval mode. `sum_over_ranks` is given float64 tensors on the CPU.
        """
        return self.summarize(self.respond(predictor, sum_over_ranks))

    def evaluate(self, loaded: LoadedModel) -> TaskEvaluation:
        """Score a loaded model, with a progress bar. A group's subtasks are listed too."""
        with joined_processes(), Progress(1) as progress:
            responses = self.respond(
                Predictor(loaded.model),
                lambda part: part.new_tensor(sum_over_processes(part.flatten().tolist())).view_as(part),
                lambda done: progress.update(done, f"scored {done:.0%}"),
            )
        if not all(map(_are_finite, responses)):
            raise not_finite(loaded)
        return TaskEvaluation(self.summarize(responses, with_subtasks=True), loaded.description, self.block_size)

    def respond(
        self,
        predictor: Predictor,
        sum_over_ranks: Sum = lambda tensor: tensor,
        on_progress: OnProgress = lambda _: None,
    ) -> list[list[Response]]:
        """For each task, the response to each of its requests."""
        # All must lay out the same passes, whatever their rounding made of the probe.
        masks = not sum_over_ranks(torch.tensor([not predictor.obeys_masks], dtype=torch.float64)).item()
        if masks not in self._layouts:
            parts = [part for parts in self._parts for part in parts]
            tree_tokens = predictor.window_tokens if masks else 0
            self._layouts[masks] = Likelihoods(
                parts, self.block_size, tree_tokens, predictor.pass_tokens, self._processes, predictor.unscaled_tokens
            )
        weight = 0.1 if self._generations else 1.0  # of the progress: writing takes far longer
        totals = self._layouts[masks].run(predictor, lambda done: on_progress(weight * done))
        remaining = iter(sum_over_ranks(totals).tolist())
        known: dict[Any, Response] = {}
        for request, parts in zip(self._scored, self._parts, strict=True):
            found = list(islice(remaining, len(parts)))
            total = sum(log_likelihood for log_likelihood, _ in found)
            known[request] = total if isinstance(request, Rolling) else (total, not found[0][1])
        texts = iter(
            write_answers(
                self._generations,
                self._tokenizer,
                predictor,
                self.block_size,
                masks,
                self._processes,
                sum_over_ranks,
                lambda done: on_progress(weight + (1 - weight) * done),
            )
        )
        return [
            [next(texts) if isinstance(r, GenerationRequest) else known[r] for r in requests]
            for _, requests in self._tasks
        ]

    def summarize(self, responses: list[list[Response]], with_subtasks: bool = False) -> Scores:
        scores: Scores = {}
        for (task, _), given in zip(self._tasks, responses, strict=True):
            found = file_scores(task, given) if isinstance(task, Task) else harness_scores(task, given, with_subtasks)
            if not _are_finite(given):
                found = {
                    name: {key: math.nan if isinstance(value, float) else value for key, value in each.items()}
                    for name, each in found.items()
                }
            scores |= found
        return scores


def evaluate_tasks(
    model: Model,
    tasks: TaskNames,
    *,
    limit: int | None = None,
    block_size: int | None = None,
    shots: int | None = None,
    chat: bool = False,
) -> TaskEvaluation:
    """Score `tasks`, which are names or files. Under a launcher, the processes share the examples.

    With `chat`, each question is a user's message, and each solved example is an earlier turn.
    """
    check_counts(block_size=block_size)
    read = [] if chat else read_tasks(tasks, limit, shots)  # A mistake in them should show before a model is loaded.
    with joined_processes():
        loaded = load_together(model)
        read = read_tasks(tasks, limit, shots, task_prompts(loaded)) if chat else read
        return TaskScorer.of(loaded, read, block_size, chat).evaluate(loaded)


def read_tasks(tasks: TaskNames, limit: int | None, shots: int | None, chat: ChatPrompt | None = None) -> list[AnyTask]:
    check_counts(limit=limit)
    if shots is not None and shots < 0:
        raise UserError(f"--shots should be 0 or more, not {shots}.")
    names = [tasks] if isinstance(tasks, str | Path) else tasks
    return load_tasks([TaskChoice(task=str(name), shots=shots) for name in names], limit=limit, chat=chat)


def _encode(
    requests: list[Likelihood | Rolling], tokenizer: Tokenizer, block_size: int
) -> list[list[LikelihoodRequest]]:
    """A continuation's tokens are those of the whole text that come after as many as the context has by itself.

    White space at the context's end belongs to the continuation, as it does in a tokenizer's words.
    """
    pairs = [("", r.text) if isinstance(r, Rolling) else (r.context, r.continuation) for r in requests]
    texts = sorted({text for context, rest in pairs for text in (context.rstrip(), context + rest)})
    ids = dict(zip(texts, _token_ids(texts, tokenizer), strict=True))

    def parts(request: Likelihood | Rolling, context: str, rest: str) -> Iterator[LikelihoodRequest]:
        before = ids[context.rstrip()]
        after = ids[context + rest][len(before) :]
        if isinstance(request, Rolling):
            for window in Sliding(block_size, block_size).windows(np.array([tokenizer.start_id, *after])):
                yield LikelihoodRequest(
                    window.tokens[: -window.scored].tolist(), window.tokens[-window.scored :].tolist()
                )
        elif after:
            yield LikelihoodRequest(tokenizer.as_prompt(before), after)
        else:
            raise UserError(f"The model's tokenizer finds no tokens in the answer {rest!r} to {context[-60:]!r}.")

    return [list(parts(request, *pair)) for request, pair in zip(requests, pairs, strict=True)]


def _token_ids(texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """By the engine that `prepare` would choose, if there is enough text to repay loading it."""
    if sum(map(len, texts)) < _CHARACTERS_WORTH_AN_ENGINE:
        return tokenizer.encode_batch(texts)
    engine = try_engines(tokenizer, texts[:: 1 + len(texts) // 200]).engine
    return [ids.tolist() for ids in Encoder(tokenizer, engine, threads=1).encode([text.encode() for text in texts])]


def _are_finite(responses: list[Response]) -> bool:
    return all(np.isfinite(response).all() for response in responses if not isinstance(response, str))
