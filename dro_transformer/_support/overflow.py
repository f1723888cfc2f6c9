"""Arithmetic on nonnegative bounds that overflows to infinity, and never gives NaN."""

import math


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
