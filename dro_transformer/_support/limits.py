"""Size limits that the whole package shares, and how sizes are written in messages."""

import math

from dro_transformer._support.errors import LimitError

MAX_FILE_BYTES = 2**30  # a file on disk, and an archive once unpacked
MAX_ARRAY_BYTES = 2**31  # anything that must be held in memory at once


def require_memory(size: int, what: str, remedy: str, *, limit: int = MAX_ARRAY_BYTES) -> None:
    """Refuse, before it is allocated, something of `size` bytes that is past the limit."""
    if size > limit:
        raise LimitError(
            f"{what} would take {format_bytes(size)}, above the limit of {format_bytes(limit)}. "
            f"{remedy}"
        )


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
