"""The ground metric: between sequences, and between samples."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints


@dataclass(frozen=True, eq=False)
class Metric:
    """``W_λ`` between sequences in the box whose token ``i`` has a mass in proportion to its count.

    `travel` is ``λ |p_i - p_j|²``. If `matched`, no optimal plan moves a token to another position.
    """

    counts: Ints
    travel: Floats
    matched: bool

    @cached_property
    def masses(self) -> Floats:
        return np.asarray(self.counts / self.counts.sum())

    def squared(self, first: Floats, second: Floats) -> Floats:
        """Return ``W_λ²``, broadcasting over leading axes."""
        if self.matched:
            squares = (first - second) ** 2
            masses = np.repeat(self.masses, squares.shape[-1])
            flat = squares.reshape(*squares.shape[:-2], len(masses))
            return np.asarray(np.einsum("...e,e->...", flat, masses))
        from dro_transformer.measures.compiled.kernels import squared_distances

        shape = np.broadcast_shapes(first.shape, second.shape)
        first, second = (
            np.array(np.broadcast_to(side, shape), np.float64, order="C").reshape(-1, *shape[-2:])
            for side in (first, second)
        )
        distances = np.empty(len(first))
        squared_distances(first, second, self.counts.copy(), self.travel, distances)
        return distances.reshape(shape[:-2])


class GroundCost(NamedTuple):
    """``d^p``, the cost of moving a sample, with ``d = W_λ(x, x') + κ W_λ(y, y')``."""

    label_weight: float
    order: int

    @property
    def moves_targets(self) -> bool:
        return self.label_weight < math.inf

    def __call__(self, inputs: Floats, targets: Floats) -> Floats:
        """Return the cost from the squared distances of inputs and of targets."""
        if self.moves_targets:
            distance = np.sqrt(inputs) + self.label_weight * np.sqrt(targets)
        else:
            distance = np.where(targets > 0, np.inf, np.sqrt(inputs))
        return np.asarray(distance if self.order == 1 else distance**2)
