"""Supports that are listed in full: scenarios, and all quantized measures of a tiny problem.

The transport linear program over such a list is here too, as a slow check on the envelopes.
"""

import itertools
import math
from abc import abstractmethod
from dataclasses import replace
from typing import NoReturn

import numpy as np

from dro_transformer._support import (
    Bools,
    Budget,
    Floats,
    InputError,
    Ints,
    Levels,
    LimitError,
    format_count,
    read_only,
)
from dro_transformer.data import Dataset, by_names
from dro_transformer.layers import Form, from_levels
from dro_transformer.measures import GroundCost, Law, Measure, MeasureLaw, Metric
from dro_transformer.model import Network, Setting, Units
from dro_transformer.robust.envelopes import Envelopes, ExactAttack, Plan, Points, join, rising
from dro_transformer.robust.support import (
    Support,
    move_costs,
    require_table,
    solve_program,
    unclipped,
)

_MOST_MEASURE_WORK = 10**7  # distances between measures, times the square of their resolution
_MOST_LP_VARIABLES = 10**6
_ON_MEASURES = Form("support='measures'", {"residual"})


class Table(Support):
    """A list of the places that mass may go, and the cost of each move, which no model changes.

    `costs` has shape (samples, places), and is infinite where a move is not allowed. The atoms of
    its plans are indices of places.
    """

    costs: Floats

    @abstractmethod
    def losses(self, network: Network) -> Floats:
        """Return the loss at each place."""

    def attack(self, network: Network) -> ExactAttack:
        return self._attack_on(self.losses(network))

    def _attack_on(self, losses: Floats) -> ExactAttack:
        """Build the envelopes. A place counts only if it is cheaper than all of higher loss."""
        order = np.argsort(-losses, kind="stable")
        parts = []
        for sample, costs in enumerate(self.costs):
            places = np.sort(order[rising(-costs[order])])
            places = places[costs[places] < np.inf]
            parts.append(
                Points(np.full(len(places), sample), costs[places], losses[places], places)
            )
        return ExactAttack(Envelopes.of(join(parts)), self.centre.weights)


class Scenarios(Table):
    """Mass may go to any scenario or sample that has the same unmovable coordinates.

    Distances are between the samples as the model sees them: rounded, unless it has a linear path.
    """

    name, listed = "scenarios", True
    words = "over the data and the listed scenarios only, as the model rounds them"

    def __init__(self, setting: Setting, data: Dataset, cost: GroundCost, scenarios: Dataset):
        super().__init__(setting, data, cost)
        given = scenarios.x.shape[1:], scenarios.y.shape[1:]
        wanted = (setting.tokens, setting.input_dim), (setting.tokens, setting.target_dim)
        if given != wanted:
            raise InputError(
                f"The scenarios have inputs of shape {given[0]} and targets of shape {given[1]}, "
                f"but the data has {wanted[0]} and {wanted[1]}. Give scenarios of the data's shape."
            )
        require_table(len(data), len(data) + len(scenarios), "scenarios", "Use fewer of either.")
        scenarios = by_names(scenarios, data.input_names, data.target_names)
        self._given = Dataset(np.vstack([data.x, scenarios.x]), np.vstack([data.y, scenarios.y]))
        own, others = self.centre, self.centred(setting.to_box(scenarios), setting)
        x, y = np.vstack([own.x, others.x]), np.vstack([own.y, others.y])
        self._places = seen = Law(x, y, self._given.weights)
        if setting.linear is not None:
            own, seen = unclipped(setting, data), unclipped(setting, self._given)
        self.costs = move_costs(setting, cost, own, seen)
        self._last: tuple[Network, Floats] | None = None

    def losses(self, network: Network) -> Floats:
        return self.setting.loss(self._outputs(network), self._places.y)

    def _outputs(self, network: Network) -> Floats:
        """Return a model's outputs at all places. Those of the last model are kept."""
        if self._last is None or self._last[0] is not network:
            self._last = network, network.outputs(self._places.x)
        return self._last[1]

    def law(self, plan: Plan) -> Law:
        places = plan.points.atoms
        return Law(self._places.x[places], self._places.y[places], plan.masses)

    def in_units(self, plan: Plan) -> Dataset:
        x, y = self._given.x[plan.points.atoms], self._given.y[plan.points.atoms]
        if self.setting.linear is None:
            x, y = self.setting.from_box(self.law(plan))
        return self.setting.shaped_like(self.data, x, y, plan.masses)

    def rmse_bounds(
        self, network: Network, plan: Plan, upper: float, max_cost: float
    ) -> tuple[Floats, Floats]:
        """Attack each target's own error, against the targets as given. That is exact."""
        errors = self._outputs(network) - self.setting.to_box(self._given, clip=False).y
        squares = self._mean_squares(errors).T[: self.setting.target_dim]
        worst = np.sqrt([self._attack_on(losses).upper(max_cost) for losses in squares])
        return worst, worst


_REMEDY = "Use fewer levels or tokens or a lower resolution, or the support 'sequences'."


class Measures(Table):
    """Mass may go to any pair of measures. A cell keeps its position's unmovable coordinates.

    A quantized measure is a multiset of ``ℓ`` cells, each a position and a grid point. It is held
    as a sequence of ``ℓ`` tokens of equal mass, with the position's index as one more coordinate.
    """

    name, of_sequences = "measures", False
    words = "around the data rounded to the grid, over all quantized measures"

    def __init__(self, setting: Setting, data: Dataset, cost: GroundCost):
        super().__init__(setting, data, cost)
        setting.require_movable_positions("support='measures'", "Use the support 'sequences'.")
        setting.loss.require_quadratic("support='measures'")
        _ON_MEASURES.require(setting.layer)
        x, y = self.centre.levels(setting.grid).swapaxes(0, 1)
        fixed, kinds = np.unique(x * ~setting.movable, axis=0, return_inverse=True)
        labels, label_of = np.unique(y, axis=0, return_inverse=True)
        each = self._measure_count(setting.movable)
        targets = self._measure_count(setting.scored) if cost.moves_targets else len(labels)
        inputs, count = len(fixed) * each, len(x)
        transports = inputs * targets + count * (inputs + targets)
        if transports * setting.resolution**2 > _MOST_MEASURE_WORK:
            raise LimitError(
                f"support='measures' needs {format_count(transports)} distances between measures "
                f"or more. The limit is {_MOST_MEASURE_WORK:,} over the square of the resolution, "
                f"which is {setting.resolution:,}. {_REMEDY}"
            )
        require_table(count, inputs * targets, "pairs of measures", _REMEDY)

        self._x = np.concatenate([self._measures(base, setting.movable) for base in fixed])
        self._y = self._measures(y[0], setting.scored) if cost.moves_targets else self._lift(labels)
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

    def law(self, plan: Plan) -> NoReturn:
        raise InputError("The search over policies takes laws of sequences, not of measures.")

    def in_units(self, plan: Plan) -> MeasureLaw:
        setting, (inputs, targets) = self.setting, np.divmod(plan.points.atoms, len(self._y))

        def measure(cells: Levels, units: Units) -> Measure:
            points = units.from_box(from_levels(setting.grid, cells[:, :-1]))
            return Measure((cells[:, -1] + 1) / setting.tokens, points)

        return MeasureLaw(
            tuple(measure(cells, setting.inputs) for cells in self._x[inputs]),
            tuple(measure(cells, setting.targets) for cells in self._y[targets]),
            read_only(plan.masses),
        )

    def _measure_count(self, free: Bools) -> int:
        """Count the measures on the `free` coordinates. A count far past any limit is cut short."""
        setting = self.setting
        cells = min(setting.tokens * math.prod(setting.grid.levels[free].tolist()), 10**30)
        return math.comb(setting.resolution + cells - 1, min(setting.resolution, cells - 1, 64))

    def _measures(self, base: Levels, free: Bools) -> Levels:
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
        """Return sequences as measures: each token once for each unit of its mass."""
        owners = np.repeat(np.arange(self.setting.tokens), self.setting.metric.counts)
        positions = np.broadcast_to(owners[:, None], (len(sequences), len(owners), 1))
        return np.concatenate([sequences[:, owners], positions], axis=2).astype(np.uint16)

    def _distances(self, first: Levels, second: Levels, counted: Bools) -> Floats:
        """Return the table of ``W_λ²`` between two lists of measures."""
        setting, units = self.setting, self.setting.resolution
        spacing = math.sqrt(setting.position_weight) / setting.tokens
        scale = np.append(setting.grid.step * counted, spacing)
        metric = Metric(np.ones(units, np.int64), np.zeros((units, units)), matched=False)
        return metric.squared(first[:, None] * scale, second * scale)


# With few rows and many columns, primal simplex is tens of times faster than the default.
_HIGHS = {
    "simplex_strategy": 4,
    "presolve": "off",
    "small_matrix_value": 1e-12,
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
}


def solve_transport(
    table: Table, network: Network, max_cost: float, budget: Budget
) -> tuple[Plan, float]:
    """Maximize the risk over transport plans. Return the best, and a proved upper bound.

    Neither rests on the solver: its plan is made feasible, and any multiplier gives a bound.
    """
    samples, places = np.nonzero(np.isfinite(table.costs) if max_cost else table.costs == 0)
    if len(samples) > _MOST_LP_VARIABLES:
        raise LimitError(
            f"The linear program would have {len(samples):,} variables, above the limit of "
            f"{_MOST_LP_VARIABLES:,}. Use solver='envelopes'."
        )
    losses, costs = table.losses(network)[places], table.costs[samples, places]
    weights, starts = table.centre.weights, np.flatnonzero(np.diff(samples, prepend=-1))
    stays = np.lexsort((-losses, costs, samples))[starts]  # each sample's best free move
    max_cost = min(max_cost, costs.max())  # solvers take a huge budget for an unbounded problem
    flow, multiplier = _best_flow(
        samples, costs, losses - losses[stays][samples], weights, max_cost, budget
    )
    flow[stays] = np.maximum(weights - np.bincount(samples, flow), 0.0)
    used, duals = np.flatnonzero(flow), np.maximum.reduceat(losses - multiplier * costs, starts)
    points = Points(samples[used], costs[used], losses[used], places[used])
    return Plan(points, flow[used], multiplier), multiplier * max_cost + float(weights @ duals)


def _best_flow(
    samples: Ints, costs: Floats, gains: Floats, weights: Floats, max_cost: float, budget: Budget
) -> tuple[Floats, float]:
    """Return a feasible mass for each move, and the multiplier of the budget.

    Each variable is a share of the most that its move could carry alone. So every coefficient is at
    most 1, and the solver's tolerances are relative, whatever the sizes of costs and losses.
    """
    import cvxpy as cp
    from scipy.sparse import csr_array

    flow, moves = np.zeros(len(costs)), np.flatnonzero((gains > 0) & (weights[samples] > 0))
    if len(moves) == 0:
        return flow, 0.0
    owners, costs, gains = samples[moves], costs[moves], gains[moves]
    most = np.minimum(weights[owners], max_cost / costs)
    unit, share = float((most * gains).max()), cp.Variable(len(moves), nonneg=True)
    spending = (most * costs / max_cost) @ share <= 1
    leaving = csr_array((most / weights[owners], (owners, np.arange(len(moves)))))
    gain = cp.Maximize((most * gains / unit) @ share)
    program = cp.Problem(gain, [spending, leaving @ share <= 1])
    if not solve_program(program, budget, **_HIGHS):
        return flow, 0.0  # which still gives true bounds
    moved = most * np.maximum(share.value, 0.0)
    moved /= np.maximum(np.bincount(owners, moved)[owners] / weights[owners], 1.0)
    flow[moves] = moved / max(moved @ costs / max_cost, 1.0)
    return flow, max(float(spending.dual_value), 0.0) * unit / max_cost
