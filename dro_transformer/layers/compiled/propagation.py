"""Bound propagation: where the layers can take tokens that share one budget for moving, compiled.

The input tokens are cut into cells, and each cell is carried through the layers as an affine form.
For a fixed query the attention term is a weighted mean over the tokens, which `bound_weighted_mean`
bounds. It is smooth in the query, so a mesh of queries gives bounds for all, by interpolation.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer._support.compiler import helper, inner, kernel
from dro_transformer.layers.compiled.duals import (
    Moves,
    WeightedValues,
    bound_weighted_mean,
    initial_multipliers,
)
from dro_transformer.layers.compiled.kernels import ExactLayers, pack_exact, score_offset
from dro_transformer.layers.families import stacked
from dro_transformer.layers.grid import TIE_NUDGE
from dro_transformer.layers.layer import RELU, TANH, Form, Layer, Weights

PROPAGATION = Form("bound propagation", {"residual", "causal", "position_bias"}, {"relu", "tanh"})

_ROUNDING = 1e-12  # of the size of a sum's terms: far above the float64 error of any sum here
_TANH_BEND = 0.77  # above the largest size of tanh's second derivative
_LARGEST_SCORE = 1e9  # beyond it, attention is taken to go anywhere
_LIGHTEST = 1e-100  # of the greatest weight
_FIRST_STEPS, _LATER_STEPS = 8, 4


class AffineForms(NamedTuple):
    """For each cell, the tokens within `radius` of ``centre + slopes · ε``.

    ``ε``, with entries from -1 to 1, is where in its cell the input token lies.
    """

    centre: Floats  # (dim, cells)
    slopes: Floats  # (dim, axes, cells)
    radius: Floats  # (dim, cells)


class Effort(NamedTuple):
    """The `tolerance` to aim for in attention bounds, and the most mesh `queries` to spend."""

    tolerance: float
    queries: int


def pack_model(layer: Layer, weights: Sequence[Weights]) -> ExactLayers:
    """Prepare a model for `propagate_bounds`. Layers that change nothing are left out."""
    PROPAGATION.require(layer)
    kept = [one for one in weights if not _is_identity(layer, one)] or weights[:1]
    return pack_exact(layer, stacked(kept))


def _is_identity(layer: Layer, weights: Weights) -> bool:
    """Tell whether a layer is the identity: zero with a residual path, or relu(x) - relu(-x)."""
    W, A, b, _, _, V = weights
    if layer.residual:
        return not (W.any() or V.any())
    used, unit = W.any(axis=0), np.eye(len(W))
    pairs = np.array_equal(A[used], np.vstack([unit, -unit])) and np.array_equal(W.T[used], A[used])
    return layer.sigma.kernel == RELU and pairs and not (b[used].any() or V.any())


def propagate_bounds(
    model: ExactLayers, forms: AffineForms, moves: Moves, scored: Bools, effort: Effort
) -> float:
    """Overwrite the input tokens' affine forms by bounds on the outputs. Return the work done.

    Only the `scored` coordinates are right.
    """
    assert not (model.positional and moves.origins.size), "each token needs its own list of cells"
    (dim, axes, cells), layers = forms.slopes.shape, len(model.W)
    terms = np.empty((2 * dim, cells))
    linear = np.empty((dim, dim))
    wanted = np.empty(dim, np.bool_)
    sums, slopes = np.empty((5, dim)), np.empty((dim, axes))
    work = 10.0 * layers * cells * dim * (dim + axes + model.b.shape[1])
    for layer in range(layers):
        for c in range(dim):
            wanted[c] = scored[c] or layer < layers - 1
        work += _bound_attention(model, layer, forms, moves, wanted, effort, terms)
        _propagate_layer(model, layer, forms, terms, linear, sums, slopes)
    return float(work)


@inner
def _propagate_layer(
    model: ExactLayers,
    layer: int,
    forms: AffineForms,
    terms: Floats,
    linear: Floats,
    sums: Floats,
    slopes: Floats,
) -> None:
    """Take each affine form through one layer, in place, given the bounds `terms` on attention."""
    (dim, axes, cells), W, A, b = forms.slopes.shape, model.W[layer], model.A[layer], model.b[layer]
    # The output is within `miss` of `value` and a linear map of the token's offset from its centre.
    # It also lies from `least` to `most`, by plain intervals, which are better on a wide form.
    value, miss, least, most, radius = sums[0], sums[1], sums[2], sums[3], sums[4]
    for cell in range(cells):
        for c in range(dim):
            least[c], most[c] = -terms[2 * c + 1, cell], terms[2 * c, cell]
            value[c], miss[c] = (least[c] + most[c]) / 2, max(most[c] - least[c], 0.0) / 2
            radius[c] = forms.radius[c, cell]
            for e in range(dim):
                linear[c, e] = model.residual and c == e
            if model.residual:
                centre, spread = forms.centre[c, cell], radius[c]
                for axis in range(axes):
                    spread += abs(forms.slopes[c, axis, cell])
                value[c] += centre
                least[c], most[c] = least[c] + centre - spread, most[c] + centre + spread
        for unit in range(len(b)):
            centre, spread = b[unit], _ROUNDING * (1 + abs(b[unit]))
            for e in range(dim):
                centre += A[unit, e] * forms.centre[e, cell]
                spread += abs(A[unit, e]) * (radius[e] + _ROUNDING * model.far)
            blur = spread
            for axis in range(axes):
                slope = 0.0
                for e in range(dim):
                    slope += A[unit, e] * forms.slopes[e, axis, cell]
                spread += abs(slope)
            for e in range(dim):
                blur -= abs(A[unit, e]) * radius[e]
            left, right, slope, middle, error = _relax_activation(
                centre, spread, model.activation == TANH
            )
            for c in range(dim):
                weight = W[c, unit]
                value[c] += weight * middle
                miss[c] += abs(weight) * (error + blur)
                least[c] += min(weight * left, weight * right)
                most[c] += max(weight * left, weight * right)
                for e in range(dim):
                    linear[c, e] += weight * slope * A[unit, e]
        for c in range(dim):
            for axis in range(axes):
                slopes[c, axis] = 0.0
                for e in range(dim):
                    slopes[c, axis] += linear[c, e] * forms.slopes[e, axis, cell]
            for e in range(dim):
                miss[c] += abs(linear[c, e]) * radius[e]
        for c in range(dim):
            span, blur = 0.0, _ROUNDING * (model.far + abs(value[c]) + miss[c])
            for axis in range(axes):
                span += abs(slopes[c, axis])
            low = max(least[c], value[c] - span - miss[c]) - blur
            high = max(min(most[c], value[c] + span + miss[c]) + blur, low)
            gain, forms.centre[c, cell], forms.radius[c, cell] = _clip_and_round(
                model, c, value[c], span, miss[c] + blur, low, high
            )
            for axis in range(axes):
                forms.slopes[c, axis, cell] = gain * slopes[c, axis]


@helper
def _relax_activation(
    centre: float, spread: float, tanh: bool
) -> tuple[float, float, float, float, float]:
    """Bound σ linearly on an interval: return σ at both ends, the slope, middle and error."""
    low, high = centre - spread, centre + spread
    left, right = (math.tanh(low), math.tanh(high)) if tanh else (max(low, 0.0), max(high, 0.0))
    middle = (left + right) / 2
    if tanh:
        slope = min((right - left) / (2 * spread), 1.0)
        return left, right, slope, middle, min(_TANH_BEND * spread**2 / 2, right - left)
    if low >= 0 or high <= 0:
        return left, right, 1.0 if low >= 0 else 0.0, middle, 0.0
    slope = high / (high - low)
    return left, right, slope, middle + slope * low / 2, -slope * low / 2


@helper
def _clip_and_round(
    model: ExactLayers, c: int, value: float, span: float, miss: float, low: float, high: float
) -> tuple[float, float, float]:
    """Relax the clipping and rounding of a form in [low, high]: return gain, centre and radius.

    Its slopes, whose sizes add up to `span`, are multiplied by the gain. That is 0 where a plain
    interval is tighter, for both steps take an interval's ends to ends.
    """
    floor, ceiling, step = model.low[c], model.high[c], model.step[c]
    left, right = min(max(low, floor), ceiling), min(max(high, floor), ceiling)
    gain = (right - left) / (high - low) if high > low else 0.0
    # The chord misses the clipped value only where that bends: at `left` and `right`.
    under, over = gain * (left - low), gain * (high - right)
    centre = left + gain * (value - low) + (over - under) / 2
    radius = gain * miss + (over + under) / 2
    if model.quantized:
        radius += (0.5 + 2 * TIE_NUDGE) * step
        left = floor + math.floor((left - floor) / step + 0.5 + TIE_NUDGE) * step
        right = floor + math.floor((right - floor) / step + 0.5 + TIE_NUDGE) * step
    if gain > 0 and radius + gain * span / 2 < (right - left) / 2:
        return gain, centre, radius
    return 0.0, (left + right) / 2, (right - left) / 2


@kernel
def _bound_attention(
    model: ExactLayers,
    layer: int,
    forms: AffineForms,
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
    candidates = WeightedValues(
        np.empty((corners, cells)),
        np.empty((corners, cells)),
        np.empty((corners, cells)),
        np.empty(4),
    )
    values = AffineForms(
        np.empty((dim, cells)), np.empty((dim, axes, cells)), np.empty((dim, cells))
    )
    keys = AffineForms(np.empty((dim, cells)), np.empty((dim, axes, cells)), np.empty((dim, cells)))
    scores = AffineForms(np.empty((1, cells)), np.empty((1, axes, cells)), np.empty((1, cells)))
    ends, guesses = np.empty((3, 2, dim)), np.empty((2 * dim, 4))
    queries, key_ends, value_ends = ends[0], ends[1], ends[2]
    counts, walk = np.empty(dim, np.int64), np.empty((4, dim), np.int64)
    table, room = np.empty((most, 2 * dim)), np.empty((5, 2 * dim))
    direction, zero = np.empty((1, dim)), moves.starts[0]  # a literal would compile `_hull` again
    gamma, offsets = np.empty((dim, dim)), np.empty(tokens)
    for row in range(2 * dim):
        for cell in range(cells):
            terms[row, cell] = 0.0

    for head in range(model.V.shape[1]):
        V, size = model.V[layer, head], 1000.0 * (model.bias.size > 0)  # of a bias that counts
        for c in range(dim):
            for e in range(dim):
                gamma[c, e] = model.beta * model.scores[layer, head, c, e]
                size += abs(gamma[c, e]) * model.far**2
        _transform(V, forms, cells, model.far, values)
        _transform(gamma, forms, cells, model.far, keys)
        for i in range(tokens if model.positional else 1):  # else one pass serves all tokens
            seen = i + 1 if model.causal else tokens
            first, last = (moves.starts[i], moves.starts[i + 1]) if model.positional else (0, cells)
            count = last if model.causal else cells
            for j in range(seen):
                offsets[j] = max(score_offset(model, layer, head, i, j), -1e300)
            _hull(forms, first, last, queries)
            _hull(keys, zero, count, key_ends)
            _hull(values, zero, count, value_ends)
            widest = 0.0
            for c in range(dim):
                widest = max(widest, wanted[c] * (value_ends[1, c] - value_ends[0, c]))
            mesh, error = _mesh(queries, key_ends, tolerance / (widest + 1e-300), most, counts)
            use_hull = widest <= tolerance or error >= 1 or not size < _LARGEST_SCORE
            for query in range(0 if use_hull else mesh):
                _direction(query, counts, queries, gamma, direction)
                _transform(direction, forms, count, model.far, scores)
                for j in range(seen if model.bias.size else 0):
                    for cell in range(moves.starts[j], moves.starts[j + 1]):
                        scores.centre[0, cell] += offsets[j]
                steepest = _attention_weights(
                    scores, _ROUNDING * size, moves, min(seen, lists), candidates
                )
                work += count * (corners + 6 * (2 + axes))
                for row in range(2 * dim):
                    c, sign = row // 2, 1.0 - 2 * (row % 2)
                    high = max(sign * value_ends[0, c], sign * value_ends[1, c])
                    low, table[query, row] = high - (value_ends[1, c] - value_ends[0, c]), high
                    if wanted[c] and high - low > tolerance:
                        _corner_values(
                            values, c, sign, scores, moves.signs, count, candidates.values
                        )
                        candidates.totals[3] = steepest * (high - low)
                        if query == 0:
                            initial_multipliers(moves, low, high, guesses[row])
                        steps = _LATER_STEPS if query else _FIRST_STEPS
                        bound, sweeps = bound_weighted_mean(
                            moves, seen, candidates, low, high, guesses[row], tolerance / 2, steps
                        )
                        table[query, row] = bound + error * (high - low)
                        work += (sweeps + 1) * (count * corners * sweep + 40 * seen + 200)
            for cell in range(first, last):
                if not use_hull:
                    work += 30 * _interpolate(forms, cell, queries, counts, table, walk, room)
                for row in range(2 * dim):
                    high = -value_ends[0, row // 2] if row % 2 else value_ends[1, row // 2]
                    terms[row, cell] += high if use_hull else min(room[0, row], high)
    return work


@helper
def _transform(
    matrix: Floats, forms: AffineForms, count: int, far: float, out: AffineForms
) -> None:
    """Write to `out` the first `count` affine forms times a matrix, widened for round-off."""
    axes = forms.slopes.shape[1]
    for c in range(len(matrix)):
        for e in range(matrix.shape[1]):
            entry = matrix[c, e]
            for cell in range(count):
                centre = entry * forms.centre[e, cell]
                out.centre[c, cell] = out.centre[c, cell] + centre if e else centre
            for cell in range(count):
                radius = abs(entry) * (forms.radius[e, cell] + _ROUNDING * far)
                out.radius[c, cell] = out.radius[c, cell] + radius if e else radius
            for axis in range(axes):
                for cell in range(count):
                    slope = entry * forms.slopes[e, axis, cell]
                    out.slopes[c, axis, cell] = out.slopes[c, axis, cell] + slope if e else slope


@helper
def _spread(forms: AffineForms, c: int, cell: int) -> float:
    """Return half the width of a cell's form in coordinate `c`."""
    spread = forms.radius[c, cell]
    for axis in range(forms.slopes.shape[1]):
        spread += abs(forms.slopes[c, axis, cell])
    return float(spread)


@helper
def _hull(forms: AffineForms, first: int, last: int, ends: Floats) -> None:
    """Write to `ends` the smallest box that holds the forms of the cells `first` to `last`."""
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
    """Write to `counts` the points per axis of a mesh of queries. Return its size and error.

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
    """Write ``β qᵀQᵀK`` for the mesh point ``q`` numbered `query`, first coordinate fastest."""
    for e in range(len(counts)):
        out[0, e] = 0.0
    for c in range(len(counts)):
        query, place = divmod(query, counts[c])
        share = place / (counts[c] - 1) if counts[c] > 1 else 0.5
        for e in range(len(counts)):
            out[0, e] += (ends[0, c] + share * (ends[1, c] - ends[0, c])) * gamma[c, e]


@helper
def _attention_weights(
    scores: AffineForms, error: float, moves: Moves, lists: int, candidates: WeightedValues
) -> float:
    """Bound ``exp(score - maximum)`` at each corner of each cell. Return the steepest slope.

    Within a cell ``exp(score)`` is below its mean over the corners, by Jensen's inequality, and by
    no more than the factor ``exp(Σ slope² / 2)``, by Hoeffding's lemma.
    """
    _, light, heavy, totals = candidates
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
def _corner_values(
    values: AffineForms,
    c: int,
    sign: float,
    scores: AffineForms,
    signs: Floats,
    count: int,
    out: Floats,
) -> None:
    """Write an upper bound on ``sign`` times coordinate `c` of ``V x`` at each cell's corners.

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
    forms: AffineForms,
    cell: int,
    ends: Floats,
    counts: Ints,
    table: Floats,
    walk: Ints,
    room: Floats,
) -> int:
    """Write to ``room[0]`` the maximum over a cell of the mesh's bounds, interpolated linearly.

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
