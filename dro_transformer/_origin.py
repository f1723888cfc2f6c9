"""Where a choice came from, which decides what may be certified about a model."""

from collections.abc import Iterable
from typing import Literal

# Fixed without the data, of unknown origin (arrays that the user passed), or chosen from the data.
Origin = Literal["fixed", "unknown", "chosen"]
ORIGINS: tuple[Origin, ...] = ("fixed", "unknown", "chosen")


def combined_origin(origins: Iterable[Origin]) -> Origin:
    """Return the origin of something made from several parts: that of the least independent."""
    return max(origins, key=ORIGINS.index)
