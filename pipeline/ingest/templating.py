"""Documents through a source's `template`. A special token that the template spells is one, and in a value is text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import cast

import numpy as np
import tokenizers
import xxhash

from pipeline.recipe.document_template import DocumentTemplate
from pipeline.recipe.schema import Source
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.tokenizer import Tokenizer

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]+\|>")


class Templating:
    def __init__(self, template: DocumentTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        spelled = [token for token in tokenizer.special_tokens if any(token in each for each in template.literals)]
        self._pattern = re.compile("|".join(map(re.escape, sorted(spelled, key=len, reverse=True))) or "(?!)")
        self._special_tokens = list(chain.from_iterable(map(self._pattern.findall, template.literals)))
        self._plain = self._respelled(lambda token: "")

    @classmethod
    def of(cls, source: Source, tokenizer: Tokenizer) -> "Templating | None":
        template = source.document_template
        return cls(template, tokenizer) if template else None

    @property
    def tokenizer(self) -> Tokenizer:
        """The one whose encoder `encode` takes."""
        return self._tokenizer.parsing_special_tokens if self._special_tokens else self._tokenizer

    @property
    def unknown_tokens(self) -> list[str]:
        """What the template spells as a special token is spelled, though the tokenizer has no such token."""
        found = chain.from_iterable(map(_LIKE_A_SPECIAL_TOKEN.findall, self._template.literals))
        return [token for token in dict.fromkeys(found) if self._tokenizer.backend.token_to_id(token) is None]

    def encode(self, rows: Sequence[Mapping[str, bytes]], encoder: Encoder) -> tuple[list[bytes], list[np.ndarray]]:
        """Each document's text, without the template's special tokens, and its ids, with them."""
        texts = [b"".join(self._plain.pieces(values)) for values in rows]
        if not self._special_tokens:
            return texts, encoder.encode(texts)
        encoded = encoder.encode([b"".join(self._template.pieces(values)) for values in rows])
        if not self._tokenizer.parses_special_tokens:
            is_special = self._tokenizer.token_bytes == 0
            for index, ids in enumerate(encoded):
                if np.count_nonzero(is_special.take(ids)) != len(self._special_tokens):  # A value may spell one.
                    encoded[index] = self._encode_with_placeholders(rows[index])
        return texts, encoded

    def _encode_with_placeholders(self, values: Mapping[str, bytes]) -> np.ndarray:
        """In one piece, since some tokenizers put a space before each text that they are given."""
        tokenizer = self._tokenizer_with_placeholders
        text = b"".join(self._respelled(self._placeholder).pieces(values)).decode()
        ids = np.fromiter(chain.from_iterable(tokenizer.encode_chunks(text)), np.uint32)
        id_of = tokenizer.backend.token_to_id
        for token in set(self._special_tokens):
            ids[ids == id_of(self._placeholder(token))] = cast(int, id_of(token))
        return ids

    @cached_property
    def _tokenizer_with_placeholders(self) -> Tokenizer:
        """It parses no special token. Each of the template's has an ordinary twin, which is matched as it would be."""
        backend = tokenizers.Tokenizer.from_str(self._tokenizer.spec)
        for token in backend.get_added_tokens_decoder().values():
            if token.content in self._special_tokens:
                flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
                backend.add_tokens([tokenizers.AddedToken(self._placeholder(token.content), **flags)])
        return replace(self._tokenizer, spec=backend.to_str())

    def _placeholder(self, token: str) -> str:
        """A spelling that no document has."""
        return f"<{xxhash.xxh3_128_hexdigest(f'{self._tokenizer.digest}{token}'.encode())}>"

    def _respelled(self, spelling: Callable[[str], str]) -> DocumentTemplate:
        """The template, with each special token spelled in another way."""
        literals = (self._pattern.sub(lambda token: spelling(token[0]), each) for each in self._template.literals)
        return replace(self._template, literals=tuple(literals))
