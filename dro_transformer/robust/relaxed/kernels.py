"""Cutting the reach of a sample's tokens into cells, compiled.

A shell holds the moves whose root-mean-square length lies in a range, and whose mean shift lies in
a box. Each token's cells are finest where that shift would take it. Where the tokens' reaches
overlap, one even mesh for all of them is quicker.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer._support.compiler import WIDTH, helper, inner, kernel
from dro_transformer.layers import TIE_NUDGE
from dro_transformer.layers.reach import (
    MOST_PLACES,
    SHIFTS,
    Effort,
    Forms,
    Moves,
    Offers,
    Stack,
    first_guess,
    greatest_mean,
    reach,
)

# A shell is a row: the least and the greatest length, then the low and the high corner of the box.
NEAR, FAR, LOW, HIGH, COLUMNS = 0, 1, 2, 2 + SHIFTS, 2 + 2 * SHIFTS

_MIDDLE, _HALF, _TOUCH, _CENTRE, _SLOPE, _RADIUS = range(6)  # what is kept of a cell's side
_SHARING = 40  # sweeps over one cell that take as long as all else that is done with it


class Rules(NamedTuple):
    """What may move, and what counts."""

    masses: Floats  # of the tokens, in distances between inputs
    shares: Floats  # of the tokens, in the loss and in distances between targets
    scored: Bools
    movable: Ints  # coordinates. The first `axes` are cut into cells, and the rest move for free.
    axes: int
    on_grid: bool
    target_prices: Floats  # of a squared move of the target; infinity keeps it fixed


@helper
def _blur(stack: Stack) -> float:
    """Return a length above any error in a coordinate, which includes the nudge for ties."""
    widest = 0.0
    for c in range(len(stack.low)):
        widest = max(widest, stack.high[c] - stack.low[c])
    return float(1e-14 * stack.far + 1e-8 * widest)


@inner
def least_length(stack: Stack, rules: Rules, x: Floats, shell: Floats) -> float:
    """Bound from below the length of a move with its mean shift in the box, given the walls.

    For any ``τ``, ``mean(move²) ≥ 2 τ shift + mean(min(move² - 2 τ move))``.
    """
    total = 0.0
    for axis in range(min(rules.axes, SHIFTS)):
        c, best = rules.movable[axis], 0.0
        shift = pull = min(max(0.0, shell[LOW + axis]), shell[HIGH + axis])
        for _ in range(8):
            mean = square = free = 0.0
            for token in range(len(x)):
                move = min(max(pull, stack.low[c] - x[token, c]), stack.high[c] - x[token, c])
                mass = rules.masses[token]
                mean, square = mean + mass * move, square + mass * move**2
                free += mass * (move == pull)
            best = max(best, square + 2 * pull * (shift - mean) - 2 * abs(pull) * _blur(stack))
            pull += (shift - mean) / max(free, 1e-3)
        total += best
    return max(math.sqrt(total) - _blur(stack), 0.0)


@kernel
def cut(stack: Stack, rules: Rules, x: Floats, shell: Floats, cuts: int) -> tuple[Forms, Moves]:
    """Cut each token's reach about `cuts` times along each axis. An empty shell has no cells."""
    (tokens, dim), axes, masses, blur = x.shape, rules.axes, rules.masses, _blur(stack)
    length, box, aim = shell[FAR] + dim * blur, np.empty((2, SHIFTS)), np.empty(max(axes, SHIFTS))
    room = length**2  # bounds the mean squared distance from the tokens, once shifted by `aim`
    for axis in range(len(aim)):
        aim[axis] = 0.0
        if axis < SHIFTS:
            low, high = shell[LOW + axis] - blur, shell[HIGH + axis] + blur
            box[0, axis], box[1, axis], aim[axis] = low, high, (low + high) / 2
            room += aim[axis] ** 2 - 2 * min(low * aim[axis], high * aim[axis])
    room = max(room, 0.0) + blur * length
    scale, ends = math.sqrt(min(room, length**2)), np.empty((tokens + 1, axes, 2))
    lists, pieces, points, extent = _plan(stack, rules, x, length, aim, room, cuts, ends)

    sides, counts = np.empty((lists, axes, 3 * pieces + 2, 6)), np.empty((lists, axes), np.int64)
    most, shared = 0, lists < tokens
    for token in range(lists):
        cells = 1
        for axis in range(axes):
            c, row = rules.movable[axis], tokens if shared else token
            low, high = ends[row, axis, 0], ends[row, axis, 1]
            goal = (low + high) / 2 if shared else x[token, c] + aim[axis]
            focus = 100 * (high - low) + blur if shared else scale
            counts[token, axis] = _cut_side(
                stack, c, rules.on_grid, points, low, high, goal, focus, pieces, sides[token, axis]
            )
            cells *= counts[token, axis]
        most += cells
    starts, chosen = np.empty(lists + 1, np.int64), np.empty((most, axes), np.int64)
    cells = _choose(rules, x, length, aim, room, sides, counts, starts, chosen)

    free = 0 if points else axes
    forms = Forms(np.empty((dim, cells)), np.empty((dim, free, cells)), np.empty((dim, cells)))
    moves = Moves(
        starts,
        np.empty((SHIFTS, tokens if shared else 0)),
        np.empty((1 << free, free)),
        np.empty((1 << free, cells)),
        np.empty((SHIFTS, 1 << free, cells)),
        masses,
        box,
        length**2,
        extent,
        np.empty((1 << free, cells)),
        np.empty(cells + tokens, np.int64),
        np.zeros((5, ((cells << free) + tokens + WIDTH) * shared), np.float32),
    )
    if cells:
        _fill(stack, rules, x, length, sides, chosen, forms, moves)
    return forms, moves


@helper
def _plan(
    stack: Stack,
    rules: Rules,
    x: Floats,
    length: float,
    aim: Floats,
    room: float,
    cuts: int,
    ends: Floats,
) -> tuple[int, int, bool, float]:
    """Write each token's reach, and last that of all. Choose how to cut them.

    Returns the number of lists, the pieces of a side, whether cells are single grid points, and the
    `extent` of the moves.
    """
    tokens, alike = len(x), rules.axes == len(rules.movable) <= SHIFTS and not stack.causal
    for c in range(x.shape[1]):
        movable = False
        for other in rules.movable:
            movable |= other == c
        for token in range(tokens):
            alike &= movable or x[token, c] == x[0, c]
    own_levels = all_levels = own_extent = all_extent = pieces = 0.0
    for axis in range(rules.axes):
        c, least, most, farthest = rules.movable[axis], np.inf, -np.inf, 0.0
        for token in range(tokens):
            far, wide = (
                length / math.sqrt(rules.masses[token]),
                math.sqrt(room / rules.masses[token]),
            )
            own, goal = x[token, c], x[token, c] + aim[axis]
            low = ends[token, axis, 0] = max(stack.low[c], own - far, goal - wide)
            high = ends[token, axis, 1] = min(stack.high[c], own + far, goal + wide)
            least, most = min(least, low), max(most, high)
            farthest = max(farthest, own - low, high - own)
            own_levels = max(own_levels, (high - low) / stack.step[c] + 1)
        ends[tokens, axis, 0], ends[tokens, axis, 1] = least, most
        all_levels = max(all_levels, (most - least) / stack.step[c] + 1)
        own_extent += (farthest + stack.step[c]) ** 2
        all_extent += (stack.high[c] - stack.low[c]) ** 2
        pieces = max(pieces, cuts * max((most - least) / math.sqrt(min(room, length**2)) / 4, 1.0))

    # Rounding blurs a cell of several levels, so single points are worth more than their number.
    own_points = rules.on_grid and own_levels <= 3 * cuts
    all_points = rules.on_grid and all_levels <= 4 * pieces
    own_work = (own_levels if own_points else 2 * cuts) ** rules.axes * tokens * _SHARING
    all_work = (all_levels if all_points else 2 * pieces) ** rules.axes * (_SHARING + 2 * tokens)
    if alike and all_work < own_work:
        pieces = max(pieces, all_levels / 3) if all_points else pieces
        return 1, math.ceil(pieces), all_points, math.sqrt(all_extent) + _blur(stack)
    return tokens, cuts, own_points, math.sqrt(own_extent) + _blur(stack)


@helper
def _cut_side(
    stack: Stack,
    c: int,
    on_grid: bool,
    points: bool,
    low: float,
    high: float,
    goal: float,
    scale: float,
    cuts: int,
    sides: Floats,
) -> int:
    """Cut [low, high] into pieces that widen beyond `scale` from `goal`, and return their number.

    Each is kept as its middle and half-width, the point at which its cost is made linear, and the
    form of the coordinate that the first layer sees.
    """
    if low > high:
        return 0
    start, stop = math.asinh((low - goal) / scale), math.asinh((high - goal) / scale)
    floor, step, blur, count, left = stack.low[c], stack.step[c], _blur(stack), 0, low
    slack = 0.0 if on_grid else step / 2 + blur  # how far from a level its inputs may lie
    first = math.ceil((low - slack - floor) / step - 1e-6)
    last = math.floor((high + slack - floor) / step + 1e-6)
    if stack.quantized:
        first, last = max(first, 0), min(last, round((stack.high[c] - floor) / step))
    singly = stack.quantized and (points or last - first < 1.4 * cuts)
    pieces = last - first + 1 if singly else cuts
    for piece in range(1, pieces + 1):
        right = min(goal + scale * math.sinh(start + (stop - start) * piece / pieces), high)
        right, side = high if piece == pieces else right, sides[count]
        if stack.quantized:
            end = last if piece == pieces else min(math.floor((right - floor) / step), last)
            end = first if singly else end
            if end < first:
                continue
            left, right = floor + first * step, floor + end * step
            single, first = end == first, end + 1
            side[_CENTRE] = left
            if not on_grid:
                left, right = max(left - slack, low), min(right + slack, high)
        side[_MIDDLE], side[_HALF] = (left + right) / 2, abs(right - left) / 2
        if stack.quantized and single:
            side[_TOUCH], side[_SLOPE], side[_RADIUS] = min(max(goal, left), right), 0.0, 0.0
        else:
            side[_TOUCH] = side[_CENTRE] = side[_MIDDLE]
            side[_SLOPE], side[_RADIUS] = side[_HALF], slack * stack.quantized
        count, left = count + 1, right
    return count


@helper
def _choose(
    rules: Rules,
    x: Floats,
    length: float,
    aim: Floats,
    room: float,
    sides: Floats,
    counts: Ints,
    starts: Ints,
    chosen: Ints,
) -> int:
    """List the sides of the cells within reach. Return their number, or 0 if a token has none."""
    cells = starts[0] = 0
    for token in range(len(sides)):
        total = 1
        for axis in range(rules.axes):
            total *= counts[token, axis]
        for index in range(total):
            rest, from_own, from_aim = np.uint32(index), 0.0, 0.0
            for axis in range(rules.axes):
                rest, side = divmod(rest, np.uint32(counts[token, axis]))
                move = sides[token, axis, side, _MIDDLE] - x[token, rules.movable[axis]]
                half, chosen[cells, axis] = sides[token, axis, side, _HALF], side
                from_own += rules.masses[token] * max(abs(move) - half, 0.0) ** 2
                from_aim += rules.masses[token] * max(abs(move - aim[axis]) - half, 0.0) ** 2
            cells += len(sides) < len(x) or (from_own <= length**2 and from_aim <= room)
        if cells == starts[token]:
            return 0
        starts[token + 1] = cells
    return cells


@helper
def _fill(
    stack: Stack,
    rules: Rules,
    x: Floats,
    length: float,
    sides: Floats,
    chosen: Ints,
    forms: Forms,
    moves: Moves,
) -> None:
    """Write each cell's form, and its corners' shifts and costs. The cost is a tangent plane."""
    (corners, free), shared = moves.signs.shape, len(sides) < len(x)
    for corner in range(corners):
        for axis in range(free):
            moves.signs[corner, axis] = 2 * (corner >> axis & 1) - 1
    for axis in range(SHIFTS):
        c = rules.movable[axis] if axis < rules.axes else -1
        for token in range(moves.origins.shape[1]):
            moves.origins[axis, token] = 0.0 if c < 0 else x[token, c] - x[0, c]
    for token in range(len(sides)):
        far = length / math.sqrt(rules.masses[token])
        for c in range(x.shape[1]):
            reach = 0.0
            for other in rules.movable:
                reach += far * (other == c)
            low, high = _seen(stack, c, x[token, c] - reach), _seen(stack, c, x[token, c] + reach)
            for cell in range(moves.starts[token], moves.starts[token + 1]):
                forms.centre[c, cell], forms.radius[c, cell] = (low + high) / 2, (high - low) / 2
                for axis in range(free):
                    forms.slopes[c, axis, cell] = 0.0
        for cell in range(moves.starts[token], moves.starts[token + 1]):
            for corner in range(corners):
                moves.costs[corner, cell] = 0.0
                for axis in range(SHIFTS):
                    moves.shifts[axis, corner, cell] = 0.0
            for axis in range(rules.axes):
                c, side = rules.movable[axis], sides[token, axis, chosen[cell, axis]]
                forms.centre[c, cell], forms.radius[c, cell] = side[_CENTRE], side[_RADIUS]
                if free:
                    forms.slopes[c, axis, cell] = side[_SLOPE]
                touch = side[_MIDDLE if shared else _TOUCH] - x[token, c]
                for corner in range(corners):
                    move = side[_MIDDLE] - x[token, c]
                    move += moves.signs[corner, axis] * side[_HALF] if free else 0.0
                    moves.costs[corner, cell] += touch * (2 * move - touch)
                    if axis < SHIFTS:
                        moves.shifts[axis, corner, cell] = move


@helper
def _seen(stack: Stack, c: int, value: float) -> float:
    """Return a coordinate of an input as the first layer sees it."""
    low, value = stack.low[c], min(max(value, stack.low[c]), stack.high[c])
    level = math.floor((value - low) / stack.step[c] + 0.5 + TIE_NUDGE)
    return float(low + level * stack.step[c]) if stack.quantized else value


_STEPS = 12
_OPERATIONS = 15  # of the kernels, in one unit of `Run.work`
_PYTHON_WORK = 2e5  # spent on a shell outside its kernels


def bound_shells(
    stack: Stack,
    rules: Rules,
    x: Floats,
    y: Floats,
    shells: Floats,
    cuts: Ints,
    efforts: Sequence[Effort],
) -> tuple[Floats, Floats, float]:
    """Bound ``loss - price · squared move of the target`` on each shell.

    Shell ``k`` is around the sample ``x[k], y[k]``, and cuts a token's reach `cuts[k]` times along
    each axis. Returns the shells, with each least length raised to what the shift costs; a bound
    for each shell and price, which is -inf if the shell is empty; and the work.
    """
    x, y, shells = (np.array(given, order="C") for given in (x, y, shells))
    work, heights = 0.0, np.full((len(shells), len(rules.target_prices)), -np.inf)
    for k, shell in enumerate(shells):
        shell[NEAR] = max(shell[NEAR], least_length(stack, rules, x[k], shell))
        if shell[NEAR] > shell[FAR]:
            continue
        forms, moves = cut(stack, rules, x[k], shell, cuts[k])
        if moves.costs.size * (moves.origins.shape[1] or 1) > MOST_PLACES:
            heights[k] = np.inf
        elif moves.costs.size:
            work += _PYTHON_WORK + reach(stack, forms, moves, rules.scored, efforts[k])
            moves = _unshared(moves) if moves.origins.size else moves
            ones = np.ones_like(moves.costs)
            offers = Offers(np.empty_like(ones), ones, ones, np.array([1.0, 1.0, 1.0, 0.0]))
            work += _bound_loss(stack, rules, forms, moves, y[k], offers, np.empty(4), heights[k])
    return shells, heights, work / _OPERATIONS


@kernel
def _unshared(moves: Moves) -> Moves:
    """Give each token its own copy of a shared list: the loss differs from token to token."""
    (corners, cells), tokens = moves.costs.shape, len(moves.masses)
    costs, shifts = np.empty((corners, tokens * cells)), np.empty((SHIFTS, corners, tokens * cells))
    starts = np.zeros(tokens + 1, np.int64)
    for token in range(tokens):
        x, y, start = moves.origins[0, token], moves.origins[1, token], token * cells
        starts[token + 1] = start + cells
        for corner in range(corners):
            own = costs[corner, start:], shifts[0, corner, start:], shifts[1, corner, start:]
            for cell in range(cells):
                u, v = moves.shifts[0, corner, cell], moves.shifts[1, corner, cell]
                own[0][cell] = moves.costs[corner, cell] + x * (x - 2 * u) + y * (y - 2 * v)
                own[1][cell], own[2][cell] = u - x, v - y
    return Moves(
        starts,
        np.empty((SHIFTS, 0)),
        moves.signs,
        costs,
        shifts,
        moves.masses,
        moves.box,
        moves.budget,
        moves.extent,
        np.empty((corners, tokens * cells)),
        np.empty(tokens * (cells + 1), np.int64),
        moves.singles,
    )


@inner
def _bound_loss(
    stack: Stack,
    rules: Rules,
    forms: Forms,
    moves: Moves,
    y: Floats,
    offers: Offers,
    guess: Floats,
    heights: Floats,
) -> float:
    """Bound the priced loss from the outputs' forms. It is convex in them, so corners suffice."""
    work, steps = 0.0, max(_STEPS, 0)  # a literal would compile `greatest_mean` again
    for column, price in enumerate(rules.target_prices):
        low, high = _losses(stack, rules, forms, moves, y, price, offers.values)
        if column == 0:
            first_guess(moves, low, high, guess)
        tolerance = 2e-4 * (high - low)
        bound, sweeps = greatest_mean(moves, len(y), offers, low, high, guess, tolerance, steps)
        heights[column] = bound * (1 + 1e-12)
        work += (1.5 * sweeps + 2 * len(stack.low)) * moves.costs.size
    return work


@helper
def _losses(
    stack: Stack, rules: Rules, forms: Forms, moves: Moves, y: Floats, price: float, out: Floats
) -> tuple[float, float]:
    """Write the greatest priced loss at each place, and return the least and the most of all."""
    least, most, shared = np.inf, 0.0, forms.centre.shape[1] < out.shape[1]
    for token in range(len(y)):
        share, start = rules.shares[token] / rules.masses[token], moves.starts[token]
        first, count = 0 if shared else start, moves.starts[token + 1] - start
        for corner in range(len(out)):
            total, errors = out[corner, start : start + count], moves.worths[0, :count]
            for cell in range(count):
                total[cell] = 0.0
            for c in range(y.shape[1] if share else 0):
                if not rules.scored[c]:
                    continue
                centre, radius, target = (
                    forms.centre[c, first:],
                    forms.radius[c, first:],
                    y[token, c],
                )
                for cell in range(count):
                    errors[cell] = centre[cell] - target
                for axis in range(moves.signs.shape[1]):
                    sign, slopes = moves.signs[corner, axis], forms.slopes[c, axis, first:]
                    for cell in range(count):
                        errors[cell] += sign * slopes[cell]
                below, above, blur = (
                    target - stack.low[c],
                    stack.high[c] - target,
                    1e-14 * stack.far,
                )
                for cell in range(count):
                    total[cell] += share * max(
                        _fleeing(radius[cell] + blur + errors[cell], below + blur, price),
                        _fleeing(radius[cell] + blur - errors[cell], above + blur, price),
                    )
            for cell in range(count):
                least, most = min(least, total[cell]), max(most, total[cell])
    return least, most


@helper
def _fleeing(error: float, room: float, price: float) -> float:
    """Return the most that ``(error + s)² - price s²`` can be, from 0, for ``s`` up to `room`."""
    if price == np.inf:
        return max(error, 0.0) ** 2
    move = min(max(error, 0.0) / (price - 1), room) if price > 1 else room
    return max(max(error + move, 0.0) ** 2 - price * move**2, max(error, 0.0) ** 2)
