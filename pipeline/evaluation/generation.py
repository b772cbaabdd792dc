"""Text from a model, greedy or sampled."""

import math
import random
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pipeline.errors import UserError
from pipeline.evaluation import chats
from pipeline.evaluation.detokenizer import Detokenizer, StopFinder
from pipeline.evaluation.gaps import Gap
from pipeline.evaluation.inputs import Model, check_counts, check_text, context_size, load, not_finite
from pipeline.evaluation.predictor import Predictor
from pipeline.model.end_tokens import as_ids
from pipeline.model.loading import LoadedModel
from pipeline.terminal.console import say
from pipeline.tokenization.tokenizer import Tokenizer

Writer = Callable[[list[int]], Iterator[int]]
"""From a prompt to the tokens that follow it, for ever."""


@dataclass(frozen=True)
class Generation:
    text: str
    """The continuation, without the prompt, the suffix or a stop string."""
    token_ids: list[int]
    """The continuation's tokens. As in transformers, they include the end token or stop string, if there was one."""
    stopped_by: Literal["end_token", "stop", "max_new_tokens"]
    seed: int


@dataclass(frozen=True)
class TokenSampler:
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature should be 0 (greedy) or a positive number, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top-p should be above 0 and at most 1, not {self.top_p}.")

    def chooser(self, seeds: Sequence[int], vocab_size: int) -> Callable[[Tensor], list[int]]:
        """From logits `[rows, vocabulary]` to a token for each row, which has a seed of its own."""
        generators = [torch.Generator().manual_seed(seed % 2**64) for seed in seeds]

        def choose(logits: Tensor) -> list[int]:
            logits = logits[:, :vocab_size].nan_to_num()  # some models pad their vocabulary with unused ids
            if self.temperature == 0:
                return logits.argmax(1).tolist()
            # The greatest is made 0 first, so that no temperature, however small, overflows.
            logits = logits.cpu().double()
            scores = (logits - logits.amax(1, keepdim=True)) / self.temperature
            if self.top_k:
                scores = TopKLogitsWarper(self.top_k)(None, scores)
            if self.top_p < 1:
                scores = TopPLogitsWarper(self.top_p)(None, scores)
            rows = zip(scores.softmax(1), generators, strict=True)
            return [int(torch.multinomial(row, 1, generator=generator)) for row, generator in rows]

        return choose


def generate(
    model: Model,
    prompt: str | Sequence[Mapping[str, Any]] = "",
    *,
    suffix: str | None = None,
    stop: str | Sequence[str] = (),
    max_new_tokens: int = 100,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    start_token: bool = False,
    parse_special_tokens: bool = False,
    chat: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Generation:
    """Continue `prompt` until the model ends its document, writes a `stop` string, or has written `max_new_tokens`.

    With a `suffix`, the model fills the gap between the prompt and that.
    With `chat`, the prompt is a user's message, or a list of messages with a `role` and `content`, and the model
    answers. `tools` and `chat_template_kwargs` go to its template.
    `temperature` 0 is greedy. `start_token` presents the prompt as the beginning of a document.
    With `parse_special_tokens`, one that the prompt or the suffix spells is that token, as in a source's template.
    `on_text` is given the continuation as it is written, in whole characters. torch's random state is left alone.
    """
    check_counts(max_new_tokens=max_new_tokens, top_k=top_k)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    conversation = chats.chat_of(messages, tools, chat_template_kwargs)
    check_text(suffix or "", "The suffix")
    is_chat, stops = chat or not isinstance(prompt, str), [stop] if isinstance(stop, str) else list(stop)
    if is_chat and suffix is not None:
        raise UserError("--suffix fills a gap in a document, and --chat answers a message. Choose one.")
    if not is_chat and (tools or chat_template_kwargs):
        raise UserError("--tools and chat_template_kwargs are for a chat template. Add --chat, or leave them out.")
    if is_chat and parse_special_tokens:
        raise UserError("--parse-special-tokens is for a plain prompt, and with --chat the template writes them.")
    if "" in stops:
        raise UserError("--stop is empty, which would stop before the first token. Give the text to stop at.")
    sampler = TokenSampler(temperature, top_k, top_p)
    seed = secrets.randbits(32) if seed is None else seed
    loaded = load(model)
    tokenizer, end_ids = loaded.tokenizer, as_ids(loaded.model.generation_config.eos_token_id)
    if parse_special_tokens:
        tokenizer = tokenizer.parsing_special_tokens
    elif isinstance(prompt, str) and not chat:
        _point_out_special_tokens(prompt + (suffix or ""), tokenizer)
    write_after = _writer(loaded, sampler, seed)
    if chat or not isinstance(prompt, str):
        prompt_ids, end_ids = chats.prompt_ids(loaded, conversation), end_ids + tokenizer.stop_ids
        tokens = write_after(prompt_ids)
    elif suffix is not None:
        gap = Gap.between(prompt, suffix, loaded, tokenizer, start_token)
        prompt_ids, end_ids = gap.prefix, end_ids + gap.end_ids
        tokens = _middle(gap, write_after, context_size(loaded), max_new_tokens)
    else:
        ids = tokenizer.encode(prompt)
        prompt_ids = [tokenizer.start_id, *ids] if start_token else tokenizer.as_prompt(ids)
        tokens = write_after(prompt_ids)

    token_ids: list[int] = []
    pieces: list[str] = []

    def write(piece: str) -> None:
        pieces.append(piece)
        if on_text:
            on_text(piece)

    detokenizer, finder = Detokenizer(tokenizer, prompt_ids), StopFinder(stops)
    for token in islice(tokens, max_new_tokens):
        token_ids.append(token)
        if token in end_ids:
            break
        write(finder.add(detokenizer.add(token)))
        if finder.found:
            break
    write(finder.add(detokenizer.flush()) + finder.flush())
    if finder.found:
        return Generation("".join(pieces), token_ids, "stop", seed)
    return Generation("".join(pieces), token_ids, "end_token" if token_ids[-1] in end_ids else "max_new_tokens", seed)


def sample_each(model: Model, prompts: Sequence[str], *, seed: int = 0, **options: Any) -> list[Generation]:
    """A continuation of each prompt, with `generate`'s options. Each has a seed of its own, drawn from `seed`.

    With one seed for all, a young model, which hardly heeds its prompt, writes nearly the same text every time.
    """
    loaded, seeds = load(model), random.Random(seed)
    return [generate(loaded, prompt, seed=seeds.getrandbits(32), **options) for prompt in prompts]


def _point_out_special_tokens(text: str, tokenizer: Tokenizer) -> None:
    spelled = [token for token in tokenizer.special_tokens if len(token) > 2 and token in text]
    if spelled and not tokenizer.parses_special_tokens:
        say(f"note: {spelled[0]} is read as ordinary text. To make it that token, add --parse-special-tokens.")


def _writer(loaded: LoadedModel, sampler: TokenSampler, seed: int) -> Writer:
    choose, predictor = sampler.chooser([seed], loaded.tokenizer.vocab_size), Predictor(loaded.model)

    def choose_if_finite(logits: Tensor) -> list[int]:
        if not logits.max().isfinite():
            raise not_finite(loaded)
        return choose(logits)

    return lambda ids: (token for [token] in predictor.write([ids], choose_if_finite, context_size(loaded)))


def _middle(gap: Gap, write_after: Writer, context_tokens: int, max_new_tokens: int) -> Iterator[int]:
    """A window that slid along would lose the first marker. So whenever the context is full, it is prompted anew."""
    most_tokens = context_tokens - min(max_new_tokens - 1, context_tokens // 4)
    if len(gap.prompt()) > most_tokens:
        say(f"The model's context is {context_tokens:,} tokens, so it sees only the text that is nearest to the gap.")
    written: list[int] = []
    while True:
        prompt_ids = gap.prompt(written, most_tokens)
        for token in islice(write_after(prompt_ids), max(1, context_tokens + 1 - len(prompt_ids))):
            written.append(token)
            yield token
