"""Scenario lists, measures, distances between datasets, and balls that are refused."""

import itertools
import math
from dataclasses import replace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle
from scipy.optimize import linear_sum_assignment

import dro_transformer as dt


def scenarios_for(problem, seed, count=25):
    shape = (2, count, *problem.data.x.shape[1:])
    x, y = np.random.default_rng(seed).uniform(problem.grid.low, problem.grid.high, shape)
    y[::2] = problem.data.y[0]  # within reach at an infinite label weight
    return dt.Dataset(x, y)


@pytest.mark.parametrize("seed", range(16))
def test_on_scenarios_envelopes_equal_the_linear_program_and_the_oracle(seed):
    problem, ball = oracle.random_case(seed)
    policy, scenarios = (0,) * problem.layers, scenarios_for(problem, seed)
    listed, model = replace(ball, support=scenarios), problem.model(policy)
    (x, y), far = oracle.snapped(problem, problem.data), oracle.snapped(problem, scenarios)
    far_x, far_y = map(np.concatenate, zip((x, y), far, strict=True))
    moved = oracle.squared_distances(problem, x, far_x)
    moved[abs(x[:, None] - far_x)[..., ~problem.movable].sum((2, 3)) > 1e-9] = np.inf
    table = oracle.costs(ball, moved, oracle.squared_distances(problem, y, far_y, problem.scored))
    pairs = zip(far_x, far_y, strict=True)
    losses = np.array(
        [oracles.loss(problem, oracles.flow(problem, policy, a), b) for a, b in pairs]
    )
    truth = oracle.value(table, losses, problem.data.weights, ball)
    for solver in ("envelopes", "lp"):
        worst = dt.worst_case(model, problem.data, listed, solver=solver)
        assert worst.status == "optimal"
        assert (worst.lower, worst.upper) == pytest.approx((truth, truth), abs=1e-9)
        assert oracle.distance_to(problem, worst.law, ball) <= ball.radius + 1e-9
    assert truth <= dt.worst_case(model, problem.data, ball).upper + 1e-9


def measure_problem(seed, resolution):
    rng = np.random.default_rng(seed)
    return dt.Problem(
        dt.Dataset(*rng.uniform(-1, 1, (2, 3, 2, 1)), [1, 2, 3]),
        dt.ActionSet.sample(3, 1, rng=rng, scale=2),
        grid=dt.Grid(levels=5 - resolution),
        position_weight=[None, 0.0, 1.5][seed % 3],
        resolution=resolution,
    )


def worst_over_measures(problem, policy, ball):
    """Enumerate measures as sorted lists of (position, value), one for each unit of mass."""
    cells = itertools.product([0.5, 1.0], np.linspace(-1, 1, problem.grid.levels[0]))
    every = np.array(list(itertools.combinations_with_replacement(cells, problem.resolution)))
    units = np.repeat([0, 1], oracles.counts(2, problem.resolution))

    def distances(first, second):
        gaps = first[:, None, :, None] - second[None, :, None]
        cost = problem.position_weight * gaps[..., 0] ** 2 + gaps[..., 1] ** 2
        return np.array([[c[linear_sum_assignment(c)].mean() for c in row] for row in cost])

    x, y = (
        np.stack(np.broadcast_arrays((units + 1) / 2, side[:, units, 0]), axis=-1)
        for side in oracle.snapped(problem, problem.data)
    )
    outputs = every.copy()
    outputs[..., 1:] = [oracles.flow(problem, policy, atoms[:, 1:]) for atoms in every]
    table = oracle.costs(ball, distances(x, every)[:, :, None], distances(y, every)[:, None])
    losses = distances(outputs, every).ravel()
    return oracle.value(table.reshape(len(x), -1), losses, problem.data.weights, ball)


@pytest.mark.parametrize("seed", range(6))
def test_measures_agree_with_enumeration(seed):
    problem = measure_problem(seed, 2 + seed // 4)
    ball = dt.WassersteinBall(0.3, [1, math.inf][seed % 2], 1 + seed // 3, "measures")
    values = {
        p: worst_over_measures(problem, p, ball) for p in itertools.product(range(3), repeat=2)
    }
    solution = dt.solve(problem, ball)
    value, policy = oracles.first_best(values)
    assert (solution.policy, solution.status) == (policy, "optimal")
    assert solution.value == pytest.approx(value, abs=1e-9)
    assert solution.model.provenance.training.support == "measures"
    hurried = dt.solve(problem, ball, time_limit=0)
    assert hurried.status == "time_limit"
    assert hurried.lower_bound - 1e-9 <= value <= values[hurried.policy] <= hurried.value + 1e-9
    assert dt.worst_case(solution.model, problem.data, ball, solver="lp").lower == pytest.approx(
        value
    )

    law, risk = dt.worst_case(solution.model, problem.data, ball).law, 0.0
    assert isinstance(law, dt.MeasureLaw)
    for measure, target, weight in zip(law.x, law.y, law.weights, strict=True):
        for weights in solution.model.weights:
            measure = measure.push_forward(weights, problem.grid)
            measure = measure.quantize(problem.grid, problem.resolution)
        risk += (
            weight * dt.wasserstein(measure, target, position_weight=problem.position_weight) ** 2
        )
    assert risk == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_dataset_distance_agrees_with_the_oracle(seed):
    problem, ball = oracle.random_case(seed)
    problem, other = problem.replace(movable=None), scenarios_for(problem, seed, 6)
    if ball.label_weight == math.inf:
        rows = np.arange(len(problem.data))
        other = dt.Dataset(other.x[rows], problem.data.y, problem.data.weights)
    options = {"label_weight": ball.label_weight, "order": ball.order}
    distance = dt.dataset_distance(problem, problem.data, other, **options)
    assert distance == pytest.approx(oracle.distance_to(problem, other, ball), abs=1e-9)


def test_a_shift_in_the_users_units_has_the_stated_radius():
    x = np.random.default_rng(0).integers(0, 9, (5, 3, 2)) * [10.0, 0.1]
    data, scaling = dt.Dataset(x, x), dt.Scaling([0, 0], [100, 1])
    problem = dt.Problem(data, dt.ActionSet.sample(1, 2), scaling=scaling, scored=[True, False])
    units = dt.radius_in_units(problem)
    assert (units.inputs.tolist(), units.targets.tolist()) == ([50, 0.5], [50, 0])
    shifted = x + 0.2 * units.inputs * [1, 0]
    assert dt.dataset_distance(problem, data, dt.Dataset(shifted, x)) == pytest.approx(0.2)
    relabelled = dt.Dataset(x, shifted)
    assert dt.dataset_distance(problem, data, relabelled, label_weight=math.inf) == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"radius": -0.1}, "radius=-0.1"),
        ({"radius": math.nan}, "radius=nan"),
        ({"radius": "0.1"}, "radius='0.1'"),
        ({"label_weight": 0}, "label_weight=0"),
        ({"label_weight": 1e200}, "or infinity"),
        ({"order": 3}, "Choose from 1, 2"),
        ({"support": "grid"}, "support='grid' is unknown"),
        ({"support": np.zeros((2, 2))}, "a Dataset of scenarios"),
    ],
)
def test_a_bad_ball_is_refused(arguments, message):
    with pytest.raises(dt.InputError, match=message):
        dt.WassersteinBall(**{"radius": 0.1, **arguments})


def test_a_ball_that_cannot_be_honoured_is_refused_before_any_search():
    problem = dt.make_task("attention", layers=30).problem
    model, data = problem.model((0,) * 30), problem.data
    narrow = dt.Dataset(np.zeros((1, 3, 2)), np.zeros((1, 3, 2)))
    with pytest.raises(dt.InputError, match="scenarios of the data's shape"):
        dt.solve(problem, dt.WassersteinBall(0.1, support=narrow))
    with pytest.raises(dt.InputError, match=r"'measures' needs .*e\d+ distances"):
        dt.solve(problem, dt.WassersteinBall(0.1, support="measures"))
    with pytest.raises(dt.InputError, match="needs a list"):
        dt.worst_case(model, data, dt.WassersteinBall(0.1), solver="lp")
    with pytest.raises(dt.InputError, match="x has shape"):
        dt.worst_case(model, narrow, dt.WassersteinBall(0.1))
    with pytest.raises(dt.InputError, match="Compare subsets"):
        dt.dataset_distance(model, data[[0] * 6000], data[[0] * 6000])
    with pytest.raises(dt.InputError, match="balls is empty"):
        dt.worst_case_path(model, data, [])
    with pytest.raises(TypeError, match="list of WassersteinBall"):
        dt.radius_path(problem, [0.1])
