"""Wasserstein distances, through POT."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, InputError, real_number, require_memory
from dro_transformer.measures.measure import Measure


def wasserstein(
    first: ArrayLike | Measure, second: ArrayLike | Measure, *, position_weight: float | None = None
) -> float:
    """Return ``W_λ``, the 2-Wasserstein distance for the cost ``|x - x'|² + λ |p - p'|²``.

    Parameters
    ----------
    first, second : array_like of shape (tokens, dim), or Measure
        A sequence stands for the measure that it lifts to.
    position_weight : float, optional
        ``λ``. Zero compares sets of tokens. The default is large enough that no token changes
        position, and needs the same mass at each position on both sides.

    Examples
    --------
    >>> wasserstein([[0.0], [1.0]], [[1.0], [0.0]])
    1.0
    >>> wasserstein([[0.0], [1.0]], [[1.0], [0.0]], position_weight=0.0)
    0.0
    """
    mu, nu = (m if isinstance(m, Measure) else Measure.from_sequence(m) for m in (first, second))
    if mu.points.shape[1] != nu.points.shape[1]:
        raise InputError(
            f"Tokens of {mu.points.shape[1]} and of {nu.points.shape[1]} coordinates cannot be "
            "compared. Give both the same dim."
        )
    size = 8 * len(mu.points) * nu.points.size
    require_memory(size, "The table of distances between tokens", "Use fewer tokens.")
    # Differences are taken first: `ot.dist` expands the square, which cancels.
    cost = ((mu.points[:, None] - nu.points) ** 2).sum(axis=-1)
    travel = (mu.positions[:, None] - nu.positions) ** 2
    if position_weight is not None:
        weight = real_number(position_weight, "position_weight")
        return math.sqrt(transport_cost(mu.masses, nu.masses, cost + weight * travel))
    total = 0.0
    for position in np.union1d(mu.positions, nu.positions):
        here, there = mu.positions == position, nu.positions == position
        if not math.isclose(mu.masses[here].sum(), nu.masses[there].sum(), rel_tol=1e-9):
            raise InputError(
                f"The two sides have different masses at position {position:g}, so tokens must "
                "change position. Give a position_weight."
            )
        total += transport_cost(mu.masses[here], nu.masses[there], cost[np.ix_(here, there)])
    return math.sqrt(total)


def transport_cost(source: Floats, target: Floats, cost: Floats) -> float:
    """Return the least cost of moving `source` to `target`, for finite, nonnegative costs."""
    import ot

    source, target = np.maximum(source, 0.0), np.maximum(target, 0.0)
    cost = np.ascontiguousarray(cost, dtype=np.float64)
    value, log = ot.emd2(source, target, cost, numItermax=10**9, log=True)
    # POT reports failure with only a warning, and with a cost that bounds nothing.
    if log["result_code"] != 1:
        raise RuntimeError(f"POT could not solve a transport problem: {log['warning']}")
    return max(float(value), 0.0)
