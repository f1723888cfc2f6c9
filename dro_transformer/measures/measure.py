"""Measures on positions and tokens, and what a layer does to them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    finite_array,
    normalized_weights,
    one_of,
    read_only,
    real_number,
    whole_number,
)
from dro_transformer.layers import ACTIVATIONS, Grid, Layer, Weights
from dro_transformer.measures.quantizer import reznik_counts


@dataclass(frozen=True, eq=False, init=False)
class Measure:
    """A probability measure with finitely many atoms, each a position and a token.

    Atoms are sorted by position. Equal ones are merged, and those without mass are dropped.

    Parameters
    ----------
    positions : array_like, shape (atoms,)
        Positional encodings.
    points : array_like, shape (atoms, dim)
        Tokens.
    masses : array_like, shape (atoms,), optional
        Normalized to sum to 1. Equal by default.
    """

    positions: Floats
    points: Floats
    masses: Floats

    def __init__(self, positions: ArrayLike, points: ArrayLike, masses: ArrayLike | None = None):
        places, tokens = finite_array(positions, "positions"), finite_array(points, "points")
        if tokens.ndim != 2 or tokens.size == 0 or places.shape != tokens.shape[:1]:
            raise InputError(
                f"positions of shape {places.shape} and points of shape {tokens.shape} do not make "
                "a measure. Give the shapes (atoms,) and (atoms, dim)."
            )
        shares = normalized_weights(masses, "masses", len(tokens))
        rows = np.column_stack([places, tokens])[shares > 0]
        atoms, atom_of = np.unique(rows, axis=0, return_inverse=True)
        merged = np.bincount(atom_of.ravel(), shares[shares > 0])
        object.__setattr__(self, "positions", read_only(atoms[:, 0]))
        object.__setattr__(self, "points", read_only(atoms[:, 1:]))
        object.__setattr__(self, "masses", read_only(merged))

    @classmethod
    def from_sequence(cls, tokens: ArrayLike) -> "Measure":
        """Lift a sequence of shape (N, dim): token ``i`` gets position ``i/N`` and mass ``1/N``.

        Returns
        -------
        Measure

        Examples
        --------
        >>> Measure.from_sequence([[0.0], [1.0]]).positions
        array([0.5, 1. ])
        """
        points = finite_array(tokens, "The sequence")
        if points.ndim != 2 or points.size == 0:
            raise InputError(
                f"The sequence has shape {points.shape}. Give it the shape (tokens, dim)."
            )
        return cls(positional_encodings(len(points)), points)

    def push_forward(
        self,
        weights: Weights,
        grid: Grid,
        *,
        beta: float = 0.5,
        activation: str = "relu",
        residual: bool = False,
        causal: bool = False,
    ) -> "Measure":
        """Move every atom by one layer, clipped to the grid's box but not quantized.

        The options are those of `Problem`. `causal` needs one atom at each position.

        Returns
        -------
        Measure

        Examples
        --------
        >>> import dro_transformer as dt
        >>> mean = dt.ActionSet(V=[[[1.0]]])[0]
        >>> Measure.from_sequence([[0.0], [1.0]]).push_forward(mean, dt.Grid()).points.ravel()
        array([0.5, 0.5])
        """
        beta, activation = real_number(beta, "beta"), one_of(activation, "activation", ACTIVATIONS)
        if causal and len(np.unique(self.positions)) < len(self.positions):
            raise InputError("causal=True needs one atom at each position. Lift a sequence.")
        layer = Layer(grid, self.masses, beta, activation, False, bool(residual), bool(causal))
        return Measure(self.positions, layer(self.points, weights), self.masses)

    def quantize(self, grid: Grid, resolution: int) -> "Measure":
        """Move atoms to the grid, and masses to multiples of ``1 / resolution`` (Reznik's rule).

        Returns
        -------
        Measure

        Examples
        --------
        >>> Measure([0.5, 1], [[0.0], [1.0]], [0.3, 0.7]).quantize(Grid(), 4).masses
        array([0.25, 0.75])
        """
        cells = Measure(self.positions, grid.quantize(self.points), self.masses)
        counts = reznik_counts(cells.masses, whole_number(resolution, "resolution"))
        return Measure(cells.positions, cells.points, counts)


def positional_encodings(tokens: int) -> Floats:
    return np.arange(1, tokens + 1) / tokens
