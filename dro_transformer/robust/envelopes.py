"""Each sample's best trade of cost for loss, and how the adversary spends its budget on them.

A sample offers the points ``(d^p, loss)`` of every place that its mass may go. Only their
increasing concave envelope matters. The worst law buys the envelopes' segments, steepest first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.search import Run


class Points(NamedTuple):
    """Places that mass may go: from which sample, at which cost ``d^p``, and with which loss.

    `atoms` has shape (points, 2, tokens, dim), and holds inputs and targets in the support's own
    form: mostly as levels.
    """

    samples: Ints
    costs: Floats
    losses: Floats
    atoms: Array

    def take(self, rows: Ints) -> "Points":
        return Points._make(field[rows] for field in self)


def join(parts: Sequence[Points]) -> Points:
    return Points._make(np.concatenate(fields) for fields in zip(*parts, strict=True))


@dataclass(frozen=True, eq=False)
class Plan:
    """A law in the ball: the `masses` that go to `points`, and the price ``γ`` of more budget."""

    points: Points
    masses: Floats
    price: float

    @property
    def value(self) -> float:
        return float(self.masses @ self.points.losses)


class Majorant(NamedTuple):
    """For each sample, the concave, piecewise linear function of cost that a loss must pass.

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
        from dro_transformer.robust.exact.kernels import upper_hulls

        order = np.lexsort((-points.losses, points.costs, points.samples))
        kept = np.empty_like(order)
        count = upper_hulls(points.samples[order], points.costs[order], points.losses[order], kept)
        return cls(points.take(order[kept[:count]]))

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

    def dual(self, price: float) -> Floats:
        """Return each sample's ``φ_γ = max(loss - γ cost)`` at ``γ = price``."""
        _, costs, losses, _ = self.vertices
        return np.maximum.reduceat(losses - price * costs, self.starts)

    def spend(self, weights: Floats, budget: float) -> Plan:
        """Return the law of greatest risk within the budget. It splits at most one sample."""
        samples, costs, _, _ = self.vertices
        segments = np.flatnonzero((self.slopes > 0) & (weights[samples] > 0))
        segments = segments[np.argsort(-self.slopes[segments], kind="stable")]
        lengths = costs[segments + 1] - costs[segments]
        spent = np.cumsum(weights[samples[segments]] * lengths)
        bought = int(np.searchsorted(spent, budget, side="right"))
        reached = self.starts + np.bincount(samples[segments[:bought]], minlength=len(weights))
        masses, price = np.zeros(len(samples)), 0.0
        masses[reached] = weights
        if bought < len(segments):
            vertex, left = segments[bought], budget - (spent[bought - 1] if bought else 0.0)
            masses[vertex + 1] = min(left / lengths[bought], masses[vertex])
            masses[vertex] -= masses[vertex + 1]
            price = float(self.slopes[vertex])
        rows = np.flatnonzero(masses)
        return Plan(self.vertices.take(rows), masses[rows], price)

    def majorant(self, least: float, most: float, slack: float) -> Majorant:
        """Return the least of ``φ_γ + γ cost + slack`` over the prices from `least` to `most`.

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


class Attack:
    """Bounds on a model's worst-case risk for any budget ``ρ^p``.

    This class holds complete envelopes, so its bounds are equal. A subclass that holds only some of
    their points overrides what is proved about the others.
    """

    closes = True  # whether enough work can be expected to make the bounds meet

    def __init__(self, envelopes: Envelopes, weights: Floats):
        self._envelopes, self.weights = envelopes, weights

    @property
    def envelopes(self) -> Envelopes:
        return self._envelopes

    def plan(self, budget: float) -> Plan:
        """Return the most harmful law found. Its value is the lower bound."""
        return self.envelopes.spend(self.weights, budget)

    def upper(self, budget: float) -> float:
        """Return a proved upper bound. It equals the plan's value once that is proved the worst."""
        return self.plan(budget).value

    def gap(self, budget: float) -> float:
        return self.upper(budget) - self.plan(budget).value

    def tighten(self, budgets: Sequence[float], run: Run, work: float = math.inf) -> None:
        """Narrow the gaps to ``run.options.gap``, unless the run ends or `work` is spent first."""

    def probe(self, budget: float, run: Run, work: float) -> None:
        """Look for a harmful law, to compare models by. Prove only what comes cheaply."""
        self.tighten([budget], run, work)

    def dual(self, price: float) -> Floats:
        """Return a proved upper bound on each sample's ``φ_γ``, at ``γ = price``."""
        return self.envelopes.dual(price)

    def tighten_duals(self, prices: Floats, budget: float, run: Run, work: float) -> None:
        """Make `dual` exact at ever more of `prices`, in the order that serves `budget` best."""

    def steepest(self, run: Run) -> tuple[float, bool]:
        """Return a proved upper bound on the gain per unit of cost, and whether it is exact."""
        return self.plan(0.0).price, True
