"""Some samples and their ball as flat arrays, in which all distances are Euclidean."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer.measures import Law
from dro_transformer.model import Setting
from dro_transformer.robust.ball import WassersteinBall, kind_of
from dro_transformer.robust.floor.functions import FunctionClass, numbered
from dro_transformer.search import Run

_MOST_ORDERS = 24
_INSIDE = 1 - 1e-5  # of the way from a cell's level to its boundary


@dataclass(frozen=True, eq=False)
class Side:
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
    def of(cls, setting: Setting, masses: Floats, mask: Bools) -> "Side":
        grid = setting.grid
        token, coordinate = np.nonzero(np.outer(masses, mask))
        unit = setting.diameter / np.sqrt(masses[token])
        step, top = grid.step[coordinate] / unit, (grid.high - grid.low)[coordinate] / unit
        return cls(token, coordinate, grid.low[coordinate], unit, step, top)

    def rows(self, sequences: Floats) -> Floats:
        return np.asarray((sequences[:, self.token, self.coordinate] - self.low) / self.unit)

    def written(self, sequences: Floats, rows: Floats) -> Floats:
        """Return the sequences with these rows in place of their own."""
        changed = sequences.copy()
        changed[:, self.token, self.coordinate] = self.low + rows * self.unit
        return changed

    def nearest(self, rows: Floats) -> Floats:
        return np.rint(rows / self.step) * self.step


class Ground:
    """Where meetings are sought. A *view* is a sample with its tokens in one of several orders.

    Attributes
    ----------
    x, y : ndarray, shapes (views, inputs) and (views, targets)
    owner, kind : ndarray, shape (views,)
        Each view's sample. Only views of one kind can meet: they agree where inputs may not move.
    reach : ndarray, shape (inputs,)
        How far from a meeting point an input may stay, since rounding takes it there.
    """

    def __init__(
        self,
        setting: Setting,
        ball: WassersteinBall,
        functions: FunctionClass,
        samples: Law,
    ):
        self.ball, self.functions, self.tokens = ball, functions, setting.tokens
        x, y, scored_masses = samples.x, samples.y, setting.loss.masses
        self.inputs = Side.of(setting, setting.metric.masses, setting.movable)
        self.targets = Side.of(setting, scored_masses, setting.scored)
        self.on_grid = not kind_of(ball).raw
        self.reach = self.inputs.step * (_INSIDE / 2 * (functions.rounded and not self.on_grid))
        orders = _orders(x, scored_masses > 0 if functions.permutable else None)
        self.samples = len(x)
        self.owner = np.repeat(np.arange(len(x)), orders.shape[1])
        self._orders = orders.reshape(-1, setting.tokens)
        self._x, self._y = (side[self.owner[:, None], self._orders] for side in (x, y))
        self.x, self.y = self.inputs.rows(self._x), self.targets.rows(self._y)
        seen = setting.grid.quantize(self._x) if functions.rounded else self._x
        self.kind = numbered(seen[..., ~setting.movable].reshape(len(seen), -1))

    def place(self, points: Floats) -> Floats:
        """Return the nearest points at which a meeting can be."""
        inside = np.clip(points, 0, self.inputs.top)
        return self.inputs.nearest(inside) if self.on_grid or self.functions.rounded else inside

    def output(self, means: Floats) -> Floats:
        """Return the best outputs for targets with these means."""
        return self.targets.nearest(means) if self.functions.rounded else means

    def cost(self, inputs: Floats, targets: Floats) -> Floats:
        """Return ``d^p`` from the distances that inputs and targets move."""
        weight = self.ball.label_weight
        return np.asarray(
            (inputs + weight * targets if weight < math.inf else inputs) ** self.ball.order
        )

    def sequences(self, views: Ints, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return moved views as tokens in the box, in the order of their own samples."""
        back = np.arange(len(views))[:, None], np.argsort(self._orders[views], axis=1)
        inputs = self.inputs.written(self._x[views], x)
        return inputs[back], self.targets.written(self._y[views], y)[back]


def _orders(x: Floats, scored: Bools | None) -> Ints:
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


_MOST_SEATS = 10
_SWEEPS = 3  # of one climb. Each moves the point, then admits members and trades shares.
_ADMISSIONS = 3
_TRADES = 6
_PUSHES = np.array([0.03, 0.15, 0.6, 2.5])  # how far a target moves away, over its error


class Meetings(NamedTuple):
    """Many meetings, each with the same number of seats.

    Attributes
    ----------
    point : ndarray, shape (meetings, inputs)
    depth : ndarray, shape (meetings,)
        How many leading tokens the members share: all, unless the functions are causal.
    views, shares : ndarray, shape (meetings, seats)
        The members, and their parts of the meeting's mass, which sum to 1.
    targets : ndarray, shape (meetings, seats, targets)
    """

    point: Floats
    depth: Ints
    views: Ints
    shares: Floats
    targets: Floats

    def take(self, rows: Ints) -> "Meetings":
        return Meetings._make(field[rows] for field in self)


class Prices(NamedTuple):
    """Of a unit of each sample's mass, and of a unit of the budget."""

    samples: Floats
    budget: float


def joined(parts: Sequence[Meetings]) -> Meetings:
    return Meetings._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def alone(ground: Ground, views: Ints) -> Meetings:
    """Return meetings in which one view stays where it is."""
    seats = min(ground.y.shape[1] + 3, _MOST_SEATS)
    members = np.tile(views[:, None], seats)
    shares = np.zeros(members.shape)
    shares[:, 0] = 1
    depth = np.full(len(views), ground.tokens)
    return Meetings(ground.place(ground.x[views]), depth, members, shares, ground.y[members])


def arrivals(ground: Ground, meetings: Meetings, views: Ints) -> Floats:
    """Return the nearest inputs at which views, of shape (meetings, any), take part."""
    reach = np.where(ground.inputs.token < meetings.depth[:, None], ground.reach, np.inf)
    low, high = (meetings.point - reach)[:, None], (meetings.point + reach)[:, None]
    return np.minimum(np.maximum(ground.x[views], low), high)


def appraise(ground: Ground, meetings: Meetings) -> tuple[Floats, Floats]:
    """Return the worth and the cost of a unit of each meeting's mass."""
    shared = ground.targets.token < meetings.depth[:, None]
    together = ground.output(_mean(meetings.shares, meetings.targets))[:, None]
    outputs = np.where(shared[:, None], together, ground.output(meetings.targets))
    worth = _squares(meetings.targets - outputs)
    costs = _costs(ground, meetings, meetings.views, meetings.targets)
    return np.vecdot(meetings.shares, worth), np.vecdot(meetings.shares, costs)


def starts(ground: Ground, known: Meetings, count: int, rng: np.random.Generator) -> Meetings:
    """Return known meetings, most of them displaced, and new ones at or between two samples."""
    old = known.take(rng.choice(len(known.point), 2 * count // 3))
    step, width = ground.inputs.step, len(ground.inputs.step)
    chance = rng.choice([0, 1, 1, 3], (len(old.point), 1)) / max(width, 1)
    jumps = rng.choice([-1, 1], old.point.shape) * (rng.random(old.point.shape) < chance)
    first, second = rng.integers(len(ground.x), size=(2, count - len(old.point)))
    new = alone(ground, first)
    way = rng.choice([0, 0.25, 0.5], (len(first), 1)) * (ground.x[second] - ground.x[first])
    if ground.functions.causal:
        new.depth[::2] = rng.integers(1, ground.tokens + 1, len(new.depth[::2]))
    if ground.ball.label_weight < math.inf:  # a sample can meet itself, with a target in a corner
        corners = rng.integers(2, size=new.targets[::2, 1].shape)
        new.targets[::2, 1], new.shares[::2, :2] = corners * ground.targets.top, 0.5
    old = old._replace(point=ground.place(old.point + jumps * step))
    return joined([old, new._replace(point=ground.place(new.point + way))])


class Climb:
    """A local search from each of some meetings, which it changes in place."""

    def __init__(self, ground: Ground, start: Meetings, prices: Prices, rng: np.random.Generator):
        self._ground, self._now, self._prices, self._rng = ground, start, prices, rng
        self._rows = np.arange(len(start.point))
        self._shared: Bools = ground.targets.token < start.depth[:, None]
        self._best = start.take(self._rows)
        self._profits = np.full(len(self._rows), -np.inf)

    def run(self) -> tuple[Meetings, Floats]:
        """Return the best meeting on each way, and its worth less its price."""
        for sweep in range(_SWEEPS):
            if sweep:
                self._move_points()
            fares = self._fares()
            for admission in range(_ADMISSIONS):
                self._admit(fares)
                # Rounded outputs give the worth kinks, which only shrinking steps can settle on.
                done = (sweep * _ADMISSIONS + admission) / (_SWEEPS * _ADMISSIONS)
                self._trade(0.1**done if self._ground.functions.rounded else 1.0)
        return self._best, self._profits

    def _outputs(self) -> Floats:
        return self._ground.output(_mean(self._now.shares, self._now.targets))

    def _charges(self, views: Ints, targets: Floats) -> Floats:
        """Return the price of members, less their own rounding errors in the unshared tokens."""
        ground, prices = self._ground, self._prices
        charges = prices.budget * _costs(ground, self._now, views, targets)
        if ground.functions.causal:
            charges -= _squares((targets - ground.output(targets)) * ~self._shared[:, None])
        return np.asarray(charges + prices.samples[ground.owner[views]])

    def _fares(self) -> Floats:
        """Return about what it costs to bring each view to each meeting."""
        ground, now = self._ground, self._now
        shared = ground.inputs.token < now.depth[:, None]
        fares = _all_squares(now.point, ground.x, shared)
        np.sqrt(np.maximum(fares, 0, out=fares), out=fares)
        if ground.reach.any():
            np.maximum(fares - np.float32(np.linalg.norm(ground.reach) / 2), 0, out=fares)
        fares **= ground.ball.order
        fares *= self._prices.budget
        fares += self._prices.samples[ground.owner].astype(np.float32)
        if ground.kind.any():
            fares[ground.kind[now.views[:, :1]] != ground.kind] = np.inf
        return fares

    def _admit(self, fares: Floats) -> None:
        """Give the seat with the least share to the best member for the present outputs."""
        ground, now, rows, outputs = self._ground, self._now, self._rows, self._outputs()
        gains = _all_squares(outputs, ground.y, self._shared)
        gains -= fares
        # The best view that has no seat yet, if there is one.
        gains[rows[:, None], now.views] = np.finfo(np.float32).min
        views = gains.argmax(axis=1)[:, None]
        targets = ground.y[views]
        if ground.ball.label_weight < math.inf:
            seated = now.views[rows, (now.shares * self._rng.random(now.shares.shape)).argmax(1)]
            views = np.column_stack([views, seated, fares.argmin(axis=1)])
            targets = self._moved_targets(ground.y[views], outputs)
            views = np.repeat(views, targets.shape[1] // views.shape[1], axis=1)
        errors = _squares((targets - outputs[:, None]) * self._shared[:, None])
        chosen = (errors - self._charges(views, targets)).argmax(axis=1)
        seat = now.shares.argmin(axis=1)
        now.views[rows, seat], now.targets[rows, seat] = views[rows, chosen], targets[rows, chosen]
        now.shares[rows, seat] = 0
        now.shares[:] /= now.shares.sum(axis=1, keepdims=True)

    def _moved_targets(self, own: Floats, outputs: Floats) -> Floats:
        """Return several places for each target: its own, and the best at some prices of moving."""
        side, rng = self._ground.targets, self._rng
        own, outputs = own[:, :, None], outputs[:, None, None]
        pushes = _PUSHES[:, None] * np.exp(rng.uniform(-0.8, 0.8, (len(own), 1, 1, 1)))
        away = np.clip(own + pushes * (own - outputs), 0, side.top)
        if self._ground.on_grid:
            away = side.nearest(away)
        # Below a price of 1 for a squared move, each coordinate goes to one of its ends.
        price = rng.random((len(own), 1, 2, 1)) * [[1], [0.3]]
        ends = side.top * (side.top - 2 * outputs > price * (side.top - 2 * own))
        places = np.concatenate([own, away, ends], axis=2)
        places = np.where(self._shared[:, None, None], places, own)
        return places.reshape(len(own), -1, places.shape[-1])

    def _trade(self, pace: float) -> None:
        """Pass mass from the worst member to the best: pairwise steps of Frank and Wolfe."""
        now, rows = self._now, self._rows
        shares, targets = now.shares, now.targets * self._shared[:, None]
        own = _squares(targets) - self._charges(now.views, now.targets)
        profits, best = self._profits.copy(), shares.copy()
        for _ in range(_TRADES):
            outputs = self._ground.output(_mean(shares, targets))
            scores = own - 2 * (targets @ outputs[..., None])[..., 0]
            reached = np.vecdot(shares, scores) + _squares(outputs)
            np.copyto(best, shares, where=(reached > profits)[:, None])
            np.maximum(profits, reached, out=profits)
            up, down = scores.argmax(axis=1), np.where(shares > 0, scores, np.inf).argmin(axis=1)
            bend = 2 * _squares(targets[rows, up] - targets[rows, down]) + 1e-30
            step = pace * (scores[rows, up] - scores[rows, down]) / bend
            step = np.minimum(step, shares[rows, down])
            shares[rows, down] -= step
            shares[rows, up] += step
        better = profits > self._profits
        for kept, field in zip(self._best, now._replace(shares=best), strict=True):
            kept[better] = field[better]
        self._profits = profits

    def _move_points(self) -> None:
        """Take Weiszfeld's steps toward the cheapest point for the present members."""
        ground, now = self._ground, self._now
        homes, point = ground.x[now.views], now.point
        shared = (ground.inputs.token < now.depth[:, None])[:, None]
        moved = np.sqrt(_squares(now.targets - ground.y[now.views]))
        for _ in range(4):
            ways = np.sqrt(_squares((homes - point[:, None]) * shared)) + 1e-4
            pulls = now.shares * ground.cost(ways, moved) / ways
            pulls /= ground.cost(ways, moved) ** (1 / ground.ball.order)
            point = _mean(pulls / pulls.sum(axis=1, keepdims=True), homes)
        heaviest = homes[self._rows, now.shares.argmax(axis=1)]
        points = np.stack([now.point, ground.place(point), ground.place(heaviest)])
        costs = [_costs(ground, now._replace(point=p), now.views, now.targets) for p in points]
        now.point[:] = points[np.vecdot(costs, now.shares).argmin(axis=0), self._rows]


def _costs(ground: Ground, meetings: Meetings, views: Ints, targets: Floats) -> Floats:
    ways = arrivals(ground, meetings, views) - ground.x[views]
    return ground.cost(np.sqrt(_squares(ways)), np.sqrt(_squares(targets - ground.y[views])))


def _mean(shares: Floats, rows: Floats) -> Floats:
    return np.asarray((shares[:, None] @ rows)[:, 0])


def _squares(rows: Floats) -> Floats:
    return np.asarray(np.einsum("...e,...e->...", rows, rows))


def _all_squares(first: Floats, second: Floats, counted: Bools) -> Floats:
    """Return rough squared distances between all rows, over the entries that the first count."""
    left = np.column_stack([_squares(first * counted), -2 * first * counted, counted])
    right = np.column_stack([np.ones(len(second)), second, second**2])
    return np.asarray(left.astype(np.float32) @ right.astype(np.float32).T)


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
