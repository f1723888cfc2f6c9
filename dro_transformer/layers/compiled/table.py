"""A layer as a table of its feed-forward part over the grid, plus ``V`` times the plain mean.

Scores that span a range ``Δ`` move attention away from that mean by at most ``Δ/4`` in total
variation.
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
    V[c dim + e] m_e``, to within ``margin[c]``. One level of difference between two tokens in
    coordinate ``e`` changes a score by at most ``4 tilt[e]``. `V` is the sum over the heads, and
    `sway` the sum of their absolute values.
    """

    feed: Singles
    V: Singles
    sway: Singles
    tilt: Singles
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
        tilt = layer.beta * (reach @ abs(Q.mT @ K)).max(axis=1) * step / 4
        extent = (
            np.einsum("ach,ah->ac", abs(W), abs(A) @ reach + abs(b)) + sway @ reach + 2 * reach
        ) / step
        # An action that float32 cannot hold gets a margin so wide that it is never dismissed.
        safe = (extent.max(axis=1) < _SAFE) & (tilt @ (reach / step) < _SAFE)
    margin = np.where(safe[:, None], (4 * dim + 16) * 2.0**-23 * (extent + 1), _SAFE)
    W, V, sway = (array * safe[:, None, None] for array in (W, V, sway))
    tilt = np.where(safe[:, None], tilt, 0.0)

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
    arrays = V * step / step[:, None], sway * step / step[:, None], tilt, margin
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
