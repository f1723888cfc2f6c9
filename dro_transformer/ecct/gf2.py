"""Linear algebra over GF(2), and the search for low-weight parity checks that is built on it.

During elimination a row is a Python integer, so adding two rows is one fast XOR.
"""

import numpy as np
from scipy import sparse

from dro_transformer._support import Array, Bools, Ints, LimitError, require_memory

MAX_ELIMINATION_WORK = 2**39  # bits added during one elimination: some tens of seconds
_MAX_SEARCH_BITS = 4096
_MAX_ROUNDS = 256
_WORK = 2**32  # rounds times rank² times bits: some seconds
_KEPT_PER_BIT = 8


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
    """Eliminate the rows of a CSR matrix. Return a basis by leading bit, and the rows used."""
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


def low_weight_checks(matrix: sparse.csr_array, rng: np.random.Generator) -> Array:
    """Return light rows that span the same space as the rows of `matrix`."""
    if max(matrix.shape) > _MAX_SEARCH_BITS:
        raise LimitError(
            f"The search for low-weight checks takes at most {_MAX_SEARCH_BITS:,} bits and "
            f"checks, and this matrix is {matrix.shape[0]:,} x {matrix.shape[1]:,}. Keep the "
            "given matrix."
        )
    given = matrix.toarray()
    words = _light_dual_words(given[given.any(axis=1)], rng)
    cyclic = not _outside_span(np.roll(given, 1, axis=1), given).any()
    return _cyclic_orbits(words) if cyclic else _basis_and_redundant_checks(words)


def _light_dual_words(given: Array, rng: np.random.Generator) -> Array:
    """Return the given checks, then the lightest others found, by Lee and Brickell's method.

    A light word is likely to have only one or two ones among a random set of pivots. It is then a
    row, or the sum of two rows, of the matrix reduced on those pivots.
    """
    bits, basis = given.shape[1], row_reduce(sparse.csr_array(given))[0]
    first, second = np.triu_indices(len(basis) + 1, 1)
    heaviest, found = given.sum(axis=1).max(), []
    for _ in range(np.clip(_WORK // (len(basis) ** 2 * bits), 1, _MAX_ROUNDS)):
        order = rng.permutation(bits)
        reduced = row_reduce(sparse.csr_array(basis[:, order]))[0][:, order.argsort()]
        rows = np.vstack([reduced, np.zeros(bits, np.uint8)])
        shared = _overlaps(rows, rows)
        weights = shared[first, first] + shared[second, second] - 2 * shared[first, second]
        light = weights.argsort(kind="stable")[:bits]
        light = light[weights[light] <= heaviest]
        found.append(rows[first[light]] ^ rows[second[light]])
    others = _distinct_rows(np.vstack(found))
    lightest = others.sum(axis=1).argsort(kind="stable")[: _KEPT_PER_BIT * bits]
    return _distinct_rows(np.vstack([given, others[lightest]]))


def _cyclic_orbits(words: Array) -> Array:
    """Take all cyclic shifts of the lightest check not yet spanned, until all are spanned."""
    bits = words.shape[1]
    # Among equally light words, the best has shifts that overlap least: few cycles of length 4.
    overlaps = np.fft.irfft(np.abs(np.fft.rfft(words)) ** 2, bits).round()
    words = words[np.lexsort(((overlaps**2).sum(axis=1), words.sum(axis=1)))]
    chosen = words[:0]
    while len(words):
        orbit = np.array([np.roll(words[0], shift) for shift in range(bits)])
        chosen = np.vstack([chosen, _distinct_rows(orbit)])
        words = words[_outside_span(words, chosen)]
    return chosen


def _basis_and_redundant_checks(words: Array) -> Array:
    """Take the lightest basis, then checks no heavier than it, up to one check for each bit."""
    weights = words.sum(axis=1)
    order = weights.argsort(kind="stable")
    chosen = order[independent_rows(sparse.csr_array(words[order]))].tolist()
    spare = np.setdiff1d(np.flatnonzero(weights <= weights[chosen].max()), chosen)
    # Two checks that share s bits make about s² / 2 cycles of length 4. Few cycles come first.
    cycles = (_overlaps(words[spare], words[chosen]) ** 2).sum(axis=1)
    for _ in range(min(len(spare), words.shape[1] - len(chosen))):
        best = cycles.argmin()
        chosen.append(spare[best])
        cycles += _overlaps(words[spare], words[spare[best], None])[:, 0] ** 2
        cycles[best] = np.inf
    return words[sorted(chosen)]


def _outside_span(words: Array, rows: Array) -> Bools:
    """Tell which words are not in the span of `rows`."""
    return np.asarray((_overlaps(words, null_space(sparse.csr_array(rows))) % 2).any(axis=1))


def _overlaps(some: Array, others: Array) -> Array:
    """Count the ones that each row of `some` has in common with each row of `others`."""
    return some.astype(np.float32) @ others.T.astype(np.float32)  # exact, and faster than integers


def _distinct_rows(words: Array) -> Array:
    """Remove repeated rows, keeping the first of each in its place."""
    return words[np.sort(np.unique(np.packbits(words, axis=1), axis=0, return_index=True)[1])]
