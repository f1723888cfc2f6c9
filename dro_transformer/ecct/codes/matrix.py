"""Parity-check matrices in sparse form: their checks, their size limits and their assembly."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dro_transformer._support import InputError, LimitError

Matrix: TypeAlias = "ArrayLike | sparse.sparray | sparse.spmatrix"

MAX_SIDE = 2**20
MAX_ONES = 2**24


def require_size(checks: int, bits: int, ones: int, name: str) -> None:
    """Refuse a matrix that is past the limits, before it is built."""
    if max(checks, bits) > MAX_SIDE:
        raise LimitError(
            f"{name} has {checks:,} checks and {bits:,} bits, above the limit of {MAX_SIDE:,} "
            "each. Give a shorter code."
        )
    if ones > MAX_ONES:
        raise LimitError(
            f"{name} has {ones:,} ones, above the limit of {MAX_ONES:,}. Give a sparser matrix."
        )


def binary_matrix(matrix: Matrix, name: str) -> sparse.csr_array:
    """Return a sparse uint8 copy of a matrix that has only zeros and ones, and not only zeros."""
    remedy = "Give a matrix of 0 and 1 with one row per check and one column per bit."
    given: Any
    try:
        given = matrix if isinstance(matrix, sparse.sparray | sparse.spmatrix) else np.array(matrix)
    except ValueError:
        raise InputError(f"{name} has rows of unequal length. {remedy}") from None
    if given.ndim != 2 or given.dtype.kind not in "biuf":
        raise InputError(f"{name} has shape {given.shape} and type {given.dtype}. {remedy}")
    ones = given.nnz if sparse.issparse(given) else np.count_nonzero(given)
    require_size(given.shape[0], given.shape[1], int(ones), name)
    if sparse.issparse(given):
        entries = sparse.coo_array(given.astype(np.float64))
        entries.sum_duplicates()
        entries.eliminate_zeros()
        (rows, columns), values = entries.coords, entries.data
    else:
        rows, columns = np.nonzero(given)
        values = given[rows, columns]
    if len(wrong := np.flatnonzero(values != 1)):
        i = wrong[0]
        raise InputError(
            f"{name} holds {values[i]:g} in row {rows[i] + 1}, column {columns[i] + 1}. {remedy}"
        )
    if not len(values):
        raise InputError(f"{name} has no ones, so it checks nothing. {remedy}")
    return from_ones(rows, columns, given.shape)


def from_ones(rows: ArrayLike, columns: ArrayLike, shape: tuple[int, ...]) -> sparse.csr_array:
    """Build a matrix from the places of its ones."""
    return sparse.csr_array((np.ones(np.size(rows), np.uint8), (rows, columns)), shape=shape)


def quasi_cyclic(
    shifts: Iterable[tuple[int, int, int]], shape: tuple[int, ...], block_size: int
) -> sparse.csr_array:
    """Expand (block row, block column, shift) triples. Shift s puts row i's one in column i + s."""
    row, column, shift = np.array(list(shifts), dtype=np.int64).reshape(-1, 3).T[:, :, None]
    inside = np.arange(block_size)
    return from_ones(
        (row * block_size + inside).ravel(),
        (column * block_size + (inside + shift) % block_size).ravel(),
        (shape[0] * block_size, shape[1] * block_size),
    )
