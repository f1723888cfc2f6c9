"""A search for light parity checks, and the choice of a matrix among them."""

import numpy as np
from scipy import sparse

from dro_transformer._support import Array, Bools, LimitError
from dro_transformer.ecct.codes import gf2

MAX_BITS = 4096
_MAX_ROUNDS = 256
_WORK = 2**32  # rounds times rank² times bits: some seconds
_KEPT_PER_BIT = 8


def low_weight_checks(matrix: sparse.csr_array, rng: np.random.Generator) -> Array:
    """Return light rows that span the same space as the rows of `matrix`."""
    if max(matrix.shape) > MAX_BITS:
        raise LimitError(
            f"The search for low-weight checks takes at most {MAX_BITS:,} bits and checks, and "
            f"this matrix is {matrix.shape[0]:,} x {matrix.shape[1]:,}. Keep the given matrix."
        )
    given = matrix.toarray()
    words = _search(given[given.any(axis=1)], rng)
    cyclic = not _outside(np.roll(given, 1, axis=1), given).any()
    return _orbits(words) if cyclic else _basis_and_extras(words)


def _search(given: Array, rng: np.random.Generator) -> Array:
    """Return the given checks, then the lightest others found, by Lee and Brickell's method.

    A light word is likely to have only one or two ones among a random set of pivots. It is then a
    row, or the sum of two rows, of the matrix reduced on those pivots.
    """
    bits, basis = given.shape[1], gf2.row_reduce(sparse.csr_array(given))[0]
    first, second = np.triu_indices(len(basis) + 1, 1)
    heaviest, found = given.sum(axis=1).max(), []
    for _ in range(np.clip(_WORK // (len(basis) ** 2 * bits), 1, _MAX_ROUNDS)):
        order = rng.permutation(bits)
        reduced = gf2.row_reduce(sparse.csr_array(basis[:, order]))[0][:, order.argsort()]
        rows = np.vstack([reduced, np.zeros(bits, np.uint8)])
        shared = _overlaps(rows, rows)
        weights = shared[first, first] + shared[second, second] - 2 * shared[first, second]
        light = weights.argsort(kind="stable")[:bits]
        light = light[weights[light] <= heaviest]
        found.append(rows[first[light]] ^ rows[second[light]])
    others = _distinct(np.vstack(found))
    lightest = others.sum(axis=1).argsort(kind="stable")[: _KEPT_PER_BIT * bits]
    return _distinct(np.vstack([given, others[lightest]]))


def _orbits(words: Array) -> Array:
    """Take all cyclic shifts of the lightest word that is not yet spanned, until none is left."""
    bits = words.shape[1]
    # Among equally light words, the best has shifts that overlap least: few cycles of length 4.
    overlaps = np.fft.irfft(np.abs(np.fft.rfft(words)) ** 2, bits).round()
    words = words[np.lexsort(((overlaps**2).sum(axis=1), words.sum(axis=1)))]
    chosen = words[:0]
    while len(words):
        orbit = np.array([np.roll(words[0], shift) for shift in range(bits)])
        chosen = np.vstack([chosen, _distinct(orbit)])
        words = words[_outside(words, chosen)]
    return chosen


def _basis_and_extras(words: Array) -> Array:
    """Take the lightest basis, then checks no heavier than it, up to one check for each bit."""
    weights = words.sum(axis=1)
    order = weights.argsort(kind="stable")
    chosen = order[gf2.independent_rows(sparse.csr_array(words[order]))].tolist()
    spare = np.setdiff1d(np.flatnonzero(weights <= weights[chosen].max()), chosen)
    crowding = (_overlaps(words[spare], words[chosen]) ** 2).sum(axis=1)
    for _ in range(min(len(spare), words.shape[1] - len(chosen))):
        best = crowding.argmin()
        chosen.append(spare[best])
        crowding += _overlaps(words[spare], words[spare[best], None])[:, 0] ** 2
        crowding[best] = np.inf
    return words[sorted(chosen)]


def _outside(words: Array, rows: Array) -> Bools:
    """Tell which words are no sum of `rows`."""
    return np.asarray((_overlaps(words, gf2.null_space(sparse.csr_array(rows))) % 2).any(axis=1))


def _overlaps(some: Array, others: Array) -> Array:
    return some.astype(np.float32) @ others.T.astype(np.float32)  # exact, and faster than integers


def _distinct(words: Array) -> Array:
    return words[np.sort(np.unique(np.packbits(words, axis=1), axis=0, return_index=True)[1])]
