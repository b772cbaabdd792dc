"""A few texts from the model in training, to see what it has learned."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from transformers import Cache

from pipeline.data.corpus import Corpus
from pipeline.data.order import stable_seed
from pipeline.data.store import TokenStream
from pipeline.ingest.tokenizer import Tokenizer
from pipeline.recipe import Recipe

_TOP_K = 50
_PROMPT_BYTES, _SEARCH_TOKENS = 20, 200


def write_samples(
    recipe: Recipe, corpus: Corpus, n_positions: int, device: torch.device, call: Callable[..., Any]
) -> list[dict[str, str]]:
    """Prompts and seeds are the same at every step, and differ between samples.

    They go as one batch for a fixed number of tokens, because with sharded weights all processes must make the same
    passes. `call(function, *tensors)` runs `function(stock_model, *tensors)`.
    """
    tokenizer, count = corpus.tokenizer, recipe.eval.samples
    held_out = [source.validation for source in corpus.sources if source.validation and len(source.validation) > 1]
    streams = held_out or [source.train for source in corpus.sources if source.train]
    in_bytes = round(_PROMPT_BYTES * len(streams[0]) / streams[0].text_bytes) if streams[0].text_bytes else 5
    length = max(1, min(in_bytes, n_positions // 2, *map(len, streams)))
    if not count or not (new_tokens := min(recipe.eval.sample_tokens, n_positions - length)):
        return []
    prompts = [_line_start(streams[i % len(streams)], (i + 1) / (count + 1), length, tokenizer) for i in range(count)]
    top_k = min(_TOP_K, tokenizer.vocab_size)
    past: dict[str, Cache] = {}
    generators = [torch.Generator().manual_seed(stable_seed(recipe.seed, "sample", i)) for i in range(count)]
    # The largest of logits plus Gumbel noise is a draw from their softmax, and needs no host sync.
    noise = -torch.stack([torch.empty(new_tokens, top_k).exponential_(generator=g) for g in generators], 1).log()

    def next_logits(model: Any, input_ids: torch.Tensor) -> torch.Tensor:
        output = model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **past)
        past.update({name: value for name, value in output.items() if isinstance(value, Cache)})
        return output.logits[:, -1, : tokenizer.vocab_size].float()

    ids = [torch.tensor(prompts, device=device)]
    for step_noise in noise.to(device):
        logits, candidates = call(next_logits, ids[-1]).topk(top_k)
        ids.append(candidates.gather(1, (logits + step_noise).argmax(dim=1, keepdim=True)))

    samples = []
    for prompt, written in zip(prompts, torch.cat(ids[1:], dim=1).tolist(), strict=True):
        prompt = [token for token in prompt if token != tokenizer.start_id]
        written = written[: [*written, tokenizer.start_id].index(tokenizer.start_id)]
        shown = tokenizer.decode(prompt).rstrip("\ufffd")  # it may end inside a character
        samples.append({"prompt": shown, "text": tokenizer.decode(prompt + written).removeprefix(shown)})
    return samples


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
