"""Linear algebra over GF(2). A row is a Python integer, so adding two rows is one fast XOR."""

import numpy as np
from scipy import sparse

from dro_transformer._support import Array, Ints, LimitError, require_memory

MAX_ELIMINATION_WORK = 2**39  # bits added during one elimination: some tens of seconds


def rank(matrix: sparse.csr_array) -> int:
    """Return the rank of a matrix of zeros and ones."""
    return len(independent_rows(matrix))


def independent_rows(matrix: sparse.csr_array) -> list[int]:
    """Return the indices of the rows that are no sum of earlier rows."""
    # Pivots are taken from the right, where standard codes keep a nearly triangular part.
    return _echelon(matrix.indptr, matrix.indices, matrix.shape[1])[1]


def row_reduce(matrix: sparse.csr_array) -> tuple[Array, Ints]:
    """Return the reduced row echelon form, without its zero rows, and its pivot columns."""
    width = matrix.shape[1]
    basis, _ = _echelon(matrix.indptr, width - 1 - matrix.indices, width)
    leads = sorted(basis)
    pivot_bits = sum(1 << lead for lead in leads)
    for lead in leads:
        while others := (basis[lead] & pivot_bits) ^ (1 << lead):
            basis[lead] ^= basis[others.bit_length() - 1]
    size = (width + 7) // 8
    packed = b"".join(basis[lead].to_bytes(size, "big") for lead in reversed(leads))
    rows = np.unpackbits(np.frombuffer(packed, np.uint8).reshape(len(leads), size), axis=1)
    return rows[:, -width:], width - 1 - np.array(leads[::-1], dtype=np.int64)


def null_space(matrix: sparse.csr_array) -> Array:
    """Return a basis, one vector a row, of the vectors that the matrix sends to zero."""
    reduced, pivots = row_reduce(matrix)
    free = np.setdiff1d(np.arange(matrix.shape[1]), pivots)
    basis = np.zeros((len(free), matrix.shape[1]), np.uint8)
    basis[np.arange(len(free)), free] = 1
    basis[:, pivots] = reduced[:, free].T
    return basis


def _echelon(starts: Array, positions: Array, width: int) -> tuple[dict[int, int], list[int]]:
    """Return a basis keyed by its rows' distinct highest bits, and the rows that added to it."""
    remedy = "The bounds need no rank if rho is given in place of Eb/N0."
    require_memory(min(len(starts), width) * width // 8, "Finding the rank", remedy)
    basis: dict[int, int] = {}
    work, sources = 0, []
    for index, ones in enumerate(np.split(positions, starts[1:-1])):
        row = sum(1 << position for position in ones.tolist())
        while (lead := row.bit_length() - 1) in basis:
            row ^= basis[lead]
            work += lead
        if row:
            basis[lead] = row
            sources.append(index)
        if work > MAX_ELIMINATION_WORK:
            raise LimitError(
                f"Finding the rank of this {len(starts) - 1:,} x {width:,} matrix takes more than "
                f"the limit of {MAX_ELIMINATION_WORK:.1e} bit operations. {remedy}"
            )
    return basis, sources
