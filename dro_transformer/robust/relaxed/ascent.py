"""What the token-wise bound and its attack share: a model, samples, and the places open to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer.layers import linearize
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network
from dro_transformer.robust.envelopes import Envelopes, Points, join

_INSIDE = 1e-6  # of a step: how far inside a cell an input is put, so that it rounds to that cell


@dataclass(frozen=True, eq=False)
class Territory:
    """Samples that may move in a matched setting: to grid points, or else anywhere in the box."""

    network: Network
    centre: Law
    cost: GroundCost
    on_grid: bool

    @cached_property
    def own(self) -> Points:
        """The samples where they are. Atoms hold values in the box."""
        x, y, count = self.centre.x, self.centre.y, len(self.centre.weights)
        losses = self.network.setting.loss(self.network.outputs(x), y)
        return Points(np.arange(count), np.zeros(count), losses, np.stack([x, y], axis=1))

    @cached_property
    def masses(self) -> Floats:
        """The weight of each token in the distance between inputs."""
        return self.network.setting.metric.masses

    @cached_property
    def shares(self) -> Floats:
        """The weight of each token in the loss, and in the distance between targets."""
        return self.network.setting.loss.masses

    def squared(self, moves: Floats) -> Floats:
        """Return the squared length of moves of the input."""
        return np.asarray(np.vecdot(moves, moves) @ self.masses)

    def place(self, wanted: Floats, own: Floats) -> Floats:
        """Return the allowed inputs nearest to `own` that the model sees as it sees `wanted`."""
        setting = self.network.setting
        seen = setting.layer.settle(wanted)
        if setting.quantized and not self.on_grid:
            half = (0.5 - _INSIDE) * setting.grid.step
            stays = seen == setting.layer.settle(own)
            seen = np.where(stays, own, np.clip(own, seen - half, seen + half))
        return np.where(setting.movable, seen, own)

    def flee(self, outputs: Floats, y: Floats, price: Floats) -> Floats:
        """Return the targets of greatest ``loss - price · squared move``, for finite prices."""
        setting = self.network.setting
        grid, stretch = setting.grid, 1 / np.maximum(price - 1, 1e-30)
        down = np.where(price > 1, y - np.maximum(outputs - y, 0) * stretch, -np.inf)
        up = np.where(price > 1, y + np.maximum(y - outputs, 0) * stretch, np.inf)
        down, up = (np.clip(side, grid.low, grid.high) for side in (down, up))
        if self.on_grid:
            down, up = setting.layer.settle(down), setting.layer.settle(up)
        lower, higher = ((outputs - side) ** 2 - price * (side - y) ** 2 for side in (down, up))
        counted = setting.scored & (self.shares[:, None] > 0)
        return np.where(counted, np.where(lower >= higher, down, up), y)


_RATES = np.geomspace(3.0, 0.3, 8)  # of the gradient steps, in lengths of the move
_TRIES = 24
_TARGET_PRICES = 8


class Starts(NamedTuple):
    """Which samples to move, the length of each move, and a first guess at it."""

    samples: Ints
    lengths: Floats
    moves: Floats


def start_work(territory: Territory) -> float:
    """Return the work of climbing from one start."""
    setting, layers = territory.network.setting, len(territory.network.weights)
    passes = 3 * len(_RATES) + _TRIES
    return passes * setting.tokens * (layers * (setting.tokens / 3 + 2 * setting.dim) + 3)


@np.errstate(over="ignore", invalid="ignore", under="ignore")
def climb(territory: Territory, starts: Starts, price: float, seed: int) -> Points:
    """Climb from each start, for a high ``loss - price · cost``. Return the best places seen."""
    rng, samples = np.random.default_rng(seed), starts.samples
    x, y = territory.centre.x[samples], territory.centre.y[samples]
    fleeing = None
    if territory.cost.moves_targets:
        fleeing = np.exp(rng.uniform(-1, 3, (len(x), 1, 1)))
    inputs = territory.place(x + _ascend(territory, starts, fleeing), x)
    found = _points(territory, samples, inputs, rng)
    worth = _worth(territory, x, y, inputs, fleeing, price)
    for _ in range(_TRIES):
        trial = territory.place(_changed(territory, inputs, x, rng), x)
        tried = _worth(territory, x, y, trial, fleeing, price)
        inputs[tried > worth], worth = trial[tried > worth], np.maximum(worth, tried)
    own = territory.own.take(np.unique(samples))
    return Envelopes.of(join([own, found, _points(territory, samples, inputs, rng)])).vertices


def _ascend(territory: Territory, starts: Starts, fleeing: Floats | None) -> Floats:
    """Return moves of the given lengths, improved by projected gradient steps."""
    network, setting = territory.network, territory.network.setting
    x, y = territory.centre.x[starts.samples], territory.centre.y[starts.samples]
    least, most = ((end - x) * setting.movable for end in (setting.grid.low, setting.grid.high))
    importance = (territory.shares[:, None] * setting.scored) / territory.masses[:, None]

    def projected(moves: Floats) -> Floats:
        for _ in range(4):  # what the walls cut off is given to the other entries
            inside = np.clip(moves, least, most)
            shrink = starts.lengths / np.sqrt(territory.squared(inside) + 1e-300)
            moves = moves * np.minimum(shrink, 1.5)[:, None, None]
        return np.clip(moves, least, most)

    moves = projected(starts.moves)
    for rate in _RATES:
        outputs, pullback = linearize(setting.layer, network.weights, x + moves)
        targets = y if fleeing is None else territory.flee(outputs, y, fleeing)
        seeds = (outputs - targets) * importance * territory.masses[:, None]
        slopes = np.nan_to_num(pullback(seeds)) / territory.masses[:, None]
        steps = (
            rate * starts.lengths / np.sqrt(territory.squared(slopes * setting.movable) + 1e-300)
        )
        moves = projected(moves + np.nan_to_num(steps[:, None, None] * slopes))
    return moves


def _changed(territory: Territory, inputs: Floats, x: Floats, rng: np.random.Generator) -> Floats:
    """Move a few entries by about a level, or all alike, or stretch the whole move."""
    setting, (count, tokens, dim) = territory.network.setting, x.shape
    lengths = np.sqrt(territory.squared(inputs - x))[:, None, None]
    sizes = np.maximum(
        setting.grid.step * setting.quantized, lengths * rng.random((count, 1, 1)) ** 3
    )
    kinds, dither = rng.random((count, 1, 1)), rng.uniform(-0.5, 0.5, x.shape) * setting.grid.step
    chosen = rng.random(x.shape) < 2 / (tokens * dim)
    single = inputs + chosen * sizes * rng.choice([-1.0, 1.0], x.shape)
    whole = inputs + (inputs - x) * rng.normal(0, 0.12, kinds.shape) + dither * setting.quantized
    whole += (kinds > 0.85) * lengths * rng.normal(0, 0.1, (count, 1, dim))
    return np.where(kinds < 0.65, single, whole)


def _worth(
    territory: Territory, x: Floats, y: Floats, inputs: Floats, fleeing: Floats | None, price: float
) -> Floats:
    outputs, loss = territory.network.outputs(inputs), territory.network.setting.loss
    targets = y if fleeing is None else territory.flee(outputs, y, fleeing)
    moved = np.zeros(len(x)) if fleeing is None else loss(targets, y)
    return loss(outputs, targets) - price * territory.cost(territory.squared(inputs - x), moved)


def _points(
    territory: Territory, samples: Ints, inputs: Floats, rng: np.random.Generator
) -> Points:
    """Evaluate inputs with their own targets and, if those may move, with a few others."""
    x, y = territory.centre.x[samples], territory.centre.y[samples]
    outputs, loss = territory.network.outputs(inputs), territory.network.setting.loss
    choices, squares = [y], territory.squared(inputs - x)
    if territory.cost.moves_targets:
        near = 1 + np.exp(rng.uniform(-3, 4, (_TARGET_PRICES // 2, len(x), 1, 1)))
        choices += [territory.flee(outputs, y, price) for price in (*near, *rng.random(near.shape))]
    return join(
        [
            Points(
                samples,
                territory.cost(squares, loss(targets, y)),
                loss(outputs, targets),
                np.stack([inputs, targets], axis=1),
            )
            for targets in choices
        ]
    )
