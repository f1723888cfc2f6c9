"""Costs of very different sizes, on which solvers report success with a wrong answer."""

import itertools
import math

import numpy as np
import pytest
import robust_oracles as oracle

import dro_transformer as dt


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("label_weight", "box"),
    [(1e6, 1), (1e-5, 1), (1e8, 1), (1e12, 1), (1e-12, 1), (1, 1e-5), (1, 1e6)],
)
def test_the_linear_program_at_any_scale(label_weight, box, order):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-box, box, (2, 5, 2, 1))
    others = dt.Dataset(np.tile(x, (3, 1, 1)), rng.uniform(-box, box, (15, 2, 1)))
    problem = dt.Problem(dt.Dataset(x, y), dt.ActionSet(V=[[[1.0]]]), 1, grid=dt.Grid(-box, box))
    ball = dt.WassersteinBall(0.1 * box * label_weight, label_weight, order, others)
    model = problem.model([0])
    worst = dt.worst_case(model, problem.data, ball, solver="lp")
    assert worst.status == "optimal"
    truth = dt.worst_case(model, problem.data, ball).upper
    assert (worst.lower, worst.upper) == pytest.approx((truth, truth), rel=1e-7, abs=0)
    assert worst.law.weights @ worst.distances**order <= ball.radius**order * (1 + 1e-12)
    np.testing.assert_allclose(np.bincount(worst.origins, worst.law.weights), 0.2, rtol=1e-12)


@pytest.mark.parametrize(("size", "far"), [(1, 1e8), (1, 1e9), (1, 1e15), (1e-8, 0), (1e-30, 1)])
def test_a_distance_on_the_line_is_that_of_sorted_order(size, far):
    rng = np.random.default_rng(0)
    for count in rng.integers(2, 12, 40):
        first, second = np.hstack([size * rng.integers(0, 9, (2, count)), [[far], [far]]])
        expected = math.sqrt(np.mean((np.sort(first) - np.sort(second)) ** 2))
        found = dt.wasserstein(first[:, None], second[:, None], position_weight=0)
        assert found == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("label_weight", [1e-12, 1, 1e7, 1e12])
def test_the_distance_of_datasets_is_that_of_the_best_matching(label_weight):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, (6, 2, 1)) * np.ones(1)
    first, second = (dt.Dataset(rng.uniform(-1, 1, (6, 2, 1)).round(1), t) for t in (y, y[::-1]))
    problem = dt.Problem(first, dt.ActionSet.structured(1))
    squares = (((a[:, None] - b) ** 2).mean((2, 3)) for a, b in ((first.x, second.x), (y, y[::-1])))
    table = oracle.costs(dt.WassersteinBall(0, label_weight, 2), *squares)
    least = min(table[range(6), order].mean() for order in itertools.permutations(range(6)))
    found = dt.dataset_distance(problem, first, second, order=2, label_weight=label_weight)
    assert found == pytest.approx(math.sqrt(least), rel=1e-9)


def test_a_change_in_what_cannot_move_is_infinitely_far():
    x = np.array([[[0.0, 0.0]], [[0.5, 0.1]]])
    first = dt.Dataset(x, 0 * x, input_names=["load", "site"])
    problem = dt.Problem(first, dt.ActionSet.structured(2), movable=[True, False])
    with pytest.warns(dt.DROWarning, match=r"not movable \(site\)"):
        assert dt.dataset_distance(problem, first, dt.Dataset(x * [1, 2], 0 * x)) == math.inf
    # Swapping the sites would cost 0.1, but only the loads may move.
    swapped = dt.Dataset([[[0.0, 0.1]], [[0.5, 0.0]]], 0 * x)
    assert dt.dataset_distance(problem, first, swapped) == pytest.approx(0.5)


def scenario_case():
    task = dt.make_task("attention", levels=5, samples=20, actions=2)
    return task.problem, dt.WassersteinBall(0.1, support=task.shifted[:300])


def test_the_linear_program_keeps_to_the_time_limit():
    problem, ball = scenario_case()
    model = problem.model((0, 0))
    hurried = dt.worst_case(model, problem.data, ball, 0, solver="lp")
    assert hurried.status == "time_limit"
    assert hurried.lower <= dt.worst_case(model, problem.data, ball).upper <= hurried.upper


def test_an_unknown_status_of_highs_leaves_true_bounds(monkeypatch):
    import highspy

    monkeypatch.setattr(
        highspy.Highs, "getModelStatus", lambda _: highspy.HighsModelStatus.kUnknown
    )
    problem, ball = scenario_case()
    model = problem.model((0, 0))
    worst = dt.worst_case(model, problem.data, ball, solver="lp")
    assert worst.status == "bracketed"
    assert worst.lower <= dt.worst_case(model, problem.data, ball).upper <= worst.upper
    assert 0 <= dt.robust_floor(problem, dt.WassersteinBall(0.1), effort=0.1).value <= worst.upper
