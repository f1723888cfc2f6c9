"""How fast one logit of the analysed decoder moves with each of its weights."""

import math
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from dro_transformer.ecct.bounds.settings import BoundSettings, Settings, check_settings, exp, ln


@dataclass(frozen=True, kw_only=True)
class LipschitzConstant:
    """The constant of one weight, as printed and as repaired.

    Attributes
    ----------
    entries : int
        The number of entries of the weight; for ``W_o2``, of one column.
    radius : float
        A bound on its Frobenius norm.
    log_printed : float
        The logarithm of (50), (60)-(63) or (72)-(75). These can fail with several layers of gain
        above 1, and with an activation that is not 0 at 0.
    log_repaired : float
        The logarithm of a constant that always holds.
    """

    entries: int
    radius: float
    log_printed: float
    log_repaired: float

    @property
    def printed(self) -> float:
        """The printed constant; infinite if it overflows."""
        return exp(self.log_printed)

    @property
    def repaired(self) -> float:
        """The repaired constant; infinite if it overflows."""
        return exp(self.log_repaired)


def lipschitz_constants(**settings: Unpack[BoundSettings]) -> dict[str, LipschitzConstant]:
    """Return the constants Lᵢ of Theorem 5: a logit moves by at most Σ Lᵢ ‖ΔWᵢ‖_F.

    Parameters
    ----------
    **settings
        As for `generalization_bound`. `m` is not needed, and ``P = L`` is the dense decoder.

    Returns
    -------
    dict of str to LipschitzConstant
        Under the names of `Decoder.weights`: ``"W_QK/1"``, ``"W_V/1"``, ..., ``"W_o2"``.

    Examples
    --------
    >>> constant = lipschitz_constants(L=16, P=4, d=2)["W_o2"]
    >>> round(constant.printed), round(constant.repaired)
    (16, 4)
    """
    return constants(check_settings(3, {"m": 1, **settings}))


def constants(s: Settings) -> dict[str, LipschitzConstant]:
    """Compute `lipschitz_constants`. Every local name here holds a logarithm."""
    gain = ln(s.L_sigma, s.B_V, s.B_F1, s.B_F2)
    offset = ln(s.sigma_0, math.sqrt(s.u * s.d))  # the norm of σ(0), as a row
    rows = [ln(s.b_x)]  # rows[t] bounds the rows that leave layer t
    for _ in range(s.T):
        rows.append(_add(gain + rows[-1], offset + ln(s.B_F2)))

    def through_layer(row: float) -> float:
        return ln(s.P) / 2 + gain + _add(0.0, ln(2, s.B_QK) + 2 * row)

    found = {}

    def record(name: str, entries: int, radius: float, printed: float, repaired: float) -> None:
        found[f"W_{name}"] = LipschitzConstant(
            entries=entries, radius=radius, log_printed=printed, log_repaired=repaired
        )

    for name, entries, radius, other in (("o2", s.L, s.b_o2, s.b_o1), ("o1", s.d, s.b_o1, s.b_o2)):
        printed = gain + ln(other, s.L, s.b_x)
        record(name, entries, radius, printed, ln(other, math.sqrt(s.L)) + rows[-1])
    spectral = {"F2": s.B_F2, "F1": s.B_F1, "V": s.B_V}
    later_printed, later = 0.0, ln(math.sqrt(s.L), s.b_o1, s.b_o2)
    for t in range(s.T, 0, -1):
        row = rows[t - 1]
        for name, norm in spectral.items():
            rest = ln(s.L_sigma, *(size for other, size in spectral.items() if other != name))
            printed = later_printed + rest + ln(s.b_o1, s.b_o2, s.L, s.b_x)
            repaired = later + _add(rest + row, offset if name == "F2" else -math.inf)
            entries = s.d**2 * (1 if name == "V" else s.u)
            record(f"{name}/{t}", entries, math.sqrt(s.d) * norm, printed, repaired)
        printed = later_printed + gain + ln(s.b_o1, s.w, s.L**1.5, math.sqrt(s.P)) + 3 * ln(s.b_x)
        record(f"QK/{t}", s.d**2, math.sqrt(s.d) * s.B_QK, printed, later + gain + 3 * row)
        later_printed += through_layer(ln(s.b_x))
        later += through_layer(row)
    return dict(reversed(found.items()))


def log_lambda(s: Settings, theorem: int, log_b_x: Any) -> Any:
    """Return ln Λ_dense, ln Λ_sparse or ln Λ⁽ᵀ⁾, at one value of ln b_x or at an array of them."""
    product = ln(s.B_V, s.B_F1, s.B_F2)
    first = ln(s.b_o1, s.L_sigma, s.w, s.L**1.5, math.sqrt(s.P)) + product + 3 * log_b_x
    if theorem <= 2:
        return first + ln(s.b_o1, s.B_QK, s.w) + product
    if s.T == 1:
        return first
    bracket = ln(s.P) / 2 + product + np.logaddexp(0, ln(2, s.B_QK) + 2 * log_b_x)
    return first + (s.T - 1) * bracket


def _add(first: float, second: float) -> float:
    return float(np.logaddexp(first, second))
