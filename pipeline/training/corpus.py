"""A recipe's corpus, packed as its model needs it. torch is imported only if that is in doubt."""

from pipeline.corpus.prepared import Corpus
from pipeline.errors import UserError
from pipeline.recipe import Recipe
from pipeline.runs.lineage import prepare_corpus
from pipeline.training.plain_model import has_plain_model


def corpus_for_model(recipe: Recipe, to_train: bool = True) -> Corpus:
    """As `prepare_corpus`, for the commands that have not built the model's config."""
    sources = (*recipe.data.sources, *recipe.data.validation_sources, *recipe.eval.sets)
    if not any(source.format in ("chat", "tokens") for source in sources) or has_plain_model(recipe, None, True):
        return prepare_corpus(recipe, to_train)

    from pipeline.model.probe import probe
    from pipeline.training.planned_model import planned_model

    try:
        config = planned_model(recipe).config
    except UserError:  # A run that has yet to be restored from its mirror. `train` packs it again if need be.
        return prepare_corpus(recipe, to_train)
    return prepare_corpus(recipe, to_train, one_per_block=not probe(config).isolates_documents)
