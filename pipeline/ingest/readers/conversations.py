"""`format: chat`: the conversation in a record, in any of the layouts that datasets use."""

import re
from decimal import Decimal
from typing import Any

import orjson

from pipeline.ingest.readers.messages import MARKS, Turn, mark_of, parsed, read_turn, truth_of
from pipeline.ingest.readers.rows import BrokenRow, ChatRecord, Conversation, field_at, no_field
from pipeline.recipe.schema import Source
from pipeline.tokenization.templates.chat import Chat, Message

MOST_MESSAGES = 1000
"""Each answer is rendered with all that comes before it, so the time for a conversation grows with its square."""

LAYOUT_FIELDS = ("messages", "conversations", "prompt", "instruction")
"""One of these is in every record, unless `text_field` names another."""

_OF_ANY_LAYOUT = ("system", "tools", "functions", "chat_template_kwargs", *MARKS)
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "strftime_now")
# Either quote, since pandas writes a list to CSV in Python's spelling. That has to be refused, not learned as text.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""", re.S)


def chat_fields(source: Source) -> tuple[str, ...]:
    """The columns that may hold a conversation or a part of one."""
    if source.field == "text":
        return (*LAYOUT_FIELDS, "completion", "input", "output", "history", *_OF_ANY_LAYOUT)
    return (source.field, source.field.partition(".")[0], "prompt", *_OF_ANY_LAYOUT)


def read_conversation(row: ChatRecord, source: Source) -> Conversation | BrokenRow:
    try:
        return _conversation(row, source)
    except ValueError as error:
        return BrokenRow(row.span, row.number, str(error))
    except RecursionError:
        return BrokenRow(row.span, row.number, "the row is nested too deep")


class _Fields:
    """A record's fields. What is never taken from it is unused."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.left = dict(record)

    def has(self, name: str) -> bool:
        return self.left.get(name) not in (None, "")

    def take(self, name: str) -> Any:
        """None if it is missing or empty."""
        value = self.left.pop(name, None)
        return None if value == "" else value

    def take_parsed(self, name: str, kind: type, what: str) -> Any:
        if name not in self.left:
            return None
        value = parsed(self.take(name), repr(name))
        if not isinstance(value, kind | None):
            raise ValueError(f"{name!r} should be {what}")
        return value


def _conversation(row: ChatRecord, source: Source) -> Conversation:
    record = _plain(row.record, row.span.file.format in ("parquet", "arrow")) if row.has_other_types else row.record
    fields = _Fields(record if isinstance(record, dict) else {"messages": record})
    is_sharegpt = fields.has("conversations")
    turns = _with_system(_turns(fields, source, row), fields.take("system"))
    variables = fields.take_parsed("chat_template_kwargs", dict, "an object") or {}
    tools, variables = _tools(fields, variables, is_sharegpt), {k: v for k, v in variables.items() if k != "tools"}
    if reserved := next((name for name in _RESERVED_VARIABLES if name in variables), None):
        raise ValueError(f"chat_template_kwargs has {reserved!r}, which is not a row's to set")
    is_to_learn = mark_of({key: fields.take(key) for key in MARKS.keys() & fields.left.keys() if _is_mark(key, fields)})

    messages, unused = [turn.message for turn in turns], [f"the column {name!r}" for name in fields.left]
    unused += [f"the column {name!r}" for name in row.other_columns]
    if any(turn.mark and turn.message["role"] != "assistant" for turn in turns):
        unused.append("a mark that asks to learn a message that is not an answer")
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    learned = [] if is_to_learn is False else [index for index in answers if turns[index].mark is not False]
    if not answers:
        raise ValueError("the conversation has no answer, so there is nothing to learn from it")
    if not learned:
        return Conversation(row.span, row.number, Chat(messages), b"", unused=unused)

    cut = None if learned[-1] == len(messages) - 1 else "it ends with messages that are not learned"
    if learned[-1] >= MOST_MESSAGES:
        learned, cut = [index for index in learned if index < MOST_MESSAGES], f"it has over {MOST_MESSAGES:,} messages"
        if not learned:
            raise ValueError(f"no answer to learn is among its first {MOST_MESSAGES:,} messages, which is the limit")
    chat = Chat(messages[: learned[-1] + 1], learned, tools, variables)
    _require_questions_and_answers(chat)
    return Conversation(row.span, row.number, chat, _content_of(chat), cut, unused)


def _is_mark(key: str, fields: _Fields) -> bool:
    """A row's `label` may be its topic, and its `loss` a model's score."""
    value = fields.left[key]
    if key == "label":
        return truth_of(value) is not None or not isinstance(value, str) or value.isdecimal() or not value
    return key != "loss" or truth_of(value) is not None


def _turns(fields: _Fields, source: Source, row: ChatRecord) -> list[Turn]:
    names = [*fields.left, *row.other_columns]
    if source.field != "text":
        try:
            value = field_at(fields.left, source.field)
        except KeyError:
            raise ValueError(no_field(source, names)) from None
        fields.take(source.field if source.field in fields.left else source.field.partition(".")[0])
        turns = _listed(value, source.field)
        lacks_question = turns and turns[0].message["role"] == "assistant"  # as the `chosen` of DPO's rows may
        return [*_prompt(fields.take("prompt")), *turns] if lacks_question and fields.has("prompt") else turns
    if name := next(filter(fields.has, ("messages", "conversations")), None):
        return _listed(fields.take(name), name)
    if "prompt" in fields.left and "completion" in fields.left:
        prompt, completion = fields.take("prompt"), fields.take("completion")
        return [*_prompt(prompt), *_completion(completion, prompt)]
    if "instruction" in fields.left and "output" in fields.left:
        return _alpaca(fields)
    raise ValueError(no_field(source, names))


def _listed(value: Any, name: str) -> list[Turn]:
    value = parsed(value, f"{name!r} should be a list of messages, and")
    if not isinstance(value, list):
        raise ValueError(f"{name!r} should be a list of messages")
    turns: list[Turn] = []
    for turn in map(read_turn, value):
        if turn.is_only_a_call and turns and _belongs_to(turns[-1], turn):
            answer = turns[-1].message
            answer["tool_calls"] = [*answer.get("tool_calls", ()), *turn.message.get("tool_calls", ())]
        else:
            turns.append(turn)
    return turns


def _belongs_to(before: Turn, call: Turn) -> bool:
    is_bare = not call.message["content"] and "reasoning_content" not in call.message
    return is_bare and before.message["role"] == "assistant" and before.mark == call.mark


def _prompt(value: Any) -> list[Turn]:
    """As in TRL, the answers in a prompt are only what the completion follows."""
    turns = _listed(value, "prompt") if _is_list(value) else [read_turn({"role": "user", "content": value})]
    return [turn._replace(mark=turn.mark or False) for turn in turns]


def _completion(value: Any, prompt: Any) -> list[Turn]:
    """After a prompt that is plain text, JSON is the answer itself."""
    is_list = isinstance(value, list) or (_is_list(prompt) and _is_list(value))
    return _listed(value, "completion") if is_list else [read_turn({"role": "assistant", "content": value})]


def _is_list(value: Any) -> bool:
    """A list of messages, or text that spells one."""
    if isinstance(value, str):
        return value.rstrip().endswith("]") and bool(_MESSAGES_AS_TEXT.match(value))
    return isinstance(value, list)


def _alpaca(fields: _Fields) -> list[Turn]:
    history = fields.take_parsed("history", list, "a list of pairs, each a question and its answer") or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("'history' should be a list of pairs, each a question and its answer")
    parts = [part for part in (fields.take("instruction"), fields.take("input")) if part is not None]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("'instruction' and 'input' should be text")
    return [
        read_turn({"role": role, "content": text})
        for pair in (*history, ("\n".join(parts), fields.take("output")))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_system(turns: list[Turn], system: Any) -> list[Turn]:
    if system is None:
        return turns
    first = read_turn({"role": "system", "content": system})
    if not turns or turns[0].message["role"] != "system":
        return [first, *turns]
    if turns[0].message["content"] not in ("", first.message["content"]):
        raise ValueError("the column 'system' and the first message are different system prompts. Keep one")
    return [first, *turns[1:]]


def _tools(fields: _Fields, variables: dict[str, Any], is_sharegpt: bool) -> list[Any] | None:
    what = "a list of tools' JSON schemas"
    given = [fields.take_parsed(name, list, what) for name in ("tools", "functions")]
    are_bare = is_sharegpt or bool(given[1])
    given = [tools for tools in (*given, parsed(variables.get("tools") or None, "'tools'")) if tools]
    if not given:
        return None
    if any(tools != given[0] for tools in given):
        raise ValueError("the row gives its tools more than once, and they differ. Keep one list")
    tools = [parsed(tool, "a tool") for tool in given[0]]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' should be {what}")
    return [{"type": "function", "function": tool} if are_bare and "function" not in tool else tool for tool in tools]


def _require_questions_and_answers(chat: Chat) -> None:
    messages, has_question = chat.messages, False
    for message in messages:
        if message["role"] == "user":
            if not message["content"].strip():
                raise ValueError("a user's message is empty or has no content, so an answer's question is missing")
            has_question = True
        elif message["role"] == "assistant" and not has_question:
            raise ValueError("the conversation begins with an answer, whose question is missing")
    if not all(_has_words(messages[index]) for index in chat.learned):
        raise ValueError("an answer is empty, so there is nothing to learn from it")


def _has_words(answer: Message) -> bool:
    return bool(answer["content"].strip() or answer.get("tool_calls"))


def _content_of(chat: Chat) -> bytes:
    answers = sum(message["role"] == "assistant" for message in chat.messages)
    is_plain = not (chat.tools or chat.variables) and len(chat.learned) == answers
    try:
        return orjson.dumps(chat.messages if is_plain else [chat.messages, chat.learned, chat.tools, chat.variables])
    except orjson.JSONEncodeError as error:
        if "surrogate" in str(error):
            raise ValueError("a message has half of a surrogate pair, or is not in the source's encoding") from None
        raise ValueError(f"the row has a value that JSON can't hold ({error})") from None


def _plain(value: Any, drops_nulls: bool) -> Any:
    """As a line of JSON would give it. In a table, each object has the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _plain(item, drops_nulls) for key, item in value.items() if item is not None or not drops_nulls}
    if isinstance(value, list):
        return [_plain(item, drops_nulls) for item in value]
    return float(value) if isinstance(value, Decimal) else value
