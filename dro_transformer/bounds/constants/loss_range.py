"""``c_max``: how large a loss can be. It depends on the weights and the box, never on samples."""

import itertools

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers import Weights, activate
from dro_transformer.model import Setting, Transformer

_CELLS = 1024  # into which a box is cut, since interval arithmetic is loose on a large one
_ROUNDING = 1e-12  # of the sizes of the terms in a sum: far more than float64 can lose


def largest_loss(setting: Setting) -> float:
    """Bound every policy's loss on sequences: leaving each token at its position costs no more."""
    return float(np.sum((setting.grid.high - setting.grid.low)[setting.scored] ** 2))


def largest_model_loss(model: Transformer, quantized: bool) -> float:
    """Bound one model's loss on sequences, from a box that holds all of its output tokens."""
    setting, grid = model._setting, model.grid
    settle = grid.quantize if quantized else lambda ends: np.clip(ends, grid.low, grid.high)
    filler, free = setting.inputs.filler, np.arange(setting.dim) < setting.input_dim
    low = settle(np.where(free, grid.low, filler.min(axis=0)))
    high = settle(np.where(free, grid.high, filler.max(axis=0)))
    for weights in model.weights:
        low, high = map(settle, _image(low, high, weights, model.activation))
    return float(np.sum(np.maximum(high - grid.low, grid.high - low)[setting.scored] ** 2))


def _image(low: Floats, high: Floats, weights: Weights, activation: str) -> tuple[Floats, Floats]:
    """Enclose a layer's outputs before clipping. The attention mean lies in the tokens' box."""
    W, A, b, _, _, V = weights
    cuts = int(_CELLS ** (1 / len(low)))
    half_cell = (high - low) / (2 * cuts)
    cells = np.array(list(itertools.product(range(cuts), repeat=len(low))))
    before, spread = (low + (2 * cells + 1) * half_cell) @ A.T + b, abs(A) @ half_cell
    least, most = activate(before - spread, activation), activate(before + spread, activation)
    middle = (least + most) / 2 @ W.T + V @ (low + high) / 2
    size = np.maximum(abs(low), abs(high))
    width = (most - least) / 2 @ abs(W).T + abs(V) @ (high - low) / 2
    width += _ROUNDING * (abs(W) @ (abs(A) @ size + abs(b)) + abs(V) @ size)
    return (middle - width).min(axis=0), (middle + width).max(axis=0)
