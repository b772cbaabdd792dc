"""`pipeline eval`, `generate` and `inspect`."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from pipeline.cli.arguments import AsJson, ModelName, print_json
from pipeline.console import say
from pipeline.display import condensed, table
from pipeline.errors import UserError
from pipeline.processes import Processes

if TYPE_CHECKING:
    from pipeline.evaluation.inspection import Inspection
    from pipeline.evaluation.perplexity import Evaluation

_CONTEXT_CHARACTERS_SHOWN = 24
_TASKS_HELP = "hellaswag, lambada_openai, arc_easy, arc_challenge, piqa, winogrande, or JSON Lines files."

BlockSize = Annotated[int | None, typer.Option(help="Tokens of context. By default, all that the model takes.")]
Stride = Annotated[int | None, typer.Option(help="Tokens from one window to the next. By default the block size.")]

app = typer.Typer()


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
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score the first N examples of each task.")] = None,
    block_size: BlockSize = None,
    stride: Stride = None,
    text_field: Annotated[str, typer.Option(help="The field or column that holds the text.")] = "text",
    split_on: Annotated[str, typer.Option(help="What a document is in plain text: file, paragraph or line.")] = "file",
    encoding: Annotated[str, typer.Option(help="The encoding of text, JSON and CSV files.")] = "utf-8",
    delimiter: Annotated[str | None, typer.Option(help="What separates a CSV file's columns.")] = None,
    format: Annotated[str | None, typer.Option(help="What the files are, if not what their extensions say.")] = None,
    records: Annotated[str | None, typer.Option(help="Where in a JSON object the list of records is.")] = None,
    separator: Annotated[str | None, typer.Option(help="In plain text, what lies between documents.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Leave out rows that are broken.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's perplexity on files, or its zero-shot scores on tasks."""
    if bool(files) == bool(tasks):
        raise UserError("Give either files to measure perplexity on, or --task and the tasks to score.")
    if tasks:
        _evaluate_tasks(model, tasks, limit, block_size, as_json)
        return
    if limit is not None:
        raise UserError("--limit counts a task's examples. Perplexity is measured on the whole of each file.")

    from pipeline.evaluation.perplexity import evaluate

    result = evaluate(
        model,
        files or [],
        block_size=block_size,
        stride=stride,
        text_field=text_field,
        split_on=split_on,
        encoding=encoding,
        delimiter=delimiter,
        skip_bad_rows=skip_bad_rows,
        format=format,
        records=records,
        separator=separator,
    )
    if not Processes.from_launcher().is_main:
        return
    if as_json:
        print_json(asdict(result))
    else:
        _print_evaluation(result)


@app.command()
def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Option(help="The text to continue. Without one, a new document.")] = "",
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 100,
    temperature: Annotated[float, typer.Option(help="0 is greedy, and 1 the model's own distribution.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Choose among this many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Choose among the likeliest tokens that add up to this.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable. By default a fresh one.")] = None,
    start_token: Annotated[bool, typer.Option("--start-token", help="The prompt begins a document.")] = False,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt."""
    from pipeline.evaluation.generation import generate

    unshown = prompt  # held back until the model has loaded, so that an error leaves stdout empty

    def show(piece: str) -> None:
        nonlocal unshown
        text, unshown = unshown + piece, ""
        if sys.stdout.isatty():  # white space waits for the next word, so that a run of blank lines is seen whole
            text, unshown = condensed(text), text[len(text.rstrip()) :]
        print(text, end="", flush=True)

    result = generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        start_token=start_token,
        on_text=None if as_json else show,
    )
    if as_json:
        print_json(asdict(result))
    else:
        print()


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


def _evaluate_tasks(model: str, tasks: list[str], limit: int | None, block_size: int | None, as_json: bool) -> None:
    from pipeline.ingest.tasks import check_tasks

    check_tasks(tasks)  # before waiting for torch

    from pipeline.evaluation.tasks import evaluate_tasks

    result = evaluate_tasks(model, tasks, limit=limit, block_size=block_size)
    if not Processes.from_launcher().is_main:
        return
    if as_json:
        print_json(asdict(result))
        return

    def cell(scores: dict[str, Any], metric: str, error: str, style: str) -> str:
        figures = [scores.get(metric), scores.get(error)]
        return " \N{PLUS-MINUS SIGN} ".join(format(figure, style) for figure in figures if figure is not None)

    columns = [("acc", "stderr", ".2%"), ("acc_norm", "acc_norm_stderr", ".2%")]
    columns += [("perplexity", "perplexity_stderr", ",.2f")]
    columns = [column for column in columns if any(column[0] in scores for scores in result.tasks.values())]
    rows = [[name, f"{s['examples']:,}", *(cell(s, *column) for column in columns)] for name, s in result.tasks.items()]
    print(table([["task", "examples", *(column[0] for column in columns)], *rows]))
    print(f"\n{result.model}, zero-shot, with {result.block_size:,} tokens of context and standard errors.")


def _print_evaluation(result: "Evaluation") -> None:
    def perplexity(value: float | None) -> str:
        return "not defined for this text" if value is None else f"{value:,.3f}" if value < 1e6 else f"{value:.3e}"

    rows = {
        "model": result.model,
        "loss": f"{result.loss:.6f} nats per token",
        "perplexity": perplexity(result.perplexity),
        "bits per byte": "not defined for this text" if result.bits_per_byte is None else f"{result.bits_per_byte:.5f}",
        "word perplexity": perplexity(result.word_perplexity),
        "documents": f"{result.documents:,}",
        "tokens": f"{result.tokens:,} ({result.bytes:,} bytes, {result.words:,} words)",
        "method": result.method,
    }
    for name, value in rows.items():
        print(f"{name:<17}{value}")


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
