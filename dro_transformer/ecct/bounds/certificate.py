"""The certificate of a trained decoder."""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import ProgressCallback, Seed, instance_of, upper_mean
from dro_transformer.ecct.decoders.decoder import Decoder
from dro_transformer.ecct.decoders.error_rates import ErrorRate, error_rate
from dro_transformer.ecct.decoders.ties import TiedClass
from dro_transformer.ecct.decoders.words import draw_words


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
    """Return a tied decoder's bound and its bits. Each member of its class gets δ / 2^bits."""
    code, training = decoder.code, decoder.training
    if decoder.architecture.kind != "tied" or training.recipe.samples is None:
        return None
    members = TiedClass(code, decoder.architecture)
    if not members.holds(decoder.weights):
        return None
    # Counted anew, since a record of the errors might be that of other weights.
    errors = decoder.decode(draw_words(code, training)).sum(axis=1, dtype=np.int64)
    counts = np.bincount(errors, minlength=code.bits + 1)
    log_delta = math.log(delta) - members.bits * math.log(2)
    return upper_mean(np.linspace(0, 1, len(counts)), counts, log_delta), members.bits
