"""Progress reports, which long work hands to a callback."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """The state of a running computation.

    Attributes
    ----------
    stage : str
        What is being done.
    fraction : float or None
        How much of the stage is done, if that is known.
    lower, upper : float or None
        The bounds on the quantity sought, if there are any yet.
    """

    stage: str
    fraction: float | None = None
    lower: float | None = None
    upper: float | None = None


ProgressCallback = Callable[[Progress], None]
