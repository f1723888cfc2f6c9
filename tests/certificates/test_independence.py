"""What a certificate says when the samples are not independent draws: copies, and series."""

import math

import numpy as np
import pytest
from scipy.signal import lfilter

import dro_transformer as dt

ACTIONS = dt.ActionSet.structured(1)


def with_errors(errors, **options):
    """Return samples on which the identity has these absolute errors."""
    x = np.reshape(errors, (-1, 1, 1))
    return dt.Dataset(x, 0 * x, **options)


def certify(data, **options):
    return dt.certify(lambda x: x, holdout=data, target_range=(0, 1), **options)


@pytest.mark.parametrize("copying", ["evenly", "evenly, in two digits", "at random"])
def test_ten_rows_copied_two_hundred_times_give_no_false_bound(copying):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        rows = rng.random(10).round(2 if "digits" in copying else 16)
        rows = rng.choice(rows, 2000) if copying == "at random" else np.tile(rows, 200)
        certificate = certify(with_errors(rows))
        assert certificate.mse_bound > 1 / 3
        assert certificate.quantile_bound(0.9) == math.inf
        assert "look like copies" in certificate.caveats[1]


def test_ties_of_discrete_data_count_in_full():
    data = with_errors(np.random.default_rng(0).choice([0, 0.5, 1], 2000, p=[0.8, 0.15, 0.05]))
    bound = certify(data).mse_bound
    assert 0.0875 < bound == certify(data, assume_independent=True).mse_bound < 0.11


def test_copies_among_the_training_samples_narrow_no_bound():
    x = np.random.default_rng(0).uniform(-1, 1, (10, 2, 1))
    once, copied = (
        dt.solve(dt.Problem(dt.Dataset(rows, rows / 2), ACTIONS, 1))
        for rows in (x, np.tile(x, (200, 1, 1)))
    )
    certificate = dt.certify(copied)
    assert certificate.mse_bound == pytest.approx(dt.certify(once).mse_bound)
    assert "copies" in certificate.routes["best_policy"].withheld
    assert "copies" in dt.certify(copied.model).routes["finite_class"].withheld


def test_windows_get_an_estimate_and_no_bound_unless_they_are_vouched_for():
    data = dt.cut_windows(np.sin(np.arange(900) / 40), 3)
    solution = dt.solve(dt.Problem(data[:150], ACTIONS, 1))
    for subject in (solution, solution.model.predict):
        certificate = dt.certify(subject, holdout=data[151:], target_range=(-1, 1))
        low, high = certificate.mse_interval
        assert certificate.dependent
        assert low < certificate.measured_mse < high
        assert certificate.mse_bound == certificate.quantile_bound(0.5) == math.inf
        assert all("assume_independent" in route.withheld for route in certificate.routes.values())
    vouched = dt.certify(solution, holdout=data[151:], assume_independent=True)
    assert (vouched.dependent, vouched.vacuous) == (False, False)


def test_the_bootstrap_interval_allows_for_errors_that_persist():
    noise = np.random.default_rng(0).normal(size=(100, 1100))
    errors = lfilter([math.sqrt(1 - 0.9**2)], [1, -0.9], noise)[:, 100:]  # of variance 1
    intervals = np.array([certify(with_errors(e, windows=True)).mse_interval for e in errors])
    covered = np.mean((intervals[:, 0] < 1) & (intervals[:, 1] > 1))
    naive = np.mean(abs((errors**2).mean(axis=1) - 1) < 1.96 * (errors**2).std(axis=1) / 1000**0.5)
    assert naive < 0.6 < 0.8 < covered
