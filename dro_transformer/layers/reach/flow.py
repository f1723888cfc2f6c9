"""Where the layers can take each cell of input tokens, while all share one budget, compiled."""

import math

import numpy as np

from dro_transformer._support import Bools, Floats
from dro_transformer._support.compiler import helper, inner
from dro_transformer.layers.grid import TIE_NUDGE
from dro_transformer.layers.reach.attention import attend
from dro_transformer.layers.reach.pricing import Moves
from dro_transformer.layers.reach.stack import ROUNDING, Effort, Forms, Stack

_TANH_BEND = 0.77  # above the largest size of tanh's second derivative


def reach(stack: Stack, forms: Forms, moves: Moves, scored: Bools, effort: Effort) -> float:
    """Replace the forms of the input tokens by those of the outputs, and return the work.

    Only the `scored` coordinates are right.
    """
    (dim, axes, cells), layers = forms.slopes.shape, len(stack.W)
    terms, linear, wanted = (
        np.empty((2 * dim, cells)),
        np.empty((dim, dim)),
        np.empty(dim, np.bool_),
    )
    sums, slopes = np.empty((5, dim)), np.empty((dim, axes))
    work = 10.0 * layers * cells * dim * (dim + axes + stack.b.shape[1])
    for layer in range(layers):
        for c in range(dim):
            wanted[c] = scored[c] or layer < layers - 1
        work += attend(stack, layer, forms, moves, wanted, effort, terms)
        _advance(stack, layer, forms, terms, linear, sums, slopes)
    return float(work)


@inner
def _advance(
    stack: Stack,
    layer: int,
    forms: Forms,
    terms: Floats,
    linear: Floats,
    sums: Floats,
    slopes: Floats,
) -> None:
    """Take each form through the feed-forward part, add its attention term, clip and round."""
    (dim, axes, cells), W, A, b = forms.slopes.shape, stack.W[layer], stack.A[layer], stack.b[layer]
    # The output is within `miss` of `value` and a linear map of the token's offset from its centre.
    # It also lies from `least` to `most`, by plain intervals, which are better on a wide form.
    value, miss, least, most, radius = sums[0], sums[1], sums[2], sums[3], sums[4]
    for cell in range(cells):
        for c in range(dim):
            least[c], most[c] = -terms[2 * c + 1, cell], terms[2 * c, cell]
            value[c], miss[c] = (least[c] + most[c]) / 2, max(most[c] - least[c], 0.0) / 2
            radius[c] = forms.radius[c, cell]
            for e in range(dim):
                linear[c, e] = stack.residual and c == e
            if stack.residual:
                centre, spread = forms.centre[c, cell], radius[c]
                for axis in range(axes):
                    spread += abs(forms.slopes[c, axis, cell])
                value[c] += centre
                least[c], most[c] = least[c] + centre - spread, most[c] + centre + spread
        for unit in range(len(b)):
            centre, spread = b[unit], ROUNDING * (1 + abs(b[unit]))
            for e in range(dim):
                centre += A[unit, e] * forms.centre[e, cell]
                spread += abs(A[unit, e]) * (radius[e] + ROUNDING * stack.far)
            blur = spread
            for axis in range(axes):
                slope = 0.0
                for e in range(dim):
                    slope += A[unit, e] * forms.slopes[e, axis, cell]
                spread += abs(slope)
            for e in range(dim):
                blur -= abs(A[unit, e]) * radius[e]
            left, right, slope, middle, error = _activate(centre, spread, stack.tanh)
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
            span, blur = 0.0, ROUNDING * (stack.far + abs(value[c]) + miss[c])
            for axis in range(axes):
                span += abs(slopes[c, axis])
            low = max(least[c], value[c] - span - miss[c]) - blur
            high = max(min(most[c], value[c] + span + miss[c]) + blur, low)
            gain, forms.centre[c, cell], forms.radius[c, cell] = _settle(
                stack, c, value[c], span, miss[c] + blur, low, high
            )
            for axis in range(axes):
                forms.slopes[c, axis, cell] = gain * slopes[c, axis]


@helper
def _activate(centre: float, spread: float, tanh: bool) -> tuple[float, float, float, float, float]:
    """Return σ at both ends of an interval, and a line: its slope, its middle and its error."""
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
def _settle(
    stack: Stack, c: int, value: float, span: float, miss: float, low: float, high: float
) -> tuple[float, float, float]:
    """Clip and round a coordinate that lies in [low, high]: return its gain, centre and radius.

    Its slopes, whose sizes add up to `span`, are multiplied by the gain. That is 0 where a plain
    interval is tighter, for both steps take an interval's ends to ends.
    """
    floor, ceiling, step = stack.low[c], stack.high[c], stack.step[c]
    left, right = min(max(low, floor), ceiling), min(max(high, floor), ceiling)
    gain = (right - left) / (high - low) if high > low else 0.0
    # The chord misses the clipped value only where that bends: at `left` and `right`.
    under, over = gain * (left - low), gain * (high - right)
    centre = left + gain * (value - low) + (over - under) / 2
    radius = gain * miss + (over + under) / 2
    if stack.quantized:
        radius += (0.5 + 2 * TIE_NUDGE) * step
        left = floor + math.floor((left - floor) / step + 0.5 + TIE_NUDGE) * step
        right = floor + math.floor((right - floor) / step + 0.5 + TIE_NUDGE) * step
    if gain > 0 and radius + gain * span / 2 < (right - left) / 2:
        return gain, centre, radius
    return 0.0, (left + right) / 2, (right - left) / 2
