"""Numbers, problems, balls and single models in words, for the terminal and the page alike."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from dro_transformer._support import format_count
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset, names_or_numbers
from dro_transformer.model import Transformer, setting_of
from dro_transformer.report.certificate import format_bound
from dro_transformer.robust import (
    WassersteinBall,
    WorstCase,
    ground_cost,
    is_linear,
    kind_of,
    radius_in_units,
    shift_sizes,
)
from dro_transformer.robust.floor import Floor
from dro_transformer.studies import Scores, floor_ratio, worst_rmse

Cells = tuple[list[str], list[list[str]]]  # the columns and the rows

_ORIGINS = {"fixed": "fixed in advance", "chosen": "proposed from the data", "unknown": "given"}
_NAMES_SHOWN = 6
_ERRORS_SHOWN = 2  # coordinates; the errors of more are pooled


def number(value: float) -> str:
    """Write a measured value to about four digits."""
    value = float(f"{value:.12g}")  # so that two sums of the same terms print alike
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 10 else f"{value:.4g}"


def digits(value: float, *, upper: bool = False) -> str:
    """Write an error in the user's units to four digits. An `upper` bound is rounded up."""
    return f"{float(format_bound(value)) if upper else value:#.4g}".removesuffix(".")


def bracket(lower: float, upper: float, exact: bool) -> str:
    """Write a value that is known, or else its bounds, rounded outwards."""
    return number(upper) if exact else f"[{format_bound(lower, False)}, {format_bound(upper)}]"


def floor_cells(floor: Floor | None, solution: Solution) -> list[str]:
    """Write a floor rounded down, and the model's worst case over it rounded up."""
    if floor is None:
        return ["", ""]
    ratio, low = floor_ratio(floor, solution), format_bound(floor.value, False)
    return [
        f"{math.floor(floor.value * 1e4) / 1e4:.4f}" if 1e-3 <= floor.value < 10 else low,
        "" if ratio is None else f"{math.ceil(ratio * 100 - 1e-9) / 100:.2f}",
    ]


def describe_floor_class(floor: Floor) -> str:
    """Say which functions a floor holds for."""
    return (
        "No weights, depth or width bring the worst case below the floor: it holds for "
        f"{floor.description}."
    )


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, in the plural if need be."""
    return f"{format_count(count)} {noun}{'' if count == 1 else 's'}"


def describe_data(data: Dataset) -> str:
    """Say how many samples there are, of what length, and which columns predict which."""
    inputs = _some(names_or_numbers(data.input_names, "x", data.x.shape[2]))
    targets = _some(names_or_numbers(data.target_names, "y", data.y.shape[2]))
    samples = counted(len(data), "window" if data.windows else "sample")
    return f"{samples} of {counted(data.x.shape[1], 'token')}, ({inputs}) -> ({targets})"


def describe_problem(name: str, problem: Problem, test_sets: dict[str, Dataset]) -> str:
    """Say what is trained on, and how large the test sets are."""
    tests = ", ".join(f"{len(data):,} {name}" for name, data in test_sets.items())
    return f"{name}: training on {describe_data(problem.data)}{f'; {tests}' if tests else ''}."


def describe_class(model: Transformer) -> str:
    """Name the set of policies that a status is about."""
    sizes = [len(actions) for actions in model.provenance.action_sets]
    levels = "x".join(map(str, model.grid.levels))
    count = math.prod(sizes)
    policies = "one policy" if count == 1 else f"{format_count(count)} policies"
    return (
        f"the {policies} ({'x'.join(map(format_count, sizes))} "
        f"actions, {_ORIGINS[model.provenance.actions]}) on the grid of {levels} levels"
    )


def status_word(solution: Solution) -> str:
    """Among weights that the data proposed, a finished search is no reason to say 'optimal'."""
    refined = solution.model.provenance.actions == "chosen"
    return "best tried" if refined and solution.status == "optimal" else solution.status


def describe_status(model: Transformer) -> str:
    """Say what a table's word for a finished search means."""
    if model.provenance.actions == "chosen":
        return (
            f"'best tried' is the best of {describe_class(model)}. Other weights may do "
            "better, and another seed finds others."
        )
    return f"'optimal' is proved among {describe_class(model)}. Other weights may do better."


def describe_ball(ball: WassersteinBall, model: Transformer) -> str:
    """Say which moves a worst case is over, and what the ball's radius is in the user's units."""
    if ball.shift is not None:
        return (
            f"The shift is {describe_shift(ball, model)}: any offset, gain error or noise of that "
            "root mean square, on the raw inputs, with the targets fixed."
        )
    moves_targets = ground_cost(ball).moves_targets
    targets = f"label weight {ball.label_weight:g}" if moves_targets else "targets fixed"
    kind = f"Worst case: order {ball.order}, {targets}, {kind_of(ball).words}."
    if not (units := radius_in_units(model).inputs).any():
        return f"{kind} No input may move."
    if not 0 < ball.radius < math.inf:
        return kind
    moves = _some(_sizes(ball.radius * units, model), " or ")
    return f"{kind} The radius {ball.radius:g} can move every token of every sample by {moves}."


def describe_shift(ball: WassersteinBall, model: Transformer) -> str:
    """Write the sizes of a shift in the inputs' own units."""
    sizes = shift_sizes(ball, model)
    return _some(_sizes(np.where(sizes > 0, ball.radius, 0) * sizes, model), " and ") or "0"


def _sizes(sizes: Iterable[float], model: Transformer) -> list[str]:
    """Write ``0.5 in valve`` for each input whose size is not 0."""
    names = names_or_numbers(model.input_names, "x", setting_of(model).input_dim)
    return [f"{size:.3g} in {name}" for name, size in zip(names, sizes, strict=True) if size]


def _some(names: Sequence[str], joint: str = ", ") -> str:
    """Join the first few names."""
    return joint.join([*names[:_NAMES_SHOWN], *(["..."] if len(names) > _NAMES_SHOWN else [])])


def scored_targets(subject: Problem | Transformer) -> list[str]:
    """Return the names of the targets that have an RMSE."""
    names = names_or_numbers(subject.target_names, "y", setting_of(subject).target_dim)
    return [name for name, scored in zip(names, subject.scored, strict=False) if scored]


def describe_kind(model: Transformer) -> str:
    """Say whether training against a shift kept the Transformer, or only its linear path."""
    training = model.provenance.training
    usual = (
        "The model is linear."
        if is_linear(model)
        else "The model is a Transformer with a linear path."
    )
    return (training and training.note) or usual


def describe_intervals(model: Transformer, coverage: float) -> str:
    """Say what the prediction intervals of a calibrated model promise."""
    calibration = model.calibration
    assert calibration is not None
    count, shift = len(calibration.residuals), calibration.shift
    promise = (
        f"held {100 * coverage:.10g}% of the targets of {count:,} held-out windows: that is "
        "measured, not proved"
        if calibration.windows
        else f"hold each new target with probability {coverage:g} or more, if it comes from the "
        f"law of the {count:,} held-out samples"
    )
    if shift is None:
        return f"The intervals {promise}. They allow for no shift."
    sizes = _some(_sizes(shift, model), " and ")
    return f"The intervals {promise}. They are widened for readings that are off by up to {sizes}."


def describe_outcome(solution: Solution, ball: WassersteinBall) -> list[str]:
    """Say what is proved, and about which set of policies."""
    optimal, model = solution.status == "optimal", solution.model
    objective = f"worst-case risk at radius {ball.radius:g}" if ball.radius else "empirical risk"
    objective += "" if kind_of(ball).raw else ", against rounded targets,"
    status = f"Status {status_word(solution)} after {solution.seconds:.1f} s: "
    if model.provenance.actions == "chosen":  # a lower bound over one search's sets says little
        value = number(solution.value) if optimal else f"at most {format_bound(solution.value)}"
        status += (
            f"this model's {objective} is {value}. It is the best found in "
            f"{describe_class(model)}. Nothing is proved of other weights, and another seed "
            "finds others."
        )
    else:
        status += (
            f"among {describe_class(model)}, the least {objective} "
            f"{'is' if optimal else 'lies in'} "
            f"{bracket(solution.lower_bound, solution.value, optimal)}. Other weights may do "
            "better."
        )
    return [status, describe_ball(ball, model)] if ball.radius else [status]


def describe_distance_to_floor(floor: Floor | None, solution: Solution) -> list[str]:
    """Say how far a model's worst case is above the floor, if there is one."""
    if floor is None:
        return []
    value, ratio = floor_cells(floor, solution)
    times = f" This model's proved worst case is at most {ratio} times that." if ratio else ""
    return [f"Floor {value}.{times} {describe_floor_class(floor)}"]


def scores_table(scores: Scores) -> Cells:
    """Return one model's risk and RMSE, with a row for each dataset."""
    first = "risk in the box, rounded targets"
    columns = ["data", first, f"RMSE in the data's units{rmse_remark(scores)}"]
    cells = zip(scores.risk.items(), rmse_cells(scores), strict=True)
    return columns, [[name, number(risk), rmse] for (name, risk), rmse in cells]


def rmse_table(model: Transformer, scores: Scores, worst_cases: Sequence[WorstCase] = ()) -> Cells:
    """Return the RMSE of each target, on each dataset and then at worst under each shift."""
    rows = [[name, *map(digits, errors)] for name, errors in scores.rmse.items()]
    for worst in worst_cases:
        shift, (lower, upper) = describe_shift(worst.ball, model), worst_rmse(worst, model)
        rows.append([f"worst found, shifted by {shift}", *map(digits, lower)])
        rows.append(["  proved to be at most", *(digits(end, upper=True) for end in upper)])
    return ["RMSE", *scored_targets(model)], rows


def worst_case_table(centre: str, attacks: Sequence[WorstCase]) -> Cells:
    """Return the worst-case risk around the dataset named `centre`, with a row for each ball."""
    rows = [
        [
            f"{worst.ball.radius:g}",
            bracket(worst.lower, worst.upper, worst.status == "optimal"),
            "exact" if worst.status == "optimal" else worst.status,
            f"{len(np.unique(worst.origins[worst.distances > 0])):,}",
        ]
        for worst in attacks
    ]
    whose = "" if all(worst.quantized for worst in attacks) else "base model's "
    return ["radius", f"{whose}worst case around '{centre}'", "status", "samples moved"], rows


def rmse_cells(scores: Scores, shown: list[int] | None = None) -> list[str]:
    """Write the RMSE on each dataset: of the targets `shown`, or pooled if there are many."""
    shown = shown or targets_with_errors([scores])
    return [
        " / ".join(number(errors[target]) for target in shown)
        if len(errors) <= _ERRORS_SHOWN
        else number(math.hypot(*errors) / math.sqrt(len(errors)))
        for errors in scores.rmse.values()
    ]


def targets_with_errors(rows: list[Scores]) -> list[int]:
    """Return the targets that some row misses, or else all. A constant one has only zeros."""
    largest = np.max([errors for scores in rows for errors in scores.rmse.values()], axis=0)
    return np.flatnonzero(largest > 0).tolist() or list(range(len(largest)))


def rmse_remark(scores: Scores, shown: list[int] | None = None) -> str:
    """Return the words for a title that say how `rmse_cells` treats several targets."""
    count, shown = len(next(iter(scores.rmse.values()))), shown or targets_with_errors([scores])
    if len(shown) < count <= _ERRORS_SHOWN:
        return f" (target {shown[0] + 1}; the other's are 0)"
    return "" if count == 1 else " (per target)" if count <= _ERRORS_SHOWN else " (targets pooled)"
