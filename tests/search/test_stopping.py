"""A search that ends early leaves a usable model and true bounds."""

import math
from itertools import pairwise

import pytest

import dro_transformer as dt
from dro_transformer.search import exact


@pytest.fixture(scope="module")
def optimum():
    return dt.solve(dt.make_task("attention", layers=4, actions=40).problem, time_limit=math.inf)


@pytest.fixture
def eager(monkeypatch):
    """Make a small search behave as a large one does."""
    monkeypatch.setattr(exact, "_TRIAL_WORK", 1e4)
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)


def assert_true_bounds(solution, optimum):
    assert 0 <= solution.lower_bound <= optimum.value <= solution.value + 1e-12
    assert solution.value == pytest.approx(dt.risk(solution.model, solution.problem.data))


def test_no_time_at_all_still_gives_a_model(optimum):
    solution = dt.solve(optimum.problem, time_limit=0)
    assert solution.status == "time_limit"
    assert_true_bounds(solution, optimum)


def test_the_start_is_never_lost(optimum):
    assert dt.solve(optimum.problem, time_limit=0, start=optimum.policy).policy == optimum.policy


def test_ctrl_c_raises_with_the_best_model_so_far(optimum, eager):
    def press(progress):
        if progress.fraction > 0.2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        dt.solve(optimum.problem, progress=press)
    assert caught.value.solution.status == "interrupted"
    assert_true_bounds(caught.value.solution, optimum)


@pytest.mark.parametrize("gap", [1e-3, 0.03, 10.0])
def test_a_chosen_gap_is_met(optimum, gap, eager):
    solution = dt.solve(optimum.problem, gap=gap)
    assert solution.gap <= gap
    assert solution.status == "gap_reached" or solution.policy == optimum.policy
    assert_true_bounds(solution, optimum)


def test_the_lower_bound_rises_and_stays_valid(optimum, eager, monkeypatch):
    monkeypatch.setattr(exact, "_SIDE_SHARE", 5.0)
    reports = []
    solution = dt.solve(optimum.problem, progress=reports.append)
    assert solution.policy == optimum.policy
    assert all(a.lower <= b.lower and a.upper >= b.upper for a, b in pairwise(reports))
    assert 0 < reports[-1].lower <= optimum.value


def test_the_work_limit_gives_one_result_for_any_number_of_threads(optimum, eager, monkeypatch):
    monkeypatch.setattr("dro_transformer._support.budget.WORK_LIMIT", 10**6)
    results = set()
    for threads in (1, 2, 5):
        with pytest.warns(dt.DROWarning, match="default amount of work|would take"):
            solution = dt.solve(optimum.problem, threads=threads)
        assert_true_bounds(solution, optimum)
        results.add((solution.status, solution.policy, solution.lower_bound))
    assert [status for status, *_ in results] == ["work_limit"]


def test_a_hopeless_search_says_so_with_an_estimate(eager, monkeypatch):
    monkeypatch.setattr(exact, "WORK_LIMIT", 10**7)
    problem = dt.make_task("attention", layers=12).problem
    with pytest.warns(dt.DROWarning) as caught:
        assert dt.solve(problem).status == "work_limit"
    assert "1e24 policies would take about" in str(caught[0].message)


def test_the_dry_run_tells_a_short_search_from_an_endless_one():
    short, endless = (dt.estimate(dt.make_task("attention", layers=t).problem) for t in (1, 12))
    assert (short.policies, endless.policies) == (100, 100**12)
    assert "years" in str(endless)
