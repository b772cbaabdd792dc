"""What a model must write for each answer of a conversation, and what it is given when it does.

In use, a model gets the earlier messages and the generation prompt, and writes until a token stops it. So each answer
is rendered in just that way. Answers share a training sequence for as long as the template leaves earlier turns as
they were. Qwen3's doesn't, since it drops their reasoning.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

from pipeline.tokenization.templates.chat import END_THINK, THINK, Chat, Message, reasoning_and_answer
from pipeline.tokenization.templates.template import ChatTemplate, RefusedByTemplate

TAG = r"<[^\s<>]+>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]"
"""What a template's markers look like."""

_UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_LANDMARK = "XlandmarkX"


@dataclass(frozen=True)
class Exchange:
    prompt: str
    """All that the model is given."""
    answer: str
    """All that it must write, through the token that stops it."""
    after: str
    """What the template writes after that token, such as a newline."""


def exchange_at(template: ChatTemplate, chat: Chat, index: int) -> Exchange:
    """For the answer that is message `index`."""
    prompt, whole = template.render(chat, index, add_generation_prompt=True), template.render(chat, index + 1)
    written = whole[len(prompt) :] if whole.startswith(prompt) else _answer_alone(template, chat, index)
    ending = template.ending_of(chat.messages[index])
    answer, token, after = written.rpartition(ending.token)
    if not token:
        answer, token, after = written.removesuffix(ending.closing), ending.replacement, ""
    for stop in template.stop_tokens:
        if stop in answer:
            raise RefusedByTemplate(f"the chat template writes {stop} inside an answer, and a model would stop there")
    return Exchange(prompt, answer + token, after)


def sequences_of(exchanges: Iterable[Exchange]) -> list[list[str]]:
    """Each training sequence as texts that are in turn given and learned. It begins and ends with one that is given."""
    sequences: list[list[str]] = []
    so_far = ""
    for exchange in exchanges:
        if so_far and exchange.prompt.startswith(so_far):
            sequences[-1][-1:] = [exchange.prompt[len(so_far) :], exchange.answer, exchange.after]
        else:
            sequences.append([exchange.prompt, exchange.answer, exchange.after])
        so_far = exchange.prompt + exchange.answer
    return sequences


def _answer_alone(template: ChatTemplate, chat: Chat, index: int) -> str:
    """For a template whose text with the answer doesn't begin with its text without.

    It may write the earlier turns in another way then, as Mistral's moves the system prompt. So the two are compared
    only from the end of the message before the answer. Or its generation prompt may have more than a finished turn has.
    """
    *earlier, question, answer = chat.messages[: index + 1]
    content = question["content"] if isinstance(question["content"], str) else ""
    marked = replace(chat, messages=[*earlier, question | {"content": content + _LANDMARK}, answer])
    cue = template.render(marked, index, add_generation_prompt=True).rpartition(_LANDMARK)[2]
    whole = template.render(marked).rpartition(_LANDMARK)[2]
    pairs = zip(_UNIT.findall(cue), _UNIT.finditer(whole), strict=False)
    shared = sum(len(unit) for unit, _ in takewhile(lambda pair: pair[0] == pair[1][0], pairs))
    return _after_cue(cue[shared:], whole[shared:], answer)


def _after_cue(cue: str, written: str, answer: Message) -> str:
    """`cue` is the rest of the generation prompt, and `written` the rest of the turn, from where the two part."""
    if cue.rstrip().endswith(THINK) and END_THINK not in written:  # DeepSeek-R1's never writes a turn's reasoning.
        reasoning, _ = reasoning_and_answer(answer)
        return f"{reasoning.strip()}\n{END_THINK}\n\n{written.lstrip()}"
    if repeated := next((tag for tag in re.findall(TAG, cue) if tag in written), None):
        raise RefusedByTemplate(
            f"an answer has reasoning, and the template's generation prompt has already closed it with {repeated}. "
            "Turn thinking on in the row's chat_template_kwargs, as with enable_thinking: true"
        )
    return written
