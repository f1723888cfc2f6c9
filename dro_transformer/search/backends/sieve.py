"""A cheap first bound on the last two layers, which dismisses nearly all policies of a deep tree.

After a few layers the tokens of a sequence lie close together, so attention is near their mean.
The last layer is then enclosed by its table, with no exponential. It covers the matched case.
Tokens that see the same tokens form a group: all of them or, under a causal mask, each alone.
"""

from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Bools, Ids, Singles
from dro_transformer._support.compiler import WIDTH, kernel, lanes, load, store
from dro_transformer.layers import Layers
from dro_transformer.layers.compiled import (
    COLUMNS,
    LastLayer,
    Workspace,
    move_columns,
    new_table,
    new_workspace,
)
from dro_transformer.search.backends.compiled import CompiledBackend
from dro_transformer.search.backends.plain import Backend
from dro_transformer.search.block import Block

_MAX_SAMPLES = 1024  # so that float32 sums stay accurate


def sieve(
    backend: Backend, layers: Layers, last: LastLayer, block: Block, threshold: float
) -> tuple[Bools, Bools, int]:
    """Mark the pairs of a node and an action that some last action may keep within the threshold.

    Also mark those last actions, and return the number of sequences that were moved.
    """
    assert isinstance(backend, CompiledBackend)
    schedule, scoring, table, ids = (
        backend.objective.schedule,
        backend.scoring,
        block.table,
        block.ids,
    )
    _, tokens, dim = table.shape
    count = min(schedule.starts[1], _MAX_SAMPLES)
    samples = schedule.samples[:count]
    weights = (schedule.weights[:count] * (1 - (count + tokens + 8) * 2.0**-23)).astype(np.float32)
    weights[weights < 1e-8 / count] = 0.0
    scratch = _Scratch(
        x=new_table(tokens * dim),
        moved=new_table(tokens * dim),
        partial=new_table(min(len(ids), COLUMNS), last.feed.shape[1]),
        open=np.empty((COLUMNS, last.feed.shape[1] // WIDTH), np.bool_),
        work=new_workspace(layers),
    )
    passed = np.zeros((len(ids), len(layers.fast.V)), np.bool_)
    lasts = np.zeros(last.size, np.bool_)
    # Rounded up to float32, and clear of its denormal numbers.
    limit = min(threshold / scoring.unit * (1 + 2.0**-22) + 1e-35, 1e30)
    levels, sequences = table.reshape(len(table), -1).astype(np.float32), ids[:, samples].T.copy()
    targets, prices, masses = scoring[:3]
    # Tuples make the numbers of tokens, coordinates and groups constants of the compiled code.
    groups = tokens if backend.setting.layer.causal else 1
    seen = tuple((group + 1) / groups for group in range(groups))  # the mass that each sees
    loss = targets, tuple(masses), tuple(prices), seen
    moves = _sieve(
        layers, last, levels, sequences, samples, weights, loss, limit, scratch, passed, lasts
    )
    return passed, lasts, moves


class _Scratch(NamedTuple):
    x: Singles
    moved: Singles
    partial: Singles  # the loss so far of each node and last action
    open: Bools  # whether any of a node's vector of last actions is still within the limit
    work: Workspace


@kernel
def _sieve(
    layers: Layers,
    last: LastLayer,
    table: Singles,
    ids: Ids,
    samples: Ids,
    weights: Singles,
    scoring: tuple[Singles, tuple[Any, ...], tuple[Any, ...], tuple[float, ...]],
    limit: float,
    scratch: _Scratch,
    passed: Bools,
    lasts: Bools,
) -> int:
    x, moved, partial, is_open = scratch.x, scratch.moved, scratch.partial, scratch.open
    feed, V, tilt, margin, top = last.feed, last.V, last.tilt, last.margin, last.top
    targets, masses, prices, seen = scoring
    groups, members = len(seen), len(masses) // len(seen)
    tokens, dim, strides, work = len(masses), len(prices), last.strides, 0
    alive, rows = np.empty(COLUMNS, np.uint32), np.empty(tokens, np.int64)
    mean, span = np.empty((groups, dim), np.float32), np.empty((groups, dim), np.float32)
    for start in range(0, len(passed), COLUMNS):
        for action in range(passed.shape[1]):
            count = min(COLUMNS, len(passed) - start)
            for node in range(count):
                alive[node] = node
                for column in range(partial.shape[1]):
                    partial[node, column] = 0.0 if column < last.size else np.inf
                for vector in range(is_open.shape[1]):
                    is_open[node, vector] = True
            for entry in range(len(samples)):
                # A sample goes through the layer before last only from the nodes still alive.
                for k in range(count):
                    sequence = ids[entry, start + alive[k]]
                    for row in range(tokens * dim):
                        x[row, k] = table[sequence, row]
                move_columns(layers, action, x, count, moved, scratch.work)
                sample, left = samples[entry], 0
                for k in range(count):
                    for i in range(tokens):
                        rows[i] = 0
                    for c in range(dim):
                        least, most, total = moved[c, k], moved[c, k], 0.0
                        for g in range(groups):
                            for i in range(g * members, (g + 1) * members):
                                level = moved[i * dim + c, k]
                                least, most = min(least, level), max(most, level)
                                total += layers.exact.masses[i] * level
                                rows[i] += np.int64(level) * strides[c] * dim
                            mean[g, c] = total / seen[g] if groups > 1 else total
                            span[g, c] = most - least
                    node, hopeful = alive[k], False
                    for vector in range(is_open.shape[1]):
                        if not is_open[node, vector]:
                            continue
                        column, loss = vector * WIDTH, lanes.full(0.0)
                        for g in range(groups):
                            variation = lanes.full(0.0)
                            for e in range(dim):
                                variation += load(tilt, e, column) * span[g, e]
                            variation = lanes.minimum(variation, 1.0)
                            for c in range(dim):
                                centre, sway = lanes.full(0.0), lanes.full(0.0)
                                for e in range(dim):
                                    centre += load(V, c * dim + e, column) * mean[g, e]
                                    sway += load(last.sway, c * dim + e, column) * span[g, e]
                                radius = sway * variation + load(margin, c, column)
                                under, over, squares = (
                                    centre - radius,
                                    centre + radius,
                                    lanes.full(0.0),
                                )
                                for i in range(g * members, (g + 1) * members):
                                    own, target = (
                                        load(feed, rows[i] + c, column),
                                        targets[sample, i * dim + c],
                                    )
                                    above = lanes.floor(lanes.minimum(own + under, top[c])) - target
                                    below = target - lanes.floor(lanes.maximum(own + over, 0.0))
                                    gap = lanes.maximum(lanes.maximum(above, below), 0.0)
                                    squares += gap * masses[i] * gap
                                loss += squares * prices[c]
                        so_far = load(partial, node, column) + loss * weights[entry]
                        store(partial, node, column, so_far)
                        is_open[node, vector] = lanes.any_at_most(so_far, limit)
                        hopeful |= is_open[node, vector]
                    alive[left] = node
                    left += hopeful
                work, count = work + count, left
                if count == 0:
                    break
            for k in range(count):
                passed[start + alive[k], action] = True
                for column in range(last.size):
                    lasts[column] |= partial[alive[k], column] <= np.float32(limit)
    return work
