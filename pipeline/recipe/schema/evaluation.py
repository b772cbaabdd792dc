"""The keys under `eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from pipeline.recipe.schema.data import SourcesOrNone
from pipeline.recipe.values import Count, CountOrZero, Decides, Location, Positive, Settings, as_list


class TaskChoice(Settings):
    """A task to score. A plain string is short for `{task: ...}`."""

    task: Location
    """A name such as `hellaswag` or, with lm-evaluation-harness, `mmlu`. Or your own file."""
    shots: CountOrZero | None = None
    """Solved examples before each question. By default none, unless the harness's task says otherwise."""


def _as_choices(value: Any) -> Any:
    value = as_list(value)
    return [{"task": v} if isinstance(v, str | Path) else v for v in value] if isinstance(value, list) else value


_AS_CHOICES = BeforeValidator(_as_choices, json_schema_input_type=str | TaskChoice | list[str | TaskChoice])


class EvalSettings(Settings):
    """Validation during training. The last step always validates."""

    decides = Decides.RESULTS

    every_steps: Annotated[Count | None, Decides.COMMUNICATION] = 250
    """Validate at multiples of this step."""
    sets: SourcesOrNone = []
    """Sources to validate on, beside what `data.validation` gives. Each has its own loss, and no part in `val_loss`."""
    max_tokens: Count = 10_000_000
    """The most tokens that are scored of each validation set."""
    subset: Literal["spread", "first"] = "spread"
    """Over that cap, score blocks that are evenly spaced, or the first ones, as llm.c does."""
    target_loss: Annotated[Positive | None, Decides.NOTHING] = None
    """The summary records the tokens and seconds at which `val_loss` first was this or less."""
    samples: Annotated[CountOrZero, Decides.COMMUNICATION] = 3
    """Texts to generate at each validation. 0 turns them off."""
    sample_tokens: Annotated[Count, Decides.COMMUNICATION] = 48
    """The length of each, as far as the context allows."""
    tasks: Annotated[list[TaskChoice], _AS_CHOICES] = []
    """Tasks to score at each validation."""
    task_limit: Count | None = None
    """Score only this many examples of each task."""

    @property
    def task_names(self) -> list[str]:
        return [choice.task for choice in self.tasks]
