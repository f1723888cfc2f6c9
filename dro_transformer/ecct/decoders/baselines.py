"""The classical decoders that a Transformer is measured against."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from dro_transformer._support import Array, Floats, InputError, finite_array, whole_number
from dro_transformer.ecct.codes.channel import word_array
from dro_transformer.ecct.codes.code import Code, as_code, syndrome

_CERTAINTY = 1 - 1e-12  # keeps a check's message finite
_TINY = 1e-150  # stands for a factor of 0, so that it can be divided out again
_MESSAGES_PER_PASS = 2**16  # few enough to stay in the cache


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
        """Return the bits (words, bits) for channel outputs (words, bits)."""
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
        """Return the bits (words, bits), given ρ for all words or for each."""
        words, levels = word_array(self.code, received, "received"), finite_array(noise, "noise")
        if levels.shape not in ((), (len(words),)) or (levels <= 0).any():
            raise InputError("noise is not allowed. Give one positive ρ, or one for each word.")
        matrix = self.code.parity_check
        edges = np.arange(matrix.nnz)
        to_bits = sparse.csr_array(
            (np.ones(matrix.nnz), (matrix.indices, edges)), shape=(self.code.bits, matrix.nnz)
        )
        half_llrs, bits = words.T / levels**2, np.empty(words.shape, np.uint8)
        size = max(_MESSAGES_PER_PASS // matrix.nnz, 8)
        for start in range(0, len(words), size):
            part = slice(start, start + size)
            bits[part] = self._propagate(np.ascontiguousarray(half_llrs[:, part]), to_bits).T
        return bits

    def _propagate(self, channel: Floats, to_bits: sparse.csr_array) -> Array:
        """Pass halved LLRs along the edges, with the words on the last axis."""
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
            factors = np.tanh(beliefs[matrix.indices] - messages)
            factors[factors == 0] = _TINY
            others = np.multiply.reduceat(factors, starts).repeat(weights, axis=0) / factors
            messages = np.arctanh(others.clip(-_CERTAINTY, _CERTAINTY))
            beliefs = channel + to_bits @ messages
            decided[:, active] = beliefs < 0
        return decided
