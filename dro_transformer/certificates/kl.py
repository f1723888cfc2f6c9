"""Confidence limits for the mean of a bounded loss, from the Chernoff bound in its kl form."""

from scipy.special import rel_entr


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
