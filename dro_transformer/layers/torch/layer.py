"""The layer and the grid's rounding in torch. Importing this module loads torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dro_transformer.layers.layer import Layer


def apply_side_by_side(layer: Layer, weights: Sequence[Tensor], tokens: Tensor) -> Tensor:
    """Apply the base layer with each of several weights ``W, A, b, βQ, K, V``.

    Tokens have shape (weights, dim, tokens, samples): on such small matrices that is three times as
    fast as `Layer.unclipped`.
    """
    W, A, b, Q, K, V = weights
    flat = tokens.flatten(2)
    moved: Tensor = W @ layer.sigma.function(torch, A @ flat + b[..., None])
    scores, V = (w if w.ndim == 4 else w[:, None] for w in (K.mT @ Q, V))
    keys, hidden = tokens[:, :, None], flat.new_tensor(layer.visible).log()[..., None]
    for head in range(V.shape[1]):
        exponents = ((scores[:, head] @ flat).view_as(tokens)[:, :, :, None] * keys).sum(1, True)
        attention = (exponents + hidden if layer.causal else exponents).softmax(dim=3)
        moved = moved + V[:, head] @ (attention * keys).sum(dim=3).flatten(2)
    moved = moved + flat if layer.residual else moved
    low, high = (
        flat.new_tensor(end.tolist())[:, None] for end in (layer.grid.low, layer.grid.high)
    )
    return moved.clamp(low, high).view_as(tokens)
