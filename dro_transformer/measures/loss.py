"""The loss of an output against a target."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer.layers import Grid
from dro_transformer.measures.metric import Metric


@dataclass(frozen=True, eq=False)
class Loss:
    """``W_λ²`` on the `scored` coordinates. Sequences have shape (..., tokens, dim), and broadcast.

    `metric` is that between targets, in which a token that is not scored has no mass.

    Code that relies on a property of the loss must ask for it here.
    """

    metric: Metric
    grid: Grid
    scored: Bools

    # The kernels, the search's bound on merged samples and least squares all take it to be a
    # weighted sum of squares. Without that, the search runs in NumPy on the loss itself.
    quadratic: ClassVar[bool] = True

    @property
    def permutable(self) -> bool:
        """Whether it stays the same when the tokens of both sides are permuted alike."""
        return self.metric.matched and bool(np.ptp(self.metric.counts) == 0)

    @property
    def masses(self) -> Floats:
        """The weight of each token."""
        return self.metric.masses

    @property
    def scored_tokens(self) -> Bools:
        return self.masses > 0

    @property
    def separable(self) -> bool:
        """Whether it is a sum of squares over tokens and coordinates, by mass and `prices`."""
        return self.quadratic and self.metric.matched

    @property
    def prices(self) -> Floats:
        """The cost of one squared level in each coordinate."""
        return np.asarray(self.grid.step**2 * self.scored)

    def __call__(self, outputs: Floats, targets: Floats) -> Floats:
        if not self.scored.all():
            outputs, targets = outputs[..., self.scored], targets[..., self.scored]
        return self.metric.squared(outputs, targets)

    def largest(self, low: Floats | None = None, high: Floats | None = None) -> float:
        """Bound the loss of outputs in a box: leaving each token in its position costs no more."""
        grid = self.grid
        low, high = grid.low if low is None else low, grid.high if high is None else high
        return float(np.sum(np.maximum(high - grid.low, grid.high - low)[self.scored] ** 2))

    def features(self, steps: Floats) -> Floats:
        """Map targets, in steps, to vectors whose squared distance is at most the loss."""
        targets, masses = (steps * self.grid.step)[..., self.scored], self.metric.masses
        if not self.metric.matched:
            return np.ascontiguousarray(masses @ targets)
        return np.ascontiguousarray((targets * np.sqrt(masses)[:, None]).reshape(len(steps), -1))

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
