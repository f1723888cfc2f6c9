"""Everything but the weights that defines a model's predictions and its loss."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Bools,
    Floats,
    InputError,
    collapsed,
    finite_array,
    instance_of,
    one_of,
    read_only,
    real_number,
    warn,
    whole_number,
)
from dro_transformer.data import Dataset, Scaling, name_key
from dro_transformer.layers import ACTIVATIONS, Grid, Layer, with_dim
from dro_transformer.measures import (
    Law,
    Loss,
    Metric,
    SquaredLoss,
    positional_encodings,
    reznik_counts,
)

MAX_TOKENS = 1024
MAX_WIDTH = 64
MAX_RESOLUTION = 10**6
_SCORES_AT_ONCE = 2**16
_LEAST_RANGE = 1e-100  # of targets: squares of far smaller errors underflow to 0
_SLACK = 1e-6  # of the range: float32 data may pass a bound by rounding alone

Names = tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class Units:
    """Takes inputs, or targets, from their range in the user's units into the box.

    They fill the first coordinates of a token. The others hold `filler`, of shape (tokens, dim).
    """

    name: str
    low: Floats
    high: Floats
    grid: Grid
    filler: Floats

    @property
    def width(self) -> int:
        """The number of the user's coordinates."""
        return len(self.low)

    @property
    def scale(self) -> Floats:
        """How many of the user's units one unit of the box is, per coordinate."""
        return (self.high - self.low) / (self.grid.high - self.grid.low)[: self.width]

    @property
    def middle(self) -> Floats:
        """The middle of the box, in the user's coordinates of a token."""
        return np.asarray((self.grid.low + self.grid.high)[: self.width] / 2)

    def check_shape(self, values: Floats) -> None:
        if values.shape[1:] != (wanted := (len(self.filler), self.width)):
            raise InputError(
                f"{self.name} has shape {values.shape}, but the model takes sequences of shape "
                f"{wanted}. Give {self.name} the shape (samples, {wanted[0]}, {wanted[1]})."
            )

    def describe_outside(self, values: Floats) -> str | None:
        """Check the shape of `values`, and say how many lie outside the range, if any do."""
        self.check_shape(values)
        return self.describe_range(values)

    def describe_range(self, values: Floats) -> str | None:
        """Say how many values lie outside the range, in sequences of any length, if any do."""
        slack = _SLACK * (self.high - self.low)
        low, high = collapsed(self.low - slack), collapsed(self.high + slack)
        if not (count := np.count_nonzero((values < low) | (values > high))):
            return None
        return (
            f"{count:,} of {values.size:,} values of {self.name} lie outside the range from "
            f"{_as_text(self.low)} to {_as_text(self.high)} (they span "
            f"{_as_text(values.min(axis=(0, 1)))} to {_as_text(values.max(axis=(0, 1)))})"
        )

    def to_box(self, values: Floats, *, quiet: bool = False, clip: bool = True) -> Floats:
        """Map sequences into the box. If `clip`, values outside are, and warn unless `quiet`."""
        self.check_shape(values)
        low, high = self.grid.low[: self.width], self.grid.high[: self.width]
        if clip:
            if not quiet and (outside := self.describe_range(values)):
                warn(f"{outside}, and were clipped.")
            values = np.clip(values, collapsed(self.low), collapsed(self.high))
        if not self._is_identity:
            values = low + (values - self.low) / self.scale
            values = np.clip(values, low, high) if clip else values
        return self.as_tokens(values)

    def as_tokens(self, own: Floats) -> Floats:
        """Append the `filler` to the user's coordinates, which are in the units of the box."""
        if self.width == self.filler.shape[1]:
            return own
        tokens = np.tile(self.filler, (len(own), 1, 1))
        tokens[..., : self.width] = own
        return tokens

    def from_box(self, tokens: Floats) -> Floats:
        """Map tokens back to the user's coordinates and units."""
        own = tokens[..., : self.width]
        return (
            own
            if self._is_identity
            else self.low + (own - self.grid.low[: self.width]) * self.scale
        )

    @property
    def _is_identity(self) -> bool:
        low, high = self.grid.low[: self.width], self.grid.high[: self.width]
        return np.array_equal(self.low, low) and np.array_equal(self.high, high)


def _as_text(values: Floats) -> str:
    """Format one number for each coordinate, or only one if they all read alike."""
    texts = [f"{value:.6g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


@dataclass(frozen=True, eq=False, kw_only=True)
class Setting:
    """The checked options of a `Problem`, with every default filled in. Make one with `build`.

    A token has `dim` coordinates: as many as the wider of inputs and targets, then any that a
    `width` adds, and the position if `position` is set. The grid, `scored` and `movable` have one
    entry for each. `scored_tokens` is None if all are scored.

    With a `linear` path, the targets in the box are the residuals that it leaves. They are not
    clipped, so they may lie outside it.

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
    linear: tuple[Floats, Floats] | None = None
    position_bias: bool = False  # whether any action has one
    input_names: Names = None
    target_names: Names = None
    quantized: bool = True

    @classmethod
    def build(cls, given: Mapping[str, Any]) -> "Setting":
        """Check the options of a `Problem`, beside the data's sizes and names."""
        tokens = whole_number(given["tokens"], "tokens", most=MAX_TOKENS)
        input_dim, target_dim, position = given["input_dim"], given["target_dim"], given["position"]
        dim = token_dim(input_dim, target_dim, position, given.get("width"))
        stated = {name: value for name, value in given.items() if value is not None}
        grid = with_dim(instance_of(stated.get("grid", Grid()), "grid", Grid), dim)
        position_weight = stated.get("position_weight", tokens**2 * _squared_diameter(grid))
        resolution, scaling = stated.get("resolution", tokens), given.get("scaling")
        scored = _coordinate_mask(given.get("scored"), "scored", dim, target_dim)
        if not scored.any():
            raise InputError("scored leaves no coordinate in the loss. Set at least one to True.")
        causal = bool(given.get("causal"))
        setting = cls(
            tokens=tokens,
            input_dim=input_dim,
            target_dim=target_dim,
            position=bool(position),
            grid=grid,
            beta=real_number(given["beta"], "beta"),
            activation=one_of(given["activation"], "activation", ACTIVATIONS),
            position_weight=real_number(position_weight, "position_weight"),
            # A resolution below the number of tokens would delete some.
            resolution=whole_number(resolution, "resolution", least=tokens, most=MAX_RESOLUTION),
            scaling=None if scaling is None else instance_of(scaling, "scaling", Scaling),
            scored=scored,
            movable=_coordinate_mask(given.get("movable"), "movable", dim, input_dim),
            residual=bool(given.get("residual")),
            causal=causal,
            scored_tokens=_token_mask(given.get("scored_tokens"), tokens),
            linear=_linear_path(given.get("linear"), tokens, input_dim, target_dim, causal),
            position_bias=given["position_bias"],
            input_names=given.get("input_names"),
            target_names=given.get("target_names"),
        )
        if not setting.matched:
            remedy = "Leave out position_weight."
            setting.require_movable_positions(f"{position_weight=}", remedy)
        if resolution % tokens:
            remedy = f"Give a multiple of the {tokens} tokens."
            setting.require_movable_positions(f"{resolution=}", remedy)
        return setting

    def require_movable_positions(self, mover: str, remedy: str) -> None:
        """Refuse what moves mass between positions, if the model or the loss reads them."""
        readers = {
            "causal=True": self.causal,
            "scored_tokens": self.scored_tokens is not None,
            "position_bias": self.position_bias,
            "The linear path": self.linear is not None,
        }
        for reader, used in readers.items():
            if used:
                raise InputError(
                    f"{reader} needs each token to keep its position and its mass, which {mover} "
                    f"does not ensure. {remedy}"
                )

    def refuse_linear_path(self, method: str) -> None:
        """Refuse `method`, the subject of the message, if the model has a linear path."""
        if self.linear is not None:
            raise InputError(
                f"{method} does not cover a model with a linear path. Use a ball from "
                "WassersteinBall.from_shift and a hold-out set, or leave out linear=."
            )

    def require_squarable_errors(self) -> None:
        """Refuse targets so small that their squared errors, and bounds on them, would read 0."""
        if (least := (self.targets.high - self.targets.low).min()) < _LEAST_RANGE:
            raise InputError(
                f"The targets have a range of {least:.3g}, so that their squared errors are too "
                f"small for a float. Give them in units in which it is above {_LEAST_RANGE:g}."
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
    def equal_masses(self) -> bool:
        """Whether the measure quantizer leaves every token the same mass."""
        return self.resolution % self.tokens == 0

    @property
    def keeps_positions(self) -> bool:
        """Whether each token keeps its position and its mass, as a linear path needs."""
        return self.matched and self.equal_masses

    @property
    def tolerance(self) -> float:
        """Values this close are tied. Of those tied for the optimum, the first policy wins."""
        return 1e-12 * self.diameter**2

    @cached_property
    def base(self) -> "Setting":
        return replace(self, quantized=False, resolution=self.tokens)

    @cached_property
    def metric(self) -> Metric:
        """The distance between input sequences."""
        counts = reznik_counts(np.full(self.tokens, 1 / self.tokens), self.resolution)
        positions = positional_encodings(self.tokens)
        travel = self.position_weight * (positions[:, None] - positions) ** 2
        return Metric(read_only(counts), travel, self.matched)

    @cached_property
    def layer(self) -> Layer:
        form = self.beta, self.activation, self.quantized, self.residual, self.causal
        return Layer(self.grid, self.metric.masses, *form, self.position_bias)

    @cached_property
    def loss(self) -> Loss:
        metric = self.metric
        if self.scored_tokens is not None:
            metric = replace(metric, counts=metric.counts * self.scored_tokens)
        return SquaredLoss(metric, self.grid, self.scored)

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
        """Return the map into the box of `width` coordinates with these `bounds`, or the box's."""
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

    def to_box(self, data: Dataset, *, quiet: bool = False, clip: bool = True) -> Law:
        """Return the samples in the box, not rounded. Any clipping warns, unless `quiet`.

        With a linear path the targets are ``middle + (y - Bx - c) / scale``, and nothing warns.
        """
        for names, own in (
            (data.input_names, self.input_names),
            (data.target_names, self.target_names),
        ):
            if names and own and list(map(name_key, names)) != list(map(name_key, own)):
                raise InputError(
                    f"The data has the columns {list(names)}, but the model's are {list(own)}. "
                    "Give it those, in that order."
                )
        inputs, targets = self.inputs, self.targets
        if self.linear is None:
            x = inputs.to_box(data.x, quiet=quiet, clip=clip)
            y = targets.to_box(data.y, quiet=quiet, clip=clip)
        else:
            x = inputs.to_box(data.x, quiet=True, clip=clip)
            targets.check_shape(data.y)
            residuals = data.y - self.linear_part(data.x)
            y = targets.as_tokens(targets.middle + residuals / targets.scale)
        return Law(x, y, data.weights)

    def from_box(self, law: Law) -> tuple[Floats, Floats]:
        """Return the inputs and targets of a law in the user's units: `to_box` undone."""
        x = self.inputs.from_box(law.x)
        return x, self.predictions(x, law.y)

    @cached_property
    def linear_in_box(self) -> Floats:
        """``B`` between flattened tokens in the box: (tokens * dim, tokens * dim), 0 if absent."""
        tokens, dim = self.tokens, self.dim
        matrix = np.zeros((tokens, dim, tokens, dim))
        if self.linear is not None:
            B = self.linear[0].reshape(tokens, self.target_dim, tokens, self.input_dim)
            scaled = B * self.inputs.scale / self.targets.scale[:, None, None]
            matrix[:, : self.target_dim, :, : self.input_dim] = scaled
        return read_only(matrix.reshape(tokens * dim, tokens * dim))

    def linear_part(self, x: Floats) -> Floats:
        """Return ``B x + c`` for inputs in the user's units, in the shape of the targets."""
        assert self.linear is not None
        B, c = self.linear
        return (x.reshape(len(x), -1) @ B.T + c).reshape(len(x), self.tokens, self.target_dim)

    def predictions(self, x: Floats, outputs: Floats) -> Floats:
        """Return what `predict` gives, from its inputs and the last layer's tokens in the box."""
        targets = self.targets
        if self.linear is None:
            return targets.from_box(outputs)
        correction = (outputs[..., : self.target_dim] - targets.middle) * targets.scale
        return self.linear_part(x) + correction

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
    """Shows these options of its setting as attributes of the problem or model that holds it."""

    _setting: Setting
    grid: Grid
    beta: float
    activation: str
    position_weight: float
    resolution: int
    scaling: Scaling | None
    scored: Bools
    movable: Bools
    residual: bool
    causal: bool
    linear: tuple[Floats, Floats] | None
    input_names: Names
    target_names: Names

    @property
    def scored_tokens(self) -> Bools:
        return self._setting.loss.scored_tokens

    @property
    def width(self) -> int:
        return self._setting.dim


for _option in inspect.get_annotations(HasSetting).keys() - {"_setting"}:
    setattr(HasSetting, _option, property(attrgetter(f"_setting.{_option}")))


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


def _linear_path(
    value: Any, tokens: int, input_dim: int, target_dim: int, causal: bool
) -> tuple[Floats, Floats] | None:
    """Check the pair ``(B, c)`` against the sizes of the sequences, and against a causal mask."""
    if value is None or value is False:
        return None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"linear must be True, False or a pair (B, c), not {type(value).__name__}.")
    B, c = finite_array(value[0], "linear's B"), finite_array(value[1], "linear's c")
    rows, columns = tokens * target_dim, tokens * input_dim
    if (B.shape, c.shape) != ((rows, columns), (rows,)):
        raise InputError(
            f"linear has B of shape {B.shape} and c of shape {c.shape}. They act on flattened "
            f"sequences: give the shapes ({rows}, {columns}) and ({rows},)."
        )
    if (
        causal
        and np.triu(B.reshape(tokens, target_dim, tokens, input_dim).any(axis=(1, 3)), 1).any()
    ):
        raise InputError(
            "linear's B lets a token read later ones, which causal=True forbids. Set its blocks "
            "above the diagonal to 0."
        )
    return B, c


def _token_mask(value: ArrayLike | None, tokens: int) -> Bools | None:
    """Check `scored_tokens`, and return None if it holds every token."""
    given = np.ones(tokens, bool) if value is None else np.asarray(value)
    if given.shape != (tokens,) or not np.isin(given, (0, 1)).all() or not given.any():
        raise InputError(
            f"scored_tokens={given.tolist()!r} is not allowed. Give True or False for each of the "
            f"{tokens} tokens, and True for at least one."
        )
    return None if given.all() else read_only(given.astype(bool))


def _coordinate_mask(value: ArrayLike | None, name: str, dim: int, width: int) -> Bools:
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
