"""A chat template, and what it does. Nothing declares that, so it is found by trying it on made-up conversations."""

import datetime
import json
import os
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jinja2

from pipeline.errors import UserError
from pipeline.tokenization.templates.chat import END_THINK, THINK, Chat, Message
from pipeline.tokenization.templates.sandbox import compiled, variables_read

QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER = "XfirstquestionX", "XfirstanswerX", "XsecondquestionX", "XsecondanswerX"
EXCHANGES: list[Message] = [
    {"role": ("user", "assistant")[index % 2], "content": text}
    for index, text in enumerate((QUESTION, ANSWER, FOLLOW_UP, LAST_ANSWER))
]
SYSTEM: Message = {"role": "system", "content": "XsystemX"}

_ARGUMENTS = {"key": ANSWER}
_TOOL_RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": "123456789", "content": FOLLOW_UP}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tool",
            "description": "A tool.",
            "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
        },
    }
]


class RefusedByTemplate(UserError):
    """The template can't write this conversation."""


@dataclass(frozen=True)
class AnswerEnding:
    """How an answer ends. Where the template doesn't write `token`, `replacement` takes the place of its `closing`."""

    token: str
    replacement: str
    closing: str = ""


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        date: datetime.date,
        roles: Mapping[str, str],
        added_tokens: Iterable[str] = (),
        document_end: str = "",
    ) -> None:
        """`sources` has the `default` template, and may have one for `tool_use`. `roles` are such as `eos_token`."""
        self._sources, self._document_end = sources, document_end
        self._variables: dict[str, Any] = {"documents": None, "strftime_now": date.strftime, **roles}
        markers = {token for token in added_tokens if token.strip()} - {THINK, END_THINK}
        self._markers = any_of(markers)
        """Finds the added tokens that may begin or end a turn."""

    def reads(self, variable: str) -> bool:
        return any(variable in variables_read(source) for source in self._sources.values())

    def render(self, chat: Chat, count: int | None = None, add_generation_prompt: bool = False) -> str:
        """The text of transformers' `apply_chat_template`, for the first `count` messages."""
        source = self._sources["tool_use" if chat.tools is not None and "tool_use" in self._sources else "default"]
        given = {"messages": chat.messages[:count], "tools": chat.tools, "add_generation_prompt": add_generation_prompt}
        try:
            return compiled(source).render({**self._variables, **chat.variables, **given})
        except Exception as error:  # A template is a program, and may raise anything.
            raise RefusedByTemplate(_describe(error)) from None

    def try_on(
        self, messages: Sequence[Message], add_generation_prompt: bool = False, tools: list[Any] | None = None
    ) -> str:
        """For a made-up conversation. It is given a system prompt if the template insists on one."""
        with suppress(RefusedByTemplate):
            return self.render(Chat(list(messages), tools=tools), None, add_generation_prompt)
        return self.render(Chat([SYSTEM, *messages], tools=tools), None, add_generation_prompt)

    def adapted(self, chat: Chat) -> Chat:
        """With tools' arguments and results as objects or as JSON text, whichever the template writes properly."""
        if not any("tool_calls" in message or message["role"] == "tool" for message in chat.messages):
            return chat
        return replace(chat, messages=list(map(self._adapted, chat.messages)))

    def question_in(self, prompt: str) -> str:
        """The user's last words in a text that ends with the generation prompt. All of it, if they can't be told."""
        with suppress(RefusedByTemplate):
            before_first, _, rest = self.try_on(EXCHANGES[:3], add_generation_prompt=True).partition(QUESTION)
            before_second, _, closing = rest.partition(FOLLOW_UP)
            opening = os.path.commonprefix([before_first[::-1], before_second[::-1]])[::-1].lstrip()  # noqa: RUF071
            closing = found[0] if (found := self._markers.search(closing)) else closing.strip()
            if opening and closing and opening in prompt:
                return prompt.rpartition(opening)[2].partition(closing)[0].strip()
        return prompt

    def ending_of(self, answer: Message) -> AnswerEnding:
        return self._call_ending if "tool_calls" in answer else self._ending

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Those that end an answer or a tool call."""
        return list(dict.fromkeys((self._ending.token, self._call_ending.token)))

    @cached_property
    def _ending(self) -> AnswerEnding:
        closing = self._written_after(ANSWER, EXCHANGES[:2])
        following = self._written_after(ANSWER, EXCHANGES[:3], prompts=True)
        if written := self._markers.findall(closing):
            token = self._last_of_turn(written, following.partition(FOLLOW_UP)[0])
            return AnswerEnding(token, token)
        return self._opening_of_next_turn(closing, following) or AnswerEnding(
            self._document_end, self._document_end, closing
        )

    def _last_of_turn(self, written: list[str], before_next_question: str) -> str:
        """Of the markers after a last answer. Some may end the whole text, as Phi-3's do, or begin another turn.

        The answer's own are the one that ends a question too, and any that only answers have, wherever they stand.
        """
        before, _, after = self._rendered(EXCHANGES[:1], prompts=True).partition(QUESTION)
        ends_question = self._markers.findall(after)[:1]
        own = [
            token
            for token in written
            if token in ends_question or (token in before_next_question and token not in before + after)
        ]
        eos_token = self._variables.get("eos_token", "")
        return own[-1] if own else eos_token if eos_token in written else written[-1]

    @cached_property
    def _call_ending(self) -> AnswerEnding:
        call = [EXCHANGES[0], _calling(_ARGUMENTS if dict in self._argument_types else json.dumps(_ARGUMENTS))]
        closing, usual = self._written_after(ANSWER, call, tools=_TOOLS), self._ending
        written = self._markers.findall(closing)
        if not closing or usual.token in written:
            return usual
        if written and usual.token in self._written_after(ANSWER, EXCHANGES[:2]):  # as gpt-oss's <|call|>
            return AnswerEnding(written[-1], written[-1])
        following = self._written_after(ANSWER, [*call, _TOOL_RESULT], prompts=True, tools=_TOOLS)
        ending = self._opening_of_next_turn(closing, following)
        return ending or usual

    def _opening_of_next_turn(self, closing: str, following: str) -> AnswerEnding | None:
        """GLM's template has no end of a turn. Its models stop by writing the marker that begins the next one."""
        rest = following.removeprefix(closing)
        found = self._markers.search(rest)
        if found is None or rest[: found.start()].strip():
            return None
        return AnswerEnding(found[0], rest[: found.end()])

    def _written_after(
        self, text: str, messages: Sequence[Message], prompts: bool = False, tools: list[Any] | None = None
    ) -> str:
        """Empty if the template refuses those messages, or leaves `text` out."""
        _, found, after = self._rendered(messages, prompts, tools).rpartition(text)
        return after if found else ""

    def _rendered(self, messages: Sequence[Message], prompts: bool = False, tools: list[Any] | None = None) -> str:
        try:
            return self.try_on(messages, prompts, tools)
        except RefusedByTemplate:
            return ""

    def _adapted(self, message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(self._adapted_call, message["tool_calls"]))}
        if isinstance(message["content"], str) or self._takes_objects_as_results:
            return message
        return message | {"content": json.dumps(message["content"], ensure_ascii=False)}

    def _adapted_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if type(arguments) in self._argument_types:
            return call
        other = (
            json.loads(arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return call | {"function": call["function"] | {"arguments": other}}

    @cached_property
    def _argument_types(self) -> set[type]:
        """Given the wrong one, a template fails, or writes JSON within JSON, or Python's spelling of a dict."""
        forms: dict[type, Any] = {dict: _ARGUMENTS, str: json.dumps(_ARGUMENTS)}
        proper = {kind for kind, form in forms.items() if self._writes_properly([EXCHANGES[0], _calling(form)])}
        return proper or {dict}

    @cached_property
    def _takes_objects_as_results(self) -> bool:
        call = self._adapted(_calling({}))
        return self._writes_properly([EXCHANGES[0], call, _TOOL_RESULT | {"content": _ARGUMENTS}])

    def _writes_properly(self, messages: list[Message]) -> bool:
        after = self._written_after(ANSWER, messages, tools=_TOOLS)
        return bool(after) and not after.startswith(("'}", '\\"'))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest that stands at a place. Without any tokens it finds nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _calling(arguments: Any) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "tool", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _describe(error: Exception) -> str:
    if type(error) is jinja2.TemplateError:  # from its own raise_exception
        return f"the chat template refuses the conversation ({error})"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
    line = error.lineno if isinstance(error, jinja2.TemplateSyntaxError) else lines[-1] if lines else None
    return f"the chat template fails{f' in its line {line}' if line else ''} ({type(error).__name__}: {error})"
