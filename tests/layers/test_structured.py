import numpy as np
import oracles
import pytest

import dro_transformer as dt


def uniform(seed, shape=(6, 3, 2)):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_first_action_is_the_identity(dim, activation):
    x = uniform(dim, (6, 3, dim))
    actions = dt.ActionSet.structured(dim, activation=activation)
    problem = dt.Problem(
        dt.Dataset(x, x), actions, activation=activation, grid=dt.Grid(levels=1001)
    )
    for tokens in x:
        np.testing.assert_array_equal(
            oracles.flow(problem, (0, 0), tokens), oracles.snap(problem.grid, tokens)
        )


def self_attention(x):
    shares = np.exp(0.5 * x @ x.mT)
    return shares @ x / shares.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "rule",
    [
        lambda x: np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape),
        lambda x: (x - x.mean(axis=1, keepdims=True)) / 2,
        lambda x: x[..., ::-1],
        lambda x: x * [0, 1],
        self_attention,
    ],
)
def test_familiar_maps_are_in_the_set(rule):
    x = dt.Grid().quantize(uniform(0))
    solution = dt.solve(dt.Problem(dt.Dataset(x, rule(x)), dt.ActionSet.structured(2), layers=1))
    assert solution.value == 0
    assert solution.model.provenance.actions == "fixed"


def test_depth_never_hurts():
    data = dt.Dataset(uniform(1), uniform(2))
    one, two = (dt.solve(dt.Problem(data, dt.ActionSet.structured(2), n)).value for n in (1, 2))
    assert two <= one


def test_bad_arguments_are_named():
    with pytest.raises(dt.InputError, match="dim=0"):
        dt.ActionSet.structured(0)
    with pytest.raises(dt.InputError, match="activation='gelu'"):
        dt.ActionSet.structured(2, activation="gelu")
