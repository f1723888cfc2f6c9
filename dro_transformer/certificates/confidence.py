"""Confidence limits for the mean of a loss: proved if samples are independent, else estimated."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import rel_entr, stdtrit

from dro_transformer._support import Floats, Ints, upper_mean_of_sample
from dro_transformer.data import Dataset, copy_groups

Proved = tuple[float, dict[str, float]]  # a bound, and the terms that it is made of

_RESAMPLES, _LEAST_BLOCKS = 2000, 4


def upper_limit(mean: float, largest: float, divergence: float) -> float:
    """Return ``largest · kl⁺(mean / largest, divergence)``, for a loss in ``[0, largest]``.

    With ``divergence = ln(1/δ) / n``, the true mean is above this with probability at most ``δ``.
    """
    return largest * _kl_inverse(mean / largest, 1.0, divergence)


def lower_limit(mean: float, largest: float, divergence: float) -> float:
    """Return ``largest · kl⁻(mean / largest, divergence)``, the counterpart of `upper_limit`."""
    return largest * _kl_inverse(mean / largest, 0.0, divergence)


def _kl_inverse(mean: float, end: float, divergence: float) -> float:
    """Return the ``q`` between `mean` and `end` at which ``kl(mean, q)`` equals `divergence`.

    Bisection keeps a bracket, so the answer is on the safe side, which a root finder's need not be.
    """
    inside = mean = min(max(mean, 0.0), 1.0)
    while (middle := (inside + end) / 2) not in (inside, end):
        if rel_entr(mean, middle) + rel_entr(1 - mean, 1 - middle) <= divergence:
            inside = middle
        else:
            end = middle
    return end


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Training samples, which pay for a union over all policies, or a hold-out set.

    A saved model knows its mean losses but not its samples, so `data` may be None. Unless the user
    `vouched` for their independence, samples that look like copies must not narrow a limit.
    """

    samples: int
    data: Dataset | None
    log_policies: float = 0.0
    vouched: bool = False

    @cached_property
    def originals(self) -> Ints | None:
        """The rows that are left if copies count once, or None if there are no copies."""
        if self.data is None or self.vouched:
            return None
        rows = np.unique(copy_groups(self.data), return_index=True)[1]
        return rows if len(rows) < self.samples else None

    def readings(self, losses: Floats) -> tuple[Floats, ...]:
        """Return the losses and, if some look like copies, also those of the originals alone.

        Either may be the independent sample, so only the larger of their limits is sure to hold.
        """
        return (losses,) if self.originals is None else (losses, losses[self.originals])

    def upper_limit(self, losses: Floats | float, largest: float, delta: float) -> float:
        """Bound the true mean of a loss in ``[0, largest]``, from its values or only their mean."""
        if not 0 < largest < math.inf:
            return largest
        if isinstance(losses, float):
            return upper_limit(losses, largest, self.complexity(delta))
        shares, log_delta = np.clip(losses / largest, 0, 1), math.log(delta) - self.log_policies
        return largest * max(upper_mean_of_sample(own, log_delta) for own in self.readings(shares))

    def complexity(self, delta: float) -> float:
        """Return ``ln(policies / δ) / n``, which sets how far a limit lies above the mean."""
        return (self.log_policies - math.log(delta)) / self.samples

    def terms(self, delta: float) -> dict[str, float]:
        samples = self.samples if self.originals is None else len(self.originals)
        return {"samples": samples, "log_policies": self.log_policies, "delta": delta}


def block_bootstrap(errors: Floats, windows: Dataset, delta: float) -> tuple[float, float] | None:
    """Estimate an interval of level ``1 - delta`` for the mean error on windows of a series.

    The circular block bootstrap gives the mean's standard error. A block has ``√n`` windows, or as
    many as overlap one window if that is more, but at most a quarter of them. The interval is
    Student's for that many blocks, on the scale of logarithms, since squared errors are skewed.
    With fewer than 8 windows there is none.
    """
    count, tokens, stride = len(windows), windows.x.shape[1], 1.0
    if windows.starts is not None and count > 1:
        stride = max(float(np.median(np.diff(windows.starts))), 1.0)
    if count < 2 * _LEAST_BLOCKS:
        return None
    length = min(math.ceil(max(math.sqrt(count), 2 * tokens / stride)), count // _LEAST_BLOCKS)
    starts = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count // length))

    def resampled_sums(values: Floats) -> Floats:
        sums = np.cumsum(np.concatenate([[0], values, values[:length]]))
        return np.asarray((sums[starts + length] - sums[starts]).sum(axis=1))

    with np.errstate(invalid="ignore"):
        means = resampled_sums(errors * windows.weights) / resampled_sums(windows.weights)
    if not len(means := means[np.isfinite(means)]):
        return None
    mean, freedom = float(windows.weights @ errors), count // length - 1
    if not 0 < mean < math.inf:
        return mean, mean
    spread = float((means / mean).std()) * math.sqrt(1 + 1 / freedom)
    factor = math.exp(min(stdtrit(freedom, 1 - delta / 2) * spread, 700))
    return mean / factor, mean * factor
