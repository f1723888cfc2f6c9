"""``W_λ²`` between many short sequences, compiled. Its plain twin is `wasserstein`.

POT's overhead of about 100 µs a call is too much for an inner loop, and SciPy's assignment solver
does not take unequal masses.
"""

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer._support.compiler import kernel


@kernel
def least_transport(cost: Floats, supply: Ints, demand: Ints) -> float:
    """Return the least cost of meeting whole-number demands, by successive shortest paths."""
    rows, columns = cost.shape
    flow, unmet = np.zeros((rows, columns), np.int64), demand.copy()
    row_dual, column_dual = np.zeros(rows), np.zeros(columns)
    row_distance, distance = np.empty(rows), np.empty(columns)
    from_column, from_row = np.empty(rows, np.int64), np.empty(columns, np.int64)
    settled = np.empty(columns, np.bool_)
    for source in range(rows):
        left = supply[source]
        while left > 0:
            # Dijkstra's method on reduced costs, up to the nearest column with unmet demand.
            row_distance[:], distance[:], settled[:] = np.inf, np.inf, False
            end, nearest = -1, 0.0
            while end < 0 or unmet[end] == 0:
                for i in range(rows):
                    if row_distance[i] == np.inf and (i == source if end < 0 else flow[i, end] > 0):
                        row_distance[i], from_column[i] = nearest, end
                        for j in range(columns):
                            through = nearest + cost[i, j] - row_dual[i] - column_dual[j]
                            if not settled[j] and through < distance[j]:
                                distance[j], from_row[j] = through, i
                nearest = np.inf
                for j in range(columns):
                    if not settled[j] and distance[j] < nearest:
                        end, nearest = j, distance[j]
                settled[end] = True
            for i in range(rows):
                row_dual[i] += max(nearest - row_distance[i], 0.0)
            for j in range(columns):
                column_dual[j] -= max(nearest - distance[j], 0.0)
            amount, i = min(left, unmet[end]), from_row[end]
            while i != source:
                amount, i = min(amount, flow[i, from_column[i]]), from_row[from_column[i]]
            left, unmet[end], j = left - amount, unmet[end] - amount, end
            while j >= 0:
                i = from_row[j]
                flow[i, j] += amount
                j = from_column[i]
                if j >= 0:
                    flow[i, j] -= amount
    total = 0.0
    for i in range(rows):
        for j in range(columns):
            total += flow[i, j] * cost[i, j]
    return total


@kernel
def squared_distances(
    first: Floats, second: Floats, counts: Ints, travel: Floats, out: Floats
) -> None:
    """Write ``W_λ²`` for each pair of sequences, of shape (pairs, tokens, dim).

    Token ``i`` has a mass proportional to ``counts[i]``. `travel` is ``λ |p_i - p_j|²``.
    """
    pairs, tokens, dim = first.shape
    cost, mass = np.empty((tokens, tokens)), counts.sum()
    for pair in range(pairs):
        for i in range(tokens):
            for j in range(tokens):
                cost[i, j] = travel[i, j]
                for c in range(dim):
                    cost[i, j] += (first[pair, i, c] - second[pair, j, c]) ** 2
        out[pair] = least_transport(cost, counts, counts) / mass
