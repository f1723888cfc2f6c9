"""Checks of arguments at the public boundary, and arithmetic that keeps bounds true."""

import math
import numbers
from collections.abc import Collection
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support.arrays import Floats, Seed, read_only
from dro_transformer._support.errors import InputError

_T = TypeVar("_T")


def whole_number(value: object, name: str, *, least: int = 1, most: int | None = None) -> int:
    """Return `value` as an int between `least` and `most`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        whole = isinstance(value, numbers.Integral) or float(value).is_integer()
        if (
            whole
            and least <= (number := int(cast(float, value)))
            and (most is None or number <= most)
        ):
            return number
    allowed = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
    raise InputError(f"{name}={value!r} is not allowed. Give a whole number {allowed}.")


def real_number(
    value: object, name: str, *, positive: bool = False, infinite: bool = False
) -> float:
    """Return `value` as a nonnegative float: above zero if `positive`, finite unless `infinite`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if (number > 0 if positive else number >= 0) and (infinite or math.isfinite(number)):
            return number
    kind = "a number" if infinite else "a finite number"
    bound = "above 0" if positive else "of at least 0"
    raise InputError(f"{name}={value!r} is not allowed. Give {kind} {bound}.")


def probability(value: object, name: str) -> float:
    """Return `value` as a float strictly between 0 and 1."""
    if isinstance(value, numbers.Real) and 0 < float(value) < 1:
        return float(value)
    raise InputError(f"{name}={value!r} is not allowed. Give a number strictly between 0 and 1.")


def one_of(value: _T, name: str, choices: Collection[object]) -> _T:
    """Return `value` if it is among `choices`."""
    if isinstance(value, str | numbers.Real) and value in choices:
        return value
    raise InputError(f"{name}={value!r} is unknown. Choose from {', '.join(map(repr, choices))}.")


def instance_of(value: object, name: str, kind: type[_T]) -> _T:
    """Return `value` if it is a `kind`."""
    if isinstance(value, kind):
        return value
    raise TypeError(f"{name} must be a {kind.__name__}, but it is a {type(value).__name__}.")


def finite_array(value: ArrayLike, name: str) -> Floats:
    """Return a read-only float64 copy of `value`, all of whose entries are finite."""
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Remove or fill them.")
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biufO":
            raise TypeError(f"its type is {given.dtype}")
        array = np.array(given, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a rectangular array of real numbers ({error}). "
            "Give numbers only, in rows of equal length."
        ) from None
    if not (finite := np.isfinite(array)).all():
        first = tuple(int(i) for i in np.argwhere(~finite)[0])
        where = f" at index {list(first)}" if first else ""
        raise InputError(
            f"{name} holds {array[first]}{where} ({np.count_nonzero(~finite):,} such in all). "
            "Remove or replace every NaN and infinity."
        )
    return read_only(array)


def generator(rng: Seed) -> np.random.Generator:
    """Return the random generator that a seed stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError):
        raise InputError(
            f"The seed {rng!r} is not allowed. Give a whole number of at least 0, or a Generator."
        ) from None


def per_coordinate(**values: ArrayLike) -> list[Floats]:
    """Bring arguments that are each a number or one number per coordinate to a common shape."""
    arrays = [finite_array(value, name) for name, value in values.items()]
    lengths = {array.size for array in arrays} - {1}
    if any(array.ndim > 1 for array in arrays) or len(lengths) > 1 or 0 in lengths:
        shapes = ", ".join(f"{name} {a.shape}" for name, a in zip(values, arrays, strict=True))
        raise InputError(
            f"The shapes {shapes} do not fit. Give each as one number, or one per coordinate."
        )
    return [read_only(array.copy()) for array in np.broadcast_arrays(*arrays)]


def normalized_weights(value: ArrayLike | None, name: str, count: int) -> Floats:
    """Return `count` nonnegative weights that sum to 1: equal ones if `value` is None."""
    weights = np.ones(count) if value is None else finite_array(value, name)
    if weights.shape != (count,):
        raise InputError(f"{name} has shape {weights.shape}. Give it the shape ({count},).")
    if weights.min() < 0:
        raise InputError(
            f"{name} holds {weights.min():g} at index {weights.argmin()}. Give no negative {name}."
        )
    if weights.max() == 0:
        raise InputError(f"All {name} are zero. Give at least one that is positive.")
    weights = weights / weights.max()  # so that the sum cannot overflow
    return read_only(np.asarray(weights / weights.sum()))


def at_most(lower: float, upper: float, round_off: float) -> float:
    """Return a lower bound, without the round-off by which it may pass an upper one."""
    if lower > upper + round_off:
        raise RuntimeError(
            f"A lower bound of {lower!r} is above an upper bound of {upper!r}, so one of them is "
            "wrong. This is a fault in dro-transformer; please report it."
        )
    return min(lower, upper)


def logarithm(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


def exponential(power: float) -> float:
    try:
        return math.exp(power)
    except OverflowError:
        return math.inf


def log_product(*factors: float) -> float:
    """Return the logarithm of a product. Infinity stands for a large number, so zero beats it."""
    return -math.inf if 0 in factors else math.fsum(map(math.log, factors))


def product(*factors: float) -> float:
    """Multiply in logarithms, so that a partial product neither overflows nor underflows."""
    return exponential(log_product(*factors))
