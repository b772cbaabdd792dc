"""Documents through a source's `template`. A special token that the template spells is one, and in a value is text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np

from pipeline.recipe.document_template import DocumentTemplate
from pipeline.recipe.schema import Source
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.tokenizer import Tokenizer

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<\|[^\s<>|]+\|>")


class Templating:
    def __init__(self, template: DocumentTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        spelled = [token for token in tokenizer.special_tokens if any(token in each for each in template.literals)]
        pattern = "|".join(map(re.escape, sorted(spelled, key=len, reverse=True)))
        self._literals = [re.split(f"({pattern})", each) if spelled else [each] for each in template.literals]
        """Of each, the text and the special tokens in turn."""
        self._special_count = sum(len(parts) // 2 for parts in self._literals)
        self._plain = replace(template, literals=tuple("".join(parts[::2]) for parts in self._literals))

    @classmethod
    def of(cls, source: Source, tokenizer: Tokenizer) -> "Templating | None":
        template = source.document_template
        return cls(template, tokenizer) if template else None

    @property
    def tokenizer(self) -> Tokenizer:
        """The one whose encoder `encode` takes."""
        return self._tokenizer.parsing_special_tokens if self._special_count else self._tokenizer

    @property
    def unknown_tokens(self) -> list[str]:
        """What the template spells as a special token is spelled, though the tokenizer has no such token."""
        found = chain.from_iterable(map(_LIKE_A_SPECIAL_TOKEN.findall, self._template.literals))
        return [token for token in dict.fromkeys(found) if self._tokenizer.backend.token_to_id(token) is None]

    def encode(self, rows: Sequence[Mapping[str, bytes]], encoder: Encoder) -> tuple[list[bytes], list[np.ndarray]]:
        """Each document's text, without the template's special tokens, and its ids, with them."""
        texts = [b"".join(self._plain.pieces(values)) for values in rows]
        if not self._special_count:
            return texts, encoder.encode(texts)
        encoded = encoder.encode([b"".join(self._template.pieces(values)) for values in rows])
        if not self._tokenizer.parses_special_tokens:
            is_special = self._tokenizer.token_bytes == 0
            for index, ids in enumerate(encoded):
                if np.count_nonzero(is_special.take(ids)) != self._special_count:  # A value spells one.
                    encoded[index] = np.fromiter(self._piece_by_piece(rows[index]), np.uint32)
        return texts, encoded

    def _piece_by_piece(self, values: Mapping[str, bytes]) -> Iterator[int]:
        text = ""
        for parts, name in zip(self._literals, (*self._template.names, None), strict=True):
            text += parts[0]
            for token, following in zip(parts[1::2], parts[2::2], strict=True):
                yield from self._tokenizer.encode(text)
                yield cast(int, self._tokenizer.backend.token_to_id(token))
                text = following
            text += values[name].decode() if name else ""
        yield from self._tokenizer.encode(text)
