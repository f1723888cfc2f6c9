"""The map from the user's units into the box."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Choice,
    Floats,
    InputError,
    instance_of,
    marked,
    per_coordinate,
    real_number,
    seen_by,
)
from dro_transformer.data.dataset import Dataset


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

        A constant coordinate goes to the middle of the box.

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
        (low, high), (target_low, target_high) = _range(data.x, margin), _range(data.y, margin)
        scaling = cls(low, high, target_low=target_low, target_high=target_high)
        return marked(scaling, "chosen", seen_by(data))


def _range(values: Floats, margin: float) -> tuple[Floats, Floats]:
    low, high = values.min(axis=(0, 1)), values.max(axis=(0, 1))
    room = np.where(high > low, margin * (high - low), np.maximum(abs(low), 1.0))
    return low - room, high + room
