"""Where round-off could decide a level, every form of the layer still gives the same one."""

import itertools

import numpy as np
import oracles
import pytest
import robust_oracles
from scipy.optimize import brentq, minimize_scalar

import dro_transformer as dt
from dro_transformer.layers import Layer, from_levels, stacked, to_levels, weights_at, with_dim
from dro_transformer.layers.compiled import advance, pack
from dro_transformer.model import setting_of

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


def on_a_tie(layer, weights, levels, rng):
    """Add to a layer the constant that puts one of its outputs on the border of two levels."""
    W, A, b = weights[:3]
    grid, dim = layer.grid, len(W)
    output = layer.unclipped(from_levels(grid, levels), weights)[rng.integers(len(levels)), 0]
    border = grid.low[0] + (rng.integers(grid.levels[0] - 1) + 0.5 - 1e-9) * grid.step[0]
    constant = (border - output) * np.eye(dim, 1) / layer.sigma.function(np, 1.0)
    constant *= 1 + rng.integers(-1, 2) * 2.0**-52
    W, A, b = np.hstack([W, constant]), np.vstack([A, np.zeros(dim)]), np.append(b, 1.0)
    return weights._replace(W=W, A=A, b=b)


@pytest.mark.parametrize("seed", range(8))
def test_on_the_border_of_two_levels_no_form_depends_on_the_order_of_the_tokens(seed):
    rng, decided_by_round_off = np.random.default_rng(seed), 0
    dim, activation, residual = 1 + seed % 2, ["relu", "tanh"][seed // 2 % 2], seed >= 4
    layer = Layer(with_dim(dt.Grid(), dim), np.full(4, 0.25), 0.5, activation, True, residual)
    orders = np.array(list(itertools.permutations(range(4))))
    for weights in dt.ActionSet.sample(30, dim, rng=rng, heads=1 + seed % 3):
        levels = rng.integers(21, size=(4, dim)).astype(np.uint16)
        weights = on_a_tie(layer, weights, levels, rng)
        expected = layer.advance(levels, weights)[orders]
        assert np.array_equal(layer.advance(levels[orders], weights), expected)
        assert np.array_equal(advance(pack(layer, stacked([weights])), levels[orders])[0], expected)
        naive = layer.unclipped(from_levels(layer.grid, levels[orders]), weights)
        decided_by_round_off += not np.array_equal(to_levels(layer.grid, naive), expected)
    assert decided_by_round_off


@pytest.mark.parametrize("causal", [False, True])
def test_on_the_border_numpy_and_the_kernels_agree_under_a_position_bias(causal):
    rng, grid = np.random.default_rng(0), with_dim(dt.Grid(), 2)
    layer = Layer(grid, np.full(5, 0.2), 2.0, "tanh", causal=causal, position_bias=True)
    for _ in range(40):
        (weights,) = oracles.with_bias(dt.ActionSet.sample(1, 2, rng=rng, heads=2), rng)
        levels = rng.integers(21, size=(5, 2)).astype(np.uint16)
        weights = on_a_tie(layer, weights, levels, rng)
        compiled = advance(pack(layer, stacked([weights])), levels[None])[0, 0]
        assert np.array_equal(layer.advance(levels, weights), compiled)


@pytest.mark.parametrize("seed", range(12))
def test_with_weights_on_a_tie_the_floor_and_the_optima_are_true(seed):
    """The first layer puts the tokens' mean on a border, and the second magnifies the level."""
    rng, ball = np.random.default_rng(seed), dt.WassersteinBall(0.03, np.inf)
    grid = with_dim(dt.Grid(), 1)
    layer, orders = Layer(grid, np.full(3, 1 / 3), 0.5, "relu"), [[0, 1, 2], [2, 1, 0], [1, 2, 0]]
    for _ in range(1000):  # until the order of the sum would decide the level
        levels = rng.integers(21, size=(3, 1)).astype(np.uint16)
        first, x = on_a_tie(layer, dt.ActionSet(V=[[[1]]])[0], levels, rng), -1 + 0.1 * levels
        naive = grid.quantize(layer.unclipped(x[orders], first))[:, 0, 0]
        if np.ptp(naive):
            break
    magnify = dt.ActionSet(W=[[[20, -1]]], A=[[[1], [0]]], b=[[-naive.min(), 1]])
    y = np.broadcast_to(np.where(naive > naive.min(), 1.0, -1.0)[:, None, None], (3, 3, 1))
    sets = [dt.ActionSet(*(w[None] for w in first)), magnify]
    problem = dt.Problem(dt.Dataset(x[orders], y), sets, beta=0.5)
    model, every = problem.model([0, 0]), robust_oracles.sequences(problem)
    costs = np.sqrt(((x[orders][:, None] - every) ** 2).mean(axis=(2, 3)))
    losses = ((model.predict(every) - y[:, None]) ** 2).mean(axis=(2, 3))
    truth = minimize_scalar(
        lambda multiplier: 0.03 * multiplier + (losses - multiplier * costs).max(axis=1).mean(),
        bounds=(0, 200),
        options={"xatol": 1e-10},
    ).fun
    worst = dt.worst_case(model, problem.data, ball, threads=1)
    assert (worst.lower, worst.upper) == pytest.approx((truth, truth), abs=1e-6)
    assert dt.robust_floor(problem, ball, functions="transformers").value <= worst.upper + 1e-9
    for device in None, "numpy", "cpu":
        solution = dt.solve(problem, device=device)
        assert solution.value == pytest.approx(dt.risk(model, problem.data), abs=1e-12)
        assert (solution.status, solution.lower_bound) == ("optimal", pytest.approx(solution.value))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["lattice", "product"])
def test_with_a_set_scaled_onto_a_tie_the_search_finds_the_least_risk(kind, seed):
    rng, layer = np.random.default_rng(seed), Layer(dt.Grid(), np.full(3, 1 / 3), 0.5, "relu")
    x, unit = layer.settle(rng.uniform(-1, 1, (2, 3, 1))), dt.ActionSet.lattice(3, 1)

    def output(scale, action, less=0.0):
        return layer.unclipped(x, action.map(lambda w: scale * w))[0, 0, 0] - less

    for index in rng.permutation(len(unit)):  # until an action's output crosses a border
        ends = sorted(output(scale, unit[index]) for scale in (0.4, 0.9))
        if (
            ends[0]
            < (border := (np.floor(5 * sum(ends)) + 0.5 - 1e-9) / 10)
            < ends[1]
            < 1
            > -border
        ):
            break
    scale = brentq(output, 0.4, 0.9, (unit[index], border), xtol=1e-18, rtol=1e-15)
    actions = dt.ActionSet.lattice(3, 1, scale=scale)
    if kind == "product":
        part = actions[index : index + 1] + dt.ActionSet.sample(9, 1, rng=rng)
        actions = dt.ActionSet.product(part, part, part)
    outputs = layer(x, weights_at(actions, range(len(actions))).map(lambda w: w[:, None]))
    for side in -0.05, 0.05:
        y = outputs[index * (kind == "lattice")].copy()
        y[0, 0, 0] = layer.settle(border + side)
        risks = ((outputs - y) ** 2).mean(axis=(1, 2, 3))
        solution = dt.solve(dt.Problem(dt.Dataset(x, y), actions, 1))
        assert solution.policy == (np.argmax(risks <= risks.min() + 1e-12),)
        assert (solution.lower_bound, solution.value) == pytest.approx([risks.min()] * 2, abs=1e-12)
