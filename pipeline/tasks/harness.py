"""lm-evaluation-harness's task definitions, as requests for our own scorer. Only loading one imports it."""

import contextlib
import io
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pipeline.errors import UserError
from pipeline.recipe.validation_errors import near_miss
from pipeline.tasks.files import SHOTS_SEED, ChatPrompt, Likelihood, sample_numbers
from pipeline.terminal.console import say, warn_once

_MOST_NEW_TOKENS = 256  # the harness's default
_PYTHON_SEED, _NUMPY_SEED = 0, 1234  # the harness's


@dataclass(frozen=True)
class Rolling:
    """Asks for a whole document's log-likelihood."""

    text: str


@dataclass(frozen=True)
class GenerationRequest:
    """Asks for what the model writes, up to the first of `until`."""

    context: str
    until: tuple[str, ...]
    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0


Request = Likelihood | Rolling | GenerationRequest


@dataclass(frozen=True)
class Subtask:
    definition: Any
    """The harness's `Task`, with its `instances` built."""
    asked: list[Request]
    """Of each instance in turn, as often as it `repeats`."""
    answers: list[Likelihood]
    """The right answer of each example that has one."""
    total_examples: int
    """Before any limit."""


@dataclass(frozen=True)
class HarnessTask:
    """A task, or a group or tag of them."""

    name: str
    subtasks: dict[str, Subtask]
    groups: dict[str, Any]

    @property
    def requests(self) -> list[Request]:
        return [request for subtask in self.subtasks.values() for request in (*subtask.asked, *subtask.answers)]

    @property
    def documents(self) -> list[str]:
        """The text that a training corpus should not hold."""
        asked = (request for subtask in self.subtasks.values() for request in subtask.answers or subtask.asked)
        return list(dict.fromkeys(map(_text, asked)))


def load_harness_task(
    task: str, shots: int | None = None, limit: int | None = None, chat: ChatPrompt | None = None
) -> HarnessTask:
    """`task` is a name, or a YAML file. Without `shots`, it has as many as its definition says."""
    import datasets
    import lm_eval.tasks  # noqa: F401 (an import may draw random numbers, so it comes before the seeding)

    datasets.disable_progress_bars()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    path = Path(task).expanduser()
    try:
        with _seeded_as_the_harness():
            loaded = _load_file(path) if path.is_file() else _load_named(task)
            totals = {name: _build_requests(name, each, shots, limit, chat) for name, each in loaded["tasks"].items()}
            subtasks = {name: _subtask(name, each, totals[name]) for name, each in loaded["tasks"].items()}
    except UserError:
        raise
    except Exception as error:  # A definition runs code of its own, and `datasets` raises many kinds.
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"lm-evaluation-harness can't load {task} ({type(error).__name__}: {reason}).") from None
    return HarnessTask(next(iter(loaded["groups"] or subtasks)) if path.is_file() else task, subtasks, loaded["groups"])


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _seeded_as_the_harness() -> Iterator[None]:
    """Some definitions, such as GPQA's, shuffle their choices with the global generators."""
    with _keeping_random_state():
        random.seed(_PYTHON_SEED)
        np.random.seed(_NUMPY_SEED)
        yield


@cache
def _manager() -> Any:
    from lm_eval.tasks import TaskManager

    say("Reading lm-evaluation-harness's task definitions.")
    return TaskManager()


def _load_named(task: str) -> Any:
    if task not in _manager().all_tasks:
        meant = near_miss(task, _manager().all_tasks)
        hint = f"Did you mean {meant}?" if meant else "`lm-eval ls tasks` lists the names."
        raise UserError(f"The task {task} is neither a known name nor a file. {hint}")
    return _manager().load([task])


def _load_file(path: Path) -> Any:
    from lm_eval.tasks import TaskManager

    # The harness finds a group only by its name, among the definitions of a folder.
    if group := yaml.load(path.read_bytes(), yaml.BaseLoader).get("group"):
        return TaskManager(include_path=path.parent, include_defaults=False).load([group])
    return TaskManager(include_defaults=False).load([str(path)])


def _build_requests(name: str, definition: Any, shots: int | None, limit: int | None, chat: ChatPrompt | None) -> int:
    """Have the harness build the definition's `instances`. Returns how many examples it has without the limit."""
    if definition.config.unsafe_code or getattr(definition, "MULTIMODAL", False):
        needs = "runs the code that a model writes" if definition.config.unsafe_code else "has images or sound"
        raise UserError(f"The task {name} {needs}. Score it with `lm-eval` itself.")
    if shots and definition.config.num_fewshot == 0:
        warn_once(f"{name} is defined to have no shots, and gets none.")
    elif shots is not None:
        definition.set_config("num_fewshot", shots)
    definition.set_fewshot_seed(SHOTS_SEED)
    with _keeping_random_state():  # Each reading of `eval_docs` may shuffle, and the harness makes no such reading.
        total_examples = len(definition.eval_docs)
    with contextlib.redirect_stderr(io.StringIO()):  # a progress bar for each of MMLU's 57 subjects
        definition.build_all_requests(
            samples=sample_numbers(total_examples, limit),
            apply_chat_template=bool(chat),
            fewshot_as_multiturn=bool(chat),
            chat_template=chat,
        )
    return total_examples


def _subtask(name: str, definition: Any, total_examples: int) -> Subtask:
    instances = definition.instances
    asked = [_request(name, instance) for instance in instances for _ in range(instance.repeats)]
    answers = [answer for instance in instances if (answer := _answer(definition, instance))]
    return Subtask(definition, asked, answers, total_examples)


def _request(name: str, instance: Any) -> Request:
    if instance.request_type != "generate_until":
        return Likelihood(*instance.args) if instance.request_type == "loglikelihood" else Rolling(*instance.args)
    from lm_eval.models.utils import normalize_gen_kwargs

    context, options = instance.args[0], normalize_gen_kwargs(instance.args[1], _MOST_NEW_TOKENS)
    if options.get("num_beams", 1) > 1 or options.get("repetition_penalty", 1) != 1:
        raise UserError(f"The task {name} asks for a beam search or a penalty. Score it with `lm-eval` itself.")
    temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
    sampling = temperature, options.get("top_k"), options.get("top_p", 1.0)
    return GenerationRequest(context, tuple(filter(None, options["until"])), options["max_gen_toks"], *sampling)


def _answer(definition: Any, instance: Any) -> Likelihood | None:
    """The right answer, if this instance is the one that asks for it. Of several, the first."""
    kind, doc = definition.OUTPUT_TYPE, instance.doc
    if kind in ("loglikelihood", "loglikelihood_rolling"):
        return Likelihood(*instance.args) if kind == "loglikelihood" and not instance.idx else None
    right = definition.doc_to_text(doc) if getattr(definition, "multiple_input", 0) else definition.doc_to_target(doc)
    right = right[0] if isinstance(right, list) and right else right
    choices = definition.doc_to_choice(doc) if definition.config.doc_to_choice else []
    if kind == "multiple_choice":
        index = choices.index(right) if isinstance(right, str) and right in choices else right
        return Likelihood(*instance.args) if instance.idx == index else None
    right = choices[right] if choices and isinstance(right, int) else right
    has_text = isinstance(right, str | int | float) and str(right).strip() and not instance.idx
    return Likelihood(instance.args[0], f"{definition.config.target_delimiter}{right}") if has_text else None


def _text(request: Request) -> str:
    if isinstance(request, Likelihood):
        return request.context + request.continuation
    return request.text if isinstance(request, Rolling) else request.context
