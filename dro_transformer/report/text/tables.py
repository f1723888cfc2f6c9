"""A comparison as tables of text, for the terminal, the page and LaTeX."""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer.report.text.certificate import certificate_cell, certificate_conditions
from dro_transformer.report.text.words import (
    bracket,
    describe_ball,
    describe_floor_class,
    describe_status,
    describe_units,
    floor_cells,
    number,
    status_word,
)
from dro_transformer.robust import kind_of
from dro_transformer.studies import Comparison, Interval, Repeats, Scores, worst_case_brackets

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
