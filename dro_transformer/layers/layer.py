"""The layer in plain NumPy: the definition that every faster version is tested against."""

from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.grid import Grid

ACTIVATIONS = ("relu", "tanh")


class Weights(NamedTuple):
    """The weights of one layer or, along leading axes, of several.

    Attributes
    ----------
    W, A, b : ndarray, shapes (..., dim, hidden), (..., hidden, dim), (..., hidden)
        The feed-forward part ``W σ(A x + b)``.
    Q, K : ndarray, shape (..., key_dim, dim)
        Queries and keys.
    V : ndarray, shape (..., dim, dim)
        Values.
    """

    W: Floats
    A: Floats
    b: Floats
    Q: Floats
    K: Floats
    V: Floats


def weight_shapes(dim: int, hidden: int, key_dim: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of one layer, in the order of `Weights`."""
    return {
        "W": (dim, hidden),
        "A": (hidden, dim),
        "b": (hidden,),
        "Q": (key_dim, dim),
        "K": (key_dim, dim),
        "V": (dim, dim),
    }


def activate(values: Floats, activation: str) -> Floats:
    return np.tanh(values) if activation == "tanh" else np.maximum(values, 0.0)


def attend(tokens: Floats, masses: Floats, weights: Weights, beta: float) -> Floats:
    """Return each token's attention mean ``m(x, μ)``, where ``μ`` puts `masses` on `tokens`."""
    # Keys are taken from the first token. That shifts each row of scores alike, and keeps them
    # accurate in a box far from the origin.
    scores = tokens @ (weights.Q.mT @ weights.K) @ (tokens - tokens[..., :1, :]).mT
    # Subtracting before multiplying by beta leaves only harmless overflows to -inf.
    with np.errstate(over="ignore", under="ignore"):
        exponents = beta * (scores - scores.max(axis=-1, keepdims=True))
        attention = np.exp(exponents) * masses[..., None, :]
    return np.asarray(attention @ tokens / attention.sum(axis=-1, keepdims=True))


def apply_layer(
    tokens: Floats, masses: Floats, weights: Weights, grid: Grid, beta: float, activation: str
) -> Floats:
    """Map each token to ``clip(W σ(A x + b) + V m(x, μ))``, without quantizing it.

    `tokens` has shape (..., tokens, dim), and the positive `masses` (..., tokens). Leading axes
    broadcast against those of `weights`.
    """
    hidden = activate(tokens @ weights.A.mT + weights.b[..., None, :], activation)
    moved = hidden @ weights.W.mT + attend(tokens, masses, weights, beta) @ weights.V.mT
    return np.clip(moved, *grid._ends_and_step[:2])
