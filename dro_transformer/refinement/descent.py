"""Proposals that descend toward the floor: Adam on the worst case, as a `Crowd` softens it.

With the price held, the floor's program is a fit: at each input of its law, and near it, the output
must stay close enough to the target of every sample that could come there. Gradients pass straight
through the rounding.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers import Trace, forward, summed_backward
from dro_transformer.refinement.crowd import Crowd
from dro_transformer.refinement.space import WeightSpace

_STEPS_PER_DRAW = 50
_WARM_STEPS = 20
_DITHER = 0.1  # of a grid step. It keeps outputs off the boundaries between levels.


class Stage(NamedTuple):
    """A run of Adam. The rate and the temperature go from their first value to their second."""

    steps: int
    rates: tuple[float, float]
    temperatures: tuple[float, float]  # in units of the budget's worth at the floor's price
    rounded: bool = True


class Descent:
    """Moves rows of a `WeightSpace`. `check` is called often, and may raise to end the work."""

    def __init__(
        self,
        space: WeightSpace,
        crowd: Crowd,
        scale: float,
        rng: np.random.Generator,
        check: Callable[[], None],
    ):
        self._space, self._crowd, self._scale, self._rng, self._check = (
            space,
            crowd,
            scale,
            rng,
            check,
        )
        setting = space.setting
        self._paces = np.tile(space.units, (space.layers, 1))
        W, _, _, Q, V = space.split(self._paces)
        W *= math.sqrt(2 * setting.dim / space.hidden)
        Q *= 2
        # With a residual path and spare coordinates, inner layers write only to those. The data
        # then passes through them without being rounded again.
        spare = np.arange(setting.dim) >= setting.input_dim
        spare[-1] &= not setting.position
        if setting.residual and spare.any():
            W[:-1, ~spare], V[:-1, ..., ~spare, :] = 0, 0

    def start(self) -> Floats:
        """Return random rows, whose hidden units bend inside the box."""
        space = self._space
        rows = space.draw(self._rng, space.layers)
        if not space.setting.residual:  # a deep stack of random layers would lose its input
            rows[:-1] = 0.5 * (rows[:-1] + space.near_identity)
        rows *= self._paces / space.units
        _, A, b, _, _ = space.split(rows)
        A *= 2
        b *= 2
        return rows

    @np.errstate(all="ignore")  # rows that overflow lose the tournament
    def run(self, rows: Floats, stage: Stage, price: float | None = None) -> Floats:
        """Return where the stage takes the rows. Without a `price`, it follows the budget."""
        crowd, (hot, cold), (fast, slow) = self._crowd, stage.temperatures, stage.rates
        crowd.price = price or crowd.price
        rows, mean, square = rows.astype(np.float32), np.zeros(rows.shape), np.zeros(rows.shape)
        for step in range(1, stage.steps + 1):
            self._check()
            if step % _STEPS_PER_DRAW == 0:
                crowd.draw_samples()
            done = step / stage.steps
            temperature = self._scale * hot * (cold / hot) ** done
            gradient = self._gradient(rows, stage.rounded, temperature, price is not None)
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            rate = slow + (fast - slow) * (1 + math.cos(math.pi * done)) / 2
            rate *= min(step / _WARM_STEPS, 1) * math.sqrt(1 - 0.99**step)
            rows -= rate * self._paces * np.nan_to_num(mean / np.sqrt(square))
        return rows.astype(np.float64)

    def _gradient(
        self, rows: Floats, rounded: bool, temperature: float, keep_price: bool
    ) -> Floats:
        space, grid, layer = self._space, self._space.setting.grid, self._space.setting.layer
        low, high, step = (
            side.astype(np.float32)[:, None] for side in (grid.low, grid.high, grid.step)
        )
        tokens = self._crowd.propose()
        passes: list[tuple[Sequence[Floats], Trace, Floats]] = []
        for weights in zip(*space.split(rows), strict=True):
            trace = forward(layer, weights, tokens)
            moved, last = trace.output, len(passes) == len(rows) - 1
            if rounded and last:
                moved += _DITHER * step * (self._rng.random(moved.shape, np.float32) - 0.5)
            tokens = np.minimum(np.maximum(moved, low), high)
            passes.append((weights, trace, moved - tokens))
            if rounded or not last:
                tokens = low + np.rint((tokens - low) / step) * step
        seeds = self._crowd.respond(tokens, temperature, keep_price)
        seeds /= np.linalg.norm(seeds) + 1e-30
        gradient = np.empty_like(rows)
        for (used, trace, excess), row in zip(reversed(passes), gradient[::-1], strict=True):
            # What was clipped may be drawn back into the box, but not pushed further out.
            row[:], seeds = summed_backward(layer, used, trace, seeds * (excess * seeds >= 0))
        return gradient
