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
    """Those of `named` that the tokenizer has. If all are ordinary text, they are a family's defaults, and go."""
    ids, added = in_vocabulary(named, tokenizer), tokenizer.backend.get_added_tokens_decoder()
    return ids if any(token in added for token in ids) else [document_end_id(tokenizer)]


def every_end_id(generation: Any, tokenizer: Tokenizer) -> list[int]:
    """Whatever ends an answer or a document, by the model's generation config or by its tokenizer."""
    return list(dict.fromkeys([*as_ids(generation.eos_token_id), *tokenizer.stop_ids]))
