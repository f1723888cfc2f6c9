"""Everything but the weights that defines a model's predictions and its loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Bools,
    FieldsOnly,
    Floats,
    InputError,
    instance_of,
    one_of,
    read_only,
    real_number,
    whole_number,
)
from dro_transformer.data import Dataset, Scaling
from dro_transformer.layers import ACTIVATIONS, Grid, Layer, with_dim
from dro_transformer.measures import Law, Loss, Metric, positional_encodings, reznik_counts
from dro_transformer.model.units import Units

MAX_TOKENS = 1024
MAX_WIDTH = 64
MAX_RESOLUTION = 10**6
_SCORES_AT_ONCE = 2**16


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting(FieldsOnly):
    """The checked options of a `Problem`, with every default filled in. Make one with `build`.

    A token has `dim` coordinates: as many as the wider of inputs and targets, then any that a
    `width` adds, and the position if `position` is set. The grid, `scored` and `movable` have one
    entry for each. `scored_tokens` is None if all are scored.

    The setting of the base model, `base`, rounds neither tokens nor masses.
    """

    tokens: int
    input_dim: int
    target_dim: int
    position: bool
    grid: Grid
    beta: float
    activation: str
    position_weight: float
    resolution: int
    scaling: Scaling | None
    scored: Bools
    movable: Bools
    residual: bool = False
    causal: bool = False
    scored_tokens: Bools | None = None
    quantized: bool = True

    @classmethod
    def build(
        cls,
        *,
        tokens: int,
        input_dim: int,
        target_dim: int,
        position: bool,
        grid: Grid,
        beta: float,
        activation: str,
        position_weight: float | None,
        resolution: int | None,
        scaling: Scaling | None,
        scored: ArrayLike | None,
        movable: ArrayLike | None,
        residual: bool = False,
        causal: bool = False,
        scored_tokens: ArrayLike | None = None,
        width: int | None = None,
    ) -> "Setting":
        tokens = whole_number(tokens, "tokens", most=MAX_TOKENS)
        dim = token_dim(input_dim, target_dim, position, width)
        grid = with_dim(instance_of(grid, "grid", Grid), dim)
        if position_weight is None:
            position_weight = tokens**2 * _squared_diameter(grid)
        if resolution is None:
            resolution = tokens
        scored = _mask(scored, "scored", dim, target_dim)
        if not scored.any():
            raise InputError("scored leaves no coordinate in the loss. Set at least one to True.")
        setting = cls(
            tokens=tokens,
            input_dim=input_dim,
            target_dim=target_dim,
            position=bool(position),
            grid=grid,
            beta=real_number(beta, "beta"),
            activation=one_of(activation, "activation", ACTIVATIONS),
            position_weight=real_number(position_weight, "position_weight"),
            # A resolution below the number of tokens would delete some.
            resolution=whole_number(resolution, "resolution", least=tokens, most=MAX_RESOLUTION),
            scaling=None if scaling is None else instance_of(scaling, "scaling", Scaling),
            scored=scored,
            movable=_mask(movable, "movable", dim, input_dim),
            residual=bool(residual),
            causal=bool(causal),
            scored_tokens=_token_mask(scored_tokens, tokens),
        )
        if not setting.matched:
            remedy = "Leave out position_weight."
            setting.require_movable_positions(f"{position_weight=}", remedy)
        if resolution % tokens:
            remedy = f"Give a multiple of the {tokens} tokens."
            setting.require_movable_positions(f"{resolution=}", remedy)
        return setting

    def require_movable_positions(self, mover: str, remedy: str) -> None:
        """Refuse what moves mass between positions, if the layer or the loss reads them."""
        if self.causal or self.scored_tokens is not None:
            reader = "causal=True" if self.causal else "scored_tokens"
            raise InputError(
                f"{reader} needs each token to keep its position and its mass, which {mover} does "
                f"not ensure. {remedy}"
            )

    @property
    def dim(self) -> int:
        return len(self.scored)

    @cached_property
    def diameter(self) -> float:
        """``D``, the diameter of the box."""
        return math.sqrt(_squared_diameter(self.grid))

    @cached_property
    def matched(self) -> bool:
        """Whether ``λ ≥ N² D²``, so that no optimal plan moves a token to another position."""
        threshold = self.tokens**2 * _squared_diameter(self.grid)
        return self.tokens == 1 or self.position_weight >= threshold * (1 - 1e-14)

    @property
    def tolerance(self) -> float:
        """Values this close are tied. Of those tied for the optimum, the first policy wins."""
        return 1e-12 * self.diameter**2

    @cached_property
    def base(self) -> "Setting":
        return replace(self, quantized=False, resolution=self.tokens)

    @cached_property
    def metric(self) -> Metric:
        counts = reznik_counts(np.full(self.tokens, 1 / self.tokens), self.resolution)
        positions = positional_encodings(self.tokens)
        travel = self.position_weight * (positions[:, None] - positions) ** 2
        return Metric(read_only(counts), travel, self.matched)

    @cached_property
    def layer(self) -> Layer:
        form = self.beta, self.activation, self.quantized, self.residual, self.causal
        return Layer(self.grid, self.metric.masses, *form)

    @cached_property
    def loss(self) -> Loss:
        metric = self.metric
        if self.scored_tokens is not None:
            metric = replace(metric, counts=metric.counts * self.scored_tokens)
        return Loss(metric, self.grid, self.scored)

    @cached_property
    def inputs(self) -> Units:
        bounds = None if self.scaling is None else (self.scaling.low, self.scaling.high)
        return self._units("x", self.input_dim, bounds)

    @cached_property
    def targets(self) -> Units:
        scaling = self.scaling
        bounds = None if scaling is None else (scaling.target_low, scaling.target_high)
        return self._units("y", self.target_dim, bounds)

    def _units(self, name: str, width: int, bounds: tuple[Floats, Floats] | None) -> Units:
        grid = self.grid
        low, high = bounds or (grid.low[:width], grid.high[:width])
        if low.size not in (1, width):
            raise InputError(
                f"The scaling has {low.size} bounds for {name}, which has {width} coordinates. "
                "Give one bound for all coordinates, or one for each."
            )
        filler = np.tile(grid.quantize((grid.low + grid.high) / 2), (self.tokens, 1))
        if self.position:
            filler[:, -1] = np.linspace(grid.low[-1], grid.high[-1], self.tokens)
        return Units(name, np.broadcast_to(low, width), np.broadcast_to(high, width), grid, filler)

    def to_box(self, data: Dataset, *, quiet: bool = False) -> Law:
        """Return the samples in the box, not rounded. Clipping warns, unless `quiet`."""
        x, y = self.inputs.to_box(data.x, quiet=quiet), self.targets.to_box(data.y, quiet=quiet)
        return Law(x, y, data.weights)

    def shaped_like(self, data: Dataset, x: Floats, y: Floats, weights: Floats) -> Dataset:
        """Return samples that were moved from `data`, with its names and its form of target."""
        if data.one_target and not self.loss.scored_tokens[:-1].any():
            y = y[:, -1:]
        return Dataset(x, y, weights, input_names=data.input_names, target_names=data.target_names)

    def batches(self, samples: int) -> Iterator[slice]:
        """Cut samples into batches whose attention scores stay in the processor's cache."""
        size = max(_SCORES_AT_ONCE // self.tokens**2, 1)
        return (slice(start, start + size) for start in range(0, samples, size))


class HasSetting:
    """Shows the options in a setting as attributes of the problem or model that holds it."""

    _setting: Setting

    @property
    def grid(self) -> Grid:
        return self._setting.grid

    @property
    def beta(self) -> float:
        return self._setting.beta

    @property
    def activation(self) -> str:
        return self._setting.activation

    @property
    def position_weight(self) -> float:
        return self._setting.position_weight

    @property
    def resolution(self) -> int:
        return self._setting.resolution

    @property
    def scaling(self) -> Scaling | None:
        return self._setting.scaling

    @property
    def scored(self) -> Bools:
        return self._setting.scored

    @property
    def movable(self) -> Bools:
        return self._setting.movable

    @property
    def residual(self) -> bool:
        return self._setting.residual

    @property
    def causal(self) -> bool:
        return self._setting.causal

    @property
    def scored_tokens(self) -> Bools:
        return self._setting.loss.scored_tokens

    @property
    def width(self) -> int:
        return self._setting.dim


def setting_of(subject: HasSetting, quantized: bool = True) -> Setting:
    """Return the setting of a problem or a model, or of its base model."""
    return subject._setting if quantized else subject._setting.base


def token_dim(input_dim: int, target_dim: int, position: bool, width: int | None = None) -> int:
    """Return the number of coordinates of a token in the box."""
    least = max(input_dim, target_dim) + bool(position)
    if width is not None and whole_number(width, "width", most=MAX_WIDTH) < least:
        held = "The data and the position take" if position else "The data takes"
        raise InputError(f"{width=} is too small. {held} {least} coordinates: give at least that.")
    return least if width is None else int(width)


def _squared_diameter(grid: Grid) -> float:
    return float(np.sum((grid.high - grid.low) ** 2))


def _token_mask(value: ArrayLike | None, tokens: int) -> Bools | None:
    given = np.ones(tokens, bool) if value is None else np.asarray(value)
    if given.shape != (tokens,) or not np.isin(given, (0, 1)).all() or not given.any():
        raise InputError(
            f"scored_tokens={given.tolist()!r} is not allowed. Give True or False for each of the "
            f"{tokens} tokens, and True for at least one."
        )
    return None if given.all() else read_only(given.astype(bool))


def _mask(value: ArrayLike | None, name: str, dim: int, width: int) -> Bools:
    """Check a mask over the user's `width` coordinates, and extend it to the token's `dim`."""
    given = np.ones(width, bool) if value is None else np.asarray(value)
    if (
        given.shape not in ((width,), (dim,))
        or not np.isin(given, (0, 1)).all()
        or given[width:].any()
    ):
        raise InputError(
            f"{name}={given.tolist()!r} is not allowed. Give True or False for each of the data's "
            f"{width} coordinates."
        )
    return read_only(np.pad(given.astype(bool), (0, dim - len(given))))
