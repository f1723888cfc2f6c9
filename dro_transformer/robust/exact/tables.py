"""Supports that are listed in full: scenarios, and all quantized measures of a tiny problem."""

import itertools
import math
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dro_transformer._support import (
    Array,
    Bools,
    Floats,
    InputError,
    Ints,
    Levels,
    LimitError,
    format_count,
    read_only,
)
from dro_transformer.data import Dataset
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost, Law, Measure, MeasureLaw
from dro_transformer.model import Network, Setting, Units
from dro_transformer.robust.envelopes import Attack, Envelopes, Plan, Points
from dro_transformer.robust.support import (
    MAX_LP_VARIABLES,
    MAX_MEASURE_WORK,
    Support,
    move_costs,
    require_table,
)


class Table(Support):
    """The places that mass may go, and the cost of each move, which no model changes.

    `costs` has shape (samples, places), and is infinite where a move is not allowed.
    """

    costs: Floats

    @abstractmethod
    def losses(self, network: Network) -> Floats:
        """Return the loss at each place."""

    @abstractmethod
    def atoms(self, places: Ints) -> Array:
        """Return some places as `law` takes them, with shape (places, 2, tokens, dim)."""

    def attack(self, network: Network) -> Attack:
        from dro_transformer.robust.exact.kernels import undominated

        losses, kept = self.losses(network), np.empty(self.costs.size, np.int64)
        count = undominated(self.costs, np.argsort(-losses, kind="stable"), kept)
        samples, places = np.divmod(np.sort(kept[:count]), len(losses))
        points = Points(samples, self.costs[samples, places], losses[places], self.atoms(places))
        return Attack(Envelopes.of(points), self.centre.weights)


class Scenarios(Table):
    """Mass may go to any scenario or sample that has the same unmovable coordinates."""

    name, listed = "scenarios", True
    words = "over the data and the listed scenarios only, as the model rounds them"

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost, scenarios: Dataset):
        super().__init__(setting, samples, cost)
        given = scenarios.x.shape[1:], scenarios.y.shape[1:]
        wanted = (setting.tokens, setting.input_dim), (setting.tokens, setting.target_dim)
        if given != wanted:
            raise InputError(
                f"The scenarios have inputs of shape {given[0]} and targets of shape {given[1]}, "
                f"but the data has {wanted[0]} and {wanted[1]}. Give scenarios of the data's shape."
            )
        count = len(samples.weights)
        require_table(count, count + len(scenarios), "scenarios", "Use fewer of either.")
        own, others = self.centre, self.centred(setting.to_box(scenarios), setting)
        x, y = np.concatenate([own.x, others.x]), np.concatenate([own.y, others.y])
        self._places = Law(x, y, np.full(len(x), 1 / len(x)))
        self.costs = move_costs(setting, cost, own, self._places)

    def losses(self, network: Network) -> Floats:
        return self.setting.loss(network.outputs(self._places.x), self._places.y)

    def atoms(self, places: Ints) -> Floats:
        return np.stack([self._places.x[places], self._places.y[places]], axis=1)

    def law(self, plan: Plan) -> Law:
        return Law(plan.points.atoms[:, 0], plan.points.atoms[:, 1], plan.masses)


_REMEDY = "Use fewer levels or tokens or a lower resolution, or the support 'sequences'."


class Measures(Table):
    """Mass may go to any pair of measures. A cell keeps its position's unmovable coordinates."""

    name, of_sequences = "measures", False
    words = "around the data rounded to the grid, over all quantized measures"

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost):
        super().__init__(setting, samples, cost)
        setting.require_movable_positions("support='measures'", "Use the support 'sequences'.")
        x, y = self.centre.levels(setting.grid).swapaxes(0, 1)
        fixed, kinds = np.unique(x * ~setting.movable, axis=0, return_inverse=True)
        labels, label_of = np.unique(y, axis=0, return_inverse=True)
        each = self._count(setting.movable)
        targets = self._count(setting.scored) if cost.moves_targets else len(labels)
        inputs, count = len(fixed) * each, len(x)
        transports = inputs * targets + count * (inputs + targets)
        if transports * setting.resolution**2 > MAX_MEASURE_WORK:
            raise LimitError(
                f"support='measures' needs {format_count(transports)} distances between measures "
                f"or more. The limit is {MAX_MEASURE_WORK:,} over the square of the resolution, "
                f"which is {setting.resolution:,}. {_REMEDY}"
            )
        require_table(count, inputs * targets, "pairs of measures", _REMEDY)

        self._x = np.concatenate([self._all(base, setting.movable) for base in fixed])
        self._y = self._all(y[0], setting.scored) if cost.moves_targets else self._lift(labels)
        moved = self._distances(self._lift(x), self._x, np.ones(setting.dim, bool))
        moved[kinds.reshape(-1, 1) != np.arange(inputs) // each] = np.inf
        if cost.moves_targets:
            shifted = self._distances(self._lift(y), self._y, setting.scored)
        else:
            shifted = 1.0 * (label_of.reshape(-1, 1) != np.arange(targets))
        self.costs = cost(moved[:, :, None], shifted[:, None]).reshape(count, -1)

    def losses(self, network: Network) -> Floats:
        setting, out = self.setting, self._x.copy()
        layer = replace(setting.layer, masses=np.full(setting.resolution, 1 / setting.resolution))
        for weights in network.weights:
            out[..., :-1] = layer.advance(out[..., :-1], weights)
        return self._distances(out, self._y, setting.scored).ravel()

    def atoms(self, places: Ints) -> Levels:
        inputs, targets = np.divmod(places, len(self._y))
        return np.stack([self._x[inputs], self._y[targets]], axis=1)

    def in_units(self, plan: Plan, like: Dataset) -> MeasureLaw:
        setting, atoms = self.setting, plan.points.atoms

        def measure(cells: Levels, units: Units) -> Measure:
            points = units.from_box(from_levels(setting.grid, cells[:, :-1]))
            return Measure((cells[:, -1] + 1) / setting.tokens, points)

        return MeasureLaw(
            tuple(measure(cells, setting.inputs) for cells in atoms[:, 0]),
            tuple(measure(cells, setting.targets) for cells in atoms[:, 1]),
            read_only(plan.masses),
        )

    def _count(self, free: Bools) -> int:
        """Count the measures on the `free` coordinates. A count far past any limit is cut short."""
        setting = self.setting
        cells = min(setting.tokens * math.prod(setting.grid.levels[free].tolist()), 10**30)
        return math.comb(setting.resolution + cells - 1, min(setting.resolution, cells - 1, 64))

    def _all(self, base: Levels, free: Bools) -> Levels:
        """List the measures whose cells differ from a sequence only in the `free` coordinates."""
        levels = self.setting.grid.levels
        choices = [
            [*(range(levels[c]) if free[c] else [level] for c, level in enumerate(token)), [i]]
            for i, token in enumerate(base)
        ]
        cells = [cell for choice in choices for cell in itertools.product(*choice)]
        measures = itertools.combinations_with_replacement(cells, self.setting.resolution)
        return np.array(list(measures), np.uint16)

    def _lift(self, sequences: Levels) -> Levels:
        owners = np.repeat(np.arange(self.setting.tokens), self.setting.metric.counts)
        positions = np.broadcast_to(owners[:, None], (len(sequences), len(owners), 1))
        return np.concatenate([sequences[:, owners], positions], axis=2).astype(np.uint16)

    def _distances(self, first: Levels, second: Levels, counted: Bools) -> Floats:
        """Return the table of ``W_λ²`` between two lists of measures."""
        from dro_transformer.measures.compiled import squared_distances

        setting, units = self.setting, self.setting.resolution
        spacing = math.sqrt(setting.position_weight) / setting.tokens
        scale = np.append(setting.grid.step * counted, spacing)
        here = np.repeat(first * scale, len(second), axis=0)
        there = np.tile(second * scale, (len(first), 1, 1))
        table = np.empty(len(here))
        squared_distances(here, there, np.ones(units, np.int64), np.zeros((units, units)), table)
        return table.reshape(len(first), len(second))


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
