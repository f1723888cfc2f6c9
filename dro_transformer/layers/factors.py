"""Lattices and products without their repetition.

Every action left out computes the same as one with a lower index that is kept. So the first optimal
policy is made of kept actions.
"""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Bools, Ints
from dro_transformer.layers.families import (
    Family,
    Joined,
    Lattice,
    Listed,
    Product,
    Sampled,
    entry_count,
)
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.units import (
    MAX_UNITS,
    HiddenUnits,
    digit_rows,
    first_of_each,
    place_values,
)

_MAX_LISTED = 2**19  # choices of one factor
_MAX_SENSITIVITY = 2.0**20  # times a rounding error of float64, this stays below the nudge for ties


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
    if not _has_structure(family, layer):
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
    return HiddenUnits(family, layer) if _has_structure(family, layer) else None


def distinct_scores(family: Family) -> Ints | None:
    """Return the first action with each ``QᵀK``, or None if there are too many to list."""
    if not isinstance(family, Lattice):
        if family.size > _MAX_LISTED:
            return None
        weights = family.take(np.arange(family.size))
        return first_of_each(weights.Q.mT @ weights.K)
    places = place_values(family)
    if family.levels ** (2 * places.Q.size) > _MAX_LISTED:
        return None
    digits = digit_rows(family.levels, places.Q.size)
    whole = (2 * digits - (family.levels - 1)).reshape(-1, *places.Q.shape)
    products = whole.mT[:, None] @ whole
    query, key = np.divmod(first_of_each(products.reshape(len(whole) ** 2, -1)), len(whole))
    return np.asarray(digits[query] @ places.Q.ravel() + digits[key] @ places.K.ravel())


def distinct_count(family: Family, layer: Layer) -> int:
    """Bound from above the number of distinct maps that a family's actions make on the box.

    Actions count as one only if they agree unit by unit, so that their intervals agree as well.
    """
    if isinstance(family, Joined):
        return sum(distinct_count(member, layer) for member in family.members)
    if not _has_structure(family, layer):
        return family.size
    first, second, third = family.members if isinstance(family, Product) else [family] * 3
    units = hidden_units(first, layer)
    listed = _distinct_feed(first, layer, None) if units is None else None
    scores, values = distinct_scores(second), _distinct_values(third, None)
    feed = units.count() if units else 0 if listed is None else len(listed)
    if not feed or scores is None or values is None:
        return family.size
    zero = int(isinstance(third, Lattice) and third.levels % 2)  # a V that ignores the scores
    return feed * (len(scores) * (len(values) - zero) + zero)


def neighbours(family: Family, index: int, count: int, rng: np.random.Generator) -> Ints:
    """Draw about `count` actions. A lattice's or a product's differ from `index` in few parts."""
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


def _has_structure(family: Family, layer: Layer) -> bool:
    """Weights must be so small that the order of a sum moves no token to another level."""
    if not (isinstance(family, Lattice | Product) and layer.separable):
        return False
    (dim, hidden, key_dim), grid, weight = family.widths, layer.grid, _largest_weight(family)
    reach = float(np.broadcast_to(np.maximum(abs(grid.low), abs(grid.high)), dim).sum())
    score = layer.beta * key_dim * (weight * reach) * (weight * reach)
    output = hidden * weight**2 * (reach + 1) + family.heads * weight * reach * (1 + score) + reach
    return bool(output <= _MAX_SENSITIVITY * grid.step.min())


def _distinct_feed(family: Family, layer: Layer, outputs: Bools | None) -> Ints | None:
    if (units := hidden_units(family, layer)) is not None:
        return units.feed_forward(outputs)
    if family.size > _MAX_LISTED:
        return None
    parts = family.take(np.arange(family.size))[:3]
    return first_of_each(np.column_stack([part.reshape(family.size, -1) for part in parts]))


def _distinct_values(family: Family, outputs: Bools | None) -> Ints | None:
    if not isinstance(family, Lattice):
        listed = family.size <= _MAX_LISTED
        return first_of_each(family.take(np.arange(family.size)).V) if listed else None
    places = place_values(family).V[..., slice(None) if outputs is None else outputs, :].ravel()
    listed = family.levels ** len(places) <= _MAX_LISTED
    return digit_rows(family.levels, len(places)) @ places if listed else None


def _largest_weight(family: Family) -> float:
    if isinstance(family, Listed):
        return max(float(abs(weight).max()) for weight in family.weights)
    if isinstance(family, Lattice | Sampled):
        return family.scale
    return max(map(_largest_weight, family.members))
