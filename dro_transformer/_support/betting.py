"""Confidence limits for the mean of independent values in [0, 1], by betting.

To test that the mean is at most μ, stake the share f of a fortune on each value X, which multiplies
it by 1 - f + fX/μ. If the mean is at most μ, Ville's inequality says that the fortune ever grows
1/δ-fold with probability at most δ. The fortune is split over stakes that are fixed in advance, so
the order of the values does not matter. Unlike Chernoff's, the limits shrink with the variance.

The method is that of Waudby-Smith and Ramdas, *Estimating means of bounded random variables by
betting*. A limit takes ``ln δ``, since a union bound can make ``δ`` too small for a float.
"""

import math

import numpy as np

from dro_transformer._support.arrays import Floats, Ints

_STAKES = np.concatenate([1 - 0.25 ** np.arange(3, 0, -1), 0.5 ** np.arange(1, 21)])
_LOG_SMALLEST = -600.0
_BINS = 1024
_TOLERANCE = 1e-15


def lower_mean(values: Floats, counts: Ints, log_delta: float) -> float:
    """Bound the mean from below, from how often each value occurred, whatever ended the draws."""
    return math.exp(_log_lower(values, counts, log_delta, _STAKES))


def upper_mean(values: Floats, counts: Ints, log_delta: float) -> float:
    """Bound the mean from above, from how often each value occurred, whatever ended the draws."""
    return -math.expm1(_log_lower(1 - values, counts, log_delta, _STAKES))


def upper_mean_of_sample(values: Floats, log_delta: float) -> float:
    """Bound the mean from above, from a number of draws that was fixed in advance.

    That number rules the small stakes out, which leaves more of the fortune for the others. The
    limit rises with each value, so upper bounds on the values serve as well.
    """
    count = len(values)
    least = min(math.sqrt(-log_delta / count), 0.5)  # about half the best stake on a fair coin
    counts: Floats | Ints = np.ones(count)
    if count > _BINS:
        # Splitting a value between its bin's ends keeps its mean, so it only lowers the fortune.
        bins = np.minimum(values * _BINS, _BINS - 1).astype(np.intp)
        above = values * _BINS - bins
        counts = np.bincount(np.append(bins, bins + 1), np.append(1 - above, above), _BINS + 1)
        values = np.arange(_BINS + 1) / _BINS
    return -math.expm1(_log_lower(1 - values, counts, log_delta, _STAKES[least <= _STAKES]))


def least_upper_mean(mean: float, count: int, log_delta: float) -> float:
    """Return the limit that no valid upper bound can reliably pass.

    A law that has the sample's values, but for a mass of ``1 - δ^(1/n)`` at 1, shows none of that
    mass with probability ``δ``.
    """
    return mean - (1 - mean) * math.expm1(log_delta / count)


def _log_lower(values: Floats, counts: Floats | Ints, log_delta: float, stakes: Floats) -> float:
    """Return the log of the mean below which betting on the values grows a fortune 1/δ-fold."""
    from scipy import optimize, special

    seen = counts > 0
    values, counts = values[seen], counts[seen]
    # Half goes on staking everything, which is best when the values are nearly constant.
    log_shares = np.log(np.append(0.5, np.full(len(stakes), 0.5 / len(stakes))))
    stakes = np.append(1.0, stakes)[:, None]

    def surplus(log_mean: float) -> float:
        fortunes = special.xlog1py(counts, stakes * (values * math.exp(-log_mean) - 1)).sum(axis=1)
        return float(np.logaddexp.reduce(fortunes + log_shares)) + log_delta

    if surplus(_LOG_SMALLEST) <= 0:
        return -math.inf
    root = optimize.brentq(surplus, _LOG_SMALLEST, 0.0, xtol=_TOLERANCE, maxiter=200)
    return float(root - 2 * _TOLERANCE * (1 - root))  # on the safe side of the root finder's error
