"""Bounds about what `predict` returns on the user's own numbers, with and without a linear path."""

import itertools
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust import dual_upper_bounds
from dro_transformer.robust.exact import enumeration

pytestmark = pytest.mark.filterwarnings("ignore:.*lie outside the range")
LEVELS = np.linspace(-1, 1, 5)


def tiny(seed, linear=False, bias=False, levels=5):
    """Two tokens of one coordinate, and nine policies."""
    rng = np.random.default_rng(seed)
    actions = dt.ActionSet.sample(3, 1, rng=rng, scale=1.5)
    if bias:
        weights = {name: getattr(actions, name) for name in "WAbQKV"}
        actions = dt.ActionSet(**weights, position_bias=rng.normal(0, 3, (3, 3)))
    path = (rng.normal(0, 0.8, (2, 2)), rng.normal(0, 0.3, 2)) if linear else False
    data = dt.Dataset(*rng.uniform(-1, 1, (2, 3, 2, 1)), [1, 2, 3])
    return dt.Problem(data, actions, 2, grid=dt.Grid(levels=levels), linear=path)


def mean_square(values):
    return (values**2).sum(axis=-1).mean(axis=-1)


def moves(model, ball, x, y, inputs, targets):
    """Costs and losses of each sample's moves to all `inputs`, with each of its own `targets`."""
    moved, shifted = mean_square(x[:, None] - inputs), mean_square(y[:, None] - targets)
    losses = mean_square(model.predict(inputs)[:, None] - targets[:, None])
    table = oracle.costs(ball, moved[:, :, None], shifted[:, None])
    return table.reshape(len(x), -1), losses.reshape(len(x), -1)


def rounded_inside(residuals):
    return np.where(abs(residuals) > 1.25, residuals, np.rint(2 * residuals) / 2)


def grid_moves(problem, model, ball):
    """Inputs and residuals are rounded. Each entry of a residual stays, or goes to a level."""
    B, c = model.linear or (np.zeros((2, 2)), np.zeros(2))
    x, y = problem.data.x[..., 0], problem.data.y[..., 0]
    rounded, residuals = np.rint(2 * x) / 2, rounded_inside(y - x @ B.T - c)
    moved = np.array([list(itertools.product([*LEVELS, a], [*LEVELS, b])) for a, b in residuals])
    path, inputs = rounded @ B.T + c, np.array(list(itertools.product(LEVELS, repeat=2)))
    sides = rounded, residuals + path, inputs, moved + path[:, None]
    return moves(model, ball, *(side[..., None] for side in sides))


def sampled_moves(model, data, ball):
    """Moves of raw samples to a fine mesh of inputs and to their own, with a few targets each."""
    mesh = np.array(list(itertools.product(np.linspace(-1, 1, 61), repeat=2)))[..., None]
    path = 0 if model.linear is None else (data.x[..., 0] @ model.linear[0].T + model.linear[1])
    ends = np.array(list(itertools.product([-1, 1], repeat=2))) + np.reshape(
        path, (-1, 1, 2) if model.linear else ()
    )
    ends = np.broadcast_to(ends, (len(data), 4, 2))[..., None]
    targets = np.concatenate([data.y[:, None], ends, (ends + 3 * data.y[:, None]) / 4], axis=1)
    return moves(model, ball, data.x, data.y, np.vstack([mesh, data.x]), targets)


def assert_attained(model, data, worst):
    law, ball = worst.law, worst.ball
    errors = mean_square(model.predict(law.x, quantized=worst.quantized) - law.y)
    assert law.weights @ errors == pytest.approx(worst.lower, abs=1e-9)
    assert worst.rmse_lower**2 == pytest.approx(worst.lower)
    assert worst.rmse_upper**2 == pytest.approx(worst.upper)
    moved = (mean_square(a - b[worst.origins]) for a, b in ((law.x, data.x), (law.y, data.y)))
    assert law.weights @ oracle.costs(ball, *moved) <= ball.radius**ball.order + 1e-9


def ball_for(seed, support="sequences"):
    return dt.WassersteinBall(0.3, [math.inf, 0.6][seed % 2], 1 + seed // 2 % 2, support)


@pytest.mark.parametrize(("linear", "bias"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("seed", range(4))
def test_solve_equals_brute_force_with_a_linear_path_and_a_position_bias(seed, linear, bias):
    problem, ball = tiny(seed, linear, bias), ball_for(seed)
    values = {
        p: oracle.value(*grid_moves(problem, problem.model(p), ball), problem.data.weights, ball)
        for p in np.ndindex(3, 3)
    }
    solution, (value, policy) = dt.solve(problem, ball), oracles.first_best(values)
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.value == pytest.approx(value, abs=1e-9)
    law = dt.worst_case(solution.model, problem.data, ball).law
    assert law.weights @ mean_square(solution.model.predict(law.x) - law.y) == pytest.approx(value)
    assert dt.solve(problem, replace(ball, radius=0)).value == pytest.approx(
        dt.solve(problem).value
    )


@pytest.mark.parametrize("seed", range(4))
def test_solve_equals_brute_force_on_scenarios_with_a_linear_path(seed):
    problem, rng = tiny(seed, linear=True, bias=True), np.random.default_rng(seed)
    data, x = problem.data, rng.uniform(-2, 2, (12, 2, 1))
    x, y = np.vstack([data.x, x]), np.vstack([*[data.y] * 4, rng.uniform(-2, 2, (3, 2, 1))])
    ball = ball_for(seed, dt.Dataset(x[3:], y[3:]))
    table = oracle.costs(ball, mean_square(data.x[:, None] - x), mean_square(data.y[:, None] - y))
    path = (x[..., 0] @ problem.linear[0].T + problem.linear[1])[..., None]

    def worst(policy, targets):
        losses = mean_square(problem.model(policy).predict(x) - targets)
        return oracle.value(table, losses, data.weights, ball)

    rounded = path + rounded_inside(y - path)
    value, policy = oracles.first_best({p: worst(p, rounded) for p in np.ndindex(3, 3)})
    solution = dt.solve(problem, ball)
    assert (solution.policy, solution.value) == (policy, pytest.approx(value))
    found = dt.worst_case(solution.model, data, ball)
    assert found.rmse_lower == found.rmse_upper == pytest.approx(math.sqrt(worst(policy, y)))
    assert dt.risk(solution.model, found.law) == pytest.approx(value)


@pytest.mark.parametrize("seed", range(4))
def test_beyond_enumeration_a_linear_path_gets_a_true_bracket(seed, monkeypatch):
    monkeypatch.setattr(enumeration, "_MOST_LINEAR_MOVES", 0)
    problem, ball = tiny(seed, linear=True, bias=seed % 3 == 0), ball_for(seed)
    model, data = problem.model((0, 1)), problem.data
    table, losses = grid_moves(problem, model, ball)
    worst, truth = dt.worst_case(model, data, ball), oracle.value(table, losses, data.weights, ball)
    assert worst.status == "bracketed"
    assert 0.97 * truth <= worst.lower <= truth + 1e-9 < worst.upper
    with pytest.raises(dt.InputError, match="linear path"):
        dual_upper_bounds(model, data, ball, [1.0], Budget())
    solution = dt.solve(problem, ball)
    monkeypatch.undo()
    assert solution.lower_bound - 1e-9 <= dt.solve(problem, ball).value <= solution.value


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_raw_samples_outside_the_box_are_taken_as_they_are(seed, linear):
    problem, ball = tiny(seed, linear), ball_for(seed, "continuous")
    model, data = problem.model((2, 0)), dt.Dataset(1.7 * problem.data.x, 2.5 * problem.data.y)
    worst = dt.worst_case(model, data, ball)
    assert worst.status == ("bracketed" if linear else "optimal")
    assert_attained(model, data, worst)
    found = oracle.value(*sampled_moves(model, data, ball), data.weights, ball)
    assert (0.9 if linear else 1 - 1e-9) * found <= worst.lower
    assert found <= worst.upper + 1e-9
    if ball.label_weight == math.inf and not linear:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(enumeration, "_MOST_INPUTS", 0)
            assert dt.worst_case(model, data, ball).upper == pytest.approx(worst.upper)


@pytest.mark.parametrize("seed", range(4))
def test_the_base_models_bound_covers_samples_outside_the_box(seed):
    problem, ball = tiny(seed, linear=seed > 1, bias=True), ball_for(seed, "continuous")
    model, data = problem.model((2, 0)), dt.Dataset(1.7 * problem.data.x, 2.5 * problem.data.y)
    worst = dt.worst_case(model, data, ball, gap=[1, 9][seed // 2], quantized=False)
    assert_attained(model, data, worst)
    base = SimpleNamespace(linear=model.linear, predict=partial(model.predict, quantized=False))
    assert oracle.value(*sampled_moves(base, data, ball), data.weights, ball) <= worst.upper


def test_at_order_2_a_linear_path_is_attacked_beyond_the_box():
    data, ball = dt.Dataset([[[0.9]]], [[[0.8]]]), dt.WassersteinBall(3, math.inf, 2, "continuous")
    model = dt.Problem(data, dt.ActionSet(V=[[[0.0]]]), 1, linear=([[1.0]], [0.0])).model([0])
    worst = dt.worst_case(model, data, ball)
    assert worst.upper == pytest.approx(3.1**2)
    assert 0.95 * worst.upper <= worst.lower <= worst.upper


def test_a_target_outside_the_box_has_its_whole_error():
    model = dt.Problem(dt.Dataset([[[0.0]]], [[[0.0]]]), dt.ActionSet(V=[[[0.0]]]), 1).model([0])
    ball = dt.WassersteinBall(0.1, math.inf, support="continuous")
    worst = dt.worst_case(model, dt.Dataset([[[0.0]]], [[[1.1]]]), ball)
    assert (worst.lower, worst.upper, *worst.rmse_upper) == pytest.approx((1.21, 1.21, 1.1))


@pytest.mark.parametrize("seed", range(30))
def test_the_rmse_bounds_hold_the_error_on_the_users_own_targets(seed):
    problem, ball = oracle.random_case(seed, most=60)
    model, grid, x = problem.model([0] * problem.layers), problem.grid, problem.data.x
    y = problem.data.y * [1, 1, 3][seed % 3]  # some lie outside the box
    data = dt.Dataset(x, y, problem.data.weights)
    own = np.sqrt(data.weights @ ((model.predict(x) - y) ** 2).mean(axis=1))
    still, worst = dt.worst_case_path(model, data, [replace(ball, radius=0), ball])
    assert (own <= still.rmse_upper + 1e-12).all()
    assert (own <= worst.rmse_upper + 1e-12).all()
    law, taken = worst.law, (y - grid.quantize(y))[worst.origins]
    moved = np.sqrt(law.weights @ ((model.predict(law.x) - law.y - taken) ** 2).mean(axis=1))
    np.testing.assert_allclose(worst.rmse_lower, moved, atol=1e-12)
    assert np.isfinite(worst.rmse_upper).tolist() == problem.scored.tolist()


def test_the_rmse_is_in_each_targets_units():
    x = np.random.default_rng(0).uniform(0, 1, (6, 1, 2)) * [100, 0.01]
    scaling, ball = dt.Scaling([0, 0], [100, 0.01]), dt.WassersteinBall(0, support="continuous")
    model = dt.Problem(dt.Dataset(x, x), dt.ActionSet(V=[np.eye(2)]), 1, scaling=scaling).model([0])
    worst = dt.worst_case(model, dt.Dataset(x, x), ball)
    own = np.sqrt(((model.predict(x) - x) ** 2).mean(axis=(0, 1)))
    np.testing.assert_allclose([worst.rmse_lower, worst.rmse_upper], [own, own])


@pytest.mark.parametrize("scales", [(1e-170, 1e-170), (1, 1e-170), (1e-170, 1)])
def test_data_whose_squares_underflow_is_refused(scales):
    data = dt.Dataset(*np.reshape(scales, (2, 1, 1, 1)) * np.array([[[1.0]], [[2.0]]]))
    with pytest.raises(dt.InputError, match="e-170"):
        dt.worst_case(lambda x: 0 * x, data, dt.WassersteinBall(0.1, support=data))


@pytest.mark.parametrize("method", [dt.robust_floor, dt.stable_radius])
def test_what_does_not_cover_a_linear_path_refuses_it(method):
    with pytest.raises(dt.InputError, match="linear path"):
        method(tiny(0, linear=True), dt.WassersteinBall(0.1))
