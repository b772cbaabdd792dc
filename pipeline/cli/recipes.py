"""`pipeline recipes`."""

from typing import Annotated

import typer

from pipeline.cli.arguments import print_json

app = typer.Typer()


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="A shipped recipe or launch file to print.")] = None,
    path: Annotated[bool, typer.Option("--path", help="Print where NAME is, for --config_file.")] = False,
    schema: Annotated[bool, typer.Option("--schema", help="Print the recipes' JSON Schema, for editors.")] = False,
) -> None:
    """List the shipped recipes and launch files, or print one."""
    from pipeline.recipe.reference import json_schema
    from pipeline.recipe.shipped import LAUNCH, RECIPES, find, shipped

    if schema:
        print_json(json_schema())
    elif name:
        file = find(name, RECIPES, LAUNCH)
        print(file if path else file.read_text(encoding="utf-8").rstrip())
    else:
        for title, folder in (("Recipes", RECIPES), ("Launch files", LAUNCH)):
            print(f"{title}, in {folder}")
            for stem, file in shipped(folder).items():
                print(f"  {stem:<20}  {file.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
