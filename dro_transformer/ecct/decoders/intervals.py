"""A confidence interval for the mean of independent values in [0, 1], by betting.

To test that the mean is at most μ, stake the share c of a fortune on each value X, which multiplies
it by 1 - c + cX/μ. If the mean is at most μ, Ville's inequality says that the fortune ever grows
1/δ-fold with probability at most δ. The fortune is split over fixed stakes in advance, so only the
counts of the values matter. Unlike Hoeffding's, the interval shrinks with the variance.
"""

import math

import numpy as np
from scipy import optimize, special

from dro_transformer._support import Floats, Ints

_STAKES = np.concatenate([[1.0], 1 - 0.25 ** np.arange(1, 4), 0.5 ** np.arange(1, 21)])
# Staking everything is best when values are nearly constant, as they are at low error rates.
_SHARES = np.concatenate([[0.5], np.full(len(_STAKES) - 1, 0.5 / (len(_STAKES) - 1))])
_LOG_SMALLEST = -600.0


def mean_interval(values: Floats, counts: Ints, delta: float) -> tuple[float, float]:
    """Enclose the mean with probability 1 - delta, whatever rule ended the sampling."""
    seen = counts > 0
    values, counts = values[seen], counts[seen]
    return _lower_end(values, counts, delta / 2), 1 - _lower_end(1 - values, counts, delta / 2)


def _lower_end(values: Floats, counts: Ints, delta: float) -> float:
    def surplus(log_mean: float) -> float:
        gains = _STAKES[:, None] * (values * math.exp(-log_mean) - 1)
        fortunes = special.xlog1py(counts, gains).sum(axis=1)
        return float(special.logsumexp(fortunes, b=_SHARES)) + math.log(delta)

    if surplus(_LOG_SMALLEST) <= 0:
        return 0.0
    return math.exp(optimize.brentq(surplus, _LOG_SMALLEST, 0.0, xtol=1e-15, maxiter=200))
