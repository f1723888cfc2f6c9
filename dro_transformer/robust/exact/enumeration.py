"""The exact worst case over a small grid, by evaluating every move in NumPy."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dro_transformer._support import Floats, Ids, Ints, Levels, distinct_rows
from dro_transformer.layers import TIE_NUDGE, Weights, from_levels, in_steps, to_levels
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Envelopes, ExactAttack, Points, join, rising
from dro_transformer.robust.support import input_count, linear_change, linear_gain, unmoved_points

# With this many inputs and moves an attack takes hundredths of a second, and beyond them branch and
# bound is quicker. It is not exact for a linear path, whose limits are therefore higher.
_MOST_INPUTS, _MOST_MOVES = 2**14, 2**19
_MOST_LINEAR_INPUTS, _MOST_LINEAR_MOVES = 2**18, 2**22
_CACHED_LAYERS = 32


class Enumeration:
    """All moves of each sample to a pair of grid sequences, by rising cost. It serves every model.

    An input need only come within `half_cell` steps of a level: see `Continuous`.
    """

    def __init__(self, setting: Setting, centre: Law, cost: GroundCost, half_cell: float):
        self._setting, self._centre, self._raw = setting, centre, half_cell > 0
        self._linear = linear_gain(setting) > 0
        self._first_layers: dict[object, tuple[Levels, Ids]] = {}
        grid, self._own = setting.grid, to_levels(setting.grid, centre.x)
        firsts, self._kinds = distinct_rows(self._own * ~setting.movable)
        counts = np.broadcast_to(np.where(setting.movable, grid.levels, 1), self._own.shape[1:])
        every = all_indices(counts)
        # One list of inputs for each value of the unmovable coordinates.
        self._inputs = np.where(setting.movable, every, self._own[firsts, None]).astype(np.uint16)

        starts = in_steps(grid, centre.x) + TIE_NUDGE * self._raw
        levels = np.arange(counts.max())
        gaps = np.maximum(abs(levels - starts[..., None]) - half_cell, 0)
        gaps *= levels != self._own[..., None]  # the cells at the ends extend beyond the box
        weights = setting.metric.masses[:, None] * grid.step**2 * setting.movable
        terms = (gaps**2 * weights[..., None]).reshape(len(starts), counts.size, -1)
        moves = np.zeros((len(starts), len(every)))
        for entry, column in enumerate(every.reshape(len(every), -1).T):
            moves += terms[:, entry, column]

        self._targets, self._orders, self._costs = [], [], []
        for y, squares in zip(centre.y, moves, strict=True):
            levels = all_indices(counts := _target_counts(setting, y, cost))
            targets = np.where((counts > 1) & (levels < grid.levels), from_levels(grid, levels), y)
            costs = cost(squares[:, None], ((targets - y) ** 2).sum(axis=2) @ setting.loss.masses)
            self._targets.append(targets)
            self._orders.append(order := np.argsort(costs, axis=None, kind="stable"))
            self._costs.append(costs.ravel()[order])

    @staticmethod
    def fits(setting: Setting, centre: Law, cost: GroundCost) -> bool:
        """Tell whether the moves are few enough to list."""
        linear, inputs = linear_gain(setting) > 0, input_count(setting)
        most_inputs, most_moves = (
            (_MOST_LINEAR_INPUTS, _MOST_LINEAR_MOVES) if linear else (_MOST_INPUTS, _MOST_MOVES)
        )
        if not setting.matched or inputs > most_inputs or (cost.moves_targets and not linear):
            return False
        kinds = len(distinct_rows(to_levels(setting.grid, centre.x) * ~setting.movable)[0])
        digits = np.log2(_target_counts(setting, centre.y, cost)).sum(axis=(1, 2))
        moves = inputs * np.exp2(np.minimum(digits, 99)).sum()
        return bool(kinds * inputs <= most_inputs and moves <= most_moves)

    def attack(self, network: Network, placed: Callable[[Points], Points]) -> ExactAttack:
        """Return a model's exact envelopes. `placed` converts their atoms: see `Sequences`."""
        setting, centre, grid = self._setting, self._centre, self._setting.grid
        distinct, which = self._outputs(network.weights)
        outputs, which = from_levels(grid, distinct), which.reshape(len(self._inputs), -1)
        parts = []
        for sample, kind in enumerate(self._kinds):
            inputs, targets, order = self._inputs[kind], self._targets[sample], self._orders[sample]
            if not self._linear:
                losses = setting.loss(outputs, targets[0])[which[kind]][order]
            else:
                change = linear_change(setting, from_levels(grid, inputs) - centre.x[sample])
                losses = setting.loss((outputs[which[kind]] + change)[:, None], targets)
                losses = losses.ravel()[order]
            kept = np.flatnonzero(rising(losses[: losses.argmax() + 1]))
            rows, columns = np.divmod(order[kept], len(targets))
            atoms = np.stack([inputs[rows], targets[columns]], axis=1)
            costs = self._costs[sample][kept]
            parts.append(Points(np.full(len(kept), sample), costs, losses[kept], atoms))
        vertices = Envelopes.of(join(parts)).vertices
        vertices.atoms[:, 1] = in_steps(grid, vertices.atoms[:, 1])
        unmoved = Envelopes(unmoved_points(network, centre)) if self._raw else None
        return ExactAttack(Envelopes(placed(vertices)), centre.weights, unmoved)

    def _outputs(self, layers: Sequence[Weights]) -> tuple[Levels, Ids]:
        """Return a model's distinct outputs, and which one each input has.

        The results of first layers are cached, since the models of one search share them.
        """
        arrays = (part for part in layers[0]._asdict().values() if part is not None)
        key = tuple((part.shape, part.tobytes()) for part in arrays)
        if (known := self._first_layers.get(key)) is None:
            known = self._advanced(np.concatenate(self._inputs), layers[0])
            if len(self._first_layers) < _CACHED_LAYERS:
                self._first_layers[key] = known
        states, which = known
        for weights in layers[1:]:
            states, merged = self._advanced(states, weights)
            which = merged[which]
        return states, which

    def _advanced(self, states: Levels, weights: Weights) -> tuple[Levels, Ids]:
        """Apply a layer. Return the distinct results, and which one each state has."""
        first, which = distinct_rows(moved := self._setting.layer.advance(states, weights))
        return moved[first], which


def all_indices(counts: Ints) -> Ints:
    """List every array of the shape of `counts` whose entries run from 0 to below those counts."""
    runs = np.cumprod(counts).reshape(counts.shape) // counts
    return np.asarray(np.arange(math.prod(counts.flat))[:, None, None] // runs % counts)


def _target_counts(setting: Setting, y: Floats, cost: GroundCost) -> Ints:
    """Count the values of each entry of targets: its own, and any levels that it may move to."""
    free = np.outer(setting.loss.scored_tokens, setting.scored) & cost.moves_targets
    outside = y != setting.grid.quantize(y)  # as the residual of a linear path may be
    return np.where(free, setting.grid.levels + outside, 1)
