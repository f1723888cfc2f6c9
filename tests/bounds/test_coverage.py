"""The quick version of experiments/coverage.py."""

import numpy as np
import oracles
import pytest

from experiments import coverage

DELTA = 0.2


@pytest.mark.parametrize("make", coverage.POPULATIONS)
def test_no_route_fails_too_often_and_a_wrong_one_is_caught(make):
    rng = np.random.default_rng(0)
    rows = coverage.coverage(make(rng), 30, rng, deltas=[DELTA])
    failed = {(row["model"], row["route"]): row["failed"] for row in rows}
    wrong = failed.pop(("empirical", coverage.WRONG))
    assert {"finite_class", "holdout", "excess", "shift"} <= {route for _, route in failed}
    assert max(failed.values()) <= DELTA
    if make is coverage.coin_flips:
        assert wrong > 2 * DELTA


def test_the_true_risks_are_those_of_the_plain_loops():
    population = coverage.tiny_grid(np.random.default_rng(0))
    assert population.risks[True] == pytest.approx(oracles.risks(population.problem))
