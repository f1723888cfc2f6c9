"""Bounds on a layer's output, compiled: over a box of inputs, and from a table for screening.

Clipping and rounding are monotone, so bounds before them give bounds after them.

The table holds the feed-forward part on the whole grid, and takes attention for the plain mean.
Tilting the masses by ``t`` times the scores ``s`` moves the mean of a coordinate ``z`` at the speed
of their covariance. Let ``σ`` be standard deviations, and ``d`` and ``δ`` the largest deviations of
``z`` and ``s`` from their means. No mass grows by more than ``e^(tδ)``, so attention is within
``σ_z σ_s (e^δ - 1)/δ`` of the plain mean, and within ``d min(δ, 1)``.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Singles
from dro_transformer._support.compiler import WIDTH, helper, inlined, inner, kernel
from dro_transformer.layers.compiled.kernels import ExactLayers, activate, new_table, score_offset
from dro_transformer.layers.grid import TIE_NUDGE, from_levels
from dro_transformer.layers.layer import TANH, Form, Layer, Weights

TABLE = Form("the screening table", {"residual", "causal"}, {"relu", "tanh"})

_SAFE = 1e6  # levels: a margin so wide that nothing is screened out
_ROUNDING = 1e-12  # of the size of a sum's terms: far above the float64 error of any sum here
_VANISHING = 1e-200  # a total of attention weights below which underflow could matter


class Scratch(NamedTuple):
    """Memory for one thread."""

    middle: Floats  # (tokens, dim): with `half`, the box in its own units
    half: Floats
    values: Floats  # (2 dim, tokens): upper bounds on -V x, then on V x
    ranking: Ints  # (2 dim, tokens): the tokens by falling value
    weights: Floats  # (4, tokens + 1): least and greatest attention weights, and partial sums
    linear: Floats  # (dim + 3, dim): a linear part, its offset, its error, and a reference token
    mixed: Floats  # (tokens, 2 dim): upper bounds on the heads' sum, in the order of `values`


def new_scratch(tokens: int, dim: int) -> Scratch:
    """Allocate one thread's memory for `enclose`."""
    return Scratch(
        np.empty((tokens, dim)),
        np.empty((tokens, dim)),
        np.empty((2 * dim, tokens)),
        np.empty((2 * dim, tokens), np.int64),
        np.empty((4, tokens + 1)),
        np.empty((dim + 3, dim)),
        np.empty((tokens, 2 * dim)),
    )


@inner
def enclose(layers: ExactLayers, layer: int, box: Floats, scratch: Scratch) -> None:
    """Replace `box` by one that holds the quantized layer's output for every input in it."""
    W, A, b, low, high, step = layers.W, layers.A, layers.b, layers.low, layers.high, layers.step
    middle, half, _, _, _, linear, mixed = scratch
    (tokens, dim), hidden = middle.shape, b.shape[1]
    offset, error, reference = dim, dim + 1, dim + 2
    far = layers.far
    for c in range(dim):
        linear[reference, c] = 0.0
        for i in range(tokens):
            half[i, c] = (box[1, i * dim + c] - box[0, i * dim + c]) * step[c] / 2
            middle[i, c] = low[c] + box[0, i * dim + c] * step[c] + half[i, c]
            linear[reference, c] += middle[i, c] / tokens
            mixed[i, c] = mixed[i, dim + c] = 0.0
    for head in range(layers.V.shape[1]):
        _add_head(layers, layer, head, far, scratch)

    for i in range(tokens):
        # The rest is a linear map of the token's offset from its middle, and an error.
        for row in range(reference):
            for c in range(dim):
                linear[row, c] = 0.0
        if layers.residual:
            for c in range(dim):
                linear[c, c], linear[offset, c] = 1.0, middle[i, c]
                linear[error, c] = _ROUNDING * far
        for u in range(hidden):
            centre, spread, size = b[layer, u], 0.0, 1 + abs(b[layer, u])
            for e in range(dim):
                centre += A[layer, u, e] * middle[i, e]
                spread += abs(A[layer, u, e]) * half[i, e]
                size += abs(A[layer, u, e]) * far
            slope, shift, miss = _relax(layers.activation, centre - spread, centre + spread)
            for c in range(dim):
                linear[offset, c] += W[layer, c, u] * (slope * centre + shift)
                linear[error, c] += abs(W[layer, c, u]) * (miss + _ROUNDING * size)
                for e in range(dim):
                    linear[e, c] += W[layer, c, u] * slope * A[layer, u, e]

        for row in range(2 * dim):
            c, side, sign = (row, 0, -1.0) if row < dim else (row - dim, 1, 1.0)
            radius = mixed[i, row] + linear[error, c]
            for e in range(dim):
                radius += abs(linear[e, c]) * half[i, e]
            value = min(max(linear[offset, c] + sign * radius, low[c]), high[c])
            box[side, i * dim + c] = math.floor((value - low[c]) / step[c] + 0.5 + TIE_NUDGE)


@helper
def _relax(activation: int, low: float, high: float) -> tuple[float, float, float]:
    """Return (slope, offset, error) of a line that is within `error` of σ on [low, high]."""
    if activation == TANH:
        left, right = math.tanh(low), math.tanh(high)
        slope = 1 - max(left * left, right * right)  # the least, so σ less the line rises
        least, most = left - slope * low, right - slope * high
        return slope, (least + most) / 2, abs(most - least) / 2
    if high <= 0:
        return 0.0, 0.0, 0.0
    if low >= 0:
        return 1.0, 0.0, 0.0
    slope = high / (high - low)
    return slope, -slope * low / 2, -slope * low / 2


@inlined
def _add_head(layers: ExactLayers, layer: int, head: int, far: float, scratch: Scratch) -> None:
    """Add the bounds on one head's term to ``scratch.mixed``."""
    V, scores, masses = layers.V, layers.scores, layers.masses
    middle, half, values, ranking, weights, linear, mixed = scratch
    tokens, dim = middle.shape
    reference = dim + 2
    for row in range(2 * dim):
        c, sign = (row, -1.0) if row < dim else (row - dim, 1.0)
        for j in range(tokens):
            value = 0.0
            for e in range(dim):
                entry = V[layer, head, c, e]
                value += sign * entry * middle[j, e] + abs(entry) * (half[j, e] + _ROUNDING * far)
            values[row, j], place = value, j
            while place > 0 and values[row, ranking[row, place - 1]] < value:
                ranking[row, place] = ranking[row, place - 1]
                place -= 1
            ranking[row, place] = j

    for i in range(tokens):
        # Attention does not change when every key moves by the reference, but its bounds tighten.
        seen = i + 1 if layers.causal else tokens
        for j in range(tokens):
            weights[0, j] = weights[1, j] = 0.0
        for c in range(dim):
            query = spread = size = 0.0
            for e in range(dim):
                entry = scores[layer, head, e, c]
                query += middle[i, e] * entry
                spread += half[i, e] * abs(entry)
                size += abs(entry) * far * far
            for j in range(seen):
                key = middle[j, c] - linear[reference, c]
                radius = abs(query) * half[j, c] + spread * (abs(key) + half[j, c])
                weights[0, j] += query * key - radius - _ROUNDING * size
                weights[1, j] += query * key + radius + _ROUNDING * size
        largest = top = -np.inf
        for j in range(seen):
            if score_offset(layers, layer, head, i, j) > -np.inf:
                largest = max(largest, weights[1, j])
        for j in range(seen):
            bias = score_offset(layers, layer, head, i, j)  # never positive
            for side in range(2):
                exponent = layers.beta * min(weights[side, j] - largest, 0.0)
                weights[side, j] = exponent + bias * (1 + (1 - 2 * side) * _ROUNDING)
            top = max(top, weights[1, j])
        for side in range(2):
            for j in range(seen):
                weights[side, j] = masses[j] * math.exp(weights[side, j] - top)

        for row in range(2 * dim):
            # A weighted mean is greatest when the largest values have their greatest weights and
            # all others their least. Try each number of largest values.
            weights[2, tokens] = weights[3, tokens] = 0.0
            for place in range(tokens - 1, 0, -1):
                j = ranking[row, place]
                weights[2, place] = weights[2, place + 1] + weights[0, j]
                weights[3, place] = weights[3, place + 1] + weights[0, j] * values[row, j]
            mean, mass, total = -np.inf, 0.0, 0.0
            for place in range(tokens):
                j = ranking[row, place]
                mass, total = mass + weights[1, j], total + weights[1, j] * values[row, j]
                if mass + weights[2, place + 1] < _VANISHING:
                    mean = values[row, ranking[row, 0]]
                    break
                mean = max(mean, (total + weights[3, place + 1]) / (mass + weights[2, place + 1]))
            mixed[i, row] += mean


class LastLayer(NamedTuple):
    """The last layer's actions in levels, one in each column.

    Coordinate ``c`` of a token in grid cell ``g`` goes to the floor of ``feed[g dim + c] + Σ_e
    V[c dim + e] m_e``, to within ``margin[c]``. `V` is the sum over the heads, and `sway` the sum
    of their absolute values. For a query at the levels ``z``, one level of a key's coordinate ``e``
    changes a score by at most ``tilt[e] + |query[e] + Σ_c scores[e dim + c] z_c|``.
    """

    feed: Singles
    V: Singles
    sway: Singles
    tilt: Singles
    query: Singles
    scores: Singles
    margin: Singles
    strides: Ints
    top: Singles
    size: int


def tabulate(layer: Layer, weights: Weights) -> LastLayer:
    """Tabulate the last layer's actions, which are stacked along a leading axis."""
    TABLE.require(layer)
    grid, (size, dim, _) = layer.grid, weights.W.shape
    (W, A, b), (Q, K, V) = weights[:3], weights.by_head
    V, sway = V.sum(axis=1), abs(V).sum(axis=1)
    step, far = grid.step, np.maximum(abs(grid.low), abs(grid.high))
    with np.errstate(over="ignore", invalid="ignore"):
        keys = layer.beta * (K.mT @ Q) * step[:, None]
        tilt = (abs(keys) @ far).max(axis=1)
        extent = (
            np.einsum("ach,ah->ac", abs(W), abs(A) @ far + abs(b)) + sway @ far + 2 * far
        ) / step
        # An action that float32 cannot hold gets a margin so wide that it is never dismissed.
        safe = (extent.max(axis=1) < _SAFE) & (tilt @ (far / step) < _SAFE)
    roundings = (4 * dim + 2 * len(layer.masses) + 16) * 2.0**-23
    margin = np.where(safe[:, None], roundings * (extent + 1), _SAFE)
    W, V, sway = (array * safe[:, None, None] for array in (W, V, sway))
    # Several heads share the largest tilt. One has its own scores, and a tilt for their round-off.
    single = keys.shape[1] == 1
    tilt = np.where(safe[:, None], tilt, 0.0) * (4 * roundings if single else 1.0)
    keys = np.where((safe & single)[:, None, None], keys[:, 0], 0.0)

    def columns(array: Floats) -> Singles:
        table = new_table(array[0].size, -(-size // WIDTH) * WIDTH)
        table[:, :size] = array.reshape(size, -1).T
        return table

    cells = from_levels(grid, np.indices(grid.levels.tolist()).reshape(dim, -1).T)
    feed = new_table(cells.size, -(-size // WIDTH) * WIDTH)
    by_action = (W / step[:, None], A, b, (V @ grid.low - grid.low) / step + 0.5)
    W, A, b, offset = (np.moveaxis(array, 0, -1).copy() for array in by_action)
    kept = layer.residual * cells / step
    _feed_forward(cells.copy(), kept, W, A, b, offset, layer.sigma.kernel or 0, feed)
    strides = np.append(np.cumprod(grid.levels[:0:-1])[::-1], 1)
    top = (grid.levels - 1).astype(np.float32)
    V, sway = (array * step / step[:, None] for array in (V, sway))
    arrays = V, sway, tilt, keys @ grid.low, keys * step, margin
    return LastLayer._make([feed, *map(columns, arrays), strides, top, size])


@kernel
def _feed_forward(
    cells: Floats,
    kept: Floats,
    W: Floats,
    A: Floats,
    b: Floats,
    offset: Floats,
    activation: int,
    feed: Singles,
) -> None:
    """Write ``offset + kept + W σ(A x + b)`` for each cell. Actions are on the last axis."""
    dim, hidden, size = W.shape
    unit, total = np.empty(size), np.empty((dim, size))
    for cell in range(len(cells)):
        for c in range(dim):
            for a in range(size):
                total[c, a] = offset[c, a] + kept[cell, c]
        for u in range(hidden):
            for a in range(size):
                unit[a] = b[u, a]
            for c in range(dim):
                for a in range(size):
                    unit[a] += A[u, c, a] * cells[cell, c]
            for a in range(size):
                unit[a] = activate(activation, unit[a])
            for c in range(dim):
                for a in range(size):
                    total[c, a] += W[c, u, a] * unit[a]
        for c in range(dim):
            for a in range(size):
                feed[cell * dim + c, a] = total[c, a]
