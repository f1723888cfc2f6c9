"""The weights of a layer."""

from typing import NamedTuple

from dro_transformer._support import Floats


class Weights(NamedTuple):
    """The weights of one layer or, along leading axes, of several.

    Attributes
    ----------
    W, A, b : ndarray, shapes (..., dim, hidden), (..., hidden, dim), (..., hidden)
        The feed-forward part ``W σ(A x + b)``.
    Q, K : ndarray, shape (..., key_dim, dim), or (..., heads, key_dim, dim) with several heads
        Queries and keys.
    V : ndarray, shape (..., dim, dim), or (..., heads, dim, dim) with several heads
        Values.
    """

    W: Floats
    A: Floats
    b: Floats
    Q: Floats
    K: Floats
    V: Floats

    @property
    def heads(self) -> int:
        """The number of attention heads."""
        return int(self.by_head[2].shape[-3])

    @property
    def by_head(self) -> tuple[Floats, Floats, Floats]:
        """``Q``, ``K`` and ``V`` with an axis of heads, even if there is only one."""
        if self.V.ndim > self.W.ndim:
            return self.Q, self.K, self.V
        return self.Q[..., None, :, :], self.K[..., None, :, :], self.V[..., None, :, :]


def weight_shapes(
    dim: int, hidden: int, key_dim: int, heads: int = 1
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each weight of one layer, in the order of `Weights`."""
    each = (heads,) if heads > 1 else ()
    return {
        "W": (dim, hidden),
        "A": (hidden, dim),
        "b": (hidden,),
        "Q": (*each, key_dim, dim),
        "K": (*each, key_dim, dim),
        "V": (*each, dim, dim),
    }
