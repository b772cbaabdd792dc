"""Fill-in-the-middle: within a block, a document's middle moves to its end, and markers say which part is which.

This is a stored format. A run resumes with the same batches only while these rules and draws stay as they are.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import xxhash

from pipeline.data.order import Block
from pipeline.data.permutation import stable_seed
from pipeline.data.token_cutter import TokenCutter
from pipeline.store import marks
from pipeline.tokenization.tokenizer import Tokenizer

FEWEST_BLOCK_TOKENS = 8
"""Room for a start token, three markers, the fewest tokens of text and an end."""
_FEWEST_TEXT_TOKENS = 3
_START, _UNLABELLED, _ID = int(marks.START), int(marks.UNLABELLED), int(marks.ID)
_PLACE, _DRAWS, _DRAW_RANGE = struct.Struct("<3Q"), struct.Struct("<3I4x"), 2**32


class FillInTheMiddle:
    """Rearranges the blocks of one stage. Here a *document* is as much of one as lies in the block."""

    def __init__(self, tokenizer: Tokenizer, shares: Sequence[float], block_size: int, seed: int) -> None:
        """`shares` has `fim` for each of the stage's sources."""
        assert tokenizer.fim_markers
        self._tokenizer, self._markers, self._cutter = tokenizer, tokenizer.fim_markers, TokenCutter(tokenizer)
        self._shares, self._block_size, self._seed = shares, block_size, stable_seed(seed, "fim")
        self._start_id, self._end_id = tokenizer.start_id, tokenizer.end_id
        ends = (self._markers.end, tokenizer.end_id, tokenizer.start_id | _START)
        self._end = next(token for token in ends if token is not None)
        """What follows a middle, so that the model learns to stop."""
        self._added_tokens = len(self._markers.prompt([], [])) + 1

    def applies_to(self, block: Block) -> bool:
        return self._shares[block.source] > 0 and not block.tokens.is_masked

    def rearrange(self, stored: np.ndarray, block: Block, position: int) -> np.ndarray:
        """Marked tokens, `block_size + 1` at most. Those that are added push padding, or else text, off the end.

        `position` is the block's place in the stage's order. That never comes again, so each epoch has other draws.
        """
        size, chosen_below = self._block_size + 1, self._shares[block.source] * _DRAW_RANGE
        starts = [0, *filter(None, marks.is_start(stored).nonzero()[0].tolist())]
        draws = [self._draws(position, block.offset, start) for start in starts]
        if min(draws)[0] >= chosen_below:
            return stored
        tokens, row, has_start = stored.tolist(), list[int](), False
        for (start, stop), (choice, one, other) in zip(pairwise([*starts, len(tokens)]), draws, strict=True):
            document = tokens[start:stop]
            if has_start:  # The start token that ended the last middle begins this document too.
                row.pop()
                document = self._after_a_middle(document)
            rearranged = self._rearranged(document, size - len(row), one, other) if choice < chosen_below else None
            row += rearranged or document
            has_start = rearranged is not None and self._end >= _START
            if len(row) >= size:
                break
        return np.frombuffer(array("I", row), marks.DTYPE)[:size]

    def shown(self, block: Block, position: int) -> str:
        """Its text, with the padding counted."""
        stop = min(block.offset + self._block_size + 1, len(block.tokens))
        tokens = self.rearrange(block.tokens.read_marked(block.offset, stop), block, position)
        is_padding = (tokens & marks.ID == self._start_id) & ~marks.is_labelled(tokens)
        padding = int(np.cumprod(is_padding[::-1]).sum())
        text = self._tokenizer.decode(tokens[: len(tokens) - padding] & marks.ID)
        return f"{text}[{padding:,} of padding]" if padding else text

    def _draws(self, position: int, offset: int, start: int) -> tuple[int, ...]:
        """A document's random numbers, below `_DRAW_RANGE`: whether it is rearranged, and where its two cuts are."""
        return _DRAWS.unpack(xxhash.xxh3_128_digest(_PLACE.pack(position, offset, start), self._seed))

    def _after_a_middle(self, document: list[int]) -> list[int]:
        """It begins with a start token that has a label, which one after a document that was cut short has not."""
        if document[0] & _ID == self._start_id:
            return [self._end, *document[1:]]
        return [self._end, document[0] & _ID, *document[1:]]

    def _rearranged(self, document: list[int], room: int, one_cut: int, other_cut: int) -> list[int] | None:
        """In `room` tokens at most. None for padding, for too little text, and for ids that have markers already."""
        first = document[0]
        opening = [first] if first & _ID == self._start_id else []
        text = document[1:] if opening else [first & _ID, *document[1:]]
        if text and text[-1] == self._end_id:
            text.pop()
        room -= len(opening) + self._added_tokens
        del text[max(0, room) :]
        if len(text) < _FEWEST_TEXT_TOKENS or text[-1] & _UNLABELLED or self._markers.prefix in text:
            return None
        scale = (len(text) + 1) / _DRAW_RANGE
        first_cut, second_cut = (one_cut, other_cut) if one_cut < other_cut else (other_cut, one_cut)
        prefix, middle, suffix = self._parts(text, room, first_cut * scale, second_cut * scale)
        tokens = [*opening, *self._markers.prompt(prefix, suffix), *middle, self._end]
        tokens[0] |= first & ~_ID
        return tokens

    def _parts(self, text: list[int], room: int, first: float, second: float) -> tuple[list[int], list[int], list[int]]:
        """The prefix, middle and suffix, of `room` tokens at most. Any may be empty, as it may be in an editor."""
        head, suffix = self._cutter.cut(text, second)
        prefix, middle = self._cutter.cut(head, first)
        room_for_suffix = room - len(prefix) - len(middle)
        if room_for_suffix < 0:  # The halves of the tokens that were cut don't fit.
            return text[: int(first)], text[int(first) : int(second)], text[int(second) :]
        return prefix, middle, suffix[:room_for_suffix]
