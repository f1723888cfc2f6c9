"""Affine models under a 2-Wasserstein ball: the exact worst case, and the model that minimizes it.

The units here are those in which the ball is ``Σ_k w_k |δ_k|² ≤ 1`` and the loss of a sample with
the residual ``r`` is ``|r + G δ|²``. With the singular values ``σ_j`` of the gain ``G``, and the
residuals' mean squares ``e_j`` along its left singular vectors, duality gives

    worst case = min over λ > σ_max² of  λ + Σ_j e_j λ / (λ - σ_j²)

This is convex in the model. For one output its minimizer is square-root ridge regression.
"""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq

from dro_transformer._support import Bools, Budget, Floats, lbfgs

_SMOOTHINGS = (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13)  # relative to the worst case
_STEPS = 400  # for each smoothing
_FLOPS = 4e10  # for all steps together, which only hundreds of outputs reach
_JITTER = 1e-12  # the share of the budget that goes to noise, in the law of the lower bound
_RIDGE = 1e-7  # keeps the factor of collinear inputs invertible
_LEAST_MULTIPLIER = 1e-120  # so that the square of a margin does not underflow
TOLERANCE = 1e-6  # a relative gap this small counts as optimal


class AffineWorstCase(NamedTuple):
    """The dual bound, its multiplier ``λ``, and the move of each sample that attains it."""

    upper: float
    multiplier: float
    moves: Floats


def affine_worst_case(gain: Floats, residuals: Floats, weights: Floats) -> AffineWorstCase:
    """Maximize ``Σ_k w_k |r_k + G δ_k|²`` over the ball. `residuals` has a row for each sample."""
    risk = float(weights @ (residuals**2).sum(axis=1))
    if not gain.any():
        return AffineWorstCase(risk, 0.0, np.zeros((len(residuals), gain.shape[1])))
    left, singular, right = np.linalg.svd(gain, full_matrices=False)
    along = residuals @ left
    energies = weights @ along**2
    multiplier, margins = _best_multiplier(singular**2, energies)
    moves = along * singular / margins
    # If the residuals have no part along the steepest direction, the rest of the budget goes there.
    if (rest := 1 - weights @ (moves**2).sum(axis=1)) > 0:
        moves[:, 0] = np.copysign(np.sqrt(moves[:, 0] ** 2 + rest), moves[:, 0])
    upper = multiplier + risk + energies @ (singular**2 / margins)
    return AffineWorstCase(float(upper), multiplier, moves @ right)


def _best_multiplier(squares: Floats, energies: Floats) -> tuple[float, Floats]:
    """Return the ``λ`` at which the best responses spend the budget, and each ``λ - σ_j²``."""
    top = max(float(squares.max()), _LEAST_MULTIPLIER)
    gaps, pulls = top - squares, energies * squares
    low, high = np.log(1e-13 * top), np.log(2 * np.sqrt(pulls.sum()) + top)

    def overspent(log_margin: float) -> float:
        return float((pulls / (np.exp(log_margin) + gaps) ** 2).sum() - 1)

    margin = np.exp(brentq(overspent, low, high, xtol=1e-13) if overspent(low) > 0 else low)
    return float(top + margin), margin + gaps


class AffineFit(NamedTuple):
    """The model ``B x + c``, and a value that no affine model's worst case is below."""

    B: Floats
    c: Floats
    lower_bound: float


def fit_affine(
    x: Floats, y: Floats, weights: Floats, units: Floats, allowed: Bools, budget: Budget
) -> AffineFit:
    """Minimize the worst case over the affine models whose ``B`` is 0 outside `allowed`.

    `x` and `y` have a row for each sample, and a move ``δ`` changes `x` by ``units * δ``. Each row
    of `allowed` must be true up to some column and false from there, as under a causal mask.

    The objective has kinks, so L-BFGS runs on ever less smoothed versions. Each gives a law in the
    ball, and the least-squares error on that law is the lower bound.
    """
    B, y_mean = np.zeros(allowed.shape), weights @ y
    varying = np.ptp(x[weights > 0], axis=0) > 0
    x_mean, root = weights @ x, np.sqrt(weights)[:, None]
    inputs, targets = root * (x - x_mean)[:, varying], root * (y - y_mean)
    size = float(np.linalg.norm(targets))
    if not (size and varying.any()):
        return AffineFit(B, y_mean, size**2)
    peak = abs(inputs).max(axis=0)
    spread = peak * np.linalg.norm(inputs / peak, axis=0)
    rows = _triangular(np.hstack([inputs / spread, targets / size]))
    count = len(spread)
    moments = _Moments(
        rows[:, :count], rows[:, count:], units[varying] / spread, allowed[:, varying]
    )
    slopes, lower = _minimize(moments, budget)
    B[:, varying] = slopes * size / spread
    return AffineFit(B, y_mean - B @ x_mean, lower * size**2)


def whitening(x: Floats, units: Floats, outputs: int) -> Floats:
    """Return the lower triangular ``L⁻¹``, where ``L Lᵀ`` is about the moved inputs' covariance.

    `x` holds centred, weighted samples. Descent on ``Z``, with ``B = Z L⁻¹``, is well conditioned,
    and a block triangular ``Z`` gives a block triangular ``B``.
    """
    noise = np.diag(units / np.sqrt(min(outputs, len(units))) + _RIDGE)
    upper = _triangular(np.vstack([x, noise]))
    return np.asarray(solve_triangular(upper, np.eye(len(units))).T)


class _Moments(NamedTuple):
    """Rows with the second moments of the standardized data, and the arguments of `fit_affine`."""

    x: Floats
    y: Floats
    units: Floats
    allowed: Bools


def _minimize(data: _Moments, budget: Budget) -> tuple[Floats, float]:
    """Return the best ``B`` found for standardized data, and the lower bound on all others."""
    outputs, inputs = data.allowed.shape
    if not data.units.any():
        B, ends = np.zeros((outputs, inputs)), data.allowed.sum(axis=1)
        for end in np.unique(ends[ends > 0]):
            rows = ends == end
            B[rows, :end] = np.linalg.lstsq(data.x[:, :end], data.y[:, rows], 1e-10)[0].T
        return B, _least_squares_error(data.x, data.y, data.allowed, data.units)
    whiten = whitening(data.x, data.units, outputs)

    def slopes(point: Floats) -> Floats:
        return (point.reshape(outputs, inputs) * data.allowed) @ whiten

    def objective(smoothing: float, point: Floats) -> tuple[float, Floats]:
        value, gradient, _ = _smoothed_worst_case(data, slopes(point), smoothing)
        return value, ((gradient @ whiten.T) * data.allowed).ravel()

    point = (data.y.T @ data.x @ whiten.T).ravel()  # ridge regression
    best, upper, lower = np.zeros((outputs, inputs)), 1.0, 0.0  # the constant model
    flops = 10 * outputs * (outputs + inputs) ** 2
    steps = int(np.clip(_FLOPS / flops / 4, 10, _STEPS))
    for smoothing in _SMOOTHINGS:
        smoothed = partial(objective, smoothing * upper)
        for reached, _ in islice(lbfgs(smoothed, point), steps):
            point = reached
            if budget.seconds_left <= 0:
                break
        B = slopes(point)
        law = _smoothed_worst_case(data, B, smoothing * upper)[2]
        lower = max(lower, _least_squares_error(*law, data.allowed, data.units))
        value = affine_worst_case(B * data.units, data.x @ B.T - data.y, np.ones(len(data.x))).upper
        if value < upper:
            best, upper = B, value
        if upper - lower <= TOLERANCE / 10 * upper:
            break
    return best, lower


def _smoothed_worst_case(
    data: _Moments, B: Floats, smoothing: float
) -> tuple[float, Floats, tuple[Floats, Floats]]:
    """Return a smooth upper bound on the worst case, its gradient, and the moments of its law.

    The residuals get independent noise, and the squared singular values are raised a little. The
    law moves the inputs by the best response to the noisy residuals, and keeps the true targets.
    """
    outputs, gain = len(B), B * data.units
    squares, basis = np.linalg.eigh(gain @ gain.T)
    noise = np.sqrt(smoothing / outputs) * np.eye(outputs)
    residuals = np.vstack([(data.x @ B.T - data.y) @ basis, noise])
    energies = (residuals**2).sum(axis=0)
    multiplier, margins = _best_multiplier(np.maximum(squares, 0) + smoothing**2, energies)
    responses = (residuals / margins) @ basis.T
    moves = responses @ gain
    moves /= max(float(np.linalg.norm(moves)), 1.0) * (1 + _JITTER)
    x = np.vstack([data.x, np.zeros((outputs, B.shape[1]))]) + moves * data.units
    y = np.vstack([data.y, np.zeros((outputs, outputs))])
    value = multiplier * (1 + (energies / margins).sum())
    return float(value), 2 * multiplier * responses.T @ x, (x, y)


def _least_squares_error(x: Floats, y: Floats, allowed: Bools, units: Floats) -> float:
    """Bound from below the least ``|x Bᵀ - y|²``, once the inputs get faint independent noise.

    The bound is exact if the columns are independent, which the noise ensures for those that move.
    """
    noise = np.diag(units * np.sqrt(_JITTER / len(units)))
    law = np.block([[x, y], [noise, np.zeros((len(units), y.shape[1]))]])
    rotated = _triangular(law)[:, x.shape[1] :]
    unexplained = np.arange(len(rotated))[:, None] >= allowed.sum(axis=1)
    return float((rotated[unexplained] ** 2).sum())


def _triangular(rows: Floats) -> Floats:
    """Return the factor ``R`` of a QR decomposition, which has the rows' second moments."""
    return np.asarray(np.linalg.qr(rows, mode="r"))
