"""One model's training, scores and worst cases, in words and as tables."""

import numpy as np

from dro_transformer.control import Solution
from dro_transformer.model import Transformer
from dro_transformer.report.text import words
from dro_transformer.report.text.certificate import format_bound
from dro_transformer.report.text.tables import rmse_cells, rmse_remark
from dro_transformer.robust import WassersteinBall, WorstCase, kind_of
from dro_transformer.robust.floor import Floor
from dro_transformer.studies import Scores

Cells = tuple[list[str], list[list[str]]]  # the columns and the rows


def describe_outcome(solution: Solution, ball: WassersteinBall) -> list[str]:
    """Say what is proved, and about which set of policies."""
    optimal, model = solution.status == "optimal", solution.model
    objective = f"worst-case risk at radius {ball.radius:g}" if ball.radius else "empirical risk"
    objective += "" if kind_of(ball).raw else ", against rounded targets,"
    status = f"Status {words.status_word(solution)} after {solution.seconds:.1f} s: "
    if model.provenance.actions == "chosen":  # a lower bound over one search's sets says little
        value = (
            words.number(solution.value) if optimal else f"at most {format_bound(solution.value)}"
        )
        status += (
            f"this model's {objective} is {value}. It is the best found in "
            f"{words.describe_class(model)}. Nothing is proved of other weights, and another seed "
            "finds others."
        )
    else:
        status += (
            f"among {words.describe_class(model)}, the least {objective} "
            f"{'is' if optimal else 'lies in'} "
            f"{words.bracket(solution.lower_bound, solution.value, optimal)}. Other weights may do "
            "better."
        )
    return [status, describe_adversary(solution.model, ball)] if ball.radius else [status]


def describe_distance_to_floor(floor: Floor | None, solution: Solution) -> list[str]:
    if floor is None:
        return []
    value, ratio = words.floor_cells(floor, solution)
    times = f" This model's proved worst case is at most {ratio} times that." if ratio else ""
    return [f"Floor {value}.{times} {words.describe_floor_class(floor)}"]


def describe_adversary(model: Transformer, ball: WassersteinBall) -> str:
    return f"Worst case: {words.describe_ball(ball)}. {words.describe_units(model)}"


def scores_table(scores: Scores) -> Cells:
    first = "risk in the box, rounded targets"
    columns = ["data", first, f"RMSE in the data's units{rmse_remark(scores)}"]
    cells = zip(scores.risk.items(), rmse_cells(scores), strict=True)
    return columns, [[name, words.number(risk), rmse] for (name, risk), rmse in cells]


def worst_case_table(centre: str, attacks: list[tuple[WassersteinBall, WorstCase]]) -> Cells:
    rows = [
        [
            f"{ball.radius:g}",
            words.bracket(worst.lower, worst.upper, worst.status == "optimal"),
            "exact" if worst.status == "optimal" else worst.status,
            f"{len(np.unique(worst.origins[worst.distances > 0])):,}",
        ]
        for ball, worst in attacks
    ]
    whose = "" if all(worst.quantized for _, worst in attacks) else "base model's "
    return ["radius", f"{whose}worst case around '{centre}'", "status", "samples moved"], rows
