"""A last layer that is a lattice or a product, searched by its structure.

An output is a feed-forward term plus a mixing term. Each is tabulated once, so an action costs one
addition for each coordinate. The loss is a sum over coordinates, so once a lattice's hidden units
and scores are fixed, each row of ``W`` and ``V`` is chosen alone.

A tile is a range of groups of feed-forward parts, with a range of scores. Tiles take the place of
the last layer's actions in the tree, but the indices in one tile are scattered.

The kernel adds in another order than the layer, so at a rounding boundary their levels could
differ. Its outputs are therefore pulled towards their targets by more than the round-off, which
makes its losses lower bounds. The policies that it keeps are evaluated exactly. If one turns out
worse, it may have displaced others, and the tile is searched again with none displaced. Where only
values above a given one count, all policies whose bound is not above it are evaluated too.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from dro_transformer._support import Array, Floats, Ids, Ints, distinct_rows, require_memory
from dro_transformer.layers import (
    TIE_NUDGE,
    Factors,
    Family,
    HiddenUnits,
    Lattice,
    Layer,
    Weights,
    digit_rows,
    distinct_scores,
    from_levels,
    hidden_units,
    multiset_count,
    multisets,
    place_values,
    round_off,
)
from dro_transformer.search.objective import Incumbent, Objective

if TYPE_CHECKING:
    from dro_transformer.search.tree import Block

_LANES = 16
_COLUMNS = 1024  # feed-forward parts in one group
_CHOICES = 2**18  # of one part, under one group and one matrix of scores
_CALL_STEPS = 2**26  # coordinates of outputs in one call of the kernel, were nothing pruned
_LONGEST_CALL = 2**32  # beyond it, the clock and Ctrl-C would wait for seconds
_TABLE_SIZE = 2**19
_FRONT = 64
_VECTOR_WORK = 0.25
_ATTENTION_WORK = 15  # of one token


@dataclass(frozen=True, eq=False)
class _ByFactors:
    """Actions as triples of a distinct feed-forward part, matrix of scores and matrix of values.

    All scored coordinates are chosen together, and a group is a range of feed-forward parts.
    """

    family: Family
    factors: Factors
    scored: Ints

    kind, groups_at_once = "factors", 1

    @property
    def scores(self) -> Ints:
        return self.factors.scores

    @property
    def values(self) -> Ints:
        return self.factors.values[None]

    @property
    def columns(self) -> int:
        return min(len(self.factors.feed), _COLUMNS, max(_CHOICES // self.values.size, _LANES))

    @property
    def largest(self) -> Weights:
        """Weights whose largest entries are those of the family."""
        feed, scores, values = map(self.family.take, (self.factors.feed, self.scores, *self.values))
        return feed._replace(Q=scores.Q, K=scores.K, V=values.V)

    @property
    def group_count(self) -> int:
        return -(-len(self.factors.feed) // self.columns)

    def feed(self, layer: Layer, groups: Ints, cells: Floats) -> tuple[Floats, Ints, Ints, Ints]:
        """Return the table (groups, cells, coordinates, columns), and three of a `Numbering`."""
        indices = self.factors.feed[groups[0] * self.columns :][: self.columns]
        table = layer.feed_forward(cells, self.family.take(indices))[..., self.scored]
        one = np.ones((1, 1), np.int64)
        return table.transpose(1, 2, 0)[None], indices[:, None].copy(), one, 0 * one[None]


@dataclass(frozen=True, eq=False)
class _ByRows:
    """A lattice's actions with each scored coordinate's row of ``W`` and ``V`` chosen alone.

    A group is a multiset of hidden units.
    """

    family: Lattice
    units: HiddenUnits
    scores: Ints
    scored: Ints

    kind, groups_at_once = "rows", 2**10

    @cached_property
    def values(self) -> Ints:
        places = _by_row(place_values(self.family).V[None])[0, self.scored]
        return np.ascontiguousarray(places @ digit_rows(self.family.levels, places.shape[1]).T)

    @property
    def columns(self) -> int:
        return int(self.family.levels ** self.family.widths[1])

    @property
    def largest(self) -> Weights:
        return self.family.take(np.zeros(1, np.int64))

    @property
    def group_count(self) -> int:
        return multiset_count(*self.units.shares.shape)

    def feed(self, layer: Layer, groups: Ints, cells: Floats) -> tuple[Floats, Ints, Ints, Ints]:
        lattice, shares = self.family, self.units.shares
        kinds, hidden = shares.shape
        digits, own = digit_rows(lattice.levels, hidden), multisets(kinds, hidden, groups)
        weights = lattice.take(np.trace(shares[own], axis1=1, axis2=2))
        table = layer.feed_forward(cells, weights._replace(W=lattice.entries(digits)))
        return table[:, :, None], digits, place_values(lattice).W[self.scored], shares[own]


class Tiling:
    """The tiles of one objective's last layer."""

    def __init__(self, objective: Objective, form: _ByFactors | _ByRows):
        self.objective, self.form = objective, form
        (samples, tokens, dim), scored = objective.x.shape, len(form.scored)
        (parts, rows), laws = form.values.shape, len(objective.schedule.starts) - 1
        # For one node: the steps of one group and one matrix of scores, and the sizes of tables.
        steps = len(objective.schedule.samples) * tokens * scored * (form.columns + _LANES) * rows
        attention = samples * tokens * max(dim, tokens)
        per_cell, cells = (form.columns + _LANES) * dim // parts, samples * tokens
        in_grid = math.prod(objective.setting.grid.levels.tolist())
        feed = min(cells, in_grid) * per_cell
        scores = _least_of(len(form.scores), _CALL_STEPS // steps, _TABLE_SIZE // attention)
        steps *= scores
        groups = _least_of(
            form.group_count, form.groups_at_once, _CALL_STEPS // steps, _TABLE_SIZE // feed
        )
        room = _TABLE_SIZE // (groups * per_cell)  # the cells that a table has room for
        self.shape, self.tile_steps = (scores, groups), steps * groups
        self._nodes = _least_of(
            _CALL_STEPS // self.tile_steps,
            _TABLE_SIZE // (attention * scores),
            _TABLE_SIZE if in_grid <= room else room // cells,
        )
        self._across = -(-form.group_count // groups)
        self.size = 8 * (3 * feed + 3 * attention + parts * form.columns * rows * (laws + 2))

    def __len__(self) -> int:
        return self._across * -(-len(self.form.scores) // self.shape[0])

    @property
    def name(self) -> str:
        """A label of this numbering of the tiles, by which a checkpoint recognizes it."""
        return f"{self.form.kind} {self.form.columns} {self.shape} {len(self)}"

    @property
    def by_rows(self) -> bool:
        """Whether the coordinates are chosen apart."""
        return len(self.form.values) > 1

    @property
    def action_count(self) -> int:
        """How many actions would cost as much if each were added up alone."""
        form = self.form
        return form.group_count * form.columns * len(form.scores) * len(form.values[0])

    def search(
        self,
        leaves: "Block",
        known: Incumbent,
        threshold: Callable[["Block"], float],
        offer: Callable[["Block", Ints, Ints], list[float]],
    ) -> Iterator[float]:
        """Hand `offer` the nodes and last actions that can matter, and yield each tile's work.

        `offer` returns their exact values. `threshold` gives the largest value that still matters.
        """
        form, setting = self.form, self.objective.setting
        for start in range(0, len(leaves.ids), self._nodes):
            part, held = leaves.rows(slice(start, start + self._nodes)), -1
            tokens = from_levels(setting.grid, part.table)
            first, cells = distinct_rows(part.table.reshape(-1, setting.dim))
            points, cells = tokens.reshape(-1, setting.dim)[first], cells.reshape(len(tokens), -1)
            for tile in leaves.actions:
                if (limit := threshold(part)) < 0:
                    return
                row, column = divmod(tile, self._across)
                scores, work = form.scores[row * self.shape[0] :][: self.shape[0]], 0.0
                if row != held:
                    held, features = row, self._features(tokens, scores)
                    work = _ATTENTION_WORK * len(scores) * cells.size
                groups = range(form.group_count)[column * self.shape[1] :][: self.shape[1]]
                table, *numbers = form.feed(setting.layer, np.array(groups), points)
                run = partial(
                    self._run,
                    (_padded(table), features, cells, *self._constants),
                    (*numbers, scores, form.values),
                    part.ids,
                    known.floors or (0.0,) * len(form.values),
                )
                steps, above = 0, known.above * (1 + 1e-13) + known.tolerance / 2
                if above > -math.inf:
                    found, _, steps = run((above, -math.inf, math.inf))
                    offer(part, *found.T)
                found, values, more = run((limit, above, known.tolerance))
                if np.any(offer(part, *found.T) > values * (1 + 1e-13) + known.tolerance / 2):
                    steps += more
                    found, _, more = run((threshold(part), above, math.inf))
                    offer(part, *found.T)
                yield work + _VECTOR_WORK * (steps + more + table.size / 2)

    def _features(self, tokens: Floats, scores: Ints) -> Floats:
        """Return each head's means, and a residual path's tokens, for each matrix of scores."""
        weights = self.form.family.take(scores).map(lambda weight: weight[:, None])
        layer = self.objective.setting.layer
        means = layer.attend(tokens, weights)
        heads = list(np.moveaxis(means.reshape(*means.shape[:2], -1, *tokens.shape[1:]), 2, 0))
        own = [np.broadcast_to(tokens, heads[0].shape)] if layer.residual else []
        return np.ascontiguousarray(np.concatenate(heads + own, axis=-1))

    @cached_property
    def _constants(self) -> tuple[Floats, ...]:
        """The rest of `Terms`, from `mixing` on, with outputs pulled towards their targets."""
        setting, form = self.objective.setting, self.form
        grid, scored = setting.grid, form.scored
        step, mixing = grid.step[scored], _by_row(form.family.take(form.values.sum(axis=0)).V)
        if setting.layer.residual:
            mixing = np.dstack([mixing, np.tile(np.eye(setting.dim), (len(mixing), 1, 1))])
        # Every boundary is half a step or more from the middle of a target's nearest level.
        pull = min(3 * round_off(setting.layer, form.largest), 1.0)
        targets, tops = self.objective.steps[..., scored], grid.levels[scored] - 1
        middles = np.rint(np.clip(targets, 0, tops)) + 0.5
        arrays = (
            (1 - pull) * mixing[:, scored] / step[:, None],
            (1 - pull) / step,
            (1 - pull) * (0.5 + TIE_NUDGE - grid.low[scored] / step) + pull * middles,
            tops,
            np.outer(setting.loss.masses, setting.loss.step_costs[scored]),
            targets,
        )
        return tuple(np.array(array, np.float64, order="C") for array in arrays)

    def _run(
        self,
        tables: tuple[Array, ...],
        numbers: tuple[Ints, ...],
        ids: Ids,
        floors: tuple[float, ...],
        bounds: tuple[float, float, float],
    ) -> tuple[Ints, Floats, int]:
        """Call `search_tile` with enough room. Return its policies, their values and its work."""
        from dro_transformer.search.lattice import kernels

        terms, schedule = kernels.Terms(*tables), self.objective.schedule
        numbering = kernels.Numbering(*(np.array(array, order="C") for array in numbers))
        scratch, room = kernels.new_scratch(terms, numbering, len(schedule.starts) - 1), _FRONT
        while True:
            front = kernels.Front(np.empty((room, 2), np.int64), np.empty(room))
            limits = np.array(floors), np.array(bounds)
            size, work = kernels.search_tile(
                terms, numbering, np.ascontiguousarray(ids), schedule, *limits, scratch, front
            )
            if size < room:
                return front.policies[:size], front.values[:size], work
            room *= 4
            require_memory(24 * room, "Listing the tied policies", "Use a smaller lattice.")


def tiling_of(objective: Objective, family: Family, factors: Factors | None) -> Tiling | None:
    """Return the cheapest tiling of a last layer, if its layer and its loss allow one."""
    setting = objective.setting
    if not (setting.layer.separable and setting.loss.separable):
        return None
    scored = np.flatnonzero(setting.loss.scored)
    forms: list[_ByFactors | _ByRows] = (
        [] if factors is None else [_ByFactors(family, factors, scored)]
    )
    if (units := hidden_units(family, setting.layer)) is not None:
        lattice, scores = units.lattice, distinct_scores(family)
        places = place_values(lattice)
        row = (places.W.size + places.V.size) // setting.dim
        if scores is not None and lattice.levels**row <= _CHOICES:
            forms.append(_ByRows(lattice, units, scores, scored))
    tilings = [Tiling(objective, f) for f in forms if f.columns * f.values.shape[1] <= _CHOICES]
    tilings = [tiling for tiling in tilings if tiling.tile_steps <= _LONGEST_CALL]
    return min(tilings, key=lambda tiling: tiling.action_count, default=None)


def _by_row(V: Array) -> Array:
    """Put the heads of stacked value matrices side by side, as (actions, dim, heads * dim)."""
    dim = V.shape[-1]
    return V.reshape(len(V), -1, dim, dim).swapaxes(1, 2).reshape(len(V), dim, -1)


def _least_of(*limits: int) -> int:
    """Return the least of some limits, but at least 1."""
    return max(min(limits), 1)


def _padded(table: Floats) -> Floats:
    """Return a table as rows of whole vectors on cache lines. The last column fills them up."""
    *rows, columns = table.shape
    size = math.prod(rows) * (width := -(-columns // _LANES) * _LANES)
    spare = np.empty(size + 8)
    padded = spare[-spare.ctypes.data % 64 // 8 :][:size].reshape(*rows, width)
    padded[..., :columns], padded[..., columns:] = table, table[..., -1:]
    return padded.reshape(-1, width)
