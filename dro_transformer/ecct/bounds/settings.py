"""The sizes and norms that the bounds depend on, under the paper's symbols."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from dro_transformer._support import InputError, one_of, probability, real_number, whole_number
from dro_transformer.ecct.codes.channel import noise_level
from dro_transformer.ecct.codes.code import Code, as_code
from dro_transformer.ecct.codes.matrix import Matrix
from dro_transformer.ecct.decoders.architecture import MAX_LAYERS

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


def exp(logarithm: float) -> float:
    """Undo `ln`, with infinity past the range of a float."""
    try:
        return math.exp(logarithm)
    except OverflowError:
        return math.inf
