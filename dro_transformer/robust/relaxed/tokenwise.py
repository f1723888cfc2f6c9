"""The token-wise bound, whose cost grows only in proportion to the tokens. This loads numba.

Each sample's moves are partitioned into subdomains. Each of those gets a bound on the loss of its
moves, and is charged the cost of the shortest, which gives envelopes above the true ones. Those
that decide the bound are split: by the length of the move, and by its mean shift, which is what all
tokens' attention shares.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Bools, Budget, Floats, Ints, at_most
from dro_transformer.layers import clip_to
from dro_transformer.layers.compiled import PROPAGATION, SHIFTS, Effort, pack_model
from dro_transformer.robust.envelopes import Envelopes, Points, join
from dro_transformer.robust.relaxed.ascent import AscentAttack, PerturbationSet, Starts, start_work
from dro_transformer.robust.relaxed.kernels import (
    COLUMNS,
    FAR,
    HIGH,
    LOW,
    NEAR,
    MoveRules,
    bound_subdomains,
)
from dro_transformer.robust.support import largest_losses

# Dual multipliers of a squared move of the target. Each gives a line above the loss. For those
# above 1 there is also the triangle inequality, which alone serves the highest.
_SOLVED_MULTIPLIERS = (math.inf, 4.0, 2.0, 1.4, 1.0, 0.6, 0.0)
_MULTIPLIERS = np.array([1e9, 1e6, 1e4, 1e3, 200, 50, 20, 8, *_SOLVED_MULTIPLIERS[1:]])

_MOST_AXES = 5
_LEAST_CUTS, _MOST_CUTS, _MOST_QUERIES = 6, 32, 400
_MOST_SUBDOMAINS = 500_000
_JOB_TOKENS = 256
_ASPECT = 7.0  # a subdomain's box is kept this much wider than its range of lengths
_HIGHEST = 0.7  # a sample's subdomains are split together down to this share of its greatest excess
_FINER = 1.5  # how much finer the work must be for the same moves to be bounded again
_TOLERANCE = 0.14  # of attention terms, in resolutions
_CUTS = 3.7  # times the root of a subdomain's length in resolutions
_QUERIES = 1.3  # for each squared cut
_LEAST_ROUND, _MOST_ROUND = 48, 2048  # subdomains that are split in one round
_CLIMBING, _LEAST_CLIMB = 0.15, 1e6  # the share of work for the lower bound, and its least portion
_DISCOUNT, _SLACK = 0.85, 0.25  # steer the multiplier at which subdomains are chosen
_CLOSE_ENOUGH = 1.25  # upper over lower, for a certificate, whose sampling error comes on top
_WORK_FACTOR = 32  # work counts so many times, since no amount of it would close the bracket

Bounded = tuple[Floats, Floats, float]  # a job's subdomains, their heights, and its work


class Leaves(NamedTuple):
    """Subdomains, with bounds on ``loss - multiplier · squared move of the target``."""

    samples: Ints
    subdomains: Floats
    heights: Floats
    resolutions: Floats  # of the bound propagation that gave the heights, as a length

    def take(self, rows: Ints) -> "Leaves":
        return Leaves._make(field[rows] for field in self)


def _concatenated(*parts: Leaves) -> Leaves:
    return Leaves._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def rules_of(perturbations: PerturbationSet) -> MoveRules:
    """Describe a perturbation set as the kernels take it."""
    setting = perturbations.network.setting
    movable = np.flatnonzero(setting.movable).copy()
    return MoveRules(
        perturbations.masses.copy(),
        perturbations.shares.copy(),
        setting.scored.copy(),
        movable,
        min(len(movable), _MOST_AXES),
        perturbations.on_grid,
        np.array(
            _SOLVED_MULTIPLIERS if perturbations.cost.moves_targets else _SOLVED_MULTIPLIERS[:1]
        ),
    )


class Subdomains:
    """A partition of each sample's moves. `envelopes` is a proved bound at every moment."""

    def __init__(self, perturbations: PerturbationSet):
        self._perturbations, setting = perturbations, perturbations.network.setting
        # The model clips its inputs, and a move from outside the box is longer than from its edge.
        self._x = clip_to(setting.grid, perturbations.centre.x)
        grid, x, count = setting.grid, self._x, len(perturbations.centre.x)
        movable = np.flatnonzero(setting.movable)
        PROPAGATION.require(setting.layer)
        self._model = pack_model(setting.layer, perturbations.network.weights)
        self._rules = rules_of(perturbations)
        shortest = (
            grid.step[movable].min(initial=setting.diameter) * perturbations.masses.min() ** 0.5
        )
        self._shortest = float(shortest * (1 - 1e-6)) * perturbations.on_grid

        subdomains, farthest = np.zeros((count, COLUMNS)), np.maximum(x - grid.low, grid.high - x)
        subdomains[:, NEAR] = self._shortest
        subdomains[:, FAR] = np.sqrt(perturbations.squared(farthest * setting.movable)) * (1 + 1e-6)
        for axis, c in enumerate(movable[:SHIFTS]):
            mean = x[..., c] @ perturbations.masses
            subdomains[:, LOW + axis] = grid.low[c] - mean
            subdomains[:, HIGH + axis] = grid.high[c] - mean
        largest = largest_losses(setting, perturbations.centre.y, perturbations.cost)
        heights = np.tile(largest[:, None], len(self._rules.target_multipliers))
        self.leaves = Leaves(np.arange(count), subdomains, heights, np.full(count, np.inf))
        self._unmoved = Envelopes.of(self._unmoved_points())
        self._points = self._vertices(self.leaves)
        self.envelopes = self._upper_envelopes()

    def choose(self, multiplier: float, floors: Floats, count: int) -> tuple[Ints, Bools]:
        """Pick up to `count` subdomains to split, and tell which of them to split by length.

        They are those whose bound on ``loss - multiplier · cost`` most exceeds their sample's entry
        of `floors`. A sample's bound falls only with all its highest subdomains, so those are taken
        together. One is split by length if charging it for its longest move would remove its
        excess.
        """
        (costs, losses), (samples, subdomains, _, resolutions) = self._points, self.leaves
        floors = np.maximum(floors, self._unmoved.dual(multiplier))
        excess = (losses - multiplier * costs).max(axis=1) - floors[samples]
        narrow = (
            _widths(subdomains).max(axis=1) < 1e-5 * self._perturbations.network.setting.diameter
        )
        excess[narrow & (resolutions < np.inf)] = 0
        highest = np.zeros(len(floors))
        np.maximum.at(highest, samples, excess)
        rows = np.flatnonzero((excess > 0) & (excess >= _HIGHEST * highest[samples]))
        priority = self._perturbations.centre.weights * highest
        priority /= np.maximum(np.bincount(samples[rows], minlength=len(floors)), 1)
        rows = rows[np.lexsort((-excess[rows], -priority[samples[rows]]))]
        rows = rows[: min(count, max(_MOST_SUBDOMAINS - len(samples), 0))]
        near, far = subdomains[rows][:, [NEAR, FAR]].T ** self._perturbations.cost.order
        return rows, multiplier * (far - near) > excess[rows]

    def split(
        self, rows: Ints, by_length: Bools
    ) -> tuple[Leaves, list[Ints], list[Callable[[], Bounded]]]:
        """Halve subdomains. Return the halves, and jobs that bound them, each with its rows."""
        parents, each = self.leaves.take(rows), np.arange(len(rows))
        inner, outer = parents.subdomains.copy(), parents.subdomains.copy()
        side = np.where(by_length, 0, _widths(inner).argmax(axis=1))
        low, high = np.where(side, LOW + side - 1, NEAR), np.where(side, HIGH + side - 1, FAR)
        start, stop = inner[each, low], inner[each, high]
        ladder = np.sqrt(np.maximum(inner[:, NEAR], inner[:, FAR] / 6) * inner[:, FAR])
        inner[each, high] = outer[each, low] = np.where(side, (start + stop) / 2, ladder)
        halves = _concatenated(
            parents._replace(subdomains=inner), parents._replace(subdomains=outer)
        )
        subdomains, longest = halves.subdomains, halves.subdomains[:, FAR, None]
        subdomains[:, LOW:HIGH] = np.maximum(subdomains[:, LOW:HIGH], -longest)
        subdomains[:, HIGH:] = np.minimum(subdomains[:, HIGH:], longest)

        # The outer half of a split by length has its parent's moves, so only finer work helps it.
        resolutions = _widths(subdomains).max(axis=1) / _ASPECT
        stale = np.concatenate([np.ones(len(rows), bool), side > 0])
        stale |= resolutions * _FINER < halves.resolutions
        halves.resolutions[stale] = resolutions[stale]
        cuts, efforts = self._efforts(subdomains[:, FAR], resolutions)
        x, y = self._x, self._perturbations.centre.y
        size, pending = max(_JOB_TOKENS // x.shape[1], 1), np.flatnonzero(stale)
        parts = [pending[at : at + size] for at in range(0, len(pending), size)]
        task = partial(bound_subdomains, self._model, self._rules)
        jobs: list[Callable[[], Bounded]] = [
            partial(task, x[k], y[k], subdomains[part], cuts[part], [efforts[row] for row in part])
            for part in parts
            for k in [halves.samples[part]]
        ]
        return halves, parts, jobs

    def replace(self, rows: Ints, halves: Leaves, parts: list[Ints], found: list[Bounded]) -> None:
        """Replace subdomains by their halves. A half that was not bounded keeps the old bound."""
        for part, (subdomains, heights, _) in zip(parts, found, strict=False):
            halves.subdomains[part] = subdomains
            halves.heights[part] = np.fmin(halves.heights[part], heights)
        halves = halves.take(np.flatnonzero(halves.heights[:, 0] > -np.inf))
        kept = np.delete(np.arange(len(self.leaves.samples)), rows)
        (costs, losses), (new_costs, new_losses) = self._points, self._vertices(halves)
        points = np.vstack([costs[kept], new_costs]), np.vstack([losses[kept], new_losses])
        self.leaves, self._points = _concatenated(self.leaves.take(kept), halves), points
        self.envelopes = self._upper_envelopes()

    def _efforts(self, lengths: Floats, resolutions: Floats) -> tuple[Ints, list[Effort]]:
        """Return the cuts per axis and the effort of bound propagation for each subdomain.

        Wider models get no more work, but coarser work.
        """
        cuts = np.clip(_CUTS * np.sqrt(lengths / (resolutions + 1e-300)), _LEAST_CUTS, _MOST_CUTS)
        _, heads, dim, _ = self._model.V.shape
        queries = np.clip(_QUERIES * cuts**2 * 2 / (heads * dim), 1, _MOST_QUERIES).astype(int)
        along = np.rint((2 * cuts) ** (2 / max(self._rules.axes, 2)) / 2).astype(np.int64)
        return along, list(map(Effort, (_TOLERANCE * resolutions).tolist(), queries.tolist()))

    def _unmoved_points(self) -> Points:
        """Return points above the losses of unmoved inputs, which subdomains on a grid omit."""
        perturbations, own = self._perturbations, self._perturbations.own
        if not (perturbations.on_grid and perturbations.cost.moves_targets):
            return own._replace(atoms=own.samples)
        loss, y = perturbations.network.setting.loss, perturbations.centre.y
        outputs, heights = perturbations.network.outputs(perturbations.centre.x), [own.losses]
        for multiplier in _SOLVED_MULTIPLIERS[1:]:
            targets = perturbations.best_targets(outputs, y, np.array(multiplier))
            heights.append(loss(outputs, targets) - multiplier * loss(targets, y))
        still = np.zeros((len(y), COLUMNS))
        costs, losses = self._vertices(Leaves(own.samples, still, np.transpose(heights), own.costs))
        samples = own.samples.repeat(costs.shape[1])
        return Points(samples, costs.ravel(), losses.ravel(), samples)

    def _vertices(self, leaves: Leaves) -> tuple[Floats, Floats]:
        """Return costs and losses of points whose envelope lies above each subdomain's moves."""
        cost = self._perturbations.cost
        near = leaves.subdomains[:, NEAR, None]
        fixed = leaves.heights[:, :1]
        if not cost.moves_targets:
            return cost(near**2, np.zeros_like(near)), fixed
        steep = _MULTIPLIERS > 1
        lines = np.full((len(near), len(_MULTIPLIERS)), np.inf)
        lines[:, steep] = fixed * (_MULTIPLIERS[steep] / (_MULTIPLIERS[steep] - 1))
        solved = lines[:, 1 - len(_SOLVED_MULTIPLIERS) :]
        solved[:] = np.minimum(solved, leaves.heights[:, 1:])
        # A bound at a lower multiplier holds at a higher one too.
        lines = np.minimum.accumulate(lines[:, ::-1], axis=1)[:, ::-1]
        # Each line serves from where it meets the one before to where it meets the next.
        crossings = np.column_stack([0 * near, np.diff(lines) / -np.diff(_MULTIPLIERS)])
        squares = np.maximum.accumulate(crossings, axis=1)
        losses = lines + _MULTIPLIERS * squares
        losses[:, 1:] = np.maximum(
            losses[:, 1:], lines[:, :-1] + _MULTIPLIERS[:-1] * squares[:, 1:]
        )
        return cost(near**2, squares), losses * (1 + 1e-12)

    def _upper_envelopes(self) -> Envelopes:
        """Return the envelopes of all subdomains' points and of the unmoved inputs'."""
        costs, losses = self._points
        samples = self.leaves.samples.repeat(costs.shape[1])
        points = Points(samples, costs.ravel(), losses.ravel(), samples)
        return Envelopes.of(join([self._unmoved.vertices, points]))


def _widths(subdomains: Floats) -> Floats:
    """Return each subdomain's width in the length of the move, scaled, and in each mean shift."""
    lengths = _ASPECT * (subdomains[:, FAR] - subdomains[:, NEAR])
    return np.column_stack([lengths, subdomains[:, HIGH:] - subdomains[:, LOW:HIGH]])


class TokenwiseAttack(AscentAttack):
    """A bracket that narrows for as long as it is given, and seldom closes.

    Each round splits the subdomains that decide the upper bound, and climbs from them and from the
    best moves known. It covers the Transformer alone, without a linear path.
    """

    def __init__(self, perturbations: PerturbationSet):
        super().__init__(perturbations.without_linear_path())
        self._subdomains, self._bounding = Subdomains(self.perturbations), 0.0

    @property
    def _work(self) -> float:
        return self._bounding + self._climbing

    def upper(self, max_cost: float) -> float:
        found, tolerance = self.plan(max_cost).value, self.perturbations.network.setting.tolerance
        bound = (
            self._subdomains.envelopes.spend(self.weights, max_cost).value if max_cost else found
        )
        lower = at_most(found, bound, 1e3 * tolerance + 1e-12 * bound)
        return found if bound - lower <= tolerance else bound

    def dual(self, multiplier: float) -> Floats:
        return self._subdomains.envelopes.dual(multiplier)

    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        limit = self._work + work
        while self._work < limit and not budget.stop_reason():
            if not (left := [one for one in max_costs if self.gap(one) > budget.gap]):
                return
            self.advance(left[self._rounds % len(left)], budget)
            self.report(max_costs[-1], budget)

    def tighten_duals(
        self, multipliers: Floats, max_cost: float, budget: Budget, work: float
    ) -> None:
        limit = self._work + work
        while self._work < limit and not budget.stop_reason():
            if self.upper(max_cost) <= _CLOSE_ENOUGH * self.plan(max_cost).value:
                return
            self.advance(max_cost, budget)
            budget.report("attacking")

    def advance(self, max_cost: float, budget: Budget) -> None:
        """Do one round of splitting and climbing."""
        subdomains, before = self._subdomains, self._work
        found = self.plan(max_cost).multiplier
        proved = subdomains.envelopes.spend(self.weights, max_cost).multiplier
        # The gap is a difference of multipliers, which long moves decide, and a slack at the higher
        # one, which short moves do. Those are fewer, so the slack is kept the smaller part.
        rise = max(proved - found, 0.0)
        slack = self.gap(max_cost) - rise * max_cost
        aim = found + rise * (1 / _DISCOUNT if slack > _SLACK * rise * max_cost else _DISCOUNT)
        count = min(max(len(subdomains.leaves.samples) // 12, _LEAST_ROUND), _MOST_ROUND)
        rows, by_length = subdomains.choose(aim, self.envelopes.dual(aim), count)
        owed, climbs = _CLIMBING * self._work - self._climbing, []
        if self._rounds < 2 or not len(rows):
            climbs = self._climbs(found)
        elif owed >= max(_LEAST_CLIMB, start_work(self.perturbations)):
            climbs = self._climbs(found, owed, partial(self._starts_in, rows))
        halves, parts, jobs = subdomains.split(rows, by_length)
        reports: list[Any] = budget.map([*climbs, *jobs], cluster=True)
        points, bounded = reports[: len(climbs)], reports[len(climbs) :]
        self._bounding += sum(work for _, _, work in bounded) + 10 * len(subdomains.leaves.samples)
        self._gather(points)
        subdomains.replace(rows, halves, parts, bounded)
        budget.spend(_WORK_FACTOR * (self._work - before))

    def _starts_in(self, rows: Ints, count: int, rng: np.random.Generator) -> Starts:
        """Draw starts for `climb` in the subdomains `rows`."""
        samples, subdomains, _, _ = self._subdomains.leaves.take(rng.choice(rows, count))
        lengths, shape = subdomains[:, FAR], self.perturbations.centre.x.shape[1:]
        moves = 0.1 * rng.standard_normal((count, *shape)) * lengths[:, None, None]
        shifts = rng.uniform(subdomains[:, LOW:HIGH], subdomains[:, HIGH:])
        movable = np.flatnonzero(self.perturbations.network.setting.movable)
        for axis, c in enumerate(movable[:SHIFTS]):
            moves[..., c] += shifts[:, axis, None]
        return Starts(samples, lengths, moves)
