"""A conversation, in the form in which transformers gives one to a template."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Templates read one or another, so a message has its reasoning under all of them."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learned: Sequence[int] = ()
    """The indices of the answers that are trained on."""
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    """A row's `chat_template_kwargs`."""


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_KEYS, reasoning)


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """The reasoning may have a key of its own, or stand in the content, before `</think>`."""
    inline, tag, answer = message["content"].rpartition(END_THINK)
    if "reasoning_content" in message or not tag:
        return message.get("reasoning_content", ""), message["content"]
    return inline.strip().removeprefix(THINK), answer


def texts_in(value: Any) -> Iterator[str]:
    """The strings anywhere in a JSON value, except its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def with_texts_changed(value: Any, change: Callable[[str], str], keys_too: bool = False) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            change(key) if keys_too else key: with_texts_changed(item, change, keys_too) for key, item in value.items()
        }
    return [with_texts_changed(item, change, keys_too) for item in value] if isinstance(value, list) else value
