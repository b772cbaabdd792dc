"""`pipeline import`."""

from typing import Annotated

import typer

from pipeline.errors import UserError
from pipeline.terminal.console import say

app = typer.Typer()


@app.command("import", context_settings={"ignore_unknown_options": True})
def import_command(
    script: Annotated[str, typer.Argument(metavar="run_clm", help="The script that the flags are for.")],
    flags: Annotated[
        list[str] | None, typer.Argument(metavar="-- FLAGS...", help="Its flags, its JSON file, or its whole command.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, help="How many it ran on, over all nodes. By default as its launcher says, or 1."),
    ] = None,
) -> None:
    """Print the recipe that does what a command of transformers' run_clm.py did, and name the flags that it lacks."""
    if script.removesuffix(".py") != "run_clm":
        raise UserError(f"{script} can't be imported. Use `pipeline import run_clm -- FLAGS`.")

    import yaml

    from pipeline.importing.run_clm import import_run_clm

    imported = import_run_clm(flags or [], gpus)
    print(
        yaml.safe_dump(imported.recipe, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120), end=""
    )
    for name, advice in imported.no_equal.items():
        say(f"warning: --{name} has no equal. {advice}")
    if imported.harmless:
        say(f"note: these have no equal, and change nothing that is trained: --{', --'.join(imported.harmless)}.")
    for note in imported.notes:
        say(f"note: {note}")
