"""Measures on positions and tokens: their push-forward, quantizer, laws and distances."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    Levels,
    finite_array,
    normalized_weights,
    one_of,
    read_only,
    real_number,
    require_memory,
    whole_number,
)
from dro_transformer.layers import ACTIVATIONS, Grid, Layer, Weights, from_levels, to_levels

_MASS_NOISE = 2.0**-52  # the round-off in a transport plan, for each atom
_AIM, _ENOUGH = 1e-12, 1e-6  # relative gaps between a plan and its duals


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

        The options are those of `Problem`. `causal` and a position bias need one atom at each
        position.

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
        biased = getattr(weights, "position_bias", None) is not None
        if (causal or biased) and len(np.unique(self.positions)) < len(self.positions):
            reader = "causal=True" if causal else "A position bias"
            raise InputError(f"{reader} needs one atom at each position. Lift a sequence.")
        options = bool(residual), bool(causal), biased
        layer = Layer(grid, self.masses, beta, activation, False, *options)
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
    """Return the positions ``1/N, ..., 1`` of a sequence's tokens."""
    return np.arange(1, tokens + 1) / tokens


def reznik_counts(masses: Floats, resolution: int) -> Ints:
    """Return the nearest masses that are multiples of ``1 / resolution``, as those multiples.

    This is Reznik's rule. Round each ``resolution * mass``, a half going up. Then mend the total by
    one unit each on the atoms whose rounding erred most in the offending direction, the earliest
    first among equals. The result is nearest in every ``l_p`` norm, though not always in ``W_λ``.
    """
    scaled = np.round(resolution * masses, 9)  # so that float noise decides no tie
    counts = np.floor(scaled + 0.5).astype(np.int64)
    excess = int(counts.sum()) - resolution
    errors = np.round(np.sign(excess) * (counts - scaled), 9)
    counts[np.argsort(-errors, kind="stable")[: abs(excess)]] -= np.sign(excess)
    return counts


@dataclass(frozen=True, eq=False)
class Law:
    """Inputs and targets in the box, of shape (atoms, tokens, dim), and weights that sum to 1."""

    x: Floats
    y: Floats
    weights: Floats

    def rounded(self, grid: Grid) -> "Law":
        """Return the law with its inputs and targets rounded to the grid."""
        x = from_levels(grid, to_levels(grid, self.x))
        return Law(x, rounded_targets(grid, self.y), self.weights)

    def levels(self, grid: Grid) -> Levels:
        """Return the levels of inputs and targets, with shape (atoms, 2, tokens, dim)."""
        return np.stack([to_levels(grid, self.x), to_levels(grid, self.y)], axis=1)


def rounded_targets(grid: Grid, y: Floats) -> Floats:
    """Round targets to the grid. One outside the box, as a linear path may leave, is not moved."""
    outside = (y < grid.low - grid.step / 2) | (y > grid.high + grid.step / 2)
    return np.where(outside, y, from_levels(grid, to_levels(grid, y)))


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


def wasserstein(
    first: ArrayLike | Measure, second: ArrayLike | Measure, *, position_weight: float | None = None
) -> float:
    """Return ``W_λ``, the 2-Wasserstein distance for the cost ``|x - x'|² + λ |p - p'|²``.

    Parameters
    ----------
    first, second : array_like of shape (tokens, dim), or Measure
        A sequence stands for the measure that it lifts to.
    position_weight : float, optional
        ``λ``. Zero compares sets of tokens. The default is large enough that no token changes
        position, and needs the same mass at each position on both sides.

    Returns
    -------
    float

    Examples
    --------
    >>> wasserstein([[0.0], [1.0]], [[1.0], [0.0]])
    1.0
    >>> wasserstein([[0.0], [1.0]], [[1.0], [0.0]], position_weight=0.0)
    0.0
    """
    mu, nu = (m if isinstance(m, Measure) else Measure.from_sequence(m) for m in (first, second))
    if mu.points.shape[1] != nu.points.shape[1]:
        raise InputError(
            f"Tokens of {mu.points.shape[1]} and of {nu.points.shape[1]} coordinates cannot be "
            "compared. Give both the same dim."
        )
    size = 8 * len(mu.points) * nu.points.size
    require_memory(size, "The table of distances between tokens", "Use fewer tokens.")
    # Differences are taken first: `ot.dist` expands the square, which cancels.
    cost = ((mu.points[:, None] - nu.points) ** 2).sum(axis=-1)
    travel = (mu.positions[:, None] - nu.positions) ** 2
    if position_weight is not None:
        weight = real_number(position_weight, "position_weight")
        return math.sqrt(transport_cost(mu.masses, nu.masses, cost + weight * travel))
    total = 0.0
    for position in np.union1d(mu.positions, nu.positions):
        here, there = mu.positions == position, nu.positions == position
        if not math.isclose(mu.masses[here].sum(), nu.masses[there].sum(), rel_tol=1e-9):
            raise InputError(
                f"The two sides have different masses at position {position:g}, so tokens must "
                "change position. Give a position_weight."
            )
        total += transport_cost(mu.masses[here], nu.masses[there], cost[np.ix_(here, there)])
    return math.sqrt(total)


def transport_cost(source: Floats, target: Floats, cost: Floats) -> float:
    """Return the least cost of moving `source` to `target`, for finite, nonnegative costs.

    POT resolves costs only to a share of the largest, and reports success all the same. So its plan
    counts only once its duals confirm it, and costs too large to be of use are capped.
    """
    import ot

    rows, columns = source > 0, target > 0
    source, target, cost = source[rows], target[columns], cost[np.ix_(rows, columns)]
    target, size = target * (source.sum() / target.sum()), len(source) + len(target)
    cap = float(cost.max())
    while cap > 0:
        capped = np.minimum(cost, cap) / cap
        plan, log = ot.emd(source, target, capped, numItermax=10**9, log=True)
        if log["result_code"] != 1:  # POT only warns, and gives a cost that bounds nothing
            raise RuntimeError(f"POT could not solve a transport problem: {log['warning']}")
        i, j = np.nonzero(plan)
        # Sums of masses leave round-off, which a huge cost would magnify.
        real = plan[i, j] > np.minimum(_MASS_NOISE * size, 1e-6 * np.minimum(source[i], target[j]))
        used = cost[i[real], j[real]]
        value = float(plan[i[real], j[real]] @ used)
        proved = cap * (source @ log["u"] + target @ (capped - log["u"][:, None]).min(axis=0))
        # No cycle through an edge that costs more than all of a plan's can improve the plan.
        needed = size * float(used.max())
        if abs(value - proved) <= (_AIM if needed < cap / 2 else _ENOUGH) * value:
            return value
        if not needed < cap / 2:
            raise InputError(
                f"Moves whose costs reach {cap:.3g} dwarf the least total, about {value:.3g}, so "
                "that it cannot be computed. Leave out far samples of tiny weight."
            )
        cap = needed
    return 0.0
