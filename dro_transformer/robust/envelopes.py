"""The dual of the worst case as concave envelopes, and the interface of every adversary.

A sample offers the points ``(d^p, loss)`` of every place that its mass may go. Only their
increasing concave envelope matters. The worst law spends the transport budget ``ρ^p``, called
`max_cost` here, on the envelopes' segments, steepest first.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Bools, Budget, Floats, Ints


class Points(NamedTuple):
    """Places that mass may go: from which sample, at which cost ``d^p``, and with which loss.

    `atoms` holds the places: inputs and targets of shape (points, 2, tokens, dim), or indices into
    a list of them.
    """

    samples: Ints
    costs: Floats
    losses: Floats
    atoms: Array

    def take(self, rows: Ints) -> "Points":
        return Points._make(field[rows] for field in self)


def join(parts: Sequence[Points]) -> Points:
    return Points._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


def rising(values: Array) -> Bools:
    """Tell which values are greater than all before them, along the last axis."""
    greater = np.ones(values.shape, bool)
    greater[..., 1:] = values[..., 1:] > np.maximum.accumulate(values[..., :-1], axis=-1)
    return greater


@dataclass(frozen=True, eq=False)
class Plan:
    """A law in the ball: the `masses` that go to `points`, and the budget's dual multiplier."""

    points: Points
    masses: Floats
    multiplier: float

    @property
    def value(self) -> float:
        return float(self.masses @ self.points.losses)


class Majorant(NamedTuple):
    """For each sample, a concave, piecewise linear bound on the loss as a function of the cost.

    Sample ``k`` has the rows ``starts[k]`` to ``starts[k + 1]`` of `pieces`. Each holds the cost at
    which a piece starts, its height there, and its slope.
    """

    starts: Ints
    pieces: Floats


@dataclass(frozen=True, eq=False)
class Envelopes:
    """The envelopes of samples 0, 1, …, as vertices sorted by sample and then by cost.

    Each starts at cost 0. Make them with `of`.
    """

    vertices: Points

    @classmethod
    def of(cls, points: Points) -> "Envelopes":
        """Keep the vertices among `points`. Of equal points, the first is kept."""
        samples, costs, losses, _ = points
        kept = np.lexsort((-losses, costs, samples))
        # Complex numbers sort by their real part first, so this maximum restarts at each sample.
        kept = kept[rising(samples[kept] + 1j * losses[kept])]
        while True:
            linked = np.diff(samples[kept]) == 0
            slopes = np.diff(losses[kept]) / np.where(linked, np.diff(costs[kept]), 1.0)
            below_chord = linked[:-1] & linked[1:] & (slopes[:-1] <= slopes[1:])
            if not below_chord.any():
                return cls(points.take(kept))
            kept = kept[np.concatenate([[True], ~below_chord, [True]])]

    @cached_property
    def starts(self) -> Ints:
        """Each sample's first vertex."""
        return np.flatnonzero(np.diff(self.vertices.samples, prepend=-1))

    @cached_property
    def slopes(self) -> Floats:
        """The slope of the segment that leaves each vertex; 0 after a sample's last."""
        samples, costs, losses, _ = self.vertices
        slopes = np.zeros(len(samples))
        np.divide(np.diff(losses), np.diff(costs), out=slopes[:-1], where=np.diff(samples) == 0)
        return slopes

    def dual(self, multiplier: float) -> Floats:
        """Return each sample's ``φ_γ = max(loss - γ cost)`` at ``γ = multiplier``."""
        _, costs, losses, _ = self.vertices
        return np.maximum.reduceat(losses - multiplier * costs, self.starts)

    def spend(self, weights: Floats, max_cost: float) -> Plan:
        """Return the law of greatest risk within the budget. It splits at most one sample."""
        samples, costs, _, _ = self.vertices
        segments = np.flatnonzero((self.slopes > 0) & (weights[samples] > 0))
        segments = segments[np.argsort(-self.slopes[segments], kind="stable")]
        lengths = costs[segments + 1] - costs[segments]
        spent = np.cumsum(weights[samples[segments]] * lengths)
        bought = int(np.searchsorted(spent, max_cost, side="right"))
        reached = self.starts + np.bincount(samples[segments[:bought]], minlength=len(weights))
        masses, multiplier = np.zeros(len(samples)), 0.0
        masses[reached] = weights
        if bought < len(segments):
            vertex, left = segments[bought], max_cost - (spent[bought - 1] if bought else 0.0)
            masses[vertex + 1] = min(left / lengths[bought], masses[vertex])
            masses[vertex] -= masses[vertex + 1]
            multiplier = float(self.slopes[vertex])
        rows = np.flatnonzero(masses)
        return Plan(self.vertices.take(rows), masses[rows], multiplier)

    def majorant(self, least: float, most: float, slack: float) -> Majorant:
        """Return the least of ``φ_γ + γ cost + slack`` over the ``γ`` from `least` to `most`.

        A point below it raises no such ``φ_γ`` by more than `slack`.
        """
        samples, costs, losses, _ = self.vertices
        arriving = np.where(costs == 0, np.inf, np.roll(self.slopes, 1))
        kept = (self.slopes <= most) & (arriving > least)
        pieces = np.column_stack([costs, losses + slack, np.maximum(self.slopes, least)])[kept]
        owners = samples[kept]
        firsts = np.flatnonzero(np.diff(owners, prepend=-1))
        late = firsts[pieces[firsts, 0] > 0]  # these are led up to by a piece of slope `most`
        heights = pieces[late, 1] - most * pieces[late, 0]
        leading = np.column_stack([np.zeros(len(late)), heights, np.full(len(late), most)])
        owners = np.insert(owners, late, owners[late])
        starts = np.searchsorted(owners, np.arange(len(self.starts) + 1))
        return Majorant(starts, np.insert(pieces, late, leading, axis=0))


class Attack(ABC):
    """An adversary's bounds on one model's worst-case risk, for any transport budget `max_cost`.

    The lower bound comes from `envelopes`, the moves found so far. Each subclass states its own
    upper bounds, `upper` and for certificates `dual`, which must be proved at every moment.
    """

    closes = False  # whether enough work can be expected to make the bounds meet

    def __init__(self, envelopes: Envelopes, weights: Floats, unmoved: Envelopes | None = None):
        self._envelopes, self.weights, self._unmoved = envelopes, weights, unmoved

    @property
    def envelopes(self) -> Envelopes:
        return self._envelopes

    def plan(self, max_cost: float) -> Plan:
        """Return the most harmful law found. Its value is the lower bound."""
        # A raw sample on the edge of its cell can leave it at any cost above 0, but not for free.
        if max_cost == 0 and self._unmoved is not None:
            return self._unmoved.spend(self.weights, 0.0)
        return self.envelopes.spend(self.weights, max_cost)

    @abstractmethod
    def upper(self, max_cost: float) -> float:
        """Return a proved upper bound. It equals the plan's value once that is proved the worst."""

    @abstractmethod
    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        """Narrow the gaps to ``budget.gap``, unless the budget ends or `work` is spent first."""

    def dual(self, multiplier: float) -> Floats:
        """Return a proved upper bound on each sample's ``φ_γ``, at ``γ = multiplier``."""
        return np.full(len(self.weights), math.inf)

    def tighten_duals(  # noqa: B027
        self, multipliers: Floats, max_cost: float, budget: Budget, work: float
    ) -> None:
        """Tighten `dual` at `multipliers`, if it can be, in the best order for `max_cost`."""

    def gap(self, max_cost: float) -> float:
        return self.upper(max_cost) - self.plan(max_cost).value

    def can_tighten(self, max_cost: float, gap: float) -> bool:
        """Tell whether the bounds are more than `gap` apart, and more work could narrow them."""
        return self.gap(max_cost) > gap

    def probe(self, max_cost: float, budget: Budget, work: float) -> None:
        """Look for a harmful law, to compare models by. Prove only what comes cheaply."""
        self.tighten([max_cost], budget, work)

    def steepest(self, budget: Budget) -> tuple[float, bool]:
        """Bound from above the loss gained per unit of cost, and tell if the bound is exact."""
        return math.inf, False

    def report(self, max_cost: float, budget: Budget) -> None:
        """Hand the present bounds to the progress callback."""
        if budget.progress is not None:
            budget.report("attacking", None, self.plan(max_cost).value, self.upper(max_cost))


class ExactAttack(Attack):
    """An attack whose envelopes were built from every allowed move, so that its bounds meet."""

    closes = True

    def upper(self, max_cost: float) -> float:
        return self.plan(max_cost).value

    def dual(self, multiplier: float) -> Floats:
        return self.envelopes.dual(multiplier)

    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        pass

    def steepest(self, budget: Budget) -> tuple[float, bool]:
        return self.plan(0.0).multiplier, True
