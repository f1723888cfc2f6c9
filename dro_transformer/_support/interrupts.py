"""Hearing Ctrl-C, also while a compiled kernel runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Interruption:
    happened: bool = False


@contextmanager
def catching_interrupt() -> Iterator[Interruption]:
    """End the ``with`` block quietly on Ctrl-C, and note that it happened."""
    interruption = Interruption()
    try:
        yield interruption
    except KeyboardInterrupt:
        interruption.happened = True
    except SystemError as error:
        # numba wraps an interrupt that arrives while a kernel returns.
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        interruption.happened = True
