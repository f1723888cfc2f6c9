"""What a layer computes: the definition that every other form in this folder is tested against."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from dro_transformer._support import Floats, Levels
from dro_transformer.layers.activations import ACTIVATIONS, Activation
from dro_transformer.layers.grid import Grid, clip_to, from_levels, to_levels
from dro_transformer.layers.weights import Weights


@dataclass(frozen=True, eq=False)
class Layer:
    """Maps each token to ``clip(W σ(A x + b) + V m(x, μ))``, and then to the grid if `quantized`.

    ``μ`` puts the positive `masses` on the sequence's own tokens. Tokens have shape (..., tokens,
    dim), and their leading axes broadcast against those of the weights.

    The other forms take a layer as their first argument: `pack` for the kernels, `image` for
    intervals, `forward` and `backward` for the Jacobian, and `layer_constant`. Code that relies on
    a property of the layer must ask for it here.
    """

    grid: Grid
    masses: Floats
    beta: float
    activation: str
    quantized: bool = True

    @property
    def sigma(self) -> Activation:
        return ACTIVATIONS[self.activation]

    @property
    def permutable(self) -> bool:
        """Whether permuting the tokens permutes the outputs."""
        return bool(np.ptp(self.masses) == 0)

    @property
    def monotone(self) -> bool:
        """Whether the activation, like clipping and rounding, takes an interval's ends to ends."""
        return self.sigma.monotone

    @property
    def has_kernels(self) -> bool:
        """Whether there are compiled forms. Without them, the search runs in NumPy."""
        return self.sigma.kernel is not None

    def __call__(self, tokens: Floats, weights: Weights) -> Floats:
        return self.settle(self.unclipped(tokens, weights))

    def settle(self, values: Floats) -> Floats:
        """Clip values to the box, and round them if the layer is quantized."""
        grid = self.grid
        return (
            from_levels(grid, to_levels(grid, values)) if self.quantized else clip_to(grid, values)
        )

    def advance(self, levels: Levels, weights: Weights) -> Levels:
        """Apply the quantized layer to tokens that are given as levels."""
        return to_levels(self.grid, self.unclipped(from_levels(self.grid, levels), weights))

    def unclipped(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        """Return ``W σ(A x + b) + V m(x, μ)``, for the arrays of `xp`: NumPy or torch."""
        return (
            self.feed_forward(tokens, weights, xp)
            + self.attend(tokens, weights, xp) @ weights[5].mT
        )

    def feed_forward(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        W, A, b, *_ = weights
        return self.sigma.function(xp, tokens @ A.mT + b[..., None, :]) @ W.mT

    def attend(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        """Return each token's attention mean ``m(x, μ)``."""
        *_, Q, K, _ = weights
        # Keys are taken from the first token. That shifts each row of scores alike, and keeps them
        # accurate in a box far from the origin.
        scores = tokens @ (Q.mT @ K) @ (tokens - tokens[..., :1, :]).mT
        masses = xp.asarray(self.masses.tolist(), dtype=scores.dtype, device=scores.device)
        # Subtracting before multiplying by beta leaves only harmless overflows to -inf.
        with np.errstate(over="ignore", under="ignore"):
            exponents = self.beta * (scores - xp.amax(scores, axis=-1, keepdims=True))
            attention = xp.exp(exponents) * masses
        return attention @ tokens / attention.sum(axis=-1, keepdims=True)
