"""Covering numbers, the Dudley integral, and the step from complexity to a gap."""

import math
from collections.abc import Callable
from typing import Unpack

import numpy as np
import scipy  # which loads its modules on first use
from numpy.typing import ArrayLike

from dro_transformer._support import (
    InputError,
    finite_array,
    one_of,
    probability,
    real_number,
    whole_number,
)
from dro_transformer.ecct.bounds.lipschitz import constants, log_lambda
from dro_transformer.ecct.bounds.settings import (
    MAX_SAMPLES,
    BoundSettings,
    Settings,
    check_settings,
    ln,
)

_LOG_FINEST_SCALE = -60.0  # any lower end of the integral gives a bound; below this none is better


def log_covering_number(
    accuracy: float, *, theorem: int = 3, form: str = "condensed", **settings: Unpack[BoundSettings]
) -> float:
    """Bound ln N(ε), where N decoders come within ε of every decoder's logit on every input.

    Parameters
    ----------
    accuracy : float
        ε.
    theorem : {1, 2, 3}
        Whose class to cover.
    form : {"condensed", "product", "repaired"}
        The printed closed form (31) or (83); the printed product over the weights (24) or (82);
        or that product with the repaired Lipschitz constants.
    **settings
        As for `generalization_bound`. `m` is not needed.

    Returns
    -------
    float

    Examples
    --------
    >>> log_covering_number(0.1, L=10, P=10, d=2) < log_covering_number(0.01, L=10, P=10, d=2)
    True
    """
    entropy = metric_entropy(check_settings(theorem, {"m": 1, **settings}), theorem, form)
    return entropy(math.log(real_number(accuracy, "accuracy", positive=True)))


def dudley_integral(
    *, theorem: int = 3, form: str = "condensed", **settings: Unpack[BoundSettings]
) -> float:
    """Bound a logit's Rademacher complexity by evaluating Lemma 1 numerically.

    With distances per word, the lemma reads ``min over a of 4a + 12/√m ∫ₐ¹ √(ln N(ε)) dε``. The
    theorems put a = 1/√m and bound the integrand by its largest value. The minimum is at most 4,
    which it reaches when the class is too large for the sample.

    Parameters
    ----------
    theorem, form, **settings
        As for `log_covering_number`, but `m` is needed.

    Returns
    -------
    float

    Examples
    --------
    >>> dudley_integral(L=192, P=41, d=32, m=12800)
    4.0
    """
    s = check_settings(theorem, settings)
    entropy = metric_entropy(s, theorem, form)

    def slope(log_scale: float) -> float:  # has the sign of the derivative in a, which rises
        return s.m / 9 - entropy(log_scale)

    if slope(0.0) <= 0:
        return 4.0
    start = _LOG_FINEST_SCALE
    if slope(start) < 0:
        start = scipy.optimize.brentq(slope, start, 0.0)
    area, error = scipy.integrate.quad(lambda t: math.exp(t) * math.sqrt(entropy(t)), start, 0.0)
    return float(4 * math.exp(start) + 12 * (area + error) / math.sqrt(s.m))


def gap_from_rademacher(complexities: ArrayLike, *, m: int, delta: float = 0.05) -> float:
    """Evaluate Corollary 1 as printed: the mean complexity plus √(ln(1/δ) / 2m).

    The corollary has no margin, so it does not hold for logits of arbitrary scale.

    Parameters
    ----------
    complexities : float or array_like, shape (bits,)
        The Rademacher complexity of each logit, or one bound for all.
    m : int
        The number of training words.
    delta : float
        The probability with which the bound may fail.

    Returns
    -------
    float

    Examples
    --------
    >>> round(gap_from_rademacher([0.1, 0.3], m=10_000), 4)
    0.2122
    """
    values = finite_array(complexities, "complexities")
    if not values.size or values.min() < 0:
        raise InputError("complexities is empty or has a negative entry. Give values of 0 or more.")
    m = whole_number(m, "m", most=MAX_SAMPLES)
    return float(values.mean()) + deviation(m, probability(delta, "delta"))


def deviation(m: int, delta: float) -> float:
    """Return McDiarmid's term."""
    return math.sqrt(-math.log(delta) / (2 * m))


def printed_dimension(s: Settings) -> int:
    """Return D_T, which leaves out the entries of W_o1 and W_emb."""
    return s.L + (2 * s.u + 2) * s.d**2 * s.T


def metric_entropy(s: Settings, theorem: int, form: str) -> Callable[[float], float]:
    """Return the map from ln ε to ln N(ε). Every form is a sum of terms p ln(1 + reach/ε)."""
    shares = 4 * s.T + 2
    if one_of(form, "form", ("condensed", "product", "repaired")) == "condensed":
        entries = [float(printed_dimension(s))]
        reach = [ln(2 * shares, math.sqrt(s.d)) + log_lambda(s, theorem, ln(s.b_x))]
    else:
        weights = constants(s).values()
        entries = [float(weight.entries) for weight in weights]
        reach = [
            ln(2 * shares, weight.radius)
            + (weight.log_printed if form == "product" else weight.log_repaired)
            for weight in weights
        ]
    return lambda log_scale: float(entries @ np.logaddexp(0, np.subtract(reach, log_scale)))
