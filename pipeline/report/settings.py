"""Recipes as dotted keys, and the keys in which several differ."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pipeline.recipe import Decides, Recipe, dump_recipe
from pipeline.recipe.parsing import parse, parse_file


def read_settings(path: Path) -> dict[str, Any]:
    """A run's recipe. A key that is newer than the run has its default, which is what that run did."""
    values = parse_file(path)
    try:
        return parse(dump_recipe(Recipe.model_validate(values)), str(path))
    except ValidationError:  # a later release's, which can still be shown
        return values


def flatten(recipe: dict[str, Any]) -> dict[str, str]:
    """Each setting under the key that would override it, such as `data.sources.0.weight`."""
    return dict(_leaves(recipe, ""))


def decisive_settings(recipe: dict[str, Any]) -> dict[str, str]:
    """The flattened settings that decide a run's results, but for its seed."""
    return {key: text for key, text in flatten(recipe).items() if key != "seed" and Recipe.mark(key) >= Decides.RESULTS}


def changed_settings(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """In words, between two sets of flattened settings."""
    changed = [f"{key} was {old[key]} and is now {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
    if _entries(old) != _entries(new):
        changed.append("a list of sources has another length")
    return changed


def differences(recipes: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Each recipe's value (empty if it lacks the key) wherever they disagree, but for `run_dir`, which always does."""
    flat = [flatten(recipe) for recipe in recipes]
    rows = {key: [other.get(key, "") for other in flat] for settings in flat for key in settings}
    return {key: values for key, values in rows.items() if key != "run_dir" and len(set(values)) > 1}


def _entries(settings: dict[str, str]) -> set[str]:
    """The lists' entries, such as `data.sources.1`. Any other key that one side lacks is new in this release."""
    return {match[0] for key in settings if (match := re.match(r".*?\.\d+", key))}


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        yield key, f"[{', '.join(map(str, value))}]"
    else:
        yield key, value if isinstance(value, str) else json.dumps(value)
