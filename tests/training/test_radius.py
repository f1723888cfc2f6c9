"""The radius path, and choosing a radius."""

import math

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.model import steered_by
from dro_transformer.training import best_ball

BALLS = [dt.WassersteinBall(radius, math.inf) for radius in (0.0, 0.03, 0.1, 0.2)]


@pytest.fixture(scope="module")
def task():
    return dt.make_task("fragile-feature", layers=1, samples=12, test_samples=100)


def test_the_path_equals_separate_solves_with_fewer_attacks(task):
    balls = [*BALLS, dt.WassersteinBall(0.1, order=2)]
    path, alone = dt.radius_path(task.problem, balls), [dt.solve(task.problem, b) for b in balls]
    assert [s.policy for s in path] == [s.policy for s in alone]
    assert [s.value for s in path] == pytest.approx([s.value for s in alone], abs=1e-12)
    assert [(s.radius, s.status) for s in path] == [(b.radius, "optimal") for b in balls]
    assert sum(s.attacked for s in path) < sum(s.attacked for s in alone)


def test_shifted_validation_data_chooses_a_positive_radius_and_is_recorded(task):
    choice = dt.choose_radius(task.problem, BALLS, validation=task.shifted)
    risks = [dt.risk(dt.solve(task.problem, ball).model, task.shifted) for ball in BALLS]
    np.testing.assert_allclose(choice.scores, risks)
    assert choice.solution.radius == choice.radius == BALLS[np.argmin(risks)].radius > 0
    provenance = choice.solution.model.provenance
    assert provenance.radius == "chosen"
    assert len(steered_by(provenance).samples) == len(task.shifted)


def test_cross_validation_with_one_sample_a_fold_is_leave_one_out(task):
    data = dt.Dataset(task.problem.data.x[:4], task.problem.data.y[:4], [1, 2, 3, 4])
    problem, balls = task.problem.replace(data=data), BALLS[::2]
    choice = dt.choose_radius(problem, balls, folds=4)
    rests = [problem.replace(data=data[np.arange(4) != k]) for k in range(4)]
    risks = [
        [dt.risk(dt.solve(rest, b).model, data[k]) for k, rest in enumerate(rests)] for b in balls
    ]
    np.testing.assert_allclose(choice.scores, risks @ data.weights)
    assert choice.solution.policy == dt.solve(problem, choice.ball).policy
    assert (choice.method, choice.solution.model.provenance.radius) == (
        "cross-validation",
        "chosen",
    )


def test_bad_folds_and_validation_data_are_refused(task):
    with pytest.raises(dt.InputError, match="only 12 "):
        dt.choose_radius(task.problem, BALLS, folds=13)
    with pytest.raises(dt.InputError, match="folds=1"):
        dt.choose_radius(task.problem, BALLS, folds=1)
    with pytest.raises(dt.InputError, match="x has shape"):
        dt.choose_radius(task.problem, BALLS, validation=dt.Dataset([[[0.0]]], [[[0.0]]]))


def test_risks_that_differ_by_round_off_tie_and_the_smallest_radius_wins(task):
    risks = np.array([0.4, 0.3, 0.1 + 0.2, 0.3 + 1e-6])
    assert risks[1] < risks[2]
    assert best_ball(task.problem, BALLS[::-1], risks) == 2
