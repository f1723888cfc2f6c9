"""The support of all quantized measures.

A quantized measure is a multiset of ``ℓ`` cells, each a position and a grid point. It is held as a
sequence of ``ℓ`` tokens of equal mass, with the position's index as one more coordinate.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from dro_transformer._support import (
    Bools,
    Floats,
    Ints,
    Levels,
    LimitError,
    format_count,
    read_only,
)
from dro_transformer.data import Dataset
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost, Law, Measure, MeasureLaw
from dro_transformer.model import Network, Setting, Units
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.envelopes import Plan
from dro_transformer.robust.limits import MAX_MEASURE_WORK, require_table

_REMEDY = "Use fewer levels or tokens or a lower resolution, or the support 'sequences'."


class Measures(Table):
    """Mass may go to any pair of measures. A cell keeps its position's unmovable coordinates."""

    name, of_sequences = "measures", False
    words = "around the data rounded to the grid, over all quantized measures"

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost):
        super().__init__(setting, samples, cost)
        setting.require_movable_positions("support='measures'", "Use the support 'sequences'.")
        x, y = self.centre.levels(setting.grid).swapaxes(0, 1)
        fixed, kinds = np.unique(x * ~setting.movable, axis=0, return_inverse=True)
        labels, label_of = np.unique(y, axis=0, return_inverse=True)
        each = self._count(setting.movable)
        targets = self._count(setting.scored) if cost.moves_targets else len(labels)
        inputs, count = len(fixed) * each, len(x)
        transports = inputs * targets + count * (inputs + targets)
        if transports * setting.resolution**2 > MAX_MEASURE_WORK:
            raise LimitError(
                f"support='measures' needs {format_count(transports)} distances between measures "
                f"or more. The limit is {MAX_MEASURE_WORK:,} over the square of the resolution, "
                f"which is {setting.resolution:,}. {_REMEDY}"
            )
        require_table(count, inputs * targets, "pairs of measures", _REMEDY)

        self._x = np.concatenate([self._all(base, setting.movable) for base in fixed])
        self._y = self._all(y[0], setting.scored) if cost.moves_targets else self._lift(labels)
        moved = self._distances(self._lift(x), self._x, np.ones(setting.dim, bool))
        moved[kinds.reshape(-1, 1) != np.arange(inputs) // each] = np.inf
        if cost.moves_targets:
            shifted = self._distances(self._lift(y), self._y, setting.scored)
        else:
            shifted = 1.0 * (label_of.reshape(-1, 1) != np.arange(targets))
        self.costs = cost(moved[:, :, None], shifted[:, None]).reshape(count, -1)

    def losses(self, network: Network) -> Floats:
        setting, out = self.setting, self._x.copy()
        layer = replace(setting.layer, masses=np.full(setting.resolution, 1 / setting.resolution))
        for weights in network.weights:
            out[..., :-1] = layer.advance(out[..., :-1], weights)
        return self._distances(out, self._y, setting.scored).ravel()

    def atoms(self, places: Ints) -> Levels:
        inputs, targets = np.divmod(places, len(self._y))
        return np.stack([self._x[inputs], self._y[targets]], axis=1)

    def in_units(self, plan: Plan, like: Dataset) -> MeasureLaw:
        setting, atoms = self.setting, plan.points.atoms

        def measure(cells: Levels, units: Units) -> Measure:
            points = units.from_box(from_levels(setting.grid, cells[:, :-1]))
            return Measure((cells[:, -1] + 1) / setting.tokens, points)

        return MeasureLaw(
            tuple(measure(cells, setting.inputs) for cells in atoms[:, 0]),
            tuple(measure(cells, setting.targets) for cells in atoms[:, 1]),
            read_only(plan.masses),
        )

    def _count(self, free: Bools) -> int:
        """Count the measures on the `free` coordinates. A count far past any limit is cut short."""
        setting = self.setting
        cells = min(setting.tokens * math.prod(setting.grid.levels[free].tolist()), 10**30)
        return math.comb(setting.resolution + cells - 1, min(setting.resolution, cells - 1, 64))

    def _all(self, base: Levels, free: Bools) -> Levels:
        """List the measures whose cells differ from a sequence only in the `free` coordinates."""
        levels = self.setting.grid.levels
        choices = [
            [*(range(levels[c]) if free[c] else [level] for c, level in enumerate(token)), [i]]
            for i, token in enumerate(base)
        ]
        cells = [cell for choice in choices for cell in itertools.product(*choice)]
        measures = itertools.combinations_with_replacement(cells, self.setting.resolution)
        return np.array(list(measures), np.uint16)

    def _lift(self, sequences: Levels) -> Levels:
        owners = np.repeat(np.arange(self.setting.tokens), self.setting.metric.counts)
        positions = np.broadcast_to(owners[:, None], (len(sequences), len(owners), 1))
        return np.concatenate([sequences[:, owners], positions], axis=2).astype(np.uint16)

    def _distances(self, first: Levels, second: Levels, counted: Bools) -> Floats:
        """Return the table of ``W_λ²`` between two lists of measures."""
        from dro_transformer.measures.compiled import squared_distances

        setting, units = self.setting, self.setting.resolution
        spacing = math.sqrt(setting.position_weight) / setting.tokens
        scale = np.append(setting.grid.step * counted, spacing)
        here = np.repeat(first * scale, len(second), axis=0)
        there = np.tile(second * scale, (len(first), 1, 1))
        table = np.empty(len(here))
        squared_distances(here, there, np.ones(units, np.int64), np.zeros((units, units)), table)
        return table.reshape(len(first), len(second))
