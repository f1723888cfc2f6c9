"""The classical decoders that a Transformer is measured against."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    LimitError,
    finite_array,
    whole_number,
)
from dro_transformer.ecct import gf2
from dro_transformer.ecct.codes import Code, as_code, syndrome, word_array

_CERTAINTY = 1 - 1e-12  # past this, a product of tanh has lost the size of a message
_LARGEST = 1e60  # of a channel's LLR. A message may reach its square
_TINY = 1e-150  # stands for a factor of 0, so that it can be divided out again
_MESSAGES_PER_PASS = 2**16  # few enough to stay in the cache
_MAX_PATTERNS = 2**24
_MAX_ORDERED_BITS = 4096


@dataclass(frozen=True)
class HardDecision:
    """Takes the sign of each channel output, and corrects nothing."""

    code: Code

    def __post_init__(self) -> None:
        vars(self)["code"] = as_code(self.code)

    @property
    def name(self) -> str:
        """What tables and figures call the decoder."""
        return "hard decision"

    def decode(self, received: ArrayLike, noise: ArrayLike | None = None) -> Array:
        """Decide on channel outputs (words, bits).

        Returns
        -------
        ndarray of uint8, shape (words, bits)

        Examples
        --------
        >>> HardDecision(Code([[1, 1, 0], [0, 1, 1]])).decode([[0.8, -0.3, 0.9]])
        array([[0, 1, 0]], dtype=uint8)
        """
        return (word_array(self.code, received, "received") < 0).astype(np.uint8)


@dataclass(frozen=True)
class BeliefPropagation:
    """Flooding sum-product decoding, from the LLRs ln P(0)/P(1) = 2y/ρ².

    Attributes
    ----------
    code : Code
    iterations : int
    early_stop : bool
        Whether a word is done as soon as its syndrome is zero.
    """

    code: Code
    iterations: int = 50
    early_stop: bool = True

    def __post_init__(self) -> None:
        iterations = whole_number(self.iterations, "iterations", most=10_000)
        vars(self).update(code=as_code(self.code), iterations=iterations)

    @property
    def name(self) -> str:
        """What tables and figures call the decoder."""
        return f"BP, {'up to ' * self.early_stop}{self.iterations} iterations"

    def decode(self, received: ArrayLike, noise: ArrayLike) -> Array:
        """Decode channel outputs (words, bits), given ρ for all words or for each.

        Returns
        -------
        ndarray of uint8, shape (words, bits)

        Examples
        --------
        >>> BeliefPropagation(Code([[1, 1, 0], [0, 1, 1]])).decode([[0.8, -0.3, 0.9]], noise=0.5)
        array([[0, 0, 0]], dtype=uint8)
        """
        words, levels = word_array(self.code, received, "received"), finite_array(noise, "noise")
        if levels.shape not in ((), (len(words),)) or (levels <= 0).any():
            raise InputError("noise is not allowed. Give one positive ρ, or one for each word.")
        matrix = self.code.parity_check
        edges = np.arange(matrix.nnz)
        to_bits = sparse.csr_array(
            (np.ones(matrix.nnz), (matrix.indices, edges)), shape=(self.code.bits, matrix.nnz)
        )
        variances = levels.clip(1 / _LARGEST, _LARGEST) ** 2
        half_llrs = words.T.clip(-_LARGEST * variances, _LARGEST * variances) / variances
        bits = np.empty(words.shape, np.uint8)
        size = max(_MESSAGES_PER_PASS // matrix.nnz, 8)
        for start in range(0, len(words), size):
            part = slice(start, start + size)
            bits[part] = self._propagate(np.ascontiguousarray(half_llrs[:, part]), to_bits).T
        return bits

    def _propagate(self, channel: Floats, to_bits: sparse.csr_array) -> Array:
        """Run sum-product on halved channel LLRs (bits, words), and return the decided bits."""
        matrix = self.code.parity_check
        weights = np.diff(matrix.indptr)
        starts, weights = matrix.indptr[:-1][weights > 0], weights[weights > 0]
        decided, active = channel < 0, np.arange(channel.shape[1])
        beliefs, messages = channel, np.zeros((matrix.nnz, len(active)))
        for _ in range(self.iterations):
            if self.early_stop:
                wrong = syndrome(self.code, beliefs.T < 0).any(axis=1)
                active, channel, beliefs, messages = (
                    array.compress(wrong, axis=-1) for array in (active, channel, beliefs, messages)
                )
                if not len(active):
                    break
            messages = _check_messages(beliefs[matrix.indices] - messages, starts, weights)
            beliefs = channel + to_bits @ messages
            decided[:, active] = beliefs < 0
        return decided


def _check_messages(incoming: Floats, starts: Array, weights: Array) -> Floats:
    """Return, on each edge, atanh of the product of tanh over the other edges of its check."""

    def over_check(operation: np.ufunc, values: Floats) -> Floats:
        return operation.reduceat(values, starts).repeat(weights, axis=0)

    factors = np.tanh(incoming)
    factors[factors == 0] = _TINY
    others = over_check(np.multiply, factors) / factors
    messages: Floats = np.arctanh(others.clip(-_CERTAINTY, _CERTAINTY))
    certain = np.abs(others) > _CERTAINTY
    if len(words := np.flatnonzero(certain.any(axis=0))):
        # There the odds of an error, exp(-2|x|), add up. An edge that holds most of its check's
        # sum is left out of it, since subtracting it would leave only rounding.
        odds = -2 * np.abs(incoming[:, words])
        top = over_check(np.maximum, odds)
        terms = np.exp(odds - top)
        rest = over_check(np.add, terms) - terms
        lesser = np.where(rest < 0.5, -(_LARGEST**2), odds)
        second = over_check(np.maximum, lesser)
        without_top = second + np.log(over_check(np.add, np.exp(lesser - second)))
        sizes = np.where(rest < 0.5, without_top, top + np.log(rest.clip(0.5))) / -2
        exact = np.copysign(sizes.clip(max=_LARGEST**2), others[:, words])
        messages[:, words] = np.where(certain[:, words], exact, messages[:, words])
    return messages


@dataclass(frozen=True)
class OrderedStatistics:
    """Ordered-statistics decoding (Fossorier and Lin), which is nearly optimal on short codes.

    It takes the k most reliable independent bits, flips up to `order` of them in every way, and
    returns the most likely of the codewords that they determine. An order of about a quarter of
    the minimum distance comes close to maximum likelihood, and order k is that exactly. The result
    does not depend on the choice of parity-check matrix.

    Attributes
    ----------
    code : Code
    order : int
    """

    code: Code
    order: int = 2

    def __post_init__(self) -> None:
        code, order = as_code(self.code), whole_number(self.order, "order", least=0)
        if code.bits > _MAX_ORDERED_BITS:
            raise LimitError(
                f"Ordered statistics take at most {_MAX_ORDERED_BITS:,} bits, and {code.name} has "
                f"{code.bits:,}. Use belief propagation."
            )
        k = code.dimension
        if sum(math.comb(k, flips) for flips in range(min(order, k, 32) + 1)) > _MAX_PATTERNS:
            raise LimitError(
                f"order={order} tries more than {_MAX_PATTERNS:,} codewords a word on {code.name}. "
                "Give a lower one."
            )
        vars(self).update(code=code, order=order)

    @property
    def name(self) -> str:
        """What tables and figures call the decoder."""
        return f"ordered statistics, order {self.order}"

    def decode(self, received: ArrayLike, noise: ArrayLike | None = None) -> Array:
        """Find a codeword for each row of channel outputs (words, bits).

        Returns
        -------
        ndarray of uint8, shape (words, bits)

        Examples
        --------
        >>> OrderedStatistics(Code([[1, 1, 0], [0, 1, 1]])).decode([[0.2, 0.3, -0.9]])
        array([[1, 1, 1]], dtype=uint8)
        """
        from dro_transformer.ecct.baseline_kernels import correct

        code, words = self.code, word_array(self.code, received, "received")
        sizes, bits = np.abs(words), (words < 0).astype(np.uint8)
        order = min(self.order, code.dimension)
        correct(self._columns, code.rank, order, sizes, sizes.argsort(), bits)
        return bits

    @cached_property
    def _columns(self) -> Array:
        """The row-reduced H, with each column packed into 64-bit integers: (parts, bits)."""
        columns = gf2.row_reduce(self.code.parity_check)[0].T
        padded = np.pad(columns, ((0, 0), (0, -self.code.rank % 64)))
        packed = np.ascontiguousarray(np.packbits(padded, axis=1, bitorder="little"))
        return packed.view("<u8").T.copy()
