"""Robust training along a range of radii."""

from collections.abc import Iterable, Sequence
from typing import Any

from dro_transformer._support import DEFAULT_MEMORY, Options, ProgressCallback, instance_of
from dro_transformer.control import Problem, Solution, keeping
from dro_transformer.robust import (
    Attacks,
    WassersteinBall,
    checked_balls,
    finish,
    minimax,
    shape_of,
)
from dro_transformer.search import Run


def radius_path(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    *,
    time_limit: float | None = None,
    gap: float = 0.0,
    start: Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int = DEFAULT_MEMORY,
    device: str | None = None,
    client: Any = None,
    progress: ProgressCallback | None = None,
) -> list[Solution]:
    """Return what `solve` would for each ball, in their order.

    An attack on a policy gives laws for every radius, so balls that differ only in radius reuse
    each other's attacks. `Solution.attacked` counts only the policies that were new to that ball.
    The options are those of `solve`, and the time limit applies to each ball.

    Returns
    -------
    list of Solution

    Raises
    ------
    Interrupted
        On Ctrl-C. Its ``solution`` is the best model so far for the ball that was in progress.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> low, high = dt.radius_path(problem, [dt.WassersteinBall(r) for r in (0.0, 0.1)])
    >>> low.value < high.value
    True
    """
    options = Options(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        progress=progress,
    )
    return path_with(problem, balls, options, start)


def path_with(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    options: Options,
    start: Sequence[int] | None = None,
) -> list[Solution]:
    problem, balls = instance_of(problem, "problem", Problem), checked_balls(balls)
    hints = [] if start is None else [problem.model(start).provenance.policy]
    shapes = {shape_of(ball): ball for ball in balls}
    attacks = {shape: Attacks(problem, ball) for shape, ball in shapes.items()}
    solutions: list[Solution] = []
    with keeping(solutions), options.connected() as connected:
        for ball in balls:
            run = Run(connected.stage(1 / (len(balls) - len(solutions))))
            previous = [solution.policy for solution in solutions[-1:]]
            outcome, attacked = minimax(
                problem, ball, run, hints + previous, attacks[shape_of(ball)]
            )
            solutions.append(finish(problem, ball, outcome, run, attacked))
    return solutions
