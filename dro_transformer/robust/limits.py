"""How large a robust problem may be."""

import math

import numpy as np

from dro_transformer._support import LimitError, format_count
from dro_transformer.model import Setting

QUICK_INPUTS = 6 * 10**6  # grid sequences among which the exact worst case takes under a second
CLOSABLE_DIGITS = 11  # of the number of inputs, up to which branch and bound can be expected to end
MAX_TABLE = 2**25  # distances that are tabulated, from each sample to each place its mass may go
MAX_MEASURE_WORK = 10**7  # distances between measures, times the square of their resolution
MAX_LP_VARIABLES = 10**6


def input_count(setting: Setting) -> int:
    """Return the number of grid inputs that a sample can reach."""
    return int(math.prod(setting.grid.levels[setting.movable].tolist()) ** setting.tokens)


def input_digits(setting: Setting) -> float:
    """Return the decimal logarithm of `input_count`."""
    return float(setting.tokens * np.log10(setting.grid.levels[setting.movable]).sum())


def require_table(samples: int, places: int, what: str, remedy: str) -> None:
    """Refuse a table of distances from `samples` to `places` that is past the limit."""
    if samples * places > MAX_TABLE:
        raise LimitError(
            f"{format_count(samples)} samples and {format_count(places)} {what} need "
            f"{format_count(samples * places)} distances, above the limit of {MAX_TABLE:,}. "
            f"{remedy}"
        )
