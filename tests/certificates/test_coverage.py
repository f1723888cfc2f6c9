"""The quick version of experiments/coverage.py."""

import numpy as np
import oracles
import pytest

from experiments import coverage

DELTA = 0.2


@pytest.mark.parametrize("make", coverage.POPULATIONS)
def test_no_route_fails_too_often_and_a_wrong_one_is_caught(make):
    rng = np.random.default_rng(0)
    rows = coverage.coverage(make(rng), 30, rng, deltas=[DELTA], shift_every=4)
    failed = {(row["model"], row["route"]): row["failed"] for row in rows}
    wrong = failed.pop(("empirical", coverage.WRONG), None)
    assert {"finite_class_mse", "holdout_mse", "holdout", "excess"} <= {name for _, name in failed}
    assert failed.pop(("empirical", coverage.QUANTILE)) <= 2 * DELTA  # it spends all of delta
    assert make is coverage.rare_losses or "shift" in {name for _, name in failed}
    assert max(failed.values()) <= DELTA
    if make is coverage.coin_flips:
        assert wrong > 2 * DELTA


@pytest.mark.parametrize(("samples", "chance"), [(29, 0.0), (100, 0.035), (300, 0.004)])
def test_the_mean_and_the_quantile_are_covered_where_the_normal_approximation_is_not(
    samples, chance
):
    found = coverage.sharp_coverage(samples, chance, 1000, np.random.default_rng(0))
    assert found["mse_bound"] <= 0.05
    assert found[coverage.QUANTILE] <= 0.07  # up to 0.05 exactly, and three standard errors
    assert found[coverage.NORMAL] > 0.1 or not chance


def test_the_true_risks_are_those_of_the_plain_loops():
    population = coverage.tiny_grid(np.random.default_rng(0))
    assert population.risks[True] == pytest.approx(oracles.risks(population.problem))
