"""Certificates for a model with a linear path, and for the ball of a shift."""

import math

import numpy as np
import pytest

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("ignore:.*lie outside the range:dro_transformer.DROWarning")

BALL = dt.WassersteinBall.from_shift(0.1)


def draw(samples, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (samples, 3, 1))
    return dt.Dataset(x, 10 * abs(x) + 5 * x[:, :1] + rng.uniform(-0.5, 0.5, x.shape))


def errors(model, x, y):
    return ((model.predict(x) - y) ** 2).mean(axis=(1, 2))


@pytest.fixture(scope="module")
def solution():
    data = draw(200, 0)
    scaling = dt.Scaling.fit(data, margin=0.25)
    return dt.refine(
        dt.Problem(data, dt.ActionSet.structured(1), scaling=scaling), BALL, effort=0.3
    )


@pytest.mark.parametrize("ends", [None, (-6, 16)])
def test_the_bound_around_the_true_law_is_above_an_attack_on_it_and_beats_a_constant(
    solution, ends
):
    attack = dt.worst_case(solution.model, draw(3000, 2), BALL).rmse_lower[0] ** 2
    for subject in (solution, solution.model):
        certificate = dt.certify(subject, holdout=draw(20000, 1), target_range=ends)
        assert certificate.mse_bound < attack < certificate.shift_mse_bound < certificate.mean_mse
        assert not certificate.routes["shift_mse"].vacuous


def test_few_samples_give_a_bound_that_is_called_vacuous(solution):
    certificate = dt.certify(solution, holdout=draw(30, 1))
    assert certificate.mean_mse < certificate.mse_bound < certificate.largest_mse
    assert certificate.vacuous
    assert certificate.routes["shift_mse"].vacuous


def test_a_linear_path_leaves_only_bounds_on_the_error_and_says_what_they_rest_on(solution):
    held = draw(100, 1)
    guessed, stated = (dt.certify(solution, holdout=held, target_range=r) for r in (None, (-6, 16)))
    assert "no prediction is off by more than" in guessed.condition
    assert stated.condition.endswith("[-6, 16] and the predictions are clipped to that range")
    assert (guessed.range_guessed, stated.range_guessed) == (True, False)
    assert guessed.risk_bound == guessed.excess_bound == math.inf
    assert all(route.withheld for name, route in guessed.routes.items() if "mse" not in name)
    far = dt.certify(solution, holdout=dt.Dataset(1e3 * held.x, held.y))
    assert far.largest_mse > errors(solution.model, 1e3 * held.x, held.y).max()


def test_a_guess_is_widened_until_it_holds_the_training_errors():
    x = np.random.default_rng(0).uniform(-1, 1, (500, 1, 1))
    data = dt.Dataset(x, -x)
    found = dt.solve(dt.Problem(data, dt.ActionSet(V=[[[0.0]]]), 1, linear=([[9.0]], [0.0])))
    for subject in (found, found.model):  # the truth is E (10 x)² = 100 / 3
        assert 100 / 3 < dt.certify(subject, assume_fixed=True).mse_bound < math.inf


def test_a_guess_holds_the_errors_of_the_base_model_too():
    # The grid rounds these inputs to 0. The base model amplifies them to 1, for an error of 1.4.
    x = np.random.default_rng(0).uniform(0.03, 0.045, (100, 1, 1))
    data = dt.Dataset(x, np.full_like(x, -0.4))
    problem = dt.Problem(data[:9], dt.ActionSet(V=[[[40.0]]]), 1, linear=([[0.0]], [0.0]))
    assert dt.certify(problem.model([0]), holdout=data[9:]).base_mse_bound >= 1.4**2


def test_a_guess_holds_the_base_error_that_a_saved_model_recorded():
    x = np.random.default_rng(0).uniform(0.03, 0.045, (100, 1, 1))
    data = dt.Dataset(x, np.full_like(x, -0.4))
    found = dt.solve(dt.Problem(data, dt.ActionSet(V=[[[40.0]]]), 1, linear=([[0.0]], [0.0])))
    assert dt.certify(found.model, assume_fixed=True).base_mse_bound >= 1.4**2


def test_a_recorded_error_refutes_a_range_without_the_samples():
    x = np.linspace(-1, 1, 51).reshape(-1, 1, 1)
    data, zero = dt.Dataset(x, x), dt.ActionSet(V=[[[0.0]]])
    with pytest.raises(dt.InputError, match=r"error was 0.3467, but none is above 0.01"):
        dt.certify(dt.solve(dt.Problem(data, zero, 1)).model, target_range=(-0.1, 0.1))
    steep = dt.solve(dt.Problem(data, zero, 1, linear=([[1e6]], [0.0]))).model
    assert dt.certify(steep, assume_fixed=True).mse_bound == math.inf  # past the widest guess


def test_a_bound_on_clipped_predictions_warns_that_predict_does_not_clip():
    x = np.linspace(-1, 1, 500).reshape(-1, 1, 1)
    problem = dt.Problem(dt.Dataset(x, x), dt.ActionSet(V=[[[0.0]]]), 1, linear=([[1.0]], [0.0]))
    x = np.append(np.random.default_rng(0).uniform(-1, 1, 499), 1e3).reshape(-1, 1, 1)
    held = dt.Dataset(x, x.clip(-1, 1))
    certificate = dt.certify(problem.model([0]), holdout=held, target_range=(-1, 1))
    assert certificate.mse_limit < certificate.mse_bound < 0.1 < certificate.measured_mse
    assert any("predict does not clip" in caveat for caveat in certificate.caveats)


def test_a_ball_that_moves_nothing_withholds_its_route():
    data, options = draw(9, 0), {"movable": [False], "linear": True}
    problem = dt.Problem(
        data, dt.ActionSet(V=[[[0.0]]]), 1, scaling=dt.Scaling.fit(data), **options
    )
    ball = dt.WassersteinBall(0.1, math.inf, 2, "continuous")
    certificate = dt.certify(problem.model([0]), holdout=draw(30, 1), ball=ball)
    assert "No input is movable" in certificate.routes["shift_mse"].withheld


def test_a_quantile_holds_under_the_shift(solution):
    certificate, new = dt.certify(solution, holdout=draw(500, 1)), draw(5000, 2)
    shifted = errors(solution.model, new.x + 0.1, new.y)
    assert np.mean(shifted <= certificate.quantile_bound(0.9, shifted=False)) < 0.8
    assert np.mean(shifted <= certificate.quantile_bound(0.9)) >= 0.9


def test_a_quantile_holds_in_a_ball_with_a_radius():
    x = np.random.default_rng(0).uniform(-0.8, 0.8, (3000, 1, 1))
    model = dt.solve(dt.Problem(dt.Dataset(x[:50], x[:50]), dt.ActionSet.structured(1), 1)).model
    ball = dt.WassersteinBall(0.1, math.inf, 2, "continuous")
    certificate = dt.certify(model, holdout=dt.Dataset(x[50:], x[50:]), ball=ball)
    # The adversary can move a ninth of the mass three times as far as the radius.
    assert certificate.quantile_bound(0.9, shifted=False) < 0.01
    assert 0.3**2 < certificate.quantile_bound(0.9) < 0.4
