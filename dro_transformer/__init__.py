"""Globally optimal and Wasserstein-robust training of small Transformers, with certificates."""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from dro_transformer._errors import DROWarning, InputError, LimitError
from dro_transformer._progress import Progress
from dro_transformer._version import __version__
from dro_transformer.bounds._certificate import Certificate
from dro_transformer.bounds._certify import certify
from dro_transformer.bounds._lipschitz import lipschitz_constants
from dro_transformer.bounds._paper import paper_bound
from dro_transformer.bounds._quantization import quantization_errors
from dro_transformer.control._bellman import BellmanSolution, bellman
from dro_transformer.control._estimate import estimate
from dro_transformer.control._problem import Problem
from dro_transformer.control._solution import Interrupted, Solution
from dro_transformer.data._dataset import Dataset
from dro_transformer.data._reading import read_dataset
from dro_transformer.data._scaling import Scaling
from dro_transformer.data._windows import cut_windows
from dro_transformer.data._writing import write_dataset
from dro_transformer.layers._actions import ActionSet
from dro_transformer.layers._grid import Grid
from dro_transformer.layers._layer import Weights
from dro_transformer.measures._measure import Measure
from dro_transformer.measures._wasserstein import wasserstein
from dro_transformer.model._provenance import Provenance
from dro_transformer.model._transformer import Transformer, risk
from dro_transformer.robust._ball import WassersteinBall
from dro_transformer.robust._distance import dataset_distance, radius_in_units
from dro_transformer.robust._measures import MeasureLaw
from dro_transformer.robust._stability import empirical_minimizers, stable_radius
from dro_transformer.robust._worst_case import WorstCase, worst_case, worst_case_path
from dro_transformer.training._compare import compare
from dro_transformer.training._compare_repeats import Repeats, compare_repeats
from dro_transformer.training._comparison import Comparison
from dro_transformer.training._gradient import train_by_gradient
from dro_transformer.training._radius_choice import RadiusChoice, choose_radius
from dro_transformer.training._radius_path import radius_path
from dro_transformer.training._refine import refine
from dro_transformer.training._solve import solve
from dro_transformer.training._tasks import Task, make_task

if TYPE_CHECKING:
    from dro_transformer import ecct
    from dro_transformer.training._estimator import DPTransformerRegressor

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
        return getattr(_importlib.import_module("dro_transformer.training._estimator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
