"""Theorems 1 to 4 of *Generalization Bounds for Transformer Channel Decoders*.

The covering numbers and the Dudley integral from which they follow are here too.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Unpack

import numpy as np
import scipy  # which loads its modules on first use
from numpy.typing import ArrayLike
from scipy import special

from dro_transformer._support import (
    InputError,
    LimitError,
    exponential,
    finite_array,
    one_of,
    probability,
    real_number,
    whole_number,
)
from dro_transformer.ecct.lipschitz import (
    MAX_SAMPLES,
    BoundSettings,
    Settings,
    check_settings,
    constants,
    ln,
    log_lambda,
)

_PROOF_LOG_ARGUMENT = math.log(3)  # the proofs' last step needs at least this
_TOLERANCE = 1e-9  # of Theorem 4's minimum, relative
_FAR_TAIL = 40  # standard deviations past which the normal tail is 0 in floating point
_LOG_FINEST_SCALE = -60.0  # any lower end of the integral gives a bound; below this none is better


@dataclass(frozen=True, kw_only=True)
class Bound:
    """One theorem's bound on the gap between the true and the training bit error rate.

    Attributes
    ----------
    theorem : int
    base : float
        4/√m + √(ln(1/δ) / 2m).
    complexity : float or None
        The term 12 √(D ln(...) / m). None if the logarithm is negative.
    tail : float
        The chance that a word leaves the radius `b_x`. It is 0 except in Theorem 4.
    b_x : float
        The radius used. In Theorem 4 it is the minimizer.
    log_argument : float
        The value of the logarithm in `complexity`.
    log_lambda : float
        ln Λ_dense, ln Λ_sparse or ln Λ⁽ᵀ⁾.
    contraction : float
        The mask's factor on Λ, (P/L)^(T/2).
    repaired : float
        Not in the paper: its argument, carried through with the repaired Lipschitz constants and
        covering numbers. Like the printed bound, it has no margin and treats W_emb as fixed.
    restricted : Bound or None
        Not in the paper: Theorem 4 minimized over ``b_x >= B_emb`` only.
    settings : mapping
        The inputs as the theorem used them, defaults included.
    """

    theorem: int
    base: float
    complexity: float | None
    tail: float
    b_x: float
    log_argument: float
    log_lambda: float
    contraction: float
    repaired: float
    restricted: "Bound | None" = None
    settings: Mapping[str, Any]

    @property
    def value(self) -> float | None:
        """The bound as printed, or None where that is not a real number."""
        return None if self.complexity is None else self.base + self.complexity + self.tail

    @property
    def status(self) -> Literal["undefined", "vacuous", "unproved", "nonvacuous"]:
        """Vacuous from 1 on. Unproved if it is below 1, but the log argument is below 3."""
        if self.value is None:
            return "undefined"
        if self.value >= 1:
            return "vacuous"
        return "unproved" if self.log_argument < _PROOF_LOG_ARGUMENT else "nonvacuous"


def generalization_bound(theorem: int = 3, **settings: Unpack[BoundSettings]) -> Bound:
    """Evaluate a theorem exactly as printed, in logarithms.

    The theorems cover only the analysed decoder, in a class whose norms are fixed before the data
    are seen. They are usually vacuous. They have no margin, so a small value is no guarantee: a
    decoder with small logits can violate it. `certify` gives a bound that holds.

    Parameters
    ----------
    theorem : {1, 2, 3, 4}
        One dense layer, which ignores `T` and `P`; one masked layer, which ignores `T`; `T` masked
        layers; or the same on the AWGN channel, at its global minimum over `b_x`.
    **settings
        The paper's symbols.

        - ``n, r, L, P``: bits, checks, tokens, and the most tokens that one attends to.
          ``parity_check=`` a matrix or `Code` stands for all four. ``P = L`` is the dense decoder.
        - ``d, m``: width and training words. Both are needed.
        - ``u=4, T=1, delta=0.05``: expansion, layers and the probability of failure.
        - ``B_QK, B_V, B_F1, B_F2, B_emb``: spectral norms, 1 by default.
        - ``b_x, b_o1, w``: the norm of an embedded token and of W_o1, and the largest size of an
          entry, 1 by default. ``b_o2``, the norm of a column of W_o2, is w√L by default.
        - ``L_sigma=1, sigma_0=0``: the activation's largest slope, and its size at 0.
        - ``rho``: the noise level, for Theorem 4. With `parity_check`, ``ebn0`` in dB will do.

    Returns
    -------
    Bound

    Examples
    --------
    >>> bound = generalization_bound(theorem=3, L=192, P=41, d=32, m=12800)
    >>> round(bound.value, 2), bound.status
    (46.0, 'vacuous')
    """
    s = check_settings(theorem, settings)
    if theorem < 4:
        return _bound_at(s, theorem, ln(s.b_x))
    edge = _log_radius(s, 0.0)
    if edge is None:
        return _bound_at(s, theorem, ln(s.b_x))
    radii = _best_log_radius(s, edge), _best_log_radius(s, max(edge, ln(s.B_emb)))
    printed, restricted = (
        _bound_at(s, theorem, radius, at_edge=radius == edge) for radius in radii
    )
    return replace(printed, restricted=restricted)


def samples_needed(gap: float, *, theorem: int = 3, **settings: Unpack[BoundSettings]) -> int:
    """Return the number of training words from which on a printed bound is at most `gap`.

    Only log arguments of at least 3 count, as in the proofs. Nearer to 1 a bound dips towards
    its base term, and rises again with more words.

    Parameters
    ----------
    gap : float
    theorem, **settings
        As for `generalization_bound`. `m` is ignored.

    Returns
    -------
    int

    Examples
    --------
    >>> round(samples_needed(1, L=192, P=41, d=32), -6)
    33000000
    """
    gap = real_number(gap, "gap", positive=True)
    given = check_settings(theorem, {**settings, "m": 1})
    if _log_argument(given, theorem, 0.0 if theorem == 4 else ln(given.b_x)) == -math.inf:
        raise InputError(f"Theorem {theorem} is undefined when a norm is 0. Give positive norms.")

    def enough(m: int) -> bool:
        """Tell whether m words bring the bound to `gap`, within the proof's condition."""
        s, radius, tail = replace(given, m=m), ln(given.b_x), 0.0
        if theorem == 4 and (edge := _log_radius(s, _PROOF_LOG_ARGUMENT)) is not None:
            radius = _best_log_radius(s, edge)
            tail = _tail(s, radius)
        logarithm = _log_argument(s, theorem, radius)
        proved = logarithm >= _PROOF_LOG_ARGUMENT
        return bool(proved and _base(s) + _complexity(s, logarithm) + tail <= gap)

    low, high = 0, 1
    while not enough(high):
        if high == MAX_SAMPLES:
            raise LimitError(f"gap={gap:g} needs over {MAX_SAMPLES:.0e} words. Give a wider gap.")
        low, high = high, min(16 * high, MAX_SAMPLES)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _bound_at(s: Settings, theorem: int, log_b_x: float, *, at_edge: bool = False) -> Bound:
    """Evaluate a theorem at one radius b_x. `at_edge` says that its log argument is exactly 1."""
    # The square root would blow a rounding error at the edge of the domain up to 1e-7.
    log_argument = 0.0 if at_edge else float(_log_argument(s, theorem, log_b_x))
    return Bound(
        theorem=theorem,
        base=_base(s),
        complexity=float(_complexity(s, log_argument)) if log_argument >= 0 else None,
        tail=float(_tail(s, log_b_x)) if theorem == 4 else 0.0,
        b_x=exponential(log_b_x) if theorem == 4 else s.b_x,
        log_argument=log_argument,
        log_lambda=float(log_lambda(s, theorem, log_b_x)),
        contraction=(s.P / s.L) ** (s.T / 2),
        repaired=_repaired_bound(s, theorem),
        settings=asdict(s),
    )


def _base(s: Settings) -> float:
    """Return the terms that do not depend on the class: 4/√m + √(ln(1/δ) / 2m)."""
    return 4 / math.sqrt(s.m) + deviation(s.m, s.delta)


def _log_argument(s: Settings, theorem: int, log_b_x: Any) -> Any:
    """Return the logarithm under a theorem's square root: ln(c √(md) Λ), with c = 18 or 6."""
    return ln(18 if theorem <= 2 else 6) + ln(s.m, s.d) / 2 + log_lambda(s, theorem, log_b_x)


def _complexity(s: Settings, log_argument: Any) -> Any:
    """Return the term 12 √(D ln(...) / m)."""
    return 12 * np.sqrt(printed_dimension(s) / s.m * log_argument)


def _tail(s: Settings, log_b_x: Any) -> Any:
    """Return Theorem 4's union bound on the chance that a word has a token longer than b_x."""
    assert s.n is not None
    assert s.rho is not None
    with np.errstate(over="ignore"):
        tau = np.exp(log_b_x - ln(s.B_emb))
        return s.n * (special.ndtr((1 - tau) / s.rho) + special.ndtr((-1 - tau) / s.rho))


def _log_far_radius(s: Settings) -> float:
    """Return the ln b_x past which the tail is 0."""
    assert s.rho is not None
    return ln(s.B_emb) + float(np.logaddexp(1e-9, ln(_FAR_TAIL, s.rho)))


def _log_radius(s: Settings, log_argument: float) -> float | None:
    """Return the least ln b_x at which Theorem 4 has this log argument. None if a norm is 0."""
    if (excess := _log_argument(s, 4, 0.0) - log_argument) == -math.inf:
        return None
    limit = abs(excess) / 3 + 1  # the slope is at least 3
    return _crossing(lambda t: _log_argument(s, 4, t) >= log_argument, -limit, limit)


def _crossing(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Bisect for the least point in [low, high] at which a monotone condition `holds`."""
    point = float(scipy.optimize.bisect(lambda t: holds(t) - 0.5, low, high, xtol=1e-15))
    while not holds(point):
        point += max(math.ulp(point), 1e-15)
    return point


def _best_log_radius(s: Settings, start: float) -> float:
    """Minimize complexity plus tail globally over ln b_x >= start, by branch and bound.

    The first rises and the second falls, so on an interval their sum is at least the complexity
    at its left end plus the tail at its right end.
    """
    best, lowest = start, math.inf
    lefts, width = np.array([start]), max(_log_far_radius(s) - start, 0.0)
    while len(lefts):
        width /= 8
        points = lefts[:, None] + width * np.arange(9)
        rising, falling = _complexity(s, _log_argument(s, 4, points)), _tail(s, points)
        if (totals := rising + falling).min() < lowest:
            best, lowest = float(points.flat[totals.argmin()]), totals.min()
        lefts = points[:, :-1][rising[:, :-1] + falling[:, 1:] < lowest * (1 - _TOLERANCE)]
    return best


def _repaired_bound(s: Settings, theorem: int) -> float:
    """Return the bound that the paper's argument gives with the repaired constants."""
    tail = 0.0
    if theorem == 4:
        # Half of δ pays for a radius that holds all m training words, and the syndrome's tokens.
        allowed = s.delta / (2 * s.m)
        radius = _crossing(lambda t: _tail(s, t) <= allowed, ln(s.B_emb) - 1, _log_far_radius(s))
        radius = max(radius, ln(s.B_emb))
        s, tail = replace(s, b_x=exponential(radius), delta=s.delta / 2), float(_tail(s, radius))
    entropy = metric_entropy(s, theorem, "repaired")(-ln(s.m) / 2)
    return _base(s) + 12 * math.sqrt(entropy / s.m) + tail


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
    """Return McDiarmid's term √(ln(1/δ) / 2m)."""
    return math.sqrt(-math.log(delta) / (2 * m))


def printed_dimension(s: Settings) -> int:
    """Return D_T, which leaves out the entries of W_o1 and W_emb."""
    return s.L + (2 * s.u + 2) * s.d**2 * s.T


def metric_entropy(s: Settings, theorem: int, form: str) -> Callable[[float], float]:
    """Return the map from ln ε to ln N(ε). Every form is a sum of terms p ln(1 + r/ε)."""
    shares = 4 * s.T + 2
    if one_of(form, "form", ("condensed", "product", "repaired")) == "condensed":
        entries = [float(printed_dimension(s))]
        log_radii = [ln(2 * shares, math.sqrt(s.d)) + log_lambda(s, theorem, ln(s.b_x))]
    else:
        weights = constants(s).values()
        entries = [float(weight.entries) for weight in weights]
        log_radii = [
            ln(2 * shares, weight.radius)
            + (weight.log_printed if form == "product" else weight.log_repaired)
            for weight in weights
        ]
    return lambda log_scale: float(entries @ np.logaddexp(0, np.subtract(log_radii, log_scale)))
