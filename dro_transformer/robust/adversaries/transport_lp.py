"""The worst case over a table as a linear program: a slow check on the envelopes."""

import numpy as np

from dro_transformer._support import LimitError
from dro_transformer.model import Network
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.envelopes import Plan, Points
from dro_transformer.robust.limits import MAX_LP_VARIABLES

# With few rows and many columns, primal simplex is tens of times faster than the default.
_HIGHS = {
    "simplex_strategy": 4,
    "presolve": "off",
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
}


def solve_transport(table: Table, network: Network, budget: float) -> tuple[Plan, float]:
    """Maximize the risk over transport plans. Return the best, and a proved upper bound."""
    import cvxpy as cp
    from scipy.sparse import csr_array

    samples, places = np.nonzero(np.isfinite(table.costs))
    if len(samples) > MAX_LP_VARIABLES:
        raise LimitError(
            f"The linear program would have {len(samples):,} variables, above the limit of "
            f"{MAX_LP_VARIABLES:,}. Use solver='envelopes'."
        )
    losses = table.losses(network)[places]
    weights = table.centre.weights
    costs, moves = table.costs[samples, places], np.arange(len(samples))
    budget = min(budget, costs.max())  # solvers take a huge budget for an unbounded problem
    flow = cp.Variable(len(moves), nonneg=True)
    spending = costs @ flow <= budget
    leaving = csr_array((np.ones(len(moves)), (samples, moves)))
    program = cp.Problem(cp.Maximize(losses @ flow), [spending, leaving @ flow == weights])
    program.solve(solver="HIGHS", highs_options=dict(_HIGHS))
    if program.status != "optimal":
        raise RuntimeError(f"HiGHS could not solve the transport problem: {program.status}")
    price, used = max(float(spending.dual_value), 0.0), np.flatnonzero(flow.value > 0)
    # The solver's value is no proof, but any price gives one.
    duals = np.maximum.reduceat(
        losses - price * costs, np.flatnonzero(np.diff(samples, prepend=-1))
    )
    points = Points(samples[used], costs[used], losses[used], table.atoms(places[used]))
    return Plan(points, flow.value[used], price), price * budget + float(weights @ duals)
