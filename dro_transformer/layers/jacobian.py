"""The layer without rounding, with its derivative written out, so that fitting needs no torch.

Tokens have shape (tokens, dim, samples). With the samples last, NumPy's inner loops are long.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.layer import Layer


class Trace(NamedTuple):
    """What one layer computed. `output` is not yet clipped."""

    tokens: Floats
    units: Floats
    queries: Floats
    attention: Floats
    mean: Floats
    output: Floats


def forward(layer: Layer, weights: Sequence[Floats], tokens: Floats) -> Trace:
    """Apply `Layer.unclipped`, for the weights ``W, A, b, Q, V`` and ``K = I``."""
    W, A, b, Q, V = weights
    units = layer.sigma.function(np, A @ tokens + b[:, None])
    queries = (layer.beta * Q) @ tokens
    scores = np.einsum("icn,jcn->ijn", queries, tokens)
    attention = np.exp(scores - scores.max(axis=1, keepdims=True)) * layer.masses[:, None]
    attention /= attention.sum(axis=1, keepdims=True)
    mean = np.einsum("ijn,jcn->icn", attention, tokens)
    return Trace(tokens, units, queries, attention, mean, W @ units + V @ mean)


def backward(
    layer: Layer, weights: Sequence[Floats], trace: Trace, seeds: Floats, *, to_tokens: bool
) -> tuple[Floats, Floats]:
    """Differentiate ``⟨seed, output⟩`` for each sample and each of several seeds.

    `seeds` has shape (seeds, tokens, dim, samples). The derivative in the weights has shape (size,
    seeds, samples). That in the tokens has the shape of `seeds`, and is empty unless `to_tokens`.
    """
    x, (W, A, _, Q, V) = trace.tokens, weights
    d_units, d_mean = (W.T @ seeds) * layer.sigma.slope(trace.units), V.T @ seeds
    # The mean moves with a score by that token's attention times its offset from the mean.
    pull = trace.attention[:, :, None] * (x - trace.mean[:, None])
    d_queries = np.einsum("ricn,icen->rien", d_mean, np.einsum("ijcn,jen->icen", pull, x))

    def outer(left: Floats, right: Floats) -> Floats:
        product: Floats = np.einsum("rian,ibn->abrn", left, right)
        return product.reshape(-1, *product.shape[2:])

    d_row = np.concatenate(
        [
            outer(seeds, trace.units),
            outer(d_units, x),
            d_units.sum(axis=1).swapaxes(0, 1),
            outer(d_queries, layer.beta * x),
            outer(seeds, trace.mean),
        ]
    )
    if not to_tokens:
        return d_row, np.empty(0)
    d_tokens = A.T @ d_units + (layer.beta * Q.T) @ d_queries
    d_tokens += np.einsum("ricn,ijn->rjcn", d_mean, trace.attention)
    d_tokens += np.einsum(
        "rijn,icn->rjcn", np.einsum("ricn,ijcn->rijn", d_mean, pull), trace.queries
    )
    return d_row, d_tokens
