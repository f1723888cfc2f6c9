"""The layer without rounding, with its derivative written out, so that fitting needs no torch.

Tokens have shape (tokens, dim, samples). With the samples last, NumPy's inner loops are long.
"""

from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers import activate
from dro_transformer.refinement.space import WeightSpace


class Trace(NamedTuple):
    """What one layer computed. `output` is not yet clipped."""

    tokens: Floats
    units: Floats
    queries: Floats
    attention: Floats
    mean: Floats
    output: Floats


def forward(space: WeightSpace, row: Floats, tokens: Floats) -> Trace:
    """Apply `apply_layer`, with the quantized model's masses, up to its clipping."""
    setting = space.setting
    W, A, b, Q, V = space.split(row)
    units = activate(A @ tokens + b[:, None], setting.activation)
    queries = (setting.beta * Q) @ tokens
    scores = np.einsum("icn,jcn->ijn", queries, tokens)
    attention = np.exp(scores - scores.max(axis=1, keepdims=True)) * setting.masses()[:, None]
    attention /= attention.sum(axis=1, keepdims=True)
    mean = np.einsum("ijn,jcn->icn", attention, tokens)
    return Trace(tokens, units, queries, attention, mean, W @ units + V @ mean)


def backward(
    space: WeightSpace, row: Floats, trace: Trace, seeds: Floats, *, to_tokens: bool
) -> tuple[Floats, Floats]:
    """Differentiate ``⟨seed, output⟩`` for each sample and each of several seeds.

    `seeds` has shape (seeds, tokens, dim, samples). The derivative in the row has shape (size,
    seeds, samples). That in the tokens has the shape of `seeds`, and is empty unless `to_tokens`.
    """
    setting, x = space.setting, trace.tokens
    W, A, _, Q, V = space.split(row)
    slope = 1 - trace.units**2 if setting.activation == "tanh" else (trace.units > 0) * 1.0
    d_units, d_mean = (W.T @ seeds) * slope, V.T @ seeds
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
            outer(d_queries, setting.beta * x),
            outer(seeds, trace.mean),
        ]
    )
    if not to_tokens:
        return d_row, np.empty(0)
    d_tokens = A.T @ d_units + (setting.beta * Q.T) @ d_queries
    d_tokens += np.einsum("ricn,ijn->rjcn", d_mean, trace.attention)
    d_tokens += np.einsum(
        "rijn,icn->rjcn", np.einsum("ricn,ijcn->rijn", d_mean, pull), trace.queries
    )
    return d_row, d_tokens
