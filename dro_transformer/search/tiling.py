"""A last layer that is a lattice or a product, searched by its structure.

An output is a feed-forward term plus a mixing term. Each is tabulated once, so an action costs one
addition for each coordinate. The loss is a sum over coordinates, so once a lattice's hidden units
and scores are fixed, each row of ``W`` and ``V`` is chosen alone.

A tile is a range of groups of feed-forward parts, with a range of scores. Tiles take the place of
the last layer's actions in the tree, but the indices in one tile are scattered.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dro_transformer._support import Array, Floats, Ids, Ints, distinct_rows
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
)
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.objective import Objective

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
class _Whole:
    """Distinct factors. One part has all scored coordinates, and a group is a range of `feed`."""

    family: Family
    factors: Factors
    scored: Ints

    groups_at_once = 1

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
    def group_count(self) -> int:
        return -(-len(self.factors.feed) // self.columns)

    def feed(self, layer: Layer, groups: Ints, cells: Floats) -> tuple[Floats, Ints, Ints, Ints]:
        """Return the table (groups, cells, coordinates, columns), and three of a `Numbering`."""
        indices = self.factors.feed[groups[0] * self.columns :][: self.columns]
        table = layer.feed_forward(cells, self.family.take(indices))[..., self.scored]
        one = np.ones((1, 1), np.int64)
        return table.transpose(1, 2, 0)[None], indices[:, None].copy(), one, 0 * one[None]


@dataclass(frozen=True, eq=False)
class _Rows:
    """A lattice. Each scored coordinate is a part, and a group is a multiset of hidden units."""

    family: Lattice
    units: HiddenUnits
    scores: Ints
    scored: Ints

    groups_at_once = 2**10

    @cached_property
    def values(self) -> Ints:
        places = _by_row(place_values(self.family).V[None])[0, self.scored]
        return np.ascontiguousarray(places @ digit_rows(self.family.levels, places.shape[1]).T)

    @property
    def columns(self) -> int:
        return int(self.family.levels ** self.family.widths[1])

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

    def __init__(self, objective: Objective, form: _Whole | _Rows):
        self.objective, self.form = objective, form
        (samples, tokens, dim), scored = objective.x.shape, len(form.scored)
        (parts, rows), laws = form.values.shape, len(objective.schedule.starts) - 1
        # For one node: the steps of one group and one matrix of scores, and the sizes of tables.
        steps = len(objective.schedule.samples) * tokens * scored * (form.columns + _LANES) * rows
        attention = samples * tokens * max(dim, tokens)
        per_cell, cells = (form.columns + _LANES) * dim // parts, samples * tokens
        in_grid = math.prod(objective.setting.grid.levels.tolist())
        feed = min(cells, in_grid) * per_cell
        scores = _within(len(form.scores), _CALL_STEPS // steps, _TABLE_SIZE // attention)
        steps *= scores
        groups = _within(
            form.group_count, form.groups_at_once, _CALL_STEPS // steps, _TABLE_SIZE // feed
        )
        crowd = _TABLE_SIZE // (groups * per_cell)  # the cells that a table has room for
        self.shape, self.tile_steps = (scores, groups), steps * groups
        self._nodes = _within(
            _CALL_STEPS // self.tile_steps,
            _TABLE_SIZE // (attention * scores),
            _TABLE_SIZE if in_grid <= crowd else crowd // cells,
        )
        self._across = -(-form.group_count // groups)
        self.size = 8 * (3 * feed + 3 * attention + parts * form.columns * rows * (laws + 2))

    def __len__(self) -> int:
        return self._across * -(-len(self.form.scores) // self.shape[0])

    @property
    def name(self) -> str:
        """What tells this numbering of the tiles from another."""
        return f"{type(self.form).__name__} {self.form.columns} {self.shape} {len(self)}"

    @property
    def by_rows(self) -> bool:
        return len(self.form.values) > 1

    @property
    def action_count(self) -> int:
        """How many actions would cost as much if each were added up alone."""
        form = self.form
        return form.group_count * form.columns * len(form.scores) * len(form.values[0])

    def search(
        self, leaves: Block, known: Incumbent, threshold: Callable[[Block], float]
    ) -> Iterator[tuple[Block, Ints, Ints, float]]:
        """Yield parts of a block, each with the nodes and last actions that matter, and the work.

        `threshold` is asked before each step for the largest value that matters.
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
                found, steps = self._run(
                    (_padded(table), features, cells),
                    (*numbers, scores, form.values),
                    part.ids,
                    (limit, known.above, known.tolerance),
                    known.floors or (0.0,) * len(form.values),
                )
                yield part, found[:, 0], found[:, 1], work + _VECTOR_WORK * (steps + table.size / 2)

    def _features(self, tokens: Floats, scores: Ints) -> Floats:
        """Return each head's means, and a residual path's tokens, for each matrix of scores."""
        weights = Weights(*(weight[:, None] for weight in self.form.family.take(scores)))
        layer = self.objective.setting.layer
        means = layer.attend(tokens, weights)
        heads = list(np.moveaxis(means.reshape(*means.shape[:2], -1, *tokens.shape[1:]), 2, 0))
        own = [np.broadcast_to(tokens, heads[0].shape)] if layer.residual else []
        return np.ascontiguousarray(np.concatenate(heads + own, axis=-1))

    @cached_property
    def _constants(self) -> tuple[Floats, ...]:
        """Return the rest of `Terms`, from `mixing` on."""
        setting, form = self.objective.setting, self.form
        grid, scored = setting.grid, form.scored
        step, mixing = grid.step[scored], _by_row(form.family.take(form.values.sum(axis=0)).V)
        if setting.layer.residual:
            mixing = np.dstack([mixing, np.tile(np.eye(setting.dim), (len(mixing), 1, 1))])
        arrays = (
            mixing[:, scored] / step[:, None],
            1 / step,
            0.5 + TIE_NUDGE - grid.low[scored] / step,
            grid.levels[scored] - 1,
            np.outer(setting.loss.masses, setting.loss.prices[scored]),
            self.objective.steps[..., scored],
        )
        return tuple(np.array(array, np.float64, order="C") for array in arrays)

    def _run(
        self,
        tables: tuple[Floats, Floats, Ids],
        numbers: tuple[Ints, ...],
        ids: Ids,
        bounds: tuple[float, float, float],
        floors: tuple[float, ...],
    ) -> tuple[Ints, int]:
        from dro_transformer.search.backends import tile_kernels as kernels

        terms, schedule = kernels.Terms(*tables, *self._constants), self.objective.schedule
        numbering = kernels.Numbering(*(np.array(array, order="C") for array in numbers))
        scratch, room = kernels.new_scratch(terms, numbering, len(schedule.starts) - 1), _FRONT
        while True:
            front = kernels.Front(np.empty((room, 2), np.int64), np.empty(room))
            limits = np.array(floors), np.array(bounds)
            size, work = kernels.search_tile(
                terms, numbering, np.ascontiguousarray(ids), schedule, *limits, scratch, front
            )
            if size < room:
                return front.policies[:size], work
            room *= 4


def tiling_of(objective: Objective, family: Family, factors: Factors | None) -> Tiling | None:
    """Return the cheapest tiling of a last layer, if its layer and its loss allow one."""
    setting = objective.setting
    if not (setting.layer.separable and setting.loss.separable):
        return None
    scored = np.flatnonzero(setting.loss.scored)
    forms: list[_Whole | _Rows] = [] if factors is None else [_Whole(family, factors, scored)]
    if (units := hidden_units(family, setting.layer)) is not None:
        lattice, scores = units.lattice, distinct_scores(family)
        places = place_values(lattice)
        row = (places.W.size + places.V.size) // setting.dim
        if scores is not None and lattice.levels**row <= _CHOICES:
            forms.append(_Rows(lattice, units, scores, scored))
    tilings = [Tiling(objective, f) for f in forms if f.columns * f.values.shape[1] <= _CHOICES]
    tilings = [tiling for tiling in tilings if tiling.tile_steps <= _LONGEST_CALL]
    return min(tilings, key=lambda tiling: tiling.action_count, default=None)


def _by_row(V: Array) -> Array:
    """Put the heads of stacked value matrices side by side."""
    dim = V.shape[-1]
    return V.reshape(len(V), -1, dim, dim).swapaxes(1, 2).reshape(len(V), dim, -1)


def _within(*limits: int) -> int:
    return max(min(limits), 1)


def _padded(table: Floats) -> Floats:
    """Return a table as rows of whole vectors on cache lines. The last column fills them up."""
    *rows, columns = table.shape
    size = math.prod(rows) * (width := -(-columns // _LANES) * _LANES)
    spare = np.empty(size + 8)
    padded = spare[-spare.ctypes.data % 64 // 8 :][:size].reshape(*rows, width)
    padded[..., :columns], padded[..., columns:] = table, table[..., -1:]
    return padded.reshape(-1, width)
