"""Prediction intervals, with and without a shift of the readings."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.training import calibrate, predict_interval

pytestmark = pytest.mark.filterwarnings("ignore:.*lie outside the range:dro_transformer.DROWarning")

SIZE = 0.1
BALL = dt.WassersteinBall.from_shift(SIZE)


def draw(samples, rng):
    x = rng.uniform(-1, 1, (samples, 3, 1))
    return dt.Dataset(x, 2 * abs(x) + x[:, :1] + rng.normal(0, 0.05, x.shape))


@pytest.fixture(scope="module")
def model():
    data = draw(200, np.random.default_rng(0))
    problem = dt.Problem(
        data, dt.ActionSet.structured(1), scaling=dt.Scaling.fit(data, margin=0.25)
    )
    solution = dt.refine(problem.replace(causal=True), BALL, effort=0.3)
    assert solution.value < 0.7 * dt.robust_linear(solution.problem, BALL).value
    return solution.model


def covered(model, x, y):
    low, high = predict_interval(model, x, 0.9)
    return (low <= y) & (y <= high)


def test_nine_in_ten_are_covered_under_any_shift_of_the_stated_size_and_not_without_widening(model):
    rng, plain, widened = np.random.default_rng(1), [], []
    for _ in range(20):
        held, new = draw(39, rng), draw(100, rng)
        moves = SIZE * np.array([0, 1, -1, *rng.choice([-1, 1], 1)])[:, None, None, None]
        moves = np.concatenate([moves + 0 * new.x, SIZE * rng.choice([-1, 1], (4, *new.x.shape))])
        for ball, shares in ((dt.WassersteinBall(0), plain), (None, widened)):
            calibrated = calibrate(model, held, ball)
            each = [covered(calibrated, new.x + move, new.y) for move in moves]
            shares.append((each[0].mean(), np.all(each, axis=0).mean()))
    assert np.mean(plain, axis=0)[0] == pytest.approx(0.9, abs=0.025)  # four standard errors
    assert np.mean(plain, axis=0)[1] < 0.6 < 0.9 <= np.mean(widened, axis=0)[1]


def test_the_calibration_is_saved_and_serves_longer_sequences(model, tmp_path):
    calibrated = calibrate(model, draw(50, np.random.default_rng(1)))
    calibrated.save(tmp_path / "model.npz")
    x = np.random.default_rng(2).uniform(-1, 1, (2, 7, 1))
    low, high = predict_interval(dt.Transformer.load(tmp_path / "model.npz"), x)
    np.testing.assert_allclose(high[:, -1], predict_interval(calibrated, x[:, -3:])[1][:, -1])
    np.testing.assert_allclose((low + high) / 2, model.predict(x))


def test_what_would_give_a_false_interval_is_refused(model):
    held = draw(10, np.random.default_rng(1))
    with pytest.raises(dt.InputError, match="no hold-out set"):
        calibrate(model, draw(200, np.random.default_rng(0))[:50])
    with pytest.raises(dt.InputError, match="no calibration"):
        predict_interval(model, held.x)
    with pytest.raises(dt.InputError, match="needs 19 calibration samples, and the model has 10"):
        predict_interval(calibrate(model, held[np.tile(np.arange(10), 20)]), held.x, 0.95)
