"""Spectral norms of the weights in a set of actions, without writing the set out."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers import Family, Joined, Lattice, Listed, Product, weight_shapes


class LayerNorms(NamedTuple):
    """``‖W‖‖A‖``, ``‖QᵀK‖`` and ``‖V‖`` of some actions, among which a set's largest ``L`` is."""

    feed_forward: Floats
    scores: Floats
    values: Floats


_known: WeakKeyDictionary[Listed, LayerNorms] = WeakKeyDictionary()  # one certificate asks often


def layer_norms(family: Family) -> LayerNorms:
    """Return the norms of a few actions, such that every action's are at most those of one."""
    if isinstance(family, Listed):
        if family not in _known:
            W, A, _, Q, K, V = family.weights
            feed_forward = _spectral(W) * _spectral(A)
            _known[family] = LayerNorms(feed_forward, _spectral(Q.mT @ K), _spectral(V))
        return _known[family]
    if isinstance(family, Lattice):
        norms = box_norms(family)
        largest = norms["W"] * norms["A"], norms["Q"] * norms["K"], norms["V"]
        return LayerNorms(*np.array(largest)[:, None])
    members = [layer_norms(member) for member in family.members]
    if isinstance(family, Product):
        return LayerNorms(*(norms[part].max(keepdims=True) for part, norms in enumerate(members)))
    assert isinstance(family, Joined)
    return LayerNorms(*map(np.concatenate, zip(*members, strict=True)))


def box_norms(lattice: Lattice) -> dict[str, float]:
    """Return each weight's largest norm in a lattice's box. Equal entries attain them all."""
    shapes = weight_shapes(*lattice.widths)
    return {name: lattice.scale * math.sqrt(math.prod(shape)) for name, shape in shapes.items()}


def _spectral(matrices: Floats) -> Floats:
    return np.asarray(np.linalg.matrix_norm(matrices, ord=2))
