"""The quantized layer, compiled. Its plain twin is `Layer.advance`.

`pack` readies the weights. Kernels hold sequences as the columns of a float32 table of levels, with
one row for each coordinate of each token, so that neighbouring sequences share a vector register.
The layer runs in float32 with a proved error margin. A sequence that lands within the margin of a
rounding boundary is computed again in float64, so the levels are exact.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Levels, Singles
from dro_transformer._support.compiler import WIDTH, Lanes, inlined, inner, lanes, load, store
from dro_transformer.layers.grid import TIE_NUDGE
from dro_transformer.layers.layer import KERNELS, TANH, Layer, Weights, score_matrices

COLUMNS = 15 * WIDTH  # of a table: small enough for the fastest cache, and not a power of two

_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))
_TWO_LOG2_E = 2 / math.log(2)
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


@inlined
def exp2(power: Lanes) -> Lanes:
    """Return 2^power for powers up to 60. Those below -60 give 2^-60, which no sum notices."""
    power = lanes.maximum(power, -60.0)
    whole = lanes.floor(power + 0.5)
    rest = power - whole
    series = lanes.full(_TAYLOR[0])
    for term in _TAYLOR[1:]:
        series = series * rest + term
    return series * lanes.power_of_two(whole)


@inlined
def activate(activation: int, x: float) -> float:
    """Apply the activation with this `Activation.kernel` in float64."""
    return math.tanh(x) if activation == TANH else max(x, 0.0)


@inlined
def activate_lanes(activation: int, x: Lanes) -> Lanes:
    """Apply the activation to a float32 vector, to within its `Activation.kernel_error`."""
    if activation == TANH:
        return 1.0 - 2.0 / (exp2(lanes.minimum(x * _TWO_LOG2_E, 60.0)) + 1.0)
    return lanes.maximum(x, 0.0)


class Workspace(NamedTuple):
    """Scratch memory for one thread."""

    lanes: Singles
    high: Singles
    doubt: Singles
    numbers: Floats
    order: Ints


def new_table(rows: int, columns: int = COLUMNS) -> Singles:
    """Return a zeroed table whose rows start on cache lines."""
    spare = np.zeros(rows * columns + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


def new_workspace(layers: Layers) -> Workspace:
    """Allocate one thread's memory for `move_columns`."""
    tokens, (dim, hidden) = len(layers.exact.masses), layers.exact.W.shape[1:]
    rows = tokens * dim + tokens + hidden + layers.exact.V.shape[1] * dim
    tables = new_table(rows, WIDTH), new_table(tokens * dim), new_table(1)
    return Workspace(*tables, np.zeros(rows), np.arange(tokens, dtype=np.int64))


def advance(layers: Layers, states: Levels) -> Levels:
    """Apply every action to every sequence.

    `states` has shape (sequences, tokens, dim), and the result (actions, sequences, tokens, dim).
    """
    count, tokens, dim = states.shape
    flat = np.require(states.reshape(count, tokens * dim), np.uint16, ["C", "W"])
    moved = np.empty((len(layers.exact.V), *flat.shape), np.uint16)
    _advance(
        layers, flat, moved, new_table(tokens * dim), new_table(tokens * dim), new_workspace(layers)
    )
    return moved.reshape(len(moved), count, tokens, dim)


@inner
def enclose_columns(
    fast: FastLayers,
    action: int,
    x: Singles,
    count: int,
    low: Singles,
    high: Singles,
    work: Singles,
) -> None:
    """Write bounds on the new levels of the first `count` columns of `x`. Nearly all are equal."""
    W, A, b, V = fast.W[action], fast.A[action], fast.b[action], fast.V[action]
    scores, query, offset = fast.scores[action], fast.query[action], fast.offset[action]
    margin, masses, centre = fast.margin[action], fast.masses, fast.centre
    tokens, (dim, hidden) = len(masses), W.shape
    # Rows of `work`: the centred tokens, attention weights, hidden units, and a vector per head.
    weight, unit, means = tokens * dim, tokens * dim + tokens, tokens * dim + tokens + hidden
    for column in range(0, count, WIDTH):
        for i in range(tokens):
            for c in range(dim):
                store(work, i * dim + c, 0, load(x, i * dim + c, column) - centre[c])
        for i in range(tokens):
            seen = i + 1 if fast.causal else tokens
            for u in range(hidden):
                total = lanes.full(b[u])
                for c in range(dim):
                    total += load(work, i * dim + c, 0) * A[u, c]
                store(work, unit + u, 0, activate_lanes(fast.activation, total))
            for row in range(len(query)):
                total = lanes.full(query[row])
                for e in range(dim):
                    total += load(work, i * dim + e, 0) * scores[row, e]
                store(work, means + row, 0, total)
            vector = means
            while vector < means + len(query):  # each head's query gives way to its mean
                largest = lanes.full(-np.inf)
                for j in range(seen):
                    total = lanes.full(0.0)
                    for c in range(dim):
                        total += load(work, vector + c, 0) * load(work, j * dim + c, 0)
                    store(work, weight + j, 0, total)
                    largest = lanes.maximum(largest, total)
                if fast.bias.size:
                    head, largest = (vector - means) // dim, lanes.full(-np.inf)
                    for j in range(seen):
                        total = load(work, weight + j, 0) + fast.bias[action, head, i, j]
                        store(work, weight + j, 0, total)
                        largest = lanes.maximum(largest, total)
                mass = lanes.full(0.0)
                for j in range(seen):
                    share = exp2(load(work, weight + j, 0) - largest) * masses[j]
                    store(work, weight + j, 0, share)
                    mass += share
                for c in range(dim):
                    total = lanes.full(0.0)
                    for j in range(seen):
                        total += load(work, weight + j, 0) * load(work, j * dim + c, 0)
                    store(work, vector + c, 0, total / mass)
                vector += dim
            for c in range(dim):
                total = lanes.full(offset[c])
                if fast.residual:
                    total += load(work, i * dim + c, 0)
                for u in range(hidden):
                    total += load(work, unit + u, 0) * W[c, u]
                for row in range(len(query)):
                    total += load(work, means + row, 0) * V[c, row]
                top = centre[c] + centre[c]
                least = lanes.minimum(lanes.maximum(total - margin[c], 0.0), top)
                most = lanes.minimum(lanes.maximum(total + margin[c], 0.0), top)
                store(low, i * dim + c, column, lanes.floor(least))
                store(high, i * dim + c, column, lanes.floor(most))


@inlined
def score_offset(exact: ExactLayers, action: int, head: int, i: int, j: int) -> float:
    """Return what the position bias adds to the score of token `j` for token `i`."""
    return float(exact.bias[action, head, i, j]) if exact.bias.size else 0.0


@inlined
def _sort_tokens(x: Singles, column: int, dim: int, order: Ints) -> None:
    """Write the order that sorts a column's tokens lexicographically."""
    for i in range(len(order)):
        place = i
        while place > 0:
            other, c = order[place - 1], 0
            while c < dim - 1 and x[other * dim + c, column] == x[i * dim + c, column]:
                c += 1
            if x[other * dim + c, column] <= x[i * dim + c, column]:
                break
            order[place], place = other, place - 1
        order[place] = i


@inner
def _exact_column(
    exact: ExactLayers,
    action: int,
    x: Singles,
    column: int,
    out: Singles,
    work: Floats,
    order: Ints,
) -> None:
    """Apply the layer to one column in float64, operation by operation as `Layer` does at ties."""
    W, A, b, V = exact.W[action], exact.A[action], exact.b[action], exact.V[action]
    scores, low, high, step = exact.scores[action], exact.low, exact.high, exact.step
    tokens, (dim, hidden) = len(exact.masses), W.shape
    weight, unit, means = tokens * dim, tokens * dim + tokens, tokens * dim + tokens + hidden
    bias, biased = exact.bias, exact.bias.size > 0
    if exact.permutable:
        _sort_tokens(x, column, dim, order)
    for i in range(tokens):
        for c in range(dim):
            work[i * dim + c] = low[c] + x[order[i] * dim + c, column] * step[c]
    for i in range(tokens):
        seen = i + 1 if exact.causal else tokens
        for head in range(len(V)):
            vector = means + head * dim
            for c in range(dim):
                work[vector + c] = 0.0
                for e in range(dim):
                    work[vector + c] += work[i * dim + e] * scores[head, e, c]
            largest, top = -np.inf, 0.0
            for j in range(seen):
                total = 0.0
                for c in range(dim):
                    total += work[vector + c] * (work[j * dim + c] - work[c])
                work[weight + j] = total
                if not biased or bias[action, head, i, j] > -np.inf:
                    largest = max(largest, total)
            for j in range(seen):
                work[weight + j] = exact.beta * min(work[weight + j] - largest, 0.0)
            if biased:
                top = -np.inf
                for j in range(seen):
                    work[weight + j] += bias[action, head, i, j]
                    top = max(top, work[weight + j])
            mass = 0.0
            for j in range(seen):
                exponent = work[weight + j] - top
                work[weight + j] = exact.masses[j] * (math.exp(exponent) if exponent else 1.0)
                mass += work[weight + j]
            for c in range(dim):
                total = 0.0
                for j in range(seen):
                    total += work[weight + j] * work[j * dim + c]
                work[vector + c] = total / mass
        for u in range(hidden):
            total = b[u]
            for c in range(dim):
                total += A[u, c] * work[i * dim + c]
            work[unit + u] = activate(exact.activation, total)
        for c in range(dim):
            total = 0.0
            for u in range(hidden):
                total += W[c, u] * work[unit + u]
            for head in range(len(V)):
                for e in range(dim):
                    total += V[head, c, e] * work[means + head * dim + e]
            if exact.residual:
                total += work[i * dim + c]
            position = (min(max(total, low[c]), high[c]) - low[c]) / step[c]
            out[order[i] * dim + c, column] = math.floor(position + 0.5 + TIE_NUDGE)


@inner
def move_columns(
    layers: Layers, action: int, x: Singles, count: int, out: Singles, work: Workspace
) -> None:
    """Write the exact new levels of the first `count` columns of `x` to another table, `out`."""
    high, doubt = work.high, work.doubt
    enclose_columns(layers.fast, action, x, count, out, high, work.lanes)
    for column in range(0, count, WIDTH):
        spread = lanes.full(0.0)
        for row in range(len(out)):
            spread += load(high, row, column) - load(out, row, column)
        store(doubt, 0, column, spread)
    for column in range(count):
        if doubt[0, column] != 0:
            _exact_column(layers.exact, action, x, column, out, work.numbers, work.order)


@inner
def _advance(
    layers: Layers, states: Levels, moved: Levels, x: Singles, out: Singles, work: Workspace
) -> None:
    """Write to ``moved[a, s]`` the levels that action ``a`` makes of ``states[s]``."""
    for start in range(0, len(states), COLUMNS):
        count = min(COLUMNS, len(states) - start)
        for column in range(count):
            for row in range(len(x)):
                x[row, column] = states[start + column, row]
        for action in range(len(moved)):
            move_columns(layers, action, x, count, out, work)
            block = moved[action, start : start + count]
            for row in range(len(x)):
                for column in range(count):
                    block[column, row] = np.int32(out[row, column])
