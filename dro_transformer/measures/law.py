"""Laws of samples: of sequences, and of measures."""

from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Floats, Levels
from dro_transformer.layers import Grid, from_levels, to_levels
from dro_transformer.measures.measure import Measure


@dataclass(frozen=True, eq=False)
class Law:
    """Inputs and targets in the box, of shape (atoms, tokens, dim), and weights that sum to 1."""

    x: Floats
    y: Floats
    weights: Floats

    def rounded(self, grid: Grid) -> "Law":
        x, y = (from_levels(grid, to_levels(grid, side)) for side in (self.x, self.y))
        return Law(x, y, self.weights)

    def levels(self, grid: Grid) -> Levels:
        """Return the levels of inputs and targets, with shape (atoms, 2, tokens, dim)."""
        return np.stack([to_levels(grid, self.x), to_levels(grid, self.y)], axis=1)


@dataclass(frozen=True, eq=False)
class MeasureLaw:
    """A law of pairs of measures, in the user's units: a worst case under ``support="measures"``.

    Attributes
    ----------
    x, y : tuple of Measure
        The input and the target of each atom.
    weights : ndarray, shape (atoms,)
    """

    x: tuple[Measure, ...]
    y: tuple[Measure, ...]
    weights: Floats

    def __len__(self) -> int:
        return len(self.x)
