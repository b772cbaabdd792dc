"""One message of a conversation, from any of the spellings that datasets use to the one that transformers takes.

A ValueError says what is wrong with it.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.tokenization.templates.chat import END_THINK, REASONING_KEYS, Message, with_reasoning

_CALL = "function_call"  # ShareGPT's role for an answer that is a tool call
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    "human": "user",
    **dict.fromkeys(("gpt", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "function_response", "tool_response"), "tool"),
    "tool_call": _CALL,
}
_SAYS_LEARN = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "label", "kto_tag")
MARKS = dict.fromkeys(_SAYS_LEARN, True) | {"mask": False, "masked": False}
"""The keys that say whether to learn an answer, each with the value that says yes."""

_TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "desirable"), True),
    **dict.fromkeys(("false", "0", "0.0", "undesirable"), False),
}
_NAMES = ("name", "tool_call_id")
_KNOWN_KEYS = {"role", "from", "content", "value", "tool_calls", _CALL, *_NAMES, *REASONING_KEYS, *MARKS}
_EMPTY: tuple[Any, ...] = (None, "", [], {})


class Turn(NamedTuple):
    message: Message
    mark: bool | None = None
    """Whether it says that it is to be learned, if it says anything."""
    is_only_a_call: bool = False
    """It had ShareGPT's role for a call, and so belongs to any answer just before it."""


def read_turn(turn: Any) -> Turn:
    if not isinstance(turn, dict):
        raise ValueError("each message should have a role and content, or from and value")
    if len(turn) == 2:  # Nearly all have only a role and its text, which is several times as quick to read.
        speaker, text = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
        if isinstance(speaker, str) and isinstance(text, str) and _ROLES.get(speaker, _CALL) != _CALL:
            return Turn({"role": _ROLES[speaker], "content": text})
    if turn.keys() - _KNOWN_KEYS:
        _refuse_unknown_keys(turn)
    given_role = _one_of(turn, ("role", "from"))
    role = _ROLES.get(str(given_role).strip().lower())
    if role is None:
        raise ValueError(f"the role {given_role!r} is unknown. Use system, developer, user, assistant or tool")
    content, reasoning, calls = _one_of(turn, ("content", "value")), _one_of(turn, REASONING_KEYS), _calls_in(turn)
    is_only_a_call = role == _CALL
    if is_only_a_call:
        role, (content, calls) = "assistant", _written_calls(content) if content else ("", calls)
    elif isinstance(content, list) and (role != "tool" or _are_text_parts(content)):
        content, reasoning = _joined_parts(content, reasoning)
    if not isinstance(content, str | None) and role != "tool":
        raise ValueError(f"the {role}'s message is not text")

    message = {"role": role, "content": "" if content is None else content}
    message |= {key: str(turn[key]) for key in _NAMES if turn.get(key) not in _EMPTY}
    if (reasoning or calls) and role != "assistant":
        raise ValueError(f"the {role}'s message has {'reasoning' if reasoning else 'tool calls'}, as only answers may")
    if reasoning:
        if not isinstance(reasoning, str):
            raise ValueError("an answer's reasoning is not text")
        message = with_reasoning(message, reasoning)
    if calls:
        message["tool_calls"] = list(map(_call, calls))
    return Turn(message, mark_of(turn), is_only_a_call)


def mark_of(record: Mapping[str, Any]) -> bool | None:
    """Whether a message or a row is to be learned. None if it doesn't say."""
    said = []
    for key in MARKS.keys() & record.keys():
        if record[key] in _EMPTY:
            continue
        if (truth := truth_of(record[key])) is None:
            raise ValueError(
                f"{key!r} should say whether to learn an answer, with true, false, 1 or 0. Answers can't be weighted. "
                "If it means something else, rename it"
            )
        said.append(truth == MARKS[key])
    return all(said) if said else None


def truth_of(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower())


def parsed(value: Any, name: str) -> Any:
    """A table's cell, or a column whose layout varies, may hold its value as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is text that is not JSON") from None


def _refuse_unknown_keys(turn: dict[str, Any]) -> None:
    unknown = [key for key, value in turn.items() if key not in _KNOWN_KEYS and value not in _EMPTY]
    if unknown:
        names = ", ".join(repr(key[:40]) for key in unknown[:10])
        raise ValueError(f"a message has {names}, which can't be trained on. Take that out of the messages")


def _one_of(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The value that several keys are names for."""
    found = None
    for key in keys:
        value = turn.get(key)
        if value is None or value == "":
            continue
        if found is not None and value != found:
            raise ValueError(f"a message has more than one of {', '.join(keys)}, and they differ. Keep one")
        found = value
    return found


def _are_text_parts(content: list[Any]) -> bool:
    """A tool's result may also be any list that the tool returned."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return bool(kinds) and all(kind in ("text", "image", "image_url", "audio", "video") for kind in kinds)


def _joined_parts(parts: list[Any], reasoning: Any) -> tuple[str, Any]:
    """The text and the reasoning of content that is a list."""
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        kind = given.pop("type", "text")
        if kind not in ("text", "input_text", "output_text", *REASONING_KEYS):
            raise ValueError(f"a message has a part of the type {str(kind)[:40]!r}, and only text can be trained on")
        text = next((given.pop(key) for key in ("text", kind, "content") if key in given), part)
        if others := [key for key, value in given.items() if value not in _EMPTY]:
            raise ValueError(f"a part of a message has {others[0][:40]!r}, and only text can be trained on")
        if not isinstance(text, str):
            raise ValueError("a part of a message is not text")
        (thoughts if kind in REASONING_KEYS else texts).append(text)
    if thoughts and reasoning:
        raise ValueError("a message has reasoning both in its content and under a key of its own. Keep one")
    return "".join(texts), reasoning or "".join(thoughts)


def _calls_in(turn: dict[str, Any]) -> list[Any]:
    given = _one_of(turn, ("tool_calls", _CALL))
    calls = parsed(given, "a message's tool_calls")
    return calls if isinstance(calls, list) else [calls] if calls else []


def _written_calls(content: Any) -> tuple[str, list[Any]]:
    """ShareGPT has a call, or a list of them, as JSON text. Reasoning may come before it."""
    thought, tag = "", ""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        thought, tag, rest = content.partition(END_THINK)
        content = rest if tag else content
    calls = parsed(content, "a function call")
    return thought + tag if tag else "", calls if isinstance(calls, list) else [calls]


def _call(call: Any) -> dict[str, Any]:
    """As OpenAI's API has it, which every template reads."""
    if isinstance(call, dict) and not call.get("function"):
        inner = {key: value for key, value in call.items() if key not in ("id", "type", "function")}
        call = {key: call[key] for key in ("id", "type") if call.get(key)} | {"function": inner}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool call should have a name and arguments, by themselves or under `function`")
    if others := [key for key, value in function.items() if key not in ("name", "arguments") and value not in _EMPTY]:
        raise ValueError(f"a tool call has {others[0][:40]!r}. It should have a name and arguments")
    arguments = function.get("arguments") or {}
    if not isinstance(parsed(arguments, "a tool call's `arguments`"), dict):
        raise ValueError("a tool call's arguments should be an object, or its JSON text")
    return {"type": "function"} | call | {"function": {"name": function["name"], "arguments": arguments}}
