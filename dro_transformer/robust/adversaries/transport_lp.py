"""The worst case over a table as a linear program: a slow check on the envelopes."""

from contextlib import suppress

import numpy as np

from dro_transformer._support import Floats, Ints, LimitError
from dro_transformer.model import Network
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.envelopes import Plan, Points
from dro_transformer.robust.limits import MAX_LP_VARIABLES

# With few rows and many columns, primal simplex is tens of times faster than the default.
_HIGHS = {
    "simplex_strategy": 4,
    "presolve": "off",
    "small_matrix_value": 1e-12,
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
}


def solve_transport(table: Table, network: Network, budget: float) -> tuple[Plan, float]:
    """Maximize the risk over transport plans. Return the best, and a proved upper bound.

    Neither rests on the solver: its plan is made feasible, and any price gives a bound.
    """
    samples, places = np.nonzero(np.isfinite(table.costs) if budget else table.costs == 0)
    if len(samples) > MAX_LP_VARIABLES:
        raise LimitError(
            f"The linear program would have {len(samples):,} variables, above the limit of "
            f"{MAX_LP_VARIABLES:,}. Use solver='envelopes'."
        )
    losses, costs = table.losses(network)[places], table.costs[samples, places]
    weights, starts = table.centre.weights, np.flatnonzero(np.diff(samples, prepend=-1))
    stays = np.lexsort((-losses, costs, samples))[starts]  # each sample's best free move
    budget = min(budget, costs.max())  # solvers take a huge budget for an unbounded problem
    flow, price = _best_flow(samples, costs, losses - losses[stays][samples], weights, budget)
    flow[stays] = np.maximum(weights - np.bincount(samples, flow), 0.0)
    used, duals = np.flatnonzero(flow), np.maximum.reduceat(losses - price * costs, starts)
    points = Points(samples[used], costs[used], losses[used], table.atoms(places[used]))
    return Plan(points, flow[used], price), price * budget + float(weights @ duals)


def _best_flow(
    samples: Ints, costs: Floats, gains: Floats, weights: Floats, budget: float
) -> tuple[Floats, float]:
    """Return a feasible mass for each move, and the price of the budget.

    Each variable is a share of the most that its move could carry alone. So every coefficient is at
    most 1, and the solver's tolerances are relative, whatever the sizes of costs and losses.
    """
    import cvxpy as cp
    from scipy.sparse import csr_array

    flow, moves = np.zeros(len(costs)), np.flatnonzero((gains > 0) & (weights[samples] > 0))
    if len(moves) == 0:
        return flow, 0.0
    owners, costs, gains = samples[moves], costs[moves], gains[moves]
    most = np.minimum(weights[owners], budget / costs)
    unit, share = float((most * gains).max()), cp.Variable(len(moves), nonneg=True)
    spending = (most * costs / budget) @ share <= 1
    leaving = csr_array((most / weights[owners], (owners, np.arange(len(moves)))))
    gain = cp.Maximize((most * gains / unit) @ share)
    program = cp.Problem(gain, [spending, leaving @ share <= 1])
    with suppress(cp.SolverError):
        program.solve(solver="HIGHS", highs_options=dict(_HIGHS))
    if program.status != "optimal":
        return flow, 0.0  # which still gives true bounds
    moved = most * np.maximum(share.value, 0.0)
    moved /= np.maximum(np.bincount(owners, moved)[owners] / weights[owners], 1.0)
    flow[moves] = moved / max(moved @ costs / budget, 1.0)
    return flow, max(float(spending.dual_value), 0.0) * unit / budget
