"""What the search minimizes: the largest of the risks under several laws."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ids, Ints, Levels, Singles
from dro_transformer.control import Law
from dro_transformer.model import Setting

_ARRANGED = 8  # few policies outlast this many samples


class Schedule(NamedTuple):
    """The order in which samples are tried. Law ``j`` has ``starts[j]:starts[j + 1]``."""

    samples: Ids
    weights: Floats
    starts: Ints


class Scoring(NamedTuple):
    """The loss on levels in float32, as a multiple of `unit` that rounding cannot make too large.

    `prices` is the cost of one squared level in each coordinate, and `travel` that of a change of
    position. `targets` has one row for each sample.
    """

    targets: Singles
    prices: Singles
    masses: Singles
    travel: Singles
    unit: float
    matched: bool


class Objective:
    """Several laws on one pool of distinct samples, which are `x` and `y`."""

    def __init__(self, setting: Setting, laws: Sequence[Law]):
        x, y = (
            np.concatenate([getattr(law, side)[law.weights > 0] for law in laws]) for side in "xy"
        )
        first, sample_of = distinct_rows(np.concatenate([x, y], axis=1))
        self.setting, features = setting, _features(setting, y[first])
        masses = [law.weights[law.weights > 0] for law in laws]
        atoms = np.split(sample_of, np.cumsum([len(mass) for mass in masses[:-1]]))
        # The newest law comes first: in the minimax loop it is the likeliest to refute a policy.
        entries = [_hard_first(features, *law) for law in zip(atoms, masses, strict=True)][::-1]
        samples, weights = (np.concatenate(part) for part in zip(*entries, strict=True))
        # The pool is kept in the order of first use, so that kernels read it from end to end.
        uses, renumbered = distinct_rows(samples)
        pool = samples[uses]
        self.x: Levels = x[first[pool]]
        self.y: Levels = y[first[pool]]
        self.features = features[pool]
        starts = np.cumsum([0, *(len(own) for own, _ in entries)])
        self.schedule, self.scoring = Schedule(renumbered, weights, starts), self._scoring()

    def __len__(self) -> int:
        return len(self.x)

    def values(self, outputs: Floats) -> Floats:
        """Return the objective for outputs of shape (policies, samples, tokens, dim)."""
        samples, weights, starts = self.schedule
        losses = self.setting.loss(outputs, self.setting.grid._value(self.y))
        return np.asarray(
            np.add.reduceat(losses[:, samples] * weights, starts[:-1], axis=1).max(axis=1)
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
            laws.append(Law(self.x[chosen], self.y[chosen], np.full(size, 1 / size)))
        return Objective(self.setting, laws[::-1])

    def _scoring(self) -> Scoring:
        setting = self.setting
        unit = setting.diameter**2
        prices = setting.grid.step**2 * setting.scored / unit
        travel = np.minimum(setting.travel / unit, 1e6)
        # Tiny terms are dropped, since float32 does not round them to a relative error.
        prices[prices < 1e-30], travel[travel < 1e-30] = 0.0, 0.0
        arrays = (self.y.reshape(len(self), -1), prices, setting.masses(), travel)
        shrink = 1 - (setting.tokens + setting.dim + 8) * 2.0**-23
        singles = (np.array(array, np.float32, order="C") for array in arrays)
        return Scoring._make([*singles, unit * shrink, setting.matched])


def _features(setting: Setting, y: Levels) -> Floats:
    """Map targets to vectors whose squared distance is at most ``W_λ²``; if matched, equal."""
    targets = (y * setting.grid.step)[..., setting.scored]
    if not setting.matched:
        return np.ascontiguousarray(setting.masses() @ targets)
    return np.ascontiguousarray((targets * np.sqrt(setting.masses())[:, None]).reshape(len(y), -1))


def _hard_first(features: Floats, atoms: Ids, masses: Floats) -> tuple[Ids, Floats]:
    """Order a law's samples so that a poor policy runs up a large loss early.

    Outlying targets come first, and from opposite sides in turn, since no constant output is
    near both.
    """
    samples, sample_of = np.unique(atoms, return_inverse=True)
    weights = np.bincount(sample_of, masses).astype(np.float64)
    offsets = features[samples] - weights @ features[samples]
    hardness = weights * (offsets**2).sum(axis=1)
    order = np.argsort(-hardness, kind="stable")
    pull = np.zeros(offsets.shape[1])
    for place in range(min(len(order), _ARRANGED)):
        rest = order[place : 8 * _ARRANGED]
        best = place + int(np.argmax(weights[rest] * ((offsets[rest] - pull) ** 2).sum(axis=1)))
        order[[place, best]] = order[[best, place]]
        pull = offsets[order[: place + 1]].mean(axis=0)
    return samples[order], weights[order]


def distinct_rows(array: Array) -> tuple[Ids, Ids]:
    """Merge equal rows: return the first of each kind, and each row's kind."""
    from dro_transformer.search.backends.kernels import number_rows

    raw = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    if spare := -raw.shape[1] % 8:
        raw = np.pad(raw, ((0, 0), (0, spare)))
    slots = np.full(1 << (2 * len(raw)).bit_length(), -1, np.int32)
    first, kinds = np.empty(len(raw), np.uint32), np.empty(len(raw), np.uint32)
    count = number_rows(np.require(raw.view(np.uint64), requirements="W"), slots, first, kinds)
    return first[:count], kinds
