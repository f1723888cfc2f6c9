"""The derivative of a whole model in its input tokens, for attacks. Rounding is passed over."""

from collections.abc import Callable, Sequence

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.weights import Weights

Pullback = Callable[[Floats], Floats]  # from a gradient in the outputs to that in the inputs


def linearize(layer: Layer, weights: Sequence[Weights], tokens: Floats) -> tuple[Floats, Pullback]:
    """Return the unrounded outputs for tokens of shape (samples, tokens, dim), and the pullback."""
    steps = []
    for one in weights:
        tokens, step = _linearize_layer(layer, one, tokens)
        steps.append(step)

    def pullback(gradient: Floats) -> Floats:
        for step in reversed(steps):
            gradient = step(gradient)
        return gradient

    return tokens, pullback


def _linearize_layer(layer: Layer, weights: Weights, x: Floats) -> tuple[Floats, Pullback]:
    (W, A, b, Q, K, V), (_, count, dim) = weights, x.shape
    units = layer.sigma.function(np, x @ A.T + b)
    output, heads = units @ W.T + layer.residual * x, []
    offsets = np.where(layer.visible, np.log(layer.masses), -np.inf)
    gammas = layer.beta * (Q.mT @ K).reshape(-1, dim, dim)
    for gamma, values in zip(gammas, V.reshape(-1, dim, dim), strict=True):
        if values.any():
            queries = x @ gamma
            attention = queries @ x.mT + offsets
            attention = np.exp(attention - attention.max(axis=-1, keepdims=True), out=attention)
            attention /= (attention @ np.ones(count))[..., None]
            mean = attention @ x
            output += mean @ values.T
            heads.append((gamma, values, queries, attention, mean))
    clipped = np.clip(output, layer.grid.low, layer.grid.high)

    def pullback(gradient: Floats) -> Floats:
        gradient = gradient * (clipped == output)
        total: Floats = (gradient @ W * layer.sigma.slope(units)) @ A + layer.residual * gradient
        for gamma, values, queries, attention, mean in heads:
            d_mean = gradient @ values
            d_scores = attention * (d_mean @ x.mT - np.vecdot(d_mean, mean)[..., None])
            total += attention.mT @ d_mean + d_scores.mT @ queries + d_scores @ x @ gamma.T
        return total

    return clipped, pullback
