"""Problems, models and comparisons as sentences and tables, for the terminal and the page."""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import format_count
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report.certificate import (
    certificate_cell,
    certificate_conditions,
    format_bound,
)
from dro_transformer.robust import WassersteinBall, WorstCase, ground_cost, kind_of, radius_in_units
from dro_transformer.robust.floor import Floor
from dro_transformer.studies import (
    Comparison,
    Interval,
    Repeats,
    Scores,
    floor_ratio,
    worst_case_brackets,
)
from dro_transformer.tables import names_or_numbers

_ORIGINS = {"fixed": "fixed in advance", "chosen": "proposed from the data", "unknown": "given"}
_NAMES_SHOWN = 6


def number(value: float) -> str:
    value = float(f"{value:.12g}")  # so that two sums of the same terms print alike
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 10 else f"{value:.4g}"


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
    return (
        "No weights, depth or width bring the worst case below the floor: it holds for "
        f"{floor.description}."
    )


def counted(count: int, noun: str) -> str:
    return f"{format_count(count)} {noun}{'' if count == 1 else 's'}"


def describe_data(data: Dataset) -> str:
    inputs = _some(names_or_numbers(data.input_names, "x", data.x.shape[2]))
    targets = _some(names_or_numbers(data.target_names, "y", data.y.shape[2]))
    samples = counted(len(data), "window" if data.windows else "sample")
    return f"{samples} of {counted(data.x.shape[1], 'token')}, ({inputs}) -> ({targets})"


def describe_problem(name: str, problem: Problem, test_sets: dict[str, Dataset]) -> str:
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


def describe_ball(ball: WassersteinBall) -> str:
    targets = (
        f"label weight {ball.label_weight:g}"
        if ground_cost(ball).moves_targets
        else "targets fixed"
    )
    return f"order {ball.order}, {targets}, {kind_of(ball).words}"


def describe_units(model: Transformer) -> str:
    """Say what a radius is in the user's units."""
    units = radius_in_units(model).inputs
    names = names_or_numbers(model.input_names, "x", len(units))
    moves = [f"{0.1 * unit:.3g} in {name}" for name, unit in zip(names, units, strict=True) if unit]
    if not moves:
        return "No input may move."
    return f"A radius of 0.1 can move every token of every sample by {_some(moves, ' or ')}."


def _some(names: tuple[str, ...] | list[str], joint: str = ", ") -> str:
    return joint.join([*names[:_NAMES_SHOWN], *(["..."] if len(names) > _NAMES_SHOWN else [])])


_ERRORS_SHOWN = 2  # coordinates; the errors of more are pooled
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}


@dataclass(frozen=True)
class TextTable:
    """A table whose `name` is that of its files. A column's title may take two lines."""

    name: str
    title: str
    columns: list[str]
    rows: list[list[str]]

    def to_latex(self) -> str:
        """Return a ``tabular`` for the booktabs package."""
        escapes = str.maketrans(_LATEX)
        head, *body = (
            " & ".join(cell.translate(escapes) for cell in row) + r" \\"
            for row in (self.columns, *self.rows)
        )
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}"
        lines = [f"% {self.title}", begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def risk_table(comparison: Comparison) -> TextTable:
    names = list(comparison.results[0].scores.risk)
    rows = []
    for result, brackets in zip(comparison.results, worst_case_brackets(comparison), strict=True):
        rows.append(
            [
                _row_name(result.ball.radius, comparison.chosen_radius),
                *map(number, result.scores.risk.values()),
                *(bracket(*ends) for ends in brackets),
                *floor_cells(result.floor, result.solution),
                status_word(result.solution),
            ]
        )
    for name, scores in comparison.baselines.items():
        rows.append([name, *map(number, scores.risk.values()), *[""] * 5])
    worst_cases = ["worst case:\nempirical", "worst case:\nthis model", "floor", "over\nfloor"]
    columns = ["model", *(f"{name}\nrisk" for name in names), *worst_cases, "status"]
    raw = kind_of(comparison.results[0].ball).raw
    title = "Risks, in the units of the box, against targets rounded to the grid"
    return TextTable("risks", title + " (worst cases: not rounded)" * raw, columns, rows)


def error_table(comparison: Comparison) -> TextTable:
    scores = [*(result.scores for result in comparison.results), *comparison.baselines.values()]
    shown = _with_errors(scores)
    measured = "test" if comparison.results[0].certificate.measured_on == "holdout" else "train"
    rows = [
        [
            _row_name(result.ball.radius, comparison.chosen_radius),
            *rmse_cells(result.scores, shown),
            _mse(result.scores, measured),
            certificate_cell(result.certificate),
        ]
        for result in comparison.results
    ]
    rows += [
        [name, *rmse_cells(scores, shown), _mse(scores, measured), ""]
        for name, scores in comparison.baselines.items()
    ]
    first = comparison.results[0]
    columns = [
        "model",
        *(f"{name}\nRMSE" for name in first.scores.rmse),
        f"{measured}\nMSE",
        f"true MSE is at most\n({100 * (1 - first.certificate.delta):.10g}% confidence)",
    ]
    remark = rmse_remark(first.scores, shown)
    title = f"Unclipped errors in the data's units{remark}, and the certificate"
    return TextTable("errors", title, columns, rows)


def repeats_table(repeats: Repeats) -> TextTable:
    first, count = repeats.comparisons[0], len(repeats.seeds)
    names, record = list(first.results[0].scores.risk), repeats.to_dict()
    paired = names[1:] or names
    differences = [repeats.differences(name) for name in paired]
    rows = [
        [
            _row_name(means["radius"], None),
            *(number(means[f"{name}_risk"]) for name in names),
            *(_interval(each[row]) if row else "" for each in differences),
            f"{means['optimal']}/{count}",
        ]
        for row, means in enumerate(record["means"])
    ]
    for means in record["baselines"]:
        risks = (number(means[f"{name}_risk"]) for name in names)
        rows.append([means["name"], *risks, *[""] * (len(paired) + 1)])
    columns = ["model", *(f"{name}\nrisk" for name in names)]
    columns += [*(f"{name}: robust\nminus empirical" for name in paired), "search\nfinished"]
    title = f"Means over {count} repeats, with paired {repeats.confidence:.0%} intervals"
    return TextTable("repeats", title, columns, rows)


def comparison_tables(comparison: Comparison, repeats: Repeats | None) -> list[TextTable]:
    tables = [risk_table(comparison), error_table(comparison)]
    return tables if repeats is None else [*tables, repeats_table(repeats)]


def comparison_notes(
    comparison: Comparison, repeats: Repeats | None, brief: bool = False
) -> list[str]:
    """Return what the reader needs to read the tables rightly, and what they show."""
    first = comparison.results[0]
    model = first.solution.model
    conditions = [*certificate_conditions(first.certificate), *first.certificate.caveats]
    notes = [
        describe_status(model),
        f"Worst case: {describe_ball(first.ball)}. {describe_units(model)}",
        *{describe_floor_class(result.floor) for result in comparison.results if result.floor},
        *(f"Certificate: {caveat}" for caveat in conditions if not brief),
    ]
    if comparison.chosen_radius is not None:
        notes.append("* The radius that validation chose, without the test data.")
    if repeats is not None:
        notes.append(f"The tables of one run are those of seed {repeats.seeds[0]}.")
    elif "shifted" in comparison.test_sets and len(comparison.results) > 1:
        notes.append(_verdict(comparison))
    return notes


def rmse_cells(scores: Scores, shown: list[int] | None = None) -> list[str]:
    shown = shown or _with_errors([scores])
    return [
        " / ".join(number(errors[target]) for target in shown)
        if len(errors) <= _ERRORS_SHOWN
        else number(math.hypot(*errors) / math.sqrt(len(errors)))
        for errors in scores.rmse.values()
    ]


def _with_errors(rows: list[Scores]) -> list[int]:
    """Return the targets that some row misses, or else all. A constant one has only zeros."""
    largest = np.max([errors for scores in rows for errors in scores.rmse.values()], axis=0)
    return np.flatnonzero(largest > 0).tolist() or list(range(len(largest)))


def rmse_remark(scores: Scores, shown: list[int] | None = None) -> str:
    count, shown = len(next(iter(scores.rmse.values()))), shown or _with_errors([scores])
    if len(shown) < count <= _ERRORS_SHOWN:
        return f" (target {shown[0] + 1}; the other's are 0)"
    return "" if count == 1 else " (per target)" if count <= _ERRORS_SHOWN else " (targets pooled)"


def _verdict(comparison: Comparison) -> str:
    empirical, *robust = comparison.results
    best = min(robust, key=lambda result: result.scores.risk["shifted"])
    before, after = empirical.scores.risk, best.scores.risk
    if after["shifted"] >= before["shifted"]:
        return "Under this shift, no robust model beats the empirical one."
    changes = (
        f"the {name} risk from {number(before[name])} to {number(after[name])}"
        for name in ("shifted", "test")
        if name in before
    )
    return (
        f"In hindsight the best radius is {best.ball.radius:g}: it takes {', and '.join(changes)}."
    )


def _row_name(radius: float, chosen: float | None) -> str:
    return (f"radius {radius:g}" if radius else "empirical") + (" *" if radius == chosen else "")


def _mse(scores: Scores, name: str) -> str:
    return number(sum(error * error for error in scores.rmse[name]) / len(scores.rmse[name]))


def _interval(interval: Interval) -> str:
    return f"{interval.mean:+.4f} +- {interval.high - interval.mean:.4f}"


Cells = tuple[list[str], list[list[str]]]  # the columns and the rows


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
    return [status, describe_adversary(solution.model, ball)] if ball.radius else [status]


def describe_distance_to_floor(floor: Floor | None, solution: Solution) -> list[str]:
    if floor is None:
        return []
    value, ratio = floor_cells(floor, solution)
    times = f" This model's proved worst case is at most {ratio} times that." if ratio else ""
    return [f"Floor {value}.{times} {describe_floor_class(floor)}"]


def describe_adversary(model: Transformer, ball: WassersteinBall) -> str:
    return f"Worst case: {describe_ball(ball)}. {describe_units(model)}"


def scores_table(scores: Scores) -> Cells:
    first = "risk in the box, rounded targets"
    columns = ["data", first, f"RMSE in the data's units{rmse_remark(scores)}"]
    cells = zip(scores.risk.items(), rmse_cells(scores), strict=True)
    return columns, [[name, number(risk), rmse] for (name, risk), rmse in cells]


def worst_case_table(centre: str, attacks: list[tuple[WassersteinBall, WorstCase]]) -> Cells:
    rows = [
        [
            f"{ball.radius:g}",
            bracket(worst.lower, worst.upper, worst.status == "optimal"),
            "exact" if worst.status == "optimal" else worst.status,
            f"{len(np.unique(worst.origins[worst.distances > 0])):,}",
        ]
        for ball, worst in attacks
    ]
    whose = "" if all(worst.quantized for _, worst in attacks) else "base model's "
    return ["radius", f"{whose}worst case around '{centre}'", "status", "samples moved"], rows
