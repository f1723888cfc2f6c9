"""The sizes and norms of a class of analysed decoders, and its logits' Lipschitz constants."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import numpy as np

from dro_transformer._support import (
    InputError,
    exponential,
    one_of,
    probability,
    real_number,
    whole_number,
)
from dro_transformer.ecct.architecture import MAX_LAYERS
from dro_transformer.ecct.codes import Code, Matrix, as_code, noise_level

NORMS = ("L_sigma", "B_QK", "B_V", "B_F1", "B_F2", "B_emb", "b_o1", "b_o2", "w", "b_x", "sigma_0")
MAX_SAMPLES = 10**30
_MAX_SIZE = 10**12


class BoundSettings(TypedDict, total=False):
    """The keywords that the bounds take. `generalization_bound` describes each."""

    parity_check: "Matrix | Code | None"
    n: int | None
    r: int | None
    L: int | None
    P: int | None
    d: int | None
    u: int | None
    T: int | None
    m: int | None
    delta: float | None
    rho: float | None
    ebn0: float | None
    L_sigma: float | None
    sigma_0: float | None
    B_QK: float | None
    B_V: float | None
    B_F1: float | None
    B_F2: float | None
    B_emb: float | None
    b_o1: float | None
    b_o2: float | None
    w: float | None
    b_x: float | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked inputs of the bounds. `generalization_bound` describes each."""

    L: int
    P: int
    d: int
    m: int
    b_o2: float
    n: int | None = None
    u: int = 4
    T: int = 1
    delta: float = 0.05
    L_sigma: float = 1.0
    sigma_0: float = 0.0
    B_QK: float = 1.0
    B_V: float = 1.0
    B_F1: float = 1.0
    B_F2: float = 1.0
    B_emb: float = 1.0
    b_o1: float = 1.0
    w: float = 1.0
    b_x: float = 1.0
    rho: float | None = None


def check_settings(theorem: int, given: Mapping[str, Any]) -> Settings:
    """Check a caller's keywords, and return them as the theorem sees them."""
    one_of(theorem, "theorem", (1, 2, 3, 4))
    known = BoundSettings.__annotations__
    values = {one_of(key, "setting", known): v for key, v in given.items() if v is not None}
    _take_from_code(values, needs_noise=theorem == 4)
    limits = dict.fromkeys("nrLPdu", _MAX_SIZE) | {"T": MAX_LAYERS, "m": MAX_SAMPLES}
    for name, value in values.items():
        if name in limits:
            values[name] = whole_number(value, name, most=limits[name])
        elif name == "delta":
            values[name] = probability(value, name)
        else:
            values[name] = real_number(value, name, positive=name in ("rho", "B_emb"))
    _complete_sizes(values, theorem)
    values.setdefault("b_o2", values.get("w", 1.0) * math.sqrt(values["L"]))
    settings = Settings(**values)
    if theorem > 2:
        return settings
    return replace(settings, T=1, P=settings.L if theorem == 1 else settings.P)


def _take_from_code(values: dict[str, Any], *, needs_noise: bool) -> None:
    """Replace `parity_check` and `ebn0` in `values` by the n, r, L, P and ρ that they give."""
    matrix, ebn0 = values.pop("parity_check", None), values.pop("ebn0", None)
    if ebn0 is not None and (matrix is None or "rho" in values):
        raise InputError("ebn0 needs parity_check, for the rate, and replaces rho. Give one way.")
    if matrix is None:
        return
    code = as_code(matrix)
    sizes = {"n": code.bits, "r": code.checks, "L": code.tokens}
    sizes["P"] = code.tokens if values.get("P") == code.tokens else code.sparsity
    for name, size in sizes.items():
        if values.setdefault(name, size) != size:
            raise InputError(
                f"{name}={values[name]!r}, but parity_check has {name}={size}. Leave {name} out."
            )
    if ebn0 is not None and needs_noise:
        values["rho"] = noise_level(code, ebn0)


def _complete_sizes(values: dict[str, Any], theorem: int) -> None:
    """Derive L from n and r, and refuse sizes that are missing or contradict each other."""
    n, r = values.get("n"), values.pop("r", None)
    if n and r and values.setdefault("L", n + r) != n + r:
        raise InputError(f"L={values['L']}, but n + r = {n + r}. Correct them, or leave L out.")
    if theorem == 1 and "L" in values:
        values.setdefault("P", values["L"])
    needed = ["L", "P", "d", "m"] + ["n", "rho"] * (theorem == 4)
    if missing := [name for name in needed if name not in values]:
        raise InputError(
            f"Theorem {theorem} needs {', '.join(missing)}. Give each as a keyword; parity_check "
            "can stand for n, L and P, and with it ebn0 for rho."
        )
    for name in ("P", "n"):
        if values.get(name, 0) > values["L"]:
            raise InputError(
                f"{name}={values[name]} is above L={values['L']}, the number of tokens. "
                f"Give {name} of at most L."
            )


def ln(*factors: float) -> float:
    """Return the logarithm of a product of nonnegative numbers, which may overflow or be 0."""
    return sum(math.log(factor) if factor else -math.inf for factor in factors)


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
        return exponential(self.log_printed)

    @property
    def repaired(self) -> float:
        """The repaired constant; infinite if it overflows."""
        return exponential(self.log_repaired)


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
        rows.append(_log_sum(gain + rows[-1], offset + ln(s.B_F2)))

    def through_layer(row: float) -> float:
        """Return ln of a layer's Lipschitz constant in its input, for rows of log norm `row`."""
        return ln(s.P) / 2 + gain + _log_sum(0.0, ln(2, s.B_QK) + 2 * row)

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
            repaired = later + _log_sum(rest + row, offset if name == "F2" else -math.inf)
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


def _log_sum(first: float, second: float) -> float:
    """Return ln(a + b) from ln a and ln b."""
    return float(np.logaddexp(first, second))
