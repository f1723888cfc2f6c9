import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import dro_transformer as dt

DRAWN = ["fragile-feature", "attention", "denoise", "teacher", "filter", "wiener"]


@pytest.mark.parametrize("name", DRAWN)
def test_a_task_is_seeded_and_its_parts_have_their_own_streams(name):
    task, other = dt.make_task(name, 1), dt.make_task(name, 2)
    resized = dt.make_task(name, 1, samples=7, actions=5, levels=4, layers=3)
    assert_array_equal(task.shifted.y, resized.shifted.y)
    assert_array_equal(
        task.problem.actions[0][: len(resized.problem.actions[0])].V, resized.problem.actions[0].V
    )
    assert not np.array_equal(task.problem.data.x, other.problem.data.x)
    assert not np.isin(task.problem.data.x[abs(task.problem.data.x) < 1], task.test.x).any()
    problem = resized.problem
    assert (len(problem.data), problem.layers, problem.grid.levels[0]) == (7, 3, 4)
    assert problem.model([0, 0, 0]).provenance.actions == "fixed"


def test_attention_targets_are_self_attention_with_identity_weights():
    task = dt.make_task("attention")
    assert task.problem.data.x.shape == (35, 4, 2)
    for data in (task.problem.data, task.shifted[:5]):
        for x, y in zip(data.x, data.y, strict=True):
            shares = np.exp(0.5 * x @ x.T)
            assert_allclose(y, shares @ x / shares.sum(axis=1, keepdims=True), atol=1e-14)


def test_only_the_precise_feature_breaks_under_the_shift():
    task = dt.make_task("fragile-feature", test_samples=20_000)
    for data, noise in ((task.test, 0.02), (task.shifted, 0.35)):
        assert np.std(data.x[..., 1] - data.y[..., 0] / 2) == pytest.approx(noise, rel=0.03)


def test_outliers_come_only_with_the_shift():
    task = dt.make_task("denoise", test_samples=5000)
    assert np.mean(abs(task.test.x) == 1) < 0.01
    assert np.mean(abs(task.shifted.x) == 1) == pytest.approx(0.15, abs=0.01)


def test_the_wiener_plant_measures_the_size_of_a_first_order_state():
    test = dt.make_task("wiener", tokens=9).test
    state = lfilter([0.5], [1, -0.7], test.x, axis=1)
    assert np.std(test.y - abs(state) + 0.3) == pytest.approx(0.03, rel=0.05)
    assert dt.make_task("wiener", inputs=6).problem.data.x.shape == (200, 16, 6)
    with pytest.raises(dt.InputError, match="one shape"):
        dt.make_task("denoise", tokens=9)


def test_the_teacher_is_not_among_the_actions():
    problem = dt.make_task("teacher", actions=2).problem
    assert len(problem.data) == 200
    assert dt.risk(problem.model([0, 1]), problem.data, quantized=False) > 1e-3


def test_the_examples_in_context_give_the_hidden_value():
    task = dt.make_task("in-context")
    (regress,), x = task.references.values(), task.test.x
    assert not x[:, -1, 1].any()
    assert_allclose(x[:, :-1, 1:], task.test.y[:, :-1])
    assert task.problem.scored_tokens.tolist() == [False] * 7 + [True]
    assert abs(task.shifted.x[:, :-1]).max() < 0.5 < abs(task.shifted.x[:, -1]).max()
    assert_allclose(regress(task.shifted.x), task.shifted.y, atol=1e-12)


def test_the_kalman_filter_is_the_conditional_mean_given_the_past():
    task = dt.make_task("filter", test_samples=20_000)
    x, y, steps = task.test.x[..., 0], task.test.y[..., 0], np.arange(16)
    covariance = 0.01 / 0.19 * 0.9 ** abs(steps[:, None] - steps)
    assert_allclose(np.cov(y.T), covariance, atol=0.002)
    assert (np.std(x - y), np.std(task.shifted.x - task.shifted.y)) == pytest.approx(
        (0.2, 0.3), 0.02
    )
    estimates = task.references["Kalman filter"](task.test.x)[..., 0]
    for n in (1, 2, 16):
        gains = np.linalg.solve(covariance[:n, :n] + 0.04 * np.eye(n), covariance[:n, n - 1])
        assert_allclose(estimates[:, n - 1], x[:, :n] @ gains, atol=1e-12)


def test_sunspots_are_split_by_era():
    task = dt.make_task("sunspots")
    train = task.problem.data
    assert (train.x[0, :, 0].tolist(), train.y[0, :, 0].tolist()) == ([5, 11, 16], [23, 36, 58])
    assert [data.labels[0] for data in (train, task.test, task.shifted)] == ["1700", "1880", "1940"]
    assert (task.shifted.x.max(), task.shifted.y[-1, -1, 0], train.windows) == (190.2, 2.9, True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mnist", {}, "Choose from 'fragile-feature'"),
        ("attention", {"samples": 0}, "samples=0"),
        ("attention", {"samples": 10**10}, "above the limit"),
        ("sunspots", {"samples": 500}, "has 59"),
    ],
)
def test_bad_tasks(name, options, message):
    with pytest.raises(dt.InputError, match=message):
        dt.make_task(name, **options)
