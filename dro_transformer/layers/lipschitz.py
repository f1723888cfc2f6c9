"""A layer's Lipschitz constants over a set of actions, which is not written out."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.layers.families import Family, Joined, Lattice, Listed, Product, Sampled
from dro_transformer.layers.grid import Grid
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.weights import weight_shapes


class LayerNorms(NamedTuple):
    """``‖W‖‖A‖``, ``‖QᵀK‖`` and ``‖V‖`` of some actions, among which a set's largest ``L`` is.

    The last two have a column for each head.
    """

    feed_forward: Floats
    scores: Floats
    values: Floats


_known: WeakKeyDictionary[Listed, LayerNorms] = WeakKeyDictionary()  # one certificate asks often


def layer_constant(layer: Layer, family: Family, atoms: int) -> float:
    """Return the largest ``L`` in a set, for measures whose masses are multiples of ``1/atoms``."""
    feed_forward, scores, values = layer_norms(family)
    radius, reach = _radius_and_reach(layer.grid)
    with np.errstate(over="ignore"):
        # Where V is zero the scores do not matter, even if they overflow.
        sharpness = layer.beta * np.where(values > 0, scores, 0.0)
        boost = np.exp(sharpness * reach * 2 * radius)  # the most that attention multiplies a mass
        tilt = radius * reach * sharpness
        if layer.causal:  # a token is heard by each prefix that holds it
            heard = sum(np.minimum(1.0, boost / size) for size in range(1, len(layer.masses) + 1))
            by_measure = np.minimum(np.sqrt(heard) * (1 + tilt), 2 * boost * (1 + 2 * tilt))
        else:
            by_measure = np.sqrt(np.minimum(atoms, boost)) * (1 + tilt)
        attention = values * (radius**2 * sharpness + by_measure)
        return layer.residual + float(np.max(feed_forward + attention.sum(axis=1)))


def weight_constant(layer: Layer, lattice: Lattice) -> float:
    """Return ``L_U`` over a lattice's box."""
    norms, (radius, reach) = box_norms(lattice), _radius_and_reach(layer.grid)
    keys = math.hypot(norms["Q"], norms["K"])
    head = math.hypot(reach, product(norms["V"], radius**2, reach, layer.beta, keys))
    return math.hypot(
        norms["A"] * reach + norms["b"],
        norms["W"] * math.hypot(reach, 1.0),
        math.sqrt(lattice.heads) * head,
    )


def _radius_and_reach(grid: Grid) -> tuple[float, float]:
    """Return ``r``, half the diameter of the box, and ``R``, the largest norm in it."""
    return math.hypot(*(grid.high - grid.low)) / 2, math.hypot(*np.maximum(-grid.low, grid.high))


def layer_norms(family: Family) -> LayerNorms:
    """Return the norms of a few actions, such that every action's are at most those of one."""
    if isinstance(family, Sampled):
        if family.large:  # it lies in a lattice's box, whose norms take no time
            return layer_norms(Lattice(family.widths, 2, family.scale, family.heads))
        family = family.listed
    if isinstance(family, Listed):
        if family not in _known:
            (W, A), (Q, K, V) = family.weights[:2], family.weights.by_head
            feed_forward = _spectral(W) * _spectral(A)
            _known[family] = LayerNorms(feed_forward, _spectral(Q.mT @ K), _spectral(V))
        return _known[family]
    if isinstance(family, Lattice):
        norms = box_norms(family)
        each = np.ones((1, family.heads))
        feed_forward = np.array([norms["W"] * norms["A"]])
        return LayerNorms(feed_forward, norms["Q"] * norms["K"] * each, norms["V"] * each)
    members = [layer_norms(member) for member in family.members]
    if isinstance(family, Product):
        return LayerNorms(*(own[part].max(0, keepdims=True) for part, own in enumerate(members)))
    assert isinstance(family, Joined)
    padded = [
        (first, *(np.pad(part, ((0, 0), (0, family.heads - part.shape[1]))) for part in by_head))
        for first, *by_head in members
    ]
    return LayerNorms(*map(np.concatenate, zip(*padded, strict=True)))


def box_norms(lattice: Lattice) -> dict[str, float]:
    """Return each weight's largest norm in a lattice's box, by head. Equal entries attain it."""
    shapes = weight_shapes(*lattice.widths)
    return {name: lattice.scale * math.sqrt(math.prod(shape)) for name, shape in shapes.items()}


def _spectral(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.matrix_norm(matrices, ord=2))
