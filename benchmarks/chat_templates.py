"""Check published chat templates against transformers: `python benchmarks/chat_templates.py FOLDER`.

FOLDER has a .jinja file for each, as TRL's and Axolotl's repositories do. Each template is given several conversations,
with a tokenizer of bytes and its own markers. For every answer:

- What comes before its labels must be what `apply_chat_template` gives for the earlier messages, with the generation
  prompt, token for token.
- Its labels must end with a token at which the export stops, and have no such token earlier.
- If the template marks the assistant's words, the labels must be the marked text that follows the generation prompt,
  as far as that token.

A template may refuse a conversation, as one without tools has to. The table counts each reason.
"""

import argparse
import re
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.ingest.readers.messages import read_turn
from pipeline.recipe.schema.data import CHAT_DATE
from pipeline.tokenization.chat import ChatEncoder
from pipeline.tokenization.templates.chat import Chat
from pipeline.tokenization.templates.completeness import check_template
from pipeline.tokenization.templates.template import RefusedByTemplate
from pipeline.tokenization.tokenizer import Tokenizer, load_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "In a city.", "parameters": CITY}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abc123xyz", "content": "4 degrees"}


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def assistant(text: str, **more: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": text, **more}


PLAIN = [user("Name a colour."), assistant("Red."), user("Another?"), assistant("Green.\n\nOr blue.")]
THOUGHT = [PLAIN[0], assistant("Red.", reasoning="Any will do."), PLAIN[2], assistant("Green.", reasoning="Not red.")]
CONVERSATIONS = {
    "plain": (PLAIN, None, {}),
    "system": ([{"role": "system", "content": "Be brief."}, *PLAIN], None, {}),
    "no thinking": (PLAIN, None, {"enable_thinking": False}),
    "reasoning": (THOUGHT, None, {"enable_thinking": True}),
    "tools": ([user("Is Oslo cold?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Yes."), *PLAIN], TOOLS, {}),
}


def problems_with(tokenizer: Tokenizer, chat: Chat, is_marked: bool, show: bool) -> list[str]:
    stock, adapted = tokenizer.pretrained, tokenizer.template.adapted(chat)
    options = {"tools": chat.tools, **chat.variables}
    found = [
        ([token for run in runs[:place] for token in run.tolist()], runs[place].tolist())
        for runs in ChatEncoder(tokenizer, "tokenizers").encode(chat).sequences
        for place in range(1, len(runs), 2)
    ]
    problems = []
    for index, (given, learned) in zip(chat.learned, found, strict=True):
        prompt = stock.apply_chat_template(adapted.messages[:index], add_generation_prompt=True, **options)["input_ids"]
        text = tokenizer.decode(learned)
        if show:
            print(f"    {tokenizer.decode(given)[-40:]!r} {text!r}")
        if given != prompt:
            problems.append(f"message {index} has another prompt")
        if [token in tokenizer.stop_ids for token in learned] != [*[False] * (len(learned) - 1), True]:
            problems.append(f"message {index} doesn't stop at its end: {text!r}")
        if is_marked:
            whole = stock.apply_chat_template(
                adapted.messages[: index + 1], return_assistant_tokens_mask=True, **options
            )
            pairs = list(zip(whole["input_ids"], whole["assistant_masks"], strict=True))
            ids = [token for token, mark in pairs[len(prompt) :] if mark]
            marked = tokenizer.decode(takewhile(lambda token: token not in tokenizer.stop_ids, ids))
            has_prompt = whole["input_ids"][: len(prompt)] == prompt
            if has_prompt and marked.strip() != tokenizer.decode(learned[:-1]).strip():
                problems.append(f"message {index} has labels on {text!r} and marks on {marked!r}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for the files' names")
    parser.add_argument("--show", action="store_true", help="print what is learned of each answer")
    arguments = parser.parse_args()
    counts = Counter[str]()
    for file in sorted(path for path in arguments.folder.glob("*.jinja") if re.search(arguments.only, path.name)):
        source = file.read_text()
        tokenizer = load_tokenizer("bytes", chat_template=str(file))
        # transformers would write today's date.
        tokenizer.pretrained.chat_template = re.sub(
            r"strftime_now\(([\"'])(.*?)\1\)", lambda call: repr(CHAT_DATE.strftime(call[2])), source
        )
        try:
            check_template(tokenizer.template, file.name)
        except UserError as error:
            print(error)
            counts["templates that are refused"] += 1
            continue
        is_marked = bool(re.search(r"\{%-?\s*generation", source))
        counts.update(["templates", *(["templates that mark answers"] if is_marked else [])])
        print(f"{file.stem}: stops at {' '.join(tokenizer.template.stop_tokens)}")
        for name, (turns, tools, variables) in CONVERSATIONS.items():
            messages = [read_turn(turn).message for turn in turns]
            learned = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            try:
                problems = problems_with(
                    tokenizer, Chat(messages, learned, tools, variables), is_marked, arguments.show
                )
            except RefusedByTemplate as error:
                counts[f"{name}: refused, since {str(error).partition('. ')[0]}"] += 1
                continue
            counts[f"{name}: {'DIFFERS' if problems else 'agrees'}"] += 1
            for problem in problems:
                print(f"  {name}: {problem}")
    print(*(f"{count:5}  {what}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
