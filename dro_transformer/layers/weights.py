"""The weights of a layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Floats


class _Matrices(NamedTuple):
    W: Floats
    A: Floats
    b: Floats
    Q: Floats
    K: Floats
    V: Floats


class Weights(_Matrices):
    """The weights of one layer or, along leading axes, of several.

    It unpacks as ``W, A, b, Q, K, V``. The position bias is an attribute only, so use `map` to
    transform all the arrays.

    Attributes
    ----------
    W, A, b : ndarray, shapes (..., dim, hidden), (..., hidden, dim), (..., hidden)
        The feed-forward part ``W σ(A x + b)``.
    Q, K : ndarray, shape (..., key_dim, dim), or (..., heads, key_dim, dim) with several heads
        Queries and keys.
    V : ndarray, shape (..., dim, dim), or (..., heads, dim, dim) with several heads
        Values.
    position_bias : ndarray, shape (..., 2 R + 1) or (..., heads, 2 R + 1), or None
        Entry ``R + i - j`` is added to the score of token ``j`` for token ``i``, after the factor
        ``beta``. Tokens more than ``R`` apart do not see each other. Where several layers are
        stacked, shorter biases are padded with ``-inf``, and a layer without one has NaN.
    """

    position_bias: Floats | None = None

    def __new__(
        cls, W: Any, A: Any, b: Any, Q: Any, K: Any, V: Any, position_bias: Any = None
    ) -> "Weights":
        weights = super().__new__(cls, W, A, b, Q, K, V)
        if position_bias is not None:
            weights.position_bias = position_bias
        return weights

    def __repr__(self) -> str:
        return f"Weights({', '.join(f'{name}={w!r}' for name, w in self._asdict().items())})"

    def _asdict(self) -> dict[str, Any]:
        """Return the arrays by name, with the position bias if there is one."""
        bias = {} if self.position_bias is None else {"position_bias": self.position_bias}
        return super()._asdict() | bias

    def _replace(self, **arrays: Any) -> "Weights":
        """Return a copy with some arrays replaced."""
        return Weights(**self._asdict() | arrays)

    def map(self, function: Callable[[Any], Any]) -> "Weights":
        """Apply a function to every array, the position bias included.

        Returns
        -------
        Weights
        """
        return Weights(**{name: function(array) for name, array in self._asdict().items()})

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

    @property
    def fixed_mixing(self) -> bool:
        """Whether ``Q`` or ``K`` is zero, so that attention does not depend on the tokens."""
        return not (self.Q.any() and self.K.any())


def score_matrices(weights: Weights) -> Floats:
    """Return ``QᵀK`` with an axis of heads, summed in a fixed order, as BLAS does not promise."""
    Q, K, _ = weights.by_head
    return np.asarray(sum(Q[..., k, :, None] * K[..., k, None, :] for k in range(Q.shape[-2])))


def weight_shapes(
    dim: int, hidden: int, key_dim: int, heads: int = 1
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of ``W, A, b, Q, K, V`` for one layer."""
    each = (heads,) if heads > 1 else ()
    return {
        "W": (dim, hidden),
        "A": (hidden, dim),
        "b": (hidden,),
        "Q": (*each, key_dim, dim),
        "K": (*each, key_dim, dim),
        "V": (*each, dim, dim),
    }
