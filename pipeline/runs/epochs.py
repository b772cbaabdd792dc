"""The length of a run that has `train.epochs`. It is worked out once, from the corpus, and the run then keeps it."""

import math
from fractions import Fraction
from pathlib import Path

from pipeline.corpus.prepared import Corpus, PreparedSource
from pipeline.data.blocks import count_blocks
from pipeline.recipe import DataSettings, Recipe
from pipeline.runs.branching import Origin
from pipeline.runs.folder import RunFolder


def with_recorded_length(recipe: Recipe) -> Recipe:
    """With the steps that its run began with, if it has begun. Otherwise the length stays open."""
    run = RunFolder(Path(recipe.run_dir))
    if not (recipe.train.has_open_length and run.has_progress):
        return recipe
    identity = (run.read_record() or {}).get("identity") or {}
    if identity.get("train.epochs") != recipe.train.epochs:
        return recipe
    return recipe.with_train(steps=identity["train.steps"], epochs=recipe.train.epochs)


def with_length_for_corpus(recipe: Recipe, corpus: Corpus, origin: Origin) -> Recipe:
    recipe = with_recorded_length(recipe)
    if not recipe.train.has_open_length:
        return recipe
    epoch_tokens = sum(_epoch_tokens(source, recipe.data) for source in corpus.sources)
    return with_length_for_tokens(recipe, epoch_tokens, origin)


def with_length_for_tokens(recipe: Recipe, epoch_tokens: int, origin: Origin) -> Recipe:
    """Epochs stand for a number of tokens, so in a branch they too count from the start of the first run."""
    tokens = max(1, math.ceil(Fraction(str(recipe.train.epochs)) * epoch_tokens))
    steps = recipe.with_train(tokens=tokens, epochs=None).train.total_steps(origin.step, origin.tokens)
    return recipe.with_train(steps=max(1, steps), epochs=recipe.train.epochs)


def _epoch_tokens(source: PreparedSource, data: DataSettings) -> int:
    """In its blocks, with their padding. Only the first round is used, so preparing more changes no run's length."""
    rounds = source.rounds
    if rounds is None:
        return 0
    first = rounds.selection(0)
    is_packed = data.packing == "documents" or first.is_masked
    cut = rounds.packed(first, data.block_size) if is_packed else first
    tokens = count_blocks(len(cut), data.block_size) * data.block_size
    if rounds.is_last(0):
        return tokens
    before_filters = rounds.size_tokens - len(source.validation or ())
    return max(tokens, round(tokens * before_filters / first.notes["taken_tokens"]))
