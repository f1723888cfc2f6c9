"""A layer as a table of its feed-forward part over the grid, plus ``V`` times the plain mean.

Tilting the masses by ``t`` times the scores ``s`` moves the mean of a coordinate ``z`` at the speed
of their covariance. Let ``σ`` be standard deviations, and ``d`` and ``δ`` the largest deviations of
``z`` and ``s`` from their means. No mass grows by more than ``e^(tδ)``, so attention is within
``σ_z σ_s (e^δ - 1)/δ`` of the plain mean, and within ``d min(δ, 1)``.
"""

from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, Ints, Singles
from dro_transformer._support.compiler import WIDTH, kernel
from dro_transformer.layers.compiled.activations import activate
from dro_transformer.layers.compiled.kernels import new_table
from dro_transformer.layers.grid import from_levels
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.weights import Weights

_SAFE = 1e6


class LastLayer(NamedTuple):
    """The last layer's actions in levels, one in each column.

    Coordinate ``c`` of a token in grid cell ``g`` goes to the floor of ``feed[g dim + c] + Σ_e
    V[c dim + e] m_e``, to within ``margin[c]``. `V` is the sum over the heads, and `sway` the sum
    of their absolute values. For a query at the levels ``z``, one level of a key's coordinate ``e``
    changes a score by at most ``tilt[e] + |query[e] + Σ_c scores[e dim + c] z_c|``.
    """

    feed: Singles
    V: Singles
    sway: Singles
    tilt: Singles
    query: Singles
    scores: Singles
    margin: Singles
    strides: Ints
    top: Singles
    size: int


def tabulate(layer: Layer, weights: Weights) -> LastLayer:
    grid, (size, dim, _) = layer.grid, weights.W.shape
    (W, A, b), (Q, K, V) = weights[:3], weights.by_head
    V, sway = V.sum(axis=1), abs(V).sum(axis=1)
    step, reach = grid.step, np.maximum(abs(grid.low), abs(grid.high))
    with np.errstate(over="ignore", invalid="ignore"):
        keys = layer.beta * (K.mT @ Q) * step[:, None]
        tilt = (abs(keys) @ reach).max(axis=1)
        extent = (
            np.einsum("ach,ah->ac", abs(W), abs(A) @ reach + abs(b)) + sway @ reach + 2 * reach
        ) / step
        # An action that float32 cannot hold gets a margin so wide that it is never dismissed.
        safe = (extent.max(axis=1) < _SAFE) & (tilt @ (reach / step) < _SAFE)
    roundings = (4 * dim + 2 * len(layer.masses) + 16) * 2.0**-23
    margin = np.where(safe[:, None], roundings * (extent + 1), _SAFE)
    W, V, sway = (array * safe[:, None, None] for array in (W, V, sway))
    # Several heads share the largest tilt. One has its own scores, and a tilt for their round-off.
    single = keys.shape[1] == 1
    tilt = np.where(safe[:, None], tilt, 0.0) * (4 * roundings if single else 1.0)
    keys = np.where((safe & single)[:, None, None], keys[:, 0], 0.0)

    def columns(array: Floats) -> Singles:
        table = new_table(array[0].size, -(-size // WIDTH) * WIDTH)
        table[:, :size] = array.reshape(size, -1).T
        return table

    cells = from_levels(grid, np.indices(grid.levels.tolist()).reshape(dim, -1).T)
    feed = new_table(cells.size, -(-size // WIDTH) * WIDTH)
    by_action = (W / step[:, None], A, b, (V @ grid.low - grid.low) / step + 0.5)
    W, A, b, offset = (np.moveaxis(array, 0, -1).copy() for array in by_action)
    kept = layer.residual * cells / step
    _feed_forward(cells.copy(), kept, W, A, b, offset, layer.sigma.kernel or 0, feed)
    strides = np.append(np.cumprod(grid.levels[:0:-1])[::-1], 1)
    top = (grid.levels - 1).astype(np.float32)
    V, sway = (array * step / step[:, None] for array in (V, sway))
    arrays = V, sway, tilt, keys @ grid.low, keys * step, margin
    return LastLayer._make([feed, *map(columns, arrays), strides, top, size])


@kernel
def _feed_forward(
    cells: Floats,
    kept: Floats,
    W: Floats,
    A: Floats,
    b: Floats,
    offset: Floats,
    activation: int,
    feed: Singles,
) -> None:
    """Write ``offset + kept + W σ(A x + b)`` for each cell. Actions are on the last axis."""
    dim, hidden, size = W.shape
    unit, total = np.empty(size), np.empty((dim, size))
    for cell in range(len(cells)):
        for c in range(dim):
            for a in range(size):
                total[c, a] = offset[c, a] + kept[cell, c]
        for u in range(hidden):
            for a in range(size):
                unit[a] = b[u, a]
            for c in range(dim):
                for a in range(size):
                    unit[a] += A[u, c, a] * cells[cell, c]
            for a in range(size):
                unit[a] = activate(activation, unit[a])
            for c in range(dim):
                for a in range(size):
                    total[c, a] += W[c, u, a] * unit[a]
        for c in range(dim):
            for a in range(size):
                feed[cell * dim + c, a] = total[c, a]
