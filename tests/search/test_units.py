"""A scaling and the position coordinate, against the oracles on data put into the box by hand."""

import math

import numpy as np
import oracles
import pytest
import robust_oracles

import dro_transformer as dt


def in_units_and_by_hand(seed):
    rng, position = np.random.default_rng(seed), seed % 3 > 0
    grid = dt.Grid(-0.5, 1.5, [4, 3][: 1 + position])
    x, y = rng.uniform(10, 30, (3, 2, 1)), rng.uniform(-7, -2, (3, 2, 1))
    actions = dt.ActionSet.sample(3, 1 + position, rng=rng)
    scaling = dt.Scaling(10, 30, target_low=-7, target_high=-2)
    ours = dt.Problem(dt.Dataset(x, y), actions, grid=grid, scaling=scaling, position=position)
    places = [np.broadcast_to([[-0.5], [1.5]], x.shape)] * position
    boxed = (np.dstack([side - 0.5, *places]) for side in ((x - 10) / 10, (y + 7) / 2.5))
    own = [True, False][: 1 + position]
    return ours, dt.Problem(dt.Dataset(*boxed), actions, grid=grid, scored=own, movable=own)


@pytest.mark.parametrize("seed", range(6))
def test_training_and_predictions(seed):
    ours, by_hand = in_units_and_by_hand(seed)
    value, policy = oracles.brute_force(by_hand)
    solution = dt.solve(ours)
    assert (solution.value, solution.policy) == (pytest.approx(value), policy)
    outputs = np.array([oracles.flow(by_hand, policy, tokens) for tokens in by_hand.data.x])
    np.testing.assert_allclose(
        solution.model.predict(ours.data.x), (outputs[..., :1] + 0.5) * 2.5 - 7
    )


@pytest.mark.parametrize("seed", range(4))
def test_robust_training(seed):
    ours, by_hand = in_units_and_by_hand(seed)
    ball = dt.WassersteinBall(0.2, [math.inf, 1.0][seed % 2])
    value, policy = oracles.first_best(robust_oracles.robust_risks(by_hand, ball))
    solution = dt.solve(ours, ball)
    assert (solution.value, solution.policy) == (pytest.approx(value), policy)
