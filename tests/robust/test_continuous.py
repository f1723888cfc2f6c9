"""The ball around the raw data, against enumeration of cells and attacks on the samples."""

import itertools
import math
from dataclasses import replace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust.bracket import dual_upper_bounds


def case(seed, most=60):
    problem, ball = oracle.random_case(seed, matched=True, most=most)
    return problem.replace(resolution=None), replace(ball, support="continuous")


def raw_loss(problem, outputs, targets):
    return ((outputs - targets)[..., problem.scored] ** 2).sum(-1).mean(-1)


def cell_moves(problem, policy, ball, targets):
    """Costs and losses of moves to each cell's closure, with each of a sample's `targets`."""
    every, data = oracle.sequences(problem), problem.data
    outputs = np.array([oracles.flow(problem, policy, tokens) for tokens in every])
    step = problem.grid.step
    gaps = np.maximum(abs(data.x[:, None] + 1e-9 * step - every) - step / 2, 0)
    moved = np.where(gaps[..., ~problem.movable].any((2, 3)), np.inf, (gaps**2).sum(-1).mean(-1))
    shifted = raw_loss(problem, targets, data.y[:, None])
    table = oracle.costs(ball, moved[:, :, None], shifted[:, None])
    losses = raw_loss(problem, outputs[:, None], targets[:, None])
    return table.reshape(len(data), -1), losses.reshape(len(data), -1)


def with_fixed_targets(problem, policy, ball):
    moves = cell_moves(problem, policy, ball, problem.data.y[:, None])
    return oracle.value(*moves, problem.data.weights, ball)


def assert_attained(problem, model, worst):
    """The law has the risk that is claimed, and is reached by moves that the radius pays for."""
    data, law, ball = problem.data, worst.law, worst.ball
    risk = law.weights @ raw_loss(problem, model.predict(law.x), law.y)
    assert risk == pytest.approx(worst.lower, abs=1e-9)
    dx, dy = law.x - data.x[worst.origins], law.y - data.y[worst.origins]
    assert not dx[..., ~problem.movable].any()
    spent = law.weights @ oracle.costs(ball, *((d**2).sum(-1).mean(-1) for d in (dx, dy)))
    assert spent <= ball.radius**ball.order + 1e-12
    masses = np.bincount(worst.origins, law.weights, len(data))
    np.testing.assert_allclose(masses, data.weights, atol=1e-12)


@pytest.mark.parametrize("seed", range(25))
def test_with_fixed_targets_it_equals_enumeration(seed):
    problem, ball = case(seed)
    ball, model = replace(ball, label_weight=math.inf), problem.model([0] * problem.layers)
    worst = dt.worst_case(model, problem.data, ball)
    assert worst.status == "optimal"
    truth = with_fixed_targets(problem, model.provenance.policy, ball)
    assert worst.upper == pytest.approx(truth, abs=1e-9)
    assert_attained(problem, model, worst)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("seed", range(8))
def test_with_moving_targets_it_equals_a_fine_mesh_of_them(seed, order):
    rng = np.random.default_rng(seed)
    shape = [(2, 1), (1, 2)][seed % 2]
    data = dt.Dataset(*rng.uniform(-1, 1, (2, 3, *shape)))
    actions = dt.ActionSet.sample(1, shape[1], rng=rng)
    problem = dt.Problem(data, actions, 1, grid=dt.Grid(levels=3))
    ball = dt.WassersteinBall(
        [0.05, 0.3, 0.9][seed % 3], rng.choice([0.3, 1, 3]), order, "continuous"
    )
    axes = np.dstack([np.broadcast_to(np.linspace(-1, 1, 41), (3, 2, 41)), data.y.reshape(3, 2, 1)])
    mesh = np.array([list(itertools.product(*own)) for own in axes]).reshape(3, -1, *shape)
    table, losses = cell_moves(problem, [0], ball, mesh)
    coarse, model = oracle.value(table, losses, data.weights, ball), problem.model([0])
    worst = dt.worst_case(model, data, ball)
    assert worst.status == "optimal"
    assert_attained(problem, model, worst)
    assert coarse - 1e-9 <= worst.upper <= coarse + 0.03  # the mesh has a step of 0.05
    prices = [0.0, 0.6, 1.5]
    duals = np.array([oracle.duals(table, losses, price) for price in prices])
    bounds = dual_upper_bounds(model, data, ball, prices, Budget())
    assert (duals - 1e-9 <= bounds).all()
    assert (bounds <= duals + 0.05).all()


@pytest.mark.parametrize("seed", range(100, 125))
def test_no_attack_on_the_raw_samples_passes_the_upper_bound(seed):
    problem, ball = case(seed, most=2000)
    model, data, grid = problem.model([0] * problem.layers), problem.data, problem.grid
    worst, rng = dt.worst_case(model, data, ball), np.random.default_rng(seed)
    assert worst.status == "optimal"
    assert_attained(problem, model, worst)
    # Random moves of each sample and of the worst law's atoms, mixed at best.
    owners = np.append(np.arange(len(data)), worst.origins).repeat(300)
    starts = np.stack([np.vstack([data.x, worst.law.x]), np.vstack([data.y, worst.law.y])])
    noise = rng.normal(size=(2, len(owners), *data.x.shape[1:]))
    noise *= (
        10 ** rng.uniform(-4, 0.5, (2, len(owners), 1, 1))
        * (np.arange(len(owners)) % 300 > 0)[:, None, None]
    )
    noise[0] *= problem.movable
    noise[1] *= problem.scored * (ball.label_weight < math.inf)
    x, y = np.clip(starts.repeat(300, axis=1) + noise, grid.low, grid.high)
    moves = (((new - old[owners]) ** 2).sum(-1).mean(-1) for new, old in ((x, data.x), (y, data.y)))
    table = np.where(owners == np.arange(len(data))[:, None], oracle.costs(ball, *moves), np.inf)
    found = oracle.value(table, raw_loss(problem, model.predict(x), y), data.weights, ball)
    assert found == pytest.approx(worst.upper, abs=1e-9)


@pytest.mark.parametrize("device", [None, "numpy", "cpu"])
@pytest.mark.parametrize("seed", range(200, 206))
def test_training_equals_brute_force(seed, device):
    problem, ball = case(seed, most=30)
    ball = replace(ball, label_weight=math.inf)
    policies = list(itertools.product(*(range(len(actions)) for actions in problem.actions)))
    value, policy = oracles.first_best({p: with_fixed_targets(problem, p, ball) for p in policies})
    solution = dt.solve(problem, ball, device=device)
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.value == pytest.approx(value, abs=1e-9)


def test_radius_zero_is_the_risk_on_raw_targets_even_on_the_edge_of_a_cell():
    data = dt.Dataset([[[0.05 - 1e-10]]], [[[0.13]]])
    problem = dt.Problem(data, dt.ActionSet(V=[[[1.0]]]), 1)
    still, near = (dt.WassersteinBall(r, math.inf, support="continuous") for r in (0, 1e-11))
    model = problem.model([0])
    assert dt.worst_case(model, data, near).upper == pytest.approx(0.13**2)
    expected = (model.predict(data.x).item() - 0.13) ** 2
    assert dt.worst_case(model, data, still).upper == pytest.approx(expected)
    assert dt.solve(problem, still).value == pytest.approx(expected)


def test_the_law_stays_inside_its_cells_in_units_far_from_zero():
    x, y = 1.7e9 + np.random.default_rng(0).uniform(0, 100, (2, 8, 2, 1))
    data, scaling = dt.Dataset(x, y), dt.Scaling(1.7e9, 1.7e9 + 100)
    problem = dt.Problem(data, dt.ActionSet.structured(1), 1, scaling=scaling)
    ball = dt.WassersteinBall(0.05, math.inf, support="continuous")
    model = problem.model([0])
    worst = dt.worst_case(model, data, ball)
    errors = ((model.predict(worst.law.x) - worst.law.y) / 50) ** 2
    assert worst.law.weights @ errors.mean((1, 2)) == pytest.approx(worst.upper, rel=1e-6)
    shape = {"label_weight": math.inf, "support": "continuous"}
    assert dt.dataset_distance(model, data, worst.law, **shape) == pytest.approx(0.05, rel=1e-4)


def test_refinement_proves_its_value_around_the_raw_data():
    problem = dt.make_task("denoise", samples=10, levels=7, layers=1, actions=3).problem
    ball = dt.WassersteinBall(0.02, support="continuous")
    solution = dt.refine(problem, ball, effort=0.1)
    assert solution.model.provenance.training.support == "continuous"
    assert solution.value == pytest.approx(dt.worst_case(solution.model, problem.data, ball).upper)


def test_what_it_cannot_prove_is_refused():
    problem, ball = dt.make_task("denoise").problem, dt.WassersteinBall(0.1, support="continuous")
    for changes in ({"position_weight": 0}, {"resolution": 5}):
        with pytest.raises(dt.InputError, match="support='continuous'"):
            dt.solve(problem.replace(**changes), ball)
    with pytest.raises(dt.InputError, match="raw data"):
        dt.stable_radius(problem, ball)


@pytest.mark.parametrize("support", ["sequences", "continuous"])
def test_a_law_keeps_one_target_for_each_sample(support):
    x = np.random.default_rng(0).uniform(-1, 1, (4, 2, 1))
    problem = dt.Problem(dt.Dataset(x, x.mean(axis=(1, 2))), dt.ActionSet(V=[[[1.0]]]), 1)
    ball, model = dt.WassersteinBall(0.1, math.inf, support=support), problem.model([0])
    worst = dt.worst_case(model, problem.data, ball)
    assert worst.law.one_target
    assert dt.robust_floor(problem, ball).law.one_target
    again = dt.solve(problem.replace(data=worst.law), replace(ball, radius=0))
    assert again.value == pytest.approx(worst.lower)
