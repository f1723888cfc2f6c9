"""Between the user's sequences and tokens in the box."""

from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Floats, InputError, collapsed, warn
from dro_transformer.layers import Grid

_SLACK = 1e-6  # of the range: float32 data may pass a bound by rounding alone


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

    def count_outside(self, values: Floats) -> int:
        slack = _SLACK * (self.high - self.low)
        low, high = collapsed(self.low - slack), collapsed(self.high + slack)
        return int(np.count_nonzero((values < low) | (values > high)))

    def describe_outside(self, values: Floats) -> str | None:
        """Check the shape of `values`, and say how many lie outside the range, if any do."""
        if values.shape[1:] != (wanted := (len(self.filler), self.width)):
            raise InputError(
                f"{self.name} has shape {values.shape}, but the model takes sequences of shape "
                f"{wanted}. Give {self.name} the shape (samples, {wanted[0]}, {wanted[1]})."
            )
        if not (count := self.count_outside(values)):
            return None
        return (
            f"{count:,} of {values.size:,} values of {self.name} lie outside the range from "
            f"{_short(self.low)} to {_short(self.high)} (they span "
            f"{_short(values.min(axis=(0, 1)))} to {_short(values.max(axis=(0, 1)))})"
        )

    def to_box(self, values: Floats, *, quiet: bool = False) -> Floats:
        """Map sequences into the box. Values outside are clipped, with a warning unless `quiet`."""
        if (outside := self.describe_outside(values)) and not quiet:
            warn(f"{outside}, and were clipped.")
        inside = np.clip(values, collapsed(self.low), collapsed(self.high))
        if not self._is_identity:
            low, high = self.grid.low[: self.width], self.grid.high[: self.width]
            inside = np.clip(low + (inside - self.low) / self.scale, low, high)
        if self.width == self.filler.shape[1]:
            return inside
        tokens = np.tile(self.filler, (len(values), 1, 1))
        tokens[..., : self.width] = inside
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


def _short(values: Floats) -> str:
    texts = [f"{value:.6g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"
