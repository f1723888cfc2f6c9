"""The search for harmful inputs when tokens are matched by position, compiled.

A box of inputs is compared with the samples' orbits: each sample, and its permutations if the model
commutes with them. A member is dropped once nothing in the box can pass its majorant. Small boxes
that some member outlives are swept input by input. Targets are never enumerated.
"""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Singles
from dro_transformer._support.compiler import helper, inner, kernel
from dro_transformer.layers import Layers
from dro_transformer.layers.compiled import COLUMNS, Scratch, Workspace, enclose, move_columns
from dro_transformer.robust.envelopes import Majorant

# The entries of `Found.tally`.
POINTS, WORK = 0, 1

_FINEST = 2.0**-50  # a stretch of the curve of targets that is within round-off of its chord


class Pricing(NamedTuple):
    """The numbers that define the cost of a move, and the work that each step counts for."""

    label_weight: float
    squared: bool  # whether the order is 2
    least_move: float  # of a target; 0 if targets need not stay on the grid
    reach: float  # the steps that an input goes towards a level for free
    dim: int
    symmetric: bool
    leaf: float  # the most inputs of a box that is swept: up to COLUMNS
    input_work: float
    box_work: float
    member_work: float
    work_limit: float


class Orbits(NamedTuple):
    """Samples in steps, of shape (members, tokens * dim), and what one level weighs in each row."""

    x: Floats
    y: Floats
    samples: Ints
    input_weights: Floats
    target_weights: Floats  # zero where the coordinate is not scored
    top: Floats  # the highest level


class Found(NamedTuple):
    """Room for the points that pass the majorant."""

    members: Ints
    costs: Floats
    losses: Floats
    atoms: Floats  # (points, 2, tokens * dim)
    tally: Floats


class Tables(NamedTuple):
    """Memory for one thread."""

    x: Singles  # (tokens * dim, COLUMNS): inputs, their outputs, and a spare
    out: Singles
    spare: Singles
    sums: Floats  # (4, COLUMNS): the arguments of `_may_pass`
    boxes: Floats  # (2, 2, tokens * dim): of inputs and of outputs
    targets: Floats  # (4, tokens * dim): a target, its next levels, their directions and gains


@helper
def _cost(inputs: float, targets: float, pricing: Pricing) -> float:
    distance = inputs + pricing.label_weight * targets if targets > 0 else inputs
    return distance * distance if pricing.squared else distance


@helper
def _may_pass(
    moved: float,
    loss: float,
    pull: float,
    worst: float,
    pricing: Pricing,
    pieces: Floats,
    first: int,
    end: int,
) -> bool:
    """Tell whether some target could put an input above the majorant ``pieces[first:end]``.

    The input is at least ``√moved`` away, and has at most this `loss`. Moving its target by ``s``
    gives at most ``min((√loss + s)², loss + 2 pull + s², worst)``. The majorant is concave, so it
    is enough to test the corners of a polygon above that curve.
    """
    t = math.sqrt(moved)
    if loss > height(pieces, first, end, moved if pricing.squared else t):
        return True
    if pricing.label_weight == np.inf:
        return False
    r = math.sqrt(loss)
    bend = min(pull / r, math.sqrt(worst) - r) if r > 0 else 0.0
    full = math.sqrt(max(worst - loss - 2 * pull, bend * bend))
    if worst > height(pieces, first, end, _cost(t, full, pricing)):
        return True
    if (r + bend) ** 2 > height(pieces, first, end, _cost(t, bend, pricing)):
        return True
    if pricing.squared and r * pricing.label_weight > t:
        # Before the bend the curve is concave, and each stretch of it lies below the point where
        # the tangents at its ends meet.
        start = pricing.least_move
        while start < bend:
            stop = min(2 * start if start > 0 else bend / 64, bend)
            cost = (t + pricing.label_weight * start) * (t + pricing.label_weight * stop)
            if (r + start) * (r + stop) > height(pieces, first, end, cost):
                return True
            if (r + start) ** 2 > height(pieces, first, end, _cost(t, start, pricing)):
                return True
            start = stop
    return False


@helper
def _screen(
    orbits: Orbits, pricing: Pricing, majorant: Majorant, boxes: Floats, alive: Ints, count: int
) -> int:
    """Keep those of ``alive[:count]`` whose majorants a box of inputs and outputs may pass."""
    x, y, samples, input_weights, target_weights, top = orbits
    starts, pieces = majorant
    left = 0
    for place in range(count):
        member = alive[place]
        moved = loss = pull = worst = 0.0
        for row in range(len(top)):
            away = max(boxes[0, 0, row] - x[member, row], x[member, row] - boxes[0, 1, row])
            moved += input_weights[row] * max(away - pricing.reach, 0.0) ** 2
            target, low, high = y[member, row], boxes[1, 0, row], boxes[1, 1, row]
            below, above, weight = target - low, high - target, target_weights[row]
            loss += weight * max(below, above) ** 2
            pull += weight * max(below * (top[row] - target), above * target)
            worst += weight * max(high, top[row] - low) ** 2
        sample = samples[member]
        if _may_pass(moved, loss, pull, worst, pricing, pieces, starts[sample], starts[sample + 1]):
            alive[left] = member
            left += 1
    return left


@helper
def _record(
    found: Found, tables: Tables, column: int, member: int, cost: float, loss: float
) -> int:
    """Record a column's input with the present target, and return the point's index."""
    point = int(found.tally[POINTS])
    found.tally[POINTS] += 1
    found.members[point], found.costs[point], found.losses[point] = member, cost, loss
    for row in range(len(tables.x)):
        found.atoms[point, 0, row] = tables.x[row, column]
        found.atoms[point, 1, row] = tables.targets[0, row]
    return point


@helper
def _on_curve(
    orbits: Orbits, tables: Tables, column: int, member: int, share: float
) -> tuple[float, float]:
    """Push the target away from the output, until a squared move buys ``1/share`` of itself.

    At a share of 1 it is at the box's edge. Return the squared move and the loss.
    """
    shifted = loss = 0.0
    for row in range(len(orbits.top)):
        own, output, top = orbits.y[member, row], tables.out[row, column], orbits.top[row]
        weight, level = orbits.target_weights[row], own
        if weight > 0 and share < 1:
            level = min(max(own + (own - output) * share / (1 - share), 0.0), top)
        elif weight > 0:
            level = top if own >= output else 0.0
        tables.targets[0, row] = level
        shifted, loss = shifted + weight * (level - own) ** 2, loss + weight * (level - output) ** 2
    return shifted, loss


@helper
def _peak_on_curve(
    orbits: Orbits,
    pricing: Pricing,
    pieces: Floats,
    tables: Tables,
    column: int,
    member: int,
    t: float,
    tally: Floats,
) -> float:
    """Return the share at which `_on_curve` is highest above a majorant, or -1 if it is nowhere.

    The loss is concave in the squared move, so a stretch of the curve lies in the triangle that the
    tangents at its ends make. The excess over the majorant is convex, so it peaks at a corner.
    Stretches are halved until that corner is no higher than the best point.
    """
    left, width, end = 0.0, 1.0, len(pieces)
    shifted, loss = _on_curve(orbits, tables, column, member, left)
    best = max(loss - height(pieces, 0, end, _cost(t, 0.0, pricing)), 0.0)
    peak = 0.0 if best > 0 else -1.0
    while left < 1:
        right = left + width
        farther, more = _on_curve(orbits, tables, column, member, right)
        tally[WORK] += pricing.member_work
        excess = more - height(pieces, 0, end, _cost(t, math.sqrt(farther), pricing))
        if excess > best:
            best, peak = excess, right
        rise = min(max((right * (more - loss) - (farther - shifted)) / width, 0.0), more - loss)
        corner = _cost(t, math.sqrt(shifted + left * max(rise, 0.0)), pricing)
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
    pricing: Pricing,
    majorant: Majorant,
    tables: Tables,
    column: int,
    member: int,
    found: Found,
) -> None:
    """Walk one input's envelope over targets, and record its peaks above the majorant.

    The envelope is the sum of one for each row. That of a row moves the target away from the output
    level by level, and then jumps to the other end if the loss is greater there. Off the grid, all
    rows first move along one curve.
    """
    x, y, samples, input_weights, weights, top = orbits
    inputs, out, state, tally = tables.x, tables.out, tables.targets, found.tally
    now, after, direction, gain = 0, 1, 2, 3
    pieces, first, end = (
        majorant.pieces,
        majorant.starts[samples[member]],
        majorant.starts[samples[member] + 1],
    )
    moved = loss = shifted = 0.0
    for row in range(len(top)):
        moved += (
            input_weights[row]
            * max(abs(inputs[row, column] - x[member, row]) - pricing.reach, 0.0) ** 2
        )
        miss = y[member, row] - out[row, column]
        loss += weights[row] * miss * miss
        state[now, row], state[direction, row] = y[member, row], 1.0 if miss >= 0 else -1.0
        state[gain, row] = -1.0  # not yet known
    t, rising, previous = math.sqrt(moved), True, -np.inf
    if pricing.least_move == 0 and pricing.label_weight < np.inf:
        share = _peak_on_curve(orbits, pricing, pieces[first:end], tables, column, member, t, tally)
        if share >= 0 and tally[POINTS] < len(found.members):
            shifted, loss = _on_curve(orbits, tables, column, member, share)
            cost = _cost(t, math.sqrt(shifted), pricing)
            _record(found, tables, column, member, cost, loss)
        shifted, loss = _on_curve(orbits, tables, column, member, 1.0)  # only jumps are left
    last_row, last_level, last_cost, last_loss, finished = 0, state[now, 0], 0.0, 0.0, False
    while True:
        cost = _cost(t, math.sqrt(shifted), pricing)
        excess = -np.inf if finished else loss - height(pieces, first, end, cost)
        if rising and excess < previous and previous > 0 and tally[POINTS] < len(found.members):
            point = _record(found, tables, column, member, last_cost, last_loss)
            found.atoms[point, 1, last_row] = last_level
        if finished:
            return
        rising, previous, last_cost, last_loss = excess >= previous, excess, cost, loss
        tally[WORK] += pricing.member_work
        best = 0
        for row in range(len(top)):
            if state[gain, row] < 0:
                level, output, own = state[now, row], out[row, column], y[member, row]
                following = level + state[direction, row]
                if not 0 <= following <= top[row]:
                    following, state[direction, row] = top[row] - level, np.inf
                more = (following - output) ** 2 - (level - output) ** 2
                price = (following - own) ** 2 - (level - own) ** 2
                free = more > 0 and price > 0 and weights[row] > 0 and pricing.label_weight < np.inf
                state[after, row], state[gain, row] = following, more / price if free else 0.0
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
    pricing: Pricing,
    majorant: Majorant,
    tables: Tables,
    columns: range,
    member: int,
    found: Found,
) -> None:
    """Record the points above one member's majorant that the inputs in a range of columns give."""
    x, y, samples, input_weights, target_weights, top = orbits
    inputs, out, sums, pieces = tables.x, tables.out, tables.sums, majorant.pieces
    first, end = majorant.starts[samples[member]], majorant.starts[samples[member] + 1]
    # Unsigned indices cannot count from the end, which lets these loops be vectorized.
    left, right = np.uint64(columns.start), np.uint64(columns.stop)
    for term in range(4):
        for column in range(left, right):
            sums[term, column] = 0.0
    for row in range(len(top)):
        own, target, highest, reach = x[member, row], y[member, row], top[row], pricing.reach
        input_weight, weight = input_weights[row], target_weights[row]
        for column in range(left, right):
            sums[0, column] += input_weight * max(abs(inputs[row, column] - own) - reach, 0.0) ** 2
            sums[1, column] += weight * (target - out[row, column]) ** 2
        if pricing.label_weight < np.inf:
            for column in range(left, right):
                output = float(out[row, column])
                miss = target - output
                sums[2, column] += weight * max(miss * (highest - target), -miss * target)
                sums[3, column] += weight * max(output, highest - output) ** 2
    for column in columns:
        moved, loss, pull, worst = (
            sums[0, column],
            sums[1, column],
            sums[2, column],
            sums[3, column],
        )
        if _may_pass(moved, loss, pull, worst, pricing, pieces, first, end):
            _try_targets(orbits, pricing, majorant, tables, column, member, found)
    found.tally[WORK] += len(columns) * pricing.member_work / 3


@helper
def _forward(layers: Layers, tables: Tables, count: int, work: Workspace) -> None:
    """Write to ``tables.out`` the model's outputs for the first `count` columns of ``tables.x``."""
    source, depth = tables.x, len(layers.exact.V)
    for layer in range(depth):
        target = tables.out if (depth - layer) % 2 else tables.spare
        move_columns(layers, layer, source, count, target, work)
        source = target


@inner
def try_inputs(
    orbits: Orbits,
    pricing: Pricing,
    majorant: Majorant,
    layers: Layers,
    inputs: Floats,
    owners: Ints,
    tables: Tables,
    work: Workspace,
    found: Found,
) -> None:
    """Try each input on the member that owns it, until the work is spent."""
    x, tally = tables.x, found.tally
    for start in range(0, len(inputs), COLUMNS):
        count = min(COLUMNS, len(inputs) - start)
        for column in range(count):
            for row in range(len(x)):
                x[row, column] = inputs[start + column, row]
        _forward(layers, tables, count, work)
        for column in range(count):
            _try_columns(
                orbits,
                pricing,
                majorant,
                tables,
                range(column, column + 1),
                owners[start + column],
                found,
            )
            tally[WORK] += pricing.input_work
            if tally[WORK] >= pricing.work_limit:
                return


@inner
def explore(
    orbits: Orbits,
    pricing: Pricing,
    majorant: Majorant,
    layers: Layers,
    stack: Floats,
    size: int,
    alive: Ints,
    counts: Ints,
    tables: Tables,
    work: Workspace,
    scratch: Scratch,
    found: Found,
) -> int:
    """Clear boxes from the top of ``stack[:size]``, and return how many are left.

    Box ``i`` is still to be tested against the orbits ``alive[i, :counts[i]]``. This stops when the
    work is spent, the stack is full, or a box has points above the majorant. That box stays: it is
    cleared only by a sweep that finds nothing.
    """
    tally, boxes = found.tally, tables.boxes
    while 0 < size < len(stack) and tally[WORK] < pricing.work_limit:
        top = size - 1
        box, tested, volume = stack[top], alive[top], 1.0
        for row in range(box.shape[1]):
            volume *= box[1, row] - box[0, row] + 1
            boxes[0, 0, row] = boxes[1, 0, row] = box[0, row]
            boxes[0, 1, row] = boxes[1, 1, row] = box[1, row]
        for layer in range(len(layers.exact.V)):
            enclose(layers.exact, layer, boxes[1], scratch)
        tally[WORK] += pricing.box_work + counts[top] * pricing.member_work
        count = counts[top] = _screen(orbits, pricing, majorant, boxes, tested, counts[top])
        if count > 0 and volume > pricing.leaf:
            split(stack, top, orbits.input_weights, pricing.dim, pricing.symmetric)
            for place in range(count):
                alive[size, place] = tested[place]
            counts[size] = count
            size += 1
            continue
        if count > 0:
            columns = int(volume)
            fill(box, columns, tables.x)
            _forward(layers, tables, columns, work)
            span(tables.out, columns, boxes[1])
            tally[WORK] += columns * pricing.input_work + count * pricing.member_work
            for place in range(_screen(orbits, pricing, majorant, boxes, tested, count)):
                _try_columns(
                    orbits, pricing, majorant, tables, range(columns), tested[place], found
                )
                if tally[POINTS] == len(found.members):
                    break
            if tally[POINTS] > 0:
                break
        size -= 1
    return size


@helper
def fill(box: Floats, count: int, x: Singles) -> None:
    """Write the `count` sequences of a box to the first columns of `x`."""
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
def span(table: Singles, count: int, box: Floats) -> None:
    """Write the smallest box that holds the first `count` columns."""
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
