"""What is wrong with a launch, gathered so that one message says it all."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.errors import UserError


@dataclass(frozen=True)
class LaunchProblem:
    text: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Where the launch contradicts the recipe, those that make the recipe say the same."""


def refuse(name: str, problems: Iterable[LaunchProblem]) -> None:
    """`name` is the file's. Nothing happens if there are no problems."""
    distinct = list({problem.text: problem for problem in problems}.values())
    if not distinct:
        return
    lines = [f"{name} has {len(distinct)} problems:", *(f"  - {problem.text}" for problem in distinct)]
    if len(distinct) == 1:
        lines = [f"{name}: {distinct[0].text}"]
    if overrides := {key: value for problem in distinct for key, value in problem.overrides.items()}:
        lines.append("Where the two disagree, remove the file's value, or make the recipe agree with these overrides:")
        lines.append(f"  {as_arguments(overrides)}")
    raise UserError("\n".join(lines))


def as_arguments(overrides: Mapping[str, Any]) -> str:
    """As they would be typed in a shell."""
    spelled = {key: value if isinstance(value, str) else json.dumps(value) for key, value in overrides.items()}
    return shlex.join(f"{key}={value}" for key, value in spelled.items())
