"""What `compare` returns, how its errors are measured, and its form in JSON."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import warn
from dro_transformer._version import __version__
from dro_transformer.certificates import Certificate
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset
from dro_transformer.model import (
    Predictor,
    Setting,
    Transformer,
    describe_setting,
    network_of,
    setting_of,
)
from dro_transformer.robust import WassersteinBall, WorstCase, ball_record, is_linear, shift_sizes
from dro_transformer.robust.floor import Floor

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A predictor's errors, by the name of the dataset.

    Attributes
    ----------
    risk : dict of str to float
        The quantized risk, in the units of the box, against targets rounded to the grid.
    rmse : dict of str to tuple of float
        The root mean squared error of each scored coordinate, in the user's units, against targets
        that are neither clipped nor rounded.
    """

    risk: dict[str, float]
    rmse: dict[str, tuple[float, ...]]

    def to_dict(self) -> dict[str, Any]:
        """Return the errors under keys such as ``test_risk``. The usual sets are None if absent."""
        names = dict.fromkeys(["train", "test", "shifted", *self.risk])
        risks = {f"{name}_risk": self.risk.get(name) for name in names}
        return risks | {f"{name}_rmse": self.rmse.get(name) for name in names}


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One row of a `Comparison`: a Transformer that was trained at one radius, or a baseline.

    Attributes
    ----------
    name : str
    model : Transformer or None
        An affine baseline is a `Transformer` with only a linear path. A reference has none.
    ball : WassersteinBall
        The ball of training. Its radius is 0 for a baseline.
    scores : Scores
        Its errors: ``scores.risk["test"]``, ``scores.rmse["train"]`` and so on.
    worst : WorstCase or None
        Its worst case under `Comparison.shift`, around the test data if there is any, and else
        around the training data.
    validation_rmse : tuple of float or None
        What the recommendation went by, for each scored target: the RMSE on validation data or, if
        one shift was stated, its proved worst case there.
    certificate : Certificate or None
        None for a baseline, unless the balls are shifts.
    solution : Solution or None
        The policy of least worst-case risk in the ball, if its status is ``"optimal"``. Its
        ``value`` is that risk, or a proved bound on it. This and the next are None for a baseline.
    empirical_worst : WorstCase or None
        The worst case of the empirical minimizer in the same ball, around the training data.
    floor : Floor or None
        Under the problem's Transformers of any weights. None at radius 0, and for the problems and
        balls that `robust_floor` refuses.
    """

    name: str
    model: Transformer | None
    ball: WassersteinBall
    scores: Scores
    worst: WorstCase | None = None
    validation_rmse: tuple[float, ...] | None = None
    certificate: Certificate | None = None
    solution: Solution | None = None
    empirical_worst: WorstCase | None = None
    floor: Floor | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the row as plain values."""
        record: dict[str, Any] = {"name": self.name, "linear": self.model and is_linear(self.model)}
        record |= self.scores.to_dict() | rmse_record(self.worst, self.model)
        record |= {"validation_rmse": self.validation_rmse}
        if self.solution and self.empirical_worst:
            record |= solution_record(self.solution) | floor_record(self.floor, self.solution)
            record |= {"empirical_worst_case": worst_case_record(self.empirical_worst)}
        return record | (certificate_record(self.certificate) if self.certificate else {})


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """Empirical and robust Transformers beside simple baselines.

    Attributes
    ----------
    problem : Problem
        Unless the balls are shifts, every status is about this problem's policies.
    rows : tuple of Result
        The Transformers by rising radius, and then the baselines.
    test_sets : dict of str to Dataset
    chosen_radius : float or None
        The radius that validation chose, if it was asked to.
    shift : WassersteinBall or None
        If the balls are shifts, the middle one, under which every row has its `Result.worst`.
    recommended : Result or None
        The row that did best on validation data. Unless the balls are shifts, it is the one at
        `chosen_radius`.
    """

    problem: Problem
    rows: tuple[Result, ...] = field(repr=False)
    test_sets: dict[str, Dataset] = field(repr=False)
    chosen_radius: float | None
    shift: WassersteinBall | None = None
    recommended: Result | None = field(default=None, repr=False)

    @property
    def results(self) -> tuple[Result, ...]:
        """The Transformers' rows, by rising radius. The first is the empirical minimizer."""
        return tuple(row for row in self.rows if row.solution)

    @property
    def baselines(self) -> dict[str, Scores]:
        """The errors of the other rows, such as ``"mean"`` and ``"least squares"``, by name."""
        return {row.name: row.scores for row in self.rows if not row.solution}

    @property
    def stated(self) -> bool:
        """Whether one shift was given, so that the recommendation goes by the worst case."""
        return self.shift is not None and len(self.results) == 2

    def validation_error(self, row: Result) -> float:
        """Return a row's `validation_rmse` as one number that does not depend on the units.

        Returns
        -------
        float
            The norm over the targets, in the units of the box. Infinite if the row has none.
        """
        if row.validation_rmse is None:
            return math.inf
        setting = setting_of(self.problem)
        scales = setting.targets.scale[setting.scored[: setting.target_dim]]
        return math.hypot(*np.divide(row.validation_rmse, scales))

    def to_dict(self) -> dict[str, Any]:
        """Return the table as plain values, as ``compare --json`` prints it."""
        first, shift = self.rows[0], self.shift
        return {
            **stamp("comparison"),
            "problem": problem_record(self.problem),
            "ball": {key: v for key, v in ball_record(first.ball).items() if key != "radius"},
            "shift": shift and (shift.radius * shift_sizes(shift, self.problem)).tolist(),
            "test_samples": {name: len(data) for name, data in self.test_sets.items()},
            "delta": first.certificate and first.certificate.delta,
            "chosen_radius": self.chosen_radius,
            "recommended": self.recommended and self.recommended.to_dict(),
            "results": [row.to_dict() for row in self.results],
            "baselines": [row.to_dict() for row in self.rows if not row.solution],
        }


def score(
    model: Transformer | Predictor, datasets: Mapping[str, Dataset], setting: Setting | None = None
) -> Scores:
    """Measure a model's errors. With a `setting`, the risk is that of its outputs on that grid."""
    if isinstance(model, Transformer):
        own, predict = setting or setting_of(model), partial(network_of(model).predict, quiet=True)
    else:
        assert setting is not None
        own, predict = setting, partial(model)
    risk, rmse = {}, {}
    for name, data in datasets.items():
        outputs = predict(data.x)
        pairs = (own.to_box(Dataset(data.x, y), quiet=True) for y in (outputs, data.y))
        risk[name] = float(data.weights @ own.loss(*(own.layer.settle(law.y) for law in pairs)))
        errors = (outputs - data.y)[..., own.scored[: own.target_dim]]
        shares = np.sqrt(np.outer(data.weights, own.base.loss.masses))[..., None]
        # hypot cannot overflow, whatever the user's units.
        rmse[name] = tuple(np.hypot.reduce(abs(errors) * shares, axis=(0, 1)).tolist())
    return Scores(risk=risk, rmse=rmse)


def warn_of_clipping(setting: Setting, datasets: Mapping[str, Dataset]) -> None:
    """Warn once for each dataset with values that a model without a linear path clips."""
    for name, data in datasets.items():
        found = setting.inputs.describe_outside(data.x), setting.targets.describe_outside(data.y)
        if any(found) and setting.linear is None:
            where = "the data" if name == "data" else f"the {name} data"
            warn(f"In {where}, {'; '.join(filter(None, found))}. Risks clip them.")


def floor_ratio(floor: Floor | None, solution: Solution) -> float | None:
    """Return the proved worst case over the floor, if there is one above 0."""
    if floor is None or floor.value <= setting_of(solution.problem).tolerance:
        return None
    return solution.value / floor.value


def stamp(kind: str) -> dict[str, Any]:
    """Return the keys that open every result in JSON."""
    return {"kind": kind, "format_version": FORMAT_VERSION, "written_by": __version__}


def problem_record(problem: Problem) -> dict[str, Any]:
    """Return a problem's sizes and setting as plain values."""
    return {
        "samples": len(problem.data),
        "layers": problem.layers,
        "actions": [len(actions) for actions in problem.actions],
        "policies": problem.policy_count,
        **describe_setting(setting_of(problem)),
    }


def solution_record(solution: Solution) -> dict[str, Any]:
    """Return a solution's policy, bounds and effort as plain values."""
    names = ("radius", "policy", "status", "lower_bound", "own_lower_bound", "value")
    return {name: getattr(solution, name) for name in (*names, "attacked", "seconds")}


def floor_record(floor: Floor | None, solution: Solution) -> dict[str, Any]:
    """Return a floor, and a solution's ratio to it, as plain values."""
    return {
        "floor": floor and floor.value,
        "floor_ratio": floor_ratio(floor, solution),
        "floor_functions": floor and floor.description,
    }


def certificate_record(certificate: Certificate) -> dict[str, Any]:
    """Return the headline with all that qualifies it, and the bound on rounded targets."""
    names = ["mse_bound", "informative", "measured_mse", "mean_mse", "mse_interval", "target_range"]
    names += ["range_guessed", "caveats", "risk_bound"]
    record = {name: getattr(certificate, name) for name in names}
    return record | {"risk_bound_vacuous": certificate.risk_bound >= certificate.largest_loss}


def worst_case_record(worst: WorstCase) -> dict[str, Any]:
    """Return the bounds on a worst-case risk as plain values."""
    return {"lower": worst.lower, "upper": worst.upper, "status": worst.status}


def worst_rmse(worst: WorstCase, model: Transformer) -> tuple[list[float], list[float]]:
    """Return the lower and the upper bounds on the worst RMSE of a model's scored targets."""
    scored = model.scored[: setting_of(model).target_dim]
    lower, upper = np.array([worst.rmse_lower, worst.rmse_upper])[:, scored].tolist()
    return lower, upper


def rmse_record(worst: WorstCase | None, model: Transformer | None) -> dict[str, Any]:
    """Return `worst_rmse` under its keys, which hold None without a worst case."""
    lower, upper = worst_rmse(worst, model) if worst and model else (None, None)
    return {"worst_rmse_lower": lower, "worst_rmse_upper": upper}
