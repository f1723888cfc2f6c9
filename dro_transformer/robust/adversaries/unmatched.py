"""The region of samples whose tokens may change position. Importing this loads numba."""

from functools import partial

import numpy as np

from dro_transformer._support import Array, Bools, Floats, Ints, Levels
from dro_transformer.layers import from_levels
from dro_transformer.layers.compiled import enclose, new_scratch
from dro_transformer.robust.adversaries.boxes import split
from dro_transformer.robust.adversaries.region import JOB_WORK, STACK_ROOM, Region, Report
from dro_transformer.robust.envelope_kernels import heights
from dro_transformer.robust.envelopes import Envelopes, Majorant, Points, join

_BOX_WORK = 1e4  # what Python spends on one box


class UnmatchedRegion(Region):
    """Every distance is a transport problem, and a box holds targets as well as inputs."""

    @property
    def sample_work(self) -> float:
        return 2 if self.cost.moves_targets else 2 * self._transport_work

    def root(self) -> Floats:
        highest = np.tile(self.top * self.free_targets, self.setting.tokens)
        return np.hstack([self.input_box(), [0 * highest, highest]])

    def explore(self, majorant: Majorant, boxes: Floats) -> Report:
        size, weights = len(boxes), np.tile(self.weights, 2)
        stack = np.concatenate([boxes, np.empty((STACK_ROOM, *boxes.shape[1:]))])
        found, work = [self._points(np.empty(0, np.int64), self.atoms[:0])], 0.0
        while 0 < size < len(stack) and work < JOB_WORK:
            box = stack[size - 1].reshape(2, *self.atoms.shape[1:])
            samples = self._at_risk(majorant, box)
            work += _BOX_WORK + 40 * self.input_work + len(self.atoms) * self._transport_work / 2
            inputs, targets = np.exp2(np.log2(box[1] - box[0] + 1).sum(axis=(1, 2)).clip(0, 99))
            transports = (inputs + targets) * len(samples) + inputs * targets
            if not self.cost.moves_targets:
                transports = 2 * inputs * len(samples)
            cost = transports * self._transport_work + 2 * inputs * targets * len(samples)
            if len(samples) and cost > JOB_WORK / 2 and inputs * targets > 1:
                split(stack, size - 1, weights, self.setting.dim, False)
                size += 1
                continue
            if len(samples):
                found.append(self._sweep(majorant, box, samples))
                work += cost
            size -= 1
        return Report(Envelopes.of(join(found)).vertices, work, stack[:size])

    def attempt(self, majorant: Majorant, samples: Ints, atoms: Levels) -> Report:
        each = self.input_work + 3 * self._transport_work
        count = min(len(samples), 1 + int(JOB_WORK / each))
        points = self._points(samples[:count], atoms[:count])
        above = _above(majorant, points.samples, points.costs, points.losses)
        return Report(points.take(np.flatnonzero(above)), count * each, np.empty(0))

    @property
    def _transport_work(self) -> float:
        return 15 + self.setting.tokens**3 / 2

    def _measure(self, x: Levels, y: Levels, samples: Ints) -> tuple[Floats, Floats]:
        """Return the costs and losses of moves to `x` and `y`, broadcasting over leading axes."""
        setting, value = self.setting, partial(from_levels, self.setting.grid)
        own = value(self.atoms[samples])
        out = self.network.outputs(value(x).reshape(-1, *x.shape[-2:])).reshape(x.shape)
        moved = setting.metric.squared(value(x), own[..., 0, :, :])
        if not self.cost.moves_targets:
            return self.cost(moved, 0 * moved), setting.loss(out, own[..., 1, :, :])
        shifted = setting.metric.squared(
            value(y) * setting.scored, own[..., 1, :, :] * setting.scored
        )
        return self.cost(moved, shifted), setting.loss(out, value(y))

    def _points(self, samples: Ints, atoms: Levels) -> Points:
        return Points(samples, *self._measure(atoms[:, 0], atoms[:, 1], samples), atoms)

    def _sweep(self, majorant: Majorant, box: Floats, samples: Ints) -> Points:
        """Return the points above the majorant, among all inputs and targets in a box."""
        x, y = _contents(box[:, 0]), _contents(box[:, 1])
        measured = self._measure(x[:, None, None], y[:, None], samples)
        owners, costs, losses = np.broadcast_arrays(samples, *measured)
        above = np.nonzero(_above(majorant, owners, costs, losses))
        targets = np.where(self.free_targets, y[above[1]], self.atoms[owners[above], 1])
        atoms = np.stack([x[above[0]], targets], axis=1)
        return Points(owners[above], costs[above], losses[above], atoms)

    def _at_risk(self, majorant: Majorant, box: Floats) -> Ints:
        """Return the samples whose majorant a point in the box might pass."""
        setting, y = self.setting, self.atoms[:, 1].astype(np.float64)
        out, scratch = box[:, 0].reshape(2, -1).copy(), new_scratch(setting.tokens, setting.dim)
        for layer in range(len(self.layers.exact.V)):
            enclose(self.layers.exact, layer, out, scratch)
        low, high = out.reshape(box[:, 0].shape)
        least, most = box[:, 1, None] if self.cost.moves_targets else (y, y)
        # Leaving every token in its position is one transport plan, so it bounds the loss.
        misses = np.maximum(high - least, most - low) * setting.grid.step * setting.scored
        moved = self._least_distance(box[:, 0], self.atoms[:, 0], np.ones(setting.dim, bool))
        shifted = self._least_distance(box[:, 1], y, self.free_targets)
        costs, losses = self.cost(moved, shifted), (misses**2).sum(-1) @ setting.metric.masses
        return np.flatnonzero(
            _above(majorant, *np.broadcast_arrays(np.arange(len(y)), costs, losses))
        )

    def _least_distance(self, box: Floats, own: Array, counted: Bools) -> Floats:
        """Bound ``W_λ²`` from below: each token goes at least to its nearest on the other side."""
        low, high = box[:, :, None]
        gaps = np.maximum(np.maximum(low - own[:, None], own[:, None] - high), 0.0)
        costs = gaps**2 @ (self.setting.grid.step**2 * counted) + self.setting.metric.travel
        masses = self.setting.metric.masses
        return np.asarray(np.maximum(costs.min(axis=1) @ masses, costs.min(axis=2) @ masses))


def _contents(box: Floats) -> Levels:
    """List the sequences in a box of shape (2, tokens, dim)."""
    sizes = (box[1] - box[0] + 1).astype(np.int64)
    runs = np.cumprod(sizes).reshape(sizes.shape) // sizes
    return np.asarray(box[0] + np.arange(sizes.prod())[:, None, None] // runs % sizes, np.uint16)


def _above(majorant: Majorant, samples: Ints, costs: Floats, losses: Floats) -> Bools:
    needed = np.empty(costs.size)
    heights(*majorant, samples.flatten(), costs.flatten(), needed)
    return losses > needed.reshape(costs.shape)
