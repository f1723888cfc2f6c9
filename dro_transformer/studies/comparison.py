"""What `compare` returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dro_transformer._version import __version__
from dro_transformer.certificates import Certificate
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset
from dro_transformer.model import describe_setting, setting_of
from dro_transformer.robust import WassersteinBall, WorstCase, ball_record
from dro_transformer.robust.floor import Floor
from dro_transformer.studies.scores import Scores

FORMAT_VERSION = 1


class Bracket(NamedTuple):
    lower: float
    upper: float
    exact: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """One radius of a `Comparison`.

    Attributes
    ----------
    ball : WassersteinBall
    solution : Solution
        The policy of least worst-case risk in the ball, if its status is ``"optimal"``. Its
        ``value`` is that risk, or a proved bound on it.
    scores : Scores
        Its errors: ``scores.risk["test"]``, ``scores.rmse["train"]`` and so on.
    empirical_worst : WorstCase
        The worst case of the empirical minimizer in the same ball.
    certificate : Certificate
    floor : Floor or None
        Under the problem's Transformers of any weights. None at radius 0, and for the problems and
        balls that `robust_floor` refuses.
    """

    ball: WassersteinBall
    solution: Solution
    scores: Scores
    empirical_worst: WorstCase
    certificate: Certificate
    floor: Floor | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the row as plain values."""
        worst = self.empirical_worst
        return {
            **describe_solution(self.solution),
            **self.scores.to_dict(),
            "empirical_worst_case": describe_worst_case(worst),
            **describe_floor(self.floor, self.solution),
            **describe_certificate(self.certificate),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison:
    """Empirical and robust minimizers over one set of policies, beside simple baselines.

    Attributes
    ----------
    problem : Problem
        Every status is about this problem's policies.
    results : tuple of Result
        By rising radius. The first, at radius 0, is the empirical minimizer.
    baselines : dict of str to Scores
        ``"mean"``, ``"least squares"``, any references and, if it was asked for, ``"Adam"``. Least
        squares is causal if the problem is.
    test_sets : dict of str to Dataset
    chosen_radius : float or None
        The radius that validation chose, if it was asked to.
    """

    problem: Problem
    results: tuple[Result, ...] = field(repr=False)
    baselines: dict[str, Scores] = field(repr=False)
    test_sets: dict[str, Dataset] = field(repr=False)
    chosen_radius: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the table as plain values, as ``compare --json`` prints it."""
        ball = ball_record(self.results[0].ball)
        return {
            **stamp("comparison"),
            "problem": describe_problem(self.problem),
            "ball": {name: value for name, value in ball.items() if name != "radius"},
            "test_samples": {name: len(data) for name, data in self.test_sets.items()},
            "delta": self.results[0].certificate.delta,
            "chosen_radius": self.chosen_radius,
            "results": [result.to_dict() for result in self.results],
            "baselines": [{"name": n, **scores.to_dict()} for n, scores in self.baselines.items()],
        }


def worst_case_brackets(comparison: Comparison) -> list[tuple[Bracket, Bracket]]:
    """Return, for each radius, the worst case of the empirical model and of the one trained there.

    Where they are the same model, both get all that the attack and the search proved of it.
    """
    found = []
    for result in comparison.results:
        worst, solution = result.empirical_worst, result.solution
        first = Bracket(worst.lower, worst.upper, worst.status == "optimal")
        lower = solution.own_lower_bound
        own = Bracket(lower, solution.value, lower == solution.value)
        if solution.policy == comparison.results[0].solution.policy:
            both = Bracket(max(first.lower, own.lower), min(first.upper, own.upper), False)
            first = own = first if first.exact else own if own.exact else both
        found.append((first, own))
    return found


def stamp(kind: str) -> dict[str, Any]:
    """Return the keys that open every result."""
    return {"kind": kind, "format_version": FORMAT_VERSION, "written_by": __version__}


def describe_problem(problem: Problem) -> dict[str, Any]:
    return {
        "samples": len(problem.data),
        "layers": problem.layers,
        "actions": [len(actions) for actions in problem.actions],
        "policies": problem.policy_count,
        **describe_setting(setting_of(problem)),
    }


def describe_solution(solution: Solution) -> dict[str, Any]:
    names = ("radius", "policy", "status", "lower_bound", "own_lower_bound", "value")
    return {name: getattr(solution, name) for name in (*names, "attacked", "seconds")}


def floor_ratio(floor: Floor | None, solution: Solution) -> float | None:
    """Return the proved worst case over the floor, if there is one above 0."""
    if floor is None or floor.value <= setting_of(solution.problem).tolerance:
        return None
    return solution.value / floor.value


def describe_floor(floor: Floor | None, solution: Solution) -> dict[str, Any]:
    return {
        "floor": floor and floor.value,
        "floor_ratio": floor_ratio(floor, solution),
        "floor_functions": floor and floor.description,
    }


def describe_certificate(certificate: Certificate) -> dict[str, Any]:
    """Return the headline with all that qualifies it, and the bound on rounded targets."""
    names = ("mse_bound", "informative", "measured_mse", "mean_mse", "target_range", "caveats")
    record = {name: getattr(certificate, name) for name in (*names, "risk_bound")}
    return record | {"risk_bound_vacuous": certificate.vacuous}


def describe_worst_case(worst: WorstCase) -> dict[str, Any]:
    return {"lower": worst.lower, "upper": worst.upper, "status": worst.status}
