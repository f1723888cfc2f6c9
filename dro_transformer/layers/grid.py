"""The state quantizer: a grid of levels in a box."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    Ints,
    Levels,
    collapsed,
    finite_array,
    per_coordinate,
    read_only,
)

MAX_LEVELS = 2**16
MAX_MAGNITUDE = 1e30  # of box ends and weights, so that no product of them overflows

# Exact ties between two levels are common. Without this nudge, which is part of the quantizer's
# definition, the order of a floating-point sum would decide them.
TIE_NUDGE = 1e-9


@dataclass(frozen=True, eq=False, init=False)
class Grid:
    """Evenly spaced levels in a box, both ends included.

    A value ``v`` goes to level ``floor((v - low) / step + 1/2 + 1e-9)``.

    Parameters
    ----------
    low, high : float or array_like, shape (dim,)
        The ends of the box.
    levels : int or array_like, shape (dim,)
        Levels per coordinate, from 2 to 65,536.

    Examples
    --------
    >>> Grid(low=-1.0, high=1.0, levels=5).quantize([-0.8, 0.25, 3.0])
    array([-1. ,  0.5,  1. ])
    """

    low: Floats
    high: Floats
    levels: Ints

    def __init__(self, low: ArrayLike = -1.0, high: ArrayLike = 1.0, levels: ArrayLike = 21):
        lows, highs, counts = per_coordinate(low=low, high=high, levels=levels)
        if np.any((counts != np.floor(counts)) | (counts < 2) | (counts > MAX_LEVELS)):
            raise InputError(
                f"levels={levels!r} is not allowed. Give whole numbers from 2 to {MAX_LEVELS:,}."
            )
        if np.any(lows >= highs):
            raise InputError(f"low={low!r} is not below high={high!r}. Widen the box.")
        size = np.maximum(abs(lows), abs(highs))
        if np.any((size > MAX_MAGNITUDE) | (highs - lows < np.maximum(1e-9 * size, 1e-30))):
            raise InputError(
                f"The box from low={low!r} to high={high!r} is too wide or too narrow to compute "
                "in. Use a box near [-1, 1], and a Scaling to bring the data into it."
            )
        object.__setattr__(self, "low", lows)
        object.__setattr__(self, "high", highs)
        object.__setattr__(self, "levels", read_only(counts.astype(np.int64)))

    def __repr__(self) -> str:
        low, high, levels = self.low.tolist(), self.high.tolist(), self.levels.tolist()
        return f"Grid({low=}, {high=}, {levels=})"

    @property
    def step(self) -> Floats:
        """The distance between neighbouring levels."""
        return (self.high - self.low) / (self.levels - 1)

    def quantize(self, values: ArrayLike) -> Floats:
        """Move values, of shape (..., dim), to their nearest grid points.

        Returns
        -------
        ndarray, shape (..., dim)
        """
        return from_levels(self, to_levels(self, finite_array(values, "values")))

    @cached_property
    def _ends_and_step(self) -> tuple[Floats, Floats, Floats]:
        return collapsed(self.low), collapsed(self.high), collapsed(self.step)


def clip_to(grid: Grid, values: Floats) -> Floats:
    """Clip values to the grid's box."""
    return np.clip(values, *grid._ends_and_step[:2])


def to_levels(grid: Grid, values: Floats) -> Levels:
    """Return the nearest level of each value."""
    low, _, step = grid._ends_and_step
    position = (clip_to(grid, values) - low) / step
    return np.asarray(position + 0.5 + TIE_NUDGE).astype(np.uint16)  # which rounds down


def torch_level(values: Any, low: Any, high: Any, step: Any) -> Any:
    """Do `to_levels` on torch tensors. The levels are floats."""
    return ((values.clamp(low, high) - low) / step + 0.5 + TIE_NUDGE).floor()


def level_range(grid: Grid, values: Floats, margin: float) -> tuple[Levels, Levels]:
    """Return the least and the greatest level within `margin` steps of each value."""
    width = min(margin, MAX_LEVELS) * grid._ends_and_step[2]
    return to_levels(grid, values - width), to_levels(grid, values + width)


def from_levels(grid: Grid, levels: Array) -> Floats:
    """Return the grid points at these levels."""
    low, _, step = grid._ends_and_step
    return np.asarray(low + levels * step)


def in_steps(grid: Grid, values: Floats) -> Floats:
    """Count values in steps from the low end, without rounding. Grid points give whole numbers.

    Values outside the box are not clipped.
    """
    step, levels = grid._ends_and_step[2], to_levels(grid, values)
    steps = levels + (values - from_levels(grid, levels)) / step
    inside = np.clip(steps, 0, collapsed(grid.levels.astype(float) - 1))  # of round-off at the ends
    return np.where(clip_to(grid, values) == values, inside, steps)


def with_dim(grid: Grid, dim: int) -> Grid:
    """Return the grid with one entry for each of `dim` coordinates."""
    if grid.low.size not in (1, dim):
        raise InputError(
            f"The grid has {grid.low.size} coordinates, but tokens have {dim}. Give low, high "
            f"and levels as single numbers, or {dim} of each."
        )
    return Grid(*(np.broadcast_to(part, dim) for part in (grid.low, grid.high, grid.levels)))
