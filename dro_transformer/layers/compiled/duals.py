"""Lagrangian bounds on a weighted mean over tokens that share one budget for moving, compiled.

Each token picks one place, or a mixture of places, from its own list. Only two constraints couple
the tokens: on their mean cost, and on their mean shift. Any dual multipliers for those decouple
them, and give a proved bound. The search for good multipliers affects only how tight it is.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Singles
from dro_transformer._support.compiler import WIDTH, helper, lanes, load, store

SHIFTS = 2  # coordinates whose mean shift may be confined
MOST_PLACES = 2**22

_INDEX = MOST_PLACES - 1  # the last bits of a gain, which give way to the index of its place
_MAGNITUDE = 2**63 - 1
_ROUNDING = 1e-8  # of the size of a sum's terms: above those bits, and far above float64's error
_SINGLE_ROUNDING = 4e-6  # likewise, of a choice that is made in float32
_RAISED = 2.0**48
_STRIDE = 4.0  # the most that one step multiplies or divides the multiplier of the cost by


class Moves(NamedTuple):
    """Where the tokens of one sequence may go. A place is a corner of a cell.

    Means are weighted by `masses`. Every allowed move is a mixture of places whose mean cost is at
    most `budget`, and whose mean shift lies in `box`. A real move costs at least its squared shift.

    Each token has a list of cells, or else all share one list. Then `costs` and `shifts` are those
    of a token at 0, and the tokens lie at `origins`.
    """

    starts: Ints  # (lists + 1,): each list's first cell
    origins: Floats  # (SHIFTS, tokens), if the list is shared; else (SHIFTS, 0)
    signs: Floats  # (corners, axes): ±1
    costs: Floats  # (corners, cells)
    shifts: Floats  # (SHIFTS, corners, cells)
    masses: Floats  # (tokens,)
    box: Floats  # (2, SHIFTS)
    budget: float
    extent: float  # no shift or origin is longer, and no cost is larger than its square
    worths: Floats  # (corners, cells): scratch memory
    keys: Ints  # (cells + tokens,): likewise
    singles: Singles  # (5, places + tokens + WIDTH) of zeros, if the list is shared: likewise


class WeightedValues(NamedTuple):
    """What each place adds to a mean: at most `values`, at a weight from `light` to `heavy`."""

    values: Floats  # (corners, cells), like the weights
    light: Floats
    heavy: Floats
    # The least and the greatest mean weight, and a typical one. Last, the most that a value passes
    # the range of the real ones by.
    totals: Floats


@helper
def initial_multipliers(moves: Moves, low: float, high: float, guess: Floats) -> None:
    """Write to `guess` starting multipliers for `bound_weighted_mean` of values in [low, high]."""
    middle, other = (moves.box[0, 0] + moves.box[1, 0]) / 2, (moves.box[0, 1] + moves.box[1, 1]) / 2
    room = math.sqrt(max(moves.budget - middle**2 - other**2, 0.0)) + 0.02 * moves.extent
    lam = (high - low + 1e-30) / (2 * room * moves.extent)
    guess[0], guess[1], guess[2] = lam, -2 * lam * middle, -2 * lam * other
    guess[3] = (low + high) / 2


@helper
def bound_weighted_mean(
    moves: Moves,
    seen: int,
    candidates: WeightedValues,
    low: float,
    high: float,
    guess: Floats,
    tolerance: float,
    steps: int,
) -> tuple[float, int]:
    """Bound the weighted mean over the first `seen` tokens, whose values lie in [low, high].

    The mean is at most ``s`` if ``Σ mass · weight · (value - s)`` is never positive. `guess` holds
    the three multipliers and ``s`` to start from, and is left at the best. Also returns the number
    of evaluations.
    """
    least, most, unit = candidates.totals[0], candidates.totals[1], candidates.totals[2]
    trial = best = guess[0] * unit, guess[1] * unit, guess[2] * unit
    level, proved, record, step = min(max(guess[3], low), high), high, np.inf, 0
    estimate, settled, size = level, False, most * (high - low + candidates.totals[3])
    while step < steps + 3:
        step += 1
        gain, total, cost, first, second = _dual_value(moves, seen, candidates, trial, level, size)
        bound = level + max(gain / least, gain / most)
        if bound < proved:
            proved = bound
        root = min(max(level + gain / (total + 1e-300), low), high)  # Newton's, so a little low
        doubt = 0.3 * (1 - least / most) * abs(root - level)
        if settled or root + doubt < record:
            best, estimate, record = trial, root, root + doubt
            trial, promise = _better_multipliers(moves, trial, cost, first, second)
            settled = settled or promise + doubt * total < 2 * tolerance * total
        else:
            trial = (best[0] + trial[0]) / 2, (best[1] + trial[1]) / 2, (best[2] + trial[2]) / 2
        if settled or step >= steps:
            if proved <= estimate + tolerance:
                break
            trial, settled = best, True
        if proved <= low:
            break
        level = min(estimate + tolerance / 4, high)
    guess[0], guess[1], guess[2] = best[0] / unit, best[1] / unit, best[2] / unit
    guess[3] = estimate
    if not 1e-40 < guess[0] < 1e100:
        initial_multipliers(moves, low, high, guess)
    return max(proved, low), step


@helper
def _dual_value(
    moves: Moves,
    seen: int,
    candidates: WeightedValues,
    multipliers: tuple[float, float, float],
    level: float,
    size: float,
) -> tuple[float, float, float, float, float]:
    """Evaluate the dual function: each token takes its best response to the multipliers.

    Returns the value, and the mean weight, cost and two shifts of those responses.

    `size` is above the mean of each token's largest ``weight · |value - level|``.
    """
    costs, shifts, origins, box = moves.costs, moves.shifts, moves.origins, moves.box
    (lam, nu_x, nu_y), (values, light, heavy, _) = multipliers, candidates
    shared = origins.shape[1] > 0
    for corner in range(len(costs)):
        for cell in range(moves.starts[1 if shared else seen]):
            excess = values[corner, cell] - level
            own_gain = max(excess * heavy[corner, cell], excess * light[corner, cell])
            own_gain -= nu_x * shifts[0, corner, cell] + nu_y * shifts[1, corner, cell]
            moves.worths[corner, cell] = own_gain - lam * costs[corner, cell]
    size += 5 * lam * moves.extent**2 + 2 * (abs(nu_x) + abs(nu_y)) * moves.extent
    if shared:
        _choose_shared(moves, lam, size)
    else:
        _choose_own(moves, seen)
    gain = total = cost = first = second = unseen = 0.0
    for token in range(seen):
        corner, cell = divmod(moves.keys[token] & _INDEX, costs.shape[1])
        mass, excess = moves.masses[token], values[corner, cell] - level
        weight = mass * (heavy[corner, cell] if excess > 0 else light[corner, cell])
        gain, total = gain + weight * excess, total + weight
        x, y = (origins[0, token], origins[1, token]) if shared else (0.0, 0.0)
        u, v = shifts[0, corner, cell], shifts[1, corner, cell]
        cost += mass * (costs[corner, cell] + x * (x - 2 * u) + y * (y - 2 * v))
        first, second = first + mass * (u - x), second + mass * (v - y)
    for token in range(seen, len(moves.masses)):
        unseen += moves.masses[token]
    # A token that adds nothing to the mean goes wherever the multipliers reward it most.
    free, freer = -nu_x / (2 * lam), -nu_y / (2 * lam)
    idle = unseen * (free**2 + freer**2)
    cost, first, second = cost + idle, first + unseen * free, second + unseen * freer
    gain += lam * (moves.budget - cost) - nu_x * first - nu_y * second
    gain += max(nu_x * box[0, 0], nu_x * box[1, 0]) + max(nu_y * box[0, 1], nu_y * box[1, 1])
    gain += _ROUNDING * lam * (moves.budget + idle)
    return gain + (_SINGLE_ROUNDING if shared else _ROUNDING) * size, total, cost, first, second


@helper
def _sort_key(gain: float, index: int) -> int:
    """Return an integer that sorts as `gain` does. Its maximum vectorizes, and holds the index."""
    bits = np.float64(gain).view(np.int64)
    return int((bits ^ (bits >> 63 & _MAGNITUDE)) & ~_INDEX | index)


@helper
def _choose_own(moves: Moves, seen: int) -> None:
    """Write to ``moves.keys`` each token's best response among its own places, as a sort key."""
    starts, worths, keys = moves.starts, moves.worths, moves.keys[len(moves.masses) :]
    for cell in range(starts[seen]):
        keys[cell] = _sort_key(worths[0, cell], cell)
    for corner in range(1, len(worths)):
        for cell in range(starts[seen]):
            keys[cell] = max(keys[cell], _sort_key(worths[corner, cell], corner * len(keys) + cell))
    for token in range(seen):
        own = keys[starts[token] : starts[token + 1]]
        best = own[0]
        for cell in range(len(own)):
            best = max(best, own[cell])
        moves.keys[token] = best


@helper
def _choose_shared(moves: Moves, lam: float, size: float) -> None:
    """Write to ``moves.keys`` each token's best response in the shared list, found in float32.

    No gain is larger than `size`. They are scaled and raised until any two that differ do so by
    more than an index, so that a comparison takes only a maximum and a minimum.
    """
    (corners, cells), tokens, table = moves.worths.shape, len(moves.masses), moves.singles
    scale = _RAISED / 2 / size
    for corner in range(corners):
        own = table[:, corner * cells :]
        for cell in range(cells):
            own[0, cell] = _RAISED + scale * moves.worths[corner, cell]
            own[1, cell] = moves.shifts[0, corner, cell] / moves.extent
            own[2, cell] = moves.shifts[1, corner, cell] / moves.extent
    scale *= 2 * lam * moves.extent
    for token in range(tokens):
        table[3, token] = scale * moves.origins[0, token]
        table[4, token] = scale * moves.origins[1, token]
    for token in range(0, tokens, WIDTH):
        x, y = load(table, 3, token), load(table, 4, token)
        best, chosen, index = lanes.full(0.0), lanes.full(0.0), lanes.full(0.0)
        for place in range(corners * cells):
            own_gain = table[0, place] + x * table[1, place] + y * table[2, place]
            chosen = lanes.maximum(chosen, lanes.minimum(index, own_gain - best))
            best, index = lanes.maximum(best, own_gain), index + 1.0
        store(table, 3, token, chosen)
    for token in range(tokens):
        moves.keys[token] = int(table[3, token])


@helper
def _better_multipliers(
    moves: Moves, multipliers: tuple[float, float, float], cost: float, first: float, second: float
) -> tuple[tuple[float, float, float], float]:
    """Return the best multipliers if gains were linear in the shift, and the fall of the bound.

    A token whose gain has the slope ``g`` then shifts by ``(g - ν) / 2λ``, for the multipliers
    ``ν`` of the shift and ``λ`` of the cost. So the means from `_dual_value` give the mean and the
    variance of ``g``.
    """
    (lam, nu_x, nu_y), box = multipliers, moves.box
    pull, draw = nu_x + 2 * lam * first, nu_y + 2 * lam * second
    variance = lam**2 * max(cost - first**2 - second**2, 0.0)
    new, stride, x, y = lam, _STRIDE, 0.0, 0.0
    for turn in range(8):
        x = min(max(pull / (2 * new), box[0, 0]), box[1, 0])
        y = min(max(draw / (2 * new), box[0, 1]), box[1, 1])
        if turn < 7:
            stride = math.sqrt(stride)
            new = new * stride if x * x + y * y + variance / new**2 > moves.budget else new / stride
    before = lam * (moves.budget + first**2 + second**2) + variance / lam
    before += max(nu_x * box[0, 0], nu_x * box[1, 0]) + max(nu_y * box[0, 1], nu_y * box[1, 1])
    after = new * (moves.budget - x * x - y * y) + variance / new + pull * x + draw * y
    return (new, pull - 2 * new * x, draw - 2 * new * y), before - after
