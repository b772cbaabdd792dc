"""`eval --all-checkpoints` and `--per-file`: several evaluations at once, kept in the run for its report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson

from pipeline.errors import UserError
from pipeline.evaluation.chats import task_prompts
from pipeline.evaluation.inputs import check_counts, load_together
from pipeline.evaluation.metrics import Scores
from pipeline.evaluation.perplexity import Text, documents_in, refuse_options_for_files
from pipeline.evaluation.tasks import TaskScorer, read_tasks
from pipeline.evaluation.token_files import format_of
from pipeline.evaluation.validation_sets import RunSets
from pipeline.filesystem.atomic import write_text
from pipeline.filesystem.locks import lease
from pipeline.listing.files import list_files
from pipeline.model.loading import LoadedModel
from pipeline.runs import journal
from pipeline.runs.checkpoints.finding import CheckpointGone
from pipeline.runs.checkpoints.format import checkpoint_path, saved_steps
from pipeline.runs.folder import RunFolder, exported_step
from pipeline.runtime.devices import joined_processes
from pipeline.runtime.processes import Processes
from pipeline.terminal.console import say


def evaluate_each(
    model: str | Path,
    files: Sequence[str] = (),
    tasks: Sequence[str] = (),
    *,
    all_checkpoints: bool = False,
    per_file: bool = False,
    block_size: int | None = None,
    stride: int | None = None,
    limit: int | None = None,
    shots: int | None = None,
    chat: bool = False,
    **reading: Any,
) -> list[journal.Line]:
    """A line of evaluations.jsonl for each model: its `step` and `tokens`, if it is a run's, and `files` and `tasks`.

    Each model is loaded once, and each file and task is tokenized once. `reading` has the keys of a recipe's source.
    With neither files nor tasks, `files` has the run's validation sets.
    """
    check_counts(block_size=block_size, stride=stride)
    if not files:
        refuse_options_for_files(stride, reading)
    reading["format"] = format_of(files, reading.get("format"))
    models = list(_checkpoints(model)) if all_checkpoints else [model]
    groups = [list(files)]
    if per_file and files:
        listing = list_files(files, reading.get("exclude") or (), reading.get("format"))
        groups = [[_shown(file.location)] for file in listing.files]
        for sentence in listing.passed_over:
            say(f"warning: {sentence}")
    sources = {" ".join(group): group for group in groups if group}
    if per_file and not sources:
        raise UserError("--per-file needs files. Give some, or leave it out.")
    for group in sources.values():
        documents_in(files=group, **reading)  # so that a wrong field is reported before a model is loaded
    read, lines = [] if chat else read_tasks(tasks, limit, shots), list[journal.Line]()
    with joined_processes():
        for name in models:
            try:
                loaded = load_together(name)
            except CheckpointGone:
                if not all_checkpoints:
                    raise
                say(f"Passing over {name}, which the run has removed meanwhile.")
                continue
            if not lines:
                texts = {
                    key: Text.read(documents_in(files=group, **reading), loaded, block_size, stride)
                    for key, group in sources.items()
                }
                read = read_tasks(tasks, limit, shots, task_prompts(loaded)) if chat else read
                scorer = TaskScorer.of(loaded, read, block_size, chat) if read else None
                own_sets = None if files or tasks else RunSets.of(loaded, block_size)
            scores = {key: asdict(text.evaluate(loaded)) for key, text in texts.items()}
            if own_sets:
                scores = {f"{key} (validation)": asdict(each) for key, each in own_sets.evaluate(loaded).sets.items()}
            of_tasks = scorer.evaluate(loaded).tasks if scorer else {}
            of_tasks = {f"{task} (chat)" if chat else task: each for task, each in of_tasks.items()}
            lines.append(_recorded(loaded, scores, of_tasks))
            del loaded  # before the next is read
    if not lines:
        raise UserError(
            f"{model} removed each of its checkpoints before it could be read. Leave out --all-checkpoints."
        )
    return lines


def _checkpoints(name: str | Path) -> Iterator[Path]:
    run = RunFolder(Path(name).expanduser())
    if not (run.record.is_file() and saved_steps(run)):
        raise UserError(f"--all-checkpoints needs a run folder that has checkpoints, and {name} is not one.")
    return (checkpoint_path(run, step) for step in reversed(saved_steps(run)))


def _shown(location: str) -> str:
    return str(Path(location).relative_to(Path.cwd())) if Path(location).is_relative_to(Path.cwd()) else location


def _recorded(loaded: LoadedModel, files: Mapping[str, object], tasks: Scores) -> journal.Line:
    """The model's line. If it is a run's, that step's earlier scores of other files and tasks stay in the record."""
    location = loaded.location
    line: journal.Line = {"step": None, "tokens": None, "files": files, "tasks": tasks}
    run = location.run if location else None
    if not (location and run):
        return line
    if location.checkpoint:
        line |= location.checkpoint.manifest.state.model_dump(include={"step", "tokens"})
    elif summary := run.read_summary():
        line |= {"step": exported_step(summary), "tokens": summary.get("exported_tokens", summary["tokens"])}
    if line["step"] is not None and Processes.from_launcher().is_main:
        try:
            _merge(run.evaluations, line)
        except OSError as error:
            say(f"warning: these scores can't be kept in {run.evaluations}: {error.strerror}.")
    return line


def _merge(path: Path, line: journal.Line) -> None:
    with lease(path.with_suffix(".lock")):
        by_step = {each["step"]: each for each in journal.read_lines(path)}
        earlier = by_step.get(line["step"], {})
        by_step[line["step"]] = line | {key: earlier.get(key, {}) | line[key] for key in ("files", "tasks")}
        write_text(path, "".join(orjson.dumps(by_step[step]).decode() + "\n" for step in sorted(by_step)))
