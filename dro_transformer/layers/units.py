"""A lattice's feed-forward parts, as multisets of hidden units.

An action's index has the digits of ``W``, row by row, then those of ``A``, then those of ``b``. So
among the orders of its units, the least index has them sorted by column of ``W``, then by row of
``A``, then by bias. Putting a lesser unit that computes the same in a slot lowers the index too.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Bools, Ints, distinct_rows
from dro_transformer.layers.families import Lattice
from dro_transformer.layers.layer import Layer

MAX_UNITS = 2**16
_MAX_KEYS = 2**23  # numbers that name the functions of a list


class Places(NamedTuple):
    """What one level of each weight adds to an action's index."""

    W: Ints
    A: Ints
    b: Ints
    Q: Ints
    K: Ints
    V: Ints


def place_values(lattice: Lattice) -> Places:
    shapes = [weight.shape[1:] for weight in lattice.take(np.zeros(1, np.int64))]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    pieces = np.split(lattice.levels ** np.arange(ends[-1], dtype=np.int64)[::-1], ends[:-1])
    return Places(*map(np.reshape, pieces, shapes))


def digit_rows(levels: int, length: int) -> Ints:
    """Return every row of `length` digits, in rising order."""
    return np.arange(levels**length)[:, None] // levels ** np.arange(length)[::-1] % levels


def multiset_count(kinds: int, size: int) -> int:
    return math.comb(kinds + size - 1, size)


def multisets(kinds: int, size: int, ranks: Ints) -> Ints:
    """Return some of the sorted rows of `size` numbers below `kinds`, by their ranks."""
    counts = [np.arange(kinds)]  # of the rows of each length whose numbers are all below each kind
    while len(counts) < size:
        counts.append(np.cumsum(counts[-1]))
    rows = np.empty((len(ranks), size), np.int64)
    for slot in reversed(range(size)):
        rows[:, slot] = np.searchsorted(counts[slot], ranks, side="right") - 1
        ranks = ranks - counts[slot][rows[:, slot]]
    return rows


def first_of_each(rows: Array) -> Ints:
    """Return where each distinct row first appears, in rising order."""
    return distinct_rows(rows)[0].astype(np.int64)


@dataclass(frozen=True, eq=False)
class HiddenUnits:
    """The maps ``σ(a·x + b)`` that a lattice offers on a layer's box."""

    lattice: Lattice
    layer: Layer

    @cached_property
    def shares(self) -> Ints:
        """What each unit adds to an index in each slot. Only one of the dead units is listed."""
        places = place_values(self.lattice)
        return np.asarray(self._digits @ np.column_stack([places.A, places.b]).T)

    def count(self) -> int:
        """Bound from above the number of multisets of distinct maps ``w σ(a·x + b)``."""
        (dim, hidden), levels = place_values(self.lattice).W.shape, self.lattice.levels
        if (keys := self._keys(dim)) is not None:
            return multiset_count(len(first_of_each(keys)), hidden)
        alive = int(np.count_nonzero(~self._dead(self._whole(self._digits))))
        return multiset_count(alive * (levels**dim - levels % 2) + 1, hidden)

    def feed_forward(self, outputs: Bools | None = None) -> Ints | None:
        """Return the least index of each function, in rising order, or None if they are too many.

        Only the coordinates in `outputs` tell functions apart.
        """
        places = place_values(self.lattice).W[slice(None) if outputs is None else outputs]
        rows, hidden = places.shape
        if (keys := self._keys(rows)) is None:
            return None
        singles = first_of_each(keys)
        if (count := multiset_count(len(singles), hidden)) * (keys.shape[1] + hidden) > _MAX_KEYS:
            return None
        chosen = singles[multisets(len(singles), hidden, np.arange(count))]
        columns = digit_rows(self.lattice.levels, rows) @ places
        shares = (columns[:, None] + self.shares).reshape(-1, hidden)
        indices = shares[chosen, np.arange(hidden)].sum(axis=1)
        order = np.argsort(indices)
        functions = reduce(np.add, (keys[slot] for slot in chosen[order].T))
        return np.asarray(indices[order][first_of_each(functions)])

    def _keys(self, rows: int) -> Array | None:
        """Name each column of ``W`` with each unit by whole numbers, which add as the maps do."""
        levels, units = self.lattice.levels, len(self._digits)
        kinds, factors, affine = self._expansion()
        terms = int(kinds.max()) + 1 + affine.shape[1]
        if levels**rows * units * rows * terms > _MAX_KEYS:
            return None
        basis = np.column_stack([np.zeros((units, terms - affine.shape[1]), np.int64), affine])
        basis[np.arange(units), kinds] = factors
        keys = self._whole(digit_rows(levels, rows))[:, None, :, None] * basis[:, None, :]
        return np.asarray(keys.reshape(-1, rows * terms), np.int32)

    @cached_property
    def _digits(self) -> Ints:
        digits = digit_rows(self.lattice.levels, self.lattice.widths[0] + 1)
        dead = self._dead(self._whole(digits))
        return np.asarray(digits[~dead | (np.cumsum(dead) == 1)])

    def _whole(self, digits: Ints) -> Ints:
        """Return weights as whole multiples of ``scale / (levels - 1)``."""
        return 2 * digits - (self.lattice.levels - 1)

    def _dead(self, units: Ints) -> Bools:
        """Mark the units that are 0 on the whole box."""
        if self.layer.activation != "relu":
            return np.asarray(~units.any(axis=1))
        slopes, grid = units[:, :-1], self.layer.grid
        largest = np.maximum(slopes * grid.low, slopes * grid.high).sum(axis=1) + units[:, -1]
        return np.asarray(largest <= 0)

    def _expansion(self) -> tuple[Ints, Ints, Ints]:
        """Write each unit as a factor times one of a few kinds of unit, plus an affine map."""
        units = self._whole(self._digits)
        signs = np.sign(units[np.arange(len(units)), (units != 0).argmax(axis=1)])
        kinds, factors, affine = units, abs(signs), np.zeros_like(units)
        if self.layer.activation == "tanh":
            kinds, factors = units * signs[:, None], signs
        elif self.layer.activation == "relu":  # relu(g z) = g relu(z), relu(-z) = relu(z) - z
            dead, linear = self._dead(units), self._dead(-units)
            factors = np.gcd.reduce(units, axis=1) * ~(dead | linear)
            kinds = units * (signs * (factors > 0))[:, None] // np.maximum(factors, 1)[:, None]
            affine = units * (~dead & (linear | (signs < 0)))[:, None]
        return np.unique(kinds, axis=0, return_inverse=True)[1].ravel(), factors, affine
