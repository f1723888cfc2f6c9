"""Small work compiles nothing, and no result depends on what has been compiled."""

import math
import subprocess
import sys

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer._support import Options
from dro_transformer._support.compiler import jit
from dro_transformer.control import empirical_law
from dro_transformer.robust.adversaries import plain
from dro_transformer.search import Run, planting, search

SMALL = """
import sys
import dro_transformer as dt

task = dt.make_task("fragile-feature", layers=1, samples=8)
print(dt.compare(task.problem, task.balls[:1], task.test_sets).results[1].solution.status)
print("numba" in sys.modules)
"""


def test_a_small_comparison_never_loads_the_compiler():
    done = subprocess.run([sys.executable, "-c", SMALL], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["optimal", "False"]


@pytest.mark.parametrize("gap", [0.0, 0.05])
def test_earlier_searches_change_neither_the_outcome_nor_the_work(gap, monkeypatch):
    problem, seen = dt.make_task("attention", actions=30).problem, set()
    for spent in (0.0, math.inf):
        monkeypatch.setattr(planting, "_spent", spent)
        run = Run(Options(gap=gap))
        found = search(problem, [empirical_law(problem)], run)
        seen.add((found.policy, found.value, found.lower_bound, found.status, run.work))
    assert len(seen) == 1


def test_many_small_searches_earn_the_kernels(monkeypatch):
    monkeypatch.setattr(planting, "_spent", 0.0)
    problem, options = dt.make_task("attention").problem, Options()
    tree = planting.plant(problem, [empirical_law(problem)], options)
    devices = [planting.hastened(tree, options).device for _ in range(100)]
    assert (devices[0], devices[-1]) == ("numpy", None)


@pytest.mark.parametrize("seed", range(12))
def test_the_plain_attack_equals_the_compiled_one(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-1, 1, (2, 6, 2, 2))
    x[0] = 0.25  # on the edge of a cell
    problem = dt.Problem(
        dt.Dataset(x[..., : 1 + (seed % 3 > 0)], y[..., :1], rng.integers(1, 4, 6)),
        dt.ActionSet.sample(1, 2, rng=rng, scale=1.5),
        grid=dt.Grid(levels=[5, 7]),
        position=seed % 3 == 0,
        causal=seed > 8,
    )
    support, model = ["sequences", "continuous"][seed % 2], problem.model([0, 0])
    shape = {"label_weight": math.inf, "order": 1 + seed // 2 % 2, "support": support}
    balls = [dt.WassersteinBall(radius, **shape) for radius in (0.0, 0.02, 0.3, 5.0)]
    found = [dt.worst_case(model, problem.data, ball) for ball in balls]
    monkeypatch.setattr(plain, "_MOST_INPUTS", 0)
    for ball, own in zip(balls, found, strict=True):
        assert (
            own.lower == own.upper == pytest.approx(dt.worst_case(model, problem.data, ball).lower)
        )


def test_a_cache_that_cannot_be_written_is_reported_once(monkeypatch):
    def refusing(function, cache=False, **_):
        if cache:
            raise RuntimeError("no locator available")
        return function

    monkeypatch.setattr(jit.numba, "njit", refusing)
    jit._warn_of_no_cache.cache_clear()
    with pytest.warns(dt.DROWarning, match="NUMBA_CACHE_DIR") as caught:
        assert [jit.kernel(lambda: 1)(), jit.inner(lambda: 2)()] == [1, 2]
    assert len(caught) == 1
