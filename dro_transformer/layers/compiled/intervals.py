"""Bounds on a layer's output over a whole box of inputs, compiled.

Clipping and rounding are monotone, so bounds before them give bounds after them.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer._support.compiler import inlined, inner
from dro_transformer.layers.compiled.activations import relax
from dro_transformer.layers.grid import TIE_NUDGE
from dro_transformer.layers.packing import ExactLayers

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
    far = 0.0
    for c in range(dim):
        far = max(far, abs(low[c]), abs(high[c]))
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
            slope, shift, miss = relax(layers.activation, centre - spread, centre + spread)
            for c in range(dim):
                linear[offset, c] += W[layer, c, u] * (slope * centre + shift)
                linear[error, c] += abs(W[layer, c, u]) * (miss + _ROUNDING * size)
                for e in range(dim):
                    linear[e, c] += W[layer, c, u] * slope * A[layer, u, e]

        for row in range(2 * dim):
            c, side, sign = (row, 0, -1.0) if row < dim else (row - dim, 1, 1.0)
            reach = mixed[i, row] + linear[error, c]
            for e in range(dim):
                reach += abs(linear[e, c]) * half[i, e]
            value = min(max(linear[offset, c] + sign * reach, low[c]), high[c])
            box[side, i * dim + c] = math.floor((value - low[c]) / step[c] + 0.5 + TIE_NUDGE)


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
                reach = abs(query) * half[j, c] + spread * (abs(key) + half[j, c])
                weights[0, j] += query * key - reach - _ROUNDING * size
                weights[1, j] += query * key + reach + _ROUNDING * size
        largest = -np.inf
        for j in range(seen):
            largest = max(largest, weights[1, j])
        for side in range(2):
            for j in range(seen):
                weights[side, j] = masses[j] * math.exp(layers.beta * (weights[side, j] - largest))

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
