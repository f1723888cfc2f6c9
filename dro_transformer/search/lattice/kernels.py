"""The inner loops of `Tiling`: a last layer's actions as sums of two tables.

They know nothing of the layer but that an output is a feed-forward term plus a mixing term, clipped
and rounded. They work in float64, and settle ties between policies themselves.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ids, Ints
from dro_transformer._support.compiler import WIDTH, helper, inner, lanes, load, store

if TYPE_CHECKING:
    from dro_transformer.search.objective import Schedule

_FOLD = 512  # samples summed apart, so that rounding stays far below the tolerance for ties


class Terms(NamedTuple):
    """The two terms of the outputs, in levels.

    The scored coordinates ``k`` fall into parts of equal size, and a part picks a column of `feed`
    and a row ``v`` of `mixing`. A token in cell ``g`` under group ``u`` goes to the floor of
    ``gains[k] feed[(u cells + g) size + k % size] + offsets + mixing[v, k] · features``.
    """

    feed: Floats
    features: Floats  # (scores, sequences, tokens, features)
    cells: Ids  # (sequences, tokens)
    mixing: Floats
    gains: Floats
    offsets: Floats  # (samples, tokens, k)
    tops: Floats
    step_costs: Floats  # (tokens, k), of one squared level
    targets: Floats  # (samples, tokens, k)


class Numbering(NamedTuple):
    """How choices add up to an action's index, once its hidden units are in their best order.

    A unit in a slot adds ``digits[column, unit] places[part, slot]`` for each part's column, and
    ``units[group, unit, slot]``. Then come ``scores`` and each part's ``values[part, v]``.
    """

    digits: Ints
    places: Ints
    units: Ints
    scores: Ints
    values: Ints


class Scratch(NamedTuple):
    """Working memory of `search_tile`."""

    rows: Ints
    numbers: Floats  # for each token and coordinate: its shift, gain, top, target and step cost
    alive: Ints
    sums: Floats  # a row for each law, and one for the latest samples
    limits: Floats
    choices: Ints  # (parts, survivors, 2): a column and a row of `mixing`
    losses: Floats  # (parts, survivors, laws)
    counts: Ints
    least: Floats  # (parts, laws)
    picks: Ints
    keys: Ints


class Front(NamedTuple):
    """Policies, as a node and an action, that no earlier one equals or beats."""

    policies: Ints
    values: Floats


def new_scratch(terms: Terms, numbering: Numbering, laws: int) -> Scratch:
    (parts, hidden), width = numbering.places.shape, terms.feed.shape[1]
    rows, room = terms.step_costs.size // parts, len(numbering.digits) * len(terms.mixing) + 1
    return Scratch(
        rows=np.empty(rows, np.int64),
        numbers=np.empty((rows, 5)),
        alive=np.empty(width // WIDTH, np.int64),
        sums=np.empty((laws + 1, width)),
        limits=np.empty(laws),
        choices=np.empty((parts, room, 2), np.int64),
        losses=np.empty((parts, room, laws)),
        counts=np.empty(parts, np.int64),
        least=np.empty((parts, laws)),
        picks=np.empty(parts, np.int64),
        keys=np.empty(hidden, np.int64),
    )


@helper
def _scan(
    terms: Terms, ids: Ids, schedule: "Schedule", place: tuple[int, int, int], scratch: Scratch,
    columns: int, feed_row: int,
) -> int:  # fmt: skip
    """List a part's choices whose loss under each law is within its limit. Return the work."""
    node, score, part = place
    feed, features, cells, mixing = terms.feed, terms.features, terms.cells, terms.mixing
    rows, numbers, alive, sums = scratch.rows, scratch.numbers, scratch.alive, scratch.sums
    order, weights, starts = schedule.samples, schedule.weights, schedule.starts
    tokens, laws, targets = cells.shape[1], len(starts) - 1, terms.targets
    size = len(rows) // tokens
    for i in range(tokens):
        for c in range(size):
            r, k = i * size + c, part * size + c
            numbers[r, 1], numbers[r, 2] = terms.gains[k], terms.tops[k]
            numbers[r, 4] = terms.step_costs[i, k]
    count = work = 0
    for v in range(len(mixing)):
        live = feed.shape[1] // WIDTH
        for a in range(live):
            alive[a] = a * WIDTH
        for law in range(laws):
            limit = scratch.limits[law]
            for a in range(live):
                store(sums, law, alive[a], lanes.doubles(0.0))
                store(sums, laws, alive[a], lanes.doubles(0.0))
            entry = starts[law]
            while live > 0 and entry < starts[law + 1]:
                sample, weight = order[entry], weights[entry]
                sequence = ids[node, sample]
                for i in range(tokens):
                    for c in range(size):
                        r, k = i * size + c, part * size + c
                        shift = terms.offsets[sample, i, k]
                        for e in range(features.shape[3]):
                            shift += mixing[v, k, e] * features[score, sequence, i, e]
                        rows[r] = feed_row + cells[sequence, i] * size + c
                        numbers[r, 0], numbers[r, 3] = shift, targets[sample, i, k]
                entry, left, work = entry + 1, 0, work + live + 1
                fold = entry % _FOLD == 0 or entry == starts[law + 1]
                for a in range(live):
                    column, loss = alive[a], lanes.doubles(0.0)
                    for r in range(len(rows)):
                        level = load(feed, rows[r], column) * numbers[r, 1] + numbers[r, 0]
                        level = lanes.floor(lanes.minimum(lanes.maximum(level, 0.0), numbers[r, 2]))
                        gap = level - numbers[r, 3]
                        loss += gap * numbers[r, 4] * gap
                    latest = load(sums, laws, column) + loss * weight
                    total = load(sums, law, column) + latest
                    if fold:
                        store(sums, law, column, total)
                        latest = lanes.doubles(0.0)
                    store(sums, laws, column, latest)
                    alive[left] = column
                    left += lanes.any_at_most(total, limit)
                live = left
        for a in range(live):
            for column in range(alive[a], min(alive[a] + WIDTH, columns)):
                within = True
                for law in range(laws):
                    scratch.losses[part, count, law] = sums[law, column]
                    within &= sums[law, column] <= scratch.limits[law]
                scratch.choices[part, count, 0], scratch.choices[part, count, 1] = column, v
                count += within
    scratch.counts[part] = count
    return work * len(rows)


@helper
def _least_index(numbering: Numbering, group: int, score: int, parts: int, scratch: Scratch) -> int:
    """Return the least index of an action with the choices picked for the first `parts`.

    While some are open this is a lower bound. ``W`` has an index's leading digits, row by row, so
    units are sorted by their columns of it. Among equals they are in order already.
    """
    digits, places, keys = numbering.digits, numbering.places, scratch.keys
    choices, picks, hidden = scratch.choices, scratch.picks, len(keys)
    for unit in range(hidden):
        keys[unit] = 0
        for part in range(parts):
            keys[unit] += digits[choices[part, picks[part], 0], unit] * places[part, hidden - 1]
    index, whole = 0, parts == len(places)
    for unit in range(hidden):
        slot = 0
        for other in range(hidden):
            slot += keys[other] < keys[unit] or (keys[other] == keys[unit] and other < unit)
        index += numbering.units[group, unit, slot] * whole
        for part in range(parts):
            index += digits[choices[part, picks[part], 0], unit] * places[part, slot]
    if whole:
        index += numbering.scores[score]
        for part in range(parts):
            index += numbering.values[part, choices[part, picks[part], 1]]
    return index


@helper
def _combine(
    numbering: Numbering, place: tuple[int, int, int], scratch: Scratch, front: Front, size: int,
    bounds: Floats,
) -> tuple[int, int]:  # fmt: skip
    """Offer the front every combination of the parts' choices. Return its size, and the work."""
    node, score, group = place
    picks, losses, least = scratch.picks, scratch.losses, scratch.least
    policies, values, parts = front.policies, front.values, len(picks)
    depth, work, pruning = 0, 0, bounds[2] < np.inf
    picks[0] = -1
    while depth >= 0 and size < len(values):
        picks[depth] += 1
        if picks[depth] == scratch.counts[depth]:
            depth -= 1
            continue
        value, work = 0.0, work + 1
        for law in range(least.shape[1]):
            total = 0.0
            for part in range(parts):
                total += losses[part, picks[part], law] if part <= depth else least[part, law]
            value = max(value, total)
        if value > bounds[0]:
            continue
        index, beaten = _least_index(numbering, group, score, depth + 1, scratch), False
        for k in range(size * pruning):  # nodes come in order
            beaten |= values[k] <= value and (policies[k, 0] < node or policies[k, 1] <= index)
        work += 10
        if beaten:
            continue
        if depth + 1 < parts:
            depth += 1
            picks[depth] = -1
        elif value > bounds[1]:
            bounds[0], kept = min(bounds[0], value + bounds[2]), size * (not pruning)
            for k in range(size * pruning):
                earlier = policies[k, 0] < node or policies[k, 1] < index
                policies[kept, 0], policies[kept, 1] = policies[k, 0], policies[k, 1]
                values[kept] = values[k]
                kept += values[k] <= bounds[0] and (earlier or values[k] < value)
            policies[kept, 0], policies[kept, 1], values[kept] = node, index, value
            size = kept + 1
    return size, work


@inner
def search_tile(
    terms: Terms, numbering: Numbering, ids: Ids, schedule: "Schedule", floors: Floats,
    bounds: Floats, scratch: Scratch, front: Front,
) -> tuple[int, int]:  # fmt: skip
    """Find the policies that matter among some nodes, groups and scores.

    `bounds` holds the largest value that matters, the value that one must be above, and the
    tolerance. If that is infinite, no policy displaces another. `floors` bounds each part's loss
    under the first law from below. Return the size of the front, which is incomplete if it is full,
    and the work in vector steps.
    """
    parts, laws = scratch.least.shape
    least, groups, columns = scratch.least, len(numbering.units), len(numbering.digits)
    size = work = 0
    for node in range(len(ids)):
        for group in range(groups):
            feed_row = group * (len(terms.feed) // groups)
            for score in range(len(numbering.scores)):
                part = 0
                while part < parts:
                    for law in range(laws):
                        scratch.limits[law] = bounds[0]
                        for other in range(parts):
                            if other != part:
                                spent = (
                                    least[other, law]
                                    if other < part
                                    else floors[other] * (law == 0)
                                )
                                scratch.limits[law] -= spent
                    place = node, score, part
                    work += _scan(terms, ids, schedule, place, scratch, columns, feed_row)
                    if scratch.counts[part] == 0:
                        break
                    for law in range(laws):
                        least[part, law] = np.inf
                        for k in range(scratch.counts[part]):
                            least[part, law] = min(least[part, law], scratch.losses[part, k, law])
                    part += 1
                if part == parts:
                    place = node, score, group
                    size, steps = _combine(numbering, place, scratch, front, size, bounds)
                    work += steps
    return size, work
