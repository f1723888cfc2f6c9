"""Bounds that hold for all inputs: a box around the outputs, and Lipschitz constants."""

import itertools
import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.layers.families import (
    Family,
    Joined,
    Lattice,
    Listed,
    Product,
    Sampled,
    bias_length,
)
from dro_transformer.layers.grid import Grid
from dro_transformer.layers.layer import Form, Layer, Weights, weight_shapes

_IMAGE = Form("the bound on a layer's range", {"residual", "causal", "position_bias"})
_LIPSCHITZ = Form("the Lipschitz constant", {"residual", "causal", "position_bias"})
_WEIGHT_LIPSCHITZ = Form(
    "the Lipschitz constant in the weights", {"residual", "causal", "position_bias"}
)

_CELLS = 1024  # into which a box is cut, since interval arithmetic is loose on a large one
_ROUNDING = 1e-12  # of the sizes of the terms in a sum: far more than float64 can lose


def image(layer: Layer, weights: Weights, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return a box that holds a layer's outputs for all tokens in the box from `low` to `high`.

    Whatever the scores, masks and position bias, the attention mean lies in the tokens' box.
    """
    _IMAGE.require(layer)
    if not layer.monotone:
        return layer.grid.low, layer.grid.high
    (W, A, b), V = weights[:3], weights.by_head[2]
    cuts = int(_CELLS ** (1 / len(low)))
    half_cell = (high - low) / (2 * cuts)
    cells = np.array(list(itertools.product(range(cuts), repeat=len(low))))
    centres = low + (2 * cells + 1) * half_cell
    before, spread = centres @ A.T + b, abs(A) @ half_cell
    least, most = layer.sigma.function(np, np.stack([before - spread, before + spread]))
    middle = (least + most) / 2 @ W.T + V.sum(axis=0) @ (low + high) / 2
    size, spans = np.maximum(abs(low), abs(high)), abs(V).sum(axis=0)
    width = (most - least) / 2 @ abs(W).T + spans @ (high - low) / 2
    width += _ROUNDING * (abs(W) @ (abs(A) @ size + abs(b)) + spans @ size)
    if layer.residual:
        middle, width = middle + centres, width + half_cell + _ROUNDING * size
    return layer.settle((middle - width).min(axis=0)), layer.settle((middle + width).max(axis=0))


class LayerNorms(NamedTuple):
    """Rows of ``‖W‖‖A‖``, ``‖QᵀK‖`` and ``‖V‖``, one of which gives a set's Lipschitz constant.

    The last two have a column for each head.
    """

    feed_forward: Floats
    scores: Floats
    values: Floats


_known: WeakKeyDictionary[Listed, LayerNorms] = WeakKeyDictionary()  # one certificate asks often


def layer_constant(layer: Layer, family: Family, atoms: int) -> float:
    """Bound the Lipschitz constant ``L`` of every action in a set, as a map of measures.

    Their masses are multiples of ``1/atoms``. Under a causal mask or a position bias, tokens must
    keep their positions.
    """
    _LIPSCHITZ.require(layer)
    feed_forward, scores, values = _layer_norms(family)
    radius, farthest = _box_radii(layer.grid)
    with np.errstate(over="ignore"):
        # Where V is zero the scores do not matter, even if they overflow.
        sharpness = layer.beta * np.where(values > 0, scores, 0.0)
        # The most that attention multiplies a mass.
        boost = np.exp(sharpness * farthest * 2 * radius)
        tilt = radius * farthest * sharpness
        if bias_length(family):
            received = np.minimum(len(layer.masses), boost * _largest_column_sum(layer, family))
            by_measure = np.sqrt(received) * (1 + tilt)
        elif layer.causal:  # a token receives attention from each prefix that holds it
            sizes = range(1, len(layer.masses) + 1)
            received = np.asarray(sum(np.minimum(1.0, boost / size) for size in sizes))
            by_measure = np.minimum(np.sqrt(received) * (1 + tilt), 2 * boost * (1 + 2 * tilt))
        else:
            by_measure = np.sqrt(np.minimum(atoms, boost)) * (1 + tilt)
        attention = values * (radius**2 * sharpness + by_measure)
        return layer.residual + float(np.max(feed_forward + attention.sum(axis=1)))


def _largest_column_sum(layer: Layer, family: Family) -> float:
    """Bound the total attention that one token receives at ``QᵀK = 0``, over a set's actions."""
    if isinstance(family, Product):
        return _largest_column_sum(layer, family.members[1])
    if isinstance(family, Joined):
        return max(_largest_column_sum(layer, member) for member in family.members)
    count, batch = family.size if bias_length(family) else 1, max(2**16 // layer.visible.size, 1)
    parts = (np.arange(start, min(start + batch, count)) for start in range(0, count, batch))
    return max(float(layer.mixing(family.take(part)).sum(axis=-2).max()) for part in parts)


def weight_constant(layer: Layer, lattice: Lattice) -> float:
    """Bound the layer's Lipschitz constant ``L_U`` in its weights, over a lattice's box."""
    _WEIGHT_LIPSCHITZ.require(layer)
    norms, (radius, farthest) = _box_norms(lattice), _box_radii(layer.grid)
    keys = math.hypot(norms["Q"], norms["K"])
    head = math.hypot(farthest, product(norms["V"], radius**2, farthest, layer.beta, keys))
    return math.hypot(
        norms["A"] * farthest + norms["b"],
        norms["W"] * math.hypot(farthest, 1.0),
        math.sqrt(lattice.heads) * head,
    )


def _box_radii(grid: Grid) -> tuple[float, float]:
    """Return ``r``, half the diameter of the box, and ``R``, the largest norm in it."""
    return math.hypot(*(grid.high - grid.low)) / 2, math.hypot(*np.maximum(-grid.low, grid.high))


def _layer_norms(family: Family) -> LayerNorms:
    """Return rows of weight norms, one of which bounds from above those of any action in a set."""
    if isinstance(family, Sampled):
        if family.large:  # it lies in a lattice's box, whose norms take no time
            return _layer_norms(Lattice(family.widths, 2, family.scale, family.heads))
        family = family.listed
    if isinstance(family, Listed):
        if family not in _known:
            (W, A), (Q, K, V) = family.weights[:2], family.weights.by_head
            feed_forward = _spectral_norm(W) * _spectral_norm(A)
            _known[family] = LayerNorms(feed_forward, _spectral_norm(Q.mT @ K), _spectral_norm(V))
        return _known[family]
    if isinstance(family, Lattice):
        norms = _box_norms(family)
        each = np.ones((1, family.heads))
        feed_forward = np.array([norms["W"] * norms["A"]])
        return LayerNorms(feed_forward, norms["Q"] * norms["K"] * each, norms["V"] * each)
    members = [_layer_norms(member) for member in family.members]
    if isinstance(family, Product):
        return LayerNorms(*(own[part].max(0, keepdims=True) for part, own in enumerate(members)))
    assert isinstance(family, Joined)
    padded = [
        (first, *(np.pad(part, ((0, 0), (0, family.heads - part.shape[1]))) for part in by_head))
        for first, *by_head in members
    ]
    return LayerNorms(*map(np.concatenate, zip(*padded, strict=True)))


def _box_norms(lattice: Lattice) -> dict[str, float]:
    """Return each weight's largest norm in a lattice's box, by head. Equal entries attain it."""
    shapes = weight_shapes(*lattice.widths)
    return {name: lattice.scale * math.sqrt(math.prod(shape)) for name, shape in shapes.items()}


def _spectral_norm(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.matrix_norm(matrices, ord=2))
