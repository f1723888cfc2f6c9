"""Error rates with their counts and intervals."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from dro_transformer._support import (
    Array,
    Floats,
    Ints,
    Progress,
    ProgressCallback,
    Seed,
    generator,
    lower_mean,
    one_of,
    probability,
    read_only,
    upper_mean,
    warn,
    whole_number,
)
from dro_transformer.ecct.codes.channel import Decibels, decibels, transmit
from dro_transformer.ecct.codes.code import Code

MAX_WORDS = 10**12
_BITS_PER_BATCH = 2**17


class Decodes(Protocol):
    """What `error_rate` needs of a decoder."""

    @property
    def code(self) -> Code: ...

    def decode(self, received: Floats, noise: Floats, /) -> Array: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ErrorRate:
    """The errors counted in a simulation.

    Errors within a word come together, so the intervals treat words, not bits, as independent.
    Each holds with probability at least 1 - `delta` at any sample size, with no approximation,
    also when an error count ended the simulation.

    Attributes
    ----------
    ebn0 : tuple of float
        The values of Eb/N0, in dB, from which each word drew one.
    histogram : ndarray, shape (bits + 1,)
        How many words had 0, 1, 2, ... wrong bits.
    delta : float
    """

    ebn0: tuple[float, ...]
    histogram: Ints
    delta: float

    def __repr__(self) -> str:
        low, high = self.ber_interval
        return (
            f"<BER {self.ber:.3g} in [{low:.3g}, {high:.3g}]: {self.bit_errors:,} wrong bits in "
            f"{self.word_errors:,} of {self.words:,} words>"
        )

    @property
    def words(self) -> int:
        """The number of words sent."""
        return int(self.histogram.sum())

    @property
    def word_errors(self) -> int:
        """The number of words with a wrong bit."""
        return int(self.histogram[1:].sum())

    @property
    def bit_errors(self) -> int:
        """The number of wrong bits."""
        return int(self.histogram @ np.arange(len(self.histogram)))

    @property
    def ber(self) -> float:
        """The share of all code bits that were wrong."""
        return self.bit_errors / (self.words * (len(self.histogram) - 1))

    @property
    def wer(self) -> float:
        """The share of words that were wrong."""
        return self.word_errors / self.words

    @cached_property
    def ber_interval(self) -> tuple[float, float]:
        """Encloses the true bit error rate."""
        return self._interval(self.histogram)

    @cached_property
    def wer_interval(self) -> tuple[float, float]:
        """Encloses the true word error rate."""
        return self._interval(np.array([self.words - self.word_errors, self.word_errors]))

    def summary(self) -> dict[str, Any]:
        """Return the counts, rates and intervals as plain values, for JSON or a table.

        Returns
        -------
        dict

        Examples
        --------
        >>> ErrorRate(ebn0=(4.0,), histogram=np.array([8, 1, 1]), delta=0.05).summary()["ber"]
        0.15
        """
        names = "ebn0 words word_errors bit_errors ber ber_interval wer wer_interval delta"
        return {name: getattr(self, name) for name in names.split()}

    def _interval(self, counts: Ints) -> tuple[float, float]:
        shares, log_delta = np.linspace(0, 1, len(counts)), math.log(self.delta) - math.log(2)
        return lower_mean(shares, counts, log_delta), upper_mean(shares, counts, log_delta)


def error_rate(
    decoder: Decodes,
    ebn0: Decibels,
    *,
    words: int = 10_000,
    word_errors: int = 0,
    max_words: int = 10**7,
    delta: float = 0.05,
    codewords: str = "random",
    rng: Seed = None,
    progress: ProgressCallback | None = None,
) -> ErrorRate:
    """Simulate a decoder on the AWGN channel.

    Parameters
    ----------
    decoder : Decoder, BeliefPropagation, OrderedStatistics or HardDecision
        Or any object with a `code` and a method ``decode(received, noise)``.
    ebn0 : float or sequence of float
        Eb/N0 in dB. From a sequence, each word draws one value: the result is one mixed rate.
    words : int
        How many words to send at least.
    word_errors : int
        Go on until this many words were wrong, but warn and stop at `max_words`.
    max_words : int
    delta : float
        The probability with which an interval may miss.
    codewords : {"random", "zero"}
        What to send. The package's decoders have the same rates on both (Lemma 2), and the zero
        word needs no generator matrix.
    rng : int or numpy.random.Generator, optional
        No seed repeats the words of a training run.
    progress : callable, optional

    Returns
    -------
    ErrorRate

    Examples
    --------
    >>> from dro_transformer import ecct
    >>> rate = error_rate(ecct.HardDecision(ecct.load_code("Hamming(7,4)")), 4, rng=0)
    >>> rate.words, rate.ber_interval[0] < 0.0451 < rate.ber_interval[1]
    (10000, True)
    """
    code, levels, random = decoder.code, decibels(ebn0), generator(rng)
    words = whole_number(words, "words", most=MAX_WORDS)
    word_errors = whole_number(word_errors, "word_errors", least=0)
    limit = max(words, whole_number(max_words, "max_words", most=MAX_WORDS))
    delta = probability(delta, "delta")
    basis = np.zeros((0, code.bits), np.float32)
    if one_of(codewords, "codewords", ("random", "zero")) == "random":
        basis = code.generator.astype(np.float32)  # exact, and multiplied far faster than integers
    histogram, sent, wrong = np.zeros(code.bits + 1, np.int64), 0, 0
    while sent < words or (wrong < word_errors and sent < limit):
        count = min(
            max(_BITS_PER_BATCH // code.bits, 16), (words if sent < words else limit) - sent
        )
        messages = random.integers(2, size=(count, len(basis)), dtype=np.uint8)
        bits = (messages @ basis).astype(np.int32) & 1
        errors = (decoder.decode(*transmit(code, bits, levels, rng=random)) != bits).sum(axis=1)
        histogram += np.bincount(errors, minlength=len(histogram))
        sent, wrong = sent + count, wrong + int(np.count_nonzero(errors))
        if progress is not None:
            done = min(sent / words, max(wrong / word_errors, sent / limit) if word_errors else 1)
            stage = f"{', '.join(f'{level:g}' for level in levels)} dB, {wrong:,} wrong words,"
            progress(Progress(stage, min(done, 1.0)))
    if wrong < word_errors:
        warn(
            f"Only {wrong:,} of the {word_errors:,} word errors asked for came in {sent:,} words. "
            "The intervals hold, but are wide. Raise max_words to narrow them."
        )
    return ErrorRate(ebn0=levels, histogram=read_only(histogram), delta=delta)
