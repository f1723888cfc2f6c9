"""A binary linear code, and the attention mask of its parity-check matrix."""

from functools import cached_property

import numpy as np
from scipy import sparse

from dro_transformer._support import Array, Seed, generator, read_only, require_memory
from dro_transformer.ecct.codes import gf2
from dro_transformer.ecct.codes.low_weight import low_weight_checks
from dro_transformer.ecct.codes.matrix import Matrix, binary_matrix

_MAX_DENSE_BYTES = 2**28
_BYTES_PER_PAIR = 24  # at the peak of assembling the mask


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
        self.parity_check = _locked(binary_matrix(parity_check, "parity_check"))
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
        return _locked(blocks + sparse.eye_array(self.tokens, dtype=bool, format="csr"))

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


def _locked(matrix: sparse.csr_array) -> sparse.csr_array:
    matrix.sum_duplicates()  # sorts the indices, which SciPy would otherwise do later, in place
    for part in (matrix.data, matrix.indices, matrix.indptr):
        read_only(part)
    return matrix
