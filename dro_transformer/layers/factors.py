"""The distinct actions of lattices and products, found from their factors.

Every action left out computes the same as one with a lower index that is kept. So the first optimal
policy is made of kept actions. For a lattice "the same" holds in exact arithmetic only: within
`merging_margin` of a border between levels, two such actions may round differently. The search
checks that no output that matters lies there.

A lattice's feed-forward part is a multiset of hidden units. An action's index has the digits of
``W``, row by row, then those of ``A``, then those of ``b``. So among the orders of its units, the
least index has them sorted by column of ``W``, then by row of ``A``, then by bias. Putting a lesser
unit that computes the same in a slot lowers the index too.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Bools, Floats, Ints, distinct_rows
from dro_transformer.layers.families import (
    Family,
    Joined,
    Lattice,
    Listed,
    Product,
    Sampled,
    entry_count,
)
from dro_transformer.layers.grid import TIE_NUDGE, from_levels
from dro_transformer.layers.layer import Layer, round_off, score_matrices

MAX_UNITS = 2**16
_MAX_KEYS = 2**23  # numbers that name the functions of a list
_MAX_LISTED = 2**19  # choices of one factor
_MAX_ROUND_OFF = 2.0**-26  # grid steps: far below the margins of the float32 kernels


class Places(NamedTuple):
    """What one level of each weight adds to an action's index."""

    W: Ints
    A: Ints
    b: Ints
    Q: Ints
    K: Ints
    V: Ints


def place_values(lattice: Lattice) -> Places:
    """Return the place value of each weight's digit in a lattice's indices."""
    shapes = [weight.shape[1:] for weight in lattice.take(np.zeros(1, np.int64))]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    pieces = np.split(lattice.levels ** np.arange(ends[-1], dtype=np.int64)[::-1], ends[:-1])
    return Places(*map(np.reshape, pieces, shapes))


def digit_rows(levels: int, length: int) -> Ints:
    """Return every row of `length` digits, in rising order."""
    return np.arange(levels**length)[:, None] // levels ** np.arange(length)[::-1] % levels


def multiset_count(kinds: int, size: int) -> int:
    """Count the multisets of `size` items of so many `kinds`."""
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
    """The hidden units ``σ(a·x + b)`` of a lattice, as functions on a layer's box."""

    lattice: Lattice
    layer: Layer

    @cached_property
    def shares(self) -> Ints:
        """What each unit adds to an action's index in each hidden slot: shape (units, hidden)."""
        places = place_values(self.lattice)
        return np.asarray(self._digits @ np.column_stack([places.A, places.b]).T)

    def count(self) -> int:
        """Bound from above the number of feed-forward maps that differ in float64.

        Units that vanish add nothing, and the first two terms of a sum commute. No other symmetry
        holds bit for bit.
        """
        lattice, (dim, hidden, _) = self.lattice, self.lattice.widths
        units = lattice.entries(digit_rows(lattice.levels, dim + 1))
        alive = units.any(axis=1)
        if self.layer.activation == "relu":  # summed as the layer does, at the best corner
            grid = self.layer.grid
            top = np.maximum(grid.high, from_levels(grid, grid.levels - 1))
            terms = np.maximum(units[:, :-1] * grid.low, units[:, :-1] * top)
            alive = sum(terms.T, units[:, -1]) > 0
        singles = int(alive.sum()) * (lattice.levels**dim - lattice.levels % 2) + 1
        return int(multiset_count(singles, min(hidden, 2)) * singles ** max(hidden - 2, 0))

    def feed_forward(self, outputs: Bools | None = None) -> Ints | None:
        """Return the least action index of each distinct feed-forward map, or None if too many.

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
        """Write each map ``w σ(a·x + b)`` as integer coordinates in a basis, so that sums compare.

        ``w`` has `rows` entries. Returns None if the maps are too many.
        """
        levels, units = self.lattice.levels, len(self._digits)
        kinds, factors, affine = self._expansion()
        terms = int(kinds.max()) + 1 + affine.shape[1]
        if levels**rows * units * rows * terms > _MAX_KEYS:
            return None
        basis = np.column_stack([np.zeros((units, terms - affine.shape[1]), np.int64), affine])
        basis[np.arange(units), kinds] = factors
        keys = self._integer_weights(digit_rows(levels, rows))[:, None, :, None] * basis[:, None, :]
        return np.asarray(keys.reshape(-1, rows * terms), np.int32)

    @cached_property
    def _digits(self) -> Ints:
        """The digits of ``(a, b)`` for each unit. Only one of those that vanish is kept."""
        digits = digit_rows(self.lattice.levels, self.lattice.widths[0] + 1)
        dead = self._dead(self._integer_weights(digits))
        return np.asarray(digits[~dead | (np.cumsum(dead) == 1)])

    def _integer_weights(self, digits: Ints) -> Ints:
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
        units = self._integer_weights(self._digits)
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


@dataclass(frozen=True, eq=False)
class Factors:
    """The actions whose index is a sum of one entry each of `feed`, `scores` and `values`.

    Each entry is itself the index of an action with that feed-forward part, ``QᵀK`` or ``V``.
    """

    feed: Ints
    scores: Ints
    values: Ints

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.feed), len(self.scores), len(self.values)

    def __len__(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, places: Ints) -> Ints:
        """Return the indices at some places. They rise with the place."""
        feed, scores, values = np.unravel_index(places, self.shape)
        return np.asarray(self.feed[feed] + self.scores[scores] + self.values[values])


def factors_of(family: Family, layer: Layer, outputs: Bools | None = None) -> Factors | None:
    """Return a lattice's or a product's distinct parts, if they are few enough to list.

    With `outputs`, actions that agree on those coordinates may count as one.
    """
    if not _can_merge_actions(family, layer):
        return None
    first, second, third = family.members if isinstance(family, Product) else [family] * 3
    scores, values = distinct_scores(second), _distinct_values(third, outputs)
    if scores is None or values is None or (feed := _distinct_feed(first, layer, outputs)) is None:
        return None
    if isinstance(family, Product):
        feed, scores = feed * second.size * third.size, scores * third.size
    return Factors(feed, scores, values)


def hidden_units(family: Family, layer: Layer) -> HiddenUnits | None:
    """Return the hidden units of a lattice, if they are few enough to list."""
    if not isinstance(family, Lattice) or family.levels ** (family.widths[0] + 1) > MAX_UNITS:
        return None
    return HiddenUnits(family, layer) if _can_merge_actions(family, layer) else None


def distinct_scores(family: Family, *, bitwise: bool = False) -> Ints | None:
    """Return the first action with each ``QᵀK`` and position bias, or None if they are too many.

    A lattice's are compared in exact arithmetic, unless `bitwise`.
    """
    if not isinstance(family, Lattice):
        if family.size > _MAX_LISTED:
            return None
        weights = family.take(np.arange(family.size))
        parts = [score_matrices(weights), weights.position_bias]
        rows = [part.reshape(family.size, -1) for part in parts if part is not None]
        return first_of_each(np.nan_to_num(np.hstack(rows), nan=np.inf))
    places = place_values(family)
    if family.levels ** (2 * places.Q.size) > _MAX_LISTED:
        return None
    digits = digit_rows(family.levels, places.Q.size)
    entries = family.entries(digits) if bitwise else 2 * digits - (family.levels - 1)
    each = entries.reshape(-1, *places.Q.shape)
    pairs = family.take(np.zeros(1, np.int64))._replace(Q=each[:, None], K=each)
    products = score_matrices(pairs).reshape(len(each) ** 2, -1)
    query, key = np.divmod(first_of_each(products), len(each))
    return np.asarray(digits[query] @ places.Q.ravel() + digits[key] @ places.K.ravel())


def distinct_count(family: Family, layer: Layer) -> int:
    """Bound from above the number of distinct maps that a family's actions make on the box.

    Actions count as one only if they agree unit by unit and bit for bit, so that their levels agree
    even at rounding ties.
    """
    if isinstance(family, Joined):
        return sum(distinct_count(member, layer) for member in family.members)
    if not _can_merge_actions(family, layer):
        return family.size
    first, second, third = family.members if isinstance(family, Product) else [family] * 3
    units = hidden_units(first, layer)
    listed = _distinct_feed(first, layer, None) if units is None else None
    scores, values = distinct_scores(second, bitwise=True), _distinct_values(third, None)
    feed = units.count() if units else 0 if listed is None else len(listed)
    if not feed or scores is None or values is None:
        return family.size
    zero = int(isinstance(third, Lattice) and third.levels % 2)  # a V that ignores the scores
    return feed * (len(scores) * (len(values) - zero) + zero)


def neighbours(family: Family, index: int, count: int, rng: np.random.Generator) -> Ints:
    """Draw about `count` actions for a local search: in a lattice or a product, near `index`."""
    if count >= family.size or not isinstance(family, Lattice | Product):
        return rng.choice(family.size, min(count, family.size), replace=False)
    if isinstance(family, Lattice):
        shape = [family.levels] * entry_count(family.widths, family.heads)
    else:
        shape = [member.size for member in family.members]
    places = np.append(np.cumprod(shape[:0:-1])[::-1], 1)
    changed = rng.random((count, len(shape))) < min(4 / len(shape), 0.6)
    digits = np.where(changed, rng.integers(shape, size=changed.shape), index // places % shape)
    return np.asarray(digits @ places)


def merging_margin(family: Family, layer: Layer) -> float:
    """Bound, in grid steps, how far apart the outputs of actions that count as one can be.

    Only a lattice's differ at all. The factor covers the rounding of its weights.
    """
    return 1.5 * _largest_round_off(family, layer) if _has_lattice(family) else 0.0


def near_border(layer: Layer, feed: Floats, mixed: Floats, margin: float) -> bool:
    """Tell whether any sum of a row of `feed` and one of `mixed` is within `margin` of a border.

    Rows are the two terms of an output, with one column for each coordinate. Sorting one side
    spares adding up all pairs. Borders outside the box count too.
    """
    grid = layer.grid
    borders = np.sort(((grid.low - feed) / grid.step - 0.5 - TIE_NUDGE) % 1, axis=0)
    for own, terms in zip(borders.T, (mixed / grid.step % 1).T, strict=True):
        around = np.concatenate([own[-1:] - 1, own, own[:1] + 1, [np.inf]])
        if (around[np.searchsorted(around, terms - margin)] <= terms + margin).any():
            return True
    return False


def _can_merge_actions(family: Family, layer: Layer) -> bool:
    """Tell whether a set is a lattice or a product, whose round-off is small beside a step."""
    structured = isinstance(family, Lattice | Product) and layer.separable
    return structured and _largest_round_off(family, layer) <= _MAX_ROUND_OFF


def _has_lattice(family: Family) -> bool:
    if isinstance(family, Product):
        return any(isinstance(member, Lattice) for member in family.members)
    return isinstance(family, Lattice)


def _largest_round_off(family: Family, layer: Layer) -> float:
    """Bound the `round_off` of every action in a set."""
    largest, one = _largest_weight(family), family.take(np.zeros(1, np.int64))
    return round_off(layer, one.map(lambda weight: np.full_like(weight, largest)))


def _distinct_feed(family: Family, layer: Layer, outputs: Bools | None) -> Ints | None:
    """Return the first action with each feed-forward part, or None if they are too many."""
    if (units := hidden_units(family, layer)) is not None:
        return units.feed_forward(outputs)
    if family.size > _MAX_LISTED:
        return None
    parts = family.take(np.arange(family.size))[:3]
    return first_of_each(np.column_stack([part.reshape(family.size, -1) for part in parts]))


def _distinct_values(family: Family, outputs: Bools | None) -> Ints | None:
    """Return the first action with each ``V``, or None if they are too many."""
    if not isinstance(family, Lattice):
        listed = family.size <= _MAX_LISTED
        return first_of_each(family.take(np.arange(family.size)).V) if listed else None
    places = place_values(family).V[..., slice(None) if outputs is None else outputs, :].ravel()
    listed = family.levels ** len(places) <= _MAX_LISTED
    return digit_rows(family.levels, len(places)) @ places if listed else None


def _largest_weight(family: Family) -> float:
    """Bound the absolute value of the entries of ``W, A, b, Q, K, V`` in a set."""
    if isinstance(family, Listed):
        return max(float(abs(weight).max()) for weight in family.weights)
    if isinstance(family, Lattice | Sampled):
        return family.scale
    return max(map(_largest_weight, family.members))
