"""`format: chat`: a record's messages, in any of the layouts that datasets use."""

import json
from typing import Any

from pipeline.ingest.readers.rows import BrokenRow, Conversation, Span, no_field
from pipeline.recipe.schema import Source

_LISTS = ("messages", "conversations")
_ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}


def chat_fields(source: Source) -> tuple[str, ...]:
    """Those that may hold a conversation or a part of one."""
    return (*_LISTS, "prompt", "completion", "system") if source.field == "text" else (source.field, "system")


def conversation_row(record: Any, span: Span, number: int, source: Source) -> Conversation | BrokenRow:
    try:
        messages = list(map(_message, _turns(record if isinstance(record, dict) else {"messages": record}, source)))
        _require_answers(messages)
    except ValueError as error:
        return BrokenRow(span, number, str(error))
    return Conversation(span, number, messages)


def _turns(record: dict[str, Any], source: Source) -> list[Any]:
    given = {name: record[name] for name in chat_fields(source) if record.get(name) not in (None, "")}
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
