"""The metric between sequences, the ground cost between samples, and the loss."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from dro_transformer._support import Bools, Floats, InputError, Ints
from dro_transformer.layers import Grid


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
        from dro_transformer.measures.kernels import squared_distances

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
        return self.of_distances(np.sqrt(inputs), np.sqrt(targets))

    def of_distances(self, inputs: Floats | float, targets: Floats | float) -> Floats:
        """Return the cost from the distances of inputs and of targets, which broadcast."""
        if self.moves_targets:
            distance = inputs + self.label_weight * targets
        else:
            distance = np.where(np.greater(targets, 0), np.inf, inputs)
        return np.asarray(distance if self.order == 1 else distance**2)


@dataclass(frozen=True, eq=False)
class Loss:
    """A loss on the `scored` coordinates. Sequences have shape (..., tokens, dim), and broadcast.

    `metric` is that between targets, in which a token that is not scored has no mass.

    A subclass defines `__call__`, which is enough for risks, `bellman`, the NumPy search and
    scenarios. It has no other property or constant until it states it, so whatever needs one
    refuses that loss.
    """

    metric: Metric
    grid: Grid
    scored: Bools

    def __call__(self, outputs: Floats, targets: Floats) -> Floats:
        raise NotImplementedError

    @property
    def masses(self) -> Floats:
        """The weight of each token."""
        return self.metric.masses

    @property
    def scored_tokens(self) -> Bools:
        return self.masses > 0

    @property
    def quadratic(self) -> bool:
        """Whether it is ``W_λ²``, as the kernels and most bounds assume."""
        return False

    @property
    def separable(self) -> bool:
        """Whether it is a sum of squares over tokens and coordinates, by mass and `step_costs`."""
        return self.quadratic and self.metric.matched

    @property
    def permutable(self) -> bool:
        """Whether it stays the same when the tokens of both sides are permuted alike."""
        return self.separable and bool(np.ptp(self.metric.counts) == 0)

    def require_quadratic(self, method: str) -> None:
        """Refuse `method`, the subject of the message, unless the loss is `quadratic`."""
        if not self.quadratic:
            raise InputError(f"{method} covers only the squared loss. Use a ball of scenarios.")

    @property
    def step_costs(self) -> Floats:
        """The loss of one squared grid step in each coordinate."""
        self.require_quadratic("This method")
        return np.asarray(self.grid.step**2 * self.scored)

    def largest(self, low: Floats | None = None, high: Floats | None = None) -> float:
        """Bound the loss of outputs between `low` and `high`, against any target in the box."""
        self._refuse("range")

    def slope(self, diameter: float) -> float:
        """Bound its Lipschitz constant in ``W_λ``, where no two sides are over `diameter` apart."""
        self._refuse("Lipschitz constant")

    def features(self, steps: Floats) -> Floats:
        """Map targets, in grid steps, to vectors whose squared distance is at most the loss."""
        return np.zeros((len(steps), 1))

    def _refuse(self, constant: str) -> NoReturn:
        """Refuse a bound that needs a constant which this loss does not state."""
        raise InputError(
            f"This bound needs the {constant} of the loss, and {type(self).__name__} states none."
        )

    def matching(self, outputs: Floats, targets: Floats) -> tuple[Ints, Floats]:
        """Return the target of each token at equal masses, and its cost in position.

        Both results have shape (..., tokens).
        """
        from scipy.optimize import linear_sum_assignment

        travel = self.metric.travel
        gaps = outputs[..., :, None, self.scored] - targets[..., None, :, self.scored]
        costs = np.nan_to_num(np.einsum("...c,...c->...", gaps, gaps)) + travel
        orders = [linear_sum_assignment(cost)[1] for cost in costs.reshape(-1, *travel.shape)]
        order = np.reshape(orders, costs.shape[:-1])
        return order, travel[np.arange(len(travel)), order]


@dataclass(frozen=True, eq=False)
class SquaredLoss(Loss):
    """``W_λ(output, target)²``."""

    def __call__(self, outputs: Floats, targets: Floats) -> Floats:
        if not self.scored.all():
            outputs, targets = outputs[..., self.scored], targets[..., self.scored]
        return self.metric.squared(outputs, targets)

    @property
    def quadratic(self) -> bool:
        return True

    def largest(self, low: Floats | None = None, high: Floats | None = None) -> float:
        grid = self.grid
        low, high = grid.low if low is None else low, grid.high if high is None else high
        # Leaving each token in its position is one transport plan, so it bounds the loss.
        return float(np.sum(np.maximum(high - grid.low, grid.high - low)[self.scored] ** 2))

    def slope(self, diameter: float) -> float:
        return 2 * diameter

    def features(self, steps: Floats) -> Floats:
        targets, masses = (steps * self.grid.step)[..., self.scored], self.metric.masses
        if not self.metric.matched:
            return np.ascontiguousarray(masses @ targets)
        return np.ascontiguousarray((targets * np.sqrt(masses)[:, None]).reshape(len(steps), -1))
