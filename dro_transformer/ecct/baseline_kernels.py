"""Ordered-statistics decoding, compiled.

Columns of H are packed into 64-bit parts, as an array (parts, columns). The cost of a correction is
the sum of |y| over the bits that it flips, so the cheapest one with the word's syndrome gives the
most likely codeword.
"""

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer._support.compiler import helper, inlined, kernel

_ONE = np.uint64(1)


@inlined
def _entry(packed: Array, row: int, column: int) -> np.uint64:
    """Return one bit of a packed matrix."""
    entry: np.uint64 = packed[row >> 6, column] >> np.uint64(row & 63) & _ONE
    return entry


@helper
def _eliminate(packed: Array, ranked: Ints, pivots: Ints, free: Ints) -> None:
    """Row-reduce on the first independent columns in `ranked`. List `pivots` and `free` bits."""
    parts, columns = packed.shape
    pivots[:] = -1
    others = 0
    for place, bit in enumerate(ranked):
        row = 0 if place - others < len(pivots) else len(pivots)
        while row < len(pivots) and not (pivots[row] < 0 and _entry(packed, row, bit)):
            row += 1
        if row == len(pivots):
            free[others] = bit
            others += 1
            continue
        pivots[row] = bit
        for part in range(parts):
            # Add the pivot's row to the other rows that have this bit.
            rows = packed[part, bit] ^ np.uint64(part == row >> 6) << np.uint64(row & 63)
            for column in range(columns):
                packed[part, column] ^= rows * _entry(packed, row, column)


@kernel
def _cheapest_correction(
    packed: Array, sizes: Floats, pivots: Ints, free: Ints, order: int, out: Array
) -> None:
    """Write the cheapest correction that flips at most `order` free bits.

    The free bits come in order of cost, so a branch ends at the first that costs too much.
    """
    syndromes = np.empty((len(packed), order + 1), np.uint64)
    for part in range(len(packed)):
        syndromes[part, 0] = packed[part, -1]
    costs, chosen = np.zeros(order + 1), np.full(order + 1, -1)
    depth, best = 0, np.inf
    while True:
        cost = costs[depth]
        for row in range(len(pivots)):
            cost += float(_entry(syndromes, row, depth)) * sizes[pivots[row]]
        if cost < best:
            best, out[:] = cost, 0
            for level in range(depth):
                out[free[chosen[level + 1]]] = 1
            for row in range(len(pivots)):
                out[pivots[row]] = _entry(syndromes, row, depth)
        after = chosen[depth] + 1
        while depth == order or after == len(free) or costs[depth] + sizes[free[after]] >= best:
            if depth == 0:
                return
            after, depth = chosen[depth] + 1, depth - 1
        for part in range(len(packed)):
            syndromes[part, depth + 1] = syndromes[part, depth] ^ packed[part, free[after]]
        costs[depth + 1], chosen[depth + 1] = costs[depth] + sizes[free[after]], after
        depth += 1


@kernel
def correct(matrix: Array, rank: int, order: int, sizes: Floats, ranked: Ints, bits: Array) -> None:
    """Turn hard decisions `bits` into codewords. `ranked` sorts each word's `sizes`, its |y|."""
    parts, length = matrix.shape
    packed = np.empty((parts, length + 1), np.uint64)  # the syndrome is one more column
    pivots, free = np.empty(rank, np.int64), np.empty(length - rank, np.int64)
    flips = np.zeros(length, np.uint8)
    for word in range(len(bits)):
        failed = np.uint64(0)
        for part in range(parts):
            syndrome = np.uint64(0)
            for bit in range(length):
                packed[part, bit] = matrix[part, bit]
                syndrome ^= np.uint64(bits[word, bit]) * matrix[part, bit]
            packed[part, length] = syndrome
            failed |= syndrome
        if failed:
            _eliminate(packed, ranked[word], pivots, free)
            _cheapest_correction(packed, sizes[word], pivots, free, order, flips)
            for bit in range(length):
                bits[word, bit] ^= flips[bit]
