"""`pipeline check`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.arguments import AsJson, LaunchOption, Overrides, optional_recipe, print_json
from pipeline.errors import UserError

app = typer.Typer()

_STDOUT, _STDERR = 1, 2


@app.command(context_settings={"ignore_unknown_options": True})  # so that --steps 3 is told how to write an override
def check(
    recipe: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="Use this recipe's model, precision and batch.")
    ] = None,
    overrides: Overrides = None,
    launch: LaunchOption = None,
    as_json: AsJson = False,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON to this file.")] = None,
) -> None:
    """Check that this machine and launch train correctly, and how fast. Needs no data or network."""
    from pipeline.launch.parallelism import Parallelism
    from pipeline.recipe import load_recipe

    recipe, overrides = optional_recipe(recipe, overrides)
    parallelism = Parallelism.from_environment(launch)
    loaded = load_recipe(recipe, overrides) if recipe is not None else None
    parallelism.check(loaded)
    if output and parallelism.processes.is_main and (output.is_dir() or not output.parent.is_dir()):
        raise UserError(f"--output {output} should name a file in a folder that exists.")
    with _stdout_to_stderr():
        from pipeline.checking.check import check, check_without_recipe

        report = check(loaded, parallelism) if loaded else check_without_recipe(parallelism, overrides)
    if not parallelism.processes.is_main:
        return  # if it failed too, the launcher would end the main process before that had printed
    if as_json:
        print_json(asdict(report))
    else:
        print(report.table())
    sys.stdout.flush()
    if output:
        output.write_text(json.dumps(asdict(report), indent=2) + "\n", encoding="utf-8")
    raise typer.Exit(0 if report.passed else 1)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor too, since NCCL and Gloo log to it."""
    kept = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)
