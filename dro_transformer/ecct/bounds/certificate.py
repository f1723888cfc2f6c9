"""The certificate of a trained decoder."""

from dataclasses import dataclass

from dro_transformer._support import ProgressCallback, Seed, instance_of
from dro_transformer.ecct.decoders.decoder import Decoder
from dro_transformer.ecct.decoders.error_rates import ErrorRate, error_rate


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """Bounds on a decoder's true bit error rate and gap, which hold together.

    They fail with probability at most ``holdout.delta`` over the hold-out words.

    Attributes
    ----------
    holdout : ErrorRate
        The errors on fresh words from the training channel.
    training_ber : float or None
        The bit error rate on the fixed training set. None if there is no such set.
    """

    holdout: ErrorRate
    training_ber: float | None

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
    and one seed: to keep the best of k certificates, divide `delta` by k.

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
    return Certificate(holdout=holdout, training_ber=None if errors is None else errors / bits)
