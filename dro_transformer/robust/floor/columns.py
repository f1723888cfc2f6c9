"""The search for a law with a high floor, by column generation.

A *column* moves shares of a few samples to one input, where any model must give them one output.
Its risk is the least loss that this leaves. A linear program gives mass to the known columns. Its
dual multipliers, one for each sample's mass and one for the transport budget, define each column's
reduced gain, which a local search maximizes from many starts at once.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dro_transformer._support import Bools, Budget, Floats, Ints
from dro_transformer.measures import Law
from dro_transformer.model import Setting
from dro_transformer.robust.ball import WassersteinBall, ground_cost, kind_of
from dro_transformer.robust.floor.functions import FunctionClass, numbered
from dro_transformer.robust.support import best_response, solve_program

_MOST_ORDERS = 24
_INSIDE = 1 - 1e-5  # of the way from a cell's level to its boundary


@dataclass(frozen=True, eq=False)
class Entries:
    """The entries of inputs that may move, or of targets that count, as one row per sequence.

    Entries are counted from the low end of the box. Their unit makes a row's norm the distance
    between sequences, over the diameter of the box.
    """

    token: Ints
    coordinate: Ints
    low: Floats
    unit: Floats
    step: Floats
    top: Floats

    @classmethod
    def of(cls, setting: Setting, masses: Floats, mask: Bools) -> "Entries":
        """Select the tokens of positive mass and the coordinates in `mask`."""
        grid = setting.grid
        token, coordinate = np.nonzero(np.outer(masses, mask))
        unit = setting.diameter / np.sqrt(masses[token])
        step, top = grid.step[coordinate] / unit, (grid.high - grid.low)[coordinate] / unit
        return cls(token, coordinate, grid.low[coordinate], unit, step, top)

    def rows(self, sequences: Floats) -> Floats:
        """Flatten sequences in the box to rows of these entries."""
        return np.asarray((sequences[:, self.token, self.coordinate] - self.low) / self.unit)

    def written(self, sequences: Floats, rows: Floats) -> Floats:
        """Return the sequences with these rows in place of their own."""
        changed = sequences.copy()
        changed[:, self.token, self.coordinate] = self.low + rows * self.unit
        return changed

    def nearest(self, rows: Floats) -> Floats:
        """Round rows to the grid."""
        return np.rint(rows / self.step) * self.step


class FlatSamples:
    """Samples as rows in which all distances are Euclidean.

    A *view* is a sample with its tokens in one of the orders that the function class allows.

    Attributes
    ----------
    x, y : ndarray, shapes (views, inputs) and (views, targets)
    owner, kind : ndarray, shape (views,)
        Each view's sample. Only views of one kind can merge: they agree where inputs may not move.
    half_cell : ndarray, shape (inputs,)
        How far from a column's point an input may stay, since rounding takes it there.
    """

    def __init__(
        self,
        setting: Setting,
        ball: WassersteinBall,
        functions: FunctionClass,
        samples: Law,
    ):
        self.functions, self.tokens = functions, setting.tokens
        self.cost = ground_cost(ball)
        x, y, scored_masses = samples.x, samples.y, setting.loss.masses
        self.inputs = Entries.of(setting, setting.metric.masses, setting.movable)
        self.targets = Entries.of(setting, scored_masses, setting.scored)
        self.on_grid = not kind_of(ball).raw
        self.half_cell = self.inputs.step * (_INSIDE / 2 * (functions.rounded and not self.on_grid))
        orders = _token_orders(x, scored_masses > 0 if functions.permutable else None)
        self.samples = len(x)
        self.owner = np.repeat(np.arange(len(x)), orders.shape[1])
        self._orders = orders.reshape(-1, setting.tokens)
        self._x, self._y = (side[self.owner[:, None], self._orders] for side in (x, y))
        self.x, self.y = self.inputs.rows(self._x), self.targets.rows(self._y)
        seen = setting.grid.quantize(self._x) if functions.rounded else self._x
        self.kind = numbered(seen[..., ~setting.movable].reshape(len(seen), -1))

    def place(self, points: Floats) -> Floats:
        """Clip points to the box, and round them if the ball or the function class does."""
        inside = np.clip(points, 0, self.inputs.top)
        return self.inputs.nearest(inside) if self.on_grid or self.functions.rounded else inside

    def output(self, means: Floats) -> Floats:
        """Return the best outputs for targets with these means."""
        return self.targets.nearest(means) if self.functions.rounded else means

    def sequences(self, views: Ints, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return moved views as tokens in the box, in the order of their own samples."""
        back = np.arange(len(views))[:, None], np.argsort(self._orders[views], axis=1)
        inputs = self.inputs.written(self._x[views], x)
        return inputs[back], self.targets.written(self._y[views], y)[back]


def _token_orders(x: Floats, scored: Bools | None) -> Ints:
    """Return orders of each sample's tokens, of shape (samples, orders, tokens).

    Scored and unscored tokens are not mixed. Where there are too many orders, the tokens are sorted
    along each coordinate and along the diagonal, which brings like tokens of two samples together.
    """
    samples, tokens, dim = x.shape
    own = np.arange(tokens)
    if scored is None:
        return np.tile(own, (samples, 1, 1))
    parts = own[scored], own[~scored]
    if math.prod(math.factorial(len(part)) for part in parts) <= _MOST_ORDERS:
        each = itertools.product(*map(itertools.permutations, parts))
        listed = np.array([first + second for first, second in each], np.int64)
        return np.tile(listed[:, np.argsort(np.concatenate(parts))], (samples, 1, 1))
    directions = np.unique(np.vstack([np.eye(dim)[: _MOST_ORDERS // 3], np.ones(dim)]), axis=0)
    heights = (x @ directions.T).mT
    orders = np.empty(heights.shape, np.int64)
    for part in parts:
        orders[..., part] = part[np.argsort(heights[..., part], axis=-1, kind="stable")]
    return orders


_MOST_MEMBERS = 10
_SWEEPS = 3  # of one local search. Each moves the point, then swaps members and reweights them.
_SWAPS = 3
_FRANK_WOLFE_STEPS = 6
_PUSHES = np.array([0.03, 0.15, 0.6, 2.5])  # how far a target moves away, over its error


class Columns(NamedTuple):
    """Columns of the linear program, each with the same number of slots for members.

    Attributes
    ----------
    point : ndarray, shape (columns, inputs)
    depth : ndarray, shape (columns,)
        How many leading tokens the members share: all, unless the functions are causal.
    views, shares : ndarray, shape (columns, slots)
        The members, and their parts of the column's mass, which sum to 1.
    targets : ndarray, shape (columns, slots, targets)
    """

    point: Floats
    depth: Ints
    views: Ints
    shares: Floats
    targets: Floats

    def take(self, rows: Ints) -> "Columns":
        return Columns._make(field[rows] for field in self)


class Multipliers(NamedTuple):
    """The dual multipliers of each sample's mass, and of the transport budget."""

    samples: Floats
    budget: float


def _concatenated(parts: Sequence[Columns]) -> Columns:
    return Columns._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def singletons(flat: FlatSamples, views: Ints) -> Columns:
    """Return one column for each view, in which it is the only member."""
    slots = min(flat.y.shape[1] + 3, _MOST_MEMBERS)
    members = np.tile(views[:, None], slots)
    shares = np.zeros(members.shape)
    shares[:, 0] = 1
    depth = np.full(len(views), flat.tokens)
    return Columns(flat.place(flat.x[views]), depth, members, shares, flat.y[members])


def moved_inputs(flat: FlatSamples, columns: Columns, views: Ints) -> Floats:
    """Return where views, of shape (columns, any), must move to in order to join the columns."""
    half_cell = np.where(flat.inputs.token < columns.depth[:, None], flat.half_cell, np.inf)
    low, high = (columns.point - half_cell)[:, None], (columns.point + half_cell)[:, None]
    return np.minimum(np.maximum(flat.x[views], low), high)


def risks_and_costs(flat: FlatSamples, columns: Columns) -> tuple[Floats, Floats]:
    """Return each column's least risk and its transport cost, per unit of its mass."""
    shared = flat.targets.token < columns.depth[:, None]
    together = flat.output(_mean(columns.shares, columns.targets))[:, None]
    outputs = np.where(shared[:, None], together, flat.output(columns.targets))
    risks = _squares(columns.targets - outputs)
    costs = _costs(flat, columns, columns.views, columns.targets)
    return np.vecdot(columns.shares, risks), np.vecdot(columns.shares, costs)


def _starting_columns(
    flat: FlatSamples, known: Columns, count: int, rng: np.random.Generator
) -> Columns:
    """Return starts for the local search: perturbed known columns, and new ones near samples."""
    old = known.take(rng.choice(len(known.point), 2 * count // 3))
    step, width = flat.inputs.step, len(flat.inputs.step)
    chance = rng.choice([0, 1, 1, 3], (len(old.point), 1)) / max(width, 1)
    jumps = rng.choice([-1, 1], old.point.shape) * (rng.random(old.point.shape) < chance)
    first, second = rng.integers(len(flat.x), size=(2, count - len(old.point)))
    new = singletons(flat, first)
    way = rng.choice([0, 0.25, 0.5], (len(first), 1)) * (flat.x[second] - flat.x[first])
    if flat.functions.causal:
        new.depth[::2] = rng.integers(1, flat.tokens + 1, len(new.depth[::2]))
    if flat.cost.moves_targets:  # a sample can merge with a copy whose target is in a corner
        corners = rng.integers(2, size=new.targets[::2, 1].shape)
        new.targets[::2, 1], new.shares[::2, :2] = corners * flat.targets.top, 0.5
    old = old._replace(point=flat.place(old.point + jumps * step))
    return _concatenated([old, new._replace(point=flat.place(new.point + way))])


class ColumnSearch:
    """A local search for a high reduced gain, from each of some columns, which it overwrites."""

    def __init__(
        self, flat: FlatSamples, start: Columns, multipliers: Multipliers, rng: np.random.Generator
    ):
        self._flat, self._now, self._multipliers, self._rng = flat, start, multipliers, rng
        self._rows = np.arange(len(start.point))
        self._shared: Bools = flat.targets.token < start.depth[:, None]
        self._best = start.take(self._rows)
        self._reduced_gains = np.full(len(self._rows), -np.inf)

    def run(self) -> tuple[Columns, Floats]:
        """Return the best column that each start led to, and its reduced gain."""
        for sweep in range(_SWEEPS):
            if sweep:
                self._move_points()
            entry_costs = self._entry_costs()
            for swap in range(_SWAPS):
                self._swap_member(entry_costs)
                # Rounded outputs give the risk kinks, which only shrinking steps can settle on.
                done = (sweep * _SWAPS + swap) / (_SWEEPS * _SWAPS)
                self._reweight(0.1**done if self._flat.functions.rounded else 1.0)
        return self._best, self._reduced_gains

    def _outputs(self) -> Floats:
        """Return the best output for each column's present members."""
        return self._flat.output(_mean(self._now.shares, self._now.targets))

    def _dual_costs(self, views: Ints, targets: Floats) -> Floats:
        """Return what members cost at the multipliers, for their mass and their move.

        For causal functions, their own rounding errors in the tokens that are not shared are
        credited.
        """
        flat, multipliers = self._flat, self._multipliers
        dual_costs = multipliers.budget * _costs(flat, self._now, views, targets)
        if flat.functions.causal:
            dual_costs -= _squares((targets - flat.output(targets)) * ~self._shared[:, None])
        return np.asarray(dual_costs + multipliers.samples[flat.owner[views]])

    def _entry_costs(self) -> Floats:
        """Approximate `_dual_costs` for every view in every column, with targets unmoved."""
        flat, now = self._flat, self._now
        shared = flat.inputs.token < now.depth[:, None]
        entry_costs = _all_squares(now.point, flat.x, shared)
        np.sqrt(np.maximum(entry_costs, 0, out=entry_costs), out=entry_costs)
        if flat.half_cell.any():
            np.maximum(
                entry_costs - np.float32(np.linalg.norm(flat.half_cell) / 2), 0, out=entry_costs
            )
        entry_costs **= flat.cost.order
        entry_costs *= self._multipliers.budget
        entry_costs += self._multipliers.samples[flat.owner].astype(np.float32)
        if flat.kind.any():
            entry_costs[flat.kind[now.views[:, :1]] != flat.kind] = np.inf
        return entry_costs

    def _swap_member(self, entry_costs: Floats) -> None:
        """Replace the member of least share by the view that gains most at the present output."""
        flat, now, rows, outputs = self._flat, self._now, self._rows, self._outputs()
        gains = _all_squares(outputs, flat.y, self._shared)
        gains -= entry_costs
        # The best view that has no slot yet, if there is one.
        gains[rows[:, None], now.views] = np.finfo(np.float32).min
        views = gains.argmax(axis=1)[:, None]
        targets = flat.y[views]
        if flat.cost.moves_targets:
            present = now.views[rows, (now.shares * self._rng.random(now.shares.shape)).argmax(1)]
            views = np.column_stack([views, present, entry_costs.argmin(axis=1)])
            targets = self._moved_targets(flat.y[views], outputs)
            views = np.repeat(views, targets.shape[1] // views.shape[1], axis=1)
        errors = _squares((targets - outputs[:, None]) * self._shared[:, None])
        chosen = (errors - self._dual_costs(views, targets)).argmax(axis=1)
        slot = now.shares.argmin(axis=1)
        now.views[rows, slot], now.targets[rows, slot] = views[rows, chosen], targets[rows, chosen]
        now.shares[rows, slot] = 0
        now.shares[:] /= now.shares.sum(axis=1, keepdims=True)

    def _moved_targets(self, own: Floats, outputs: Floats) -> Floats:
        """Return candidates for each target: itself, and its best responses at some multipliers."""
        entries, rng = self._flat.targets, self._rng
        own, outputs = own[:, :, None], outputs[:, None, None]
        pushes = _PUSHES[:, None] * np.exp(rng.uniform(-0.8, 0.8, (len(own), 1, 1, 1)))
        low = rng.random((len(own), 1, 2, 1)) * [[1], [0.3]]  # these send targets to the ends
        multipliers = np.concatenate([1 + 1 / pushes, low], axis=2)
        moved = best_response(outputs, own, multipliers, np.zeros(1), entries.top)
        places = np.concatenate([own, entries.nearest(moved) if self._flat.on_grid else moved], 2)
        places = np.where(self._shared[:, None, None], places, own)
        return places.reshape(len(own), -1, places.shape[-1])

    def _reweight(self, pace: float) -> None:
        """Improve the members' shares by pairwise Frank-Wolfe steps, shortened by `pace`."""
        now, rows = self._now, self._rows
        shares, targets = now.shares, now.targets * self._shared[:, None]
        own = _squares(targets) - self._dual_costs(now.views, now.targets)
        reduced_gains, best = self._reduced_gains.copy(), shares.copy()
        for _ in range(_FRANK_WOLFE_STEPS):
            outputs = self._flat.output(_mean(shares, targets))
            scores = own - 2 * (targets @ outputs[..., None])[..., 0]
            reached = np.vecdot(shares, scores) + _squares(outputs)
            np.copyto(best, shares, where=(reached > reduced_gains)[:, None])
            np.maximum(reduced_gains, reached, out=reduced_gains)
            up, down = scores.argmax(axis=1), np.where(shares > 0, scores, np.inf).argmin(axis=1)
            bend = 2 * _squares(targets[rows, up] - targets[rows, down]) + 1e-30
            step = pace * (scores[rows, up] - scores[rows, down]) / bend
            step = np.minimum(step, shares[rows, down])
            shares[rows, down] -= step
            shares[rows, up] += step
        better = reduced_gains > self._reduced_gains
        for kept, field in zip(self._best, now._replace(shares=best), strict=True):
            kept[better] = field[better]
        self._reduced_gains = reduced_gains

    def _move_points(self) -> None:
        """Move each column's point toward the least transport cost, by Weiszfeld's iteration."""
        flat, now = self._flat, self._now
        unmoved, point = flat.x[now.views], now.point
        shared = (flat.inputs.token < now.depth[:, None])[:, None]
        moved = _squares(now.targets - flat.y[now.views])
        for _ in range(4):
            distances = np.sqrt(_squares((unmoved - point[:, None]) * shared)) + 1e-4
            costs = flat.cost(distances**2, moved)
            pulls = now.shares * costs ** (1 - 1 / flat.cost.order) / distances
            point = _mean(pulls / pulls.sum(axis=1, keepdims=True), unmoved)
        heaviest = unmoved[self._rows, now.shares.argmax(axis=1)]
        points = np.stack([now.point, flat.place(point), flat.place(heaviest)])
        tried = [_costs(flat, now._replace(point=p), now.views, now.targets) for p in points]
        now.point[:] = points[np.vecdot(tried, now.shares).argmin(axis=0), self._rows]


def _costs(flat: FlatSamples, columns: Columns, views: Ints, targets: Floats) -> Floats:
    """Return ``d^p`` of moving views to the columns' points, and their targets to `targets`."""
    distances = moved_inputs(flat, columns, views) - flat.x[views]
    return flat.cost(_squares(distances), _squares(targets - flat.y[views]))


def _mean(shares: Floats, rows: Floats) -> Floats:
    """Return the mean of each column's rows, weighted by the members' shares."""
    return np.asarray((shares[:, None] @ rows)[:, 0])


def _squares(rows: Floats) -> Floats:
    """Return the squared norms along the last axis."""
    return np.asarray(np.einsum("...e,...e->...", rows, rows))


def _all_squares(first: Floats, second: Floats, counted: Bools) -> Floats:
    """Return float32 squared distances between all rows, over the entries `counted` in `first`."""
    left = np.column_stack([_squares(first * counted), -2 * first * counted, counted])
    right = np.column_stack([np.ones(len(second)), second, second**2])
    return np.asarray(left.astype(np.float32) @ right.astype(np.float32).T)


# At effort 1.
_PATIENCE = 3  # rounds, which together must add `_PROGRESS` of the value
_PROGRESS = 2e-3

_STARTS = 256
_MOST_ENTRIES = 2**15  # in all the starting columns of one round
_LEAST_BUDGET = 1e-6  # the solver resolves no smaller one: the law is scaled down afterwards


class Allocation(NamedTuple):
    """Columns with their masses, and the smoothed dual multipliers that they ended with.

    Up to the solver's tolerance, the masses are within the transport budget.
    """

    flat: FlatSamples
    columns: Columns
    masses: Floats
    multipliers: Multipliers


def generate_columns(
    flat: FlatSamples,
    weights: Floats,
    max_cost: float,
    rounds: int,
    effort: float,
    rng: np.random.Generator,
    budget: Budget,
    like: Allocation | None = None,
) -> Allocation:
    """Return the best allocation found in `rounds` times `effort` rounds, or until it stalls.

    `like` is one for other samples of the same law. Starting from it, a few rounds suffice.
    """
    unmoved = singletons(flat, np.searchsorted(flat.owner, np.arange(flat.samples)))
    unmoved_risks = risks_and_costs(flat, unmoved)[0]
    width = flat.x.shape[1] + flat.y.shape[1]
    count = min(_STARTS, 64 + 2 * flat.samples, max(_MOST_ENTRIES // width, 32))
    max_cost, values = max(max_cost, _LEAST_BUDGET), [0.0]
    known, multipliers = unmoved.take(np.arange(0)), Multipliers(unmoved_risks, 0.0)
    found, seeds = Allocation(flat, known, np.empty(0), multipliers), unmoved
    if like is not None and len(like.masses):
        known, multipliers = _carried_over(like, flat, unmoved_risks)
        seeds = known if len(known.point) else unmoved
    patience = math.ceil(_PATIENCE * math.sqrt(effort))
    for _ in range(math.ceil(rounds * effort)):
        if budget.seconds_left <= 0:
            break
        starts = _starting_columns(flat, seeds, count, rng)
        new, reduced_gains = ColumnSearch(flat, starts, multipliers, rng).run()
        known = _concatenated([known, new.take(np.flatnonzero(reduced_gains > 1e-12))])
        (risks, costs), uses = risks_and_costs(flat, known), _mass_matrix(flat, known)
        risks -= unmoved_risks @ uses
        if (solved := _solve_master(uses, risks, costs, weights, max_cost, budget)) is None:
            break
        masses, mass_duals, multiplier = solved
        # The program's duals jump from round to round, and their running mean finds better columns.
        multipliers = Multipliers(
            (multipliers.samples + unmoved_risks + mass_duals) / 2,
            (multipliers.budget + multiplier) / 2,
        )
        used = np.flatnonzero(masses > 0)
        found = Allocation(flat, known.take(used), masses[used], multipliers)
        seeds = found.columns if len(used) else unmoved
        values.append(float(risks @ masses))
        enough = values[max(len(values) - 1 - patience, 0)] * (1 + _PROGRESS / effort**2)
        if len(values) > patience + 1 and values[-1] <= enough:
            break
        losses = np.where(masses > 0, -np.inf, mass_duals @ uses + multiplier * costs - risks)
        known = known.take(np.argsort(losses, kind="stable")[: 2 * flat.samples + count])
    return found


def _carried_over(
    old: Allocation, flat: FlatSamples, unmoved_risks: Floats
) -> tuple[Columns, Multipliers]:
    """Adapt an allocation's columns and multipliers to other samples, for a warm start.

    Old and new samples are paired by a least-cost assignment, and each takes its partner's place.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    before, orders = np.hstack([old.flat.x, old.flat.y]), len(flat.x) // flat.samples
    now = np.hstack([flat.x, flat.y]).reshape(flat.samples, orders, -1)
    table = cdist(before[::orders], now.reshape(len(flat.x), -1), "sqeuclidean")
    table = table.reshape(-1, flat.samples, orders).min(axis=2)
    partners, (rows, paired) = table.argmin(axis=1), linear_sum_assignment(table)
    partners[rows] = paired
    owners = partners[old.flat.owner]
    nearest = owners * orders + _squares(before[:, None] - now[owners]).argmin(axis=1)
    views = nearest[old.columns.views]
    shifts = old.columns.targets - old.flat.y[old.columns.views]
    targets = np.clip(flat.y[views] + shifts, 0, flat.targets.top)
    columns = old.columns._replace(views=views, targets=targets)
    mergeable = (flat.kind[views] == flat.kind[views[:, :1]]).all(axis=1)
    duals = unmoved_risks.copy()
    duals[partners] = np.maximum(old.multipliers.samples, duals[partners])
    return columns.take(np.flatnonzero(mergeable)), Multipliers(duals, old.multipliers.budget)


def _mass_matrix(flat: FlatSamples, columns: Columns) -> sparse.csc_array:
    """Return the share of each sample in each column, with shape (samples, columns)."""
    column, slot = np.nonzero(columns.shares)
    places = flat.owner[columns.views[column, slot]], column
    shape = flat.samples, len(columns.point)
    return sparse.csc_array((columns.shares[column, slot], places), shape=shape)


def _solve_master(
    uses: sparse.csc_array,
    risks: Floats,
    costs: Floats,
    weights: Floats,
    max_cost: float,
    budget: Budget,
) -> tuple[Floats, Floats, float] | None:
    """Solve for the columns' masses. Return them, and the multipliers of samples and budget.

    Return None if the solver fails.
    """
    import cvxpy as cp

    if not len(risks) or risks.max() <= 0:
        return np.zeros(len(risks)), np.zeros(len(weights)), 0.0
    # Each column is scaled to the most mass that the budget could give it, and all else to about 1.
    max_cost = min(max_cost, 2 * costs.max() + _LEAST_BUDGET)
    sizes, samples = max_cost / np.maximum(costs, max_cost), len(weights)
    unit = (risks * sizes).max()
    masses = cp.Variable(len(risks), nonneg=True)
    limits = [
        (uses * sizes) @ masses <= samples * weights,
        (costs * sizes / max_cost) @ masses <= samples,
    ]
    program = cp.Problem(cp.Maximize((risks * sizes / unit) @ masses), limits)
    if not solve_program(program, budget, presolve="off"):
        return None
    mass_duals, multiplier = (np.maximum(limit.dual_value, 0) * unit for limit in limits)
    return masses.value * sizes / samples, mass_duals, float(multiplier) / max_cost
