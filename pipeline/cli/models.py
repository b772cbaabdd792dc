"""`pipeline eval`, `generate` and `inspect`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import typer
from typer.core import TyperCommand

from pipeline.cli.arguments import AsJson, ModelName, print_json
from pipeline.errors import UserError
from pipeline.runtime.processes import Processes
from pipeline.terminal.console import say
from pipeline.terminal.display import condensed, table, task_figure

if TYPE_CHECKING:
    from pipeline.evaluation.inspection import Inspection
    from pipeline.evaluation.metrics import Scores, TaskScores
    from pipeline.evaluation.perplexity import Evaluation
    from pipeline.evaluation.validation_sets import RunEvaluation

_CONTEXT_CHARACTERS_SHOWN = 24
_TASKS_HELP = (
    "hellaswag, lambada_openai, arc_easy, arc_challenge, piqa, winogrande, lm-evaluation-harness's names, or files."
)

BlockSize = Annotated[int | None, typer.Option(help="Tokens of context. By default, as many as were trained on.")]
Stride = Annotated[int | None, typer.Option(help="Tokens from one window to the next. By default the block size.")]

app = typer.Typer()


_EvaluationLine = Mapping[str, Any]
"""A line of evaluations.jsonl."""


class _ReadingOptions(TypedDict):
    """The keys of a recipe's source that `eval` takes as options."""

    text_field: str
    split_on: str
    encoding: str
    delimiter: str | None
    skip_bad_rows: bool
    format: str | None
    records: str | None
    separator: str | None
    dtype: str | None


class _TakesSeveralTasks(TyperCommand):
    """Reads `MODEL --task A B` as `MODEL --task A --task B`. An option otherwise takes a fixed number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            another = spelled[-2:-1] == ["--task"] and not word.startswith("-") and not args[0].startswith("-")
            spelled += ["--task", word] if another else [word]
        return super().parse_args(ctx, spelled)


@app.command("eval", cls=_TakesSeveralTasks)
def evaluate(
    model: ModelName,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Files, folders or globs, as in a recipe.")
    ] = None,
    tasks: Annotated[list[str] | None, typer.Option("--task", metavar="TASK...", help=_TASKS_HELP)] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score a fixed sample of N of each task.")] = None,
    shots: Annotated[int | None, typer.Option(metavar="K", help="Solved examples before each question.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Ask tasks' questions through the chat template.")] = False,
    all_checkpoints: Annotated[bool, typer.Option("--all-checkpoints", help="Score each of a run's.")] = False,
    per_file: Annotated[bool, typer.Option("--per-file", help="Score each file by itself.")] = False,
    block_size: BlockSize = None,
    stride: Stride = None,
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text.")] = "text",
    split_on: Annotated[str, typer.Option(help="What a document is in plain text: file, paragraph or line.")] = "file",
    encoding: Annotated[str, typer.Option(help="The encoding of text, JSON and CSV files.")] = "utf-8",
    delimiter: Annotated[str | None, typer.Option(help="What separates a CSV file's columns.")] = None,
    format: Annotated[str | None, typer.Option(help="What the files are, if not what their extensions say.")] = None,
    records: Annotated[str | None, typer.Option(help="Where in a JSON object the list of records is.")] = None,
    separator: Annotated[str | None, typer.Option(help="In plain text, what lies between documents.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The type of a raw file of ids. By default uint16.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Leave out rows that are broken.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's perplexity on files or on its run's validation sets, or its scores on tasks."""
    from pipeline.tasks.loading import check_tasks

    files, tasks, several = files or [], tasks or [], all_checkpoints or per_file
    if files and tasks and not several:
        raise UserError("Give either files to measure perplexity on, or --task and the tasks to score.")
    if not tasks and (limit is not None or shots is not None):
        raise UserError("--limit counts a task's examples, and --shots its solved ones. Files are measured whole.")
    if chat and not tasks:
        raise UserError("--chat is for tasks. Give --task, or leave it out.")
    check_tasks(tasks)  # before waiting for torch

    from pipeline.evaluation.checkpoints import evaluate_each
    from pipeline.evaluation.perplexity import Evaluation, evaluate, refuse_options_for_files
    from pipeline.evaluation.tasks import evaluate_tasks

    reading: _ReadingOptions = {
        "text_field": text_field,
        "split_on": split_on,
        "encoding": encoding,
        "delimiter": delimiter,
        "skip_bad_rows": skip_bad_rows,
        "format": format,
        "records": records,
        "separator": separator,
        "dtype": dtype,
    }
    if several:
        lines = evaluate_each(
            model,
            files,
            tasks,
            all_checkpoints=all_checkpoints,
            per_file=per_file,
            block_size=block_size,
            stride=stride,
            limit=limit,
            shots=shots,
            chat=chat,
            **reading,
        )
        values, text = {"evaluations": lines}, _each_as_text(lines)
    elif tasks:
        refuse_options_for_files(stride, reading)
        scored = evaluate_tasks(model, tasks, block_size=block_size, limit=limit, shots=shots, chat=chat)
        asked = f"{scored.model}, through its chat template" if chat else scored.model
        footer = f"{asked}, with {scored.block_size:,} tokens of context and standard errors."
        values, text = asdict(scored), f"{_task_table([(None, scored.tasks)])}\n\n{footer}"
    else:
        result = evaluate(model, files or None, block_size=block_size, stride=stride, **reading)
        values = asdict(result)
        text = _evaluation_as_text(result) if isinstance(result, Evaluation) else _sets_as_text(result)
    if Processes.from_launcher().is_main:
        if as_json:
            print_json(values)
        else:
            print(text)


@app.command()
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Option(help="The text to continue. Without one, a new document.")] = "",
    suffix: Annotated[str | None, typer.Option(help="Fill the gap between the prompt and this text.")] = None,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End at this text. Repeatable.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 100,
    temperature: Annotated[float, typer.Option(help="0 is greedy, and 1 the model's own distribution.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Choose among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Choose among the likeliest tokens that add up to this.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable. By default a fresh one.")] = None,
    start_token: Annotated[bool, typer.Option("--start-token", help="The prompt begins a document.")] = False,
    parse_special_tokens: Annotated[
        bool, typer.Option("--parse-special-tokens", help="One that the prompt spells is that token.")
    ] = False,
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt. Without one, hold a conversation.")] = False,
    tools: Annotated[Path | None, typer.Option(metavar="FILE", help="With --chat: a JSON list of tools.")] = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, fill a gap after it, or answer it."""
    from pipeline.evaluation.chats import answer_in, check_chats, read_tools
    from pipeline.evaluation.generation import generate
    from pipeline.evaluation.inputs import Model, load

    schemas = read_tools(tools) if tools else None

    def reply(to: Model, given: str | list[dict[str, str]]) -> str:
        result = generate(
            to,
            given,
            suffix=suffix,
            stop=stop or (),
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            start_token=start_token,
            parse_special_tokens=parse_special_tokens,
            chat=chat,
            tools=schemas,
            on_text=None if as_json else _printer("" if chat else prompt),
        )
        if as_json:
            print_json(asdict(result))
        else:
            print(suffix or "", flush=True)
        return result.text

    if prompt or suffix is not None or not chat:
        reply(model, prompt)
        return
    loaded = load(model)
    check_chats(loaded)
    messages: list[dict[str, str]] = []
    for line in _lines_typed():
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": answer_in(loaded.tokenizer, reply(loaded, messages))})


@app.command()
def inspect(
    model: ModelName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text itself, not a path.")],
    start_token: Annotated[bool, typer.Option(help="Predict the first token too, from the start token.")] = True,
    top: Annotated[int, typer.Option(help="How many of the likeliest tokens to show.")] = 3,
    block_size: BlockSize = None,
    stride: Stride = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page coloured by loss.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what a model predicts at each token of a text."""
    from pipeline.evaluation.inspection import inspect
    from pipeline.report.page import check_destination
    from pipeline.report.tokens import write_inspection

    if html:
        check_destination(html)
    if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises for a long text)
        say(f'This is the text {text!r} itself. For what the file holds, pass "$(cat FILE)".')
    result = inspect(model, text, start_token=start_token, top=top, block_size=block_size, stride=stride)
    if html:
        write_inspection(result, html)
    if as_json:
        print_json({"model": result.model, "loss": result.loss, "pairs": [asdict(pair) for pair in result.pairs]})
    elif html:
        print(html)
    else:
        _print_inspection(result)


def _printer(unshown: str) -> Callable[[str], None]:
    """Prints text as it is written. `unshown` waits for the first piece, so that an error leaves stdout empty."""

    def show(piece: str) -> None:
        nonlocal unshown
        text, unshown = unshown + piece, ""
        if sys.stdout.isatty():  # white space waits for the next word, so that a run of blank lines is seen whole
            text, unshown = condensed(text), text[len(text.rstrip()) :]
        print(text, end="", flush=True)

    return show


def _lines_typed() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        say("Type a message and press Enter. Ctrl-D ends the conversation.")
    with suppress(EOFError):
        while True:
            if line := input("> " if at_terminal else "").strip():
                yield line


def _each_as_text(lines: Sequence[_EvaluationLine]) -> str:
    rows = [
        [name, _step(line["step"]), f"{each['tokens']:,}", f"{each['loss']:.6f}", *_perplexity_and_bits(each, "-")]
        for line in lines
        for name, each in line["files"].items()
    ]
    tables = []
    if rows:
        tables.append(_table_by_name(["file", "step", "tokens", "loss", "perplexity", "bits per byte"], rows))
    if lines[0]["tasks"]:
        tables.append(_task_table([(line["step"], line["tasks"]) for line in lines]))
    return "\n\n".join(tables)


def _sets_as_text(result: "RunEvaluation") -> str:
    named = [(name, asdict(figures)) for name, figures in result.sets.items()]
    if result.loss is not None and len(named) > 1:
        named.append(("val_loss", asdict(result)))
    rows = [
        [name, f"{each['tokens']:,}", f"{each['loss']:.6f}", *_perplexity_and_bits(each, "-")] for name, each in named
    ]
    header = ["validation set", "tokens", "loss", "perplexity", "bits per byte"]
    return f"{table([header, *rows])}\n\n{result.model}, in blocks of {result.block_size:,} tokens."


def _task_table(evaluations: Sequence[tuple[int | None, "Scores"]]) -> str:
    """From each model's step, if it has one, and its scores."""
    from pipeline.terminal.display import metric_names

    def cell(scores: "TaskScores", metric: str) -> str:
        figures = [scores.get(metric), scores.get("stderr" if metric == "acc" else f"{metric}_stderr")]
        return " \N{PLUS-MINUS SIGN} ".join(task_figure(metric, figure) for figure in figures if figure is not None)

    def counts(scores: "TaskScores") -> list[str]:
        examples = " of ".join(f"{scores[key]:,}" for key in ("examples", "sampled_from") if key in scores)
        return [str(scores.get("shots", "")), examples]

    _, first = evaluations[0]
    named = dict.fromkeys(metric for scores in first.values() for metric in metric_names(scores))
    metrics = sorted(named, key=lambda metric: metric == "bits_per_byte")  # which goes last
    rows = [
        [name, _step(step), *counts(scores), *(cell(scores, metric) for metric in metrics)]
        for step, tasks in evaluations
        for name, scores in tasks.items()
    ]
    return _table_by_name(["task", "step", "shots", "examples", *metrics], rows)


def _table_by_name(header: list[str], rows: list[list[str]]) -> str:
    """With the rows of one name together, and without empty columns."""
    names = [row[0] for row in rows]
    columns = zip(header, *sorted(rows, key=lambda row: names.index(row[0])), strict=True)
    return table(list(zip(*(column for column in columns if any(column[1:])), strict=True)))


def _step(step: int | None) -> str:
    return "" if step is None else f"{step:,}"


def _perplexity_and_bits(figures: Mapping[str, Any], undefined: str) -> tuple[str, str]:
    bits = figures["bits_per_byte"]
    return _perplexity(figures["perplexity"], undefined), undefined if bits is None else f"{bits:.5f}"


def _perplexity(value: float | None, undefined: str) -> str:
    if value is None:
        return undefined
    return f"{value:,.3f}" if value < 1e6 else f"{value:.3e}"


def _evaluation_as_text(result: "Evaluation") -> str:
    undefined = "not defined for this text"
    perplexity, bits = _perplexity_and_bits(asdict(result), undefined)
    rows = {
        "model": result.model,
        "loss": f"{result.loss:.6f} nats per token",
        "perplexity": perplexity,
        "bits per byte": bits,
        "word perplexity": _perplexity(result.word_perplexity, undefined),
        "documents": f"{result.documents:,}",
        "tokens": f"{result.tokens:,} ({result.bytes:,} bytes, {result.words:,} words)",
        "method": result.method,
    }
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())


def _print_inspection(result: "Inspection") -> None:
    from rich.cells import cell_len

    rows = [("context", "", "target", "probability", "loss", "likeliest")]
    for pair in result.pairs:
        cut = "..." if len(pair.context) > _CONTEXT_CHARACTERS_SHOWN else ""
        context = cut + repr(pair.context[-_CONTEXT_CHARACTERS_SHOWN:]) if pair.context else "<start>"
        likeliest = "  ".join(f"{guess.label} {guess.percent}" for guess in pair.likeliest)
        rows.append((context, "->", pair.target.label, pair.target.percent, f"{pair.loss:.3f}", likeliest))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [gap + cell if side == ">" else cell + gap for cell, gap, side in zip(row, gaps, "><<>><", strict=True)]
        print("  ".join(cells).rstrip())
    print(f"\n{len(result.pairs):,} pairs, mean loss {result.loss:.4f} nats")
