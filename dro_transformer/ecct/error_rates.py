"""Simulated error rates with their confidence intervals, and the certificate of a decoder."""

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
    instance_of,
    lower_mean,
    one_of,
    probability,
    read_only,
    upper_mean,
    warn,
    whole_number,
)
from dro_transformer.ecct.architecture import TiedClass
from dro_transformer.ecct.codes import Code, Decibels, decibels, transmit
from dro_transformer.ecct.decoder import Decoder
from dro_transformer.ecct.recipe import draw_words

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
        """Return a two-sided confidence interval for a mean in [0, 1], from a histogram."""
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


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """Bounds on a decoder's true bit error rate and gap, on the channel of its training.

    `ber_bound` and `gap_interval` hold together, but for a probability of ``holdout.delta`` over
    the hold-out words. `training_bound` has its own such chance, over the training set.

    Attributes
    ----------
    holdout : ErrorRate
        The errors on fresh words from the training channel.
    training_ber : float or None
        The bit error rate on the fixed training set. None if there is no such set.
    training_bound : float or None
        The true bit error rate is at most this, by the training words alone. None unless the
        decoder is a tied one whose numbers are on their grid, as they are when training ends.
    description_bits : int or None
        The bits that name such a decoder within its class, for which `training_bound` pays.
    """

    holdout: ErrorRate
    training_ber: float | None
    training_bound: float | None = None
    description_bits: int | None = None

    @property
    def ber_bound(self) -> float:
        """The true bit error rate is at most this."""
        return self.holdout.ber_interval[1]

    @property
    def gap(self) -> float | None:
        """The measured gap: the hold-out rate minus the training rate."""
        return None if self.training_ber is None else self.holdout.ber - self.training_ber

    @property
    def gap_interval(self) -> tuple[float, float] | None:
        """Encloses the true gap. Its upper end is what the theorems try to bound."""
        if self.training_ber is None:
            return None
        low, high = self.holdout.ber_interval
        return low - self.training_ber, high - self.training_ber


def certify(
    decoder: Decoder,
    *,
    words: int = 10_000,
    delta: float = 0.05,
    rng: Seed = None,
    progress: ProgressCallback | None = None,
) -> Certificate:
    """Bound a trained decoder's true bit error rate and gap from fresh words of its channel.

    Unlike the theorems, this covers any decoder, however it was trained. It holds for one decoder
    and one seed: to keep the best of k certificates, divide `delta` by k. A tied decoder also
    gets a bound from its training set, which uses none of the fresh words.

    Parameters
    ----------
    decoder : Decoder
    words : int
        The number of hold-out words, fixed in advance.
    delta, rng, progress
        As for `error_rate`.

    Returns
    -------
    Certificate

    Examples
    --------
    >>> from dro_transformer import ecct
    >>> code, recipe = ecct.load_code("Hamming(7,4)"), ecct.Recipe(steps=20, samples=2000, ebn0=4)
    >>> decoder = ecct.train(code, ecct.Architecture(kind="tied"), recipe)
    >>> certificate = certify(decoder, words=2000, rng=0)
    >>> certificate.description_bits, certificate.training_bound < 0.1, certificate.ber_bound < 0.1
    (48, True, True)
    """
    training = instance_of(decoder, "decoder", Decoder).training
    holdout = error_rate(
        decoder,
        training.recipe.ebn0,
        words=words,
        delta=delta,
        codewords="zero",
        rng=rng,
        progress=progress,
    )
    errors, bits = training.bit_errors, training.words * decoder.code.bits
    bound, description = training_bound(decoder, holdout.delta) or (None, None)
    return Certificate(
        holdout=holdout,
        training_ber=None if errors is None else errors / bits,
        training_bound=bound,
        description_bits=description,
    )


def training_bound(decoder: Decoder, delta: float) -> tuple[float, int] | None:
    """Return Occam's bound on a tied decoder's true BER, and the bits that name the decoder.

    Each member of the tied class gets δ / 2^bits. Any other decoder gives None.
    """
    code, training = decoder.code, decoder.training
    if decoder.architecture.kind != "tied" or training.recipe.samples is None:
        return None
    members = TiedClass(code, decoder.architecture)
    if not members.contains(decoder.weights):
        return None
    # Counted anew, since a record of the errors might be that of other weights.
    errors = decoder.decode(draw_words(code, training)).sum(axis=1, dtype=np.int64)
    counts = np.bincount(errors, minlength=code.bits + 1)
    log_delta = math.log(delta) - members.bits * math.log(2)
    return upper_mean(np.linspace(0, 1, len(counts)), counts, log_delta), members.bits
