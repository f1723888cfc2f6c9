"""The compiled layer against its NumPy twin, where float32 is under most strain."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.layers import from_levels, to_levels, weights_at
from dro_transformer.layers.compiled import advance, enclose_columns, new_table, new_workspace, pack
from dro_transformer.model import setting_of

HARD = {
    "ordinary": {},
    "whole weights": {"whole": True},
    "tanh": {"activation": "tanh", "scale": 3.0},
    "fine grid": {"levels": 60_001},
    "far box": {"low": 1000.0, "scale": 0.01},
    "sharp attention": {"beta": 300.0},
    "hard attention": {"beta": 1e300},
    "huge weights": {"scale": 1e20},
    "residual": {"residual": True, "whole": True},
    "causal heads": {"causal": True, "heads": 3, "beta": 30.0},
    "every option, far": {"residual": True, "causal": True, "heads": 2, "low": 99.0, "scale": 0.01},
}


def case(tokens, dim, low=-1.0, levels=21, scale=1.0, whole=False, heads=1, **options):
    rng = np.random.default_rng(tokens)
    actions = dt.ActionSet.sample(20, dim, rng=rng, scale=scale, heads=heads)
    weights = weights_at(actions, np.arange(20))
    weights = weights.map(np.round) if whole else weights
    x = rng.uniform(low, low + 2, (500, tokens, dim))
    grid = dt.Grid(low, low + 2, levels)
    resolution = tokens + (not options.get("causal"))
    problem = dt.Problem(dt.Dataset(x, x), actions, grid=grid, resolution=resolution, **options)
    layer = setting_of(problem).layer
    states = to_levels(layer.grid, x)
    stack = weights.map(lambda w: w[:, None])
    moved = to_levels(layer.grid, layer.unclipped(from_levels(layer.grid, states), stack))
    return pack(layer, weights), states, moved


@pytest.mark.parametrize("options", HARD.values(), ids=HARD)
@pytest.mark.parametrize(("tokens", "dim"), [(1, 1), (4, 2), (7, 3)])
def test_every_level_is_that_of_the_definition(tokens, dim, options):
    layers, states, expected = case(tokens, dim, **options)
    assert np.array_equal(advance(layers, states), expected)


def test_float32_settles_nearly_every_level_alone():
    layers, states, expected = case(4, 2)
    x, low, high = (new_table(8, 512) for _ in range(3))
    x[:, :500] = states.reshape(500, 8).T
    enclose_columns(layers.fast, 0, x, 500, low, high, new_workspace(layers).lanes)
    exact = expected[0].reshape(500, 8).T
    assert np.all((low[:, :500] <= exact) & (exact <= high[:, :500]))
    assert np.mean(low[:, :500] == high[:, :500]) > 0.995
