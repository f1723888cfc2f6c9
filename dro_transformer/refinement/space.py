"""The weights of a model as rows of numbers, one row per layer, for methods that move them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dro_transformer._support import Floats, InputError, LimitError
from dro_transformer.control import Problem
from dro_transformer.data import Seen, seen_by
from dro_transformer.layers import (
    MAX_MAGNITUDE,
    ActionSet,
    Form,
    Listed,
    Weights,
    action_set,
    family_of,
    linear_layers,
    weight_shapes,
)
from dro_transformer.model import Setting, setting_of

MAX_WEIGHTS = 4096
MAX_FITTED_TOKENS = 256
_FORM = Form("fitting by least squares or Adam", {"residual", "causal"})


@dataclass(frozen=True, eq=False)
class WeightSpace:
    """A row holds ``W``, ``A``, ``b``, ``Q`` and ``V``. Only ``QᵀK`` matters, so ``K`` is ``I``."""

    setting: Setting
    hidden: int
    layers: int
    seen: Seen  # the data that steers the rows
    heads: int = 1
    attention: float = 1.0  # scales the `units` of Q and V, so that fits keep them smaller

    @classmethod
    def of(cls, problem: Problem) -> "WeightSpace":
        """Return the space with the actions' heads and hidden units: at least two a coordinate."""
        setting = setting_of(problem)
        _FORM.require(setting.layer)
        hidden = max(
            2 * setting.dim, *(family_of(actions).widths[1] for actions in problem.actions)
        )
        heads = max(actions.heads for actions in problem.actions)
        space = cls(setting, hidden, problem.layers, seen_by(problem), heads)
        if (weights := space.layers * space.size) > MAX_WEIGHTS:
            raise LimitError(
                f"The model has {weights:,} weights, above the limit of {MAX_WEIGHTS:,} for "
                "fitting. Use fewer layers, coordinates, heads or hidden units."
            )
        if setting.tokens > MAX_FITTED_TOKENS:
            raise LimitError(
                f"Sequences of {setting.tokens:,} tokens are above the limit of "
                f"{MAX_FITTED_TOKENS} for fitting. Cut them into shorter windows."
            )
        return space

    @property
    def size(self) -> int:
        """The length of a row."""
        dim = self.setting.dim
        return (2 * dim + 1) * self.hidden + 2 * self.heads * dim**2

    def split(self, rows: Floats) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        """Return views of ``W``, ``A``, ``b``, ``Q`` and ``V`` in rows of shape (..., size)."""
        dim, hidden, lead = self.setting.dim, self.hidden, rows.shape[:-1]
        wide, square = dim * hidden, self.heads * dim * dim
        each = (*lead, *weight_shapes(dim, hidden, dim, self.heads)["V"])
        return (
            rows[..., :wide].reshape(*lead, dim, hidden),
            rows[..., wide : 2 * wide].reshape(*lead, hidden, dim),
            rows[..., 2 * wide : -2 * square],
            rows[..., -2 * square : -square].reshape(each),
            rows[..., -square:].reshape(each),
        )

    def weights(self, rows: Floats) -> Weights:
        """Return rows as the weights of layers."""
        W, A, b, Q, V = self.split(rows)
        return Weights(W, A, b, Q, np.broadcast_to(np.eye(self.setting.dim), Q.shape), V)

    def rows(self, weights: Weights) -> Floats:
        """Invert `weights`. Missing hidden units and heads are zero, which changes no layer."""
        if weights.position_bias is not None:
            raise InputError(
                f"A position bias is not covered by {_FORM.name}. Give weights without one, or "
                "train with a ball from WassersteinBall.from_shift."
            )
        rows, units = np.zeros((*weights.b.shape[:-1], self.size)), weights.b.shape[-1]
        own, (Q, K, V) = self.weights(rows), weights.by_head
        (W, A, b), (queries, _, values) = own[:3], own.by_head
        W[..., :units], A[..., :units, :], b[..., :units] = weights[:3]
        queries[..., : weights.heads, :, :], values[..., : weights.heads, :, :] = (Q.mT @ K).mT, V
        return rows

    def action_set(self, rows: Floats) -> ActionSet:
        """Return rows of shape (actions, size) as a set that was chosen from the data."""
        usable = np.clip(np.nan_to_num(rows), -MAX_MAGNITUDE, MAX_MAGNITUDE)
        family = Listed(Weights(*map(np.array, self.weights(usable))))
        return action_set(family, "chosen", self.seen)

    @cached_property
    def units(self) -> Floats:
        """A row with the size at which each weight matters: all 1 on [-1, 1] with ``β = 1``."""
        half = (self.setting.grid.high - self.setting.grid.low) / 2
        units = np.ones(self.size)
        W, A, _, Q, V = self.split(units)
        W *= half[:, None]
        A /= half
        Q /= np.outer(half, half) * max(self.setting.beta, 1e-6)
        V *= half[:, None] / half * self.attention
        Q *= self.attention**0.5
        return units

    @cached_property
    def identity(self) -> Floats:
        """The row of a layer that leaves every grid point where it is."""
        return self._identity(2.0**-10)

    @cached_property
    def near_identity(self) -> Floats:
        """`identity` with weights of ordinary size, which is exact only for ReLU."""
        return self._identity(0.7)

    @property
    def area(self) -> float:
        """The mean squared half-width of the box: the unit of a squared error."""
        return (self.setting.diameter / 2) ** 2 / self.setting.dim

    def draw(self, rng: np.random.Generator, layers: int, spread: float = 0.5) -> Floats:
        """Return a starting point of shape (layers, size), each weight uniform on ±`spread` units.

        Hidden units bend inside the box, and the middle of the box is mapped near itself.
        """
        grid = self.setting.grid
        middle = (grid.low + grid.high) / 2
        rows = rng.uniform(-spread, spread, (layers, self.size)) * self.units
        W, A, b, _, V = self.split(rows)
        b -= A @ middle
        if residual := self.setting.residual:  # so that the tokens stay in the box
            W *= 0.5
            V *= 0.5
        if middle.any():
            missing = (not residual) * middle / self.heads - V @ middle
            V += missing[..., None] * middle / (middle @ middle)
        return rows

    def _identity(self, argument: float) -> Floats:
        """Return the row of an identity layer whose activations see at most `argument`."""
        setting = self.setting
        if setting.residual:
            return np.zeros(self.size)
        gain = argument / np.maximum(abs(setting.grid.low), abs(setting.grid.high)).max()
        identity = linear_layers(np.eye(setting.dim)[None], setting.activation, gain)
        return np.asarray(self.rows(identity)[0])
