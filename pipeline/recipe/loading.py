"""From a recipe file to a `Recipe`, and back."""

from pathlib import Path

import yaml

from pipeline.recipe.draft import read_draft
from pipeline.recipe.overrides import Overrides
from pipeline.recipe.schema import Recipe
from pipeline.recipe.small_corpus import suit_to_corpus


def load_recipe(recipe: str | Path, overrides: Overrides = ()) -> Recipe:
    """Load a recipe by path or shipped name, with its `small_corpus` preset if one applies.

    `overrides` are `dotted.key=value` strings, as on the command line, or a mapping from dotted keys to values.
    """
    return suit_to_corpus([read_draft(recipe, overrides)])[0]


def dump_recipe(recipe: Recipe) -> str:
    """YAML that loads as the same recipe, with every default written out."""
    values = recipe.model_dump(mode="json")
    if recipe.train.epochs:  # The steps that they have come to are in the run's record.
        values["train"]["steps"] = None
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
