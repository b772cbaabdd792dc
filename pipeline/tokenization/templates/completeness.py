"""Refusing a template that would lose a part of a conversation, since the model would then be trained without it."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pipeline.errors import UserError
from pipeline.tokenization.templates.answers import TAG, Exchange, exchange_at
from pipeline.tokenization.templates.chat import (
    END_THINK,
    Chat,
    Message,
    reasoning_and_answer,
    texts_in,
    with_reasoning,
    with_texts_changed,
)
from pipeline.tokenization.templates.template import (
    ANSWER,
    EXCHANGES,
    FOLLOW_UP,
    LAST_ANSWER,
    QUESTION,
    ChatTemplate,
    RefusedByTemplate,
)

_MOST_SHAPES = 4096
# A template may act on a tag, or on a switch such as /no_think, instead of writing it.
_NOT_CONTENT = re.compile(rf"{TAG}|(?<!\S)/\w+")
_REMEDY = "Use a template that writes it, or take it out of the row"


def check_template(template: ChatTemplate, name: str) -> None:
    """Refuse one that can't write even a plain conversation. `name` says where it is from."""
    try:
        text = template.try_on(EXCHANGES)
    except RefusedByTemplate as error:
        raise UserError(f"{name} can't write two plain questions and their answers: {error}.") from None
    for message in EXCHANGES:
        if message["content"] not in text:
            raise UserError(
                f"{name} leaves out the text of the {message['role']}'s messages. It is given `messages`, each with "
                "a `content` and a `role` such as user or assistant. Does it look for other names, such as `human`?"
            )

    def between(first: str, second: str) -> str:
        return text.partition(first)[2].partition(second)[0]

    if between(QUESTION, ANSWER) == between(ANSWER, FOLLOW_UP) == between(FOLLOW_UP, LAST_ANSWER):
        raise UserError(
            f"{name} writes the user's and the assistant's messages alike, so it loses their roles. It is given "
            "the roles user and assistant. Does it look for other names, such as `human`?"
        )


@dataclass(frozen=True)
class _Tag:
    """A word that is added to one part of a conversation, to see whether the template writes that part."""

    word: str
    part: str
    """In words, for an error."""
    message: int


class Completeness:
    """Checks each conversation twice, since a short text may be found in its rendering by chance.

    Its own words must be there. And so must tags that are added to its parts, which is tried once for each shape of
    conversation.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._lost_by_shape: dict[Hashable, str | None] = {}

    def check(self, chat: Chat, exchanges: Sequence[Exchange]) -> None:
        """`exchanges` are those of the answers that are learned."""
        shape = _shape_of(chat)
        if shape not in self._lost_by_shape:
            if len(self._lost_by_shape) >= _MOST_SHAPES:
                self._lost_by_shape.clear()
            self._lost_by_shape[shape] = self._lost_part(chat) or self._lost_role(chat)
        if lost := self._lost_by_shape[shape] or _lost_words(chat, exchanges):
            raise RefusedByTemplate(f"the chat template leaves out {lost}. {_REMEDY}")

    def _lost_part(self, chat: Chat) -> str | None:
        tagged, tags = _tagged(chat)
        exchange = cache(partial(exchange_at, self._template, tagged))
        with suppress(RefusedByTemplate):  # It may know its tools by their names.
            last = exchange(chat.learned[-1])
            for tag in tags:
                if tag.word not in last.prompt and tag.word not in last.answer:
                    first = exchange(next(index for index in chat.learned if index >= tag.message))
                    if tag.word not in first.prompt + first.answer:
                        return tag.part
        return None

    def _lost_role(self, chat: Chat) -> str | None:
        """A template that knows only the user takes all others for the assistant."""
        messages = chat.messages
        firsts = {message["role"]: index for index, message in reversed(list(enumerate(messages)))}
        for role, index in firsts.items():
            if role not in ("user", "assistant"):
                changed = [*messages[:index], messages[index] | {"role": "assistant"}, *messages[index + 1 :]]
                with suppress(RefusedByTemplate):
                    if self._template.render(replace(chat, messages=changed)) == self._template.render(chat):
                        return f"the role {role}, whose messages it writes as the assistant's"
        return None


def is_text(variable: Any) -> bool:
    """Whether one of `chat_template_kwargs` has something to say, unlike a switch such as `true` or `high`."""
    return len(variable.split()) > 1 if isinstance(variable, str) else any(texts_in(variable))


def _shape_of(chat: Chat) -> Hashable:
    messages = tuple(
        (message["role"], *message, _kind_of(message["content"]), len(message.get("tool_calls", ())))
        for message in chat.messages
    )
    variables = tuple((name, is_text(value) or repr(value)) for name, value in chat.variables.items())
    return messages, tuple(chat.learned), len(chat.tools or ()), variables


def _kind_of(content: Any) -> tuple[bool, bool] | None:
    return (bool(content.strip()), END_THINK in content) if isinstance(content, str) else None


def _tagged(chat: Chat) -> tuple[Chat, list[_Tag]]:
    tags: list[_Tag] = []

    def tag(part: str, message: int, text: str) -> str:
        if not text.strip():
            return text
        tags.append(_Tag(f"Xtag{len(tags)}X", part, message))
        return text + tags[-1].word

    def tagged_message(index: int, message: Message) -> Message:
        content = with_texts_changed(message["content"], partial(tag, _text_of(message), index))
        message = message | {"content": content}
        # An answer that isn't learned is only an earlier turn, whose reasoning a template may drop.
        if index in chat.learned and "reasoning_content" in message:
            message = with_reasoning(message, tag("an answer's reasoning", index, message["reasoning_content"]))
        if "tool_calls" in message:
            part = "a tool call" if len(message["tool_calls"]) == 1 else "one of an answer's several tool calls"
            message["tool_calls"] = [_named(call, partial(tag, part, index)) for call in message["tool_calls"]]
        return message

    variables = {
        name: with_texts_changed(value, partial(tag, f"chat_template_kwargs.{name}", 0))
        for name, value in chat.variables.items()
        if is_text(value) and (isinstance(value, str) or all(isinstance(item, str) for item in value))
    }
    tools = chat.tools and [_named(tool, partial(tag, "the row's tools", 0)) for tool in chat.tools]
    messages = [tagged_message(*each) for each in enumerate(chat.messages)]
    return Chat(messages, chat.learned, tools, {**chat.variables, **variables}), tags


def _named(tool: dict[str, Any], change: Any) -> dict[str, Any]:
    """A tool or a call, with its name changed."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _named(tool["function"], change)}
    return tool | {"name": change(tool["name"])} if isinstance(tool.get("name"), str) else tool


def _lost_words(chat: Chat, exchanges: Sequence[Exchange]) -> str | None:
    """A message belongs in the first exchange that has it, and an answer in what is learned of that."""
    first = 0
    for index, exchange in zip(chat.learned, exchanges, strict=True):
        for message in chat.messages[first:index]:
            content = reasoning_and_answer(message)[1] if message["role"] == "assistant" else message["content"]
            if isinstance(content, str) and not _is_written(content, exchange.prompt):
                return f"some of {_text_of(message)}"
        for part, text in _parts_of_answer(chat.messages[index]):
            if not _is_written(text, exchange.answer):
                return part
        first = index + 1
    return None


def _parts_of_answer(message: Message) -> Iterator[tuple[str, str]]:
    reasoning, answer = reasoning_and_answer(message)
    yield "an answer's reasoning", reasoning
    yield "some of an answer", answer
    for call in message.get("tool_calls", ()):
        for text in texts_in(call["function"]["arguments"]):
            yield "a tool call's arguments", text


def _is_written(text: str, rendering: str) -> bool:
    """As it is, or as JSON, or with other white space."""
    text = text.strip()
    if rendering.rfind(text) >= 0:  # It is near the end, in a long conversation.
        return True
    if any(json.dumps(text, ensure_ascii=escapes)[1:-1] in rendering for escapes in (False, True)):
        return True
    position, rendering = 0, rendering.casefold()
    for word in re.findall(r"\w+", _NOT_CONTENT.sub(" ", text).casefold()):
        position = rendering.find(word, position)
        if position < 0:
            return False
    return True


def _text_of(message: Message) -> str:
    return "a tool's result" if message["role"] == "tool" else f"the text of the {message['role']}'s message"
