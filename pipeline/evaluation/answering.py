"""Answers to the questions of tasks that generate, written in batches that the processes share."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor

from pipeline.evaluation.generation import TokenSampler
from pipeline.evaluation.predictor import Predictor, batches
from pipeline.model.end_tokens import every_end_id
from pipeline.runtime.processes import Processes
from pipeline.tasks.harness import GenerationRequest
from pipeline.tokenization.tokenizer import Tokenizer

_PASSES_IN_A_CACHE = 4  # A batch's keys and values are those of as many tokens as this many passes have.

Sum = Callable[[Tensor], Tensor]
OnProgress = Callable[[float], object]


@dataclass
class _Answer:
    number: int
    settings: GenerationRequest
    """The request without its context, so that it is equal for answers that can share a batch."""
    prompt: list[int]
    ids: list[int] = field(default_factory=list)
    is_done: bool = False

    def add(self, token: int, tokenizer: Tokenizer, end_ids: Collection[int]) -> None:
        self.is_done |= token in end_ids
        if not self.is_done:
            self.ids.append(token)
            text = tokenizer.decode(self.ids)
            is_full = len(self.ids) == self.settings.max_new_tokens
            self.is_done = is_full or any(stop in text for stop in self.settings.until)


def write_answers(
    requests: Sequence[GenerationRequest],
    tokenizer: Tokenizer,
    predictor: Predictor,
    context_tokens: int,
    pads: bool,
    processes: Processes,
    sum_over_ranks: Sum,
    on_progress: OnProgress,
) -> list[str]:
    """The answer to each request, in every process. Without `pads`, each batch has prompts of one length."""
    if not requests:
        return []
    answers = sorted(
        _empty_answers(requests, tokenizer, context_tokens), key=lambda a: (repr(a.settings), -len(a.prompt))
    )
    end_ids = every_end_id(predictor.generation, tokenizer)
    tokens_at_once = _PASSES_IN_A_CACHE * predictor.pass_tokens
    every = [
        batch
        for _, alike in groupby(answers, lambda answer: (answer.settings, pads or len(answer.prompt)))
        for batch in batches(list(alike), lambda a: len(a.prompt) + a.settings.max_new_tokens, tokens_at_once)
    ]
    written = torch.zeros(len(answers), max(answer.settings.max_new_tokens for answer in answers), dtype=torch.float64)
    for start in range(0, len(every), processes.count):
        # A sharded model communicates in every pass, so all go on until all are done, even with nothing to write.
        mine = start + processes.rank
        batch = every[mine] if mine < len(every) else [replace(answers[-1], ids=[], is_done=True)]
        sampler = TokenSampler(batch[0].settings.temperature, batch[0].settings.top_k, batch[0].settings.top_p)
        choose = sampler.chooser([answer.number for answer in batch], tokenizer.vocab_size)
        for tokens in predictor.write([answer.prompt for answer in batch], choose, context_tokens):
            for answer, token in zip(batch, tokens, strict=True):
                answer.add(token, tokenizer, end_ids)
            if not sum_over_ranks(written.new_tensor([sum(not answer.is_done for answer in batch)])).item():
                break
        for answer in batch:
            written[answer.number, : len(answer.ids)] = torch.tensor(answer.ids) + 1  # so that 0 is no token
        on_progress(min(1, (start + processes.count) / len(every)))

    rows = [[token - 1 for token in row if token] for row in sum_over_ranks(written).long().tolist()]
    return [
        text[: min((text.index(stop) for stop in request.until if stop in text), default=None)]
        for text, request in zip(tokenizer.backend.decode_batch(rows), requests, strict=True)
    ]


def _empty_answers(
    requests: Sequence[GenerationRequest], tokenizer: Tokenizer, context_tokens: int
) -> Iterator[_Answer]:
    """A prompt is cut from the left to leave room for its answer, which gets half of a context too short for it."""
    prompts = tokenizer.encode_batch([request.context for request in requests])
    for number, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        room = request.max_new_tokens if request.max_new_tokens < context_tokens else max(1, context_tokens // 2)
        settings = replace(request, context="", max_new_tokens=room)
        yield _Answer(number, settings, tokenizer.as_prompt(prompt)[room - context_tokens :])
