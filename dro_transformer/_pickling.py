"""Pickles that outlive the package's layout.

A pickle names one function, ``dro_transformer._unpickle``, and gives it the name of a class and
its state. The state of a `Transformer` is the bytes of its file.
"""

import copyreg
import dataclasses
import sys
from functools import cached_property
from typing import Any, get_args

from dro_transformer._migrations import accept_old_modules, load_old_state
from dro_transformer._support import Array
from dro_transformer.data import Arrangement, Seen
from dro_transformer.layers import ActionSet, Family, describe, restore
from dro_transformer.model import (
    Calibration,
    Setting,
    Transformer,
    model_from_bytes,
    model_to_bytes,
)

_classes: dict[str, type] = {}


def register(*candidates: object) -> None:
    """Let the classes among `candidates` that hold data pickle under their public names."""
    for cls in candidates:
        if isinstance(cls, type) and not issubclass(cls, BaseException):
            _classes[_public_name(cls)] = cls
            copyreg.pickle(cls, _reduce)
            if dataclasses.is_dataclass(cls) or hasattr(cls, "get_params"):
                setattr(cls, "__setstate__", load_old_state)  # noqa: B010


def _public_name(cls: type) -> str:
    """Return a class's name in the package: ``ecct`` has a `Certificate` of its own."""
    in_ecct = cls.__module__.startswith(f"{__package__}.ecct.")
    return f"ecct.{cls.__name__}" if in_ecct else cls.__name__


def _reduce(instance: Any) -> tuple[Any, ...]:
    """Return the call of `_unpickle` that rebuilds an object, without what it has cached."""
    cls = type(instance)
    if isinstance(instance, Transformer):
        return _unpickle, ("Transformer", model_to_bytes(instance))
    if isinstance(instance, Family):
        arrays: dict[str, Array] = {}
        return _unpickle, ("Family", (describe(instance, arrays), arrays))
    if hasattr(instance, "_asdict"):
        return _unpickle, (_public_name(cls), instance._asdict())
    state = {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(cls, name, None), cached_property)
    }
    return _unpickle, (_public_name(cls), state)


def _unpickle(name: str, state: Any) -> Any:
    """Invert `_reduce`. Pickles call this by name, so its name and arguments must stay."""
    if name == "Transformer":
        return model_from_bytes(state)
    if name == "Family":
        return restore(*state)
    if (cls := _class_named(name)) is None:
        raise ValueError(f"This pickle holds a {name}, unknown here. Upgrade dro-transformer.")
    if hasattr(cls, "_asdict"):
        return cls(**state)
    instance: Any = object.__new__(cls)
    vars(instance).update(state)
    return instance


def _class_named(name: str) -> type | None:
    """Return a registered class, or a public one that the package loads on first use."""
    loaded = getattr(sys.modules[__package__], name.partition(".")[0], None)
    return _classes.get(name, None if "." in name else loaded)


_unpickle.__module__ = __package__
register(ActionSet, Arrangement, Calibration, Seen, Setting, *get_args(Family))
accept_old_modules(_class_named)
