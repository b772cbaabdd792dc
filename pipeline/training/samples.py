"""A few texts from the model in training, to see what it has learned."""

from dataclasses import dataclass
from itertools import chain, groupby, islice, takewhile

import numpy as np

from pipeline.corpus.prepared import Corpus
from pipeline.data.permutation import stable_seed
from pipeline.evaluation.generation import TokenSampler
from pipeline.evaluation.predictor import Predictor
from pipeline.model.end_tokens import every_end_id
from pipeline.recipe import Recipe
from pipeline.runs.records import GeneratedSample
from pipeline.store import marks
from pipeline.store.stream import TokenStream
from pipeline.tokenization.tokenizer import Tokenizer

_SAMPLER = TokenSampler(temperature=1.0, top_k=50, top_p=1.0)
_PROMPT_BYTES, _SEARCH_TOKENS, _SEARCH_CONTEXTS = 20, 200, 8


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    is_question: bool
    """It is a conversation as far as its first answer. Otherwise it is the beginning of a line of text."""


def choose_prompts(recipe: Recipe, corpus: Corpus, context_tokens: int) -> list[Prompt]:
    """From held-out text and conversations in turn. A kind of which nothing is held out is taken from training."""
    tokenizer, count = corpus.tokenizer, recipe.eval.samples
    held_out, trained = [each.stream for each in corpus.sets], corpus.trained.values()

    def streams_of(is_masked: bool) -> list[TokenStream]:
        found = [stream for stream in held_out if stream.is_masked == is_masked]
        return found or [rounds.selection(0) for rounds in trained if rounds.is_masked == is_masked]

    texts, chats = streams_of(False), streams_of(True)
    streams = [*chats, *texts] if any(rounds.is_masked for rounds in trained) else [*texts, *chats]
    prompts = []
    for number in range(count):
        stream, share = streams[number % len(streams)], (number + 1) / (count + 1)
        if stream.is_masked:
            ids = _question(stream, share, context_tokens) or _question(stream, 0, context_tokens)
        else:
            in_bytes = round(_PROMPT_BYTES * len(texts[0]) / texts[0].text_bytes) if texts[0].text_bytes else 5
            ids = _line_start(stream, share, max(1, min(in_bytes, context_tokens // 2, *map(len, texts))), tokenizer)
        prompts += [Prompt(ids, stream.is_masked)] if ids else []
    return prompts


def write_samples(
    recipe: Recipe, tokenizer: Tokenizer, prompts: list[Prompt], context_tokens: int, predictor: Predictor
) -> list[GeneratedSample]:
    """Continue each prompt. Each has a seed of its own, which is the same at every step.

    Those of one length go as one batch for a fixed number of tokens, because with sharded weights all processes must
    make the same passes.
    """
    end_ids, samples = every_end_id(predictor.generation, tokenizer), dict[int, GeneratedSample]()
    by_length = sorted(range(len(prompts)), key=lambda number: len(prompts[number].ids))
    for length, alike in groupby(by_length, lambda number: len(prompts[number].ids)):
        numbers, new_tokens = list(alike), min(recipe.eval.sample_tokens, context_tokens - length)
        choose = _SAMPLER.chooser([stable_seed(recipe.seed, "sample", n) for n in numbers], tokenizer.vocab_size)
        steps = islice(predictor.write([prompts[n].ids for n in numbers], choose, context_tokens), new_tokens)
        for number, tokens in zip(numbers, zip(*steps, strict=True), strict=False):
            written = list(takewhile(lambda token: token not in end_ids, tokens))
            samples[number] = _sample(prompts[number], written, tokenizer)
    return [samples[number] for number in sorted(samples)]


def _sample(prompt: Prompt, written: list[int], tokenizer: Tokenizer) -> GeneratedSample:
    is_rendered = prompt.is_question and tokenizer.chat_template
    ids = [token for token in prompt.ids if is_rendered or token not in (tokenizer.start_id, tokenizer.end_id)]
    given = tokenizer.decode(ids).rstrip("\ufffd")  # it may end inside a character
    text = tokenizer.decode(ids + written).removeprefix(given)
    return {"prompt": f"{tokenizer.template.question_in(given)}\n" if is_rendered else given, "text": text}


def _question(stream: TokenStream, share: float, context_tokens: int) -> list[int]:
    """All that comes before the first label of a conversation, about `share` of the way through. Empty if none fits."""
    first = int(share * len(stream))
    tokens = stream.read_marked(first, min(len(stream), first + _SEARCH_CONTEXTS * context_tokens))
    events = np.flatnonzero(marks.is_start(tokens) | marks.is_labelled(tokens))
    is_start = marks.is_start(tokens[events])
    found = np.flatnonzero(is_start[:-1] & ~is_start[1:] & (np.diff(events) < context_tokens))
    return (tokens[events[found[0]] : events[found[0] + 1]] & marks.ID).tolist() if len(found) else []


def _line_start(stream: TokenStream, share: float, length: int, tokenizer: Tokenizer) -> list[int]:
    """`length` tokens from the first line of text, or else word, that begins about `share` of the way through."""
    first = int(share * (len(stream) - length))
    ids = stream.read(first, min(len(stream), first + _SEARCH_TOKENS + length)).tolist()
    pieces = ["\n" if token == tokenizer.start_id else tokenizer.decode([token]) for token in ids]
    places = range(1, len(ids) - length + 1)
    lines = (at for at in places if pieces[at - 1].endswith("\n") and pieces[at].lstrip(" ")[:1].isalpha())
    words = (at for at in places if pieces[at].startswith(" "))
    at = next(chain(lines, words), 0)
    return ids[at : at + length]
