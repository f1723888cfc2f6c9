"""The worst case over grid sequences, against full enumeration."""

import itertools
import math
from dataclasses import replace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer._support import budget as budgets_module
from dro_transformer.layers import weights_at
from dro_transformer.layers.compiled import advance, enclose, new_scratch, pack
from dro_transformer.model import network_of, setting_of
from dro_transformer.robust.ball import support_around
from dro_transformer.robust.bracket import dual_upper_bounds
from dro_transformer.robust.exact import branching, enumeration, regions


def first_model(problem):
    return problem.model((0,) * problem.layers)


def attention(levels, **sizes):
    problem = dt.make_task("attention", levels=levels, actions=10, **sizes).problem
    return dt.solve(problem).model, problem.data


@pytest.fixture
def deep_tree(monkeypatch):
    """Treat a tiny problem as a large one: small boxes, short jobs, slack, and no local search."""
    monkeypatch.setattr(regions, "_LEAF", 2)
    monkeypatch.setattr(regions, "JOB_WORK", 1e4)
    monkeypatch.setattr(branching, "_QUICK_WORK", 0)
    monkeypatch.setattr(branching, "_GROUP", 2)
    monkeypatch.setattr(branching, "_TRIES", 0)


@pytest.mark.parametrize("seed", range(50))
def test_value_is_exact_and_its_law_is_in_the_ball(seed):
    problem, ball = oracle.random_case(seed)
    model = first_model(problem)
    worst = dt.worst_case(model, problem.data, ball)
    assert worst.status == "optimal"
    truth = oracle.worst(problem, model.provenance.policy, ball)
    assert worst.lower == worst.upper == pytest.approx(truth, abs=1e-9)
    assert dt.risk(model, worst.law) == pytest.approx(truth, abs=1e-9)
    assert len(worst.law) <= len(problem.data) + 1
    # The root of order 2 magnifies the rounding of POT's plan.
    assert oracle.distance_to(problem, worst.law, ball) <= ball.radius + 1e-9
    masses = np.bincount(worst.origins, worst.law.weights, len(problem.data))
    np.testing.assert_allclose(masses, problem.data.weights, atol=1e-12)
    assert worst.law.weights @ worst.distances**ball.order <= ball.radius**ball.order + 1e-12
    x, _ = oracle.snapped(problem, problem.data)
    np.testing.assert_allclose(
        (worst.law.x - x[worst.origins])[..., ~problem.movable], 0, atol=1e-12
    )


@pytest.mark.parametrize("seed", range(100, 140))
def test_every_bracket_holds_the_truth_however_early_it_stops(seed, deep_tree):
    problem, ball = oracle.random_case(seed, most=150 if seed % 4 else 30, matched=seed % 4 > 0)
    if seed % 4 == 3:
        problem = oracles.extended(problem, 32 + seed % 16)  # with a position bias
    model, budget = first_model(problem), ball.radius**ball.order
    table, losses = oracle.moves(problem, model.provenance.policy, ball)
    truth = oracle.value(table, losses, problem.data.weights, ball)
    duals = {price: oracle.duals(table, losses, price) for price in (0.0, 0.7, 3.0, 20.0)}
    attack = support_around(problem.data, setting_of(problem), ball).attack(network_of(model))
    while True:
        assert attack.plan(budget).value - 1e-9 <= truth <= attack.upper(budget) + 1e-9
        assert all((attack.dual(price) >= duals[price] - 1e-9).all() for price in duals)
        if attack.gap(budget) == 0:
            break
        attack.tighten([budget], Budget(threads=1), work=1)  # one round


@pytest.mark.parametrize("seed", range(200, 215))
def test_dual_bounds_are_exact_on_a_small_grid(seed):
    problem, ball = oracle.random_case(seed)
    model, prices = first_model(problem), [0.0, 0.5, 2.0, 50.0]
    table, losses = oracle.moves(problem, model.provenance.policy, ball)
    truth = np.array([oracle.duals(table, losses, price) for price in prices])
    twice = np.tile(np.arange(len(problem.data)), 2)
    bounds = dual_upper_bounds(model, problem.data[twice], ball, prices, Budget())
    np.testing.assert_allclose(bounds, truth[:, twice], atol=1e-9)
    hurried = dual_upper_bounds(model, problem.data, ball, prices, Budget(time_limit=0))
    assert (hurried >= truth - 1e-9).all()


@pytest.mark.parametrize("seed", range(12))
def test_a_box_encloses_the_outputs_of_its_inputs(seed):
    rng = np.random.default_rng(seed)
    tokens, dim = rng.integers(1, 7), rng.integers(1, 4)
    low = rng.uniform(-3, 1, dim)
    actions = dt.ActionSet.sample(20, dim, rng=rng, scale=rng.choice([0.5, 1, 3]))
    problem = dt.Problem(
        dt.Dataset(*np.broadcast_to(low, (2, 1, tokens, dim))),
        actions,
        grid=dt.Grid(low, low + rng.uniform(1, 4, dim), 201),
        beta=[0.5, 5.0, 1e4, 1e300][seed % 4],
        activation=["relu", "tanh"][seed % 3 == 0],
        resolution=tokens + seed % 2,
    )
    layers = pack(setting_of(problem).layer, weights_at(actions, np.arange(20)))
    for width in (0, 1, 5, 30, 200):
        least = rng.integers(0, 201 - width, (tokens, dim))
        inside = np.clip(rng.integers(-width, 2 * width + 1, (300, tokens, dim)), 0, width)
        for action, outputs in enumerate(advance(layers, least + inside)):
            box = np.array([least.ravel(), least.ravel() + width], float)
            enclose(layers.exact, action, box, new_scratch(tokens, dim))
            flat = outputs.reshape(300, -1)
            assert ((box[0] <= flat) & (flat <= box[1])).all()


@pytest.mark.parametrize("order", [1, 2])
def test_pruning_and_symmetry_agree_with_a_plain_sweep(order):
    model, data = attention(4, samples=5)
    ball, axis = dt.WassersteinBall(0.15, math.inf, order), np.linspace(-1, 1, 4)
    every = axis[np.indices([4] * 8).reshape(8, -1).T].reshape(-1, 4, 2)
    x, y = model.grid.quantize(data.x), model.grid.quantize(data.y)
    table = ((x[:, None] - every) ** 2).sum(-1).mean(-1) ** (order / 2)
    losses = ((y[:, None] - model.predict(every)) ** 2).sum(-1).mean(-1)
    truth = oracle.value(table, losses, data.weights, ball)
    assert dt.worst_case(model, data, ball).lower == pytest.approx(truth, abs=1e-9)


@pytest.mark.parametrize("seed", range(300, 310))
def test_the_path_is_concave_and_rises_from_the_empirical_risk_to_the_greatest(seed):
    problem, ball = oracle.random_case(seed)
    model, budgets = first_model(problem), np.linspace(0, 0.6, 7)
    balls = [replace(ball, radius=b ** (1 / ball.order)) for b in [*budgets, math.inf]]
    path = dt.worst_case_path(model, problem.data, balls)
    values = np.array([worst.lower for worst in path])
    assert {worst.status for worst in path} == {"optimal"}
    assert values[0] == pytest.approx(dt.risk(model, problem.data), abs=1e-12)
    assert np.diff(values).min() >= -1e-12
    assert np.diff(values[:-1], 2).max() <= 1e-12
    table, losses = oracle.moves(problem, model.provenance.policy, ball)
    weights = problem.data.weights
    assert values[3] == pytest.approx(oracle.value(table, losses, weights, balls[3]), abs=1e-9)
    assert values[-1] == pytest.approx(weights @ oracle.duals(table, losses, 0.0), abs=1e-9)


def test_a_path_may_mix_balls_of_any_shape():
    model, data = attention(3, samples=4)
    shapes = itertools.product([0.1, 0.3], [1, math.inf], [1, 2])
    balls = [dt.WassersteinBall(*shape) for shape in shapes]
    alone = [dt.worst_case(model, data, ball).lower for ball in balls]
    assert [w.lower for w in dt.worst_case_path(model, data, balls)] == pytest.approx(alone)


def test_the_law_is_in_the_users_units():
    rng = np.random.default_rng(0)
    data = dt.Dataset(
        rng.uniform(0, 200, (4, 2, 1)), rng.uniform(0, 200, (4, 2, 1)), input_names=["spots"]
    )
    actions = dt.ActionSet.sample(3, 2, rng=0)
    problem = dt.Problem(
        data, actions, grid=dt.Grid(levels=5), scaling=dt.Scaling(0, 200), position=True
    )
    model = first_model(problem)
    worst = dt.worst_case(model, data, dt.WassersteinBall(0.3))
    assert set(worst.law.x.ravel()) <= {0, 50, 100, 150, 200}
    assert worst.law.input_names == ("spots",)
    assert dt.risk(model, worst.law) == pytest.approx(worst.lower)
    assert dt.dataset_distance(model, data, worst.law) <= 0.3 + 1e-12


def test_threads_change_nothing_even_when_the_work_runs_out(monkeypatch):
    model, data = attention(21)
    monkeypatch.setattr(budgets_module, "WORK_LIMIT", 1e7)
    with pytest.warns(dt.DROWarning, match="default amount of work"):
        one, three = (
            dt.worst_case(model, data, dt.WassersteinBall(0.1), threads=n) for n in (1, 3)
        )
    assert one.status == "work_limit"
    assert (one.lower, one.upper) == (three.lower, three.upper)
    np.testing.assert_array_equal(one.law.x, three.law.x)


def test_a_wider_bracket_of_another_ball_does_not_hide_that_the_work_ran_out(monkeypatch):
    rng = np.random.default_rng(0)
    data = dt.Dataset(*rng.uniform(-1, 1, (2, 3, 2, 1)))
    actions = dt.ActionSet(W=[[[1, -1]]], A=[[[1], [-1]]], b=[[0.3, 0.2]])
    model = dt.Problem(data, actions, 1, grid=dt.Grid(levels=65535)).model([0])
    monkeypatch.setattr(budgets_module, "WORK_LIMIT", 0)
    balls = [dt.WassersteinBall.from_shift(3.0), dt.WassersteinBall(1e-7)]
    with pytest.warns(dt.DROWarning, match="default amount of work"):
        wide, narrow = dt.worst_case_path(model, data, balls)
    assert (wide.status, narrow.status) == ("bracketed", "work_limit")
    assert wide.gap > narrow.gap


def test_a_gap_or_a_time_limit_leaves_a_true_bracket():
    model, data = attention(7, samples=8)
    ball = dt.WassersteinBall(0.1)
    truth = dt.worst_case(model, data, ball).lower
    loose, hurried = dt.worst_case(model, data, ball, gap=0.3), dt.worst_case(model, data, ball, 0)
    assert (loose.status, hurried.status) == ("gap_reached", "time_limit")
    assert 0 < loose.gap <= 0.3
    assert max(loose.lower, hurried.lower) - 1e-12 <= truth <= min(loose.upper, hurried.upper)


@pytest.mark.parametrize(
    ("tokens", "levels", "position_weight"), [(3, 65536, None), (40, 21, None), (6, 21, 1.0)]
)
def test_any_size_gives_a_bracket_and_a_feasible_law(tokens, levels, position_weight):
    data = dt.Dataset(*np.random.default_rng(0).uniform(-1, 1, (2, 3, tokens, 2)))
    actions, grid = dt.ActionSet.sample(1, 2, rng=0), dt.Grid(levels=levels)
    model = first_model(dt.Problem(data, actions, grid=grid, position_weight=position_weight))
    worst = dt.worst_case(model, data, dt.WassersteinBall(0.1, order=2), 0.3)
    assert dt.risk(model, data) <= worst.lower <= worst.upper <= 8 + 1e-10
    assert dt.risk(model, worst.law) == pytest.approx(worst.lower, abs=1e-9)
    assert dt.dataset_distance(model, data, worst.law, order=2) <= 0.1 + 1e-9


def test_ctrl_c_keeps_the_bounds():
    def interrupt(_):
        raise KeyboardInterrupt

    model, data = attention(21)
    with pytest.raises(KeyboardInterrupt) as caught:
        dt.worst_case(model, data, dt.WassersteinBall(0.1), progress=interrupt)
    (worst,) = caught.value.worst_cases
    assert worst.status == "interrupted"
    assert dt.risk(model, data) - 1e-12 <= worst.lower < worst.upper


@pytest.mark.parametrize("support", ["sequences", "continuous"])
@pytest.mark.parametrize("seed", range(400, 406))
def test_enumeration_equals_branch_and_bound(seed, support, monkeypatch):
    problem, ball = oracle.random_case(seed, matched=True, most=3000)
    ball = replace(ball, label_weight=math.inf, support=support)
    model = first_model(problem.replace(resolution=None))
    listed = dt.worst_case(model, problem.data, ball)
    monkeypatch.setattr(enumeration, "_MOST_INPUTS", 0)
    assert dt.worst_case(model, problem.data, ball).upper == pytest.approx(listed.upper, abs=1e-9)
