"""The simple models that a Transformer must beat.

A baseline is a function of a problem, a ball and a budget. It returns a model, or None where it
does not apply. Listed in `BASELINES`, it gets a row with a worst case, and may be recommended.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dro_transformer._support import Budget
from dro_transformer.control import Problem
from dro_transformer.data import naive_forecast
from dro_transformer.model import Transformer
from dro_transformer.robust import MAX_READINGS, WassersteinBall, best_linear, linear_model


def _mean(problem: Problem, *_: object) -> Transformer:
    """Predict the mean target at each position, whatever the input."""
    data = problem.data
    mean = np.tensordot(data.weights, data.y, axes=1).ravel()
    return linear_model(problem, np.zeros((mean.size, data.x[0].size)), mean)


def _least_squares(problem: Problem, _: WassersteinBall, budget: Budget) -> Transformer:
    """Fit an affine map from all inputs or, in a causal problem, from those up to each token."""
    return best_linear(problem, replace(WassersteinBall.from_shift(1.0), radius=0.0), budget).model


def _repeat(problem: Problem, *_: object, seasonal: bool) -> Transformer | None:
    """Forecast a series by its last value, or by its value a whole number of seasons earlier."""
    slopes = naive_forecast(problem.data, causal=problem.causal, seasonal=seasonal)
    return None if slopes is None else linear_model(problem, slopes, np.zeros(len(slopes)))


def _robust_linear(problem: Problem, ball: WassersteinBall, budget: Budget) -> Transformer | None:
    """Fit the affine map of least worst-case error under a shift."""
    return best_linear(problem, ball, budget).model if ball.shift and ball.radius else None


BASELINES: dict[str, Callable[[Problem, WassersteinBall, Budget], Transformer | None]] = {
    "mean": _mean,
    "least squares": _least_squares,
    "last value": partial(_repeat, seasonal=False),
    "seasonal repeat": partial(_repeat, seasonal=True),
    "robust linear": _robust_linear,
}


def fit_baselines(
    problem: Problem, ball: WassersteinBall, budget: Budget
) -> dict[str, Transformer]:
    """Return the baselines that apply to a problem, by name."""
    if max(problem.data.x[0].size, problem.data.y[0].size) > MAX_READINGS:
        return {}
    models = {name: fit(problem, ball, budget) for name, fit in BASELINES.items()}
    return {name: model for name, model in models.items() if model is not None}
