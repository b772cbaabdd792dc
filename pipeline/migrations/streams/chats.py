"""How formats 1 and 2 read conversations: only their text, with labels on each answer's words and what closes it."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import tokenizers

from pipeline.ingest.examples import ChatRules, TokenizedExample
from pipeline.ingest.readers.rows import BrokenRow, ChatRecord, Conversation, no_field
from pipeline.recipe.schema import Source
from pipeline.store import marks
from pipeline.tokenization.encoder import Engine
from pipeline.tokenization.templates.chat import Chat, Message
from pipeline.tokenization.templates.template import RefusedByTemplate
from pipeline.tokenization.tokenizer import Tokenizer

_LISTS = ("messages", "conversations")
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
# Unicode keeps these for a program's own use. One stands for an answer, and the others disguise special tokens.
_ANSWER, *_DISGUISES = map(chr, range(0xFDD0, 0xFDF0))


class _TextConversation(Conversation):
    @property
    def text(self) -> str:
        return "\n".join(message["content"] for message in self.chat.messages)


def _read(row: ChatRecord, source: Source) -> Conversation | BrokenRow:
    record = row.record if isinstance(row.record, dict) else {"messages": row.record}
    try:
        messages = list(map(_message, _turns(record, source)))
        _require_answers(messages)
    except ValueError as error:
        return BrokenRow(row.span, row.number, str(error))
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return _TextConversation(row.span, row.number, Chat(messages, answers), orjson.dumps(messages))


def _tokenize(row: Conversation, tokenizer: Tokenizer, engine: Engine) -> TokenizedExample | BrokenRow:
    encoder = _encoder(tokenizer)
    try:
        text = encoder.render(row.chat.messages)
        answers = encoder.answers(row.chat.messages, text)
    except RefusedByTemplate as error:
        return BrokenRow(row.span, row.number, str(error))
    ids, offsets = encoder.encode(text)
    starts, stops = np.array(offsets).T
    labelled = np.zeros(len(ids), bool)
    for start, stop in answers:
        labelled |= (stops > start) & (starts < stop)
    tokens = np.array(ids, marks.DTYPE)
    tokens[~labelled] |= marks.UNLABELLED
    tokens[0] |= marks.START | marks.UNLABELLED
    return TokenizedExample([tokens], row.content)


RELEASED_RULES = ChatRules("released", _read, _tokenize)


def _turns(record: dict[str, Any], source: Source) -> list[Any]:
    names = (*_LISTS, "prompt", "completion", "system") if source.field == "text" else (source.field, "system")
    given = {name: record[name] for name in names if record.get(name) not in (None, "")}
    if name := next((name for name in (*_LISTS, source.field) if name in given), None):
        turns = _as_list(given[name], name)
    elif "prompt" in record and "completion" in record:
        turns = []
        for role, part in (("user", record["prompt"]), ("assistant", record["completion"])):
            turns += part if isinstance(part, list) else [{"role": role, "content": part}]
    else:
        raise ValueError(no_field(source, record))
    has_system = bool(turns) and _message(turns[0])["role"] == "system"
    return [{"role": "system", "content": given["system"]}, *turns] if "system" in given and not has_system else turns


def _as_list(value: Any, name: str) -> list[Any]:
    """A table's cell may hold the list as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError(f"{name!r} is text that is not JSON. It should be a list of messages") from None
    if not isinstance(value, list):
        raise ValueError(f"{name!r} should be a list of messages")
    return value


def _message(turn: Any) -> dict[str, str]:
    if not isinstance(turn, dict):
        raise ValueError("each message should have a role and content, or from and value")
    role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value") or ""
    if not (known := _ROLES.get(str(role).strip().lower())):
        raise ValueError(f"the role {role!r} is unknown. Use system, user or assistant")
    if turn.get("tool_calls"):
        raise ValueError("a message has tool_calls. Write them out in its content")
    if known == "assistant" and (turn.get("weight") not in (None, 1) or False in map(turn.get, ("train", "training"))):
        raise ValueError("an answer is marked as not to be trained on, and every answer is. Cut the row before it")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the {known}'s message is not text")
    message = {key: turn[key] for key in ("name", "reasoning_content") if isinstance(turn.get(key), str)}
    try:
        "".join([content, *message.values()]).encode()
    except UnicodeEncodeError:
        raise ValueError("a message has half of a surrogate pair, or is not in the source's encoding") from None
    return {"role": known, "content": content} | message


def _require_answers(messages: list[dict[str, str]]) -> None:
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers or not all(messages[index]["content"].strip() for index in answers):
        raise ValueError("the conversation has no answer, or an empty one, so there is nothing to learn from it")
    if not any(message["role"] == "user" for message in messages[: answers[0]]):
        raise ValueError("the conversation begins with an answer, whose question is missing")
    if any(message["role"] == "user" and not message["content"].strip() for message in messages[: answers[-1]]):
        raise ValueError("a user's message is empty or has no content, so an answer's question is missing")


class _ReleasedEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.spec)
        self._plain_backend = tokenizers.Tokenizer.from_str(tokenizer.spec)
        self._plain_backend.encode_special_tokens = True
        special = sorted(tokenizer.special_tokens, key=len, reverse=True)
        self._special_ids = set(map(self._backend.token_to_id, special))
        self._special = re.compile("|".join(map(re.escape, special)))
        self._closing = re.compile(rf"\s*(?:{self._special.pattern})")
        # Only a token's first character is changed, so no offset moves.
        self._disguises = dict(zip(sorted({token[0] for token in special}), _DISGUISES, strict=False))
        self._restored = str.maketrans({disguise: first for first, disguise in self._disguises.items()})

    def render(self, messages: list[Message]) -> str:
        """With the messages' own special tokens in disguise."""
        disguised = [{key: self._disguised(value) for key, value in message.items()} for message in messages]
        for message in disguised:
            if "reasoning_content" in message:  # as transformers did
                message["thinking"] = message["reasoning_content"]
        return self._tokenizer.template.render(Chat(disguised))

    def _disguised(self, text: str) -> str:
        return self._special.sub(lambda token: self._disguises[token[0][0]] + token[0][1:], text)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a rendered conversation, and the characters that each stands for."""
        whole = self._backend.encode(text, add_special_tokens=False)
        if (restored := text.translate(self._restored)) == text:
            return whole.ids, whole.offsets
        ids, offsets, start = [], [], 0
        marks = [mark for mark in zip(whole.ids, whole.offsets, strict=True) if mark[0] in self._special_ids]
        for token, (stop, next_start) in (*marks, (-1, (len(text), len(text)))):
            between = self._plain_backend.encode(restored[start:stop], add_special_tokens=False)
            ids += [*between.ids, token]
            offsets += [*((start + first, start + last) for first, last in between.offsets), (stop, next_start)]
            start = next_start
        return ids[:-1], offsets[:-1]

    def answers(self, messages: list[Message], text: str) -> list[tuple[int, int]]:
        """Where in `text` each of the assistant's turns is, from its first word to the end of what closes it.

        Few templates mark that, and some write a turn differently once others follow. So the conversation is written
        again with a placeholder for each answer. What lies around the placeholders is the template's.
        """
        said = [self._disguised(message["content"]) for message in messages if message["role"] == "assistant"]
        hollow = [{"role": "assistant", "content": _ANSWER} if m["role"] == "assistant" else m for m in messages]
        before, *afters = self.render(hollow).split(_ANSWER)
        if len(afters) != len(said):
            raise RefusedByTemplate("the chat template doesn't write each of the assistant's turns once")
        spans, stop = [], 0
        for words, after in zip(said, afters, strict=True):
            # It may part from the template early, where that has an empty place for reasoning.
            start = stop + len(_common_start(before, text[stop:]))
            closing = special[0] if (special := self._closing.match(after)) else _common_start(after, afters[-1])
            known = next((len(form) for form in (words, words.strip()) if text.startswith(form, start)), 0)
            if (end := text.find(closing, start + known)) < 0:
                raise RefusedByTemplate("the end of an answer can't be found in what the chat template writes")
            stop, before = end + len(closing), after[len(closing) :]
            spans.append((start, stop))
        return spans


def _common_start(one: str, other: str) -> str:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, len(other))]


_encoder = lru_cache(maxsize=2)(_ReleasedEncoder)
