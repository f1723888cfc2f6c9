"""The decoder's operations and their gradients, compiled for the CPU in float32.

The plain twin is `networks.TorchOperations`. Here a hidden state has the shape (blocks, tokens,
features, WIDTH): a block is WIDTH words, one in each lane of a vector. One token of one block is a
*tile*, which stays in the fastest cache while a kernel works on it.

Each operation `f` has an `f_gradient`, which takes the same arguments followed by the gradient of
the output, and returns the gradient of each array of floats. It computes the feed-forward units
and the attention weights again, since that is faster than to store them and read them back.
"""

import math

import numpy as np

from dro_transformer._support import Array, Ints, Singles
from dro_transformer._support.compiler import (
    WIDTH,
    Lanes,
    absolute,
    floor,
    full,
    helper,
    inlined,
    kernel,
    load,
    maximum,
    minimum,
    power_of_two,
    store,
)

ACTIVATIONS = "relu", "gelu", "tanh", "sigmoid"  # a kernel takes a place in this tuple
NORM_EPSILON = 1e-5
_RELU, _GELU, _TANH, _SIGMOID = range(len(ACTIVATIONS))
_GROUP = 4  # the rows or features that an innermost loop keeps in registers


@kernel
def linear(x: Singles, matrix: Singles, bias: Singles) -> Singles:
    """Map the features of every token to ``features @ matrix + bias``."""
    out, rows = _state_like(x, len(bias)), _transposed(matrix)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            _fill(out[block, i], bias)
            _add_product(out[block, i], rows, x[block, i])
    return out


@kernel
def linear_gradient(
    x: Singles, matrix: Singles, bias: Singles, d_out: Singles
) -> tuple[Singles, ...]:
    """Return the gradients of `linear`."""
    inputs, outputs = matrix.shape
    d_x, zero = _state_like(x, inputs), np.zeros(inputs, np.float32)
    d_rows, d_bias, words = _table(outputs, inputs), _table(outputs, WIDTH), _table(WIDTH, inputs)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            _fill(d_x[block, i], zero)
            _add_product(d_x[block, i], matrix, d_out[block, i])
            _transpose(words, x[block, i])
            _add_product(d_rows, d_out[block, i], words)
            _add(d_bias, d_out[block, i])
    return d_x, _transposed(d_rows)[:inputs], _row_sums(d_bias)


@kernel
def feed_forward(
    activation: int, x: Singles, first: Singles, bias: Singles, second: Singles, shift: Singles
) -> Singles:
    """Map the features of every token to ``σ(features @ first + bias) @ second + shift``."""
    out, units = _state_like(x, len(shift)), _table(len(bias), WIDTH)
    first_rows, second_rows = _transposed(first), _transposed(second)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            _fill(units, bias)
            _add_product(units, first_rows, x[block, i])
            for u in range(len(units)):
                store(units, u, 0, _activate(activation, load(units, u, 0))[0])
            _fill(out[block, i], shift)
            _add_product(out[block, i], second_rows, units)
    return out


@kernel
def feed_forward_gradient(
    activation: int,
    x: Singles,
    first: Singles,
    bias: Singles,
    second: Singles,
    shift: Singles,
    d_out: Singles,
) -> tuple[Singles, ...]:
    """Return the gradients of `feed_forward`."""
    width, hidden = first.shape
    d_x, first_rows = _state_like(x, width), _transposed(first)
    units, d_units, words = _table(hidden, WIDTH), _table(hidden, WIDTH), _table(WIDTH, width)
    d_first_rows, d_second = _table(hidden, width), _table(hidden, width)
    d_bias, d_shift = _table(hidden, WIDTH), _table(width, WIDTH)
    zero = np.zeros(max(width, hidden), np.float32)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            _fill(units, bias)
            _add_product(units, first_rows, x[block, i])
            _fill(d_units, zero)
            _add_product(d_units, second, d_out[block, i])
            for u in range(hidden):
                value, slope = _activate(activation, load(units, u, 0))
                store(units, u, 0, value)
                store(d_units, u, 0, slope * load(d_units, u, 0))
            _fill(d_x[block, i], zero)
            _add_product(d_x[block, i], first, d_units)
            _transpose(words, x[block, i])
            _add_product(d_first_rows, d_units, words)
            _transpose(words, d_out[block, i])
            _add_product(d_second, units, words)
            _add(d_bias, d_units)
            _add(d_shift, d_out[block, i])
    d_first = _transposed(d_first_rows)[:width]
    return d_x, d_first, _row_sums(d_bias), d_second[:, :width], _row_sums(d_shift)


@kernel
def layer_norm(x: Singles, gain: Singles, shift: Singles) -> Singles:
    """Standardize the features of every token, multiply them by `gain` and add `shift`."""
    out, scratch = _state_like(x, len(gain)), _table(1, WIDTH)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            tile, result = x[block, i], out[block, i]
            mean, scale = _mean_and_scale(tile, scratch)
            for c in range(len(gain)):
                store(result, c, 0, (load(tile, c, 0) - mean) * scale * gain[c] + shift[c])
    return out


@kernel
def layer_norm_gradient(
    x: Singles, gain: Singles, shift: Singles, d_out: Singles
) -> tuple[Singles, ...]:
    """Return the gradients of `layer_norm`."""
    width = len(gain)
    d_x, scratch = _state_like(x, width), _table(1, WIDTH)
    d_gain, d_shift = _table(width, WIDTH), _table(width, WIDTH)
    for block in range(x.shape[0]):
        for i in range(x.shape[1]):
            tile, d_tile, result = x[block, i], d_out[block, i], d_x[block, i]
            mean, scale = _mean_and_scale(tile, scratch)
            d_mean, d_spread = full(0.0), full(0.0)
            for c in range(width):
                standard, d = (load(tile, c, 0) - mean) * scale, load(d_tile, c, 0)
                store(d_gain, c, 0, load(d_gain, c, 0) + d * standard)
                d_mean += d * gain[c]
                d_spread += d * gain[c] * standard
            d_mean, d_spread = d_mean / width, d_spread * scale / width
            for c in range(width):
                d = load(d_tile, c, 0) * gain[c] - d_mean - (load(tile, c, 0) - mean) * d_spread
                store(result, c, 0, d * scale)
            _add(d_shift, d_tile)
    return d_x, _row_sums(d_gain), _row_sums(d_shift)


@kernel
def attention(starts: Ints, columns: Ints, heads: int, keep: Array, qkv: Singles) -> Singles:
    """Let token i attend to the tokens ``columns[starts[i]:starts[i + 1]]``.

    The features of `qkv` are the scaled queries, the keys and the values. `keep`, of the shape
    (blocks, heads, pairs, WIDTH), is 0 where dropout removes a weight. Without dropout it is empty.
    """
    tokens, width = qkv.shape[1], qkv.shape[2] // 3
    size = width // heads
    out, weights = _state_like(qkv, width), _table(tokens, WIDTH)
    query, key, value, mixed = _head_tables(tokens, size)
    for block in range(len(qkv)):
        for h in range(heads):
            _read_head(query, qkv[block], h * size, size)
            _read_head(key, qkv[block], width + h * size, size)
            _read_head(value, qkv[block], 2 * width + h * size, size)
            for i in range(tokens):
                others = columns[starts[i] : starts[i + 1]]
                _dot_products(weights, query[i], key, others)
                _softmax(weights, len(others))
                if len(keep):
                    _drop(weights, keep[block, h, starts[i] : starts[i + 1]])
                _weighted_sum(mixed[i], weights, value, others)
            _move_head(out[block], h * size, size, mixed)
    return out


@kernel
def attention_gradient(
    starts: Ints, columns: Ints, heads: int, keep: Array, qkv: Singles, d_out: Singles
) -> tuple[Singles, ...]:
    """Return the gradient of `attention`."""
    tokens, width = qkv.shape[1], qkv.shape[2] // 3
    size = width // heads
    d_qkv = _state_like(qkv, 3 * width)
    weights, d_scores = _table(tokens, WIDTH), _table(tokens, WIDTH)
    query, key, value, d_mixed = _head_tables(tokens, size)
    d_query, d_key, d_value, _ = _head_tables(tokens, size)
    for block in range(len(qkv)):
        for h in range(heads):
            _read_head(query, qkv[block], h * size, size)
            _read_head(key, qkv[block], width + h * size, size)
            _read_head(value, qkv[block], 2 * width + h * size, size)
            _read_head(d_mixed, d_out[block], h * size, size)
            for i in range(tokens):
                others = columns[starts[i] : starts[i + 1]]
                _dot_products(weights, query[i], key, others)
                _softmax(weights, len(others))
                _dot_products(d_scores, d_mixed[i], value, others)
                if len(keep):
                    _drop(d_scores, keep[block, h, starts[i] : starts[i + 1]])
                _through_softmax(d_scores, weights, len(others))
                if len(keep):
                    _drop(weights, keep[block, h, starts[i] : starts[i + 1]])
                _weighted_sum(d_query[i], d_scores, key, others)
                _scatter_add(d_key, others, d_scores, query[i])
                _scatter_add(d_value, others, weights, d_mixed[i])
            _move_head(d_qkv[block], h * size, size, d_query)
            _move_head(d_qkv[block], width + h * size, size, d_key)
            _move_head(d_qkv[block], 2 * width + h * size, size, d_value)
    return (d_qkv,)


@inlined
def _exp(x: Lanes) -> Lanes:
    """Return exp(x) for x <= 0 to single precision. A call to libm would stop vectorization."""
    x = maximum(-40.0, x)  # keeps later products clear of slow subnormal numbers
    power = floor(x * (1 / math.log(2)) + 0.5)
    r = x - power * 0.693359375 + power * 2.12194440e-4  # ln 2, in two exact parts
    square = r * r  # the series goes by pairs of terms, which the processor works on at once
    high = (r * (1 / 120) + 1 / 24) + square * (1 / 720)
    return ((r + 1.0) + square * ((r * (1 / 6) + 0.5) + square * high)) * power_of_two(power)


@inlined
def _activate(activation: int, x: Lanes) -> tuple[Lanes, Lanes]:
    """Return an activation's value and slope at x."""
    positive = minimum(1.0, maximum(0.0, x * 1e30))
    if activation == _RELU:
        return maximum(0.0, x), positive
    sign, size = positive * 2.0 - 1.0, absolute(x)
    if activation == _GELU:
        # The normal tail beyond |x| to within 1e-7, by Abramowitz and Stegun's formula 26.2.17.
        density = _exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        t = 1.0 / (size * 0.2316419 + 1.0)
        series = t * (t * (t * 1.330274429 - 1.821255978) + 1.781477937) - 0.356563782
        tail = density * (t * (t * series + 0.319381530))
        return maximum(0.0, x) - size * tail, positive - sign * tail + x * density
    decay = _exp(size * (-2.0 if activation == _TANH else -1.0))
    tanh = sign * (1.0 - decay) / (1.0 + decay)
    if activation == _TANH:
        return tanh, 1.0 - tanh * tanh
    return tanh * 0.5 + 0.5, (1.0 - tanh * tanh) * 0.25  # sigmoid(x) = (1 + tanh(x / 2)) / 2


@inlined
def _mean_and_scale(tile: Singles, scratch: Singles) -> tuple[Lanes, Lanes]:
    """Return the mean of a tile's features, and the inverse of their standard deviation."""
    total, squares = full(0.0), full(0.0)
    for c in range(len(tile)):
        total += load(tile, c, 0)
    mean = total / len(tile)
    for c in range(len(tile)):
        squares += (load(tile, c, 0) - mean) * (load(tile, c, 0) - mean)
    store(scratch, 0, 0, squares / len(tile) + NORM_EPSILON)
    for word in range(WIDTH):
        scratch[0, word] = np.sqrt(scratch[0, word])
    return mean, 1.0 / load(scratch, 0, 0)


@helper
def _add_product(out: Singles, left: Singles, right: Singles) -> None:
    """Add ``left @ right`` to `out`, whose number of columns is a multiple of WIDTH."""
    groups = len(out) // _GROUP
    for column in range(0, out.shape[1], WIDTH):
        for group in range(groups):
            r = _GROUP * group
            a, b, c, d = _load_group(out, r, column)
            for k in range(len(right)):
                row = load(right, k, column)
                a += row * left[r, k]
                b += row * left[r + 1, k]
                c += row * left[r + 2, k]
                d += row * left[r + 3, k]
            _store_group(out, r, column, (a, b, c, d))
        for r in range(_GROUP * groups, len(out)):
            a = load(out, r, column)
            for k in range(len(right)):
                a += load(right, k, column) * left[r, k]
            store(out, r, column, a)


@inlined
def _dot_products(out: Singles, tile: Singles, head: Singles, others: Ints) -> None:
    """Set out[p] to the dot product of `tile` and token others[p] of `head`."""
    for r in range(0, len(tile), _GROUP):
        a, b, c, d = _load_group(tile, r, 0)
        for p in range(len(others)):
            e, f, g, h = _load_group(head[np.uintp(others[p])], r, 0)
            total = a * e + b * f + c * g + d * h
            store(out, p, 0, total + load(out, p, 0) if r else total)


@inlined
def _weighted_sum(out: Singles, weights: Singles, head: Singles, others: Ints) -> None:
    """Set `out` to the sum over p of weights[p] times token others[p] of `head`."""
    for r in range(0, len(out), _GROUP):
        a = b = c = d = full(0.0)
        for p in range(len(others)):
            w = load(weights, p, 0)
            e, f, g, h = _load_group(head[np.uintp(others[p])], r, 0)
            a, b, c, d = a + w * e, b + w * f, c + w * g, d + w * h
        _store_group(out, r, 0, (a, b, c, d))


@inlined
def _scatter_add(head: Singles, others: Ints, weights: Singles, tile: Singles) -> None:
    """Add weights[p] times `tile` to token others[p] of `head`, for every p."""
    for r in range(0, len(tile), _GROUP):
        a, b, c, d = _load_group(tile, r, 0)
        for p in range(len(others)):
            w, target = load(weights, p, 0), head[np.uintp(others[p])]
            e, f, g, h = _load_group(target, r, 0)
            _store_group(target, r, 0, (e + w * a, f + w * b, g + w * c, h + w * d))


@inlined
def _softmax(scores: Singles, count: int) -> None:
    """Replace the first `count` rows of `scores` by their softmax, for each word."""
    top, total = load(scores, 0, 0), full(0.0)
    for p in range(count):
        top = maximum(top, load(scores, p, 0))
    for p in range(count):
        weight = _exp(load(scores, p, 0) - top)
        store(scores, p, 0, weight)
        total += weight
    inverse = 1.0 / total
    for p in range(count):
        store(scores, p, 0, load(scores, p, 0) * inverse)


@inlined
def _through_softmax(gradient: Singles, weights: Singles, count: int) -> None:
    """Turn the gradient of `count` softmax weights into that of their scores, in place."""
    mean = full(0.0)
    for p in range(count):
        mean += load(gradient, p, 0) * load(weights, p, 0)
    for p in range(count):
        store(gradient, p, 0, (load(gradient, p, 0) - mean) * load(weights, p, 0))


@helper
def _drop(weights: Singles, keep: Array) -> None:
    """Set to 0 the weights that dropout removes."""
    for p in range(len(keep)):
        for word in range(WIDTH):
            weights[p, word] *= np.float32(keep[p, word])


@kernel
def _head_tables(tokens: int, size: int) -> tuple[Singles, Singles, Singles, Singles]:
    """Allocate four zero arrays for one head of one block, with its features padded to groups."""
    tables = np.zeros((4, tokens, -(-size // _GROUP) * _GROUP, WIDTH), np.float32)
    return tables[0], tables[1], tables[2], tables[3]


@helper
def _read_head(head: Singles, block: Singles, first: int, size: int) -> None:
    """Copy `size` features of a block, from `first` on, into the contiguous `head`."""
    for i in range(len(block)):
        for c in range(size):
            store(head[i], c, 0, load(block[i], first + c, 0))


@helper
def _move_head(block: Singles, first: int, size: int, head: Singles) -> None:
    """Copy `head` to `size` features of a block, from `first` on, and clear it."""
    for i in range(len(block)):
        for c in range(size):
            store(block[i], first + c, 0, load(head[i], c, 0))
            store(head[i], c, 0, full(0.0))


@inlined
def _load_group(table: Singles, r: int, column: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Read the rows r to r + 3 of a table."""
    a, b = load(table, r, column), load(table, r + 1, column)
    return a, b, load(table, r + 2, column), load(table, r + 3, column)


@inlined
def _store_group(table: Singles, r: int, column: int, rows: tuple[Lanes, ...]) -> None:
    """Write the rows r to r + 3 of a table."""
    store(table, r, column, rows[0])
    store(table, r + 1, column, rows[1])
    store(table, r + 2, column, rows[2])
    store(table, r + 3, column, rows[3])


@inlined
def _fill(tile: Singles, features: Singles) -> None:
    """Give every word of a tile the same features."""
    for c in range(len(tile)):
        store(tile, c, 0, full(features[c]))


@inlined
def _add(total: Singles, tile: Singles) -> None:
    """Add a tile to `total`."""
    for c in range(len(tile)):
        store(total, c, 0, load(total, c, 0) + load(tile, c, 0))


@inlined
def _transpose(words: Singles, tile: Singles) -> None:
    """Copy a tile into `words`, which has one row for each word."""
    for c in range(len(tile)):
        for word in range(WIDTH):
            words[word, c] = tile[c, word]


@kernel
def _transposed(matrix: Singles) -> Singles:
    """Return a contiguous copy of a matrix's transpose."""
    return matrix.T.copy()


@kernel
def _row_sums(table: Singles) -> Singles:
    """Sum a tile over its words."""
    sums = np.zeros(len(table), np.float32)
    for c in range(len(table)):
        for word in range(WIDTH):
            sums[c] += table[c, word]
    return sums


@kernel
def _table(rows: int, columns: int) -> Singles:
    """Allocate a zero matrix, with its columns padded to a multiple of WIDTH."""
    return np.zeros((rows, -(-columns // WIDTH) * WIDTH), np.float32)


@kernel
def _state_like(x: Singles, features: int) -> Singles:
    """Allocate a hidden state with the blocks and tokens of `x`."""
    return np.empty((x.shape[0], x.shape[1], features, WIDTH), np.float32)
