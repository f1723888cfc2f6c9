"""Exact search and Wasserstein-robust training for small Transformers, with certificates."""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from dro_transformer import _launch as _launch
from dro_transformer import _pickling
from dro_transformer._pickling import _unpickle as _unpickle
from dro_transformer._support import DROWarning, InputError, LimitError, MissingExtraError, Progress
from dro_transformer._version import __version__
from dro_transformer.certificates import (
    Certificate,
    LipschitzConstants,
    PaperBound,
    QuantizationError,
    Route,
    certify,
    lipschitz_constants,
    paper_bound,
    quantization_errors,
)
from dro_transformer.control import BellmanSolution, Interrupted, Problem, Solution, bellman
from dro_transformer.data import Dataset, Scaling, cut_windows
from dro_transformer.layers import ActionSet, Grid, Weights
from dro_transformer.measures import Measure, MeasureLaw, wasserstein
from dro_transformer.model import Provenance, Training, Transformer, risk
from dro_transformer.robust import (
    AttackInterrupted,
    Multipliers,
    RadiusUnits,
    WassersteinBall,
    WorstCase,
    dataset_distance,
    empirical_minimizers,
    radius_in_units,
    robust_linear,
    stable_radius,
    worst_case,
    worst_case_path,
)
from dro_transformer.robust.floor import Floor, robust_floor
from dro_transformer.search import Estimate, estimate
from dro_transformer.studies import (
    Comparison,
    Interval,
    Repeats,
    Result,
    Scores,
    Task,
    compare,
    compare_repeats,
    make_task,
)
from dro_transformer.tables import read_dataset, write_dataset
from dro_transformer.training import (
    RadiusChoice,
    calibrate,
    choose_radius,
    predict_interval,
    radius_path,
    refine,
    solve,
    train_by_gradient,
)

if TYPE_CHECKING:
    from dro_transformer import ecct, report
    from dro_transformer.training.estimator import DPTransformerRegressor

__all__ = [
    "ActionSet",
    "AttackInterrupted",
    "BellmanSolution",
    "Certificate",
    "Comparison",
    "DPTransformerRegressor",
    "DROWarning",
    "Dataset",
    "Estimate",
    "Floor",
    "Grid",
    "InputError",
    "Interrupted",
    "Interval",
    "LimitError",
    "LipschitzConstants",
    "Measure",
    "MeasureLaw",
    "MissingExtraError",
    "Multipliers",
    "PaperBound",
    "Problem",
    "Progress",
    "Provenance",
    "QuantizationError",
    "RadiusChoice",
    "RadiusUnits",
    "Repeats",
    "Result",
    "Route",
    "Scaling",
    "Scores",
    "Solution",
    "Task",
    "Training",
    "Transformer",
    "WassersteinBall",
    "Weights",
    "WorstCase",
    "__version__",
    "bellman",
    "calibrate",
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
    "predict_interval",
    "quantization_errors",
    "radius_in_units",
    "radius_path",
    "read_dataset",
    "refine",
    "report",
    "risk",
    "robust_floor",
    "robust_linear",
    "solve",
    "stable_radius",
    "train_by_gradient",
    "wasserstein",
    "worst_case",
    "worst_case_path",
    "write_dataset",
]
_pickling.register(*map(globals().get, __all__))


def __getattr__(name: str) -> Any:
    """Load on first use the parts that are slow to import."""
    if name in ("ecct", "report"):
        return _importlib.import_module(f"dro_transformer.{name}")
    if name == "DPTransformerRegressor":
        return getattr(_importlib.import_module("dro_transformer.training.estimator"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
