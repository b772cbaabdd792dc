"""Asking a chat model through its template, for `generate --chat` and `eval --chat`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.evaluation.inputs import check_text
from pipeline.ingest.readers.messages import read_turn
from pipeline.model.loading import LoadedModel
from pipeline.tasks.files import ChatPrompt
from pipeline.terminal.console import say_unused, warn_once
from pipeline.tokenization.chat import chat_encoder
from pipeline.tokenization.templates.chat import END_THINK, THINK, Chat, Message, texts_in
from pipeline.tokenization.templates.template import RefusedByTemplate, any_of
from pipeline.tokenization.tokenizer import Tokenizer

_END_OF_PREFIX = "XendofprefixX"


def check_chats(loaded: LoadedModel) -> None:
    if not loaded.tokenizer.chat_template:
        raise UserError(
            f"{loaded.description} has no chat template. Leave out --chat, or train it on conversations with "
            "data.chat_template."
        )


def chat_of(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] | None, variables: Mapping[str, Any] | None
) -> Chat:
    """The messages are read as those of a training file are."""
    try:
        chat = Chat(
            [read_turn(dict(each)).message for each in messages], (), list(tools or ()) or None, variables or {}
        )
    except ValueError as error:
        raise UserError(f"The prompt can't be used: {error}.") from None
    for text in texts_in([chat.messages, chat.tools, chat.variables]):
        check_text(text, "The prompt")
    return chat


def read_tools(path: Path) -> list[Any]:
    try:
        tools = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"--tools {path} can't be read as JSON in UTF-8: {error}.") from None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"--tools {path} should hold a list of tools' JSON schemas, as a row's `tools` does.")
    return tools


def prompt_ids(loaded: LoadedModel, chat: Chat) -> list[int]:
    check_chats(loaded)
    for name in (*chat.variables, *(["tools"] if chat.tools else [])):
        if not loaded.tokenizer.template.reads(name):
            say_unused(name, f"the chat template of {loaded.description} doesn't read it")
    try:
        return chat_encoder(loaded.tokenizer, "tokenizers").prompt(chat)
    except RefusedByTemplate as error:
        raise UserError(f"{loaded.description} can't be asked this: {error}.") from None


def answer_in(tokenizer: Tokenizer, written: str) -> str:
    """What a model wrote, as the content of an earlier turn.

    The template writes its own markers again, such as gpt-oss's channels, and the answer is what comes last among them.
    """
    markers = any_of(set(tokenizer.special_tokens) - {THINK, END_THINK})
    return next((text for text in reversed(markers.split(written)) if text.strip()), "")


def task_prompts(loaded: LoadedModel) -> ChatPrompt:
    """As lm-evaluation-harness makes them. Without a generation prompt, the model goes on with the last message."""
    check_chats(loaded)
    template = loaded.tokenizer.template

    def render(messages: list[Message], add_generation_prompt: bool) -> str:
        if add_generation_prompt:
            return template.render(Chat(messages), add_generation_prompt=True)
        *earlier, begun = messages
        marked = begun | {"content": f"{begun['content']}{_END_OF_PREFIX} "}
        text, _, after = template.render(Chat([*earlier, marked])).rpartition(_END_OF_PREFIX)
        return text if after.startswith(" ") else text.rstrip()  # The template trims messages.

    def prompt(messages: list[Message], add_generation_prompt: bool = True) -> str:
        try:
            return render(messages, add_generation_prompt)
        except RefusedByTemplate as error:
            if messages[0]["role"] != "system":
                raise UserError(f"{loaded.description} can't be asked a task's question: {error}.") from None
        warn_once("the chat template takes no system prompt, so a task's description is left out, as in the harness.")
        return prompt(messages[1:], add_generation_prompt)

    return prompt
