"""From the outcome of a search, with or without a ball, to a solution."""

from dataclasses import replace
from functools import partial

from dro_transformer._support import seen_by, warn
from dro_transformer.control import Interrupted, Outcome, Problem, Solution, make_solution
from dro_transformer.model import having_seen
from dro_transformer.robust.ball import WassersteinBall, ball_record
from dro_transformer.search import Run


def finish(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, run: Run, attacked: int = 0
) -> Solution:
    """Turn an outcome into a solution. Raise if Ctrl-C ended the run, and warn if its work did."""
    make = partial(solution_for, problem, ball, outcome, run.seconds, attacked)
    try:
        solution = make()
    except KeyboardInterrupt:  # on much data this takes a while, and the search must not be lost
        raise Interrupted(make()) from None
    if solution.status == "interrupted":
        raise Interrupted(solution)
    if solution.status == "work_limit":
        warn(
            "Training stopped at the default amount of work, with the optimum between "
            f"{solution.lower_bound:.6g} and {solution.value:.6g} over its sets of actions. Give a "
            "time limit to go further; an infinite one runs to the end."
        )
    return solution


def solution_for(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, seconds: float, attacked: int
) -> Solution:
    """Return an outcome's solution, whose model records the ball and any scenarios that it saw."""
    if ball is None:
        return make_solution(problem, outcome, seconds, attacked)
    solution = make_solution(problem, outcome, seconds, attacked, **ball_record(ball))
    return replace(solution, model=having_seen(solution.model, seen_by(ball)))
