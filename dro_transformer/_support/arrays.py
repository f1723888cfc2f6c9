"""Names for the array types in annotations, and small operations on arrays."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Levels = NDArray[np.uint16]  # positions on the grid, counted from its low end
Ids = NDArray[np.uint32]  # indices that kernels follow: unsigned ones need no wraparound check
Array = NDArray[Any]
Seed = int | np.random.Generator | None

_A = TypeVar("_A", bound=Array)


def collapsed(vector: Floats) -> Floats:
    """Return one number for a vector of equal ones: NumPy broadcasts a short last axis slowly."""
    return np.asarray(vector.flat[0]) if np.all(vector == vector.flat[0]) else vector


def read_only(array: _A) -> _A:
    """Lock an array that the caller owns, and return it."""
    array.setflags(write=False)
    return array


_MIXER = np.uint64(0x9E3779B97F4A7C15)


def as_words(array: Array) -> Array:
    """Return the bytes of each row as 64-bit words."""
    raw = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    if spare := -raw.shape[1] % 8:
        raw = np.pad(raw, ((0, 0), (0, spare)))
    return raw.view(np.uint64)


def distinct_rows(array: Array) -> tuple[Ids, Ids]:
    """Return the first row of each kind, in order of appearance, and each row's kind."""
    words = as_words(array + 0.0 if array.dtype.kind == "f" else array)  # the sum has no -0.0
    codes = (words ^ (words >> np.uint64(29))) @ np.cumprod(np.full(words.shape[1], _MIXER))
    _, first, kinds = np.unique(codes, return_index=True, return_inverse=True)
    if (words[first[kinds]] != words).any():  # two rows share a hash
        _, first, kinds = np.unique(words, axis=0, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order].astype(np.uint32), np.argsort(order).astype(np.uint32)[kinds.ravel()]
