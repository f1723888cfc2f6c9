"""The baseline of the speed benchmarks: every policy enumerated in NumPy, on one thread.

Prefixes are shared, and the last layer is batched over all actions and samples. It covers the
matched case with equal masses and ReLU, which is what the benchmarks use.
"""

import itertools

import numpy as np


def enumerate_policies(problem, prefixes=None):
    """Return the least risk, and the number of policies tried: those of the first `prefixes`."""
    # Arrays have the axes (token, coordinate, action, sample): NumPy is fast on long last axes.
    grid = problem.grid
    low, high, step = (part[:, None, None] for part in (grid.low, grid.high, grid.step))

    def snap(tokens):
        return low + step * np.floor((np.clip(tokens, low, high) - low) / step + 0.5 + 1e-9)

    def times(matrices, tokens):
        return np.einsum("aec,icas->ieas", matrices, tokens)

    def layer(tokens, W, A, b, scores, V):
        exponents = np.einsum("icas,jcas->ijas", tokens, times(scores, tokens))
        attention = np.exp(exponents - exponents.max(axis=1, keepdims=True))
        mean = np.einsum("ijas,jcas->icas", attention, tokens) / attention.sum(
            axis=1, keepdims=True
        )
        return snap(times(W, np.maximum(times(A, tokens) + b.T[..., None], 0)) + times(V, mean))

    def states(tokens, layers):
        if not layers:
            yield tokens
            return
        moved = layer(tokens, *layers[0])
        for action in range(moved.shape[2]):
            yield from states(moved[:, :, action, None], layers[1:])

    *inner, last = ((s.W, s.A, s.b, problem.beta * s.Q.mT @ s.K, s.V) for s in problem.actions)
    data = problem.data
    inputs, targets = (
        snap(side.transpose(1, 2, 0)[:, :, None].copy()) for side in (data.x, data.y)
    )
    best, tried = np.inf, 0
    for tokens in itertools.islice(states(inputs, inner), prefixes):
        losses = ((layer(tokens, *last) - targets) ** 2).sum(axis=1).mean(axis=0)
        best, tried = min(best, (losses @ data.weights).min()), tried + len(losses)
    return float(best), tried
