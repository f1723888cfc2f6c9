"""Robust training, and what becomes of it as the radius shrinks."""

import math
from dataclasses import replace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle

import dro_transformer as dt
from dro_transformer._support import budget as budgets_module
from dro_transformer.robust import game

CASES = [case for case in oracles.reference_cases() if case[1]]


@pytest.fixture(scope="module")
def solved():
    problem = dt.make_task("attention", levels=4, samples=5, actions=5).problem
    ball = dt.WassersteinBall(0.3, math.inf)
    return problem, ball, dt.solve(problem, ball)


def assert_true_bounds(solution, ball, optimum):
    assert solution.lower_bound - 1e-12 <= optimum <= solution.value + 1e-12
    worst = dt.worst_case(solution.model, solution.problem.data, ball)
    assert worst.lower <= solution.value + 1e-12


@pytest.mark.parametrize(("problem", "ball", "value", "policy"), CASES)
def test_reference_case(problem, ball, value, policy):
    solution = dt.solve(problem, dt.WassersteinBall(**ball))
    assert (solution.policy, solution.status) == (policy, "optimal")
    assert solution.lower_bound == solution.value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("seed", range(16))
def test_minimax_equals_brute_force(seed):
    problem, ball = oracle.random_case(seed, most=40)
    value, policy = oracles.first_best(oracle.robust_risks(problem, ball))
    solution = dt.solve(problem, ball)
    assert (solution.policy, solution.status) == (policy, "optimal")
    assert solution.value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("radius", [0.0, 0.2, math.inf])
def test_every_radius_and_scenarios_give_the_least_worst_case(radius):
    problem = dt.make_task("attention", levels=3, samples=4, actions=3).problem
    for support in ("sequences", dt.make_task("attention", rng=1).problem.data):
        ball = dt.WassersteinBall(radius, support=support)
        values = {
            policy: dt.worst_case(problem.model(policy), problem.data, ball).upper
            for policy in np.ndindex(3, 3)
        }
        solution = dt.solve(problem, ball)
        assert solution.policy == oracles.first_best(values)[1]
        assert solution.value == pytest.approx(min(values.values()), abs=1e-12)


def test_radius_zero_is_the_empirical_problem(solved):
    problem, *_ = solved
    robust, empirical = dt.solve(problem, dt.WassersteinBall(0)), dt.solve(problem)
    assert (robust.policy, robust.value, robust.attacked) == (empirical.policy, empirical.value, 0)


def test_threads_and_a_start_change_nothing(solved):
    problem, ball, solution = solved
    for options in ({"threads": 1}, {"threads": 3}):
        again = dt.solve(problem, ball, **options)
        assert (again.policy, again.value) == (solution.policy, solution.value)
        assert again.attacked == solution.attacked
    assert dt.solve(problem, ball, start=(3, 4)).policy == solution.policy


@pytest.mark.parametrize("options", [{"time_limit": 0}, {"time_limit": 0.02}, {"gap": 0.3}])
def test_an_early_stop_leaves_true_bounds(solved, options):
    problem, ball, solution = solved
    early = dt.solve(problem, ball, **options)
    assert early.status in ("time_limit", "gap_reached", "optimal")
    assert early.gap <= options.get("gap", math.inf)
    assert_true_bounds(early, ball, solution.value)
    own = dt.worst_case(early.model, problem.data, ball).upper
    assert early.lower_bound <= early.own_lower_bound <= own + 1e-12


def test_a_large_grid_ends_in_a_bracket_with_a_warning(monkeypatch):
    for module in (budgets_module, game):
        monkeypatch.setattr(module, "WORK_LIMIT", 2e8)
    problem = dt.make_task("attention", levels=41, samples=5, actions=2).problem
    with pytest.warns(dt.DROWarning, match="default amount of work"):
        solution = dt.solve(problem, dt.WassersteinBall(0.1))
    assert solution.status == "bracketed"
    assert dt.solve(problem).value < solution.lower_bound < solution.value


@pytest.mark.parametrize("patience", [1, 2, 4, 7])
def test_an_interrupted_run_resumes_to_the_same_answer(solved, tmp_path, patience):
    problem, ball, solution = solved
    calls = iter(range(patience - 1))

    def interrupt(_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(dt.Interrupted) as caught:
        dt.solve(problem, ball, checkpoint=tmp_path / "run.npz", progress=interrupt)
    assert caught.value.solution.status == "interrupted"
    assert_true_bounds(caught.value.solution, ball, solution.value)
    resumed = dt.solve(problem, ball, checkpoint=tmp_path / "run.npz")
    assert (resumed.policy, resumed.value) == (solution.policy, solution.value)
    assert (resumed.status, resumed.attacked) == ("optimal", solution.attacked)
    with pytest.raises(dt.InputError, match="another problem"):
        dt.solve(problem, replace(ball, radius=0.2), checkpoint=tmp_path / "run.npz")


@pytest.mark.parametrize("seed", range(20, 30))
def test_below_the_stable_radius_robust_minimizers_are_empirical_ones(seed):
    problem, ball = oracle.random_case(seed, most=40)
    risks = oracles.risks(problem)
    least, first = oracles.first_best(risks)
    minimizers = [policy for policy, risk in risks.items() if risk <= least + 1e-12]
    assert list(dt.empirical_minimizers(problem)) == minimizers

    table, losses = oracle.moves(problem, first, ball)
    own = np.where(table < 1e-12, losses, 0).max(axis=1, keepdims=True)
    slope = ((losses - own) / np.where(table < 1e-12, np.inf, table))[
        problem.data.weights > 0
    ].max()
    margin = min((r for p, r in risks.items() if p not in minimizers), default=math.inf) - least
    radius = dt.stable_radius(problem, ball)
    expected = (margin / slope) ** (1 / ball.order) if slope > 1e-12 else math.inf
    assert radius == pytest.approx(expected, rel=1e-6)
    robust = oracle.robust_risks(problem, replace(ball, radius=0.99 * min(radius, 1)))
    assert {p for p, r in robust.items() if r <= min(robust.values()) + 1e-12} <= set(minimizers)


def test_lists_and_radii_that_are_cut_short_say_so(solved):
    problem, ball, _ = solved
    tied = problem.replace(actions=dt.ActionSet(V=np.zeros((5, 2, 2))))
    with pytest.warns(dt.DROWarning, match="more than 3 empirical minimizers"):
        assert list(dt.empirical_minimizers(tied, most=3)) == [(0, 0), (0, 1), (0, 2)]
    assert dt.stable_radius(tied) == math.inf
    with pytest.warns(dt.DROWarning, match="valid but may be too small"):
        assert dt.stable_radius(problem, ball, time_limit=0) <= dt.stable_radius(problem, ball)


def test_a_search_that_cannot_finish_still_gives_true_bounds():
    problem = dt.make_task("attention", levels=3, samples=5, layers=8).problem
    ball, start = dt.WassersteinBall(0.3), (1,) * 8
    solution = dt.solve(problem, ball, time_limit=0.6, start=start)
    assert solution.status == "time_limit"
    assert solution.lower_bound <= dt.worst_case(problem.model(start), problem.data, ball).upper
    assert dt.worst_case(solution.model, problem.data, ball).lower <= solution.value + 1e-12


def test_forgetting_attacks_changes_no_answer(solved, monkeypatch):
    problem, ball, solution = solved
    monkeypatch.setattr(game, "_MOST_KEPT", 1)
    again = dt.solve(problem, ball)
    assert (again.policy, again.value) == (solution.policy, solution.value)
