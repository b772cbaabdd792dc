import numpy as np
import pytest

from pipeline.experiments.scaling_law import Point, fit

PARAMETERS, TOKENS = 124e6, 10e9
NEAR = [(0.17, 0.77), (0.07, 0.77), (0.17, 0.19), (0.07, 0.19), (0.07, 0.05), (0.32, 0.05)]  # a quarter of the FLOPs
FAR = [(size / 2, length / 12) for size, length in NEAR]  # a hundredth


def chinchilla(size, length):
    """With the constants that Besiroglu et al. (2024) refitted, which are not the ones that our priors are near."""
    return 1.82 + 482 / (size * PARAMETERS) ** 0.348 + 2085 / (length * TOKENS) ** 0.366


def fitted(rungs, noise=(0,) * 6, law=chinchilla):
    return fit([Point(*rung, law(*rung) * (1 + error)) for rung, error in zip(rungs, noise, strict=True)], TOKENS)


@pytest.mark.parametrize(("rungs", "error"), [(NEAR, 0.02), (FAR, 0.03)])
def test_a_published_law_is_recovered_from_six_small_runs(rungs, error):
    result, actual = fitted(rungs), chinchilla(1, 1)
    assert result.loss.median == pytest.approx(actual, rel=error)
    assert result.loss.low < actual < result.loss.high
    best = min(np.geomspace(0.1, 10, 500), key=lambda size: chinchilla(size, 1 / size))
    assert result.best_size.low < best < result.best_size.high
    assert result.law.best_size == pytest.approx(best, rel=0.25)
    assert result.law.at(1, 1) == pytest.approx(result.loss.median)


def test_the_interval_widens_with_distance_and_with_runs_that_fit_no_law():
    def width(result):
        return result.loss.high - result.loss.low

    assert width(fitted(FAR)) > width(fitted(NEAR))
    assert width(fitted(NEAR, [0.05, -0.05, -0.05, 0.05, -0.05, 0.05])) > 2 * width(fitted(NEAR))


def test_the_forecast_follows_the_runs_and_not_the_prior():
    def flat(size, length):
        return 3 * size**-0.01 * length**-0.02

    assert fitted(NEAR, law=flat).loss.median == pytest.approx(3, rel=0.02)
