"""A scaling law fitted to a few small runs, and what it says of a larger one: the target.

The law is Chinchilla's (Hoffmann et al., 2022), with a run's size (FLOPs per token) and length (tokens) as shares of
the target's:

    loss = target's loss x (1 - a - b + a / size^alpha + b / length^beta)

Least squares would pass its five parameters through six noisy points, and call the result certain. So the fit is
Bayesian, over a grid, and real losses may drift from the law: as random walks in log size, in log length and in the
two together, all starting at the target. A run far from the target therefore counts for less, and leaves a wider
interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.9

# Log-normal priors, as a median and the standard deviation of the logarithm. A slope is -d log loss / d log size, or
# length, at the target. Chinchilla's constants give about 0.07 and 0.06 for GPT-2 124M on 10B tokens.
_SIZE_SLOPE, _LENGTH_SLOPE = (0.045, 0.6), (0.07, 0.6)
_ALPHA, _BETA = (0.2, 0.5), (0.25, 0.5)
# The drift of the log loss over a factor of e, after a million tokens. Shorter runs drift more: they are still
# passing from one plateau to the next.
_DRIFT, _DRIFT_EXPONENT = (0.016, 0.5), -1 / 6
_SEED_NOISE = 0.5  # as a share of the drift
# The law adds what width and length each bring. In real runs, what width brings depends on the length: a short
# run that is still on a plateau gains almost nothing from it, and so says little about the target's width.
_INTERACTION = 5.0


class Point(NamedTuple):
    size: float
    length: float
    loss: float


class Interval(NamedTuple):
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Law:
    loss: float
    a: float
    b: float
    alpha: float
    beta: float

    def at(self, size: float, length: float) -> float:
        return self.loss * (1 - self.a - self.b + self.a * size**-self.alpha + self.b * length**-self.beta)

    @property
    def best_size(self) -> float:
        """The one with the lowest loss for the target's FLOPs. Its length is the inverse."""
        return (self.a * self.alpha / (self.b * self.beta)) ** (1 / (self.alpha + self.beta))


@dataclass(frozen=True)
class Fit:
    loss: Interval
    """The target's."""
    best_size: Interval
    law: Law
    """The average of those that fit, through `loss.median`."""


def fit(points: Sequence[Point], target_tokens: int) -> Fit:
    size, length, loss = np.array(points, dtype=float).T
    laws, log_prior = _laws()
    a, b, alpha, beta = laws
    shapes = 1 - a - b + a * size[:, None] ** -alpha + b * length[:, None] ** -beta
    implied = np.log(loss[:, None] / shapes)  # the target's log loss, by each point under each law

    # Given a law and a drift, the target's log loss is normal, and generalized least squares finds it.
    by_size, by_length = _walk(size), _walk(length)
    covariance = by_size + by_length + _INTERACTION * by_size * by_length + _SEED_NOISE**2 * np.eye(len(points))
    precision = np.linalg.inv(covariance)
    means = precision.sum(0) @ implied / precision.sum()
    misfit = ((implied - means) * (precision @ (implied - means))).sum(0)
    drifts, log_drift_prior = _log_normal(*_DRIFT, count=13, reach=4)
    drifts *= (length.max() * target_tokens / 1e6) ** _DRIFT_EXPONENT
    log_weights = log_prior - misfit / (2 * drifts[:, None] ** 2)
    log_weights += (log_drift_prior - (len(points) - 1) * np.log(drifts))[:, None]
    weights = np.exp(log_weights - log_weights.max())

    spreads = drifts * np.sqrt(1 / precision.sum() + _SEED_NOISE**2)  # the target has a seed too
    target = _interval(*_mixture_of_normals(means, spreads, weights))
    by_law = weights.sum(0)
    best_size = _interval(np.log(a * alpha / (b * beta)) / (alpha + beta), by_law)
    return Fit(target, best_size, Law(target.median, *np.exp(np.average(np.log(laws), 1, by_law)).tolist()))


def _laws() -> tuple[np.ndarray, np.ndarray]:
    """a, b, alpha and beta, `[4, laws]`, and each law's log prior."""
    axes = [_log_normal(*prior, count=41, reach=4) for prior in (_SIZE_SLOPE, _LENGTH_SLOPE)]
    axes += [_log_normal(*prior, count=11, reach=2.5) for prior in (_ALPHA, _BETA)]
    size_slope, length_slope, alpha, beta = np.meshgrid(*(values for values, _ in axes))
    log_prior = np.sum(np.meshgrid(*(density for _, density in axes)), 0)
    a, b = size_slope / alpha, length_slope / beta
    possible = a + b <= 1  # no loss is below zero
    return np.array([a, b, alpha, beta])[:, possible], log_prior[possible]


def _log_normal(median: float, sigma: float, count: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Values up to `reach` standard deviations from the median, and their log density."""
    z = np.linspace(-reach, reach, count)
    return median * np.exp(sigma * z), -(z**2) / 2


def _walk(shares: np.ndarray) -> np.ndarray:
    """The covariance of a random walk in the log of a share, which is 0 at 1."""
    x = np.log(shares)
    return (abs(x)[:, None] + abs(x) - abs(x[:, None] - x)) / 2


def _mixture_of_normals(means: np.ndarray, spreads: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As weighted values. `weights` is `[spreads, means]`."""
    z = np.array([NormalDist().inv_cdf((n + 0.5) / 100) for n in range(100)])
    edges = np.linspace(means.min(), means.max() + 1e-9, 2001)
    binned = np.array([np.histogram(means, edges, weights=row)[0] for row in weights])
    values = (edges[1:] + edges[:-1])[:, None] / 2 + spreads[:, None, None] * z
    return values.ravel(), np.repeat(binned.ravel(), z.size)


def _interval(logs: np.ndarray, weights: np.ndarray) -> Interval:
    shares = [0.5, (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return Interval(*np.exp(np.quantile(logs, shares, weights=weights, method="inverted_cdf")).tolist())
