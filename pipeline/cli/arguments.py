"""Arguments that several commands share, and how results are printed."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe file, or the name of a shipped recipe.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as optimizer.lr=3e-4.")
]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, RUN:best, RUN:STAGE, a model folder or a Hub name.")
]
LaunchOption = Annotated[
    str | None,
    typer.Option(
        "--launch",
        "--deepspeed",
        metavar="FILE",
        help="Under torchrun or deepspeed: a launch file or a DeepSpeed JSON.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def optional_recipe(recipe: str | None, overrides: list[str] | None) -> tuple[str | None, list[str]]:
    """Where the recipe may be left out, the first override arrives in its place."""
    if recipe and ("=" in recipe or recipe.startswith("-")) and not Path(recipe).is_file():
        return None, [recipe, *(overrides or ())]
    return recipe, overrides or []


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))
