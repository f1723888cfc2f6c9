"""Envelopes above the true ones, from shells that cover all moves. Importing this loads numba.

Each shell bounds the loss of its moves, and is charged the cost of the shortest. Those that decide
the bound are split: by length, and by the mean shift, which is what all tokens' attention shares.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer.layers.reach import SHIFTS, Effort, stack_of
from dro_transformer.robust.envelopes import Envelopes, Points, join
from dro_transformer.robust.relaxed.ascent import Territory
from dro_transformer.robust.relaxed.kernels import (
    COLUMNS,
    FAR,
    HIGH,
    LOW,
    NEAR,
    Rules,
    bound_shells,
)

# Prices of a squared move of the target. Each gives a line above the loss. For those above 1 there
# is also the triangle inequality, which alone serves the highest.
_SOLVED_PRICES = (math.inf, 4.0, 2.0, 1.4, 1.0, 0.6, 0.0)
_PRICES = np.array([1e9, 1e6, 1e4, 1e3, 200, 50, 20, 8, *_SOLVED_PRICES[1:]])

_MOST_AXES = 5
_LEAST_CUTS, _MOST_CUTS, _MOST_QUERIES = 6, 32, 400
_MOST_SHELLS = 500_000
_JOB_TOKENS = 256
_ASPECT = 7.0  # a shell's box is kept this much wider than its range of lengths
_HIGHEST = 0.7  # a sample's shells are split together down to this share of its greatest excess
_FINER = 1.5  # how much finer the work must be for the same moves to be bounded again
_TOLERANCE = 0.14  # of attention terms, in grains
_CUTS, _QUERIES = 3.7, 1.3  # times the root of a shell's length in grains, and per squared cut

Bounded = tuple[Floats, Floats, float]  # a job's shells, their heights, and its work


class Leaves(NamedTuple):
    """Shells, with a bound on ``loss - price · squared move of the target`` for each price."""

    samples: Ints
    shells: Floats
    heights: Floats
    grains: Floats  # how fine the work was that gave the heights, as a length

    def take(self, rows: Ints) -> "Leaves":
        return Leaves._make(field[rows] for field in self)


def _joined(*parts: Leaves) -> Leaves:
    return Leaves._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def rules_of(territory: Territory) -> Rules:
    setting = territory.network.setting
    movable = np.flatnonzero(setting.movable).copy()
    return Rules(
        territory.masses.copy(),
        territory.shares.copy(),
        setting.scored.copy(),
        movable,
        min(len(movable), _MOST_AXES),
        territory.on_grid,
        np.array(_SOLVED_PRICES if territory.cost.moves_targets else _SOLVED_PRICES[:1]),
    )


class Shells:
    """A partition of each sample's moves. `envelopes` is a proved bound at every moment."""

    def __init__(self, territory: Territory):
        self._territory, setting = territory, territory.network.setting
        grid, x, count = setting.grid, territory.centre.x, len(territory.centre.x)
        movable = np.flatnonzero(setting.movable)
        self._stack = stack_of(setting.layer, territory.network.weights)
        self._rules = rules_of(territory)
        shortest = grid.step[movable].min(initial=setting.diameter) * territory.masses.min() ** 0.5
        self._shortest = float(shortest * (1 - 1e-6)) * territory.on_grid

        shells, farthest = np.zeros((count, COLUMNS)), np.maximum(x - grid.low, grid.high - x)
        shells[:, NEAR] = self._shortest
        shells[:, FAR] = np.sqrt(territory.squared(farthest * setting.movable)) * (1 + 1e-6)
        for axis, c in enumerate(movable[:SHIFTS]):
            mean = x[..., c] @ territory.masses
            shells[:, LOW + axis], shells[:, HIGH + axis] = grid.low[c] - mean, grid.high[c] - mean
        heights = np.full((count, len(self._rules.target_prices)), setting.loss.largest())
        self.leaves = Leaves(np.arange(count), shells, heights, np.full(count, np.inf))
        self._unmoved = Envelopes.of(self._unmoved_points())
        self._points = self._vertices(self.leaves)
        self.envelopes = self._hull()

    def choose(self, price: float, floors: Floats, count: int) -> tuple[Ints, Bools]:
        """Return up to `count` shells that rise most above each sample's `floors`, at a price.

        A sample's bound falls only with all its highest shells, so those are taken together.
        Also tells which would lose that rise if they were charged for their longest move.
        """
        (costs, losses), (samples, shells, _, grains) = self._points, self.leaves
        floors = np.maximum(floors, self._unmoved.dual(price))
        excess = (losses - price * costs).max(axis=1) - floors[samples]
        narrow = _widths(shells).max(axis=1) < 1e-5 * self._territory.network.setting.diameter
        excess[narrow & (grains < np.inf)] = 0
        highest = np.zeros(len(floors))
        np.maximum.at(highest, samples, excess)
        rows = np.flatnonzero((excess > 0) & (excess >= _HIGHEST * highest[samples]))
        worth = self._territory.centre.weights * highest
        worth /= np.maximum(np.bincount(samples[rows], minlength=len(floors)), 1)
        rows = rows[np.lexsort((-excess[rows], -worth[samples[rows]]))]
        rows = rows[: min(count, max(_MOST_SHELLS - len(samples), 0))]
        near, far = shells[rows][:, [NEAR, FAR]].T ** self._territory.cost.order
        return rows, price * (far - near) > excess[rows]

    def split(
        self, rows: Ints, by_length: Bools
    ) -> tuple[Leaves, list[Ints], list[Callable[[], Bounded]]]:
        """Halve shells. Return the halves, and jobs that bound them, each with its rows."""
        parents, each = self.leaves.take(rows), np.arange(len(rows))
        inner, outer = parents.shells.copy(), parents.shells.copy()
        side = np.where(by_length, 0, _widths(inner).argmax(axis=1))
        low, high = np.where(side, LOW + side - 1, NEAR), np.where(side, HIGH + side - 1, FAR)
        start, stop = inner[each, low], inner[each, high]
        ladder = np.sqrt(np.maximum(inner[:, NEAR], inner[:, FAR] / 6) * inner[:, FAR])
        inner[each, high] = outer[each, low] = np.where(side, (start + stop) / 2, ladder)
        halves = _joined(parents._replace(shells=inner), parents._replace(shells=outer))
        shells, reach = halves.shells, halves.shells[:, FAR, None]
        shells[:, LOW:HIGH] = np.maximum(shells[:, LOW:HIGH], -reach)
        shells[:, HIGH:] = np.minimum(shells[:, HIGH:], reach)

        # The outer half of a split by length has its parent's moves, so only finer work helps it.
        grains = _widths(shells).max(axis=1) / _ASPECT
        stale = np.concatenate([np.ones(len(rows), bool), side > 0])
        stale |= grains * _FINER < halves.grains
        halves.grains[stale] = grains[stale]
        cuts, efforts = self._fineness(shells[:, FAR], grains)
        x, y = self._territory.centre.x, self._territory.centre.y
        size, pending = max(_JOB_TOKENS // x.shape[1], 1), np.flatnonzero(stale)
        parts = [pending[at : at + size] for at in range(0, len(pending), size)]
        task = partial(bound_shells, self._stack, self._rules)
        jobs: list[Callable[[], Bounded]] = [
            partial(task, x[k], y[k], shells[part], cuts[part], [efforts[row] for row in part])
            for part in parts
            for k in [halves.samples[part]]
        ]
        return halves, parts, jobs

    def replace(self, rows: Ints, halves: Leaves, parts: list[Ints], found: list[Bounded]) -> None:
        """Put the halves in their shells' place. One that was not bounded keeps its parent's."""
        for part, (shells, heights, _) in zip(parts, found, strict=False):
            halves.shells[part], halves.heights[part] = (
                shells,
                np.fmin(halves.heights[part], heights),
            )
        halves = halves.take(np.flatnonzero(halves.heights[:, 0] > -np.inf))
        kept = np.delete(np.arange(len(self.leaves.samples)), rows)
        (costs, losses), (new_costs, new_losses) = self._points, self._vertices(halves)
        points = np.vstack([costs[kept], new_costs]), np.vstack([losses[kept], new_losses])
        self.leaves, self._points = _joined(self.leaves.take(kept), halves), points
        self.envelopes = self._hull()

    def _fineness(self, lengths: Floats, grains: Floats) -> tuple[Ints, list[Effort]]:
        """Return how finely to work on shells. Wider models get no more work, but coarser work."""
        cuts = np.clip(_CUTS * np.sqrt(lengths / (grains + 1e-300)), _LEAST_CUTS, _MOST_CUTS)
        _, heads, dim, _ = self._stack.V.shape
        queries = np.clip(_QUERIES * cuts**2 * 2 / (heads * dim), 1, _MOST_QUERIES).astype(int)
        along = np.rint((2 * cuts) ** (2 / max(self._rules.axes, 2)) / 2).astype(np.int64)
        return along, list(map(Effort, (_TOLERANCE * grains).tolist(), queries.tolist()))

    def _unmoved_points(self) -> Points:
        """Return points above the losses of the inputs as they are, which a grid's shells omit."""
        territory, own = self._territory, self._territory.own
        if not (territory.on_grid and territory.cost.moves_targets):
            return own._replace(atoms=own.samples)
        loss, y = territory.network.setting.loss, territory.centre.y
        outputs, heights = territory.network.outputs(territory.centre.x), [own.losses]
        for price in _SOLVED_PRICES[1:]:
            targets = territory.flee(outputs, y, np.array(price))
            heights.append(loss(outputs, targets) - price * loss(targets, y))
        still = np.zeros((len(y), COLUMNS))
        costs, losses = self._vertices(Leaves(own.samples, still, np.transpose(heights), own.costs))
        samples = own.samples.repeat(costs.shape[1])
        return Points(samples, costs.ravel(), losses.ravel(), samples)

    def _vertices(self, leaves: Leaves) -> tuple[Floats, Floats]:
        """Return the costs and losses of points whose envelope lies above each shell's moves."""
        cost, near, fixed = (
            self._territory.cost,
            leaves.shells[:, NEAR, None],
            leaves.heights[:, :1],
        )
        if not cost.moves_targets:
            return cost(near**2, np.zeros_like(near)), fixed
        steep = _PRICES > 1
        lines = np.full((len(near), len(_PRICES)), np.inf)
        lines[:, steep] = fixed * (_PRICES[steep] / (_PRICES[steep] - 1))
        solved = lines[:, 1 - len(_SOLVED_PRICES) :]
        solved[:] = np.minimum(solved, leaves.heights[:, 1:])
        lines = np.minimum.accumulate(lines[:, ::-1], axis=1)[:, ::-1]  # a lower price's holds too
        # Each line serves from where it meets the one before to where it meets the next.
        meetings = np.column_stack([0 * near, np.diff(lines) / -np.diff(_PRICES)])
        squares = np.maximum.accumulate(meetings, axis=1)
        losses = lines + _PRICES * squares
        losses[:, 1:] = np.maximum(losses[:, 1:], lines[:, :-1] + _PRICES[:-1] * squares[:, 1:])
        return cost(near**2, squares), losses * (1 + 1e-12)

    def _hull(self) -> Envelopes:
        costs, losses = self._points
        samples = self.leaves.samples.repeat(costs.shape[1])
        points = Points(samples, costs.ravel(), losses.ravel(), samples)
        return Envelopes.of(join([self._unmoved.vertices, points]))


def _widths(shells: Floats) -> Floats:
    """Return the range of lengths, which counts more, and the sides of the box."""
    lengths = _ASPECT * (shells[:, FAR] - shells[:, NEAR])
    return np.column_stack([lengths, shells[:, HIGH:] - shells[:, LOW:HIGH]])
