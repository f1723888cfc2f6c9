"""Small work compiles nothing, a time limit holds while compiling, and results do not differ."""

import subprocess
import sys

import pytest

import dro_transformer as dt
from dro_transformer._support import Budget, OutOfTime
from dro_transformer.control import empirical_law
from dro_transformer.search import kernels, search

SMALL = """
import sys
import dro_transformer as dt

task = dt.make_task("fragile-feature", layers=1, samples=8)
print(dt.solve(task.problem, task.balls[0]).status, "numba" in sys.modules)
"""


def never_compiled(*_):
    raise OutOfTime


def test_a_small_robust_run_never_loads_the_compiler():
    done = subprocess.run([sys.executable, "-c", SMALL], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["optimal", "False"]


@pytest.mark.parametrize("gap", [0.0, 0.05])
def test_having_the_kernels_changes_neither_the_outcome_nor_the_work(gap, monkeypatch):
    dt.solve(dt.make_task("attention", actions=300).problem)
    problem, seen = dt.make_task("attention", actions=30).problem, set()
    for bound_last in (kernels.bound_last, never_compiled):
        monkeypatch.setattr(kernels, "bound_last", bound_last)
        found = search(problem, [empirical_law(problem)], budget := Budget(gap=gap))
        seen.add((found.policy, found.value, found.lower_bound, found.status, budget.work))
    assert len(seen) == 1


def test_a_timed_search_finds_a_policy_without_its_kernels(monkeypatch):
    problem = dt.make_task("attention", layers=6).problem
    monkeypatch.setattr(kernels, "bound_last", never_compiled)
    solution = dt.solve(problem, time_limit=0.3)
    assert solution.status == "time_limit"
    assert solution.value == pytest.approx(dt.risk(solution.model, problem.data))
    assert solution.lower_bound <= solution.value < dt.risk(problem.model([0] * 6), problem.data)
