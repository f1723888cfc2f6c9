"""The map from the user's units into the box."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, InputError, instance_of, per_coordinate, real_number
from dro_transformer.data.dataset import Dataset
from dro_transformer.data.origin import Choice, marked, seen_by

# Outliers are up to so many distinct values, this many times the range of the rest away from it.
_OUTLIERS, _OUTLIER_DISTANCE = 3, 50
_LEAST_REST = 8  # distinct values, below which a range says little
_CONSTANT_MARGIN = 1e-6  # of a constant target: wider than float32's rounding


@dataclass(frozen=True, eq=False, init=False)
class Scaling(Choice):
    """The data's bounds in its own units, which an affine map takes to the ends of the box.

    Bounds given here count as fixed without the data, and those from `fit` as chosen from it.

    Parameters
    ----------
    low, high : float or array_like, shape (dim,)
        The bounds of the inputs.
    target_low, target_high : float or array_like, shape (dim,), optional
        The bounds of the targets. By default, those of the inputs.
    """

    low: Floats
    high: Floats
    target_low: Floats
    target_high: Floats

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        *,
        target_low: ArrayLike | None = None,
        target_high: ArrayLike | None = None,
    ):
        targets = (
            low if target_low is None else target_low,
            high if target_high is None else target_high,
        )
        for prefix, (start, end) in (("", (low, high)), ("target_", targets)):
            lows, highs = per_coordinate(**{f"{prefix}low": start, f"{prefix}high": end})
            with np.errstate(over="ignore"):
                widths = highs - lows
            if not np.all((widths > 0) & np.isfinite(widths)):
                raise InputError(
                    f"{prefix}low={lows.tolist()} and {prefix}high={highs.tolist()} do not make a "
                    "range of finite, positive width. Give each high above its low."
                )
            object.__setattr__(self, f"{prefix}low", lows)
            object.__setattr__(self, f"{prefix}high", highs)

    @classmethod
    def fit(cls, data: Dataset, *, margin: float = 0.0) -> "Scaling":
        """Take each coordinate's range in `data`, widened at both ends by `margin` times itself.

        A constant coordinate goes to the middle of the box. A constant target gets so narrow a
        range that every output is that constant, to six digits.

        Up to three rare values that lie over 50 times the range of the others away are refused,
        since the others would share one level of the grid. Give a `Scaling` to keep them.

        Returns
        -------
        Scaling

        Examples
        --------
        >>> Scaling.fit(Dataset([[[10.0], [30.0]]], [[[0.0], [1.0]]]), margin=0.1).high
        array([32.])
        """
        instance_of(data, "data", Dataset)
        margin = real_number(margin, "margin")
        _refuse_outliers(data.x, "x", data.input_names)
        _refuse_outliers(data.y, "y", data.target_names)
        low, high = _widened_range(data.x, margin, 1.0)
        target_low, target_high = _widened_range(data.y, margin, _CONSTANT_MARGIN)
        scaling = cls(low, high, target_low=target_low, target_high=target_high)
        return marked(scaling, "chosen", seen_by(data))


def _widened_range(values: Floats, margin: float, flat: float) -> tuple[Floats, Floats]:
    """Return each coordinate's widened range. A constant is widened by `flat` times its size."""
    low, high = values.min(axis=(0, 1)), values.max(axis=(0, 1))
    room = np.where(high > low, margin * (high - low), flat * np.maximum(abs(low), 1.0))
    return low - room, high + room


def _refuse_outliers(values: Floats, side: str, names: tuple[str, ...] | None) -> None:
    """Refuse a coordinate whose range is nearly all due to a few far values."""
    samples, tokens, dim = values.shape
    rare = max(tokens, samples * tokens // 50)  # overlapping windows hold a step `tokens` times
    for index in range(dim):
        column = values[..., index]
        if len(levels := np.unique(column)) <= _LEAST_REST:
            continue
        by_distance = levels[np.argsort(abs(levels - np.median(levels)))]
        for count in range(1, min(_OUTLIERS, len(levels) - _LEAST_REST) + 1):
            value, rest = by_distance[-count], by_distance[:-count]
            low, high = rest.min(), rest.max()
            far = max(low - value, value - high) / _OUTLIER_DISTANCE > high - low
            if far and np.count_nonzero((column < low) | (column > high)) <= rare:
                name = repr(names[index]) if names else f"{side}[..., {index}]"
                raise InputError(
                    f"{name} holds {value:.10g} (sample {np.argwhere(column == value)[0, 0]}), "
                    f"while nearly all its values lie from {low:g} to {high:g}, and would share "
                    f"one level of the grid. Correct it, read the table with missing={value:.10g}, "
                    "or give the range yourself."
                )
