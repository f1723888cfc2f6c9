"""The jobs of branch and bound, on a group of samples that share their unmovable inputs.

Importing this loads numba.
"""

import itertools
import math
from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer.layers import from_levels
from dro_transformer.layers.compiled import COLUMNS, enclose, new_scratch, new_table, new_workspace
from dro_transformer.measures import GroundCost
from dro_transformer.model import Network
from dro_transformer.robust.envelopes import Envelopes, Majorant, Points, join
from dro_transformer.robust.exact import kernels
from dro_transformer.robust.exact.enumeration import all_indices
from dro_transformer.robust.exact.kernels import heights, split

JOB_WORK = 4e5  # in the units of `Budget.work`: about a hundredth of a second
STACK_ROOM = 64  # how many boxes one job may add to its stack


class Report(NamedTuple):
    """The moves that a job found above the majorant, its work, and the boxes that it left."""

    points: Points
    work: float
    boxes: Floats


class Region(ABC):
    """A model's losses around some samples. Jobs change nothing in it, so threads may share it.

    `atoms` holds the samples, with shape (samples, 2, tokens, dim): the levels of their inputs, and
    their targets in steps. `inputs` are in steps too, and need only come within `half_cell` of a
    level.
    """

    def __init__(
        self, network: Network, cost: GroundCost, atoms: Floats, inputs: Floats, half_cell: float
    ):
        self.network, self.layers, self.cost, self.atoms = network, network.packed, cost, atoms
        self.inputs, self.half_cell = inputs, half_cell
        self.setting = setting = network.setting
        self.free_targets = setting.scored & cost.moves_targets
        self.top = setting.grid.levels - 1.0
        self.weights = (setting.metric.masses[:, None] * setting.grid.step**2).ravel()
        (depth, dim, hidden), tokens = self.layers.exact.W.shape, setting.tokens
        pairs = self.layers.exact.V.shape[1] * int(setting.layer.visible.sum())
        self.input_work = depth * (pairs * (dim + 4) + tokens * dim * (hidden + dim)) / 144

    def input_box(self) -> Floats:
        """Return the box of all inputs that the samples may move to, in levels."""
        own, movable = self.atoms[0, 0], self.setting.movable
        ends = np.where(movable, 0.0, own), np.where(movable, self.top, own)
        return np.stack(ends).reshape(2, -1)

    @abstractmethod
    def root(self) -> Floats:
        """Return the box that `explore` starts from."""

    def sweep_work(self) -> float:
        """Return about what `explore` would spend on the root if it could prune nothing."""
        low, high = self.root()
        places = 2.0 ** min(np.log2(high - low + 1).sum(), 200)
        return float(places * (self.input_work + len(self.atoms) * self.sample_work))

    @property
    @abstractmethod
    def sample_work(self) -> float:
        """The work of comparing one point of a box with one sample."""

    @abstractmethod
    def explore(self, majorant: Majorant, boxes: Floats) -> Report:
        """Branch and bound on a stack of boxes, for about `JOB_WORK`."""

    @abstractmethod
    def attempt(self, majorant: Majorant, samples: Ints, atoms: Floats) -> Report:
        """Evaluate moves of `samples` to `atoms`, and report those above `majorant`.

        A subclass may put better targets in place of those given. It may stop before the last move.
        """

    def local_search(self, majorant: Majorant, known: Points, count: int, seed: int) -> Report:
        """Evaluate `count` random changes to the `known` moves, which are sorted by sample."""
        rng, (size, _, tokens, dim) = np.random.default_rng(seed), self.atoms.shape
        samples = rng.integers(size, size=count)
        donors = np.where(rng.random(count) < 0.15, rng.integers(size, size=count), samples)
        parents = known.atoms[rng.integers(*np.searchsorted(known.samples, [donors, donors + 1]))]
        # Each change shifts some share of the entries by one vector, of any length, or undoes them.
        lengths = 3 * self.top * (6 * self.top) ** -rng.random((count, 1, 1, 1))
        shifts = np.rint(lengths * rng.standard_normal((count, 2, 1, dim)))
        shares = (2.0 * tokens * dim) ** -rng.uniform(-0.3, 1, (count, 1, 1, 1))
        own = self.atoms[samples]
        changed = np.where(rng.random(shares.shape) < 0.15, own, parents + shifts)
        moved = np.where(rng.random(parents.shape) < shares, changed, parents)
        free = np.stack([self.setting.movable, self.free_targets])
        counted = np.stack([self.setting.metric.masses, self.setting.loss.masses]) > 0
        atoms = np.where(free[:, None] & counted[..., None], np.clip(moved, 0, self.top), own)
        return self.attempt(majorant, samples, atoms)


_MOST_PERMUTATIONS = 120
_LEAF = COLUMNS
_FOUND_ENTRIES = 2**16


class MatchedRegion(Region):
    """Tokens are matched by position. Boxes hold only inputs, whose best targets are computed."""

    @property
    def sample_work(self) -> float:
        return 1 + self._walk_steps / 100  # few inputs need their targets walked

    def root(self) -> Floats:
        return self.input_box()

    def explore(self, majorant: Majorant, boxes: Floats) -> Report:
        orbits, size = self._orbits(), len(boxes)
        stack = np.empty((size + STACK_ROOM, *boxes.shape[1:]))
        alive = np.empty((len(stack), len(orbits.x)), np.int64)
        stack[:size], alive[:size] = boxes, np.arange(len(orbits.x))
        counts, found = np.full(len(stack), len(orbits.x)), self._empty_hits()
        memory = self._buffers(), new_workspace(self.layers)
        scratch = new_scratch(self.setting.tokens, self.setting.dim)
        size = kernels.explore(
            orbits,
            self._cost_model,
            majorant,
            self.layers,
            stack,
            size,
            alive,
            counts,
            *memory,
            scratch,
            found,
        )
        return self._report(found, stack[:size])

    def attempt(self, majorant: Majorant, samples: Ints, atoms: Floats) -> Report:
        inputs = atoms[:, 0].reshape(len(atoms), -1).astype(np.float64)
        owners, found = samples * len(self._orders), self._empty_hits()
        memory = self._buffers(), new_workspace(self.layers)
        kernels.try_inputs(
            self._orbits(), self._cost_model, majorant, self.layers, inputs, owners, *memory, found
        )
        return self._report(found, np.empty(0))

    @cached_property
    def _orders(self) -> Ints:
        """The permutations that the model and the loss commute with, the identity first."""
        tokens, box = self.setting.tokens, self.input_box().reshape(2, -1, self.setting.dim)
        alike = self.setting.layer.permutable and self.setting.loss.permutable
        alike = alike and (box == box[:, :1]).all()
        if alike and math.factorial(tokens) <= _MOST_PERMUTATIONS:
            return np.array(list(itertools.permutations(range(tokens))))
        return np.arange(tokens)[None]

    @property
    def _walk_steps(self) -> float:
        """The most segments that one input's envelope over targets can have."""
        return float(self.setting.tokens * self.top @ self.free_targets)

    @cached_property
    def _cost_model(self) -> kernels.CostModel:
        setting, rows = self.setting, len(self.weights)
        member_work = 1 + rows / 4
        return kernels.CostModel(
            label_weight=self.cost.label_weight,
            squared=self.cost.order == 2,
            least_move=0.0 if self.half_cell else math.sqrt(self.weights.min()),
            half_cell=self.half_cell,
            dim=setting.dim,
            symmetric=len(self._orders) > 1,
            leaf=float(
                np.clip(JOB_WORK / (self.input_work + member_work * self._walk_steps / 4), 1, _LEAF)
            ),
            input_work=self.input_work + rows / 16,
            box_work=80 * self.input_work,
            member_work=member_work,
            work_limit=JOB_WORK,
        )

    def _orbits(self) -> kernels.Orbits:
        """Return every permutation of every sample. They are too large to keep for all regions."""
        tokens, count = self.setting.tokens, len(self.atoms) * len(self._orders)
        x, y = (
            np.array(side[:, self._orders], np.float64, order="C").reshape(count, -1)
            for side in (self.inputs, self.atoms[:, 1])
        )
        scored = np.outer(self.setting.loss.masses, self.setting.loss.step_costs).ravel()
        samples = np.arange(count) // len(self._orders)
        return kernels.Orbits(x, y, samples, self.weights, scored, np.tile(self.top, tokens))

    def _buffers(self) -> kernels.Buffers:
        rows = len(self.weights)
        return kernels.Buffers(
            x=new_table(rows),
            out=new_table(rows),
            spare=new_table(rows),
            sums=np.empty((4, COLUMNS)),
            boxes=np.empty((2, 2, rows)),
            targets=np.empty((4, rows)),
        )

    def _empty_hits(self) -> kernels.Hits:
        size = 16 + _FOUND_ENTRIES // (2 * len(self.weights))
        atoms = np.empty((size, 2, len(self.weights)))
        return kernels.Hits(
            np.empty(size, np.int64), np.empty(size), np.empty(size), atoms, np.zeros(2)
        )

    def _report(self, found: kernels.Hits, boxes: Floats) -> Report:
        """Turn a kernel's hits into a `Report`, with the tokens in their samples' own order."""
        count = int(found.tally[kernels.POINTS])
        samples, orders = np.divmod(found.members[:count], len(self._orders))
        seen = found.atoms[:count].reshape(count, *self.atoms.shape[1:])
        undo = np.argsort(self._orders[orders])[:, None, :, None]
        atoms = np.take_along_axis(seen, undo, axis=2)
        points = Points(samples, found.costs[:count], found.losses[:count], atoms)
        return Report(points, float(found.tally[kernels.WORK]), boxes)


_BOX_WORK = 1e4  # what Python spends on one box


class UnmatchedRegion(Region):
    """Tokens may change position. Distances are transport problems, and boxes hold targets too."""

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
            samples = self._unpruned(majorant, box)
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

    def attempt(self, majorant: Majorant, samples: Ints, atoms: Floats) -> Report:
        each = self.input_work + 3 * self._transport_work
        count = min(len(samples), 1 + int(JOB_WORK / each))
        points = self._points(samples[:count], atoms[:count])
        above = _above(majorant, points.samples, points.costs, points.losses)
        return Report(points.take(np.flatnonzero(above)), count * each, np.empty(0))

    @property
    def _transport_work(self) -> float:
        """The work of one distance between two sequences."""
        return 15 + self.setting.tokens**3 / 2

    def _costs_and_losses(self, x: Floats, y: Floats, samples: Ints) -> tuple[Floats, Floats]:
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

    def _points(self, samples: Ints, atoms: Floats) -> Points:
        """Return the moves of `samples` to `atoms`, with their costs and losses."""
        return Points(samples, *self._costs_and_losses(atoms[:, 0], atoms[:, 1], samples), atoms)

    def _sweep(self, majorant: Majorant, box: Floats, samples: Ints) -> Points:
        """Evaluate all inputs and targets in a box, and return the moves above the majorant."""
        x, y = _sequences_in(box[:, 0]), _sequences_in(box[:, 1])
        measured = self._costs_and_losses(x[:, None, None], y[:, None], samples)
        owners, costs, losses = np.broadcast_arrays(samples, *measured)
        above = np.nonzero(_above(majorant, owners, costs, losses))
        targets = np.where(self.free_targets, y[above[1]], self.atoms[owners[above], 1])
        atoms = np.stack([x[above[0]], targets], axis=1)
        return Points(owners[above], costs[above], losses[above], atoms)

    def _unpruned(self, majorant: Majorant, box: Floats) -> Ints:
        """Return the samples whose majorant some move into the box might exceed."""
        setting, y = self.setting, self.atoms[:, 1]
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

    def _least_distance(self, box: Floats, own: Floats, counted: Bools) -> Floats:
        """Bound ``W_λ²`` from below: each token goes at least to its nearest on the other side."""
        low, high = box[:, :, None]
        gaps = np.maximum(np.maximum(low - own[:, None], own[:, None] - high), 0.0)
        costs = gaps**2 @ (self.setting.grid.step**2 * counted) + self.setting.metric.travel
        masses = self.setting.metric.masses
        return np.asarray(np.maximum(costs.min(axis=1) @ masses, costs.min(axis=2) @ masses))


def _sequences_in(box: Floats) -> Floats:
    """List the sequences of levels in a box of shape (2, tokens, dim)."""
    return np.asarray(box[0] + all_indices((box[1] - box[0] + 1).astype(np.int64)))


def _above(majorant: Majorant, samples: Ints, costs: Floats, losses: Floats) -> Bools:
    """Tell which moves have a loss above their sample's majorant at their cost."""
    needed = np.empty(costs.size)
    heights(*majorant, samples.flatten(), costs.flatten(), needed)
    return losses > needed.reshape(costs.shape)
