"""Certified training, judged through `predict` and by the robust linear model."""

import math

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust import is_linear
from dro_transformer.training import train_certified

BALL = dt.WassersteinBall.from_shift(2.0)


def plant(curve, seed=0, count=80, tokens=3):
    """A delayed, curved response, in units far from those of the box."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, tokens, 1))
    y = curve(x + 0.5 * np.concatenate([x[:, :1], x[:, :-1]], axis=1))
    data = dt.Dataset(300 + 40 * x, 0.01 * (y + 0.02 * rng.normal(size=y.shape)))
    scaling = dt.Scaling.fit(data, margin=0.25)
    return dt.Problem(data, dt.ActionSet(V=[[[0.0]]]), 1, scaling=scaling, causal=True)


def train(problem, ball=BALL, **options):
    return train_certified(problem, ball, **{"effort": 0.3, "budget": Budget()} | options)


def rmse(model, data, offset=0.0):
    return math.sqrt(((model.predict(data.x + offset) - data.y) ** 2).mean())


@pytest.fixture(scope="module")
def curved():
    return dt.refine(plant(abs), BALL, effort=0.3)


def test_a_curved_plant_gets_a_transformer_with_a_tight_proof(curved):
    data, linear = curved.problem.data, dt.robust_linear(plant(abs), BALL)
    assert curved.value < 0.3 * linear.value
    assert curved.own_lower_bound <= curved.value <= 1.2 * curved.own_lower_bound
    assert rmse(curved.model, plant(abs, 1).data) < 0.5 * rmse(linear.model, plant(abs, 1).data)
    worst = dt.worst_case(curved.model, data, BALL)
    assert worst.upper == pytest.approx(curved.value)
    assert rmse(curved.model, worst.law) == pytest.approx(worst.rmse_lower[0])
    noise = np.random.default_rng(0).choice([-2.0, 2.0], data.x.shape)
    assert all(rmse(curved.model, data, move) <= worst.rmse_upper[0] for move in (2, -2, noise))


def test_the_saved_model_has_the_same_proof(curved, tmp_path):
    curved.model.save(tmp_path / "model.npz")
    loaded = dt.Transformer.load(tmp_path / "model.npz")
    assert dt.worst_case(loaded, curved.problem.data, BALL).upper == pytest.approx(curved.value)


def test_a_start_is_fitted_further_in_another_scaling(curved):
    other = plant(abs, 2)
    refitted = train(other, start=curved.model, effort=0.01)
    assert rmse(refitted.model, other.data) < 1.1 * rmse(curved.model, other.data)


def test_a_linear_plant_gets_the_linear_model_and_a_note():
    problem = plant(lambda state: state)
    solution = train(problem)
    assert is_linear(solution.model)
    assert solution.value == dt.robust_linear(problem, BALL).value
    assert "linear model" in solution.model.provenance.training.note


def test_validation_data_can_veto_the_transformer():
    opposite = plant(lambda state: 1.2 - abs(state), 1).data
    assert is_linear(train(plant(abs), validation=opposite).model)


def test_a_large_shift_gives_no_worse_than_a_constant():
    problem = plant(abs)
    solution = train(problem, dt.WassersteinBall.from_shift(400.0), effort=0.05)
    scale = (problem.scaling.target_high - problem.scaling.target_low) / 2
    assert solution.value * scale**2 <= problem.data.y.var(axis=0).mean() * (1 + 1e-9)


def test_more_effort_keeps_the_first_round(monkeypatch):
    for name in ("_FIRST_STEPS", "_STEPS", "_REFIT_STEPS"):  # shorter rounds
        monkeypatch.setattr(f"dro_transformer.refinement.certified.{name}", 20)
    problem = plant(abs, count=30, tokens=1)
    once, twice = (train(problem, effort=effort) for effort in (1, 2))
    assert twice.value <= once.value
    assert not is_linear(once.model)


def test_no_time_gives_a_true_linear_answer():
    solution = train(plant(abs), budget=Budget(time_limit=0))
    assert solution.status == "time_limit"
    worst = dt.worst_case(solution.model, solution.problem.data, BALL)
    assert worst.lower == pytest.approx(solution.value)


def test_the_linear_model_as_a_start_does_not_hold_training_back():
    problem = plant(abs)
    start = dt.refine(problem, BALL, time_limit=0).model
    assert is_linear(start)
    assert not is_linear(dt.refine(problem, BALL, effort=0.1, start=start).model)


def test_a_proof_that_the_clock_cuts_short_says_so(curved):
    worst = dt.worst_case(curved.model, curved.problem.data, BALL, time_limit=0)
    assert worst.upper > curved.value
    assert worst.status == "time_limit"


def test_an_interrupted_proof_keeps_true_bounds(curved):
    def interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(dt.AttackInterrupted) as stop:
        dt.worst_case(curved.model, curved.problem.data, BALL, progress=interrupt)
    (worst,) = stop.value.worst_cases
    assert worst.status == "interrupted"
    assert worst.lower <= curved.value
    assert curved.own_lower_bound <= worst.upper < math.inf
