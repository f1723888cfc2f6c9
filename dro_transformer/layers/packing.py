"""Actions rewritten for the compiled layer, with a bound on its float32 error."""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Singles
from dro_transformer.layers.layer import KERNELS, Layer
from dro_transformer.layers.weights import Weights, score_matrices

_UNIT = 2.0**-24  # the relative error of one float32 operation
_DOUBLE = 2.0**-26  # eight float64 errors, in those units
_EXP_ERROR = 16 * _UNIT  # of the kernel's polynomial: its Taylor remainder and its roundings
_SAFE = 1e15  # no float32 product of two smaller numbers overflows


class ExactLayers(NamedTuple):
    """Actions in float64, as the definition has them. `scores` is ``QᵀK``.

    It and `V` have shape (actions, heads, dim, dim). `bias` is `Layer.score_offsets`, or is empty
    if no action has a position bias.
    """

    W: Floats
    A: Floats
    b: Floats
    scores: Floats
    V: Floats
    bias: Floats
    masses: Floats
    low: Floats
    high: Floats
    step: Floats
    far: float  # the largest size of a coordinate in the box
    beta: float
    activation: int
    quantized: bool
    residual: bool
    causal: bool
    positional: bool  # whether attention depends on the tokens' positions
    permutable: bool


class FastLayers(NamedTuple):
    """The same actions in float32, on levels ``z`` counted from the grid's `centre`.

    Token ``i`` gives token ``j`` the attention ``mass_j 2^((query + scores z_i) · z_j +
    bias_ij)``. Its new level is the floor of ``offset + [z_i] + W σ(A z_i + b) + V mean(z)``,
    which is computed to within `margin`, and is clipped to ``[0, 2 centre]``. The heads stand one
    after another: in the rows of `scores` and `query`, and in the columns of `V`.
    """

    W: Singles
    A: Singles
    b: Singles
    scores: Singles
    query: Singles
    V: Singles
    bias: Singles
    offset: Singles
    margin: Singles
    masses: Singles
    centre: Singles
    activation: int
    residual: bool
    causal: bool


class Layers(NamedTuple):
    """Several actions, ready for the kernels."""

    exact: ExactLayers
    fast: FastLayers


def pack(layer: Layer, weights: Weights) -> Layers:
    """Prepare actions, stacked along a leading axis, for the kernels."""
    exact, centre = pack_exact(layer, weights), (layer.grid.levels - 1) / 2
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        return Layers(exact, _in_levels(exact, centre, layer.sigma.kernel_error))


def pack_exact(layer: Layer, weights: Weights) -> ExactLayers:
    """Prepare actions, stacked along a leading axis, for the float64 kernels."""
    KERNELS.require(layer)
    grid, biased = layer.grid, weights.position_bias is not None
    bias = layer.score_offsets(weights) if biased else np.empty((0, 0, 0, 0))
    arrays = *weights[:3], score_matrices(weights), weights.by_head[2], bias, layer.masses
    # Writable copies: numba would compile a kernel again for each mix of read-only arguments.
    copies = (np.array(a, np.float64, order="C") for a in (*arrays, grid.low, grid.high, grid.step))
    far = float(np.maximum(-grid.low, grid.high).max())
    flags = layer.quantized, layer.residual, layer.causal, layer.causal or biased, layer.permutable
    return ExactLayers._make([*copies, far, float(layer.beta), layer.sigma.kernel, *flags])


def _in_levels(exact: ExactLayers, centre: Floats, sigma_error: float) -> FastLayers:
    """Rewrite actions in float32 on centred levels, and bound the error that this brings."""
    step, middle = exact.step, (exact.low + exact.high) / 2
    keys = exact.scores.mT * (exact.beta * math.log2(math.e) * step[:, None])
    W, A, b = exact.W / step[:, None], exact.A * step, exact.b + _times(exact.A, middle)
    scores, query = keys * step, _times(keys, middle)
    V = exact.V * (step / step[:, None])
    offset = (
        _times(exact.V, middle).sum(axis=1) + exact.residual * middle - exact.low
    ) / step + 0.5

    # A sum of n products is off by at most (n + 2) units times the sum of their sizes, counting
    # the conversion of the weights. The terms in `far` cover the float64 errors, here and in the
    # exact layer, which grow with the box's distance from the origin.
    tokens, (count, dim, hidden), heads = len(exact.masses), W.shape, V.shape[1]
    far = np.maximum(abs(exact.low), abs(exact.high)) / step
    size = centre + _DOUBLE * far
    unit_size = _times(abs(A), size) + abs(b)
    unit_error = (dim + 2) * _UNIT * unit_size + sigma_error
    score_size = _times(_times(abs(scores), centre) + abs(query), centre)
    score_size += _DOUBLE * _times(_times(abs(scores), far), far)
    # Attention weights that are each off by a factor within e^±ε move the mean by at most ε times
    # the half-width. Taking off the largest score is one more rounding, on twice the size.
    log_error = math.log(2) * (2 * dim + 6) * _UNIT * score_size + _EXP_ERROR + 2 * _UNIT
    if exact.bias.size:  # a token that counts has a bias within 60 + 2 score_size of the largest, 0
        log_error += math.log(2) * _UNIT * (6 * score_size + 200)
    mean_error = np.minimum(log_error, 2.0) + (2 * tokens + 4) * _UNIT
    mixed_size = _times(abs(V), size)
    total_size = abs(offset) + np.einsum("ach,ah->ac", abs(W), unit_size) + mixed_size.sum(axis=1)
    total_size += exact.residual * size + _DOUBLE * far
    error = (
        np.einsum("ach,ah->ac", abs(W), unit_error)
        + np.einsum("ah,ahc->ac", mean_error, mixed_size)
        # The 1 covers the nudge for ties.
        + (hidden + heads * dim + exact.residual + 4) * _UNIT * (total_size + 1)
    )

    # An action whose numbers float32 cannot hold is left wholly to the exact layer.
    sizes = sum(part.reshape(count, -1).sum(axis=1) for part in (score_size, total_size, unit_size))
    sizes += abs(W).sum(axis=(1, 2))
    unsafe = ~(sizes < _SAFE)
    margin = 1.25 * error  # the quarter covers products of errors
    for array in (W, A, b, scores, query, V, offset):
        array[unsafe] = 0.0
    margin[unsafe] = _SAFE
    scores, query = scores.reshape(count, -1, dim), query.reshape(count, -1)
    V = V.swapaxes(1, 2).reshape(count, dim, -1)
    bias = np.maximum(exact.bias * math.log2(math.e), -(_SAFE**2))
    arrays = (W, A, b, scores, query, V, bias, offset, margin, exact.masses, centre)
    singles = (np.array(array, np.float32, order="C") for array in arrays)
    return FastLayers._make([*singles, exact.activation, exact.residual, exact.causal])


def _times(arrays: Floats, vector: Floats) -> Floats:
    """Contract the last axis with a vector, as one large product rather than many tiny ones."""
    return (arrays.reshape(-1, len(vector)) @ vector).reshape(arrays.shape[:-1])
