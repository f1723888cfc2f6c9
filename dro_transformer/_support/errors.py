"""The package's exceptions and its warning, and the refusal of large sizes and missing extras."""

import importlib.util
import math
import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class InputError(ValueError):
    """An argument or file cannot be used. The message names the cause and the remedy."""


class LimitError(InputError):
    """The work asked for is past a stated size limit."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


class DROWarning(UserWarning):
    """The result is usable, but weaker than what was asked for."""


def warn(message: str) -> None:
    """Issue a `DROWarning` that points at the first caller outside the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DROWarning, stacklevel=level)


MAX_FILE_BYTES = 2**30  # a file on disk, and an archive once unpacked
MAX_ARRAY_BYTES = 2**31  # anything that must be held in memory at once


def require_memory(size: int, what: str, remedy: str, *, limit: int = MAX_ARRAY_BYTES) -> None:
    """Refuse, before it is allocated, something of `size` bytes that is past the limit."""
    if size > limit:
        raise LimitError(f"{what} would take {above_limit(size, limit)}. {remedy}")


def above_limit(size: int, limit: int) -> str:
    """Write a size beside the limit that it passes: in bytes, if rounding would make them equal."""
    if format_bytes(size) == format_bytes(limit):
        return f"{size:,} bytes, above the limit of {limit:,} ({format_bytes(limit)})"
    return f"{format_bytes(size)}, above the limit of {format_bytes(limit)}"


def format_count(count: int) -> str:
    """Write a count in full while it is readable, and as a power of ten beyond."""
    if count < 10**12:
        return f"{count:,}"
    exponent, fraction = divmod(math.log10(count), 1)
    return f"{10**fraction:.3g}e{int(exponent)}"


def format_bytes(size: int) -> str:
    """Write a number of bytes in a unit that suits it."""
    if size >= 2**40:
        return f"{format_count(size >> 30)} GiB"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**shift:
            return f"{size / 2**shift:.4g} {unit}"
    return f"{size} bytes"


def format_duration(seconds: float) -> str:
    """Write an estimated time to about two digits."""
    for unit, length in (("years", 365.25 * 86400), ("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"{float(f'{seconds:.2g}'):g} s"


_MODULES = {"torch": "torch", "cluster": "distributed"}


def require_extra(extra: str, purpose: str) -> None:
    """Raise a one-line error with the install command, unless the extra is installed."""
    if importlib.util.find_spec(_MODULES[extra]) is None:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra. In a clone of the project, run: "
            f'pip install ".[{extra}]"'
        )
