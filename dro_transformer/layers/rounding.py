"""Rounding a layer's outputs, so that all of its forms give the same levels.

The grid's nudge decides ties as long as round-off is smaller. With very sharp attention, or a box
far from the origin, it is not, and the order of a sum would decide. The kernel's order then rules.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from dro_transformer._support import Floats, Levels, product
from dro_transformer.layers.grid import MAX_LEVELS, TIE_NUDGE, to_levels
from dro_transformer.layers.weights import Weights

if TYPE_CHECKING:
    from dro_transformer.layers.layer import Layer


def round_off(layer: "Layer", weights: Weights) -> float:
    """Bound the float64 error of any form of the layer in steps; 0 if the nudge outweighs it."""
    grid, (dim, hidden) = layer.grid, weights.W.shape[-2:]
    heads, key_dim = weights.by_head[0].shape[-3:-1]
    W, A, b, Q, K, V = (float(abs(weight).max()) for weight in weights)
    far, span = float(np.maximum(-grid.low, grid.high).max()), float((grid.high - grid.low).max())
    # An error in the scores moves the mean by at most that error times the span of the box.
    sway = product(V, heads * dim, span, layer.beta, Q, K, key_dim * dim**2, far, span)
    size = W * hidden * (A * dim * far + b) + (V * heads * dim + 2) * far + sway
    terms = len(layer.masses) + hidden + key_dim + (heads + 2) * dim + 8
    error = 2.0**-53 * terms * size / float(grid.step.min())
    return error if error > TIE_NUDGE / 2 else 0.0


def next_levels(layer: "Layer", tokens: Floats, weights: Weights) -> Levels:
    """Apply the quantized layer to grid points, and return the new levels."""
    grid, moved = layer.grid, layer.unclipped(tokens, weights)
    levels = to_levels(grid, moved)
    if not (layer.has_kernels and (error := round_off(layer, weights))):
        return levels
    margin = min(2 * error, MAX_LEVELS) * grid.step
    low, high = to_levels(grid, moved - margin), to_levels(grid, moved + margin)
    if (doubtful := (low != high).any(axis=(-2, -1))).any():
        from dro_transformer.layers.compiled.kernels import advance
        from dro_transformer.layers.packing import pack

        lead = weights.b.shape[:-1]
        owners = np.arange(math.prod(lead)).reshape(lead)
        flat = [weight.reshape(-1, *weight.shape[len(lead) :]) for weight in weights]
        before = np.broadcast_to(to_levels(grid, tokens), levels.shape)
        for action in np.unique(np.broadcast_to(owners, doubtful.shape)[doubtful]):
            own, rows = Weights(*(w[[action]] for w in flat)), doubtful & (owners == action)
            levels[rows] = advance(pack(layer, own), before[rows])[0]
    return levels
