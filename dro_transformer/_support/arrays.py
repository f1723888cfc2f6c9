"""Names for the array types in annotations."""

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
