"""All that is known about the files and pickles of earlier releases.

The rest of the package reads only today's formats. This module imports none of it, so that any
folder may call it. ``tests/release`` holds what each release wrote.
"""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

# The modules that the pickles of 0.2.0 name. Those of 0.1.0 have an underscore before the file.
_PICKLED = (
    "control.problem", "control.recursion", "control.solution", "data.dataset", "data.scaling",
    "layers.actions", "layers.families", "layers.grid", "layers.layer", "layers.weights",
    "model.provenance", "model.setting", "model.transformer", "model.units", "robust.ball",
    "training.estimator",
)  # fmt: skip
_OLD_MODULES = {
    "_origin",
    "_support.origin",
    "control._bellman",
    *_PICKLED,
    *(m.replace(".", "._") for m in _PICKLED),
}
_OLD_ECCT_MODULES = (
    "_architecture", "_attention", "_baselines", "_code", "_decoder", "_evaluation", "_lipschitz",
    "_networks", "_recipe", "_theorems", "bounds.certificate", "bounds.lipschitz",
    "bounds.theorems", "codes.code", "decoders.architecture", "decoders.attention",
    "decoders.baselines", "decoders.decoder", "decoders.error_rates", "decoders.networks",
    "decoders.recipe",
)  # fmt: skip

# What each class has gained since 0.1.0, with the values that keep an old object's behaviour.
# A field or parameter that is not listed takes its default.
_GAINED: dict[str, dict[str, Any]] = {
    "Dataset": {"series": None, "starts": None, "one_target": False},
    "DPTransformerRegressor": {"causal": False, "linear": False, "calibration": 0.0},
}


def upgrade_header(header: dict[str, Any]) -> None:
    """Bring the header of a saved file to today's format, in place.

    Each format of a model only adds entries that may be absent, so models need nothing.
    """
    if header["kind"] == "decoder" and header["format_version"] == 1:
        header["training"]["recipe"]["method"] = "plain"
    if header["kind"] == "checkpoint" and "search" in header["sections"]:
        record = header["sections"]["search"]["record"]
        record.setdefault("reduced", True)
        for name, empty in ("orders", [""] * 64), ("rows", []), ("subsets", []):  # 0.1.0 lacks them
            record.setdefault(name, empty)
        record["orders"] = [  # 0.2.0 began each with the name of a class
            order.replace("_Whole ", "factors ").replace("_Rows ", "rows ")
            for order in record["orders"]
        ]


def load_old_state(instance: Any, state: dict[str, Any]) -> None:
    """Fill an object from the attributes that an earlier release pickled: its ``__setstate__``.

    Today's pickles never call this. The objects inside `state` have been through it already.
    """
    cls = type(instance)
    for base in cls.__mro__:
        state = _GAINED.get(base.__name__, {}) | state
    if cls.__name__ in ("Transformer", "Problem"):  # the columns' names have moved to the setting
        holder = vars(state["data"]) if "data" in state else state
        names = {key: holder[key] for key in ("input_names", "target_names")}
        state["_setting"] = dataclasses.replace(state["_setting"], **names)
    if cls.__name__ == "Problem":
        state["_options"] = _defaults(cls, inspect.Parameter.KEYWORD_ONLY) | state["_options"]
    if hasattr(cls, "get_params"):  # the estimator
        state = _defaults(cls) | state
    elif cls.__module__.startswith(f"{__package__}."):  # and not a user's subclass: drop caches
        kept = {field.name for field in dataclasses.fields(cls)}
        kept |= {"_origin", "_seen"} if cls.__name__ == "Scaling" else set()
        state = {name: value for name, value in state.items() if name in kept}
    vars(instance).update(state)


def _defaults(cls: type, kind: object = None) -> dict[str, Any]:
    """Return the default of each parameter of a constructor, or of each of one `kind`."""
    parameters = inspect.signature(cls).parameters.values()
    return {p.name: p.default for p in parameters if kind in (None, p.kind)}


def _stand_in(module: ModuleType, class_named: Callable[[str], type | None]) -> ModuleType:
    """Let an empty module hand out today's class of each name, wherever that now lives.

    A class that is gone was only ever cached. It is read into a namespace, which its owner drops.
    """

    def find(name: str) -> type:
        if not name[0].isupper():
            raise AttributeError(name)
        return class_named(name) or SimpleNamespace

    vars(module)["__getattr__"] = find
    return module


@dataclasses.dataclass(frozen=True)
class _OldModules:
    """An import hook that gives a stand-in for each of `_OLD_MODULES` that no longer exists."""

    class_named: Callable[[str], type | None]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        known = package == __package__ and old in _OLD_MODULES
        return ModuleSpec(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _stand_in(module, self.class_named)


def accept_old_modules(class_named: Callable[[str], type | None]) -> None:
    """Let `pickle.load` import the modules of earlier releases."""

    def in_ecct(name: str) -> type | None:
        return getattr(sys.modules[__package__].ecct, name, None)

    sys.meta_path.append(_OldModules(class_named))
    # No hook is asked for a module whose parent has ceased to be a package, as some of these have.
    for old in _OLD_ECCT_MODULES:
        name = f"{__package__}.ecct.{old}"
        sys.modules[name] = _stand_in(ModuleType(name), in_ecct)
