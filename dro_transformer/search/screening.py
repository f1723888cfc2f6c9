"""Screening: a cheap bound on the last two layers that discards most policies of a deep tree.

After a few layers the tokens of a sequence lie close together, so attention is near their mean.
The last layer is then enclosed by its table, with no exponential. It covers the matched case.
Tokens that see the same tokens form a group: all of them or, under a causal mask, each alone.
"""

from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Ids, Ints, Levels, Singles
from dro_transformer._support.compiler import (
    WIDTH,
    Lanes,
    helper,
    inlined,
    inner,
    lanes,
    load,
    store,
)
from dro_transformer.layers.compiled import (
    COLUMNS,
    LastLayer,
    Layers,
    Workspace,
    move_columns,
    new_table,
    new_workspace,
)
from dro_transformer.search.backends import Backend
from dro_transformer.search.kernels import FARTHEST, CompiledBackend, towards_box
from dro_transformer.search.tree import Block

_MAX_SAMPLES = 1024  # so that float32 sums stay accurate
_UP = 1 + 2.0**-14  # more than the round-off of a few dozen float32 operations

_Sized = tuple[Any, ...]  # its length is a constant of the compiled code


def screen(
    backend: Backend, layers: Layers, last: LastLayer, block: Block, threshold: float
) -> tuple[Array, int]:
    """Mark the policies below a block that may be within the threshold.

    Return bits, as `numpy.packbits` makes them of the shape (nodes, actions, last actions), and
    the number of sequences that were moved.
    """
    assert isinstance(backend, CompiledBackend)
    schedule, scoring = backend.objective.schedule, backend.scoring
    table, ids = block.table, block.ids
    _, tokens, dim = table.shape
    count = min(schedule.starts[1], _MAX_SAMPLES)
    samples = schedule.samples[:count]
    weights = (schedule.weights[:count] * (1 - (count + tokens + 8) * 2.0**-23)).astype(np.float32)
    weights[weights < 1e-8 / count] = 0.0
    groups = tokens if backend.setting.layer.causal else 1
    steps = np.clip(backend.objective.steps[samples], -FARTHEST, FARTHEST)
    shares = backend.setting.loss.masses
    means = shares @ steps
    scratch = _Scratch(
        x=new_table(tokens * dim),
        moved=new_table(tokens * dim),
        partial=new_table(min(len(ids), COLUMNS), last.feed.shape[1]),
        open=np.empty((COLUMNS, last.feed.shape[1] // WIDTH + 1), np.uint32),
        moments=new_table(3 * dim * groups + tokens),
        gaps=new_table(dim, WIDTH),
        aims=new_table(2, tokens * dim),
        means=towards_box(means, backend.setting.grid.levels - 1),
        variances=(shares @ (steps - means[:, None]) ** 2 / _UP).astype(np.float32),
        alive=np.empty(COLUMNS, np.uint32),
        rows=np.empty(tokens, np.int64),
        work=new_workspace(layers),
    )
    passed = np.zeros((len(ids), len(layers.fast.V), -(-last.size // 8)), np.uint8)
    # Rounded up to float32, and clear of its denormal numbers.
    limit = min(threshold / scoring.unit * (1 + 2.0**-22) + 1e-35, 1e30)
    levels, sequences = table.reshape(len(table), -1).astype(np.float32), ids[:, samples].T.copy()
    targets, step_costs, masses = scoring[:3]
    loss = targets, tuple(masses), tuple(step_costs), tuple(range(groups))
    moves = _screen(layers, last, levels, sequences, samples, weights, loss, limit, scratch, passed)
    return passed, moves


def advance_pairs(layers: Layers, table: Levels, actions: Ints, sequences: Ints) -> Levels:
    """Apply to each of some sequences its own action. Equal actions should come in runs."""
    states = table.reshape(len(table), -1)[sequences]
    x, out = new_table(states.shape[1]), new_table(states.shape[1])
    _advance_pairs(layers, actions, states, x, out, new_workspace(layers))
    return states.reshape(-1, *table.shape[1:])


class _Scratch(NamedTuple):
    """Working memory of `_screen`, for one table's width of nodes."""

    x: Singles
    moved: Singles
    partial: Singles  # the loss so far of each node and last action
    open: Ids  # for each node a count, and that many vectors that are partly within the limit
    moments: Singles
    gaps: Singles
    aims: Singles  # a target, and its nearest levels
    means: Singles  # of each sample's targets
    variances: Singles
    alive: Ids
    rows: Ints
    work: Workspace


@inner
def _advance_pairs(
    layers: Layers, actions: Ints, states: Levels, x: Singles, out: Singles, work: Workspace
) -> None:
    """Overwrite each row of `states` with its image under its own action."""
    start = 0
    while start < len(states):
        count = 0
        while (
            count < min(COLUMNS, len(states) - start) and actions[start + count] == actions[start]
        ):
            for row in range(len(x)):
                x[row, count] = states[start + count, row]
            count += 1
        move_columns(layers, actions[start], x, count, out, work)
        for column in range(count):
            for row in range(len(x)):
                states[start + column, row] = np.int32(out[row, column])
        start += count


@helper
def _write_moments(
    moved: Singles, count: int, masses: Singles, last: LastLayer, out: Singles
) -> None:
    """Write, for each sequence, its tokens' rows of `last.feed` and each group's moments.

    Those are the means, and the largest and the standard deviations, both rounded up.
    """
    tokens, dim = len(masses), len(last.top)
    groups = (len(out) - tokens) // (3 * dim)
    for column in range(0, count, WIDTH):
        for i in range(tokens):
            row = lanes.full(0.0)
            for c in range(dim):
                row += load(moved, i * dim + c, column) * (last.strides[c] * dim)
            store(out, i, column, row)
    for group in range(groups):
        seen, at = (group + 1) * tokens // groups, tokens + 3 * dim * group
        scale = tokens / seen  # there are several groups only if masses are equal
        for c in range(dim):
            slack = last.top[c] * (tokens + 4) * 2.0**-23  # the mean's round-off
            for column in range(0, count, WIDTH):
                first, mean = load(moved, c, column), lanes.full(0.0)
                for i in range(seen):
                    mean += (load(moved, i * dim + c, column) - first) * masses[i]
                mean, largest, squares = mean * scale + first, lanes.full(0.0), lanes.full(0.0)
                for i in range(seen):
                    offset = load(moved, i * dim + c, column) - mean
                    largest = lanes.maximum(largest, lanes.absolute(offset))
                    squares += offset * masses[i] * offset
                store(out, at + c, column, mean)
                store(out, at + dim + c, column, largest * _UP + slack)
                store(out, at + 2 * dim + c, column, squares * (scale * _UP))
            for column in range(np.uint64(count)):
                out[at + 2 * dim + c, column] = np.sqrt(out[at + 2 * dim + c, column])


@inlined
def _group_loss(
    last: LastLayer, column: int, scratch: _Scratch, k: int, group: int, sizes: tuple[_Sized, ...]
) -> Lanes:
    """Bound from below a group's losses under a vector of last actions, in the `k`-th sequence."""
    masses, step_costs, groups = sizes
    members, at = len(masses) // len(groups), len(masses) + 3 * len(step_costs) * group
    feed, V, sway, margin, top = last.feed, last.V, last.sway, last.margin, last.top
    tilt, query, scores, dim = last.tilt, last.query, last.scores, len(step_costs)
    moments, gaps, aims, rows = scratch.moments, scratch.gaps, scratch.aims, scratch.rows
    widest, deviation = lanes.full(0.0), lanes.full(0.0)  # of the scores
    for e in range(dim):
        central, slope = load(query, e, column), load(tilt, e, column)
        for c in range(dim):
            score = load(scores, e * dim + c, column)
            central += score * moments[at + c, k]
            slope += lanes.absolute(score) * moments[at + dim + c, k]
        slope += lanes.absolute(central)
        widest += slope * moments[at + dim + e, k]
        deviation += slope * moments[at + 2 * dim + e, k]
    # This is above (e^δ - 1)/δ up to δ = 2, and later leaves the other bound.
    growth = (widest * 0.3 + 0.5) * widest + _UP
    deviation *= growth + lanes.maximum(widest - 1.9, 0.0) * 1e4
    widest, loss = lanes.minimum(widest, 1.0), lanes.full(0.0)
    for e in range(dim):
        by_range = widest * moments[at + dim + e, k]
        by_spread = deviation * moments[at + 2 * dim + e, k]
        store(gaps, e, 0, lanes.minimum(by_range, by_spread))
    for c in range(dim):
        centre, radius = lanes.full(0.0), load(margin, c, column)
        for e in range(dim):
            centre += load(V, c * dim + e, column) * moments[at + e, k]
            radius += load(sway, c * dim + e, column) * load(gaps, e, 0)
        under, over, squares = centre - radius, centre + radius, lanes.full(0.0)
        for i in range(group * members, (group + 1) * members):
            own, row = load(feed, rows[i] + c, column), i * dim + c
            # Of the levels within the bounds, take the nearest to the target.
            near = lanes.maximum(own + under, aims[1, row])
            near = lanes.minimum(lanes.minimum(near, own + over), top[c])
            gap = lanes.floor(lanes.maximum(near, 0.0)) - aims[0, row]
            squares += gap * masses[i] * gap
        loss += squares * step_costs[c]
    return loss


@inlined
def _equal_tokens_loss(
    last: LastLayer, column: int, scratch: _Scratch, k: int, entry: int, step_costs: _Sized
) -> Lanes:
    """Bound from below the losses of a sequence whose tokens are all equal, as `_group_loss` does.

    They share one output, whose loss is its distance to the targets' mean plus their variance.
    """
    dim, loss, means = len(step_costs), lanes.full(0.0), scratch.means
    for c in range(dim):
        centre, margin = load(last.feed, scratch.rows[0] + c, column), load(last.margin, c, column)
        for e in range(dim):
            centre += load(last.V, c * dim + e, column) * scratch.moments[len(scratch.rows) + e, k]
        near = lanes.maximum(centre - margin, np.rint(means[entry, c]))
        near = lanes.minimum(lanes.minimum(near, centre + margin), last.top[c])
        gap = lanes.absolute(lanes.floor(lanes.maximum(near, 0.0)) - means[entry, c])
        gap = lanes.maximum(gap - last.top[c] * np.float32(2.0**-23), 0.0)  # the mean's round-off
        loss += (gap * gap + scratch.variances[entry, c]) * step_costs[c]
    return loss


@inner
def _screen(
    layers: Layers,
    last: LastLayer,
    table: Singles,
    ids: Ids,
    samples: Ids,
    weights: Singles,
    scoring: tuple[Singles, _Sized, _Sized, _Sized],
    limit: float,
    scratch: _Scratch,
    passed: Array,
) -> int:
    """Set the bits of `passed` whose bound on the first law's risk is within `limit`.

    Samples are added one by one, for the nodes and vectors of last actions that are still within
    it. Return how many sequences were moved.
    """
    x, moved, partial, opened = scratch.x, scratch.moved, scratch.partial, scratch.open
    moments, alive, aims, rows = scratch.moments, scratch.alive, scratch.aims, scratch.rows
    targets, masses, step_costs, groups = scoring
    tokens, dim, vectors, work = len(masses), len(step_costs), opened.shape[1] - 1, 0
    for start in range(0, len(passed), COLUMNS):
        for action in range(passed.shape[1]):
            count = min(COLUMNS, len(passed) - start)
            for node in range(count):
                alive[node], opened[node, 0] = node, vectors
                for vector in range(vectors):
                    opened[node, vector + 1] = vector * WIDTH
                    store(partial, node, vector * WIDTH, lanes.full(0.0))
                for column in range(last.size, vectors * WIDTH):
                    partial[node, column] = np.inf
            for entry in range(len(samples)):
                # A sample goes through the layer before last only from the nodes still alive.
                for k in range(count):
                    sequence = ids[entry, start + alive[k]]
                    for row in range(tokens * dim):
                        x[row, k] = table[sequence, row]
                move_columns(layers, action, x, count, moved, scratch.work)
                _write_moments(moved, count, layers.fast.masses, last, moments)
                for row in range(tokens * dim):
                    aims[0, row] = targets[samples[entry], row]
                    aims[1, row] = np.rint(aims[0, row])
                left = 0
                for k in range(count):
                    for i in range(tokens):
                        rows[i] = np.int32(moments[i, k])
                    node, kept, level = alive[k], 0, True
                    for c in range(dim):
                        level &= moments[len(moments) - 1 - c, k] == 0
                    for place in range(opened[node, 0]):
                        column = opened[node, place + 1]
                        if level:
                            loss = _equal_tokens_loss(last, column, scratch, k, entry, step_costs)
                        else:
                            loss, sizes = lanes.full(0.0), (masses, step_costs, groups)
                            for group in range(len(groups)):
                                loss += _group_loss(last, column, scratch, k, group, sizes)
                        so_far = load(partial, node, column) + loss * weights[entry]
                        store(partial, node, column, so_far)
                        opened[node, kept + 1] = column
                        kept += lanes.any_at_most(so_far, limit)
                    opened[node, 0], alive[left] = kept, node
                    left += kept > 0
                work, count = work + count, left
                if count == 0:
                    break
            for k in range(count):
                for column in range(last.size):
                    surviving = partial[alive[k], column] <= np.float32(limit)
                    passed[start + alive[k], action, column >> 3] |= surviving << (7 - column % 8)
    return work
