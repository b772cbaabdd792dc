"""Rows of which only some tokens have labels: conversations, and ids that come with `labels`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.ingest import ready_ids
from pipeline.ingest.readers import ReadChat
from pipeline.ingest.readers.conversations import read_conversation
from pipeline.ingest.readers.rows import BrokenRow, Conversation, LabelledIds
from pipeline.store import marks
from pipeline.tokenization.chat import MOST_CHARACTERS, chat_encoder
from pipeline.tokenization.encoder import Engine
from pipeline.tokenization.templates.template import RefusedByTemplate
from pipeline.tokenization.tokenizer import Tokenizer


class TokenizedExample(NamedTuple):
    sequences: list[np.ndarray]
    """Each is a document's marked tokens. A conversation has several if its template rewrites earlier turns."""
    content: bytes
    """What decides whether it is held out, or a duplicate."""
    masked: bool = True
    cut: str | None = None
    """Why its end is left out, if it is."""


@dataclass(frozen=True)
class ChatRules:
    """How the records of `format: chat` become tokens."""

    name: str
    read: ReadChat
    tokenize: Callable[[Conversation, Tokenizer, Engine], TokenizedExample | BrokenRow]


def of_ids(row: LabelledIds, tokenizer: Tokenizer) -> TokenizedExample:
    ids = ready_ids.checked(row.ids, row.span.file.location, tokenizer)
    masked = not row.labelled[1:].all()
    tokens = marks.marked(ids, None if masked else tokenizer.start_id)
    tokens[~row.labelled] |= marks.UNLABELLED
    tokens[0] |= marks.START | marks.UNLABELLED
    return TokenizedExample([tokens], ids.tobytes(), masked)


def _through_template(row: Conversation, tokenizer: Tokenizer, engine: Engine) -> TokenizedExample | BrokenRow:
    try:
        encoded = chat_encoder(tokenizer, engine).encode(row.chat)
    except RefusedByTemplate as error:
        return BrokenRow(row.span, row.number, str(error))
    is_whole = encoded.answers == len(row.chat.learned)
    cut = row.cut if is_whole else f"its answers' prompts come to over {MOST_CHARACTERS:,} characters"
    return TokenizedExample(list(map(_marked, encoded.sequences)), row.content, cut=cut)


def _marked(runs: list[np.ndarray]) -> np.ndarray:
    tokens, start = np.concatenate(runs, dtype=marks.DTYPE, casting="unsafe"), 0
    for number, run in enumerate(runs):
        if number % 2 == 0:
            tokens[start : start + len(run)] |= marks.UNLABELLED
        start += len(run)
    tokens[0] |= marks.START | marks.UNLABELLED
    return tokens


def _as_bytes(row: Conversation, tokenizer: Tokenizer, engine: Engine) -> TokenizedExample:
    ids = np.append(tokenizer.start_id, np.frombuffer(row.text.encode(), np.uint8))
    return TokenizedExample([marks.marked(ids, tokenizer.start_id)], row.content)


THROUGH_TEMPLATE = ChatRules("template", read_conversation, _through_template)
AS_BYTES = ChatRules("bytes", read_conversation, _as_bytes)
"""The text of the messages under the `bytes` tokenizer, with no template. That is for training a tokenizer on."""
