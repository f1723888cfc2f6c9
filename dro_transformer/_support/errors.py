"""The package's exceptions and its warning."""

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
