"""Branch and bound over boxes of grid inputs, for tokens matched by position, compiled.

A box has shape (2, tokens * dim): the lowest and the highest level of each entry. It is tested
against the members of the samples' orbits: each sample, and its permutations if the model commutes
with them. A member is pruned once no input in the box, with any target, can exceed its `Majorant`.
In a small box that is not pruned every input is evaluated. Targets are never enumerated.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Singles
from dro_transformer._support.compiler import helper, inlined, inner
from dro_transformer.layers.compiled import (
    COLUMNS,
    Layers,
    Scratch,
    Workspace,
    enclose,
    move_columns,
)
from dro_transformer.robust.envelopes import Majorant

# The entries of `Hits.tally`.
POINTS, WORK = 0, 1

_FINEST = 2.0**-50  # a stretch of the curve of targets that is within round-off of its chord


class CostModel(NamedTuple):
    """The parameters of the ground cost, and the work that each step of the search counts for."""

    label_weight: float
    squared: bool  # whether the order is 2
    least_move: float  # of a target; 0 if targets need not stay on the grid
    half_cell: float  # in steps: 0.5 if inputs need only enter a level's cell, and 0 on the grid
    dim: int
    symmetric: bool
    leaf: float  # the most inputs of a box that is swept: up to COLUMNS
    input_work: float
    box_work: float
    member_work: float
    work_limit: float


class Orbits(NamedTuple):
    """Permuted samples in steps, of shape (members, tokens * dim), and each entry's weights."""

    x: Floats
    y: Floats
    samples: Ints
    input_weights: Floats
    target_weights: Floats  # zero where the coordinate is not scored
    top: Floats  # the highest level


class Hits(NamedTuple):
    """Output buffers for the moves whose loss exceeds the majorant."""

    members: Ints
    costs: Floats
    losses: Floats
    atoms: Floats  # (points, 2, tokens * dim)
    tally: Floats


class Buffers(NamedTuple):
    """Working memory for one thread."""

    x: Singles  # (tokens * dim, COLUMNS): inputs, their outputs, and a spare
    out: Singles
    spare: Singles
    sums: Floats  # (4, COLUMNS): the arguments of `_may_exceed`
    boxes: Floats  # (2, 2, tokens * dim): of inputs and of outputs
    targets: Floats  # (4, tokens * dim): a target, its next levels, their directions and gains


@helper
def _cost(inputs: float, targets: float, cost_model: CostModel) -> float:
    """Return ``d^p`` from the distances that input and target move: `GroundCost`, on scalars."""
    distance = inputs + cost_model.label_weight * targets if targets > 0 else inputs
    return distance * distance if cost_model.squared else distance


@inlined
def _to_cell(own: float, level: float, top: float, half_cell: float) -> float:
    """Return the distance in steps from an input coordinate to the cell of a level.

    The model clips its inputs, so the first and the last cell extend beyond the box.
    """
    return max(abs(level - own) - half_cell, 0.0) * (level != min(max(own, 0.0), top))


@inlined
def _target_range(own: float, top: float) -> tuple[float, float]:
    """Return where a target coordinate may go, in steps: the box, widened to hold its own value."""
    return min(own, 0.0), max(own, top)


@helper
def _may_exceed(
    moved: float,
    loss: float,
    alignment: float,
    worst: float,
    cost_model: CostModel,
    pieces: Floats,
    first: int,
    end: int,
) -> bool:
    """Tell whether some target could lift an input's loss above ``pieces[first:end]``.

    The input is at least ``√moved`` away, and has at most this `loss`. Moving its target by ``s``
    gives at most ``min((√loss + s)², loss + 2 alignment + s², worst)``, where `alignment` bounds
    the inner product of the target's move with its error. The majorant is concave, so it is enough
    to test the corners of a polygon above that curve.
    """
    t = math.sqrt(moved)
    if loss > height(pieces, first, end, moved if cost_model.squared else t):
        return True
    if cost_model.label_weight == np.inf:
        return False
    r = math.sqrt(loss)
    bend = min(alignment / r, math.sqrt(worst) - r) if r > 0 else 0.0
    full = math.sqrt(max(worst - loss - 2 * alignment, bend * bend))
    if worst > height(pieces, first, end, _cost(t, full, cost_model)):
        return True
    if (r + bend) ** 2 > height(pieces, first, end, _cost(t, bend, cost_model)):
        return True
    if cost_model.squared and r * cost_model.label_weight > t:
        # Before the bend the curve is concave, and each stretch of it lies below the point where
        # the tangents at its ends meet.
        start = cost_model.least_move
        while start < bend:
            stop = min(2 * start if start > 0 else bend / 64, bend)
            cost = (t + cost_model.label_weight * start) * (t + cost_model.label_weight * stop)
            if (r + start) * (r + stop) > height(pieces, first, end, cost):
                return True
            if (r + start) ** 2 > height(pieces, first, end, _cost(t, start, cost_model)):
                return True
            start = stop
    return False


@helper
def _screen(
    orbits: Orbits,
    cost_model: CostModel,
    majorant: Majorant,
    boxes: Floats,
    alive: Ints,
    count: int,
) -> int:
    """Drop from ``alive[:count]`` the members that a box cannot harm, and count the rest.

    `boxes` holds the box of inputs and an enclosure of their outputs.
    """
    x, y, samples, input_weights, target_weights, top = orbits
    starts, pieces = majorant
    left = 0
    for place in range(count):
        member = alive[place]
        moved = loss = alignment = worst = 0.0
        for row in range(len(top)):
            own = min(max(x[member, row], 0.0), top[row])  # which can only shorten the move
            away = max(boxes[0, 0, row] - own, own - boxes[0, 1, row])
            moved += input_weights[row] * max(away - cost_model.half_cell, 0.0) ** 2
            target, low, high = y[member, row], boxes[1, 0, row], boxes[1, 1, row]
            below, above, weight = target - low, high - target, target_weights[row]
            loss += weight * max(below, above) ** 2
            if cost_model.label_weight < np.inf:
                least, most = _target_range(target, top[row])
                alignment += weight * max(below * (most - target), above * (target - least))
                worst += weight * max(high - least, most - low) ** 2
        sample = samples[member]
        if _may_exceed(
            moved, loss, alignment, worst, cost_model, pieces, starts[sample], starts[sample + 1]
        ):
            alive[left] = member
            left += 1
    return left


@helper
def _record(
    hits: Hits, buffers: Buffers, column: int, member: int, cost: float, loss: float
) -> int:
    """Append the input in `column`, with the current target, to `hits`. Return its index."""
    point = int(hits.tally[POINTS])
    hits.tally[POINTS] += 1
    hits.members[point], hits.costs[point], hits.losses[point] = member, cost, loss
    for row in range(len(buffers.x)):
        hits.atoms[point, 0, row] = buffers.x[row, column]
        hits.atoms[point, 1, row] = buffers.targets[0, row]
    return point


@helper
def _on_curve(
    orbits: Orbits, buffers: Buffers, column: int, member: int, share: float
) -> tuple[float, float]:
    """Set the target to its best response at the multiplier ``1/share``, for an input's output.

    At a share of 0 it stays, and at 1 it is at the edge of its range. Return its squared move and
    the loss. This is `best_response` for multipliers of 1 and more.
    """
    shifted = loss = 0.0
    for row in range(len(orbits.top)):
        own, output, top = orbits.y[member, row], buffers.out[row, column], orbits.top[row]
        weight, level = orbits.target_weights[row], own
        least, most = _target_range(own, top)
        if weight > 0 and share < 1:
            level = min(max(own + (own - output) * share / (1 - share), least), most)
        elif weight > 0:
            level = most if own >= output else least
        buffers.targets[0, row] = level
        shifted, loss = shifted + weight * (level - own) ** 2, loss + weight * (level - output) ** 2
    return shifted, loss


@helper
def _peak_on_curve(
    orbits: Orbits,
    cost_model: CostModel,
    pieces: Floats,
    buffers: Buffers,
    column: int,
    member: int,
    t: float,
    tally: Floats,
) -> float:
    """Return the share at which `_on_curve` most exceeds a majorant, or -1 if it never does.

    The loss is concave in the squared move, so a stretch of the curve lies in the triangle that the
    tangents at its ends make. The excess over the majorant is convex, so it peaks at a corner.
    Stretches are halved until that corner is no higher than the best point.
    """
    left, width, end = 0.0, 1.0, len(pieces)
    shifted, loss = _on_curve(orbits, buffers, column, member, left)
    best = max(loss - height(pieces, 0, end, _cost(t, 0.0, cost_model)), 0.0)
    peak = 0.0 if best > 0 else -1.0
    while left < 1:
        right = left + width
        farther, more = _on_curve(orbits, buffers, column, member, right)
        tally[WORK] += cost_model.member_work
        excess = more - height(pieces, 0, end, _cost(t, math.sqrt(farther), cost_model))
        if excess > best:
            best, peak = excess, right
        rise = min(max((right * (more - loss) - (farther - shifted)) / width, 0.0), more - loss)
        corner = _cost(t, math.sqrt(shifted + left * max(rise, 0.0)), cost_model)
        enough = best * (1 + 1e-6) + 1e-15 * more
        if loss + rise - height(pieces, 0, end, corner) > enough and width > _FINEST:
            width /= 2
            continue
        left, shifted, loss = right, farther, more
        while width < 1 and left % (2 * width) == 0:
            width *= 2
    return peak


@helper
def _try_targets(
    orbits: Orbits,
    cost_model: CostModel,
    majorant: Majorant,
    buffers: Buffers,
    column: int,
    member: int,
    hits: Hits,
) -> None:
    """For one input, record the targets at which the excess over the majorant has a local peak.

    Only vertices of the concave envelope of loss against the target's squared move can do so. That
    is the sum of one envelope for each entry, which moves the target away from the output level by
    level, and then jumps to the other end of its range if the loss is greater there. Their segments
    are merged by slope. Off the grid, all entries first move along `_on_curve`.
    """
    x, y, samples, input_weights, weights, top = orbits
    inputs, out, state, tally = buffers.x, buffers.out, buffers.targets, hits.tally
    now, after, direction, gain = 0, 1, 2, 3
    pieces, first, end = (
        majorant.pieces,
        majorant.starts[samples[member]],
        majorant.starts[samples[member] + 1],
    )
    moved = loss = shifted = 0.0
    for row in range(len(top)):
        gap = _to_cell(x[member, row], inputs[row, column], top[row], cost_model.half_cell)
        moved += input_weights[row] * gap * gap
        miss = y[member, row] - out[row, column]
        loss += weights[row] * miss * miss
        state[now, row], state[direction, row] = y[member, row], 1.0 if miss >= 0 else -1.0
        state[gain, row] = -1.0  # not yet known
    t, rising, previous = math.sqrt(moved), True, -np.inf
    if cost_model.least_move == 0 and cost_model.label_weight < np.inf:
        share = _peak_on_curve(
            orbits, cost_model, pieces[first:end], buffers, column, member, t, tally
        )
        if share >= 0 and tally[POINTS] < len(hits.members):
            shifted, loss = _on_curve(orbits, buffers, column, member, share)
            cost = _cost(t, math.sqrt(shifted), cost_model)
            _record(hits, buffers, column, member, cost, loss)
        shifted, loss = _on_curve(orbits, buffers, column, member, 1.0)  # only jumps are left
    last_row, last_level, last_cost, last_loss, finished = 0, state[now, 0], 0.0, 0.0, False
    while True:
        cost = _cost(t, math.sqrt(shifted), cost_model)
        excess = -np.inf if finished else loss - height(pieces, first, end, cost)
        if rising and excess < previous and previous > 0 and tally[POINTS] < len(hits.members):
            point = _record(hits, buffers, column, member, last_cost, last_loss)
            hits.atoms[point, 1, last_row] = last_level
        if finished:
            return
        rising, previous, last_cost, last_loss = excess >= previous, excess, cost, loss
        tally[WORK] += cost_model.member_work
        best = 0
        for row in range(len(top)):
            if state[gain, row] < 0:
                level, output, own = state[now, row], out[row, column], y[member, row]
                following = level + state[direction, row]
                least, most = _target_range(own, top[row])
                if not least <= following <= most:
                    following = least if 2 * level > least + most else most
                    state[direction, row] = np.inf
                more = (following - output) ** 2 - (level - output) ** 2
                spent = (following - own) ** 2 - (level - own) ** 2
                free = (
                    more > 0 and spent > 0 and weights[row] > 0 and cost_model.label_weight < np.inf
                )
                state[after, row], state[gain, row] = following, more / spent if free else 0.0
            if state[gain, row] > state[gain, best]:
                best = row
        last_row, last_level, finished = best, state[now, best], state[gain, best] == 0
        if not finished:
            level, output, own = state[after, best], out[best, column], y[member, best]
            loss += weights[best] * ((level - output) ** 2 - (last_level - output) ** 2)
            shifted += weights[best] * ((level - own) ** 2 - (last_level - own) ** 2)
            state[now, best], state[gain, best] = level, -1.0


@helper
def _try_columns(
    orbits: Orbits,
    cost_model: CostModel,
    majorant: Majorant,
    buffers: Buffers,
    columns: range,
    member: int,
    hits: Hits,
) -> None:
    """Record the moves of one member to the inputs in `columns` that exceed its majorant."""
    x, y, samples, input_weights, target_weights, top = orbits
    inputs, out, sums, pieces = buffers.x, buffers.out, buffers.sums, majorant.pieces
    first, end = majorant.starts[samples[member]], majorant.starts[samples[member] + 1]
    # Unsigned indices cannot count from the end, which lets these loops be vectorized.
    left, right = np.uint64(columns.start), np.uint64(columns.stop)
    for term in range(4):
        for column in range(left, right):
            sums[term, column] = 0.0
    for row in range(len(top)):
        own, target, highest, half_cell = (
            x[member, row],
            y[member, row],
            top[row],
            cost_model.half_cell,
        )
        input_weight, weight = input_weights[row], target_weights[row]
        for column in range(left, right):
            gap = _to_cell(own, inputs[row, column], highest, half_cell)
            sums[0, column] += input_weight * gap * gap
            sums[1, column] += weight * (target - out[row, column]) ** 2
        if cost_model.label_weight < np.inf:
            least, most = _target_range(target, highest)
            for column in range(left, right):
                output = float(out[row, column])
                miss = target - output
                sums[2, column] += weight * max(miss * (most - target), miss * (least - target))
                sums[3, column] += weight * max(output - least, most - output) ** 2
    for column in columns:
        moved, loss, alignment, worst = (
            sums[0, column],
            sums[1, column],
            sums[2, column],
            sums[3, column],
        )
        if _may_exceed(moved, loss, alignment, worst, cost_model, pieces, first, end):
            _try_targets(orbits, cost_model, majorant, buffers, column, member, hits)
    hits.tally[WORK] += len(columns) * cost_model.member_work / 3


@helper
def _forward(layers: Layers, buffers: Buffers, count: int, work: Workspace) -> None:
    """Run the model on the first `count` columns of ``buffers.x``, into ``buffers.out``."""
    source, depth = buffers.x, len(layers.exact.V)
    for layer in range(depth):
        target = buffers.out if (depth - layer) % 2 else buffers.spare
        move_columns(layers, layer, source, count, target, work)
        source = target


@inner
def try_inputs(
    orbits: Orbits,
    cost_model: CostModel,
    majorant: Majorant,
    layers: Layers,
    inputs: Floats,
    owners: Ints,
    buffers: Buffers,
    work: Workspace,
    hits: Hits,
) -> None:
    """Evaluate each input as a move of its member in `owners`, until the work limit."""
    x, tally = buffers.x, hits.tally
    for start in range(0, len(inputs), COLUMNS):
        count = min(COLUMNS, len(inputs) - start)
        for column in range(count):
            for row in range(len(x)):
                x[row, column] = inputs[start + column, row]
        _forward(layers, buffers, count, work)
        for column in range(count):
            _try_columns(
                orbits,
                cost_model,
                majorant,
                buffers,
                range(column, column + 1),
                owners[start + column],
                hits,
            )
            tally[WORK] += cost_model.input_work
            if tally[WORK] >= cost_model.work_limit:
                return


@inner
def explore(
    orbits: Orbits,
    cost_model: CostModel,
    majorant: Majorant,
    layers: Layers,
    stack: Floats,
    size: int,
    alive: Ints,
    counts: Ints,
    buffers: Buffers,
    work: Workspace,
    scratch: Scratch,
    hits: Hits,
) -> int:
    """Run depth-first branch and bound on the boxes ``stack[:size]``. Return how many are left.

    Box ``i`` is still to be tested against the members ``alive[i, :counts[i]]``. This stops when
    the work is spent, the stack is full, or a box has moves above the majorant. That box stays on
    the stack: it is removed only when evaluating it finds nothing.
    """
    tally, boxes = hits.tally, buffers.boxes
    while 0 < size < len(stack) and tally[WORK] < cost_model.work_limit:
        top = size - 1
        box, tested, volume = stack[top], alive[top], 1.0
        for row in range(box.shape[1]):
            volume *= box[1, row] - box[0, row] + 1
            boxes[0, 0, row] = boxes[1, 0, row] = box[0, row]
            boxes[0, 1, row] = boxes[1, 1, row] = box[1, row]
        for layer in range(len(layers.exact.V)):
            enclose(layers.exact, layer, boxes[1], scratch)
        tally[WORK] += cost_model.box_work + counts[top] * cost_model.member_work
        count = counts[top] = _screen(orbits, cost_model, majorant, boxes, tested, counts[top])
        if count > 0 and volume > cost_model.leaf:
            split(stack, top, orbits.input_weights, cost_model.dim, cost_model.symmetric)
            for place in range(count):
                alive[size, place] = tested[place]
            counts[size] = count
            size += 1
            continue
        if count > 0:
            columns = int(volume)
            _list_inputs(box, columns, buffers.x)
            _forward(layers, buffers, columns, work)
            _bounding_box(buffers.out, columns, boxes[1])
            tally[WORK] += columns * cost_model.input_work + count * cost_model.member_work
            for place in range(_screen(orbits, cost_model, majorant, boxes, tested, count)):
                _try_columns(
                    orbits, cost_model, majorant, buffers, range(columns), tested[place], hits
                )
                if tally[POINTS] == len(hits.members):
                    break
            if tally[POINTS] > 0:
                break
        size -= 1
    return size


@helper
def _list_inputs(box: Floats, count: int, x: Singles) -> None:
    """Write all `count` grid sequences of a box to the first columns of `x`."""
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
def _bounding_box(table: Singles, count: int, box: Floats) -> None:
    """Write the smallest box that holds the first `count` columns of `table`."""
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


@helper
def height(pieces: Floats, first: int, end: int, cost: float) -> float:
    """Evaluate at `cost` the piecewise linear function ``pieces[first:end]`` of a `Majorant`."""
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
