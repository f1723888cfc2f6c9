"""Some samples and their ball as flat arrays, in which all distances are Euclidean."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Bools, Floats, Ints
from dro_transformer.measures import Law
from dro_transformer.model import Setting
from dro_transformer.robust.ball import WassersteinBall, kind_of
from dro_transformer.robust.floor.functions import FunctionClass, numbered

_MOST_ORDERS = 24
_INSIDE = 1 - 1e-5  # of the way from a cell's level to its boundary


@dataclass(frozen=True, eq=False)
class Side:
    """The entries of inputs that may move, or of targets that count, as one row per sequence.

    Entries are counted from the low end of the box. Their unit makes a row's norm the distance
    between sequences, over the diameter of the box.
    """

    token: Ints
    coordinate: Ints
    low: Floats
    unit: Floats
    step: Floats
    top: Floats

    @classmethod
    def of(cls, setting: Setting, masses: Floats, mask: Bools) -> "Side":
        grid = setting.grid
        token, coordinate = np.nonzero(np.outer(masses, mask))
        unit = setting.diameter / np.sqrt(masses[token])
        step, top = grid.step[coordinate] / unit, (grid.high - grid.low)[coordinate] / unit
        return cls(token, coordinate, grid.low[coordinate], unit, step, top)

    def rows(self, sequences: Floats) -> Floats:
        return np.asarray((sequences[:, self.token, self.coordinate] - self.low) / self.unit)

    def written(self, sequences: Floats, rows: Floats) -> Floats:
        """Return the sequences with these rows in place of their own."""
        changed = sequences.copy()
        changed[:, self.token, self.coordinate] = self.low + rows * self.unit
        return changed

    def nearest(self, rows: Floats) -> Floats:
        return np.rint(rows / self.step) * self.step


class Ground:
    """Where meetings are sought. A *view* is a sample with its tokens in one of several orders.

    Attributes
    ----------
    x, y : ndarray, shapes (views, inputs) and (views, targets)
    owner, kind : ndarray, shape (views,)
        Each view's sample. Only views of one kind can meet: they agree where inputs may not move.
    reach : ndarray, shape (inputs,)
        How far from a meeting point an input may stay, since rounding takes it there.
    """

    def __init__(
        self,
        setting: Setting,
        ball: WassersteinBall,
        functions: FunctionClass,
        samples: Law,
    ):
        self.ball, self.functions, self.tokens = ball, functions, setting.tokens
        x, y, scored_masses = samples.x, samples.y, setting.loss.masses
        self.inputs = Side.of(setting, setting.metric.masses, setting.movable)
        self.targets = Side.of(setting, scored_masses, setting.scored)
        self.on_grid = not kind_of(ball).raw
        self.reach = self.inputs.step * (_INSIDE / 2 * (functions.rounded and not self.on_grid))
        orders = _orders(x, scored_masses > 0 if functions.permutable else None)
        self.samples = len(x)
        self.owner = np.repeat(np.arange(len(x)), orders.shape[1])
        self._orders = orders.reshape(-1, setting.tokens)
        self._x, self._y = (side[self.owner[:, None], self._orders] for side in (x, y))
        self.x, self.y = self.inputs.rows(self._x), self.targets.rows(self._y)
        seen = setting.grid.quantize(self._x) if functions.rounded else self._x
        self.kind = numbered(seen[..., ~setting.movable].reshape(len(seen), -1))

    def place(self, points: Floats) -> Floats:
        """Return the nearest points at which a meeting can be."""
        inside = np.clip(points, 0, self.inputs.top)
        return self.inputs.nearest(inside) if self.on_grid or self.functions.rounded else inside

    def output(self, means: Floats) -> Floats:
        """Return the best outputs for targets with these means."""
        return self.targets.nearest(means) if self.functions.rounded else means

    def cost(self, inputs: Floats, targets: Floats) -> Floats:
        """Return ``d^p`` from the distances that inputs and targets move."""
        weight = self.ball.label_weight
        return np.asarray(
            (inputs + weight * targets if weight < math.inf else inputs) ** self.ball.order
        )

    def sequences(self, views: Ints, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return moved views as tokens in the box, in the order of their own samples."""
        back = np.arange(len(views))[:, None], np.argsort(self._orders[views], axis=1)
        inputs = self.inputs.written(self._x[views], x)
        return inputs[back], self.targets.written(self._y[views], y)[back]


def _orders(x: Floats, scored: Bools | None) -> Ints:
    """Return orders of each sample's tokens, of shape (samples, orders, tokens).

    Scored and unscored tokens are not mixed. Where there are too many orders, the tokens are sorted
    along each coordinate and along the diagonal, which brings like tokens of two samples together.
    """
    samples, tokens, dim = x.shape
    own = np.arange(tokens)
    if scored is None:
        return np.tile(own, (samples, 1, 1))
    parts = own[scored], own[~scored]
    if math.prod(math.factorial(len(part)) for part in parts) <= _MOST_ORDERS:
        each = itertools.product(*map(itertools.permutations, parts))
        listed = np.array([first + second for first, second in each], np.int64)
        return np.tile(listed[:, np.argsort(np.concatenate(parts))], (samples, 1, 1))
    directions = np.unique(np.vstack([np.eye(dim)[: _MOST_ORDERS // 3], np.ones(dim)]), axis=0)
    heights = (x @ directions.T).mT
    orders = np.empty(heights.shape, np.int64)
    for part in parts:
        orders[..., part] = part[np.argsort(heights[..., part], axis=-1, kind="stable")]
    return orders
