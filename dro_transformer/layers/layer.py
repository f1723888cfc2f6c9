"""What a layer computes: the definition that every other form in this folder is tested against."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from dro_transformer._support import Bools, Floats, Levels
from dro_transformer.layers.activations import ACTIVATIONS, Activation
from dro_transformer.layers.grid import Grid, clip_to, from_levels, to_levels
from dro_transformer.layers.rounding import next_levels
from dro_transformer.layers.weights import Weights


@dataclass(frozen=True, eq=False)
class Layer:
    """Maps each token to ``clip([x] + W σ(A x + b) + Σ_h V_h m_h(x, μ))``, rounded if `quantized`.

    The term in brackets is there if `residual`. ``μ`` puts the positive `masses` on the sequence's
    own tokens: if `causal`, only on those up to ``x``. Tokens have shape (..., tokens, dim), and
    their leading axes broadcast against those of the weights.

    The other forms take a layer as their first argument: `pack` for the kernels, `image` for
    intervals, `forward` and `backward` for the Jacobian, and `layer_constant`. Code that relies on
    a property of the layer must ask for it here.
    """

    grid: Grid
    masses: Floats
    beta: float
    activation: str
    quantized: bool = True
    residual: bool = False
    causal: bool = False

    @property
    def sigma(self) -> Activation:
        return ACTIVATIONS[self.activation]

    @property
    def permutable(self) -> bool:
        """Whether permuting the tokens permutes the outputs."""
        return not self.causal and bool(np.ptp(self.masses) == 0)

    @property
    def visible(self) -> Bools:
        """Whether the token of each row attends to that of each column."""
        everyone = np.ones((len(self.masses), len(self.masses)), bool)
        return np.tril(everyone) if self.causal else everyone

    @property
    def monotone(self) -> bool:
        """Whether the activation, like clipping and rounding, takes an interval's ends to ends."""
        return self.sigma.monotone

    @property
    def separable(self) -> bool:
        """Whether `unclipped` is `feed_forward`, plus ``V`` times `attend`, plus any residual.

        Hidden units then commute, and only ``QᵀK`` matters. Lattices are searched on these terms.
        """
        return True

    @property
    def has_kernels(self) -> bool:
        """Whether there are compiled forms. Without them, the search runs in NumPy."""
        return self.sigma.kernel is not None

    def __call__(self, tokens: Floats, weights: Weights) -> Floats:
        if self.quantized:
            return from_levels(self.grid, next_levels(self, tokens, weights))
        return self.settle(self.unclipped(tokens, weights))

    def settle(self, values: Floats) -> Floats:
        """Clip values to the box, and round them if the layer is quantized."""
        grid = self.grid
        return (
            from_levels(grid, to_levels(grid, values)) if self.quantized else clip_to(grid, values)
        )

    def advance(self, levels: Levels, weights: Weights) -> Levels:
        """Apply the quantized layer to tokens that are given as levels."""
        return next_levels(self, from_levels(self.grid, levels), weights)

    def unclipped(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        """Return the tokens before clipping, for the arrays of `xp`: NumPy or torch."""
        mixed = _apply(weights[5], self.attend(tokens, weights, xp))
        moved = self.feed_forward(tokens, weights, xp)
        moved = moved + (mixed.sum(axis=-3) if _has_heads(weights) else mixed)
        return tokens + moved if self.residual else moved

    def feed_forward(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        W, A, b, *_ = weights
        return _apply(W, self.sigma.function(xp, _apply(A, tokens) + b[..., None, :]))

    def attend(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        """Return the means ``m(x, μ)``, with an axis of heads if ``Q`` has one."""
        shares = self.attention(tokens, weights, xp)
        values = tokens[..., None, :, :] if _has_heads(weights) else tokens
        return shares @ values / shares.sum(axis=-1, keepdims=True)

    def attention(self, tokens: Any, weights: Sequence[Any], xp: ModuleType = np) -> Any:
        """Return what each token gives to each, up to a factor for each row. Heads are as above."""
        *_, Q, K, _ = weights
        tokens = tokens[..., None, :, :] if _has_heads(weights) else tokens
        # Keys are taken from the first token. That shifts each row of scores alike, and keeps them
        # accurate in a box far from the origin.
        scores = _apply(K.mT @ Q, tokens) @ (tokens - tokens[..., :1, :]).mT
        masses = xp.asarray(self.masses.tolist(), dtype=scores.dtype, device=scores.device)
        if self.causal:  # a hidden token gets no mass, and the first token's score
            scores, masses = xp.tril(scores), xp.tril(xp.broadcast_to(masses, scores.shape[-2:]))
        # Subtracting before multiplying by beta leaves only harmless overflows to -inf.
        with np.errstate(over="ignore", under="ignore"):
            exponents = self.beta * (scores - xp.amax(scores, axis=-1, keepdims=True))
            return xp.exp(exponents) * masses


def _apply(matrix: Any, tokens: Any) -> Any:
    """Return ``tokens @ matrix.mT``. One long product is ten times as quick as many short ones."""
    if tokens.ndim < 3 or (matrix.ndim > 2 and matrix.shape[-3] > 1):
        return tokens @ matrix.mT
    *lead, sequences, count, dim = tokens.shape
    rows = tokens.reshape(*lead, 1, sequences * count, dim) @ matrix.mT
    return rows.reshape(*rows.shape[:-3], sequences, count, rows.shape[-1])


def _has_heads(weights: Sequence[Any]) -> bool:
    return bool(weights[3].ndim > weights[0].ndim)
