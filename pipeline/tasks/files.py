"""Tasks as files of rows, with the prompts that lm-evaluation-harness makes of them. Needs no torch."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import orjson
import xxhash
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from pipeline.errors import UserError
from pipeline.terminal.console import warn_once

MAX_FILE_BYTES = 200_000_000
SHOTS_SEED = 1234  # the harness's

Metric = Literal["acc", "acc_norm", "perplexity"]


@dataclass(frozen=True)
class Likelihood:
    """Asks for a log-likelihood, and whether every token was the likeliest."""

    context: str
    continuation: str


class ChatPrompt(Protocol):
    """From messages to what a chat model is given."""

    def __call__(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str: ...


@dataclass(frozen=True)
class Example:
    pairs: list[tuple[str, str]]
    """A context and a continuation for each choice. One space goes between them."""
    answer: int = 0
    shots: Sequence["Example"] = ()
    """The solved ones that come before it."""

    @property
    def solved(self) -> str:
        return " ".join(self.pairs[self.answer])


@dataclass(frozen=True)
class Task:
    name: str
    metrics: tuple[Metric, ...]
    examples: list[Example]
    shots: int = 0
    sampled_from: int | None = None
    """How many examples the whole task has, if these are only a sample."""
    chat: ChatPrompt | None = None

    @property
    def requests(self) -> list[Likelihood]:
        return [
            Likelihood(self._prompt(example, context), self.continuation(choice))
            for example in self.examples
            for context, choice in example.pairs
        ]

    def continuation(self, choice: str) -> str:
        """A chat's answer begins with no space. The harness keeps that of a passage's last word."""
        return choice if self.chat and "perplexity" not in self.metrics else f" {choice}"

    def _prompt(self, example: Example, context: str) -> str:
        if self.chat is None:
            return "".join(f"{shot.solved}\n\n" for shot in example.shots) + context
        messages = []
        for question, answer in (shot.pairs[shot.answer] for shot in example.shots):
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": self.continuation(answer)},
            ]
        return self.chat([*messages, {"role": "user", "content": context}])

    @property
    def documents(self) -> list[str]:
        """The text that a training corpus should not hold."""
        return [example.solved for example in self.examples]

    def with_shots(self, shots: int, pool: list[Example], spare: bool = True) -> "Task":
        """With solved examples before each question, drawn from `pool` as the harness draws them.

        A `spare` one stands in where a question draws itself.
        """
        chance, examples = random.Random(SHOTS_SEED), []
        for example in self.examples:
            drawn = [other for other in chance.sample(pool, min(len(pool), shots + spare)) if other != example]
            if len(drawn) < shots:
                if len(others := [other for other in pool if other != example]) < shots:
                    raise UserError(f"{self.name} has too few other examples for {shots} shots. Ask for {len(others)}.")
                drawn = chance.sample(others, shots)
            examples.append(replace(example, shots=drawn[:shots]))
        return replace(self, examples=examples, shots=shots)

    def sample(self, limit: int | None) -> "Task":
        """With at most `limit` examples."""
        numbers = sample_numbers(len(self.examples), limit)
        if numbers is None:
            return self
        return replace(self, examples=[self.examples[number] for number in numbers], sampled_from=len(self.examples))


def sample_numbers(count: int, limit: int | None) -> list[int] | None:
    """Which `limit` of `count` examples to score, in order, or None for all of them.

    A task's first examples are no fair sample: HellaSwag's are sorted by origin. These are the ones whose numbers have
    the lowest hashes, so they are the same in every process and version of Python, and part of any larger sample.
    """
    if limit is None or limit >= count:
        return None
    shuffled = sorted(range(count), key=lambda number: xxhash.xxh3_64_intdigest(str(number).encode()))
    return sorted(shuffled[:limit])


def _not_a_boolean(value: object) -> object:
    return str(value) if isinstance(value, bool) else value


_Index = Annotated[int, BeforeValidator(_not_a_boolean)]
_Words = Annotated[str, StringConstraints(pattern=r"\S")]


class _Row(BaseModel):
    """One kind of row. Its fields are the names in the file."""

    model_config = ConfigDict(coerce_numbers_to_str=True)
    metrics: ClassVar[tuple[Metric, ...]] = ("acc", "acc_norm")

    def example(self) -> Example:
        raise NotImplementedError

    def doubt(self) -> str | None:
        """Why it may not be scored as its author meant."""
        return None


class _Choices(_Row):
    context: str
    choices: Annotated[list[_Words], Field(min_length=2)]
    answer: _Index

    def example(self) -> Example:
        return Example([(self.context, choice) for choice in self.choices], self.answer)

    def doubt(self) -> str | None:
        if self.context.endswith(" ") or any(choice.startswith(" ") for choice in self.choices):
            return "a space after the context or before a choice. Another is added there, which changes the scores"
        return None


class _LastWord(_Row):
    metrics = ("acc", "perplexity")
    text: _Words

    def example(self) -> Example:
        context, _, word = self.text.rstrip().rpartition(" ")
        return Example([(context, word)])

    def doubt(self) -> str | None:
        return None if " " in self.text.strip() else "no space, so their whole text is scored as the last word"


class _HellaSwag(_Row):
    activity_label: str
    ctx_a: str
    ctx_b: str
    endings: list[str]
    label: _Index

    def example(self) -> Example:
        context = self._without_markup(f"{self.activity_label}: {self.ctx_a} {self.ctx_b.capitalize()}")
        return Example([(context, self._without_markup(ending)) for ending in self.endings], self.label)

    @staticmethod
    def _without_markup(text: str) -> str:
        """The rows from WikiHow have tags such as [header] and [step]."""
        return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


class _Arc(_Row):
    class Options(BaseModel):
        text: list[str]
        label: list[str]

    question: str
    choices: Options
    answerKey: str

    def example(self) -> Example:
        return _question(self.question, self.choices.text, self.choices.label.index(self.answerKey))

    @model_validator(mode="after")
    def _key_is_a_label(self) -> Self:
        if self.answerKey not in self.choices.label:
            raise ValueError(f"answerKey {self.answerKey!r} is not among the choices' labels")
        return self


class _Piqa(_Row):
    goal: str
    sol1: str
    sol2: str
    label: _Index

    def example(self) -> Example:
        return _question(self.goal, [self.sol1, self.sol2], self.label)


class _WinoGrande(_Row):
    """The choices fill a blank, and what is scored is the rest of the sentence after each."""

    metrics = ("acc",)
    sentence: Annotated[str, StringConstraints(pattern="_")]
    option1: str
    option2: str
    answer: Annotated[_Index, Field(ge=1, le=2)]

    def example(self) -> Example:
        before, _, after = self.sentence.partition("_")
        return Example([(before + option, after.strip()) for option in (self.option1, self.option2)], self.answer - 1)


def _question(question: str, choices: list[str], answer: int) -> Example:
    return Example([(f"Question: {question}\nAnswer:", choice) for choice in choices], answer)


_ROWS = (_Choices, _HellaSwag, _Arc, _Piqa, _WinoGrande, _LastWord)
_ROW_SHAPES = '{"context": "...", "choices": ["...", "..."], "answer": 0} or {"text": "..."}'


def read_task(name: str, path: Path) -> Task:
    rows: list[_Row] = []
    for place, values in _values(path):
        try:
            rows.append(_parse(values, type(rows[0]) if rows else None))
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}.") from None
    if not rows:
        raise UserError(f"{path} has no examples. Each should be {_ROW_SHAPES}.")
    for doubt, count in Counter(filter(None, (row.doubt() for row in rows))).items():
        warn_once(f"{path}: {count:,} of {len(rows):,} examples have {doubt}.")
    return Task(name, rows[0].metrics, [row.example() for row in rows])


def has_questions(path: Path) -> bool:
    """Whether this is a task's file, whose rows have no `text` that could be read as a source's are."""
    with suppress(OSError, UserError):
        _, first = next(_values(path), ("", None))
        return isinstance(first, dict) and "text" not in first and _kind_of(first) is not None
    return False


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    """The rows of JSON Lines or of one JSON array, each after its place."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, which is the limit for a task.")

    def parsed(text: str, first_line: int) -> Any:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError as error:
            place = f"{path}, line {first_line + error.lineno - 1}"
            raise UserError(f"{place}: not JSON in UTF-8 ({error.msg}). Each row should be {_ROW_SHAPES}.") from None

    # Undecodable bytes become surrogates, which the parser refuses, so that the error names their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if line.lstrip().startswith("["):
                yield from ((f"item {n}", row) for n, row in enumerate(parsed(line + lines.read(), number), 1))
            elif line.strip():
                yield f"line {number}", parsed(line.rstrip(), number)


def _kind_of(values: dict[str, Any]) -> type[_Row] | None:
    return next((row for row in _ROWS if row.model_fields.keys() <= values.keys()), None)


def _parse(values: Any, kind: type[_Row] | None) -> _Row:
    """The first row decides the file's `kind`."""
    if not isinstance(values, dict):
        raise ValueError(f"not an object. Each row should be {_ROW_SHAPES}")
    if not (kind := kind or _kind_of(values)):
        raise ValueError(f"its fields are {', '.join(values) or 'none'}. Each row should be {_ROW_SHAPES}")
    if kind is _LastWord and "choices" in values:
        raise ValueError(f"it has both text and choices. Each row should be {_ROW_SHAPES}")
    if kind is _Choices and isinstance(values.get("answer"), str):  # "1" could be a choice's text or its number
        raise ValueError(f"answer should be the right choice's number, counted from 0, not {values['answer']!r:.60}")
    try:
        row = kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = "is empty" if problem.get("ctx", {}).get("pattern") == r"\S" else f"is wrong ({problem['msg']})"
        raise ValueError(f"{'.'.join(map(str, problem['loc'])) or 'the row'} {message}") from None
    example = row.example()
    if not 0 <= example.answer < len(example.pairs):
        raise ValueError(f"the answer is {example.answer}, but the choices are numbered 0 to {len(example.pairs) - 1}")
    return row
