"""Wasserstein distances, through POT."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, InputError, real_number, require_memory
from dro_transformer.measures.measure import Measure

_CRUMB = 2.0**-52  # of mass, for each atom
_AIM, _ENOUGH = 1e-12, 1e-6  # relative gaps between a plan and its duals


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

    Returns
    -------
    float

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
    """Return the least cost of moving `source` to `target`, for finite, nonnegative costs.

    POT resolves costs only to a share of the largest, and reports success all the same. So its plan
    counts only once its duals confirm it, and costs too large to be of use are capped.
    """
    import ot

    rows, columns = source > 0, target > 0
    source, target, cost = source[rows], target[columns], cost[np.ix_(rows, columns)]
    target, size = target * (source.sum() / target.sum()), len(source) + len(target)
    cap = float(cost.max())
    while cap > 0:
        capped = np.minimum(cost, cap) / cap
        plan, log = ot.emd(source, target, capped, numItermax=10**9, log=True)
        if log["result_code"] != 1:  # POT only warns, and gives a cost that bounds nothing
            raise RuntimeError(f"POT could not solve a transport problem: {log['warning']}")
        i, j = np.nonzero(plan)
        # Sums of masses leave crumbs, which a huge cost would magnify.
        real = plan[i, j] > np.minimum(_CRUMB * size, 1e-6 * np.minimum(source[i], target[j]))
        used = cost[i[real], j[real]]
        value = float(plan[i[real], j[real]] @ used)
        proved = cap * (source @ log["u"] + target @ (capped - log["u"][:, None]).min(axis=0))
        # No cycle through an edge that costs more than all of a plan's can improve the plan.
        needed = size * float(used.max())
        if abs(value - proved) <= (_AIM if needed < cap / 2 else _ENOUGH) * value:
            return value
        if not needed < cap / 2:
            raise InputError(
                f"Moves whose costs reach {cap:.3g} dwarf the least total, about {value:.3g}, so "
                "that it cannot be computed. Leave out far samples of tiny weight."
            )
        cap = needed
    return 0.0
