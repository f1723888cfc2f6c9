"""The quadratic bound, against attacks and enumeration that see only `predict`."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust import RawAdversary, dual_bounds, largest_moves


def random_case(seed, tokens=None, inputs=None, levels=None, reach=None):
    """Return a model with fixed mixing and random options, and data partly outside its range."""
    rng = np.random.default_rng(seed)
    tokens, inputs = tokens or int(rng.integers(1, 5)), inputs or int(rng.integers(1, 3))
    targets, position, causal, residual, linear = rng.integers(1, 3), *rng.integers(0, 2, 4)
    width, hidden = max(inputs, targets) + position + rng.integers(2), 3
    sets = [
        dt.ActionSet(
            W=0.6 * rng.normal(size=(1, width, hidden)),
            A=rng.normal(size=(1, hidden, width)),
            b=0.3 * rng.normal(size=(1, hidden)),
            V=0.4 * rng.normal(size=(1, 2, width, width)),
            position_bias=rng.normal(size=(1, 2, 2 * (reach or int(rng.integers(3))) + 1)),
        )
        for _ in range(rng.integers(1, 3))
    ]
    lags = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    seen = np.kron(
        (abs(lags) <= (reach or 9)) & (lags >= -9 * (not causal)), np.ones((targets, inputs))
    )
    scale = 10.0 ** rng.integers(-1, 3, inputs)
    B = rng.normal(size=seen.shape) * seen / np.tile(scale, tokens)
    x, y = rng.uniform(-1, 1, (5, tokens, inputs)) * scale, rng.uniform(0, 6, (5, tokens, targets))
    problem = dt.Problem(
        dt.Dataset(x, y),
        sets,
        grid=dt.Grid(levels=levels or rng.choice([9, 201, 65535])),
        scaling=dt.Scaling(-scale, scale, target_low=0, target_high=6),
        activation=rng.choice(["relu", "relu", "tanh"]),
        scored_tokens=np.append(rng.integers(0, 2, tokens - 1), 1),
        position=position,
        causal=causal,
        residual=residual,
        width=width,
        linear=bool(linear) and (B, np.full(len(B), 3.0)),
    )
    sizes = scale * rng.choice([0.02, 0.3]) * np.append(rng.integers(0, 2, inputs - 1), 1)
    return problem.model([0] * len(sets)), dt.Dataset(1.2 * x, y, rng.random(5)), sizes


def squared_errors(model, x, y):
    """Each sample's mean squared error for each target, over the scored tokens."""
    return ((model.predict(x) - y)[:, model.scored_tokens] ** 2).mean(axis=1)


def cost(moves, sizes):
    return ((moves[..., sizes > 0] / sizes[sizes > 0]) ** 2).mean(axis=(-2, -1))


def prove(model, data, ball, target=None):
    return RawAdversary(model, data, ball, Budget()).prove(target)


pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.parametrize("seed", range(16))
def test_no_move_of_a_sample_beats_its_dual_bound(seed):
    model, data, sizes = random_case(seed)
    bounds = dual_bounds(model, dt.WassersteinBall.from_shift(sizes), data, data, Budget())
    rng, count = np.random.default_rng(seed), 200
    for x, y, bound in zip(data.x, data.y, bounds.values, strict=True):
        best = np.zeros_like(x)
        for spread in np.geomspace(10, 0.01, 12):  # a random search that closes in
            moves = best + spread * sizes * rng.normal(size=(count, *x.shape))
            moves[0] = best
            gains = squared_errors(model, x + moves, y).mean(axis=1)
            gains -= bounds.transport * cost(moves, sizes)
            best = moves[gains.argmax()]
        # The transport term is λ, plus the allowance for rounding, which a single sample needs too.
        assert gains.max() <= bound + bounds.transport * (model.grid.levels.min() < 1000) + 1e-3
        assert bound <= bounds.ceiling(squared_errors(model, x[None], y).mean())


@pytest.mark.parametrize("seed", range(10))
def test_the_bracket_holds_the_enumerated_worst_case(seed):
    model, data, sizes = random_case(seed, tokens=2, inputs=1, levels=65535)
    worst = dt.worst_case(model, data, dt.WassersteinBall.from_shift(sizes))
    steps = np.sinh(np.linspace(-3, 3, 41)) * sizes
    moves = np.array(list(itertools.product(steps, repeat=2)))[..., None]
    errors = np.array(
        [squared_errors(model, x + moves, y) for x, y in zip(data.x, data.y, strict=True)]
    )

    def enumerated(losses):
        """The transport program over the listed moves, whose law is in the ball."""
        from scipy.optimize import linprog

        costs, samples = (
            np.tile(cost(moves, sizes), len(data)),
            np.eye(len(data)).repeat(len(moves), 1),
        )
        return -linprog(-losses.ravel(), [costs], [1], samples, data.weights).fun

    assert enumerated(errors.sum(axis=2) / 3**2) <= worst.upper * (1 + 1e-7)
    assert math.sqrt(enumerated(errors[..., -1])) <= worst.rmse_upper[-1] * (1 + 1e-7)
    law = worst.law
    assert law.weights @ cost(law.x - data.x[worst.origins], sizes) <= 1 + 1e-9
    assert law.weights @ squared_errors(model, law.x, law.y).sum(axis=1) / 3**2 == pytest.approx(
        worst.lower
    )
    assert (worst.rmse_lower <= worst.rmse_upper).all()
    assert (worst.curve[1] <= worst.curve[2] * (1 + 1e-9)).all()


@pytest.mark.parametrize(
    ("order", "label_weight"), [(1, math.inf), (1, 0.5), (2, 0.5), (2, math.inf)]
)
@pytest.mark.parametrize("seed", range(3))
def test_the_bound_is_above_the_exact_adversary(seed, order, label_weight):
    rng = np.random.default_rng(seed)
    actions = dt.ActionSet(
        *(0.5 * rng.normal(size=s) for s in ((1, 1, 2), (1, 2, 1), (1, 2))), V=[[[0.4]]]
    )
    data = dt.Dataset(*rng.uniform(-1, 1, (2, 4, 2, 1)))
    model = dt.Problem(data, actions, 1, grid=dt.Grid(levels=101)).model([0])
    ball = dt.WassersteinBall(0.1, label_weight, order, "continuous")
    exact = dt.worst_case(model, data, ball)
    assert exact.status == "optimal"
    assert exact.lower <= prove(model, data, ball).upper < math.inf


@pytest.mark.parametrize(("seed", "tokens"), [(0, 3), (1, 3), (2, 3), (5, 48)])
def test_the_multipliers_give_the_bound_in_one_dense_factorization(seed, tokens):
    model, data, sizes = random_case(seed, tokens, levels=65535, reach=1)
    proof = prove(model, data, dt.WassersteinBall.from_shift(sizes))
    p = proof.multipliers
    A, C = p.A.toarray(), p.C.toarray()
    E = np.eye(C.shape[1])[C.shape[1] - len(A) :]
    coupling = E.T @ (p.T[:, None] * (E - A))
    M = p.lam * (np.eye(len(E.T)) - E.T @ E) - C.T @ C + coupling + coupling.T
    g = p.residuals @ C - (p.T * p.theta) @ E + (p.T * p.theta * p.slopes) @ A
    excess = np.linalg.solve(np.linalg.cholesky(M), g.T) ** 2
    value = p.lam * p.transport + data.weights @ ((p.residuals**2).sum(axis=1) + excess.sum(axis=0))
    assert (p.T >= 0).all()
    assert (math.sqrt(value) + p.rounding) ** 2 == pytest.approx(proof.upper, rel=1e-4)
    assert (math.sqrt(value) + p.rounding) ** 2 <= proof.upper


def test_the_bound_of_an_absolute_value_is_tight():
    # |x| at x = 0.5 with the target 0.4: the worst move is 0.1 upwards, for an error of 0.2.
    actions = dt.ActionSet(W=[[[1, 1]]], A=[[[1], [-1]]])
    data = dt.Dataset([[[0.5]]], [[[0.4]]])
    model = dt.Problem(data, actions, 1, grid=dt.Grid(levels=65535)).model([0])
    worst = dt.worst_case(model, data, dt.WassersteinBall.from_shift(0.1))
    assert worst.rmse_lower[0] == pytest.approx(0.2, abs=1e-4)
    assert 0.2 <= worst.rmse_upper[0] <= 0.202


@pytest.mark.parametrize("seed", range(12))
def test_no_output_moves_further_than_its_bound(seed):
    model, data, sizes = random_case(seed)
    bound = largest_moves(model, dt.WassersteinBall.from_shift(sizes))
    x = data.x.repeat(200, axis=0)
    moves = sizes * np.random.default_rng(seed).choice([-1, 1], x.shape)
    assert (abs(model.predict(x + moves) - model.predict(x)) <= bound).all()


def test_attention_that_reads_tokens_gets_another_bound():
    data = dt.Dataset(*np.random.default_rng(0).uniform(-1, 1, (2, 4, 2, 1)))
    model = dt.Problem(data, dt.ActionSet(Q=[[[2]]], K=[[[2]]], V=[[[1]]]), 1).model([0])
    ball = dt.WassersteinBall.from_shift(0.1)
    worst = dt.worst_case(model, data, ball)
    same = dt.worst_case(model, data, replace(ball, radius=0.1, shift=None))
    assert worst.multipliers is None
    assert worst.lower <= worst.upper == pytest.approx(same.upper)
    with pytest.raises(dt.InputError, match="attention depends on the tokens"):
        dual_bounds(model, ball, data, data, Budget())


@pytest.mark.parametrize("order", [1, 2])
def test_targets_move_although_no_input_can(order):
    data = dt.Dataset([[[0.0]]], [[[0.0]]])
    model = dt.Problem(data, dt.ActionSet(V=[[[1.0]]]), 1, movable=[False]).model([0])
    worst = dt.worst_case(model, data, dt.WassersteinBall(0.5, 1.0, order, "continuous"))
    assert worst.upper == pytest.approx(0.25 if order == 2 else 0.5)


def test_a_shift_is_refused_where_tokens_change_position():
    data = dt.Dataset([[[0.5], [-0.5]]], [[[-0.5], [0.5]]])
    model = dt.Problem(data, dt.ActionSet(V=[[[1.0]]]), 1, position_weight=0).model([0])
    with pytest.raises(dt.InputError, match="matched by position"):
        dt.worst_case(model, data, replace(dt.WassersteinBall.from_shift(1), radius=0))
