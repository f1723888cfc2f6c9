"""A model's layers, and the sets of tokens that pass through them, as the kernels take them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.activations import RELU, TANH
from dro_transformer.layers.families import stacked
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.weights import Weights

ROUNDING = 1e-12  # of the size of a sum's terms: far above the float64 error of any sum here


class Stack(NamedTuple):
    """The layers of one model. `scores` is ``β QᵀK``."""

    W: Floats  # (layers, dim, hidden)
    A: Floats  # (layers, hidden, dim)
    b: Floats  # (layers, hidden)
    scores: Floats  # (layers, heads, dim, dim)
    V: Floats  # (layers, heads, dim, dim)
    low: Floats
    high: Floats
    step: Floats
    far: float  # the largest size of a coordinate in the box
    tanh: bool
    residual: bool
    causal: bool
    quantized: bool


class Forms(NamedTuple):
    """For each cell, the tokens within `radius` of ``centre + slopes · ε``.

    ``ε``, with entries from -1 to 1, is where in its cell the input token lies.
    """

    centre: Floats  # (dim, cells)
    slopes: Floats  # (dim, axes, cells)
    radius: Floats  # (dim, cells)


class Effort(NamedTuple):
    """Attention terms are found to about `tolerance`, if so many `queries` suffice."""

    tolerance: float
    queries: int


def stack_of(layer: Layer, weights: Sequence[Weights]) -> Stack:
    """Prepare a model whose layer has kernels. Layers that change nothing are left out."""
    assert layer.sigma.kernel in (RELU, TANH)
    kept = [one for one in weights if not _is_identity(layer, one)] or weights[:1]
    (W, A, b, Q, K, V), grid = stacked(kept), layer.grid
    shape = len(kept), -1, *V.shape[-2:]
    with np.errstate(over="ignore"):
        scores = layer.beta * (Q.mT @ K)
    arrays = W, A, b, scores.reshape(shape), V.reshape(shape), grid.low, grid.high, grid.step
    far = float(np.maximum(abs(grid.low), abs(grid.high)).max())
    flags = layer.sigma.kernel == TANH, layer.residual, layer.causal, layer.quantized
    return Stack._make([*(np.array(a, np.float64, order="C") for a in arrays), far, *flags])


def _is_identity(layer: Layer, weights: Weights) -> bool:
    """Recognize the zero action on a residual path, and ``relu(x) - relu(-x)`` without one."""
    W, A, b, _, _, V = weights
    if layer.residual:
        return not (W.any() or V.any())
    used, unit = W.any(axis=0), np.eye(len(W))
    pairs = np.array_equal(A[used], np.vstack([unit, -unit])) and np.array_equal(W.T[used], A[used])
    return layer.sigma.kernel == RELU and pairs and not (b[used].any() or V.any())
