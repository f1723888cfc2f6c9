import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.control.problem import samples_of
from dro_transformer.layers.jacobian import backward, forward
from dro_transformer.measures import Law
from dro_transformer.refinement.least_squares import Batch, Fit
from dro_transformer.refinement.space import WeightSpace


def as_problem(problem, space, rows):
    return problem.replace(actions=[space.action_set(row[None]) for row in rows])


@pytest.mark.parametrize("seed", range(16))
def test_rows_and_the_smooth_layer_keep_the_definition(seed):
    problem = oracles.extended(oracles.random_problem(seed), seed)
    space, weights, x = WeightSpace.of(problem), problem.actions[0][0], problem.data.x
    masses = oracles.counts(x.shape[1], problem.resolution)
    output = forward(
        space.setting.layer, space.split(space.rows(weights)), x.transpose(1, 2, 0)
    ).output.transpose(2, 0, 1)
    expected = [oracles.layer(problem, weights, tokens, masses) for tokens in x]
    np.testing.assert_allclose(
        np.clip(output, problem.grid.low, problem.grid.high), expected, atol=1e-12
    )
    identity = as_problem(problem, space, [space.identity])
    np.testing.assert_array_equal(
        oracles.flow(identity, [0], x[0]), oracles.snap(problem.grid, x[0])
    )


@pytest.mark.parametrize("seed", range(16))
def test_derivatives_agree_with_central_differences(seed):
    problem, rng = oracles.extended(oracles.random_problem(seed), seed), np.random.default_rng(seed)
    space, x = WeightSpace.of(problem), problem.data.x.transpose(1, 2, 0)
    row, seeds = space.draw(rng, 1)[0], rng.normal(size=(3, *x.shape))
    d_row, d_tokens = backward(
        space.setting.layer,
        space.split(row),
        forward(space.setting.layer, space.split(row), x),
        seeds,
        to_tokens=True,
    )
    u, v = 1e-6 * rng.normal(size=row.shape) * space.units, 1e-6 * rng.normal(size=x.shape)
    change = (
        forward(space.setting.layer, space.split(row + u), x + v).output
        - forward(space.setting.layer, space.split(row - u), x - v).output
    )
    predicted = np.einsum("prn,p->rn", d_row, u) + np.einsum("ricn,icn->rn", d_tokens, v)
    np.testing.assert_allclose(np.einsum("ricn,icn->rn", seeds, change) / 2, predicted, atol=1e-12)


@pytest.mark.parametrize(("residual", "heads"), [(False, 1), (True, 2)])
def test_least_squares_recovers_the_last_layer(residual, heads):
    rng, grid = np.random.default_rng(0), dt.Grid(levels=2001)
    x = grid.quantize(rng.uniform(-1, 1, (30, 3, 2)))
    x, actions = x / (1 + 3 * residual), dt.ActionSet.structured(2, heads=heads)
    problem = dt.Problem(dt.Dataset(x, x), actions, grid=grid, residual=residual)
    space = WeightSpace.of(problem)
    rows = space.draw(rng, 2, spread=0.8)
    teacher = as_problem(problem, space, rows)
    y = np.array([oracles.flow(teacher, (0, 0), tokens) for tokens in x])
    W, *_, V = space.split(rows[1])
    W[:] = V[:] = 0
    rows[1] = Batch.draw(space, Law(x, y, problem.data.weights), 30, rng).solve_last_layer(rows)
    fitted = as_problem(problem, space, rows).model((0, 0))
    assert np.var(y) > 1e-3
    assert dt.risk(fitted, dt.Dataset(x, y)) < 1e-5


def test_long_sequences_are_fitted_through_few_probes():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (40, 24, 2))
    data = dt.Dataset(x, 0.5 * abs(x[..., ::-1]) + x.mean(axis=1, keepdims=True) / 2)
    problem = dt.Problem(data, dt.ActionSet.structured(2), layers=1, grid=dt.Grid(levels=201))
    space = WeightSpace.of(problem)
    batch = Batch.draw(space, samples_of(problem), 40, rng)
    fits = [batch.descend(Fit(space.draw(rng, 1)), 40, lambda: None) for _ in range(16)]
    assert min(fit.loss for fit in fits) < 1e-4
