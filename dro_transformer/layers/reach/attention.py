"""Bounds on each token's attention term when all tokens move within one budget, compiled.

For a fixed query the term is a weighted mean over the tokens, which `greatest_mean` bounds. It is
smooth in the query, so a few queries on a mesh give bounds for all, by interpolation.
"""

import math

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer._support.compiler import helper, kernel
from dro_transformer.layers.reach.pricing import Moves, Offers, first_guess, greatest_mean
from dro_transformer.layers.reach.stack import ROUNDING, Effort, Forms, Stack

_LARGEST_SCORE = 1e9  # beyond it, attention is taken to go anywhere
_LIGHTEST = 1e-100  # of the greatest weight
_FIRST_STEPS, _LATER_STEPS = 8, 4


@kernel
def attend(
    stack: Stack,
    layer: int,
    forms: Forms,
    moves: Moves,
    wanted: Bools,
    effort: Effort,
    terms: Floats,
) -> float:
    """Write upper bounds on the attention term, and return the work.

    Row ``2c`` of `terms`, of shape (2 dim, cells), bounds coordinate ``c``, and the next row its
    negative. Only the `wanted` coordinates are right.
    """
    (dim, axes, cells), (tolerance, most) = forms.slopes.shape, effort
    tokens, lists, corners = len(moves.masses), len(moves.starts) - 1, len(moves.signs)
    work, sweep = 0.0, 1 + (1 + tokens / 16 if lists < tokens else 0.5)
    offers = Offers(
        np.empty((corners, cells)),
        np.empty((corners, cells)),
        np.empty((corners, cells)),
        np.empty(4),
    )
    values = Forms(np.empty((dim, cells)), np.empty((dim, axes, cells)), np.empty((dim, cells)))
    keys = Forms(np.empty((dim, cells)), np.empty((dim, axes, cells)), np.empty((dim, cells)))
    scores = Forms(np.empty((1, cells)), np.empty((1, axes, cells)), np.empty((1, cells)))
    ends, guesses = np.empty((3, 2, dim)), np.empty((2 * dim, 4))
    queries, key_ends, value_ends = ends[0], ends[1], ends[2]
    counts, walk = np.empty(dim, np.int64), np.empty((4, dim), np.int64)
    table, room = np.empty((most, 2 * dim)), np.empty((5, 2 * dim))
    direction, zero = np.empty((1, dim)), moves.starts[0]  # a literal would compile `_hull` again
    for row in range(2 * dim):
        for cell in range(cells):
            terms[row, cell] = 0.0

    for head in range(stack.V.shape[1]):
        V, gamma = stack.V[layer, head], stack.scores[layer, head]
        _transform(V, forms, cells, stack.far, values)
        _transform(gamma, forms, cells, stack.far, keys)
        size = 0.0
        for c in range(dim):
            for e in range(dim):
                size += abs(gamma[c, e]) * stack.far**2
        for seen in range(1 if stack.causal else tokens, tokens + 1):
            first, count = (
                (moves.starts[seen - 1], moves.starts[seen]) if stack.causal else (0, cells)
            )
            _hull(forms, first, count, queries)
            _hull(keys, zero, count, key_ends)
            _hull(values, zero, count, value_ends)
            widest = 0.0
            for c in range(dim):
                widest = max(widest, wanted[c] * (value_ends[1, c] - value_ends[0, c]))
            mesh, error = _mesh(queries, key_ends, tolerance / (widest + 1e-300), most, counts)
            hopeless = widest <= tolerance or error >= 1 or not size < _LARGEST_SCORE
            for query in range(0 if hopeless else mesh):
                _direction(query, counts, queries, gamma, direction)
                _transform(direction, forms, count, stack.far, scores)
                steepest = _weigh(scores, ROUNDING * size, moves, min(seen, lists), offers)
                work += count * (corners + 6 * (2 + axes))
                for row in range(2 * dim):
                    c, sign = row // 2, 1.0 - 2 * (row % 2)
                    high = max(sign * value_ends[0, c], sign * value_ends[1, c])
                    low, table[query, row] = high - (value_ends[1, c] - value_ends[0, c]), high
                    if wanted[c] and high - low > tolerance:
                        _value(values, c, sign, scores, moves.signs, count, offers.values)
                        offers.totals[3] = steepest * (high - low)
                        if query == 0:
                            first_guess(moves, low, high, guesses[row])
                        steps = _LATER_STEPS if query else _FIRST_STEPS
                        bound, sweeps = greatest_mean(
                            moves, seen, offers, low, high, guesses[row], tolerance / 2, steps
                        )
                        table[query, row] = bound + error * (high - low)
                        work += (sweeps + 1) * (count * corners * sweep + 40 * seen + 200)
            for cell in range(first, count):
                if not hopeless:
                    work += 30 * _interpolate(forms, cell, queries, counts, table, walk, room)
                for row in range(2 * dim):
                    high = -value_ends[0, row // 2] if row % 2 else value_ends[1, row // 2]
                    terms[row, cell] += high if hopeless else min(room[0, row], high)
    return work


@helper
def _transform(matrix: Floats, forms: Forms, count: int, far: float, out: Forms) -> None:
    """Write the image of the first `count` forms under a matrix."""
    axes = forms.slopes.shape[1]
    for c in range(len(matrix)):
        for e in range(matrix.shape[1]):
            entry = matrix[c, e]
            for cell in range(count):
                centre = entry * forms.centre[e, cell]
                out.centre[c, cell] = out.centre[c, cell] + centre if e else centre
            for cell in range(count):
                radius = abs(entry) * (forms.radius[e, cell] + ROUNDING * far)
                out.radius[c, cell] = out.radius[c, cell] + radius if e else radius
            for axis in range(axes):
                for cell in range(count):
                    slope = entry * forms.slopes[e, axis, cell]
                    out.slopes[c, axis, cell] = out.slopes[c, axis, cell] + slope if e else slope


@helper
def _spread(forms: Forms, c: int, cell: int) -> float:
    spread = forms.radius[c, cell]
    for axis in range(forms.slopes.shape[1]):
        spread += abs(forms.slopes[c, axis, cell])
    return float(spread)


@helper
def _hull(forms: Forms, first: int, last: int, ends: Floats) -> None:
    for c in range(len(forms.centre)):
        low, high = np.inf, -np.inf
        for cell in range(first, last):
            centre, spread = forms.centre[c, cell], _spread(forms, c, cell)
            low, high = min(low, centre - spread), max(high, centre + spread)
        ends[0, c], ends[1, c] = low, high


@helper
def _mesh(
    queries: Floats, keys: Floats, accuracy: float, most: int, counts: Ints
) -> tuple[int, float]:
    """Choose up to `most` queries, by coordinate. Return their number, and the mesh's error.

    The error is a share of the values' range. If a step of the query spreads the scores over ``R``,
    the mean changes by a covariance, at most ``R / 4``, and bends by a third cumulant, at most
    ``R² / 8``. A straight line over the step misses by an eighth of that.
    """
    mesh = 1
    for c in range(len(counts)):
        counts[c] = 1
    while True:
        error, worst, largest = 0.0, 0, 0.0
        for c in range(len(counts)):
            span = (queries[1, c] - queries[0, c]) * (keys[1, c] - keys[0, c])
            miss = span / 8 if counts[c] == 1 else (span / (counts[c] - 1)) ** 2 / 64
            error += miss
            if miss > largest:
                worst, largest = c, miss
        finer = mesh // counts[worst] * (counts[worst] + 1)
        if error <= accuracy or finer > most:
            return mesh, error
        mesh = finer
        counts[worst] += 1


@helper
def _direction(query: int, counts: Ints, ends: Floats, gamma: Floats, out: Floats) -> None:
    """Write ``qᵀΓ`` for a query of the mesh, whose first coordinate changes fastest."""
    for e in range(len(counts)):
        out[0, e] = 0.0
    for c in range(len(counts)):
        query, place = divmod(query, counts[c])
        share = place / (counts[c] - 1) if counts[c] > 1 else 0.5
        for e in range(len(counts)):
            out[0, e] += (ends[0, c] + share * (ends[1, c] - ends[0, c])) * gamma[c, e]


@helper
def _weigh(scores: Forms, error: float, moves: Moves, lists: int, offers: Offers) -> float:
    """Write the attention weights of each place, over the greatest. Return the steepest slope.

    Within a cell ``exp(score)`` is below its mean over the corners, by Jensen's inequality, and by
    no more than the factor ``exp(Σ slope² / 2)``, by Hoeffding's lemma.
    """
    _, light, heavy, totals = offers
    axes, top = scores.slopes.shape[1], -np.inf
    for cell in range(moves.starts[lists]):
        top = max(top, scores.centre[0, cell] + _spread(scores, 0, cell))
    totals[0] = totals[1] = totals[2] = steepest = 0.0
    for token in range(lists):
        least, most, total = np.inf, 0.0, 0.0
        for cell in range(moves.starts[token], moves.starts[token + 1]):
            greatest = math.exp(scores.centre[0, cell] + _spread(scores, 0, cell) + error - top)
            heavy[0, cell], smallest = greatest, greatest
            doubt = 2 * (scores.radius[0, cell] + error)
            for axis in range(axes):
                slope, made = scores.slopes[0, axis, cell], 1 << axis
                factor = math.exp(-2 * abs(slope))
                down, up = (factor, 1.0) if slope > 0 else (1.0, factor)
                for corner in range(made):
                    heavy[made + corner, cell] = heavy[corner, cell] * up
                    heavy[corner, cell] *= down
                smallest, doubt = smallest * factor, doubt + slope**2 / 2
                steepest = max(steepest, abs(slope))
            shrink = 1 - doubt if doubt < 0.01 else math.exp(-doubt)
            for corner in range(len(heavy)):
                light[corner, cell] = heavy[corner, cell] * shrink
                heavy[corner, cell] += _LIGHTEST
            least, most, total = (
                min(least, smallest * shrink),
                max(most, greatest),
                total + greatest,
            )
        mass = 1.0 if moves.origins.size else moves.masses[token]
        cells = moves.starts[token + 1] - moves.starts[token]
        totals[0] += mass * least
        totals[1] += mass * (most + _LIGHTEST)
        totals[2] += mass * (total / cells + _LIGHTEST)
    return steepest


@helper
def _value(
    values: Forms, c: int, sign: float, scores: Forms, signs: Floats, count: int, out: Floats
) -> None:
    """Write the greatest value of each place.

    Weights tilt a cell's mixture of corners, by at most the score's slope along each axis. Where
    that lowers the mixture's value, it is added back.
    """
    for corner in range(len(signs)):
        for cell in range(count):
            out[corner, cell] = sign * values.centre[c, cell] + values.radius[c, cell]
        for axis in range(signs.shape[1]):
            side = signs[corner, axis]
            for cell in range(count):
                slope = sign * values.slopes[c, axis, cell]
                out[corner, cell] += side * slope + max(-slope * scores.slopes[0, axis, cell], 0.0)


@helper
def _interpolate(
    forms: Forms, cell: int, ends: Floats, counts: Ints, table: Floats, walk: Ints, room: Floats
) -> int:
    """Write to ``room[0]`` the most that the interpolated table has on a cell's box of queries.

    That is at a corner of one of the pieces which the mesh cuts the box into. Returns their number.
    """
    rows, active, stride, pieces = table.shape[1], 0, 1, 1
    strides, lasts, firsts, stops = walk[0], walk[1], walk[2], walk[3]
    best, total, lows, highs, shares = room[0], room[1], room[2], room[3], room[4]
    for c in range(len(counts)):
        if counts[c] > 1:
            last, spread = counts[c] - 1, _spread(forms, c, cell)
            offset, scale = forms.centre[c, cell] - ends[0, c], last / (ends[1, c] - ends[0, c])
            low = lows[active] = min(max((offset - spread) * scale, 0.0), last)
            high = highs[active] = min(max((offset + spread) * scale, low), last)
            strides[active], lasts[active], firsts[active] = stride, last, int(low)
            stops[active] = math.ceil(high) - int(low) + 1 if high > low else 1
            stride, pieces, active = stride * counts[c], pieces * stops[active], active + 1
    for row in range(rows):
        best[row] = -np.inf
    for piece in range(pieces):
        rest, base = np.uint32(piece), 0
        for axis in range(active):
            rest, stop = divmod(rest, np.uint32(stops[axis]))
            place = min(max(firsts[axis] + stop, lows[axis]), highs[axis])
            below = min(int(place), lasts[axis] - 1)
            base, shares[axis] = base + below * strides[axis], place - below
        for row in range(rows):
            total[row] = 0.0
        for corner in range(1 << active):
            query, weight = base, 1.0
            for axis in range(active):
                above = corner >> axis & 1
                query += above * strides[axis]
                weight *= shares[axis] if above else 1 - shares[axis]
            for row in range(rows):
                total[row] += weight * table[query, row]
        for row in range(rows):
            best[row] = max(best[row], total[row])
    return pieces
