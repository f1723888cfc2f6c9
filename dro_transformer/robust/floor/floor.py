"""A lower bound on the worst-case risk of every model, and the law that proves it.

For a law ``P`` in the ball and any function ``g`` of a class, the worst case of ``g`` is at least
its risk on ``P``, and so at least the least risk of the class on ``P``.
"""

import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import (
    Budget,
    Floats,
    InputError,
    Ints,
    Seed,
    generator,
    instance_of,
    one_blas_thread,
    one_of,
    real_number,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset
from dro_transformer.measures import Law
from dro_transformer.model import Setting, setting_of
from dro_transformer.robust.ball import WassersteinBall, budget_of, ground_cost, kind_of
from dro_transformer.robust.floor.columns import FlatSamples, generate_columns, moved_inputs
from dro_transformer.robust.floor.functions import FUNCTIONS, FunctionClass, Functions

PART_SAMPLES = 256  # only samples of one part are merged
_FIRST_ROUNDS, _LEAST_ROUNDS = 40, 8  # of column generation, in the first part and in any other
_SLACK = 1e-12  # of the budget, for the rounding of sums
TIME_SHARE = 0.2

# For each dataset, its floors and the seconds after which each was cut short: inf if it was not.
_remembered: WeakKeyDictionary[Dataset, dict[object, tuple["Floor", float]]] = WeakKeyDictionary()

Moves = tuple[Ints, Floats, Floats, Floats]  # sources, masses, and inputs and targets in the box


@dataclass(frozen=True, eq=False, kw_only=True)
class Floor:
    """No function of a class has a worst-case risk over `ball` below `value`.

    It is a lower bound only: no function need reach it. It is about the ball around the training
    data, and says nothing of the risk on new samples.

    Attributes
    ----------
    value : float
        The risk of `predictions` on `law`, in the units of the box, like every risk.
    functions : {"all", "transformers"}
        The class. `description` says in words what it holds.
    description : str
    law : Dataset
        A law in the ball, in the user's units, on which no function of the class does better.
    predictions : ndarray, shape of ``law.y``
        The best function's outputs on that law, where they are scored.
    sources : ndarray, shape (len(law),)
        The training sample that each atom's mass came from.
    ball : WassersteinBall
    price : float
        About how fast the value grows with ``radius ** order``. It is a guide, and not proved.
    """

    value: float
    functions: Functions
    description: str
    ball: WassersteinBall
    price: float
    law: Dataset = field(repr=False)
    predictions: Floats = field(repr=False)
    sources: Ints = field(repr=False)


def robust_floor(
    problem: Problem,
    ball: WassersteinBall,
    *,
    functions: Functions = "all",
    effort: float = 1.0,
    time_limit: float | None = None,
    rng: Seed = 0,
) -> Floor:
    """Return a value below which no model's worst-case risk lies, with the law that proves it.

    The adversary brings samples with different targets to one input, where any model must give
    them one output. The value is computed from that law alone, so it holds wherever the search for
    the law stops.

    Parameters
    ----------
    problem : Problem
        Gives the data, the grid, the masks and the symmetries. Its actions and depth play no part.
        Tokens must be matched by position and have equal masses, as they do by default.
    ball : WassersteinBall
        With the support ``"sequences"`` or ``"continuous"``.
    functions : {"all", "transformers"}
        ``"all"``: every function of the input, of any architecture. ``"transformers"`` gives a
        higher floor, under fewer functions: those that round inputs and outputs to the problem's
        grid, and commute with permutations of the tokens or are causal if its layers are. They
        include its quantized Transformers of any weights, depth, width and heads, but not their
        base models.
    effort : float
        Scales the number of rounds. Samples are merged within random parts of 256, so the time
        grows in proportion to their number.
    time_limit : float, optional
        Seconds after which no new round starts.
    rng : int or Generator

    Returns
    -------
    Floor

    Examples
    --------
    Two samples move to the point halfway, where one output must serve the targets -1 and 1.

    >>> import dro_transformer as dt
    >>> data = dt.Dataset(x=[[[-0.1]], [[0.1]]], y=[[[-1.0]], [[1.0]]])
    >>> problem = dt.Problem(data, dt.ActionSet.sample(1, dim=1))
    >>> floor = dt.robust_floor(problem, dt.WassersteinBall(0.1, label_weight=float("inf")))
    >>> round(floor.value, 6), floor.description
    (1.0, 'every function of the input')
    """
    problem = instance_of(problem, "problem", Problem)
    ball = instance_of(ball, "ball", WassersteinBall)
    functions = one_of(functions, "functions", FUNCTIONS)
    effort, random = real_number(effort, "effort", positive=True), generator(rng)
    budget = Budget(time_limit=time_limit)
    if obstacle := _obstacle(problem, ball):
        raise InputError(obstacle)
    setting, centre = setting_of(problem), problem.data
    members = FunctionClass.named(functions, setting)
    if not kind_of(ball).raw:
        rounded = _in_box(setting, ball, centre)
        x, y = setting.inputs.from_box(rounded.x), setting.targets.from_box(rounded.y)
        centre = Dataset(x, y, centre.weights)
    with one_blas_thread():
        moves, multiplier = _find_moves(setting, ball, members, centre, effort, random, budget)
    law, sources = _feasible_law(setting, ball, centre, moves, problem.data)
    atoms = _in_box(setting, ball, law)
    masses = np.outer(law.weights, setting.loss.masses)
    outputs = members.best_outputs(atoms.x, atoms.y, masses, setting.grid)
    return Floor(
        value=float(law.weights @ setting.loss(outputs, atoms.y)),
        functions=functions,
        description=members.description,
        ball=ball,
        price=float(multiplier),
        law=law,
        predictions=setting.targets.from_box(outputs),
        sources=sources,
    )


def transformer_floor(
    problem: Problem, ball: WassersteinBall, budget: Budget, of_rest: float = 1.0
) -> Floor | None:
    """Return the floor under a problem's quantized models, if the ball has a radius and a floor.

    It takes at most `TIME_SHARE` of the budget's time limit, and `of_rest` of the time that is
    left. It is remembered for the same data, setting and ball, unless a later call has more time.
    """
    if not has_floor(problem, ball):
        return None
    setting, known = setting_of(problem), _remembered.setdefault(problem.data, {})
    grid, inputs, targets = setting.grid, setting.inputs, setting.targets
    arrays = grid.low, grid.high, grid.levels, inputs.low, inputs.high, targets.low, targets.high
    masks = setting.scored, setting.movable, setting.loss.masses
    key = ball, FunctionClass.named("transformers", setting), *(a.tobytes() for a in arrays + masks)
    step = budget.share(of_rest, seconds=TIME_SHARE * (budget.time_limit or 0.0))
    floor, seconds = known.get(key, (None, 0.0))
    if step.seconds_left > 2 * seconds:
        floor = robust_floor(problem, ball, functions="transformers", time_limit=step.time_limit)
        known[key] = floor, step.seconds if step.seconds_left <= 0.2 * step.seconds else math.inf
    return floor


def has_floor(problem: Problem, ball: WassersteinBall) -> bool:
    """Tell whether the ball has a radius, and `robust_floor` covers it and the problem."""
    return ball.radius > 0 and not _obstacle(problem, ball)


def _obstacle(problem: Problem, ball: WassersteinBall) -> str | None:
    """Return the reason why no floor can be given, or None."""
    setting = setting_of(problem)
    if ball.shift is not None:
        return "A floor needs a ball in the box, and that of a shift is not. Give a radius."
    if ball.support not in ("sequences", "continuous"):
        return "A floor needs a ball with support='sequences' or support='continuous'."
    if setting.linear is not None:
        return "A floor does not cover a problem with a linear path. Leave out linear=."
    if not setting.matched:
        return "A floor needs tokens matched by position. Leave position_weight= at its default."
    if not setting.equal_masses:
        return "A floor needs tokens of equal mass. Give resolution= a multiple of their number."
    return None if setting.loss.quadratic else "A floor needs a loss that is a sum of squares."


def _find_moves(
    setting: Setting,
    ball: WassersteinBall,
    members: FunctionClass,
    centre: Dataset,
    effort: float,
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[list[Moves], float]:
    """Find moves within random parts of the samples. Return them, and the mean dual multiplier.

    The first part is solved in full, and gives the others a warm start. The parts
    share the transport budget by their mass. If time will not last for all, fewer share it.
    """
    rows, left = rng.permutation(np.flatnonzero(centre.weights)), budget_of(ball)
    parts = np.array_split(rows, math.ceil(len(rows) / PART_SAMPLES))
    masses = np.array([centre.weights[part].sum() for part in parts])
    later_rounds = min(
        max(2 * _FIRST_ROUNDS // max(len(parts) - 1, 1), _LEAST_ROUNDS), _FIRST_ROUNDS
    )
    unit, moves, multipliers = setting.diameter**ball.order, [], []
    first, pace = None, 0.0  # the seconds that the last warm start took
    for done, part in enumerate(parts):
        if left <= 0 or budget.seconds_left <= 0:
            break
        expected = math.ceil(min(budget.seconds_left / pace, len(parts))) if pace else len(parts)
        max_cost = left / masses[done : done + max(expected, 1)].sum()
        step = budget.share(1 / min(len(parts) - done, 3))
        samples = _in_box(setting, ball, centre[part])
        flat = FlatSamples(setting, ball, members, samples)
        rounds = later_rounds if done else _FIRST_ROUNDS
        found = generate_columns(
            flat, samples.weights, max_cost / unit, rounds, effort, rng, step, first
        )
        left = left - max_cost * masses[done]
        first = first or found
        pace = step.seconds * bool(done)
        multipliers.append(found.multipliers.budget * setting.diameter**2 / unit)
        columns, used = found.columns, np.nonzero(found.columns.shares)
        views, inputs = columns.views[used], moved_inputs(flat, columns, columns.views)[used]
        moved = masses[done] * found.masses[used[0]] * columns.shares[used]
        x, y = flat.sequences(views, inputs, columns.targets[used])
        moves.append((part[flat.owner[views]], moved, x, y))
    return moves, sum(multipliers) / max(len(multipliers), 1)


def _feasible_law(
    setting: Setting, ball: WassersteinBall, centre: Dataset, moves: list[Moves], names: Dataset
) -> tuple[Dataset, Ints]:
    """Return the law that the moves make, and each atom's source.

    Nothing about the moves is trusted. They are measured as the user would read them, and scaled
    down until no sample gives more than it has and the budget is kept.
    """
    samples, cost = np.arange(len(centre)), ground_cost(ball)
    sources, masses, x, y = samples[:0], np.empty(0), centre.x[:0], centre.y[:0]
    if sum(len(move[0]) for move in moves):
        sources, masses, x, y = map(np.concatenate, zip(*moves, strict=True))
        if not kind_of(ball).raw:
            x, y = setting.grid.quantize(x), setting.grid.quantize(y)
        free = np.outer(setting.loss.masses > 0, setting.scored[: setting.target_dim])
        x = np.where(
            setting.movable[: setting.input_dim], setting.inputs.from_box(x), centre.x[sources]
        )
        y = np.where(free & cost.moves_targets, setting.targets.from_box(y), centre.y[sources])
        there, here = _in_box(setting, ball, Dataset(x, y)), _in_box(setting, ball, centre[sources])
        costs = cost(setting.metric.squared(there.x, here.x), setting.loss(there.y, here.y))
        given = np.bincount(sources, masses, len(centre))[sources]
        masses = masses * (centre.weights[sources] / np.maximum(given, centre.weights[sources]))
        if (spent := masses @ costs) > (max_cost := budget_of(ball) * (1 - _SLACK)):
            masses *= max_cost / spent
    weights = np.concatenate([centre.weights - np.bincount(sources, masses, len(centre)), masses])
    kept = weights > 0
    x, y = np.concatenate([centre.x, x])[kept], np.concatenate([centre.y, y])[kept]
    law = setting.shaped_like(names, x, y, weights[kept])
    return law, np.concatenate([samples, sources])[kept]


def _in_box(setting: Setting, ball: WassersteinBall, data: Dataset) -> Law:
    """Return samples in the box, rounded if the ball is around rounded data."""
    return kind_of(ball).centred(setting.to_box(data), setting)
