"""An upper bound on one sample's loss over one subdomain of its moves, compiled.

A subdomain holds the moves whose root-mean-square length lies in a range, and whose mean shift lies
in a box. Each token's range is cut into cells, finest where that shift would take it. Where the
tokens' ranges overlap, one even mesh for all of them is quicker. Bound propagation takes the cells
through the layers, and a Lagrangian bound on a mean over tokens gives the loss.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer._support.compiler import WIDTH, helper, inner, kernel
from dro_transformer.layers import TIE_NUDGE
from dro_transformer.layers.compiled import (
    MOST_PLACES,
    SHIFTS,
    AffineForms,
    Effort,
    ExactLayers,
    Moves,
    WeightedValues,
    bound_weighted_mean,
    initial_multipliers,
    propagate_bounds,
)

# A subdomain is a row: the least and the greatest length, then its box's low and high corner.
NEAR, FAR, LOW, HIGH, COLUMNS = 0, 1, 2, 2 + SHIFTS, 2 + 2 * SHIFTS

_MIDDLE, _HALF, _TOUCH, _CENTRE, _SLOPE, _RADIUS = range(6)  # what is kept of a cell's side
_SHARING = 40  # sweeps over one cell that take as long as all else that is done with it


class MoveRules(NamedTuple):
    """Which coordinates may move, and the weights of tokens in distances and in the loss."""

    masses: Floats  # of the tokens, in distances between inputs
    shares: Floats  # of the tokens, in the loss and in distances between targets
    scored: Bools
    movable: Ints  # coordinates. The first `axes` are cut into cells, and the rest move for free.
    axes: int
    on_grid: bool
    target_multipliers: Floats  # of a squared move of the target; infinity keeps it fixed


@helper
def _round_off(model: ExactLayers) -> float:
    """Return a length above any floating-point error in a coordinate, and the nudge for ties."""
    widest = 0.0
    for c in range(len(model.low)):
        widest = max(widest, model.high[c] - model.low[c])
    return float(1e-14 * model.far + 1e-8 * widest)


@inner
def least_length(model: ExactLayers, rules: MoveRules, x: Floats, subdomain: Floats) -> float:
    """Bound from below the length of any move of `x` in a subdomain that stays in the box.

    For any ``τ``, ``mean(move²) ≥ 2 τ shift + mean(min(move² - 2 τ move))``.
    """
    total = 0.0
    for axis in range(min(rules.axes, SHIFTS)):
        c, best = rules.movable[axis], 0.0
        shift = tau = min(max(0.0, subdomain[LOW + axis]), subdomain[HIGH + axis])
        for _ in range(8):
            mean = square = free = 0.0
            for token in range(len(x)):
                move = min(max(tau, model.low[c] - x[token, c]), model.high[c] - x[token, c])
                mass = rules.masses[token]
                mean, square = mean + mass * move, square + mass * move**2
                free += mass * (move == tau)
            best = max(best, square + 2 * tau * (shift - mean) - 2 * abs(tau) * _round_off(model))
            tau += (shift - mean) / max(free, 1e-3)
        total += best
    return max(math.sqrt(total) - _round_off(model), 0.0)


@kernel
def cut(
    model: ExactLayers, rules: MoveRules, x: Floats, subdomain: Floats, cuts: int
) -> tuple[AffineForms, Moves]:
    """Cut each token's range in a subdomain into cells, about `cuts` along each axis.

    Return the cells as affine forms, and the moves to their corners. An empty subdomain has no
    cells.
    """
    (tokens, dim), axes, masses, blur = x.shape, rules.axes, rules.masses, _round_off(model)
    length, box, aim = (
        subdomain[FAR] + dim * blur,
        np.empty((2, SHIFTS)),
        np.empty(max(axes, SHIFTS)),
    )
    room = length**2  # bounds the mean squared distance from the tokens, once shifted by `aim`
    for axis in range(len(aim)):
        aim[axis] = 0.0
        if axis < SHIFTS:
            low, high = subdomain[LOW + axis] - blur, subdomain[HIGH + axis] + blur
            box[0, axis], box[1, axis], aim[axis] = low, high, (low + high) / 2
            room += aim[axis] ** 2 - 2 * min(low * aim[axis], high * aim[axis])
    room = max(room, 0.0) + blur * length
    scale, ends = math.sqrt(min(room, length**2)), np.empty((tokens + 1, axes, 2))
    lists, pieces, points, extent = _choose_mesh(model, rules, x, length, aim, room, cuts, ends)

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
                model, c, rules.on_grid, points, low, high, goal, focus, pieces, sides[token, axis]
            )
            cells *= counts[token, axis]
        most += cells
    starts, chosen = np.empty(lists + 1, np.int64), np.empty((most, axes), np.int64)
    cells = _select_cells(rules, x, length, aim, room, sides, counts, starts, chosen)

    free = 0 if points else axes
    forms = AffineForms(
        np.empty((dim, cells)), np.empty((dim, free, cells)), np.empty((dim, cells))
    )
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
        _write_forms(model, rules, x, length, sides, chosen, forms, moves)
    return forms, moves


@helper
def _choose_mesh(
    model: ExactLayers,
    rules: MoveRules,
    x: Floats,
    length: float,
    aim: Floats,
    room: float,
    cuts: int,
    ends: Floats,
) -> tuple[int, int, bool, float]:
    """Write to `ends` each token's range and, last, their union. Choose the cheaper mesh.

    Return the number of meshes, which is 1 if all tokens share one, the pieces along an axis,
    whether cells are single grid points, and a bound on the length of one token's move.
    """
    tokens, alike = len(x), rules.axes == len(rules.movable) <= SHIFTS and not model.positional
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
            low = ends[token, axis, 0] = max(model.low[c], own - far, goal - wide)
            high = ends[token, axis, 1] = min(model.high[c], own + far, goal + wide)
            least, most = min(least, low), max(most, high)
            farthest = max(farthest, own - low, high - own)
            own_levels = max(own_levels, (high - low) / model.step[c] + 1)
        ends[tokens, axis, 0], ends[tokens, axis, 1] = least, most
        all_levels = max(all_levels, (most - least) / model.step[c] + 1)
        own_extent += (farthest + model.step[c]) ** 2
        all_extent += (model.high[c] - model.low[c]) ** 2
        pieces = max(pieces, cuts * max((most - least) / math.sqrt(min(room, length**2)) / 4, 1.0))

    # Rounding blurs a cell of several levels, so single points are worth more than their number.
    own_points = rules.on_grid and own_levels <= 3 * cuts
    all_points = rules.on_grid and all_levels <= 4 * pieces
    own_work = (own_levels if own_points else 2 * cuts) ** rules.axes * tokens * _SHARING
    all_work = (all_levels if all_points else 2 * pieces) ** rules.axes * (_SHARING + 2 * tokens)
    if alike and all_work < own_work:
        pieces = max(pieces, all_levels / 3) if all_points else pieces
        return 1, math.ceil(pieces), all_points, math.sqrt(all_extent) + _round_off(model)
    return tokens, cuts, own_points, math.sqrt(own_extent) + _round_off(model)


@helper
def _cut_side(
    model: ExactLayers,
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
    floor, step, blur, count, left = model.low[c], model.step[c], _round_off(model), 0, low
    slack = 0.0 if on_grid else step / 2 + blur  # how far from a level its inputs may lie
    first = math.ceil((low - slack - floor) / step - 1e-6)
    last = math.floor((high + slack - floor) / step + 1e-6)
    if model.quantized:
        first, last = max(first, 0), min(last, round((model.high[c] - floor) / step))
    singly = model.quantized and (points or last - first < 1.4 * cuts)
    pieces = last - first + 1 if singly else cuts
    for piece in range(1, pieces + 1):
        right = min(goal + scale * math.sinh(start + (stop - start) * piece / pieces), high)
        right, side = high if piece == pieces else right, sides[count]
        if model.quantized:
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
        if model.quantized and single:
            side[_TOUCH], side[_SLOPE], side[_RADIUS] = min(max(goal, left), right), 0.0, 0.0
        else:
            side[_TOUCH] = side[_CENTRE] = side[_MIDDLE]
            side[_SLOPE], side[_RADIUS] = side[_HALF], slack * model.quantized
        count, left = count + 1, right
    return count


@helper
def _select_cells(
    rules: MoveRules,
    x: Floats,
    length: float,
    aim: Floats,
    room: float,
    sides: Floats,
    counts: Ints,
    starts: Ints,
    chosen: Ints,
) -> int:
    """List in `chosen` the cells that each token can get to, by their pieces along each axis.

    Return their number, or 0 if some token has none.
    """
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
def _write_forms(
    model: ExactLayers,
    rules: MoveRules,
    x: Floats,
    length: float,
    sides: Floats,
    chosen: Ints,
    forms: AffineForms,
    moves: Moves,
) -> None:
    """Write each cell's affine form, and the shift and the cost of a move to each corner.

    The cost is bounded from below by a tangent plane.
    """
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
            span = 0.0
            for other in rules.movable:
                span += far * (other == c)
            low, high = (
                _as_rounded(model, c, x[token, c] - span),
                _as_rounded(model, c, x[token, c] + span),
            )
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
def _as_rounded(model: ExactLayers, c: int, value: float) -> float:
    """Return coordinate `c` of an input after clipping and, if quantized, rounding."""
    low, value = model.low[c], min(max(value, model.low[c]), model.high[c])
    level = math.floor((value - low) / model.step[c] + 0.5 + TIE_NUDGE)
    return float(low + level * model.step[c]) if model.quantized else value


_STEPS = 12
_OPERATIONS = 15  # of the kernels, in one unit of `Budget.work`
_PYTHON_WORK = 2e5  # spent on a subdomain outside its kernels


def bound_subdomains(
    model: ExactLayers,
    rules: MoveRules,
    x: Floats,
    y: Floats,
    subdomains: Floats,
    cuts: Ints,
    efforts: Sequence[Effort],
) -> tuple[Floats, Floats, float]:
    """Bound ``loss - multiplier · squared move of the target`` on each subdomain.

    Subdomain ``k`` is around the sample ``x[k], y[k]``, and cuts a token's range `cuts[k]` times
    along each axis. Return the subdomains, with each least length raised to what the shift costs;
    a bound for each subdomain and multiplier, which is -inf if it is empty; and the work.
    """
    x, y, subdomains = (np.array(given, order="C") for given in (x, y, subdomains))
    work, heights = 0.0, np.full((len(subdomains), len(rules.target_multipliers)), -np.inf)
    for k, subdomain in enumerate(subdomains):
        subdomain[NEAR] = max(subdomain[NEAR], least_length(model, rules, x[k], subdomain))
        if subdomain[NEAR] > subdomain[FAR]:
            continue
        forms, moves = cut(model, rules, x[k], subdomain, cuts[k])
        if moves.costs.size * (moves.origins.shape[1] or 1) > MOST_PLACES:
            heights[k] = np.inf
        elif moves.costs.size:
            work += _PYTHON_WORK + propagate_bounds(model, forms, moves, rules.scored, efforts[k])
            moves = _unshared(moves) if moves.origins.size else moves
            ones = np.ones_like(moves.costs)
            values = WeightedValues(np.empty_like(ones), ones, ones, np.array([1.0, 1.0, 1.0, 0.0]))
            work += _bound_loss(model, rules, forms, moves, y[k], values, np.empty(4), heights[k])
    return subdomains, heights, work / _OPERATIONS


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
    model: ExactLayers,
    rules: MoveRules,
    forms: AffineForms,
    moves: Moves,
    y: Floats,
    values: WeightedValues,
    guess: Floats,
    heights: Floats,
) -> float:
    """Write to `heights` a bound on ``loss - multiplier · squared move of the target``.

    There is one for each multiplier. That function is convex in the outputs, so the corners of
    their forms suffice. Return the work.
    """
    work, steps = 0.0, max(_STEPS, 0)  # a literal would compile `bound_weighted_mean` again
    for column, multiplier in enumerate(rules.target_multipliers):
        low, high = _cell_losses(model, rules, forms, moves, y, multiplier, values.values)
        if column == 0:
            initial_multipliers(moves, low, high, guess)
        tolerance = 2e-4 * (high - low)
        bound, sweeps = bound_weighted_mean(
            moves, len(y), values, low, high, guess, tolerance, steps
        )
        heights[column] = bound * (1 + 1e-12)
        work += (1.5 * sweeps + 2 * len(model.low)) * moves.costs.size
    return work


@helper
def _cell_losses(
    model: ExactLayers,
    rules: MoveRules,
    forms: AffineForms,
    moves: Moves,
    y: Floats,
    multiplier: float,
    out: Floats,
) -> tuple[float, float]:
    """Write each token's greatest penalized loss at each corner. Return their range."""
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
                    max(target - model.low[c], 0.0),
                    max(model.high[c] - target, 0.0),
                    1e-14 * model.far,
                )
                for cell in range(count):
                    total[cell] += share * max(
                        _best_response(
                            radius[cell] + blur + errors[cell], below + blur, multiplier
                        ),
                        _best_response(
                            radius[cell] + blur - errors[cell], above + blur, multiplier
                        ),
                    )
            for cell in range(count):
                least, most = min(least, total[cell]), max(most, total[cell])
    return least, most


@helper
def _best_response(error: float, room: float, multiplier: float) -> float:
    """Return the most of ``(error + s)² - multiplier s²`` for ``s`` from 0 to `room`.

    A negative error counts as 0. This is the value that `best_response` attains in one direction.
    """
    if multiplier == np.inf:
        return max(error, 0.0) ** 2
    move = min(max(error, 0.0) / (multiplier - 1), room) if multiplier > 1 else room
    return max(max(error + move, 0.0) ** 2 - multiplier * move**2, max(error, 0.0) ** 2)
