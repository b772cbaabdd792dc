"""The ids at which a model stops writing. A config names one, several or none, and they may be another tokenizer's."""

from typing import Any

from pipeline.tokenization.tokenizer import Tokenizer


def as_ids(named: int | list[int] | None) -> list[int]:
    """From a config's `eos_token_id`."""
    return [named] if isinstance(named, int) else list(named or [])


def as_named(ids: list[int]) -> int | list[int]:
    """The reverse of `as_ids`."""
    ids = list(dict.fromkeys(ids))
    return ids[0] if len(ids) == 1 else ids


def document_end_id(tokenizer: Tokenizer) -> int:
    """What follows a document in training."""
    return tokenizer.start_id if tokenizer.end_id is None else tokenizer.end_id


def in_vocabulary(named: int | list[int] | None, tokenizer: Tokenizer) -> list[int]:
    return [token for token in as_ids(named) if 0 <= token < tokenizer.vocab_size]


def true_end_ids(named: int | list[int] | None, tokenizer: Tokenizer) -> list[int]:
    """Those of `named` that the tokenizer has, with its own end token if the model would write none of them.

    They may be a family's defaults, such as Llama's 2. If all are ordinary text, they go.
    """
    ids, added = in_vocabulary(named, tokenizer), tokenizer.backend.get_added_tokens_decoder()
    if not any(token in added for token in ids):
        return [document_end_id(tokenizer)]
    spelled = map(tokenizer.backend.id_to_token, ids)
    can_stop = tokenizer.config.get("eos_token") in spelled or not set(ids).isdisjoint(tokenizer.stop_ids)
    return ids if can_stop else [document_end_id(tokenizer), *ids]


def every_end_id(generation: Any, tokenizer: Tokenizer) -> list[int]:
    """Whatever ends an answer or a document, by the model's generation config or by its tokenizer."""
    return list(dict.fromkeys([*as_ids(generation.eos_token_id), *tokenizer.stop_ids]))
