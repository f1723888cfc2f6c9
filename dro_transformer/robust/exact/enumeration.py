"""A small attack on inputs alone, in NumPy: every input is tried, and nothing is compiled."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from dro_transformer._support import Array, Floats, Ids, Ints, Levels, distinct_rows
from dro_transformer.layers import TIE_NUDGE, Weights, from_levels, in_steps
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Envelopes, Plan, Points
from dro_transformer.robust.support import input_count

_MOST_INPUTS = 2**14  # with these an attack takes some hundredths of a second
_MOST_PAIRS = 2**19  # of a sample and an input
_KEPT = 32  # first layers


class Inputs:
    """All inputs that the samples can reach, by rising cost from each. It serves every model.

    An input goes `reach` steps towards a level for free: see `Continuous`.
    """

    def __init__(self, setting: Setting, centre: Law, cost: GroundCost, reach: float):
        grid, self.centre, self.reach = setting.grid, centre, reach
        self._layer, self._firsts = setting.layer, dict[object, tuple[Levels, Ids]]()
        self.own = centre.levels(grid)[:, 0]
        counts = np.tile(np.where(setting.movable, grid.levels, 1), setting.tokens).tolist()
        every = np.column_stack(np.unravel_index(np.arange(math.prod(counts)), counts))
        self.levels = np.where(setting.movable, every.reshape(-1, *self.own.shape[1:]), self.own[0])
        weights = setting.metric.masses[:, None] * grid.step**2 * setting.movable
        starts: Array = in_steps(grid, centre.x) + TIE_NUDGE if reach else self.own
        gaps = np.maximum(abs(np.arange(max(counts)) - starts[..., None]) - reach, 0)
        terms = (gaps**2 * weights[..., None]).reshape(len(starts), len(counts), -1)
        moves = sum(terms[:, entry, levels] for entry, levels in enumerate(every.T))
        self.order = np.argsort(moves, axis=1, kind="stable")
        self.costs = cost(np.take_along_axis(moves, self.order, axis=1), np.zeros(1))

    def after(self, layers: Sequence[Weights]) -> tuple[Levels, Ids]:
        """Return the distinct outputs, and which one each input has. Models share first layers."""
        key = tuple((weight.shape, weight.tobytes()) for weight in layers[0])
        if (known := self._firsts.get(key)) is None:
            known = self._moved(self.levels, layers[0])
            if len(self._firsts) < _KEPT:
                self._firsts[key] = known
        states, kinds = known
        for weights in layers[1:]:
            states, merged = self._moved(states, weights)
            kinds = merged[kinds]
        return states, kinds

    def _moved(self, states: Levels, weights: Weights) -> tuple[Levels, Ids]:
        first, kinds = distinct_rows(moved := self._layer.advance(states, weights))
        return moved[first], kinds

    @staticmethod
    def are_few(setting: Setting, centre: Law, cost: GroundCost) -> bool:
        """Whether this is quick, and covers all that the adversary may do."""
        count = input_count(setting)
        if cost.moves_targets or not (setting.matched and setting.quantized):
            return False
        if count > _MOST_INPUTS or count * len(centre.x) > _MOST_PAIRS or centre.x[0].size > 32:
            return False
        fixed = centre.levels(setting.grid)[:, 0][..., ~setting.movable]
        return bool((fixed == fixed[0]).all())


class PlainAttack(Attack):
    """The exact worst case over a few `Inputs`. `placed` is the support's own."""

    def __init__(self, network: Network, inputs: Inputs, placed: Callable[[Points], Points]):
        setting, centre, count = network.setting, inputs.centre, len(inputs.own)
        grid, everyone = setting.grid, np.arange(count)
        states, kinds = inputs.after(network.weights)
        outputs = from_levels(grid, states)
        tables = (setting.loss(outputs, target)[kinds] for target in centre.y)
        records = [
            _records(table[order]) for table, order in zip(tables, inputs.order, strict=True)
        ]
        samples = np.repeat(everyone, [len(places) for places, _ in records])
        places, losses = map(np.concatenate, zip(*records, strict=True))
        costs = inputs.costs[samples, places]
        kept = _vertices(samples, costs, losses)
        samples, moved = samples[kept], inputs.levels[inputs.order[samples, places][kept]]
        targets = in_steps(grid, centre.y) if inputs.reach else centre.levels(grid)[:, 1]
        atoms = np.stack([moved.astype(targets.dtype), targets[samples]], axis=1)
        found = Points(samples, costs[kept], losses[kept], atoms)
        super().__init__(Envelopes(placed(found)), centre.weights)
        unmoved = setting.loss(network.outputs(centre.x), centre.y)
        own = Points(everyone, np.zeros(count), unmoved, np.stack([inputs.own, targets], axis=1))
        self._unmoved = Envelopes(placed(own)) if inputs.reach else self.envelopes

    def plan(self, budget: float) -> Plan:
        # A sample on the edge of its cell can leave it at any cost above 0, but not for free.
        return (self.envelopes if budget else self._unmoved).spend(self.weights, budget)


def _records(losses: Floats) -> tuple[Ints, Floats]:
    """Return the places and the values of the losses that pass all before them."""
    near = losses[: losses.argmax() + 1]
    places = np.flatnonzero(np.r_[True, near[1:] > np.maximum.accumulate(near[:-1])])
    return places, near[places]


def _vertices(samples: Ints, costs: Floats, losses: Floats) -> Ints:
    """Return the vertices among points whose cost never falls, and whose loss rises, by sample."""
    last_of_cost = (np.diff(samples, append=-1) != 0) | (np.diff(costs, append=0.0) > 0)
    kept = np.flatnonzero(last_of_cost)
    while True:
        linked = np.diff(samples[kept]) == 0
        slopes = np.diff(losses[kept]) / np.where(linked, np.diff(costs[kept]), 1.0)
        below = np.flatnonzero(linked[:-1] & linked[1:] & (slopes[:-1] <= slopes[1:])) + 1
        if not len(below):
            return kept
        kept = np.delete(kept, below)
