"""What a group of samples can reach: all grid sequences that share their unmovable coordinates."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.measures import GroundCost
from dro_transformer.model import Network
from dro_transformer.robust.envelopes import Majorant, Points

JOB_WORK = 4e5  # in the units of `Run.work`: about a hundredth of a second
STACK_ROOM = 64  # how many boxes one job may add to its stack


class Report(NamedTuple):
    """What a job found, what it cost, and the stack of boxes that it has yet to clear."""

    points: Points
    work: float
    boxes: Floats


class Region(ABC):
    """A model's losses around some samples. Jobs change nothing in it, so threads may share it.

    `atoms` holds the samples, with shape (samples, 2, tokens, dim): the levels of their inputs, and
    their targets in steps. Their `inputs`, in steps, get to any level within `reach` for free.
    """

    def __init__(
        self, network: Network, cost: GroundCost, atoms: Array, inputs: Floats, reach: float
    ):
        self.network, self.layers, self.cost, self.atoms = network, network.packed, cost, atoms
        self.inputs, self.reach = inputs, reach
        self.setting = setting = network.setting
        self.free_targets = setting.scored & cost.moves_targets
        self.top = setting.grid.levels - 1.0
        self.weights = (setting.metric.masses[:, None] * setting.grid.step**2).ravel()
        (depth, dim, hidden), tokens = self.layers.exact.W.shape, setting.tokens
        pairs = self.layers.exact.V.shape[1] * int(setting.layer.visible.sum())
        self.input_work = depth * (pairs * (dim + 4) + tokens * dim * (hidden + dim)) / 144

    def input_box(self) -> Floats:
        """Return the box of all inputs that the samples can reach."""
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
        """Clear boxes from the top of a stack, and report their points above `majorant`."""

    @abstractmethod
    def attempt(self, majorant: Majorant, samples: Ints, atoms: Array) -> Report:
        """Try moving each of `samples` to, or near, its atom. This may stop before the last."""

    def climb(self, majorant: Majorant, known: Points, count: int, seed: int) -> Report:
        """Try `count` random changes to the places that are `known`, which are sorted by sample."""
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
        return self.attempt(majorant, samples, atoms.astype(self.atoms.dtype))
