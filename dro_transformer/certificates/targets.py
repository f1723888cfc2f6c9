"""The range of the targets, without which no sample can bound a mean squared error."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Bools, Floats, InputError, per_coordinate
from dro_transformer.certificates.constants.loss_range import output_box
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, scored_entries, setting_of, squared_errors

_SLACK = 1e-6  # of the range, as for the model's own: float32 data may pass an end by rounding
_MARGIN, _GROWTH, _REST = 0.1, 3.0, 0.2  # of a fitted range; `of_model` says how


@dataclass(frozen=True, eq=False)
class TargetRange:
    """The assumption that the `scored` entries of every target lie between `low` and `high`.

    A bound that rests on it may spend only `share` of its ``δ``. A `guessed` one was not stated.
    """

    low: Floats
    high: Floats
    scored: Bools
    share: float = 1.0
    guessed: bool = False

    @classmethod
    def stated(
        cls, ends: tuple[ArrayLike, ArrayLike], scored: Bools, known: dict[str, Dataset | None]
    ) -> "TargetRange":
        """Check the argument `target_range`, also against the `known` samples."""
        try:
            low, high = ends
        except (TypeError, ValueError):
            raise InputError(f"target_range={ends!r} is not a pair. Give (low, high).") from None
        low, high = per_coordinate(**{"target_range's low": low, "target_range's high": high})
        if low.size not in (1, dim := scored.shape[1]) or np.any(low >= high):
            raise InputError(
                f"target_range= goes from {low.tolist()} to {high.tolist()}. Give each high above "
                f"its low: one of each for all of the targets' {dim} coordinates, or one for each."
            )
        stated = cls(np.broadcast_to(low, dim), np.broadcast_to(high, dim), scored)
        for name, data in known.items():
            if data is not None and (outside := stated.describe_outside(data)):
                raise InputError(f"In the {name}, {outside}. Give a target_range= that holds all.")
        return stated

    @classmethod
    def of_model(cls, model: Transformer, holdout: Dataset | None) -> "TargetRange":
        """Return the model's range or, if that was fitted, a wider one that holds the hold-out.

        New targets are sure to leave a fitted range. It is widened at both ends by 10%, 30%, 90%, …
        of itself. These are fixed before the hold-out is seen, and share ``δ`` as 0.8, 0.16, ….
        """
        setting = setting_of(model)
        low, high, scored = setting.targets.low, setting.targets.high, scored_entries(setting)
        if model.provenance.scaling != "chosen":
            return cls(low, high, scored)
        margin, share = _MARGIN * (high - low), 1 - _REST
        while True:
            wider = cls(low - margin, high + margin, scored, share, guessed=True)
            if holdout is None or not wider.describe_outside(holdout) or share < 1e-6:
                return wider
            margin, share = margin * _GROWTH, share * _REST

    def describe_outside(self, data: Dataset) -> str | None:
        """Say how many targets contradict the assumption, if any do."""
        slack = _SLACK * self.high - _SLACK * self.low
        outside = ((data.y < self.low - slack) | (data.y > self.high + slack)) & self.scored
        if not outside.any():
            return None
        found = data.y[outside]
        return (
            f"{len(found):,} of the targets' values lie outside {describe_range(*self.ends)}, such "
            f"as {found[np.argmax(abs(found))]:.6g}"
        )

    @property
    def ends(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(self.low.tolist()), tuple(self.high.tolist())

    def largest_error(self, low: Floats, high: Floats) -> float:
        """Bound a sample's mean squared error, given that the outputs lie between these ends."""
        with np.errstate(over="ignore"):
            return self._mean_square(np.maximum(high - self.low, self.high - low))

    def largest_model_error(self, model: Transformer, quantized: bool) -> float:
        """The same, from the outputs that a model is proved to stay within."""
        low, high = map(setting_of(model).targets.from_box, output_box(model, quantized))
        return self.largest_error(low, high)

    def overshoot(self, low: Floats, high: Floats) -> float:
        """Bound the root mean square by which clipping to these ends moves a target."""
        return math.sqrt(self._mean_square(np.maximum(low - self.low, self.high - high).clip(0)))

    def _mean_square(self, gaps: Floats) -> float:
        return float(squared_errors(gaps, np.zeros(self.scored.shape), self.scored))


def describe_range(low: tuple[float, ...], high: tuple[float, ...]) -> str:
    ranges = [_interval(start, end) for start, end in zip(low, high, strict=True)]
    return ranges[0] if len(set(ranges)) == 1 else " x ".join(ranges)


def _interval(low: float, high: float) -> str:
    """Write the ends with as many digits as show four of the width."""
    digits = 4 + math.ceil(math.log10(max(abs(low), abs(high)) / (high / 2 - low / 2)))
    return f"[{low:.{digits}g}, {high:.{digits}g}]"
