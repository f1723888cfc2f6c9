"""L-BFGS for objectives that are infinite outside their domain.

SciPy's line searches interpolate between trial values, and give up at an infinite one. The
objectives here are infinite wherever a matrix is not positive definite, so this one backtracks.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from dro_transformer._support.arrays import Floats

# From a point to the value and the gradient there, which is ignored if the value is infinite.
Objective = Callable[[Floats], tuple[float, Floats]]

_MEMORY = 20
_BACKTRACKS = 20
_ARMIJO = 1e-4


def lbfgs(objective: Objective, point: Floats) -> Iterator[tuple[Floats, float]]:
    """Yield the start and then ever lower points, each with its value, until no step descends.

    No step changes a coordinate by more than 1, so the coordinates should be of that size.
    """
    value, gradient = objective(point)
    yield point, value
    history: deque[tuple[Floats, Floats, float]] = deque(maxlen=_MEMORY)
    while np.isfinite(value) and gradient.any():
        step = -_inverse_hessian_times(gradient, history)
        step /= max(abs(step).max(), 1.0)
        for _ in range(_BACKTRACKS):
            new_value, new_gradient = objective(point + step)
            if new_value < value + _ARMIJO * (gradient @ step):
                break
            step *= 0.3
        else:
            if not history:
                return
            history.clear()
            continue
        change = new_gradient - gradient
        if (curvature := float(step @ change)) > 0:
            history.append((step, change, curvature))
        point, value, gradient = point + step, new_value, new_gradient
        yield point, value


def _inverse_hessian_times(
    gradient: Floats, history: deque[tuple[Floats, Floats, float]]
) -> Floats:
    """Apply the two-loop recursion. With no history, scale the gradient to a short step."""
    if not history:
        return np.asarray(0.1 * gradient / abs(gradient).max())
    direction, weights = gradient.copy(), []
    for step, change, curvature in reversed(history):
        weights.append(step @ direction / curvature)
        direction -= weights[-1] * change
    _, change, curvature = history[-1]
    direction *= curvature / (change @ change)
    for step, change, curvature in history:
        direction += (weights.pop() - change @ direction / curvature) * step
    return direction
