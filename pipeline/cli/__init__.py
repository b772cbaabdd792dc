"""The command line: parse, call the library, print. Commands import the library late, to keep `--help` quick."""

import atexit
import gc
import io
import sys
import time
from typing import Annotated, NoReturn

import typer

from pipeline.cli import check, cluster, data, importing, ladder, models, plan, recipes, report, status, sweep, train
from pipeline.errors import RunFailed, UserError
from pipeline.runtime.processes import Processes

_SECONDS_FOR_MAIN_TO_REPORT = 10

app = typer.Typer(
    help="Pretrain language models, from raw text to a Hugging Face model and its perplexity.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (train, status, data, models, plan, check, cluster, sweep, ladder, report, recipes, importing):
    app.add_typer(module.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(metadata.version("clm-pipeline"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    # The `deepspeed` launcher puts this before the command. The environment says the same.
    local_rank: Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)] = 0,
) -> None:
    pass


def main() -> None:
    _collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result is worth more than the letters that a locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="pipeline")
    except UserError as error:
        _exit(error, 2)
    except (RunFailed, OSError) as error:
        _exit(error, 1)


def _collect_garbage_seldom() -> None:
    """Looking for cycles among the objects of torch and transformers would take a quarter of a short command's time:
    in full collections while they are imported, and again at exit."""
    gc.set_threshold(10_000, 10, 100)
    atexit.register(gc.freeze)


def _exit(error: Exception, code: int) -> NoReturn:
    processes = Processes.from_launcher()
    if not processes.is_main:
        # If the main process has the same error, the launcher ends this one meanwhile, so it is printed once.
        time.sleep(_SECONDS_FOR_MAIN_TO_REPORT)
    print(f"error{'' if processes.is_main else f' in process {processes.rank}'}: {error}", file=sys.stderr)
    sys.exit(code)
