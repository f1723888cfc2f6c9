"""Where round-off passes the grid's nudge, every form of the layer still gives the same levels."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.layers.actions import weights_at
from dro_transformer.layers.compiled.kernels import advance
from dro_transformer.layers.packing import pack
from dro_transformer.model.setting import setting_of

X = [(-0.4, 0.2), (-0.8, -0.2), (-0.7, 0)]
Y = [(-0.8, 0.1), (-1, -0.3), (-1, -0.1)]
HARD = {
    "sharp attention": {"beta": 1e9},
    "wide box": {"grid": dt.Grid(0, 1e4, 31), "scaling": dt.Scaling(-1, 1)},
    "far box": {"grid": dt.Grid(1e6, 1e6 + 1, 31), "scaling": dt.Scaling(-1, 1)},
}


@pytest.mark.parametrize("options", HARD.values(), ids=HARD)
@pytest.mark.parametrize("device", [None, "numpy", "cpu"])
def test_the_search_agrees_with_risk_and_bellman(options, device):
    actions = dt.ActionSet.structured(2)
    problem = dt.Problem(dt.Dataset([X], [Y]), [actions, actions[:1]], **options)
    least = min(dt.risk(problem.model([index, 0]), problem.data) for index in range(len(actions)))
    solution, table = dt.solve(problem, device=device), dt.bellman(problem)
    assert (solution.status, solution.policy) == ("optimal", table.policy)
    assert solution.lower_bound == pytest.approx(least) == table.value


@pytest.mark.parametrize("options", HARD.values(), ids=HARD)
def test_the_definition_gives_the_kernels_levels_on_ties(options):
    actions, rng = dt.ActionSet.structured(2)[:34], np.random.default_rng(0)
    layer = setting_of(dt.Problem(dt.Dataset([X], [Y]), actions, **options)).layer
    states = rng.integers(0, 21, (400, 3, 2)).astype(np.uint16)
    compiled = advance(pack(layer, weights_at(actions, range(34))), states)
    for weights, expected in zip(actions, compiled, strict=True):
        assert np.array_equal(layer.advance(states, weights), expected)
