"""Cutting tokenized text at any character, without tokenizing it again.

An editor's cursor is often inside a token. Even the beginning of an indented line is, since a line break and the spaces
after it make one token. A model that has only seen gaps between whole tokens fills such gaps badly.
"""

import re
from functools import cache

import tokenizers

from pipeline.tokenization.tokenizer import Tokenizer

_BYTE_FALLBACK = re.compile("<0x..>")


class TokenCutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend, model = tokenizer.backend, tokenizer.backend.model
        is_plain_bpe = isinstance(model, tokenizers.models.BPE) and not (
            model.continuing_subword_prefix or model.end_of_word_suffix
        )
        vocabulary = self._backend.get_vocab() if is_plain_bpe or isinstance(model, tokenizers.models.Unigram) else {}
        added = self._backend.get_added_tokens_decoder()
        self._spellings = {
            token: spelling
            for spelling, token in vocabulary.items()
            if token not in added and not _BYTE_FALLBACK.fullmatch(spelling)
        }
        """Of the tokens that can be cut and joined: those whose spellings, end to end, spell their text."""
        self._ids = {spelling: token for token, spelling in self._spellings.items()}
        self._halves_of = cache(self._find_halves)

    def cut(self, tokens: list[int], place: float) -> tuple[list[int], list[int]]:
        """The text on each side. A `place` of 7.5 is halfway through token 7, or before it if it can't be cut."""
        index = int(place)
        spelling = self._spellings.get(tokens[index], "") if index < len(tokens) else ""
        characters = int((place - index) * len(spelling))
        halves = self._halves_of(tokens[index], characters) if characters else None
        if halves is None:
            return tokens[:index], tokens[index:]
        return self._joined(tokens[:index], halves[0]), self._joined(halves[1], tokens[index + 1 :])

    def _find_halves(self, token: int, characters: int) -> tuple[list[int], list[int]] | None:
        """None if they would not be the same text, or if the cut is within the bytes of one character."""
        spelling, tokenize = self._spellings[token], self._backend.model.tokenize
        left = [piece.id for piece in tokenize(spelling[:characters])]
        right = [piece.id for piece in tokenize(spelling[characters:])]
        is_same = "".join([self._spellings.get(piece, "") for piece in left + right]) == spelling
        is_whole = "\N{REPLACEMENT CHARACTER}" not in self._backend.decode(left)
        return (left, right) if is_same and is_whole else None

    def _joined(self, before: list[int], after: list[int]) -> list[int]:
        """The two tokens that meet become one if the vocabulary has it, as they would in tokenizing their text."""
        if before and after and before[-1] in self._spellings and after[0] in self._spellings:
            merged = self._ids.get(self._spellings[before[-1]] + self._spellings[after[0]])
            if merged is not None:
                return [*before[:-1], merged, *after[1:]]
        return before + after
