"""One row in the table of activations is enough for all that needs no kernel."""

import itertools

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.layers.layer import ACTIVATIONS, Activation


@pytest.fixture
def problem(monkeypatch):
    softsign = Activation(lambda xp, x: x / (1 + abs(x)), lambda y: (1 - abs(y)) ** 2, 2.0, False)
    monkeypatch.setitem(ACTIVATIONS, "softsign", softsign)
    x = np.random.default_rng(0).uniform(-1, 1, (8, 1, 1)).round(1)
    actions = dt.ActionSet.sample(6, 1, rng=0, scale=2)
    return dt.Problem(dt.Dataset(x, x**3), actions, activation="softsign")


def test_the_search_finds_its_optimum(problem):
    def risk(policy):
        x = problem.data.x[:, 0]
        for W, A, b, _, _, V in (problem.actions[0][index] for index in policy):
            units = x @ A.T + b
            x = np.clip(units / (1 + abs(units)) @ W.T + x @ V.T, -1, 1).round(1)
        return np.mean((x - problem.data.y[:, 0].round(1)) ** 2)

    least = min(map(risk, itertools.product(range(6), repeat=2)))
    solution = dt.solve(problem)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(least))
    assert dt.refine(problem, effort=0.1).value < least


def test_what_needs_a_kernel_is_refused_by_name(problem):
    with pytest.raises(dt.InputError, match="activation='softsign'"):
        dt.solve(problem, dt.WassersteinBall(0.1))
