"""The robust linear model and its exact worst case, against a semidefinite program."""

import math

import cvxpy as cp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import dro_transformer as dt


def samples(seed, count=12, tokens=3, inputs=2, targets=1, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, tokens, inputs))
    y = x.cumsum(axis=1) @ rng.uniform(-1, 1, (inputs, targets)) / (2 * tokens)
    return dt.Dataset(x, (y + noise * rng.normal(size=y.shape)).clip(-1, 1), rng.random(count))


def semidefinite_program(data, sizes, causal=False, fixed=None):
    """Minimize the dual of the worst case, with one Schur complement for each sample."""
    count, tokens, inputs = data.x.shape
    x, y = data.x.reshape(count, -1), data.y.reshape(count, -1)
    B, c = fixed or (cp.Variable((y.shape[1], x.shape[1])), cp.Variable(y.shape[1]))
    lam, bounds = cp.Variable(nonneg=True), cp.Variable(count)
    gain = B @ np.diag(np.tile(sizes, tokens) * math.sqrt(tokens * np.count_nonzero(sizes)))
    constraints = []
    for k in range(count):
        r = cp.reshape(B @ x[k] + c - y[k], (-1, 1), order="C")
        zeros = np.zeros((x.shape[1], 1))
        rows = [
            [np.eye(y.shape[1]), gain, r],
            [gain.T, lam * np.eye(x.shape[1]), zeros],
            [r.T, zeros.T, cp.reshape(bounds[k], (1, 1), order="C")],
        ]
        constraints.append(cp.bmat(rows) >> 0)
    if causal:
        later = np.kron(1 - np.tri(tokens), np.ones((data.y.shape[2], inputs)))
        constraints.append(cp.multiply(later, B) == 0)
    program = cp.Problem(cp.Minimize(lam + data.weights @ bounds), constraints)
    program.solve(solver="CLARABEL")
    assert program.status == "optimal"
    return program.value / tokens


@pytest.mark.parametrize(
    ("options", "sizes", "causal"),
    [
        ({}, [0.1, 0.1], False),
        ({"targets": 2}, [0.3, 0.05], True),
        ({}, [0.2, 0.0], True),
        ({}, [5.0, 5.0], False),  # the constant is best
        ({"noise": 0.0}, [0.05, 0.05], False),  # no residual to push along
        ({"count": 4}, [0.1, 0.1], False),  # fewer samples than weights
    ],
)
def test_the_best_model_equals_the_semidefinite_program(options, sizes, causal):
    data, ball = samples(0, **options), dt.WassersteinBall.from_shift(sizes)
    best = dt.robust_linear(data, ball, causal=causal, scaling=dt.Scaling(-1, 1))
    optimum = semidefinite_program(data, sizes, causal)
    assert best.lower_bound <= optimum * (1 + 1e-6) + 1e-8
    assert (best.lower_bound, best.value) == pytest.approx((optimum, optimum), rel=2e-4)
    assert (best.status == "optimal") == (best.gap <= 1e-6 * best.value + 1e-11)
    worst = dt.worst_case(best.model, data, ball)
    assert worst.status == "optimal"
    assert (worst.lower, worst.upper) == pytest.approx((best.value, best.value))


def test_radius_zero_is_least_squares():
    data, ball = samples(1, count=30), dt.WassersteinBall(0, math.inf, 2, "continuous")
    best, root = dt.robust_linear(data, ball), np.sqrt(data.weights)[:, None]
    design = np.column_stack([data.x.reshape(30, -1), np.ones(30)])
    expected = np.linalg.lstsq(root * design, root * data.y[..., 0])[0]
    assert np.column_stack(best.model.linear) == pytest.approx(expected.T, abs=1e-9)
    assert best.status == "optimal"


def test_the_model_does_not_depend_on_the_units():
    data = samples(2)
    other = dt.Dataset(data.x * [1000, 1] + 273, 0.01 * data.y - 5, data.weights)
    first = dt.robust_linear(data, dt.WassersteinBall.from_shift([0.1, 0.2]))
    second = dt.robust_linear(other, dt.WassersteinBall.from_shift([100, 0.2]))
    converted = (second.model.predict(other.x) + 5) / 0.01
    assert converted == pytest.approx(first.model.predict(data.x), abs=1e-4)
    assert first.status == second.status == "optimal"


@pytest.mark.parametrize("estimator", [Ridge(), make_pipeline(StandardScaler(), Ridge())])
def test_the_worst_case_of_a_scikit_learn_model_is_exact(estimator):
    data, sizes = samples(3, targets=2), np.array([0.1, 0.3])
    x = data.x.reshape(12, -1)
    estimator.fit(x, data.y.reshape(12, -1))
    c = estimator.predict(np.zeros((1, 6)))[0]
    B = (estimator.predict(np.eye(6)) - c).T
    worst = dt.worst_case(estimator, data, dt.WassersteinBall.from_shift(sizes))
    assert worst.upper == pytest.approx(semidefinite_program(data, sizes, fixed=(B, c)), rel=1e-6)
    errors = estimator.predict(worst.law.x.reshape(12, -1)) - data.y.reshape(12, -1)
    assert data.weights @ (errors**2).sum(axis=1) / 3 == pytest.approx(worst.upper)
    assert data.weights @ (((worst.law.x - data.x) / sizes) ** 2).mean(axis=(1, 2)) <= 1 + 1e-9
    second = dt.Dataset(data.x, data.y[..., 1:], data.weights)
    alone = math.sqrt(semidefinite_program(second, sizes, fixed=(B[1::2], c[1::2])))
    assert (worst.rmse_lower[1], worst.rmse_upper[1]) == pytest.approx((alone, alone), rel=1e-6)


@pytest.mark.parametrize("reading", [0.0, 1e-17])
def test_an_input_that_rests_in_the_data_keeps_its_coefficient(reading):
    x = np.random.default_rng(0).normal(size=(20, 2))
    estimator = Ridge(1e-12).fit(x, x @ [1, 100] + 3)
    x[:, 1] = reading
    data = dt.Dataset(x[:, None], estimator.predict(x))
    worst = dt.worst_case(estimator, data, dt.WassersteinBall.from_shift([0, 0.5]))
    assert (worst.rmse_lower[0], worst.rmse_upper[0]) == pytest.approx((50, 50))


def test_large_inputs_leave_no_round_off_in_small_targets():
    edges = np.random.default_rng(0).uniform(1e12, 2e12, 10**6)
    edge = edges[np.argmax(32767 * (edges / 32767) != edges)]  # its grid's middle is not 0
    estimator = Ridge().fit([[0], [1]], [0, 0])
    data = dt.Dataset([[[edge]]], [[[1e-6]]])
    worst = dt.worst_case(estimator, data, dt.WassersteinBall.from_shift(1))
    assert worst.rmse_upper[0] == pytest.approx(1e-6)


def test_a_scaler_that_clips_far_from_the_data_is_refused():
    estimator = make_pipeline(MinMaxScaler(clip=True), Ridge()).fit([[-100], [100]], [-1, 1])
    with pytest.raises(dt.InputError, match="linear model"):
        dt.worst_case(estimator, dt.Dataset([[[1]]], [[[0]]]), dt.WassersteinBall.from_shift(1))


@pytest.mark.parametrize(
    "estimator", [PoissonRegressor(), PoissonRegressor(alpha=1e7), LogisticRegression()]
)
def test_a_model_that_is_not_affine_is_refused(estimator):
    x = samples(4).x
    data = dt.Dataset(x, (x[:, -1, 0] > 0) * 1.0)
    estimator.fit(x.reshape(12, -1), data.y[:, -1, 0])
    with pytest.raises(dt.InputError, match="linear model"):
        dt.worst_case(estimator, data, dt.WassersteinBall.from_shift(0.1))


def test_another_ball_is_refused():
    with pytest.raises(dt.InputError, match="order 2"):
        dt.robust_linear(samples(0), dt.WassersteinBall(0.1))


@pytest.mark.parametrize("offset", [1e7, 1.7e9])
@pytest.mark.parametrize("seed", range(3))
def test_readings_far_from_zero_keep_true_bounds(seed, offset):
    z, noise = np.random.default_rng(seed).normal(size=(2, 30, 1, 1))
    ball = dt.WassersteinBall.from_shift(0.01)
    near, far = (dt.Dataset(z + zero, z + 0.01 * noise) for zero in (0, offset))
    worst = dt.worst_case(dt.robust_linear(far, ball).model, far, ball)
    assert worst.lower <= worst.upper == pytest.approx(dt.robust_linear(near, ball).value, rel=0.01)


def test_extreme_balls_get_a_true_bound_or_none():
    data, held = samples(0), samples(1)
    model = dt.robust_linear(data, dt.WassersteinBall.from_shift(0.01)).model
    clean = math.sqrt(data.weights @ ((model.predict(data.x) - data.y) ** 2).mean(axis=(1, 2)))
    for size in (1e-100, 1e-158):
        worst = dt.worst_case(model, data, dt.WassersteinBall.from_shift(size))
        assert worst.rmse_upper[0] == pytest.approx(clean)
    everything = dt.WassersteinBall(math.inf, math.inf, 2, "continuous")
    for ball in (everything, dt.WassersteinBall.from_shift(1e120)):
        with pytest.raises(dt.InputError, match="unbounded"):
            dt.worst_case(model, data, ball)
    certificate = dt.certify(model, holdout=dt.Dataset(held.x, held.y), ball=everything)
    assert certificate.shift_mse_bound == math.inf
