"""A few texts from the model in training, to see what it has learned."""

from itertools import chain, islice, takewhile

from pipeline.corpus.prepared import Corpus
from pipeline.data.permutation import stable_seed
from pipeline.evaluation.generation import TokenSampler
from pipeline.evaluation.predictor import Predictor
from pipeline.model.end_tokens import every_end_id
from pipeline.recipe import Recipe
from pipeline.runs.records import GeneratedSample
from pipeline.store.stream import TokenStream
from pipeline.tokenization.tokenizer import Tokenizer

_SAMPLER = TokenSampler(temperature=1.0, top_k=50, top_p=1.0)
_PROMPT_BYTES, _SEARCH_TOKENS = 20, 200


def choose_prompts(recipe: Recipe, corpus: Corpus, context_tokens: int) -> list[list[int]]:
    """Prompts of one length, from validation text if there is any, and from conversations only if there is no other."""
    tokenizer, count = corpus.tokenizer, recipe.eval.samples
    validation = [each.stream for each in corpus.sets]
    training = [] if _plain_text(validation) else [rounds.selection(0) for rounds in corpus.trained.values()]
    streams = _plain_text(validation) or _plain_text(training) or validation or training
    in_bytes = round(_PROMPT_BYTES * len(streams[0]) / streams[0].text_bytes) if streams[0].text_bytes else 5
    length = max(1, min(in_bytes, context_tokens // 2, *map(len, streams)))
    return [_line_start(streams[i % len(streams)], (i + 1) / (count + 1), length, tokenizer) for i in range(count)]


def write_samples(
    recipe: Recipe, tokenizer: Tokenizer, prompts: list[list[int]], context_tokens: int, predictor: Predictor
) -> list[GeneratedSample]:
    """Continue each prompt. Each has a seed of its own, which is the same at every step.

    They go as one batch for a fixed number of tokens, because with sharded weights all processes must make the same
    passes.
    """
    new_tokens = min(recipe.eval.sample_tokens, context_tokens - len(prompts[0])) if prompts else 0
    if not new_tokens:
        return []
    choose = _SAMPLER.chooser(
        [stable_seed(recipe.seed, "sample", i) for i in range(len(prompts))], tokenizer.vocab_size
    )
    steps = islice(predictor.write(prompts, choose, context_tokens), new_tokens)

    samples: list[GeneratedSample] = []
    end_ids = every_end_id(predictor.generation, tokenizer)
    for prompt, tokens in zip(prompts, zip(*steps, strict=True), strict=True):
        prompt = [token for token in prompt if token not in (tokenizer.start_id, tokenizer.end_id)]
        written = list(takewhile(lambda token: token not in end_ids, tokens))
        shown = tokenizer.decode(prompt).rstrip("\ufffd")  # it may end inside a character
        samples.append({"prompt": shown, "text": tokenizer.decode(prompt + written).removeprefix(shown)})
    return samples


def _plain_text(streams: list[TokenStream]) -> list[TokenStream]:
    return [stream for stream in streams if not stream.is_masked]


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
