"""Tasks by name or file: finding them, fetching them, and the text of theirs that a corpus should not hold."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson
import xxhash

from pipeline.errors import UserError
from pipeline.filesystem.atomic import write_text
from pipeline.filesystem.locks import lease
from pipeline.listing.hub_client import require_repository
from pipeline.recipe.schema import Source, TaskChoice
from pipeline.recipe.validation_errors import near_miss
from pipeline.store.cache import Cache, exists
from pipeline.tasks.files import ChatPrompt, Task, has_questions, read_task
from pipeline.tasks.harness import HarnessTask, load_harness_task
from pipeline.terminal.console import say

AnyTask = Task | HarnessTask
Tasks = Iterable[str | TaskChoice]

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
# How the harness draws their shots.
_HAVE_NO_TRAIN_SPLIT, _DRAW_NO_SPARE = {"lambada_openai"}, {"arc_easy", "arc_challenge"}


def is_named_task(task: str) -> bool:
    """Whether `task` is one of ours or the harness's by name, and not a path."""
    return _is_ours(task) or (re.fullmatch(r"\w[\w+-]*(\.\d[\w-]*)*", task) is not None and not Path(task).is_file())


def task_name(task: str) -> str:
    """What its scores are listed under."""
    return task if is_named_task(task) else Path(task).stem


def without_alias(name: str) -> str:
    return _ALIASES.get(name, name)


def check_tasks(tasks: Tasks) -> None:
    """Refuse a task that is neither a name nor a file, and two whose scores would have one name. Nothing is read."""
    names = [choice.task for choice in _choices(tasks)]
    for task in names:
        meant = None if _is_ours(task) else near_miss(task, [*DATASETS, *_ALIASES])
        hint = f"Did you mean {meant}?" if meant else f"Give a JSON Lines file, or one of {', '.join(DATASETS)}."
        if not is_named_task(task) and not Path(task).expanduser().is_file():
            raise UserError(f"The task {task} is neither a known name nor a file. {hint}")
        if _needs_harness(task) and not find_spec("lm_eval"):
            raise UserError(
                f"The task {task} is not built in. {hint} For lm-evaluation-harness's tasks, run "
                "`pip install 'clm-pipeline[harness]'`."
            )
    for name, uses in Counter(map(task_name, names)).items():
        if uses > 1:
            raise UserError(f"{uses} tasks are named {name}. Give each once, and files different names.")


def missing_tasks(tasks: Tasks, cache_dir: str | Path | None = None) -> list[str]:
    """What `load_tasks` would have to download, in words."""
    check_tasks(choices := _choices(tasks))
    cache = Cache(cache_dir)
    return [
        f"the task {choice.task}"
        for choice in choices
        if not (_path(choice.task, cache).is_file() and _path(choice.task, cache, bool(choice.shots)).is_file())
    ]


def load_tasks(
    tasks: Tasks, cache_dir: str | Path | None = None, limit: int | None = None, chat: ChatPrompt | None = None
) -> list[AnyTask]:
    """Read them, downloaded if need be. `limit` keeps a fixed sample of each. Processes may call this at once."""
    check_tasks(choices := _choices(tasks))
    loaded = [_load(choice, Cache(cache_dir), limit, chat) for choice in choices]
    if twice := [name for name, uses in Counter(task.name for task in loaded).items() if uses > 1]:
        raise UserError(f"Several tasks are named {twice[0]}. Give each once.")
    return loaded


def task_documents(task: str, cache_dir: str | Path | None = None) -> list[str]:
    """Each example's context with its right answer: the text that a training corpus should not hold."""
    if _needs_harness(task):
        return load_harness_task(task, shots=0).documents
    return load_tasks([task], cache_dir)[0].documents


def is_unfetched_task(benchmark: Source, cache: Cache) -> bool:
    """For an entry of `data.decontaminate`."""
    return bool((task := _task_in(benchmark)) and not _path(task, cache).is_file())


def as_documents(benchmark: Source, cache: Cache, is_task: bool = False) -> Source:
    """An entry of `data.decontaminate`, with a task replaced by a file of its `task_documents`."""
    if not (task := benchmark.files[0] if is_task and benchmark.files else _task_in(benchmark)):
        return benchmark
    if not _path(task, cache).is_file():
        check_tasks([task])
    path = _fetch(task, cache)
    if not (_needs_harness(task) and is_named_task(task)):
        # A harness's YAML file only points to its rows.
        content = orjson.dumps(task_documents(task)) if _needs_harness(task) else path.read_bytes()
        path = cache.root / "tasks" / f"documents-{xxhash.xxh3_64_hexdigest(content)}.jsonl"
        _make_once(path, cache, partial(_document_rows, task, cache))
    return Source(files=[str(path)])


def _choices(tasks: Tasks) -> list[TaskChoice]:
    return [TaskChoice(task=task) if isinstance(task, str) else task for task in tasks]


def _is_ours(task: str) -> bool:
    return task in DATASETS or task in _ALIASES


def _needs_harness(task: str) -> bool:
    return task.endswith((".yaml", ".yml")) or (is_named_task(task) and not _is_ours(task))


def _task_in(benchmark: Source) -> str | None:
    """A task's name, unless a file or folder has it too, or a task's file, unless its rows have a `text` to read."""
    match benchmark.model_dump(exclude={"name", "skip_bad_rows"}, exclude_defaults=True):
        case {"files": [str(task)], **settings} if not settings:
            if is_named_task(task):
                return None if Path(task).exists() else task
            is_yaml = _needs_harness(task) and Path(task).is_file()
            return task if is_yaml or has_questions(Path(task)) else None
    return None


def _load(choice: TaskChoice, cache: Cache, limit: int | None, chat: ChatPrompt | None) -> AnyTask:
    name, path = task_name(choice.task), _fetch(choice.task, cache)
    if _needs_harness(choice.task):
        return load_harness_task(choice.task, choice.shots, limit, chat)
    task = replace(read_task(name, path).sample(limit), chat=chat)
    if not choice.shots:
        return task
    pool = read_task(name, _fetch(choice.task, cache, for_shots=True)).examples
    return task.with_shots(choice.shots, pool, spare=choice.task not in _DRAW_NO_SPARE)


def _fetch(task: str, cache: Cache, for_shots: bool = False) -> Path:
    path = _path(task, cache, for_shots)
    if _is_ours(task):
        _make_once(path, cache, partial(_download, task, path))
    elif is_named_task(task):  # `datasets` keeps its rows, and this file says that they have been fetched
        _make_once(path, cache, partial(_document_rows, task, cache))
    return path


def _document_rows(task: str, cache: Cache) -> list[dict[str, Any]]:
    return [{"text": text} for text in task_documents(task, cache.root)]


def _make_once(path: Path, cache: Cache, rows: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """One process writes the file while the others wait."""
    if not exists(path, below=cache.root):
        cache.create()
        path.parent.mkdir(exist_ok=True)
        with lease(path.with_suffix(".lock")):
            if not exists(path):
                write_text(path, "".join(orjson.dumps(row).decode() + "\n" for row in rows()))


def _path(task: str, cache: Cache, for_shots: bool = False) -> Path:
    if not is_named_task(task):
        return Path(task).expanduser()
    name = _ALIASES.get(task, task) if _is_ours(task) else f"harness-{task}"
    has_own_file = for_shots and name in DATASETS.keys() - _HAVE_NO_TRAIN_SPLIT
    return cache.root / "tasks" / (f"{name}.train.jsonl" if has_own_file else f"{name}.jsonl")


def _download(task: str, path: Path) -> list[dict[str, Any]]:
    repository, config, split = DATASETS[_ALIASES.get(task, task)]
    split = "train" if path.stem.endswith(".train") else split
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
