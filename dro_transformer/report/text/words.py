"""Problems, balls and results in words, for the terminal and the page alike."""

import math

from dro_transformer._support import format_count
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report.text.certificate import format_bound
from dro_transformer.robust import WassersteinBall, ground_cost, kind_of, radius_in_units
from dro_transformer.robust.floor import Floor
from dro_transformer.studies import floor_ratio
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
