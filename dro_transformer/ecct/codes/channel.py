"""The AWGN channel, and what a Transformer decoder is shown of a received word."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    Seed,
    Singles,
    finite_array,
    generator,
)
from dro_transformer.ecct.codes.code import Code, syndrome

Decibels = float | Sequence[float]

_MAX_DECIBELS = 100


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
