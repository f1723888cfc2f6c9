"""Column generation: a linear program gives mass to the known meetings, and prices new ones."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dro_transformer._support import Floats
from dro_transformer.robust.floor.ground import Ground
from dro_transformer.robust.floor.meetings import (
    Climb,
    Meetings,
    Prices,
    alone,
    appraise,
    joined,
    starts,
)
from dro_transformer.search import Run

# At effort 1.
_ROUNDS = 40
_PATIENCE = 3  # rounds, which together must add `_PROGRESS` of the value
_PROGRESS = 2e-3

_STARTS = 256
_MOST_ENTRIES = 2**15  # of the starts' rows
_LEAST_BUDGET = (
    1e-6  # a smaller one is left to the scaling of the law, beyond the solver's tolerance
)


class Allocation(NamedTuple):
    """Meetings with their masses. Up to the solver's tolerance, these are within the budget."""

    meetings: Meetings
    masses: Floats
    price: float  # of a unit of the budget


def best_meetings(
    ground: Ground,
    weights: Floats,
    budget: float,
    effort: float,
    rng: np.random.Generator,
    run: Run,
) -> Allocation:
    """Return the best allocation found before progress or time ends."""
    homes = alone(ground, np.searchsorted(ground.owner, np.arange(ground.samples)))
    at_home = appraise(ground, homes)[0]
    width = ground.x.shape[1] + ground.y.shape[1]
    count = min(_STARTS, 64 + 2 * ground.samples, max(_MOST_ENTRIES // width, 32))
    budget, prices = max(budget, _LEAST_BUDGET), Prices(at_home, 0.0)
    known = homes.take(np.arange(0))
    found, values = Allocation(known, np.empty(0), 0.0), [0.0]
    patience = math.ceil(_PATIENCE * math.sqrt(effort))
    for _ in range(math.ceil(_ROUNDS * effort)):
        if run.seconds_left <= 0:
            break
        seeds = found.meetings if len(found.masses) else homes
        new, profits = Climb(ground, starts(ground, seeds, count, rng), prices, rng).run()
        known = joined([known, new.take(np.flatnonzero(profits > 1e-12))])
        worth, costs = appraise(ground, known)
        uses = _uses(ground, known)
        worth -= at_home @ uses
        solved = _allocate(uses, worth, costs, weights, budget)
        if solved is None:
            break
        masses, rents, price = solved
        found = Allocation(known.take(np.flatnonzero(masses > 0)), masses[masses > 0], price)
        prices = Prices(at_home + rents, price)
        values.append(float(worth @ masses))
        if len(values) > patience + 1 and values[-1] <= values[-1 - patience] * (
            1 + _PROGRESS / effort**2
        ):
            break
        losses = np.where(masses > 0, -np.inf, rents @ uses + price * costs - worth)
        known = known.take(np.argsort(losses, kind="stable")[: 2 * ground.samples + count])
    return found


def _uses(ground: Ground, meetings: Meetings) -> sparse.csc_array:
    """Return the share of each sample in each meeting."""
    column, seat = np.nonzero(meetings.shares)
    places = ground.owner[meetings.views[column, seat]], column
    shape = ground.samples, len(meetings.point)
    return sparse.csc_array((meetings.shares[column, seat], places), shape=shape)


def _allocate(
    uses: sparse.csc_array,
    worth: Floats,
    costs: Floats,
    weights: Floats,
    budget: float,
) -> tuple[Floats, Floats, float] | None:
    """Return the best masses, and the prices of samples and of the budget; None if that fails."""
    import cvxpy as cp

    if not len(worth) or worth.max() <= 0:
        return np.zeros(len(worth)), np.zeros(len(weights)), 0.0
    # Each column is scaled to the most mass that the budget could give it, and all else to about 1.
    budget = min(budget, 2 * costs.max() + _LEAST_BUDGET)
    sizes, samples = budget / np.maximum(costs, budget), len(weights)
    unit = (worth * sizes).max()
    masses = cp.Variable(len(worth), nonneg=True)
    limits = [
        (uses * sizes) @ masses <= samples * weights,
        (costs * sizes / budget) @ masses <= samples,
    ]
    program = cp.Problem(cp.Maximize((worth * sizes / unit) @ masses), limits)
    try:
        program.solve(solver="HIGHS", presolve="off")
    except cp.SolverError:
        return None
    if program.status != "optimal":
        return None
    rents, price = (np.maximum(limit.dual_value, 0) * unit for limit in limits)
    return masses.value * sizes / samples, rents, float(price) / budget
