"""Binary linear codes, the attention masks of their parity-check matrices, and the AWGN channel."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    LimitError,
    Seed,
    Singles,
    finite_array,
    generator,
    read_only,
    require_memory,
)
from dro_transformer.ecct import gf2
from dro_transformer.ecct.gf2 import low_weight_checks

Matrix: TypeAlias = "ArrayLike | sparse.sparray | sparse.spmatrix"

MAX_SIDE = 2**20
MAX_ONES = 2**24
_MAX_DENSE_BYTES = 2**28
_BYTES_PER_PAIR = 24  # at the peak of assembling the mask
Decibels = float | Sequence[float]

_MAX_DECIBELS = 100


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


class Code:
    """A binary linear code, given by a parity-check matrix H.

    Parameters
    ----------
    parity_check : array_like or SciPy sparse matrix, shape (checks, bits)
        Zeros and ones. Rows may be redundant.
    name : str
        What tables and figures call the code.

    Attributes
    ----------
    parity_check : scipy.sparse.csr_array, shape (checks, bits)
        A read-only copy of H.
    checks, bits : int
        The paper's r and n.

    Examples
    --------
    >>> code = Code([[1, 1, 0], [0, 1, 1], [1, 0, 1]])
    >>> code.rank, code.dimension, code.tokens
    (2, 1, 6)
    """

    def __init__(self, parity_check: Matrix, name: str = "code") -> None:
        self.parity_check = _read_only_matrix(binary_matrix(parity_check, "parity_check"))
        self.name = name
        self.checks: int = self.parity_check.shape[0]
        self.bits: int = self.parity_check.shape[1]

    def __repr__(self) -> str:
        return f"<Code {self.name}: {self.checks} checks, {self.bits} bits>"

    @property
    def tokens(self) -> int:
        """The sequence length L: one token per bit, then one per check."""
        return self.bits + self.checks

    @cached_property
    def rank(self) -> int:
        """The rank of H over GF(2)."""
        return gf2.rank(self.parity_check)

    @property
    def dimension(self) -> int:
        """The number of message bits, k = n - rank."""
        return self.bits - self.rank

    @property
    def rate(self) -> float:
        """The rate k / n."""
        return self.dimension / self.bits

    @cached_property
    def generator(self) -> Array:
        """A systematic generator matrix, of shape (dimension, bits)."""
        remedy = "Send the zero codeword instead, which gives the same error rates."
        require_memory(self.bits**2, "The generator matrix", remedy, limit=_MAX_DENSE_BYTES)
        return read_only(gf2.null_space(self.parity_check))

    def row_reduced(self) -> "Code":
        """Return the same code with H in reduced row echelon form. Its mask differs.

        Returns
        -------
        Code

        Examples
        --------
        >>> Code([[1, 1, 0], [0, 1, 1], [1, 0, 1]]).row_reduced().parity_check.toarray().tolist()
        [[1, 0, 1], [0, 1, 1]]
        """
        size, remedy = self.checks * self.bits, "Keep the sparse matrix."
        require_memory(size, "The row-reduced matrix", remedy, limit=_MAX_DENSE_BYTES)
        return Code(gf2.row_reduce(self.parity_check)[0], f"{self.name}, row-reduced")

    def low_weight(self, *, rng: Seed = 0) -> "Code":
        """Return the same code with light checks, on which decoders learn and propagate best.

        A cyclic code gets all shifts of its lightest checks. Any other gets the lightest basis
        found, and up to one check a bit with redundant ones that are no heavier. The search does
        a bounded amount of work, so lighter checks may exist. No check is heavier than the
        heaviest given one.

        Parameters
        ----------
        rng : int or numpy.random.Generator
            Fixes the search.

        Returns
        -------
        Code
            With the same codewords, and another mask.

        Examples
        --------
        >>> from dro_transformer import ecct
        >>> code = ecct.load_code("BCH(15,7)").low_weight()
        >>> code.checks, code.rank, code.parity_check.nnz // code.checks
        (15, 8, 4)
        """
        checks = low_weight_checks(self.parity_check, generator(rng))
        return Code(checks, f"{self.name}, low-weight")

    @cached_property
    def mask(self) -> sparse.csr_array:
        """The `attention_mask` of H."""
        ones = self.parity_check.astype(bool)
        pairs = min(int((np.diff(ones.indptr).astype(np.int64) ** 2).sum()), self.bits**2)
        require_memory(pairs * _BYTES_PER_PAIR, "The mask", "Give a matrix with lighter rows.")
        blocks = sparse.block_array([[ones.T @ ones, ones.T], [ones, None]], format="csr")
        return _read_only_matrix(blocks + sparse.eye_array(self.tokens, dtype=bool, format="csr"))

    @property
    def sparsity(self) -> int:
        """The paper's P: the most tokens that one token attends to, itself included."""
        return int(np.diff(self.mask.indptr).max())


def attention_mask(parity_check: "Matrix | Code") -> sparse.csr_array:
    """Return the pairs of tokens that may attend to each other (Algorithm 1).

    Tokens are the n bits, then the r checks. A token sees itself, a bit sees the bits that share
    a check with it, and a check and its bits see each other. No dense matrix is formed.

    Parameters
    ----------
    parity_check : array_like, SciPy sparse matrix or Code, shape (checks, bits)

    Returns
    -------
    scipy.sparse.csr_array of bool, shape (L, L)
        True where attention is allowed.

    Examples
    --------
    >>> attention_mask([[1, 1, 0]]).toarray().astype(int).tolist()
    [[1, 1, 0, 1], [1, 1, 0, 1], [0, 0, 1, 0], [1, 1, 0, 1]]
    """
    return as_code(parity_check).mask.copy()


def as_code(code: "Matrix | Code") -> Code:
    """Accept a parity-check matrix wherever a code is expected."""
    if isinstance(code, str):
        raise TypeError(f"A code or a matrix is needed, not text. Use load_code({code!r}).")
    return code if isinstance(code, Code) else Code(code)


def syndrome(code: Code, words: Array) -> Array:
    """Return the syndromes (words, checks) of binary words (words, bits)."""
    # A uint8 sum wraps at 256, which keeps its parity.
    parities: Array = (code.parity_check @ words.T.astype(np.uint8)).T & 1
    return parities


def _read_only_matrix(matrix: sparse.csr_array) -> sparse.csr_array:
    """Put a sparse matrix in canonical form, and make its arrays read-only."""
    matrix.sum_duplicates()  # sorts the indices, which SciPy would otherwise do later, in place
    for part in (matrix.data, matrix.indices, matrix.indptr):
        read_only(part)
    return matrix


def decibels(ebn0: Decibels) -> tuple[float, ...]:
    """Return one or several values of Eb/N0 as a checked tuple."""
    values = finite_array(ebn0, "ebn0").ravel()
    if not len(values) or np.abs(values).max() > _MAX_DECIBELS:
        raise InputError(
            f"ebn0={ebn0!r} is not allowed. Give one or more values in dB, from "
            f"-{_MAX_DECIBELS} to {_MAX_DECIBELS}."
        )
    return tuple(values.tolist())


def noise_level(code: Code, ebn0: float) -> float:
    """Return the noise's standard deviation ρ = (2 R 10^(Eb/N0 / 10))^(-1/2).

    Parameters
    ----------
    code : Code
        Gives the rate R, from the rank of its matrix.
    ebn0 : float
        Eb/N0 in dB.

    Returns
    -------
    float

    Examples
    --------
    >>> noise_level(Code([[1, 1]]), 0)
    1.0
    """
    if not code.dimension:
        raise InputError(
            f"{code.name} has rank {code.rank} on {code.bits} bits, so it carries no message and "
            "Eb/N0 has no meaning. If the matrix has one row per bit, transpose it."
        )
    return 1 / math.sqrt(2 * code.rate * 10 ** (decibels([ebn0])[0] / 10))


def transmit(
    code: Code, codewords: ArrayLike, ebn0: Decibels, *, rng: Seed = None
) -> tuple[Floats, Floats]:
    """Send words over the AWGN channel: y = (1 - 2x) + ρ N(0, I).

    Parameters
    ----------
    code : Code
    codewords : array_like of 0 and 1, shape (words, bits)
    ebn0 : float or sequence of float
        Eb/N0 in dB. From a sequence, each word draws one value uniformly.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    received : ndarray, shape (words, bits)
    noise : ndarray, shape (words,)
        The ρ of each word.

    Examples
    --------
    >>> received, noise = transmit(Code([[1, 1]]), [[0, 0], [1, 1]], 40, rng=0)
    >>> received.round().tolist(), noise.tolist()
    ([[1.0, 1.0], [-1.0, -1.0]], [0.01, 0.01])
    """
    sent, random = word_array(code, codewords, "codewords"), generator(rng)
    if ((sent != 0) & (sent != 1)).any():
        raise InputError("codewords holds values other than 0 and 1. Give bits, not symbols.")
    noise = random.choice([noise_level(code, level) for level in decibels(ebn0)], len(sent))
    return 1 - 2 * sent + noise[:, None] * random.standard_normal(sent.shape), noise


def word_array(code: Code, words: ArrayLike, name: str) -> Floats:
    """Return `words` as a finite array of shape (words, bits)."""
    array = finite_array(words, name)
    if array.ndim != 2 or array.shape[1] != code.bits:
        raise InputError(
            f"{name} has shape {array.shape}. Give one word a row, of shape (words, {code.bits})."
        )
    return array


def decoder_input(code: Code, received: Array, *, signed: bool) -> Singles:
    """Return (|y|, syndrome), of shape (words, tokens). If `signed`, a syndrome bit s is 1 - 2s."""
    checks = syndrome(code, received < 0).astype(np.float32)
    return np.hstack([np.abs(received), 1 - 2 * checks if signed else checks], dtype=np.float32)
