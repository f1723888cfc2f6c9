"""The compiled back end and its kernels, whose oracle is the NumPy one. This loads numba."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dro_transformer._support import (
    Array,
    Bools,
    Floats,
    Ids,
    Ints,
    Levels,
    OutOfTime,
    Singles,
    as_words,
)
from dro_transformer._support.compiler import WIDTH, Lanes, inner, kernel, lanes, load, store
from dro_transformer.layers import Weights, weight_shapes
from dro_transformer.layers.compiled import (
    COLUMNS,
    FastLayers,
    Layers,
    advance,
    enclose_columns,
    new_table,
    new_workspace,
    pack,
)
from dro_transformer.search.backends import Backend
from dro_transformer.search.objective import Schedule

FARTHEST = 1e9  # grid steps: a target beyond is bounded as if it were there, lest float32 overflow


class Scoring(NamedTuple):
    """The loss on levels in float32, as a multiple of `unit` that rounding cannot make too large.

    `step_costs` is the cost of one squared level in each coordinate, and `travel` that of a change
    of position. `targets` has one row for each sample.
    """

    targets: Singles
    step_costs: Singles
    masses: Singles
    travel: Singles
    unit: float
    matched: bool


class CompiledBackend(Backend):
    """The layers for which `Layer.has_kernels`, and the squared loss, in vector kernels."""

    compiled = True

    def prepare(self, weights: Weights) -> Layers:
        return pack(self.setting.layer, weights)

    def advance(self, actions: Layers, table: Levels) -> Levels:
        return advance(actions, table)

    def bound_last(
        self, actions: Layers, table: Levels, ids: Ids, wanted: Bools, threshold: float
    ) -> tuple[Floats, int]:
        (_, tokens, dim), room = table.shape, len(ids) + 2 * COLUMNS
        queue = Queue(
            sequences=np.empty(room, np.uint32),
            samples=np.empty(room, np.uint32),
            held=np.full(COLUMNS, -1),
            **{name: new_table(tokens * dim) for name in ("x", "y", "low", "high")},
            work=new_workspace(actions).lanes,
            nearest=new_table(tokens),
            losses=new_table(1, room),
        )
        nodes = table.reshape(len(table), -1).astype(np.float32), ids.T.copy()
        bounds = np.full((len(actions.fast.V), len(ids)), np.inf)
        schedule = self.objective.schedule
        return bounds, bound_last(
            actions.fast, *nodes, schedule, self.scoring, threshold, queue, wanted, bounds
        )

    def branch(
        self, ids: Ids, transitions: Ids, wanted: Bools, threshold: float
    ) -> tuple[Ids, Ints]:
        children = np.empty((wanted.size, ids.shape[1]), np.uint32)
        kept = np.empty(wanted.size, np.int64)
        pool = self.objective.schedule, self.objective.features
        count = list_children(ids, transitions, wanted, *pool, threshold, children, kept)
        return children[:count], kept[:count]

    def distinct(self, rows: Array) -> tuple[Ids, Ids]:
        slots = np.full(1 << (2 * len(rows)).bit_length(), -1, np.int32)
        first, kinds = np.empty(len(rows), np.uint32), np.empty(len(rows), np.uint32)
        count = number_rows(np.require(as_words(rows), requirements="W"), slots, first, kinds)
        return first[:count], kinds

    def load(self) -> None:
        """Load each kernel by a tiny call. If one raises `OutOfTime`, still ask for the others."""
        setting, table = self.setting, self.objective.x[:1]
        zeros = (np.zeros((1, *shape)) for shape in weight_shapes(setting.dim, 1, 1).values())
        actions, wanted = self.prepare(Weights(*zeros)), np.zeros((1, 1), bool)
        ids, late = np.zeros((1, len(self.objective)), np.uint32), False
        for call in (
            partial(self.distinct, table),
            partial(self.advance, actions, table),
            partial(self.branch, ids, ids, wanted, 0.0),
            partial(self.bound_last, actions, table, ids, wanted, 0.0),
        ):
            try:
                call()
            except OutOfTime:
                late = True
        if late:
            raise OutOfTime

    @cached_property
    def scoring(self) -> Scoring:
        """The targets and the loss's weights in float32, rounded so that losses can only fall."""
        setting, steps = self.setting, self.objective.steps.reshape(len(self.objective), -1)
        unit = setting.diameter**2
        step_costs = setting.loss.step_costs / unit
        travel = np.minimum(setting.metric.travel / unit, 1e6)
        # Tiny terms are dropped, since float32 does not round them to a relative error.
        step_costs[step_costs < 1e-30], travel[travel < 1e-30] = 0.0, 0.0
        roundings = setting.tokens + setting.dim + 8
        top = np.tile(setting.grid.levels - 1, setting.tokens)
        inside = np.clip(steps, 0, top)
        if (offsets := inside - (levels := np.rint(inside))).any():
            # A target off the grid moves towards its level, to a number that float32 holds. It
            # leaves other levels by less than a quantum, and they are half a step away or more.
            quantum = 2.0 ** (int(setting.grid.levels.max()).bit_length() - 23)
            levels += np.trunc(offsets / quantum) * quantum
            roundings += int(4 * quantum * 2**23)
        steps = np.where(steps == inside, levels, towards_box(steps, top))
        arrays = (steps, step_costs, setting.loss.masses, travel)
        singles = (np.array(array, np.float32, order="C") for array in arrays)
        return Scoring._make([*singles, unit * (1 - roundings * 2.0**-23), setting.matched])


def towards_box(steps: Floats, top: Array) -> Singles:
    """Round targets to float32 so that one outside ``[0, top]`` comes no further from any level."""
    near, inside = np.clip(steps, -FARTHEST, FARTHEST).astype(np.float32), np.clip(steps, 0, top)
    return np.asarray(
        np.where(steps == inside, near, np.nextafter(near, inside.astype(np.float32)))
    )


@inner
def number_rows(words: Array, slots: Array, first: Ids, kinds: Ids) -> int:
    """Number the distinct rows in order of appearance. The hash table compares whole rows."""
    count, mask = 0, len(slots) - 1
    for row in range(len(words)):
        code = np.uint64(0)
        for word in range(words.shape[1]):
            code = (code ^ words[row, word]) * np.uint64(0x9E3779B97F4A7C15)
            code ^= code >> np.uint64(29)
        slot = np.int64(code * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)) & mask
        while slots[slot] >= 0:
            difference = np.uint64(0)
            for word in range(words.shape[1]):
                difference |= words[row, word] ^ words[first[slots[slot]], word]
            if difference == 0:
                break
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot], first[count] = count, row
            count += 1
        kinds[row] = slots[slot]
    return count


@kernel
def list_children(
    ids: Ids,
    transitions: Ids,
    wanted: Bools,
    schedule: Schedule,
    features: Floats,
    threshold: float,
    children: Ids,
    kept: Ints,
) -> int:
    """List the children of some nodes whose lower bound is within the threshold, and count them.

    Samples whose sequences have merged share every later output. Their loss is then at least the
    spread of their targets about its mean, whatever the remaining layers do.

    `ids` (nodes, samples) and `transitions` (actions, sequences) index sequences. Each `wanted`
    child that is listed gets a row of `children`, and ``node * actions + action`` in `kept`.
    """
    order, weights, starts = schedule.samples, schedule.weights, schedule.starts
    stamps, groups = np.zeros(transitions.size, np.uint32), np.empty(transitions.size, np.uint32)
    means, masses = np.empty(features.shape), np.empty(len(features))
    count = stamp = 0
    for node in range(len(ids)):
        for action in range(len(transitions)):
            if not wanted[node, action]:
                continue
            for sample in range(ids.shape[1]):
                children[count, sample] = transitions[action, ids[node, sample]]
            law, spread = 0, 0.0
            while law < len(starts) - 1 and spread <= threshold:
                entry, spread, stamp = starts[law], 0.0, stamp + 1
                while entry < starts[law + 1] and spread <= threshold:
                    sample, weight = order[entry], weights[entry]
                    sequence = children[count, sample]
                    if stamps[sequence] != stamp:
                        stamps[sequence], groups[sequence], masses[sample] = stamp, sample, weight
                        for c in range(features.shape[1]):
                            means[sample, c] = features[sample, c]
                    else:  # Welford's update of the group's mean and spread
                        group, distance = groups[sequence], 0.0
                        share = weight / (masses[group] + weight)
                        for c in range(features.shape[1]):
                            offset = features[sample, c] - means[group, c]
                            means[group, c] += share * offset
                            distance += offset * offset
                        spread += masses[group] * share * distance
                        masses[group] += weight
                    entry += 1
                law += 1
            if spread <= threshold:
                kept[count] = node * len(transitions) + action
                count += 1
    return count


class Queue(NamedTuple):
    """Scratch memory for `bound_last`: pairs of a sequence and a target, and their losses."""

    sequences: Ids
    samples: Ids
    held: Ints  # the sample whose target each column of `y` holds
    x: Singles
    y: Singles
    low: Singles
    high: Singles
    work: Singles
    nearest: Singles
    losses: Singles


@inner
def _squared_gap(queue: Queue, step_costs: Singles, i: int, j: int, column: int) -> Lanes:
    """Bound the squared distance from output token `i` to target token `j`, from below."""
    dim, total = len(step_costs), lanes.full(0.0)
    for c in range(dim):
        target = load(queue.y, j * dim + c, column)
        above = load(queue.low, i * dim + c, column) - target
        below = target - load(queue.high, i * dim + c, column)
        gap = lanes.maximum(lanes.maximum(above, below), 0.0)
        total += gap * gap * step_costs[c]
    return total


@inner
def _bound_losses(queue: Queue, scoring: Scoring, count: int, offset: int) -> None:
    """Write lower bounds on the losses of `count` columns to ``queue.losses``, from `offset` on."""
    masses, nearest = scoring.masses, queue.nearest
    for column in range(0, count, WIDTH):
        sent = lanes.full(0.0)
        if scoring.matched:
            for i in range(len(masses)):
                sent += _squared_gap(queue, scoring.step_costs, i, i, column) * masses[i]
        else:
            # No plan is cheaper than sending each output, or each target, to its nearest partner.
            for j in range(len(masses)):
                store(nearest, j, 0, lanes.full(np.inf))
            for i in range(len(masses)):
                least = lanes.full(np.inf)
                for j in range(len(masses)):
                    cost = (
                        _squared_gap(queue, scoring.step_costs, i, j, column) + scoring.travel[i, j]
                    )
                    least = lanes.minimum(least, cost)
                    store(nearest, j, 0, lanes.minimum(load(nearest, j, 0), cost))
                sent += least * masses[i]
            received = lanes.full(0.0)
            for j in range(len(masses)):
                received += load(nearest, j, 0) * masses[j]
            sent = lanes.maximum(sent, received)
        store(queue.losses, 0, offset + column, sent)


@inner
def _score_queue(
    fast: FastLayers, action: int, table: Singles, scoring: Scoring, queue: Queue, size: int
) -> None:
    """Bound the losses of the first `size` pairs of a sequence and a sample in the queue."""
    x, y, held, targets = queue.x, queue.y, queue.held, scoring.targets
    sequences, samples = queue.sequences, queue.samples
    for start in range(0, size, COLUMNS):
        width = min(COLUMNS, size - start)
        for column in range(width):
            sequence, sample = sequences[start + column], samples[start + column]
            for row in range(len(x)):
                x[row, column] = table[sequence, row]
            if held[column] != sample:
                held[column] = sample
                for row in range(len(y)):
                    y[row, column] = targets[sample, row]
        enclose_columns(fast, action, x, width, queue.low, queue.high, queue.work)
        _bound_losses(queue, scoring, width, start)


@kernel
def bound_last(
    fast: FastLayers,
    table: Singles,
    ids: Ids,
    schedule: Schedule,
    scoring: Scoring,
    threshold: float,
    queue: Queue,
    wanted: Bools,
    bounds: Floats,
) -> int:
    """Bound the objective of each last action from each node, and return how many losses it took.

    `ids` (samples, nodes) indexes the sequences in `table`. `bounds` (actions, nodes) gets a lower
    bound, or keeps its infinity where it is not `wanted` or a partial sum passed the threshold.
    """
    order, weights, starts = schedule.samples, schedule.weights, schedule.starts
    sequences, samples, losses = queue.sequences, queue.samples, queue.losses
    nodes = ids.shape[1]
    alive, partial, bound = np.empty(nodes, np.uint32), np.empty(nodes), np.zeros(nodes)
    # A sequence's ticket counts the pairs queued before it last was, in the whole call.
    tickets, places = np.full(len(table), -1), np.empty(len(sequences), np.uint32)
    issued = work = 0
    for action in range(len(bounds)):
        count = 0
        for node in range(nodes):
            alive[count], bound[node] = node, 0.0
            count += wanted[action, node]
        for law in range(len(starts) - 1):
            for k in range(count):
                partial[k] = 0.0
            entry = starts[law]
            while count > 0 and entry < starts[law + 1]:
                # Take more samples at once as few nodes are left, so that the lanes stay full.
                columns = min(WIDTH + (entry - starts[law]) // 4, COLUMNS)
                span = min(max(columns // count, 1), starts[law + 1] - entry)
                # Queue each pair of a sequence and a sample once, however many nodes share it.
                size = 0
                for step in range(span):
                    sample, fresh = order[entry + step], issued + size
                    for k in range(count):
                        sequence = ids[sample, alive[k]]
                        new = tickets[sequence] < fresh
                        ticket = max(tickets[sequence], (issued + size) * new)
                        tickets[sequence], places[step * count + k] = ticket, ticket - issued
                        sequences[size], samples[size] = sequence, sample
                        size += new
                _score_queue(fast, action, table, scoring, queue, size)
                for step in range(span):
                    weight = weights[entry + step] * scoring.unit
                    for k in range(count):
                        partial[k] += weight * losses[0, places[step * count + k]]
                issued, work, entry = issued + size, work + span * count, entry + span
                left = 0
                for k in range(count):
                    alive[left], partial[left] = alive[k], partial[k]
                    left += partial[k] <= threshold
                count = left
            for k in range(count):
                bound[alive[k]] = max(bound[alive[k]], partial[k])
        for k in range(count):
            bounds[action, alive[k]] = bound[alive[k]]
    return work
