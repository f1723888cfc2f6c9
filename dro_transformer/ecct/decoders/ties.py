"""Entries of a weight that training moves together, and the finite class of tied decoders.

Ties are an array of labels in the shape of their weight. Entries with one label share one number,
and those with the label 0 are fixed.
"""

from collections.abc import Mapping

import numpy as np

from dro_transformer._support import Array, Floats, Ints, Singles
from dro_transformer.ecct.codes.code import Code
from dro_transformer.ecct.decoders.architecture import Architecture, weight_shapes

_BITS_PER_NUMBER = 6
_STEP = 0.25
_REACH = _STEP * 2 ** (_BITS_PER_NUMBER - 1)


def shared(array: Array, labels: Ints) -> Floats:
    """Replace tied entries by their mean, and fixed ones by 0."""
    means = np.bincount(labels.ravel(), array.ravel()) / np.bincount(labels.ravel()).clip(1)
    means[0] = 0
    result: Floats = means[labels]
    return result


def token_types(code: Code) -> Ints:
    """Return 0 for each bit and 1 for each check."""
    return np.repeat([0, 1], [code.bits, code.checks])


def ties_by_degree(code: Code, width: int) -> dict[str, Ints]:
    """Tie the weights of bits that are in equally many checks, and of checks of equal weight."""
    matrix = code.parity_check
    degrees = np.r_[np.bincount(matrix.indices, minlength=code.bits), np.diff(matrix.indptr)]
    classes = np.unique(2 * degrees + token_types(code), return_inverse=True)[1]
    pairs = 1 + classes[:, None] * (classes.max() + 1) + classes[: code.bits]
    return {
        "W_emb": 1 + classes[:, None] * width + np.arange(width),
        "W_o2": pairs * readout(code, 1, 1),
        "bias_o2": 1 + classes[: code.bits],
    }


def readout(code: Code, own: float, checks: float) -> Array:
    """Return W_o2 = [own I; checks H]: a bit's logit reads its own token and its checks."""
    return np.vstack([own * np.eye(code.bits, dtype=int), checks * code.parity_check.toarray()])


class TiedClass:
    """The analysed decoders of one code and shape whose free numbers lie on a grid.

    The class depends on no data, so a member is named by `bits` bits.
    """

    def __init__(self, code: Code, architecture: Architecture) -> None:
        shapes, d = weight_shapes(code, architecture), architecture.width
        free = {"W_o1": np.ones((d, 1), bool)}
        for t in range(architecture.layers, 0, -1):
            used = np.arange(d) < (2 if t == 1 else d)  # an embedding has two coordinates
            free[f"W_QK/{t}"] = np.outer(used, used)
            if t < architecture.layers:
                free[f"W_V/{t}"] = np.outer(used, np.ones(d, bool))
        self.labels = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
        self.labels["W_o2"], self.count = readout(code, 2, 1), 2
        for name, places in free.items():
            self.labels[name][places] = self.count + 1 + np.arange(places.sum())
            self.count += int(places.sum())
        self.bits = _BITS_PER_NUMBER * self.count
        self._fixed = {name: np.eye(d) for name in shapes if "/" in name and name not in free}
        self._fixed["W_emb"] = np.eye(d)[token_types(code)]

    def nearest(self, weights: Mapping[str, Array], rounded: float = 1.0) -> dict[str, Singles]:
        """Tie the weights, and put the first share `rounded` of their numbers on the grid."""
        result = {}
        for name, labels in self.labels.items():
            numbers = shared(weights[name], labels).clip(-_REACH, _REACH - _STEP)
            on_grid = (numbers / _STEP).round() * _STEP
            numbers = np.where(labels <= rounded * self.count, on_grid, numbers)
            result[name] = (numbers + self._fixed.get(name, 0)).astype(np.float32)
        return result

    def holds(self, weights: Mapping[str, Array]) -> bool:
        """Tell whether these are exactly the weights of a member."""
        return all(np.array_equal(weights[name], w) for name, w in self.nearest(weights).items())
