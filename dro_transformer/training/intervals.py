"""Prediction intervals by split-conformal calibration, widened so that they hold under a shift.

If the calibration samples and a new one are exchangeable, the new absolute error of an output is at
most the ``⌈(n + 1) coverage⌉``-th smallest of the ``n`` others with probability ``coverage``. A
shift of the readings moves that output by at most a proved amount, which the interval adds.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, InputError, instance_of, probability, read_only
from dro_transformer.data import Dataset, by_names, check_is_new, copy_groups
from dro_transformer.model import (
    Calibration,
    Transformer,
    network_of,
    setting_of,
    steered_by,
    trained_on,
)
from dro_transformer.robust import WassersteinBall, ground_cost, largest_moves, shift_sizes
from dro_transformer.training.solving import training_ball


def calibrate(
    model: Transformer, data: Dataset, ball: WassersteinBall | None = None
) -> Transformer:
    """Return the model with what `predict_interval` needs, which its file then holds too.

    Parameters
    ----------
    model : Transformer
    data : Dataset
        Samples that played no part in making the model: for a series, its latest windows. Rows
        that look like copies count once, and weights only say which rows count.
    ball : WassersteinBall, optional
        The intervals are to hold when every reading is off by at most its size in this ball's
        shift. For a ball in the box that size is the radius. By default the ball of training.

    Returns
    -------
    Transformer
        Its predictions are the same. If ``calibration.windows`` is true, the samples were not
        exchangeable, so that coverage is what was measured on them, and is not proved.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> task = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3)
    >>> calibrate(task.problem.model([0]), task.test[:50]).calibration.residuals.shape
    (50, 4, 1)
    """
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    data = by_names(data, model.input_names, model.target_names)
    setting_of(model).targets.check_shape(data.y)
    check_is_new(data, trained_on(model.provenance), steered_by(model.provenance))
    return calibrated(model, data, ball and instance_of(ball, "ball", WassersteinBall))


def calibrated(model: Transformer, unseen: Dataset, ball: WassersteinBall | None) -> Transformer:
    """Do `calibrate` on samples that are known to be new to the model."""
    unseen, ball = unseen[unseen.weights > 0], ball or training_ball(model)
    windows = unseen.windows or model.provenance.windows
    if not windows:
        unseen = unseen[np.unique(copy_groups(unseen), return_index=True)[1]]
    errors = abs(network_of(model).predict(unseen.x, quiet=True) - unseen.y)
    setting, widening, sizes = setting_of(model), np.zeros(errors.shape[1:]), None
    if ball is not None and ball.radius:
        widening = largest_moves(model, ball)
        if ground_cost(ball).moves_targets:
            widening = widening + ball.radius / ball.label_weight * setting.targets.scale
        in_box = setting.inputs.scale * setting.movable[: setting.input_dim]
        sizes = ball.radius * (in_box if ball.shift is None else shift_sizes(ball, model))
    residuals = read_only(np.sort(errors, axis=0))
    calibration = Calibration(residuals=residuals, widening=widening, shift=sizes, windows=windows)
    return replace(model, calibration=calibration)


def predict_interval(
    model: Transformer, x: ArrayLike, coverage: float = 0.9
) -> tuple[Floats, Floats]:
    """Return an interval around each prediction of a model that `calibrate` has prepared.

    Each interval holds its own target with probability at least `coverage`, over the calibration
    samples and the new one, also if every reading is off by up to the calibration's shift. That is
    an average over inputs, and not a promise for each input or for a whole sequence at once.

    Parameters
    ----------
    model : Transformer
    x : array_like, shape (samples, tokens, dim)
    coverage : float
        It needs at least ``coverage / (1 - coverage)`` calibration samples: 9 for 0.9.

    Returns
    -------
    low, high : ndarray, shape (samples, tokens, target_dim)

    Examples
    --------
    >>> import dro_transformer as dt
    >>> task = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3)
    >>> model = calibrate(task.problem.model([0]), task.test[:500])
    >>> low, high = predict_interval(model, task.test.x[500:], 0.9)
    >>> round(float(np.mean((low <= task.test.y[500:]) & (task.test.y[500:] <= high))), 1)
    0.9
    """
    coverage = probability(coverage, "coverage")
    if (calibration := instance_of(model, "model", Transformer).calibration) is None:
        raise InputError("This model has no calibration. Give samples it never saw to calibrate().")
    count = len(calibration.residuals)
    if (rank := max(math.ceil((count + 1) * coverage - 1e-9), 1)) > count:
        raise InputError(
            f"coverage={coverage} needs {math.ceil(coverage / (1 - coverage) - 1e-9):,} "
            f"calibration samples, and the model has {count:,}. Ask for less, or calibrate on more."
        )
    predictions, radii = model.predict(x), calibration.residuals[rank - 1] + calibration.widening
    # On a longer sequence, each further output of a causal model is the last of a window.
    radii = radii[np.minimum(np.arange(predictions.shape[1]), len(radii) - 1)]
    return predictions - radii, predictions + radii
