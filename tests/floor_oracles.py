"""Lookup tables on tiny grids, by brute force. Nothing here uses the package's floor."""

import itertools

import cvxpy as cp
import numpy as np


def sequences(levels, tokens):
    """All sequences of tokens with one coordinate on the grid in [-1, 1]."""
    return np.array(list(itertools.product(np.linspace(-1, 1, levels), repeat=tokens)))


def key(x, token, symmetry):
    """What a function with this symmetry may know when it gives a token's output."""
    x = [tuple(np.atleast_1d(value).round(12) + 0.0) for value in x]
    if symmetry == "permutations":
        return x[token], tuple(sorted(x))
    return token, tuple(x[: token + 1] if symmetry == "causal" else x)


def cells(inputs, symmetry):
    """The entry of a table that gives each token's output, of shape (inputs, tokens)."""
    numbers = {}
    return np.array(
        [
            [numbers.setdefault(key(x, i, symmetry), len(numbers)) for i in range(len(x))]
            for x in inputs
        ]
    )


def moves(x, y, inputs, targets, ball, marked, slack=0.0):
    """List each sample, input and target that it can reach, with the cost.

    An input counts as reached from within `slack` of it in each coordinate.
    """
    listed = []
    for k, j in itertools.product(range(len(x)), range(len(inputs))):
        way = np.sqrt(np.mean(np.maximum(abs(inputs[j] - x[k]) - slack, 0) ** 2))
        for target in [y[k]] if ball.label_weight == np.inf else targets:
            shift = np.sqrt(np.mean((target - y[k])[marked] ** 2))
            listed.append(
                (k, j, target, (way + (ball.label_weight * shift if shift else 0)) ** ball.order)
            )
    return tuple(map(np.array, zip(*listed, strict=True)))


def best_table(listed, entries, weights, ball, marked, levels=None):
    """The least worst case of a table: of real outputs, or of levels drawn at random."""
    sample, point, target, cost = listed
    price, rent = cp.Variable(nonneg=True), cp.Variable(len(weights))
    if levels is None:
        mean, extra = cp.Variable(entries.max() + 1), []
        square = cp.square(mean)
    else:
        chance, values = (
            cp.Variable((entries.max() + 1, levels), nonneg=True),
            np.linspace(-1, 1, levels),
        )
        mean, square, extra = chance @ values, chance @ values**2, [cp.sum(chance, axis=1) == 1]
    loss = sum(
        square[entries[point, i]]
        - 2 * cp.multiply(mean[entries[point, i]], target[:, i])
        + target[:, i] ** 2
        for i in np.flatnonzero(marked)
    ) / np.sum(marked)
    program = cp.Problem(
        cp.Minimize(price * ball.radius**ball.order + weights @ rent),
        [loss <= rent[sample] + price * cost, *extra],
    )
    program.solve(solver="CLARABEL")
    assert program.status == "optimal"
    return program.value


def worst_cases(tables, listed, entries, weights, ball):
    """The worst case of each table, by a search over the price, in which the dual is convex."""
    sample, point, target, cost = listed
    losses = np.mean((tables[:, entries[point]] - target) ** 2, axis=-1)
    firsts = np.flatnonzero(np.diff(sample, prepend=-1))

    def dual(price):
        gains = np.maximum.reduceat(losses - price[:, None] * cost, firsts, axis=1)
        return price * ball.radius**ball.order + gains @ weights

    low, high = np.zeros(len(tables)), np.full(len(tables), 4 / cost[cost > 0].min())
    for _ in range(50):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        rising = dual(left) < dual(right)
        low, high = np.where(rising, low, left), np.where(rising, right, high)
    return dual(low)


def least_risk(law, symmetry=None, levels=None, marked=None):
    """The least risk on a law in [-1, 1], token by token. With `levels`, of rounded functions."""
    grid = None if levels is None else np.linspace(-1, 1, levels)
    tokens = range(law.x.shape[1]) if marked is None else np.flatnonzero(marked)
    groups = {}
    for x, y, weight in zip(law.x, law.y, law.weights, strict=True):
        seen = x if grid is None else grid[abs(x[..., None] - grid).argmin(axis=-1)]
        for i in tokens:
            groups.setdefault(key(seen, i, symmetry), []).append((y[i], weight / len(tokens)))
    total = 0.0
    for members in groups.values():
        targets, weights = map(np.array, zip(*members, strict=True))
        for column in targets.T:
            outputs = [np.average(column, weights=weights)] if grid is None else grid
            total += min(weights @ (column - output) ** 2 for output in outputs)
    return total
