"""Building and reading envelopes, compiled."""

import math

from dro_transformer._support import Floats, Ints
from dro_transformer._support.compiler import helper, inner


@inner
def upper_hulls(samples: Ints, costs: Floats, losses: Floats, kept: Ints) -> int:
    """List in `kept` the vertices of each sample's increasing concave envelope, and count them.

    The points are sorted by sample, then by cost, then by falling loss.
    """
    count = first = 0
    for point in range(len(samples)):
        if point == 0 or samples[point] != samples[point - 1]:
            first = count
        elif losses[point] <= losses[kept[count - 1]]:
            continue
        while count - first >= 2:
            a, b = kept[count - 2], kept[count - 1]
            before = (losses[b] - losses[a]) / (costs[b] - costs[a])
            if before > (losses[point] - losses[b]) / (costs[point] - costs[b]):
                break
            count -= 1
        kept[count] = point
        count += 1
    return count


@inner
def undominated(costs: Floats, order: Ints, kept: Ints) -> int:
    """List the flat indices of the `costs` below all before them in their row, taken in `order`.

    With places in order of falling loss, only those can be vertices. Return their number.
    """
    count = 0
    for sample in range(len(costs)):
        cheapest = math.inf
        for place in order:
            if costs[sample, place] < cheapest:
                cheapest, kept[count] = costs[sample, place], sample * len(order) + place
                count += 1
    return count


@helper
def height(pieces: Floats, first: int, end: int, cost: float) -> float:
    """Evaluate the function made of ``pieces[first:end]`` of a `Majorant`."""
    while end - first > 1:
        middle = (first + end) >> 1
        if pieces[middle, 0] <= cost:
            first = middle
        else:
            end = middle
    return float(pieces[first, 1] + pieces[first, 2] * (cost - pieces[first, 0]))


@inner
def heights(starts: Ints, pieces: Floats, samples: Ints, costs: Floats, out: Floats) -> None:
    """Evaluate a `Majorant` for each pair of a sample and a cost."""
    for point in range(len(samples)):
        sample = samples[point]
        out[point] = height(pieces, starts[sample], starts[sample + 1], costs[point])
