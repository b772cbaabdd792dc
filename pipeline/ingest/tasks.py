"""Zero-shot tasks: their names, their data, and the prompts that lm-evaluation-harness makes of it. Needs no torch."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
import xxhash
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from pipeline.console import say, warn_once
from pipeline.errors import UserError
from pipeline.ingest.cache import Cache, exists
from pipeline.ingest.hub import require_repository
from pipeline.locks import lease
from pipeline.recipe.mistakes import near_miss
from pipeline.recipe.schema import Source
from pipeline.storage import write_text

MAX_FILE_BYTES = 200_000_000

Metric = Literal["acc", "acc_norm", "perplexity"]


@dataclass(frozen=True)
class Example:
    pairs: list[tuple[str, str]]
    """A context and a continuation for each choice. One space goes between them."""
    answer: int = 0


@dataclass(frozen=True)
class Task:
    name: str
    metrics: tuple[Metric, ...]
    examples: list[Example]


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

# The Hub dataset, configuration and split that the harness scores.
DATASETS: dict[str, tuple[str, str | None, str]] = {
    "hellaswag": ("Rowan/hellaswag", None, "validation"),
    "lambada_openai": ("EleutherAI/lambada_openai", "default", "test"),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test"),
    "arc_challenge": ("allenai/ai2_arc", "ARC-Challenge", "test"),
    "piqa": ("baber/piqa", None, "validation"),
    "winogrande": ("allenai/winogrande", "winogrande_xl", "validation"),
}
_ALIASES = {"lambada": "lambada_openai"}


def is_named_task(task: str) -> bool:
    """Whether `task` is one of the harness's names, and not a path."""
    return task in DATASETS or task in _ALIASES


def task_name(task: str) -> str:
    """What its scores are listed under."""
    return task if is_named_task(task) else Path(task).stem


def check_tasks(tasks: Iterable[str]) -> None:
    """Refuse a task that is neither a name nor a file, and two whose scores would have one name. Nothing is read."""
    tasks = list(tasks)
    for task in tasks:
        if not is_named_task(task) and not Path(task).expanduser().is_file():
            meant = near_miss(task, [*DATASETS, *_ALIASES])
            hint = f"Did you mean {meant}?" if meant else f"Give a JSON Lines file, or one of {', '.join(DATASETS)}."
            raise UserError(f"The task {task} is neither a known name nor a file. {hint}")
    for name, uses in Counter(map(task_name, tasks)).items():
        if uses > 1:
            raise UserError(f"{uses} tasks are named {name}. Give each once, and files different names.")


def missing_tasks(tasks: Iterable[str], cache_dir: str | Path | None = None) -> list[str]:
    """What `fetch_tasks` would have to download, in words."""
    check_tasks(tasks := list(tasks))
    return [f"the task {task}" for task in tasks if not _path(task, cache_dir).is_file()]


def fetch_tasks(tasks: Iterable[str], cache_dir: str | Path | None = None) -> list[Path]:
    """Each task's file, downloaded into the cache if need be. Any number of processes may call this at once."""
    check_tasks(tasks := list(tasks))
    paths = [_path(task, cache_dir) for task in tasks]
    for task, path in zip(tasks, paths, strict=True):
        if is_named_task(task):
            _make_once(path, Cache(cache_dir), partial(_download, task, path))
    return paths


def load_tasks(tasks: Iterable[str], cache_dir: str | Path | None = None, limit: int | None = None) -> list[Task]:
    """Fetch and read them. `limit` keeps the first examples of each, as the harness's does."""
    tasks = list(tasks)
    loaded = []
    for task, path in zip(tasks, fetch_tasks(tasks, cache_dir), strict=True):
        if not (rows := list(islice(_read(path), limit))):
            raise UserError(f"{path} has no examples. Each line should be {_ROW_SHAPES}.")
        for doubt, count in Counter(filter(None, (row.doubt() for row in rows))).items():
            warn_once(f"{path}: {count:,} of {len(rows):,} examples have {doubt}.")
        loaded.append(Task(task_name(task), rows[0].metrics, [row.example() for row in rows]))
    return loaded


def task_documents(task: str, cache_dir: str | Path | None = None) -> list[str]:
    """Each example's context with its right answer: the text that a training corpus should not hold."""
    [loaded] = load_tasks([task], cache_dir)
    return [" ".join(example.pairs[example.answer]) for example in loaded.examples]


def is_unfetched_task(benchmark: Source, cache: Cache) -> bool:
    """For an entry of `data.decontaminate`."""
    return bool((task := _task_in(benchmark)) and missing_tasks([task], cache.root))


def as_documents(benchmark: Source, cache: Cache) -> Source:
    """An entry of `data.decontaminate`, with a task replaced by a file of its `task_documents`."""
    if not (task := _task_in(benchmark)):
        return benchmark
    [rows] = fetch_tasks([task], cache.root)
    path = cache.root / "tasks" / f"documents-{xxhash.xxh3_64_hexdigest(rows.read_bytes())}.jsonl"
    _make_once(path, cache, lambda: ({"text": text} for text in task_documents(task, cache.root)))
    return Source(files=[str(path)])


def _task_in(benchmark: Source) -> str | None:
    """A task's name, unless a file or folder has it too, or a task's file, unless its rows have a `text` to read."""
    match benchmark.model_dump(exclude={"name", "skip_bad_rows"}, exclude_defaults=True):
        case {"files": [str(task)], **settings} if not settings:
            if is_named_task(task):
                return None if Path(task).exists() else task
            if task.endswith(".jsonl"):
                with suppress(OSError, ValueError), Path(task).open(encoding="utf-8-sig") as lines:
                    first = orjson.loads(next(filter(str.strip, lines), ""))
                    return task if isinstance(first, dict) and "text" not in first and _kind_of(first) else None
    return None


def _make_once(path: Path, cache: Cache, rows: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """One process writes the file while the others wait."""
    if not exists(path, below=cache.root):
        cache.create()
        path.parent.mkdir(exist_ok=True)
        with lease(path.with_suffix(".lock")):
            if not exists(path):
                write_text(path, "".join(orjson.dumps(row).decode() + "\n" for row in rows()))


def _path(task: str, cache_dir: str | Path | None) -> Path:
    if is_named_task(task):
        return Cache(cache_dir).root / "tasks" / f"{_ALIASES.get(task, task)}.jsonl"
    return Path(task).expanduser()


def _download(task: str, path: Path) -> list[dict[str, Any]]:
    repository, config, split = DATASETS[path.stem]
    by_hand = f"To do without the Hub, save its {split} split as JSON Lines in {path}."
    try:
        if not Path(repository).is_dir():
            require_repository(repository, "dataset")
    except UserError as error:
        raise UserError(f"The task {task} can't be fetched. {error} {by_hand}") from None

    import datasets

    say(f"Downloading the task {task}, from {repository}.")
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return list(datasets.load_dataset(repository, config, split=split, cache_dir=scratch))
        except Exception as error:  # `datasets` and its HTTP client raise many kinds.
            raise UserError(f"Downloading {repository} failed ({error}). Try again. {by_hand}") from None


def _read(path: Path) -> Iterator[_Row]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, which is the limit for a task.")
    kind: type[_Row] | None = None
    # Undecodable bytes become surrogates, which the parser refuses, so that the error names their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    row = _parse(line, kind)
                except ValueError as error:
                    raise UserError(f"{path}, line {number}: {error}.") from None
                kind = type(row)
                yield row


def _kind_of(values: dict[str, Any]) -> type[_Row] | None:
    return next((row for row in _ROWS if row.model_fields.keys() <= values.keys()), None)


def _parse(line: str, kind: type[_Row] | None) -> _Row:
    """The first row decides the file's `kind`."""
    try:
        values = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not JSON in UTF-8 ({error.msg}). Each line should be {_ROW_SHAPES}") from None
    if not isinstance(values, dict):
        raise ValueError(f"not an object. Each line should be {_ROW_SHAPES}")
    if not (kind := kind or _kind_of(values)):
        raise ValueError(f"its fields are {', '.join(values) or 'none'}. Each line should be {_ROW_SHAPES}")
    if kind is _LastWord and "choices" in values:
        raise ValueError(f"it has both text and choices. Each line should be {_ROW_SHAPES}")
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
