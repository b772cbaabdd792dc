"""Choosing one of a recipe's `small_corpus` presets, and applying it under what the user has set."""

import json
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.listing.sizes import BYTES_PER_TOKEN
from pipeline.recipe import stored
from pipeline.recipe.corpus_size import corpus_bytes
from pipeline.recipe.draft import PRESETS_KEY, Draft
from pipeline.recipe.overrides import RecipeValues
from pipeline.recipe.schema import Recipe
from pipeline.recipe.schema.small_corpus import Preset
from pipeline.terminal.console import say, size

# Keys of `data`.
_TOKENIZER_KEYS = ("tokenizer", "start_token", "parse_special_tokens", "chat_template")
_GO_WITH_WEIGHTS = (*_TOKENIZER_KEYS, "block_size")
_GO_WITH_TOKEN_IDS = (*_TOKENIZER_KEYS, "block_size", "windows")


def suit_to_corpus(drafts: Sequence[Draft], experiment: Path | None = None) -> list[Recipe]:
    """The recipe of each draft: one for a run, or one for each arm of the sweep or ladder in the folder `experiment`.

    All get the same settings from the same preset, so that arms differ only in what was varied.
    """
    preset = _choose_preset(drafts, experiment) if drafts[0].presets else None
    if preset is None:
        return [draft.as_written for draft in drafts]
    settings = _settings_that_fit(preset, drafts)
    recipes = [draft.with_settings(settings) for draft in drafts]
    if changed := _differing(settings, recipes[0], drafts[0].as_written):
        overrides = " ".join(f"{key}={_spelled(settings[key])}" for key in changed)
        origin = (
            "the weights of model.init_from"
            if recipes[0].model.init_from
            else f"a corpus under {size(preset.below_bytes)}"
        )
        say(
            f"{drafts[0].name}: using its preset for {origin}: {overrides}. "
            f"Override any of them, or set {PRESETS_KEY}=null for none."
        )
    return recipes


def _choose_preset(drafts: Sequence[Draft], experiment: Path | None) -> Preset | None:
    """By the size of the first draft's corpus, unless a stored run has settled the choice."""
    recipe = drafts[0].as_written
    begun = stored.of_experiment(recipe, experiment) if experiment else stored.of_run(recipe)
    if begun:
        return _preset_of(begun, drafts)
    if parent := recipe.train.branch_from or recipe.model.init_from:
        parents_recipe = stored.of_parent(parent)
        inherited = _preset_of(parents_recipe, drafts) if parents_recipe else None
        if inherited and not recipe.train.branch_from:
            return _part_for_weights(inherited)
        return inherited
    text_bytes = corpus_bytes(recipe.data.sources)
    # A token is about four bytes, so this run reads its text at most about four times, which doesn't overfit.
    if text_bytes >= max(_tokens(draft.as_written, text_bytes) for draft in drafts):
        return None
    return next((preset for preset in drafts[0].presets if text_bytes < preset.below_bytes), None)


def _preset_of(run: Recipe, drafts: Sequence[Draft]) -> Preset | None:
    """The preset, or none, that comes closest to a stored run's recipe. The command that began it matches exactly."""
    keys = {key for preset in drafts[0].presets for key in preset.settings}

    def differences(preset: Preset | None) -> int:
        settings = _settings_that_fit(preset, drafts) if preset else {}
        return min(len(_differing(keys, draft.with_settings(settings), run)) for draft in drafts)

    presets = drafts[0].presets
    return min([None, *presets, *map(_part_for_weights, presets)], key=differences)


def _part_for_weights(preset: Preset) -> Preset:
    """What a run takes with `model.init_from`. The rest was for training a new model on the parent's corpus."""
    data = {key: value for key, value in preset.data.items() if key in _GO_WITH_WEIGHTS}
    return Preset(below_bytes=preset.below_bytes, data=data)


def _settings_that_fit(preset: Preset, drafts: Sequence[Draft]) -> RecipeValues:
    """The preset's settings, less any that conflict with what the user has set in any of the drafts."""
    wanted = {key: value for key, value in preset.settings.items() if all(_suits(key, draft) for draft in drafts)}
    if _is_valid(wanted, drafts):
        return wanted
    kept: RecipeValues = {}
    for key, value in wanted.items():
        if _is_valid(kept | {key: value}, drafts):
            kept[key] = value
    return kept


def _suits(key: str, draft: Draft) -> bool:
    """False for the conflicts that show only once the model is built or the data is read."""
    recipe = draft.as_written
    # Another family may have no use for these. Llama has neither residual dropout nor learned positions.
    if key.startswith("model.") or key == "optimizer.position_lr_fraction":
        own_architecture = (draft.base.get("model") or {}).get("architecture", "gpt2")
        return recipe.model.architecture == own_architecture and not recipe.model.config_from
    formats = {source.format for source in (*recipe.data.sources, *recipe.data.validation_sources, *recipe.eval.sets)}
    if "tokens" in formats and key.removeprefix("data.") in _GO_WITH_TOKEN_IDS:
        return False
    if key in ("data.tokenizer", "data.block_size"):  # Each conversation has to fit in a block.
        return "chat" not in formats
    return True


def _is_valid(settings: RecipeValues, drafts: Sequence[Draft]) -> bool:
    try:
        for draft in drafts:
            draft.with_settings(settings)
    except UserError:
        return False
    return True


def _differing(keys: Iterable[str], one: Recipe, other: Recipe) -> list[str]:
    """Those of the dotted `keys` in which two recipes differ."""
    return [key for key in keys if _value(one, key) != _value(other, key)]


def _value(recipe: Recipe, key: str) -> Any:
    return reduce(getattr, key.split(".")[:2], recipe)


def _tokens(recipe: Recipe, text_bytes: float) -> float:
    if recipe.train.epochs:
        return recipe.train.epochs * text_bytes / BYTES_PER_TOKEN
    return sum(stage.tokens for stage in recipe.resolved_stages())


def _spelled(value: Any) -> str:
    """As it would be written in an override."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_spelled(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return value if isinstance(value, str) else json.dumps(value)
