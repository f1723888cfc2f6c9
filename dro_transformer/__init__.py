"""Globally optimal and Wasserstein-robust training of small Transformers."""

import importlib
from typing import Any

from dro_transformer._version import __version__ as __version__

_HOMES = {
    "ActionSet": "layers._actions",
    "Grid": "layers._grid",
    "Weights": "layers._layer",
    "Measure": "measures._measure",
    "wasserstein": "measures._wasserstein",
    "Dataset": "data._dataset",
    "Scaling": "data._scaling",
    "Transformer": "model._transformer",
    "risk": "model._transformer",
    "Problem": "control._problem",
    "Solution": "control._solution",
    "Interrupted": "control._solution",
    "bellman": "control._bellman",
    "estimate": "control._estimate",
    "solve": "training._solve",
    "InputError": "_errors",
    "DROWarning": "_errors",
    "Progress": "_progress",
    # robust
    "WassersteinBall": "robust._ball",
    "WorstCase": "robust._worst_case",
    "MeasureLaw": "robust._measures",
    "worst_case": "robust._worst_case",
    "worst_case_path": "robust._worst_case",
    "dataset_distance": "robust._distance",
    "radius_in_units": "robust._distance",
    "empirical_minimizers": "robust._stability",
    "stable_radius": "robust._stability",
    "radius_path": "training._radius_path",
    "choose_radius": "training._radius_choice",
    "RadiusChoice": "training._radius_choice",
    # bounds
    "certify": "bounds._certify",
    "Certificate": "bounds._certificate",
    "lipschitz_constants": "bounds._lipschitz",
    "quantization_errors": "bounds._quantization",
    "paper_bound": "bounds._paper",
    # data
    "read_dataset": "data._reading",
    "write_dataset": "data._writing",
    "cut_windows": "data._windows",
    # tasks and comparison
    "Task": "training._tasks",
    "make_task": "training._tasks",
    "compare": "training._compare",
    "Comparison": "training._comparison",
    "compare_repeats": "training._compare_repeats",
    "Repeats": "training._compare_repeats",
    # fitting
    "train_by_gradient": "training._gradient",
    "refine": "training._refine",
    "DPTransformerRegressor": "training._estimator",
}


def __getattr__(name: str) -> Any:
    if name == "ecct":
        return importlib.import_module("dro_transformer.ecct")
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"dro_transformer.{_HOMES[name]}"), name)
