"""A comparison as tables and notes, for the terminal, the page and LaTeX.

A comparison under a shift opens with its answer, in the targets' units. That of a search over
policies opens with the risks in the box, which the search minimizes.
"""

import math
from dataclasses import dataclass

from dro_transformer.report.certificate import (
    certificate_cell,
    certificate_conditions,
    certificate_summary,
    estimated_interval,
)
from dro_transformer.report.text import (
    bracket,
    describe_ball,
    describe_floor_class,
    describe_shift,
    describe_status,
    digits,
    floor_cells,
    number,
    rmse_cells,
    rmse_remark,
    scored_targets,
    status_word,
    targets_with_errors,
)
from dro_transformer.robust import is_linear, kind_of
from dro_transformer.studies import Comparison, Interval, Repeats, Result, worst_rmse

_TARGETS_SHOWN = 6  # each has a table of its own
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
        comment = " ".join(["%", *self.title.split()])  # a name in it may hold a line break
        lines = [comment, begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def answer_tables(comparison: Comparison) -> list[TextTable]:
    """Return each target's RMSE: on validation and test data, and at worst under the shift."""
    sets = list(comparison.test_sets) or ["train"]
    columns = ["model", "validation\n" + ("worst case" if comparison.stated else "RMSE")]
    columns += [*(f"{name}\nRMSE" for name in sets), "worst case\nfound", "worst case\nproved"]

    def cells(row: Result, target: int) -> list[str]:
        judged = row.validation_rmse
        worst = worst_rmse(row.worst, row.model) if row.worst and row.model else None
        return [
            row.name + " *" * _fell_back(row),
            digits(judged[target]) if judged else "",
            *(digits(row.scores.rmse[name][target]) for name in sets),
            digits(worst[0][target]) if worst else "",
            digits(worst[1][target], upper=True) if worst else "",
        ]

    return [
        TextTable(
            f"answer-{target + 1}",
            f"Root mean squared error (RMSE) of {name}, in its own units",
            columns,
            [cells(row, target) for row in comparison.rows],
        )
        for target, name in enumerate(scored_targets(comparison.problem)[:_TARGETS_SHOWN])
    ]


def answer_notes(comparison: Comparison) -> list[str]:
    """Return what the reader needs to read the `answer_tables` rightly."""
    shift, model = comparison.shift, comparison.rows[0].model
    assert shift is not None
    assert model is not None
    centre = "test" if "test" in comparison.test_sets else "training"
    notes = [f"{describe_ball(shift, model)} Worst cases are of these {centre} samples."]
    if len(robust := comparison.results[1:]) > 1:
        sizes = "; ".join(f"{r.ball.radius:g} is {describe_shift(r.ball, model)}" for r in robust)
        notes.append(f"The robust Transformers are trained against these shifts: {sizes}.")
    if any(map(_fell_back, comparison.rows)):
        notes.append("* A linear model: the Transformer did not beat it on validation data.")
    if (count := len(scored_targets(model))) > _TARGETS_SHOWN:
        notes.append(f"These are {_TARGETS_SHOWN} of the {count} targets. The JSON has them all.")
    return notes


def recommendation(comparison: Comparison) -> list[str]:
    """Say which model to use and why, and then what error to expect of it."""
    if (best := comparison.recommended) is None or comparison.shift is None:
        return []
    measure = "proved worst case under the shift" if comparison.stated else "error"
    if best.solution and not _fell_back(best):
        rival = min((r for r in comparison.rows if not r.solution), key=comparison.validation_error)
        ratio = comparison.validation_error(best) / comparison.validation_error(rival)
        choice = (
            f"Use '{best.name}'. On validation data its {measure} is {ratio:.2f} times that of the "
            f"best baseline, '{rival.name}'."
        )
    else:
        kind = "the linear model" if best.solution else "the baseline"
        choice = (
            f"Use {kind} '{best.name}'. On validation data no Transformer has a clearly smaller "
            f"{measure}."
        )
    if "test" not in comparison.test_sets or best.certificate is None:
        return [choice]
    pooled = "All targets pooled, each in its own units. " * (len(best.scores.rmse["test"]) > 1)
    return [choice, pooled + certificate_summary(best.certificate)[0]]


def _fell_back(row: Result) -> bool:
    """Tell whether the training of a Transformer's row returned only its linear path."""
    return row.solution is not None and is_linear(row.solution.model)


def risk_table(comparison: Comparison) -> TextTable:
    """Return every row's risks in the box, and the Transformers' worst cases and floors."""
    rows = []
    for row in comparison.rows:
        cells = [""] * 5
        if (solution := row.solution) and (worst := row.empirical_worst):
            lower, upper = solution.own_lower_bound, solution.value
            cells = [
                bracket(worst.lower, worst.upper, worst.status == "optimal"),
                bracket(lower, upper, lower == upper),
                *floor_cells(row.floor, solution),
                status_word(solution),
            ]
        rows.append([_marked(row, comparison), *map(number, row.scores.risk.values()), *cells])
    first = comparison.rows[0]
    worst_cases = ["worst case:\nempirical", "worst case:\nthis model", "floor", "over\nfloor"]
    columns = ["model", *(f"{name}\nrisk" for name in first.scores.risk), *worst_cases, "status"]
    title = "Risks, in the units of the box, against targets rounded to the grid"
    remark = " (worst cases: not rounded)" * kind_of(first.ball).raw
    return TextTable("risks", title + remark, columns, rows)


def error_table(comparison: Comparison) -> TextTable:
    """Return every row's errors in the data's units, beside its certificate."""
    first = comparison.rows[0]
    assert first.certificate is not None
    shown = targets_with_errors([row.scores for row in comparison.rows])
    measured = "test" if first.certificate.measured_on == "holdout" else "train"
    rows = [
        [
            _marked(row, comparison),
            *rmse_cells(row.scores, shown),
            number(_mean_square(row.scores.rmse[measured])),
            certificate_cell(row.certificate) if row.certificate else "",
        ]
        for row in comparison.rows
    ]
    level = f"{100 * (1 - first.certificate.delta):.10g}%"
    claim = f"true MSE is at most\n({level} confidence)"
    if estimated_interval(first.certificate):
        claim = f"MSE, estimated\n({level} interval)"
    columns = ["model", *(f"{name}\nRMSE" for name in first.scores.rmse), f"{measured}\nMSE", claim]
    title = f"Unclipped errors in the data's units{rmse_remark(first.scores, shown)}"
    return TextTable("errors", title, columns, rows)


def repeats_table(repeats: Repeats) -> TextTable:
    """Return the mean risks over seeds, with intervals for robust minus empirical."""
    first, count = repeats.comparisons[0], len(repeats.seeds)
    names, record = list(first.results[0].scores.risk), repeats.to_dict()
    paired = names[1:] or names
    differences = [repeats.differences(name) for name in paired]
    rows = [
        [
            first.rows[row].name,
            *(number(means[f"{name}_risk"]) for name in names),
            *(_plus_minus(each[row]) if row else "" for each in differences),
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


def detail_tables(comparison: Comparison) -> list[TextTable]:
    """Return the risks in the box, and the errors with their certificates."""
    return [risk_table(comparison), error_table(comparison)]


def detail_notes(comparison: Comparison, brief: bool = False) -> list[str]:
    """Return what the reader needs to read the `detail_tables` rightly, and what they show."""
    first, results = comparison.rows[0], comparison.results
    assert first.model is not None
    assert first.certificate is not None
    conditions = [*certificate_conditions(first.certificate), *first.certificate.caveats]
    notes = [f"Certificate: {caveat}" for caveat in conditions if not brief]
    if comparison.chosen_radius is not None:
        notes.append("* The radius that validation chose, without the test data.")
    if comparison.shift is not None:
        return [
            "The worst-case risks are around the training data, each at its row's radius.",
            *notes,
        ]
    notes[:0] = [
        describe_status(first.model),
        describe_ball(results[-1].ball, first.model),
        *{describe_floor_class(row.floor) for row in results if row.floor},
    ]
    if "shifted" in comparison.test_sets and len(results) > 1:
        notes.append(_verdict(comparison))
    return notes


def _verdict(comparison: Comparison) -> str:
    """Say what the best robust model gains on the shifted test data, and pays on the clean."""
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


def _marked(row: Result, comparison: Comparison) -> str:
    """Return a row's name, with a star if validation chose its radius."""
    return row.name + " *" * bool(row.solution and row.ball.radius == comparison.chosen_radius)


def _mean_square(errors: tuple[float, ...]) -> float:
    return math.fsum(error * error for error in errors) / len(errors)


def _plus_minus(interval: Interval) -> str:
    """Write an interval as its mean and half its width."""
    return f"{interval.mean:+.4f} +- {interval.high - interval.mean:.4f}"
