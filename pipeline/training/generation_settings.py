"""The generation config of a run's model, with which stock tools must be able to write text, and to stop."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from pipeline.migrations.exports import card_says_chat_model
from pipeline.model.config import ModelConfig
from pipeline.model.end_tokens import as_ids, as_named, in_vocabulary, true_end_ids
from pipeline.recipe import Recipe
from pipeline.runs.lineage import run_at
from pipeline.runs.stored_recipe import damage_to_recipe, stored_recipe
from pipeline.tokenization.tokenizer import Tokenizer

# `pipeline("text-generation")` asks for 256 new tokens, whatever the context. A longer context has room for those after
# all but the longest prompts, and as `max_length` it would ask for thousands.
_SHORT_CONTEXT = 2048


def settled_generation(
    given: GenerationConfig | None, recipe: Recipe, config: ModelConfig, tokenizer: Tokenizer
) -> GenerationConfig:
    """`given`, with special tokens that the tokenizer has, and with any end tokens that training brings."""
    original = given or GenerationConfig.from_model_config(config.to_transformers())
    settings = deepcopy(original)
    ends = true_end_ids(original.eos_token_id, tokenizer)
    if recipe.data.start_token or is_chat_model(recipe):
        ends = [*tokenizer.stop_ids, *ends]
    if set(ends) != set(as_ids(original.eos_token_id)):
        settings.eos_token_id = as_named(ends)
    settings.update(**_corrected_start_and_padding(original.to_dict(), tokenizer))
    if recipe.model.init_from and recipe.model.use_cache is not None:  # Trainer's checkpoints have it off.
        settings.use_cache = recipe.model.use_cache
    if settings != original:
        settings._from_model_config = False  # or transformers 4 would make it again from config.json
    return settings


def is_chat_model(recipe: Recipe) -> bool:
    """Whether the recipe, or that of a run that led to its model, gives a chat template or trains on conversations."""
    seen: set[Path] = set()
    while not (recipe.data.chat_template or any(each.format == "chat" for each in recipe.trained_sources.values())):
        ancestor = run_at(recipe.train.branch_from or recipe.model.init_from)
        if ancestor is None or ancestor.path in seen or damage_to_recipe(ancestor):
            return card_says_chat_model(recipe.model.init_from)
        seen.add(ancestor.path)
        recipe = stored_recipe(ancestor)
    return True


def position_limit(config: ModelConfig) -> int | None:
    """The length beyond which the model fails, if it has a short table of positions. Rotary ones go on for ever."""
    positions: int | None = config.settings.get("n_positions")
    has_rotary = bool(config.rotary_settings[0])
    return positions if positions and 0 < positions <= _SHORT_CONTEXT and not has_rotary else None


def within_positions(given: GenerationConfig, config: ModelConfig) -> GenerationConfig:
    """For an export: by default it writes no further than it has positions."""
    settings, limit = deepcopy(given), position_limit(config)
    if limit:
        settings.max_length = min(settings.max_length or limit, limit)
        if (settings.max_new_tokens or 0) >= limit:  # which would overrule `max_length`
            settings.max_new_tokens = None
        settings._from_model_config = False
    return settings


def with_special_tokens(config: ModelConfig, tokenizer: Tokenizer, chats: bool) -> ModelConfig:
    """For an export's config.json, since some tools read no generation config."""
    values = config.to_transformers().to_dict()
    named = as_ids(values.get("eos_token_id"))
    ends = true_end_ids(named, tokenizer)
    if chats:
        ends = list(dict.fromkeys([*tokenizer.stop_ids, *ends]))
    changes = _corrected_start_and_padding(values, tokenizer)
    if ends != named:
        changes["eos_token_id"] = as_named(ends) if config.family.takes_list("eos_token_id") else ends[0]
    return config.with_values(**changes)


def _corrected_start_and_padding(values: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """`generate` gives the model these: the first for an empty prompt, and the second after a batch's shorter texts."""
    right = {"bos_token_id": tokenizer.start_id, "pad_token_id": None}
    return {
        key: value
        for key, value in right.items()
        if values.get(key) is not None and not in_vocabulary(values[key], tokenizer)
    }
