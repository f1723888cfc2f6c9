"""The layer's derivatives, written out so that fits and attacks need no torch. Rounding is ignored.

`linearize` differentiates a whole model in its input tokens. The rest differentiate one layer in
its weights, for tokens of shape (tokens, dim, samples): with the samples last, NumPy's inner loops
are long even where sequences are short.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.layer import Form, Layer, Weights

Pullback = Callable[[Floats], Floats]  # from a gradient in the outputs to that in the inputs

_JACOBIAN = Form("the layer's derivative", {"residual", "causal", "position_bias"})
_FAINTEST = -36.0  # exponent: no sum notices less, and float32 would get slow, denormal numbers


def linearize(layer: Layer, weights: Sequence[Weights], tokens: Floats) -> tuple[Floats, Pullback]:
    """Return a model's unrounded outputs for tokens (samples, tokens, dim), and their pullback."""
    _JACOBIAN.require(layer)
    steps = []
    for one in weights:
        tokens, step = _linearize_layer(layer, one, tokens)
        steps.append(step)

    def pullback(gradient: Floats) -> Floats:
        for step in reversed(steps):
            gradient = step(gradient)
        return gradient

    return tokens, pullback


@np.errstate(under="ignore")
def _linearize_layer(layer: Layer, weights: Weights, x: Floats) -> tuple[Floats, Pullback]:
    """Return one layer's clipped outputs, and their pullback."""
    (W, A, b), (Q, K, V) = weights[:3], weights.by_head
    units = layer.sigma.function(np, x @ A.T + b)
    output, heads = units @ W.T + layer.residual * x, []
    offsets = layer.score_offsets(weights) + np.log(layer.masses)
    for gamma, values, scores in zip(layer.beta * (Q.mT @ K), V, offsets, strict=True):
        if values.any():
            if gamma.any():  # else all samples share one matrix
                scores = x @ gamma @ x.mT + scores
            attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
            attention /= (attention @ np.ones(x.shape[1]))[..., None]
            mean = attention @ x
            output += mean @ values.T
            heads.append((gamma, values, attention, mean))
    clipped = np.clip(output, layer.grid.low, layer.grid.high)

    def pullback(gradient: Floats) -> Floats:
        gradient = gradient * (clipped == output)
        total: Floats = (gradient @ W * layer.sigma.slope(units)) @ A + layer.residual * gradient
        for gamma, values, attention, mean in heads:
            d_mean = gradient @ values
            total += attention.mT @ d_mean
            if gamma.any():
                d_scores = attention * (d_mean @ x.mT - np.vecdot(d_mean, mean)[..., None])
                total += d_scores.mT @ x @ gamma + d_scores @ x @ gamma.T
        return total

    return clipped, pullback


class Trace(NamedTuple):
    """What one layer computed. `output` is not yet clipped.

    `queries`, `attention` and `mean` have a first axis over the heads.
    """

    tokens: Floats
    units: Floats
    queries: Floats
    attention: Floats
    mean: Floats
    output: Floats


def forward(layer: Layer, weights: Sequence[Floats], tokens: Floats) -> Trace:
    """Apply `Layer.unclipped` with ``W, A, b, Q, V``, ``K = I`` and no position bias."""
    _JACOBIAN.require(layer)
    W, A, b, Q, V = _by_head(weights)
    units = layer.sigma.function(np, A @ tokens + b[:, None])
    queries = (layer.beta * Q) @ tokens
    scores = np.einsum("hicn,jcn->hijn", queries, tokens)
    visible = layer.visible[..., None]
    if layer.causal:  # a hidden token gets no mass, and the first token's score
        scores = np.where(visible, scores, scores[:, :, :1])
    scores -= scores.max(axis=2, keepdims=True)
    attention = np.exp(np.maximum(scores, _FAINTEST, out=scores), out=scores)
    attention *= visible * layer.masses[:, None]
    attention /= attention.sum(axis=2, keepdims=True)
    mean = np.einsum("hijn,jcn->hicn", attention, tokens)
    output = W @ units + (V @ mean).sum(axis=0)
    return Trace(
        tokens, units, queries, attention, mean, output + tokens if layer.residual else output
    )


def backward(
    layer: Layer, weights: Sequence[Floats], trace: Trace, seeds: Floats, *, to_tokens: bool
) -> tuple[Floats, Floats]:
    """Return vector-Jacobian products: the gradient of ``⟨seed, output⟩`` by seed and sample.

    `seeds` has shape (seeds, tokens, dim, samples). The derivative in the weights has shape (size,
    seeds, samples). That in the tokens has the shape of `seeds`, and is empty unless `to_tokens`.
    """
    x, (W, A, _, Q, V) = trace.tokens, _by_head(weights)

    def outer(left: Floats, right: Floats) -> Floats:
        product: Floats = np.einsum("rian,ibn->abrn", left, right)
        return product.reshape(-1, *product.shape[2:])

    d_units = (W.T @ seeds) * layer.sigma.slope(trace.units)
    d_tokens = A.T @ d_units if to_tokens else np.empty(0)
    if to_tokens and layer.residual:
        d_tokens += seeds
    d_Q = []
    for head, (queries, attention, mean) in enumerate(zip(*trace[2:5], strict=True)):
        d_mean = V[head].mT @ seeds
        # The mean moves with a score by that token's attention times its offset from the mean.
        pull = attention[:, :, None] * (x - mean[:, None])
        d_queries = np.einsum("ricn,icen->rien", d_mean, np.einsum("ijcn,jen->icen", pull, x))
        d_Q.append(outer(d_queries, layer.beta * x))
        if to_tokens:
            d_tokens += (layer.beta * Q[head].mT) @ d_queries
            d_tokens += np.einsum("ricn,ijn->rjcn", d_mean, attention)
            d_scores = np.einsum("ricn,ijcn->rijn", d_mean, pull)
            d_tokens += np.einsum("rijn,icn->rjcn", d_scores, queries)
    d_feed_forward = outer(seeds, trace.units), outer(d_units, x), d_units.sum(1).swapaxes(0, 1)
    d_V = (outer(seeds, mean) for mean in trace.mean)
    return np.concatenate([*d_feed_forward, *d_Q, *d_V]), d_tokens


def summed_backward(
    layer: Layer, weights: Sequence[Floats], trace: Trace, seeds: Floats
) -> tuple[Floats, Floats]:
    """Do `backward` for one seed, and sum over the samples. That takes far less work."""
    (W, A, _, Q, V), (x, units, queries, attention, mean, _) = _by_head(weights), trace
    d_units, d_mean = W.T @ seeds, V.mT @ seeds
    d_units *= layer.sigma.slope(units)
    d_scores = attention * np.einsum("hicn,jcn->hijn", d_mean, x)
    d_scores -= attention * d_scores.sum(axis=2, keepdims=True)
    d_queries = layer.beta * np.einsum("hijn,jcn->hicn", d_scores, x)
    d_tokens = A.T @ d_units + (Q.mT @ d_queries).sum(axis=0) + layer.residual * seeds
    d_tokens += np.einsum("hijn,hicn->jcn", attention, d_mean)
    d_tokens += np.einsum("hijn,hicn->jcn", d_scores, queries)
    d_bias = d_units.sum(axis=2, keepdims=True)
    parts = seeds @ units.mT, d_units @ x.mT, d_bias, d_queries @ x.mT, seeds @ mean.mT
    return np.concatenate([part.sum(axis=-3).ravel() for part in parts]), d_tokens


def _by_head(weights: Sequence[Floats]) -> tuple[Floats, ...]:
    """Give ``Q`` and ``V`` an axis of heads, and one that broadcasts over the tokens."""
    W, A, b, Q, V = weights
    return W, A, b, Q.reshape(-1, 1, len(W), len(W)), V.reshape(-1, 1, len(W), len(W))
