"""Globally optimal and Wasserstein-robust training of small Transformers, with certificates."""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from dro_transformer import _released as _released
from dro_transformer._support import DROWarning, InputError, LimitError, Progress
from dro_transformer._version import __version__
from dro_transformer.bounds.certificates import Certificate, certify
from dro_transformer.bounds.constants import lipschitz_constants, paper_bound, quantization_errors
from dro_transformer.control import BellmanSolution, Interrupted, Problem, Solution, bellman
from dro_transformer.data import Dataset, Scaling, cut_windows
from dro_transformer.data.tables import read_dataset, write_dataset
from dro_transformer.layers import ActionSet, Grid, Weights
from dro_transformer.measures import Measure, wasserstein
from dro_transformer.model import Provenance, Transformer, risk
from dro_transformer.robust import (
    WassersteinBall,
    WorstCase,
    dataset_distance,
    empirical_minimizers,
    radius_in_units,
    stable_radius,
    worst_case,
    worst_case_path,
)
from dro_transformer.robust.adversaries import MeasureLaw
from dro_transformer.search import estimate
from dro_transformer.studies import Comparison, Repeats, Task, compare, compare_repeats, make_task
from dro_transformer.training import (
    RadiusChoice,
    choose_radius,
    radius_path,
    refine,
    solve,
    train_by_gradient,
)

if TYPE_CHECKING:
    from dro_transformer import ecct
    from dro_transformer.training.estimator import DPTransformerRegressor

__all__ = [
    "ActionSet",
    "BellmanSolution",
    "Certificate",
    "Comparison",
    "DPTransformerRegressor",
    "DROWarning",
    "Dataset",
    "Grid",
    "InputError",
    "Interrupted",
    "LimitError",
    "Measure",
    "MeasureLaw",
    "Problem",
    "Progress",
    "Provenance",
    "RadiusChoice",
    "Repeats",
    "Scaling",
    "Solution",
    "Task",
    "Transformer",
    "WassersteinBall",
    "Weights",
    "WorstCase",
    "__version__",
    "bellman",
    "certify",
    "choose_radius",
    "compare",
    "compare_repeats",
    "cut_windows",
    "dataset_distance",
    "ecct",
    "empirical_minimizers",
    "estimate",
    "lipschitz_constants",
    "make_task",
    "paper_bound",
    "quantization_errors",
    "radius_in_units",
    "radius_path",
    "read_dataset",
    "refine",
    "risk",
    "solve",
    "stable_radius",
    "train_by_gradient",
    "wasserstein",
    "worst_case",
    "worst_case_path",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    """Load on first use the two parts that are slow to import."""
    if name == "ecct":
        return _importlib.import_module("dro_transformer.ecct")
    if name == "DPTransformerRegressor":
        return getattr(_importlib.import_module("dro_transformer.training.estimator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
