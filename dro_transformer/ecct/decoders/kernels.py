"""Attention over the allowed pairs only, compiled for the CPU.

The plain twin is `attention.PairAttention.gathered`. Here the words of a batch are the last axis
of every array, so each innermost loop runs over contiguous memory and becomes vector instructions.
Token i attends to ``columns[starts[i]:starts[i + 1]]``.
"""

import numpy as np

from dro_transformer._support import Array, Ints, Singles
from dro_transformer._support.compiler import kernel

_f = np.float32


@kernel
def _exp(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0 to single precision. A call to libm would stop vectorization."""
    x = _f(-60) if x < _f(-60) else x  # keeps later products clear of slow subnormal numbers
    power = np.floor(x * _f(1.442695041) + _f(0.5))
    r = x - power * _f(0.693359375) + power * _f(2.12194440e-4)  # ln 2, in two exact parts
    series = _f(1 / 24) + r * (_f(1 / 120) + r * _f(1 / 720))
    series = _f(1) + r * (_f(1) + r * (_f(1 / 2) + r * (_f(1 / 6) + r * series)))
    result: np.float32 = series * np.int32((np.int32(power) + 127) << 23).view(np.float32)
    return result


@kernel
def _dots(out: Singles, left: Singles, i: int, right: Singles, others: Ints) -> None:
    """Set out[p] to the dot product of token i of `left` and token others[p] of `right`."""
    features, _, words = left.shape
    for p, j in enumerate(others):
        for b in range(words):
            out[p, b] = 0
        for c in range(0, features - 3, 4):
            for b in range(words):
                out[p, b] += (
                    left[c, i, b] * right[c, j, b]
                    + left[c + 1, i, b] * right[c + 1, j, b]
                    + left[c + 2, i, b] * right[c + 2, j, b]
                    + left[c + 3, i, b] * right[c + 3, j, b]
                )
        for c in range(features - features % 4, features):
            for b in range(words):
                out[p, b] += left[c, i, b] * right[c, j, b]


@kernel
def _mix(out: Singles, i: int, weights: Singles, rows: Ints, source: Singles, others: Ints) -> None:
    """Add weights[rows[p]] times token others[p] of `source` to token i of `out`, for every p."""
    features, _, words = source.shape
    count = len(others)
    for p in range(0, count - 3, 4):
        r0, r1, r2, r3 = rows[p], rows[p + 1], rows[p + 2], rows[p + 3]
        j0, j1, j2, j3 = others[p], others[p + 1], others[p + 2], others[p + 3]
        for c in range(features):
            for b in range(words):
                out[c, i, b] += (
                    weights[r0, b] * source[c, j0, b]
                    + weights[r1, b] * source[c, j1, b]
                    + weights[r2, b] * source[c, j2, b]
                    + weights[r3, b] * source[c, j3, b]
                )
    for p in range(count - count % 4, count):
        r0, j0 = rows[p], others[p]
        for c in range(features):
            for b in range(words):
                out[c, i, b] += weights[r0, b] * source[c, j0, b]


@kernel
def _softmax(scores: Singles, top: Singles, total: Singles) -> None:
    """Replace each column of `scores` by its softmax. `top` and `total` are scratch rows."""
    count, words = scores.shape
    for b in range(words):
        top[b], total[b] = -np.inf, 0
    for p in range(count):
        for b in range(words):
            top[b] = scores[p, b] if scores[p, b] > top[b] else top[b]
    for p in range(count):
        for b in range(words):
            scores[p, b] = _exp(scores[p, b] - top[b])
            total[b] += scores[p, b]
    for p in range(count):
        for b in range(words):
            scores[p, b] /= total[b]


@kernel
def _drop(out: Singles, weights: Singles, keep: Array) -> None:
    for p in range(len(out)):
        for b in range(out.shape[1]):
            out[p, b] = weights[p, b] * _f(keep[p, b])


@kernel
def forward(
    starts: Ints, columns: Ints, qkv: Singles, keep: Array | None, attention: Singles, out: Singles
) -> None:
    """Fill `attention` (heads, pairs, words) and add the mixed values to `out`.

    `qkv` has the shape (3, heads, features, tokens, words), and `keep` that of `attention`.
    """
    heads, pairs, words = attention.shape
    rows = np.arange(pairs)
    top, total = np.empty(words, np.float32), np.empty(words, np.float32)
    kept = np.empty((len(starts), words), np.float32)
    for h in range(heads):
        query, key, value, mixed = qkv[0, h], qkv[1, h], qkv[2, h], out[h]
        for i in range(len(starts) - 1):
            first, last = starts[i], starts[i + 1]
            others, weights = columns[first:last], attention[h, first:last]
            _dots(weights, query, i, key, others)
            _softmax(weights, top, total)
            if keep is not None:
                _drop(kept[: last - first], weights, keep[h, first:last])
                weights = kept[: last - first]
            _mix(mixed, i, weights, rows, value, others)


@kernel
def backward(
    starts: Ints,
    columns: Ints,
    mirror: Ints,
    qkv: Singles,
    keep: Array | None,
    attention: Singles,
    d_out: Singles,
    d_qkv: Singles,
) -> None:
    """Add the gradient of `forward` to `d_qkv`. Pair mirror[p] is pair p the other way round."""
    heads, pairs, words = attention.shape
    rows = np.arange(pairs)
    d_scores, kept = np.empty((pairs, words), np.float32), np.empty((pairs, words), np.float32)
    mean = np.empty(words, np.float32)
    for h in range(heads):
        query, key, value, d_mixed = qkv[0, h], qkv[1, h], qkv[2, h], d_out[h]
        for i in range(len(starts) - 1):
            first, last = starts[i], starts[i + 1]
            others, weights, d = columns[first:last], attention[h, first:last], d_scores[first:last]
            _dots(d, d_mixed, i, value, others)
            if keep is not None:
                _drop(d, d, keep[h, first:last])
                _drop(kept[first:last], weights, keep[h, first:last])
            mean[:] = 0
            for p in range(last - first):
                for b in range(words):
                    mean[b] += d[p, b] * weights[p, b]
            for p in range(last - first):
                for b in range(words):
                    d[p, b] = weights[p, b] * (d[p, b] - mean[b])
            _mix(d_qkv[0, h], i, d, rows, key, others)
        used = attention[h] if keep is None else kept
        for j in range(len(starts) - 1):
            others, back = columns[starts[j] : starts[j + 1]], mirror[starts[j] : starts[j + 1]]
            _mix(d_qkv[1, h], j, d_scores, back, query, others)
            _mix(d_qkv[2, h], j, used, back, d_mixed, others)
