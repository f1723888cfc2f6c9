"""Optional dependencies."""

import importlib.util

from dro_transformer._support.errors import MissingExtraError

_MODULES = {"torch": "torch", "cluster": "distributed"}


def has_extra(extra: str) -> bool:
    """Tell whether an extra is installed, without importing it."""
    return importlib.util.find_spec(_MODULES[extra]) is not None


def require_extra(extra: str, purpose: str) -> None:
    """Raise a one-line error with the install command, unless the extra is installed."""
    if not has_extra(extra):
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra. In a clone of the project, run: "
            f'pip install ".[{extra}]"'
        )
