"""Confidence limits for the mean of a bounded loss, from its values or from their mean alone."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from dro_transformer._support import Floats, upper_mean_of_sample
from dro_transformer.data import Dataset


def upper_limit(mean: float, largest: float, evidence: float) -> float:
    """Return ``largest · kl⁺(mean / largest, evidence)``, for a loss in ``[0, largest]``.

    With ``evidence = ln(1/δ) / n``, the true mean is above this with probability at most ``δ``.
    """
    return largest * _limit(mean / largest, 1.0, evidence)


def lower_limit(mean: float, largest: float, evidence: float) -> float:
    """Return ``largest · kl⁻(mean / largest, evidence)``, the counterpart of `upper_limit`."""
    return largest * _limit(mean / largest, 0.0, evidence)


def _limit(mean: float, end: float, evidence: float) -> float:
    """Return where, between `mean` and `end`, the divergence from `mean` reaches `evidence`.

    Bisection keeps a bracket, so the answer is on the safe side, which a root finder's need not be.
    """
    inside = mean = min(max(mean, 0.0), 1.0)
    while (middle := (inside + end) / 2) not in (inside, end):
        if rel_entr(mean, middle) + rel_entr(1 - mean, 1 - middle) <= evidence:
            inside = middle
        else:
            end = middle
    return end


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Training samples, which pay for a union over all policies, or a hold-out set.

    A saved model knows its mean losses but not its samples, so `data` may be None.
    """

    samples: int
    log_policies: float
    data: Dataset | None

    def upper_limit(self, losses: Floats | float, largest: float, delta: float) -> float:
        """Bound the true mean of a loss in ``[0, largest]``, from its values or only their mean."""
        if not 0 < largest < math.inf:
            return largest
        if isinstance(losses, float):
            return upper_limit(losses, largest, self.price(delta))
        log_delta = math.log(delta) - self.log_policies
        return largest * upper_mean_of_sample(np.clip(losses / largest, 0, 1), log_delta)

    def price(self, delta: float) -> float:
        return (self.log_policies - math.log(delta)) / self.samples

    def terms(self, delta: float) -> dict[str, float]:
        return {"samples": self.samples, "log_policies": self.log_policies, "delta": delta}
