"""Means over seeds, and whether two settings differ by more than their seeds do."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

SIGNIFICANCE = 0.05

BySeed = Mapping[int, float]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Figure:
    """One measurement, over seeds."""

    mean: float
    std: float | None
    """The sample standard deviation. None for one seed."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Figure":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Difference:
    """The mean over pairs of runs, with Student's 95% interval and two-sided p. One pair has no interval."""

    change: float
    low: float | None = None
    high: float | None = None
    p: float = 1.0

    @classmethod
    def of(cls, before: BySeed, after: BySeed, least_std: float = 0.0) -> "Difference":
        """Runs of one seed are paired, and the rest in order. `least_std` is for a score that moves in steps."""
        shared = before.keys() & after.keys()
        old, new = (
            [side[seed] for seed in (*sorted(shared), *sorted(side.keys() - shared))] for side in (before, after)
        )
        changes = [b - a for a, b in zip(old, new, strict=False)]
        figure, freedom = Figure.of(changes), len(changes) - 1
        if figure.std is None:
            return cls(figure.mean)
        error = max(figure.std, least_std) / math.sqrt(len(changes))
        margin = error * math.sqrt(freedom) * math.tan(_critical_angle(freedom))
        p = _two_tails(math.atan2(abs(figure.mean), error * math.sqrt(freedom)), freedom)
        return cls(figure.mean, figure.mean - margin, figure.mean + margin, p)


def significant(differences: Mapping[Key, Difference], comparisons: int) -> set[Key]:
    """By Holm's method: the chance that any of these is only noise is at most 5%.

    `comparisons` also counts those that would have been made had the runs come out in another order.
    """
    found: set[Key] = set()
    for key in sorted(differences, key=lambda key: differences[key].p):
        if differences[key].p >= SIGNIFICANCE / (comparisons - len(found)):
            break
        found.add(key)
    return found


def _two_tails(angle: float, freedom: int) -> float:
    """Of Student's t beyond sqrt(freedom) x tan(angle). For whole degrees of freedom it is a finite series."""
    odd = freedom % 2
    series, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * series
    return max(0.0, 1 - (2 / math.pi * (angle + inside) if odd else inside))


@cache
def _critical_angle(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _two_tails(middle, freedom) > SIGNIFICANCE else (low, middle)
    return low
