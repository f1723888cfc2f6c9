"""Boxes of grid sequences, compiled.

A box is an array of shape (2, tokens * dim): the lowest and the highest level of each coordinate.
"""

import numpy as np

from dro_transformer._support import Floats, Singles
from dro_transformer._support.compiler import helper, inner


@helper
def fill(box: Floats, count: int, x: Singles) -> None:
    """Write the `count` sequences of a box to the first columns of `x`."""
    run = 1  # how many inputs in a row share a level
    for row in range(len(x)):
        low, high = box[0, row], box[1, row]
        level, left = low, run
        for column in range(count):
            x[row, column] = level
            left -= 1
            if left == 0:
                level, left = level + 1 if level < high else low, run
        run *= int(high - low) + 1


@helper
def span(table: Singles, count: int, box: Floats) -> None:
    """Write the smallest box that holds the first `count` columns."""
    for row in range(len(table)):
        low = high = np.int32(table[row, 0])
        for column in range(count):
            level = np.int32(table[row, column])
            low, high = min(low, level), max(high, level)
        box[0, row], box[1, row] = low, high


@inner
def split(stack: Floats, top: int, weights: Floats, dim: int, symmetric: bool) -> None:
    """Halve the box at `top` across its widest side, and push the lower half.

    With interchangeable tokens that share a range, either one is in the lower half or all are in
    the upper half. That leaves out most permutations of each input, and never all.
    """
    rows = len(weights)
    widest, width = 0, -1.0
    for c in range(dim):
        for row in range(c, rows, dim):
            stack[top + 1, 0, row], stack[top + 1, 1, row] = stack[top, 0, row], stack[top, 1, row]
            size = weights[row] * (stack[top, 1, row] - stack[top, 0, row]) ** 2
            if size > width:
                widest, width = row, size
    middle, token = (stack[top, 0, widest] + stack[top, 1, widest]) // 2, widest - widest % dim
    for other in range(0, rows, dim):
        same = symmetric or other == token
        for side in range(2):
            for c in range(dim):
                same &= stack[top + 1, side, other + c] == stack[top + 1, side, token + c]
        if same:
            stack[top, 0, other + widest % dim] = middle + 1
    stack[top + 1, 1, widest] = middle
