"""A box that holds all that a layer can make of a box of tokens."""

import itertools

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.weights import Weights

_CELLS = 1024  # into which a box is cut, since interval arithmetic is loose on a large one
_ROUNDING = 1e-12  # of the sizes of the terms in a sum: far more than float64 can lose


def image(layer: Layer, weights: Weights, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Enclose a layer's outputs. The attention mean lies in the tokens' box."""
    if not layer.monotone:
        return layer.grid.low, layer.grid.high
    (W, A, b), V = weights[:3], weights.by_head[2]
    cuts = int(_CELLS ** (1 / len(low)))
    half_cell = (high - low) / (2 * cuts)
    cells = np.array(list(itertools.product(range(cuts), repeat=len(low))))
    centres = low + (2 * cells + 1) * half_cell
    before, spread = centres @ A.T + b, abs(A) @ half_cell
    least, most = layer.sigma.function(np, np.stack([before - spread, before + spread]))
    middle = (least + most) / 2 @ W.T + V.sum(axis=0) @ (low + high) / 2
    size, spans = np.maximum(abs(low), abs(high)), abs(V).sum(axis=0)
    width = (most - least) / 2 @ abs(W).T + spans @ (high - low) / 2
    width += _ROUNDING * (abs(W) @ (abs(A) @ size + abs(b)) + spans @ size)
    if layer.residual:
        middle, width = middle + centres, width + half_cell + _ROUNDING * size
    return layer.settle((middle - width).min(axis=0)), layer.settle((middle + width).max(axis=0))
