"""The module paths of release 0.1.0 that its pickles and its console script name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and one that holds its classes under their old names.
_MOVED = {
    "_origin": "_support.origin",
    "cli._app": "cli.app",
    "control._problem": "control.problem",
    "control._solution": "control.solution",
    "data._dataset": "data.dataset",
    "data._scaling": "data.scaling",
    "ecct._architecture": "ecct",
    "ecct._attention": "ecct.decoders.attention",
    "ecct._code": "ecct",
    "ecct._decoder": "ecct",
    "ecct._networks": "ecct.decoders.networks",
    "ecct._recipe": "ecct",
    "layers._actions": "layers.actions",
    "layers._families": "layers.families",
    "layers._grid": "layers.grid",
    "layers._layer": "layers.layer",
    "model._provenance": "model",
    "model._setting": "model.setting",
    "model._transformer": "model.transformer",
    "model._units": "model",
    "robust._ball": "robust.ball",
    "training._estimator": "training.estimator",
}


class _Aliases:
    """Answers the import of an old module with the new one, which is loaded only then."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, old = name.partition(".")
        if package != __package__ or old not in _MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"{package}.{_MOVED[old]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.append(_Aliases())
