"""What a search proves before it has looked at every policy."""

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.control import empirical_law
from dro_transformer.model import setting_of
from dro_transformer.search import exact, search
from dro_transformer.search.objective import Objective


def test_equal_inputs_with_other_targets_bound_a_search_that_has_no_time():
    # Both pairs are best served by 0, the level nearest to their means, 0 and -0.025.
    x, y = np.reshape([[0.3, 0.3, -0.6, -0.6], [0.5, -0.5, 0.2, -0.1]], (2, 4, 1, 1))
    problem = dt.Problem(dt.Dataset(x, y, [1, 1, 1, 3]), dt.ActionSet.sample(50, 1, rng=0), 6)
    expected = (0.25 + 0.25 + 0.04 + 3 * 0.01) / 6
    assert dt.solve(problem, time_limit=0).lower_bound == pytest.approx(expected)


def test_targets_off_the_grid_bound_the_risk_by_their_rounding():
    problem = dt.make_task("attention", layers=6).problem
    y, law = problem.data.y, setting_of(problem).to_box(problem.data)
    expected = ((y - problem.grid.quantize(y)) ** 2).sum(axis=2).mean()
    assert search(problem, [law], Budget(time_limit=0)).lower_bound == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(20))
def test_the_floor_is_below_every_policy(seed):
    problem = oracles.random_problem(seed, whole=True)
    data = problem.data
    problem = problem.replace(data=dt.Dataset(data.x[np.arange(len(data)) // 3], data.y))
    floor = Objective(setting_of(problem), [empirical_law(problem)]).lower_bound()
    assert floor <= oracles.brute_force(problem)[0]


def test_subsets_of_the_samples_add_up_to_a_rising_bound(monkeypatch):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 4, 3, 1))
    problem = dt.Problem(dt.Dataset(x, y), dt.ActionSet.sample(6, 1, rng=0), 5)
    states = []
    monkeypatch.setattr(exact._Search, "_overrun", lambda self: states.append(self) or 5.0)
    monkeypatch.setattr(exact, "_TRIAL_WORK", 0)
    monkeypatch.setattr(
        exact._Search,
        "_next_source",
        lambda self: self.sweep if self._overrun() and self.subsets.exhausted else self.subsets,
    )
    optimum, subsets = dt.solve(problem).value, states[0].subsets
    alone = [dt.bellman(problem.replace(data=problem.data[[k]])).value / 4 for k in range(4)]
    assert sorted(subsets.proved[:4]) == pytest.approx(sorted(alone), abs=1e-10)
    assert subsets.lower == pytest.approx(sum(subsets.proved[4:]))
    assert 0 < sum(alone) < subsets.lower <= optimum
