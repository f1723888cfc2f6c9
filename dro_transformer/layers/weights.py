"""The weights of a layer."""

from typing import NamedTuple

from dro_transformer._support import Floats


class Weights(NamedTuple):
    """The weights of one layer or, along leading axes, of several.

    Attributes
    ----------
    W, A, b : ndarray, shapes (..., dim, hidden), (..., hidden, dim), (..., hidden)
        The feed-forward part ``W σ(A x + b)``.
    Q, K : ndarray, shape (..., key_dim, dim)
        Queries and keys.
    V : ndarray, shape (..., dim, dim)
        Values.
    """

    W: Floats
    A: Floats
    b: Floats
    Q: Floats
    K: Floats
    V: Floats


def weight_shapes(dim: int, hidden: int, key_dim: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of one layer, in the order of `Weights`."""
    return {
        "W": (dim, hidden),
        "A": (hidden, dim),
        "b": (hidden,),
        "Q": (key_dim, dim),
        "K": (key_dim, dim),
        "V": (dim, dim),
    }
