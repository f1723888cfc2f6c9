import math

import numpy as np
import pytest
from scipy.stats import binom

from dro_transformer._support.betting import (
    least_upper_mean,
    lower_mean,
    upper_mean,
    upper_mean_of_sample,
)

COIN = np.array([0.0, 1.0])


@pytest.mark.parametrize("samples", [1, 7, 60])
def test_the_limits_cover_every_coin(samples):
    heads, level = np.arange(samples + 1), math.log(0.1)
    counts = np.column_stack([samples - heads, heads])
    lower = np.array([lower_mean(COIN, row, level) for row in counts])
    upper = np.array([upper_mean(COIN, row, level) for row in counts])
    fixed = np.array([upper_mean_of_sample(np.repeat(COIN, row), level) for row in counts])
    for chance in np.linspace(0, 1, 201):
        odds = binom.pmf(heads, samples, chance)
        assert (
            max(odds @ wrong for wrong in (lower > chance, upper < chance, fixed < chance)) <= 0.1
        )


def test_at_the_limit_the_fortune_has_grown_by_one_over_delta():
    values = np.random.default_rng(0).beta(1, 5, 40)
    limit = upper_mean_of_sample(values, math.log(0.05))
    fortunes = [
        math.prod(1 + stake * (limit - value) / (1 - limit) for value in values)
        for stake in (1, 63 / 64, 15 / 16, 3 / 4, 1 / 2)
    ]
    assert fortunes[0] / 2 + sum(fortunes[1:]) / 8 == pytest.approx(20)


@pytest.mark.parametrize("samples", [30, 1000, 100_000])
def test_small_steady_values_come_near_the_limit_and_never_pass_it(samples):
    values, level = np.random.default_rng(0).uniform(0, 1e-3, samples), math.log(0.05)
    limit = least_upper_mean(values.mean(), samples, level)
    assert limit < upper_mean_of_sample(values, level) < 1.2 * limit


def test_a_delta_below_the_floats_gives_a_limit():
    counts = np.array([10**6, 0])
    assert upper_mean(COIN, counts, -2000.0) == pytest.approx(2000 / 10**6, rel=0.01)
    assert upper_mean_of_sample(np.zeros(2), -2000.0) == 1
    assert lower_mean(COIN, counts, -2000.0) == 0
