"""The table of moving costs in the matched case, compiled. Its twin is `GroundCost`."""

import math

import numpy as np

from dro_transformer._support import Floats
from dro_transformer._support.compiler import kernel

_BLOCK = 512  # places at a time, so that they stay in the cache for all samples


@kernel
def matched_costs(
    first: Floats, second: Floats, prices: Floats, label_weight: float, order: int, out: Floats
) -> None:
    """Write ``d^p`` between the columns of two arrays of shape (2, entries, samples).

    Their first axis holds inputs and targets. `prices` (2, entries) weights squared differences.
    """
    squares = np.empty((2, _BLOCK))
    for start in range(0, second.shape[2], _BLOCK):
        for sample in range(first.shape[2]):
            costs = out[sample, start : start + _BLOCK]
            squares[:] = 0.0
            for side in range(2):
                for entry in range(first.shape[1]):
                    own, price = first[side, entry, sample], prices[side, entry]
                    others, total = second[side, entry, start : start + _BLOCK], squares[side]
                    for place in range(len(others)):
                        total[place] += price * (others[place] - own) ** 2
            for place in range(len(costs)):
                labels = label_weight * math.sqrt(squares[1, place])
                distance = math.sqrt(squares[0, place]) + (labels if squares[1, place] > 0 else 0.0)
                costs[place] = distance if order == 1 else distance * distance
