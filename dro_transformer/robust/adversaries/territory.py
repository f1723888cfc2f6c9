"""What the token-wise bound and its attack share: a model, samples, and the places open to them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network
from dro_transformer.robust.envelopes import Points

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
