"""The template that `data.chat_template` names, and the special tokens that it needs."""

import datetime
import json
import re
from contextlib import suppress
from pathlib import Path

from jinja2 import TemplateSyntaxError

from pipeline.errors import UserError
from pipeline.tokenization.templates.chat import END_THINK, THINK
from pipeline.tokenization.templates.sandbox import compiled, variables_read
from pipeline.tokenization.templates.template import EXCHANGES, SYSTEM, ChatTemplate, RefusedByTemplate

_BARS = "|\uff5c"  # DeepSeek's are full width.
_WITH_A_BAR = re.compile(rf"<[{_BARS}][\w\u2581]+[{_BARS}]?>|<\w+[{_BARS}]>|\[\|\w+\|\]")
_ANY_MARKER = re.compile(rf"{_WITH_A_BAR.pattern}|</?\w+>|\[/?[A-Z_]{{3,}}\]")


def read_chat_template(name: str) -> str:
    """The text of `chatml`, or of a Jinja file."""
    path = Path(__file__).with_name("chatml.jinja") if name == "chatml" else Path(name)
    try:
        source = path.read_text(encoding="utf-8-sig")
        compiled(source)
    except (OSError, UnicodeError) as error:
        raise UserError(f"data.chat_template should be `chatml` or a Jinja file in UTF-8: {error}.") from None
    except TemplateSyntaxError as error:
        refuse_other_files(name, source)
        raise UserError(f"data.chat_template {name}, line {error.lineno}: {error.message}. Correct it.") from None
    if not source:
        raise UserError(f"data.chat_template {name} is an empty file, not a chat template.")
    return source


def refuse_other_files(name: str, source: str) -> None:
    """Any text is valid Jinja, and a tokenizer_config.json even has a template inside it."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.JSONDecoder().raw_decode(source.lstrip())[0], dict | list):
            raise UserError(
                f"data.chat_template {name} is JSON, not a Jinja template. If it has one under `chat_template`, save "
                "that text in a file of its own."
            )
    with suppress(TemplateSyntaxError):
        if "messages" not in variables_read(source):
            raise UserError(f"data.chat_template {name} never reads `messages`, so it is not a chat template.")


def markers_of(source: str) -> list[str]:
    """Its special tokens: any that is spelled as `<|im_end|>` is, and any tag that it writes around plain turns.

    The tags of reasoning and of tool calls stay ordinary text, since a server has to see them in the output.
    """
    template = ChatTemplate({"default": source}, datetime.date.min, {"bos_token": "", "eos_token": ""})
    found = _WITH_A_BAR.findall(source)
    for messages in (EXCHANGES, [SYSTEM, *EXCHANGES]):
        with suppress(RefusedByTemplate):
            found += _ANY_MARKER.findall(template.try_on(messages, add_generation_prompt=True))
    return [marker for marker in dict.fromkeys(found) if marker not in (THINK, END_THINK)]
