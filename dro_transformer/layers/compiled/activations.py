"""The activations in kernels: on a number, on lanes and on an interval."""

import math

from dro_transformer._support.compiler import Lanes, helper, inlined, lanes
from dro_transformer.layers.activations import TANH

_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))
_TWO_LOG2_E = 2 / math.log(2)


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
    return math.tanh(x) if activation == TANH else max(x, 0.0)


@inlined
def activate_lanes(activation: int, x: Lanes) -> Lanes:
    if activation == TANH:
        return 1.0 - 2.0 / (exp2(lanes.minimum(x * _TWO_LOG2_E, 60.0)) + 1.0)
    return lanes.maximum(x, 0.0)


@helper
def relax(activation: int, low: float, high: float) -> tuple[float, float, float]:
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
