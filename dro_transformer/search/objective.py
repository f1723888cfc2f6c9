"""What the search minimizes, the largest of several risks, and the best policies found for it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ids, Ints, Levels, distinct_rows
from dro_transformer.control import Policy
from dro_transformer.layers import from_levels, in_steps, to_levels
from dro_transformer.measures import Law
from dro_transformer.model import Setting

Candidate = tuple[Policy, float]


class Schedule(NamedTuple):
    """The order in which samples are tried. Law ``j`` has ``starts[j]:starts[j + 1]``."""

    samples: Ids
    weights: Floats
    starts: Ints


class Part(NamedTuple):
    """A term of the risk under an objective's first law: some entries, on one coordinate or all."""

    entries: range
    coordinate: int | None = None


class Objective:
    """Several laws on one pool of distinct samples, which are `x` and `y`.

    Inputs are held as levels. Targets may lie off the grid or outside the box, and are held in
    grid `steps` as well.
    """

    def __init__(self, setting: Setting, laws: Sequence[Law]):
        x, y = (
            np.concatenate([getattr(law, side)[law.weights > 0] for law in laws]) for side in "xy"
        )
        x = to_levels(setting.grid, x)
        kinds = np.column_stack([distinct_rows(x)[1], distinct_rows(y)[1]])
        first, sample_of = distinct_rows(kinds)
        steps = in_steps(setting.grid, y[first])
        self.setting, features = setting, setting.loss.features(steps)
        masses = [law.weights[law.weights > 0] for law in laws]
        atoms = np.split(sample_of, np.cumsum([len(mass) for mass in masses[:-1]]))
        # The newest law comes first: in the minimax loop it is the likeliest to refute a policy.
        entries = [_hard_first(features, *law) for law in zip(atoms, masses, strict=True)][::-1]
        samples, weights = (np.concatenate(part) for part in zip(*entries, strict=True))
        # The pool is kept in the order of first use, so that kernels read it from end to end.
        uses, renumbered = distinct_rows(samples)
        pool = samples[uses]
        self.x: Levels = x[first[pool]]
        self.y: Floats = y[first[pool]]
        self._inputs = kinds[first[pool], 0]
        self.steps, self.features = steps[pool], features[pool]
        starts = np.cumsum([0, *(len(own) for own, _ in entries)])
        self.schedule = Schedule(renumbered, weights, starts)

    def __len__(self) -> int:
        return len(self.x)

    def values(self, outputs: Floats) -> Floats:
        """Return the objective for outputs of shape (policies, samples, tokens, dim)."""
        samples, weights, starts = self.schedule
        losses = self.setting.loss(outputs, self.y)
        return np.asarray(
            np.add.reduceat(losses[:, samples] * weights, starts[:-1], axis=1).max(axis=1)
        )

    def lower_bound(self) -> float:
        """Bound the objective of any function from below.

        Samples with equal inputs share an output. None does better than the mean of their targets
        or, if tokens are matched, than the point of the grid nearest to it.
        """
        samples, weights, starts = self.schedule
        setting, bound = self.setting, 0.0
        if not setting.loss.quadratic:
            return bound
        for start, end in pairwise(starts):
            own, masses = samples[start:end], weights[start:end]
            groups = np.unique(self._inputs[own], return_inverse=True)[1]
            if setting.loss.separable:
                means = _group_means(self.steps[own], masses, groups)
                levels = np.rint(np.clip(means, 0, setting.grid.levels - 1))
                losses = setting.loss(from_levels(setting.grid, levels), self.y[own])
            else:
                offsets = self.features[own] - _group_means(self.features[own], masses, groups)
                losses = (offsets**2).sum(axis=1)
            bound = max(bound, float(losses @ masses) * (1 - 1e-13) - setting.tolerance)
        return bound

    def mass(self, part: Part) -> float:
        """Return the probability of a part's samples."""
        return float(self.schedule.weights[part.entries].sum())

    def part(self, part: Part) -> "Objective":
        """Return the objective that is a part of this one, divided by its `mass`."""
        setting, own = self.setting, self.schedule.samples[part.entries]
        if part.coordinate is not None:
            setting = replace(setting, scored=np.arange(setting.dim) == part.coordinate)
        weights = self.schedule.weights[part.entries] / self.mass(part)
        return Objective(
            setting, [Law(from_levels(setting.grid, self.x[own]), self.y[own], weights)]
        )

    def thinned(self, size: int) -> "Objective":
        """Return the objective with each law replaced by `size` of its evenly spaced quantiles."""
        samples, weights, starts = self.schedule
        laws = []
        for start, end in pairwise(starts):
            places = np.searchsorted(
                np.cumsum(weights[start : end - 1]), (np.arange(size) + 0.5) / size
            )
            chosen = samples[start + places]
            x = from_levels(self.setting.grid, self.x[chosen])
            laws.append(Law(x, self.y[chosen], np.full(size, 1 / size)))
        return Objective(self.setting, laws[::-1])


def _group_means(values: Floats, masses: Floats, groups: Ints) -> Floats:
    """Return, for each sample, the weighted mean of its group's values."""
    shares = masses / np.bincount(groups, masses)[groups]
    columns = [np.bincount(groups, shares * one) for one in values.reshape(len(values), -1).T]
    return np.asarray(np.column_stack(columns)[groups], np.float64).reshape(values.shape)


def _hard_first(features: Floats, atoms: Ids, masses: Floats) -> tuple[Ids, Floats]:
    """Order a law's distinct samples with outlying targets first, so poor policies fail early."""
    samples, sample_of = np.unique(atoms, return_inverse=True)
    weights = np.bincount(sample_of, masses).astype(np.float64)
    offsets = features[samples] - weights @ features[samples]
    hardness = weights * (offsets**2).sum(axis=1)
    order = np.argsort(-hardness, kind="stable")
    return samples[order], weights[order]


@dataclass(frozen=True)
class Incumbent:
    """Every policy that could still be the first within `tolerance` of the optimum.

    `candidates` rise in lexicographic order and fall in value. Only values greater than `above`
    count, and those past `ceiling` are not looked for. `floors`, if known, bound from below each
    scored coordinate's part of the risk under the objective's first law.
    """

    tolerance: float
    above: float = -math.inf
    ceiling: float = math.inf
    candidates: tuple[Candidate, ...] = ()
    floors: tuple[float, ...] = ()

    @property
    def value(self) -> float:
        """The least value found."""
        return self.candidates[-1][1] if self.candidates else math.inf

    def offered(self, offers: Iterable[Candidate]) -> "Incumbent":
        """Return the incumbent updated with some pairs of a policy and its value."""
        known = sorted([*self.candidates, *(offer for offer in offers if offer[1] > self.above)])
        limit = min((value for _, value in known), default=math.inf) + self.tolerance
        kept: list[Candidate] = []
        for policy, value in known:
            if value <= limit and (not kept or value < kept[-1][1]):
                kept.append((policy, value))
        return replace(self, candidates=tuple(kept))

    def threshold(self, start: Policy) -> float:
        """Return the largest value that matters among the policies from the prefix `start` on."""
        threshold = min(self.value, self.ceiling) + self.tolerance
        for policy, value in self.candidates:
            if policy < start:  # it wins ties, so only a smaller value matters
                threshold = min(threshold, math.nextafter(value, -math.inf))
        return threshold
