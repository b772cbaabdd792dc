"""The keys under `eval`."""

from typing import Annotated, Literal

from pipeline.recipe.values import Count, CountOrZero, Decides, Positive, Settings, Texts


class EvalSettings(Settings):
    """Validation during training. The last step always validates."""

    decides = Decides.RESULTS

    every_steps: Annotated[Count | None, Decides.COMMUNICATION] = 250
    """Validate at multiples of this step."""
    max_tokens: Count = 10_000_000
    """The cap on the fixed subset of held-out blocks that is scored."""
    subset: Literal["spread", "first"] = "spread"
    """Over that cap, score blocks that are evenly spaced, or the first ones, as llm.c does."""
    target_loss: Annotated[Positive | None, Decides.NOTHING] = None
    """The summary records the tokens and seconds at which `val_loss` first was this or less."""
    samples: Annotated[CountOrZero, Decides.COMMUNICATION] = 3
    """Texts to generate at each validation. 0 turns them off."""
    sample_tokens: Annotated[Count, Decides.COMMUNICATION] = 48
    """The length of each, as far as the context allows."""
    tasks: Texts = []
    """Tasks to score at each validation: names such as `hellaswag`, or your own files."""
    task_limit: Count | None = None
    """Score only this many examples of each task."""
