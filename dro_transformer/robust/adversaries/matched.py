"""The region of samples whose tokens are matched by position. Importing this loads numba."""

import itertools
import math
from functools import cached_property

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.layers.compiled import COLUMNS, new_scratch, new_table, new_workspace
from dro_transformer.robust.adversaries import matched_kernels as kernels
from dro_transformer.robust.adversaries.region import JOB_WORK, STACK_ROOM, Region, Report
from dro_transformer.robust.envelopes import Majorant, Points

_MOST_PERMUTATIONS = 120
_LEAF = COLUMNS
_FOUND_ENTRIES = 2**16


class MatchedRegion(Region):
    """Only inputs are searched: for each, the best targets are read off an envelope."""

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
        counts, found = np.full(len(stack), len(orbits.x)), self._room()
        memory = self._tables(), new_workspace(self.layers)
        scratch = new_scratch(self.setting.tokens, self.setting.dim)
        size = kernels.explore(
            orbits,
            self._pricing,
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

    def attempt(self, majorant: Majorant, samples: Ints, atoms: Array) -> Report:
        inputs = atoms[:, 0].reshape(len(atoms), -1).astype(np.float64)
        owners, found = samples * len(self._orders), self._room()
        memory = self._tables(), new_workspace(self.layers)
        kernels.try_inputs(
            self._orbits(), self._pricing, majorant, self.layers, inputs, owners, *memory, found
        )
        return self._report(found, np.empty(0))

    @cached_property
    def _orders(self) -> Ints:
        """The permutations of tokens that change nothing but their order, the identity first."""
        tokens, box = self.setting.tokens, self.input_box().reshape(2, -1, self.setting.dim)
        alike = self.setting.layer.permutable and self.setting.loss.permutable
        alike = alike and (box == box[:, :1]).all()
        if alike and math.factorial(tokens) <= _MOST_PERMUTATIONS:
            return np.array(list(itertools.permutations(range(tokens))))
        return np.arange(tokens)[None]

    @property
    def _walk_steps(self) -> float:
        return float(self.setting.tokens * self.top @ self.free_targets)

    @cached_property
    def _pricing(self) -> kernels.Pricing:
        setting, rows = self.setting, len(self.weights)
        member_work = 1 + rows / 4
        return kernels.Pricing(
            label_weight=self.cost.label_weight,
            squared=self.cost.order == 2,
            least_move=0.0 if self.reach else math.sqrt(self.weights.min()),
            reach=self.reach,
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
        """Return every order of every sample. They are too large to keep for all regions."""
        tokens, count = self.setting.tokens, len(self.atoms) * len(self._orders)
        x, y = (
            np.array(side[:, self._orders], np.float64, order="C").reshape(count, -1)
            for side in (self.inputs, self.atoms[:, 1])
        )
        scored = np.outer(self.setting.loss.masses, self.setting.loss.prices).ravel()
        samples = np.arange(count) // len(self._orders)
        return kernels.Orbits(x, y, samples, self.weights, scored, np.tile(self.top, tokens))

    def _tables(self) -> kernels.Tables:
        rows = len(self.weights)
        return kernels.Tables(
            x=new_table(rows),
            out=new_table(rows),
            spare=new_table(rows),
            sums=np.empty((4, COLUMNS)),
            boxes=np.empty((2, 2, rows)),
            targets=np.empty((4, rows)),
        )

    def _room(self) -> kernels.Found:
        size = 16 + _FOUND_ENTRIES // (2 * len(self.weights))
        atoms = np.empty((size, 2, len(self.weights)))
        return kernels.Found(
            np.empty(size, np.int64), np.empty(size), np.empty(size), atoms, np.zeros(2)
        )

    def _report(self, found: kernels.Found, boxes: Floats) -> Report:
        count = int(found.tally[kernels.POINTS])
        samples, orders = np.divmod(found.members[:count], len(self._orders))
        seen = found.atoms[:count].reshape(count, *self.atoms.shape[1:])
        undo = np.argsort(self._orders[orders])[:, None, :, None]
        atoms = np.take_along_axis(seen, undo, axis=2).astype(self.atoms.dtype)
        points = Points(samples, found.costs[:count], found.losses[:count], atoms)
        return Report(points, float(found.tally[kernels.WORK]), boxes)
