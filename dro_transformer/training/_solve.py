"""Training to a proved optimum."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from dro_transformer._checks import instance_of
from dro_transformer._errors import warn
from dro_transformer._files import PathLike
from dro_transformer._progress import ProgressCallback
from dro_transformer.control._checkpoint import Checkpoint
from dro_transformer.control._cluster import connect
from dro_transformer.control._problem import Problem
from dro_transformer.control._run import DEFAULT_MEMORY, Run
from dro_transformer.control._search import search
from dro_transformer.control._solution import Interrupted, Outcome, Solution, make_solution
from dro_transformer.data._dataset import Dataset
from dro_transformer.robust._ball import WassersteinBall
from dro_transformer.robust._minimax import minimax


def solve(
    problem: Problem,
    ball: WassersteinBall | None = None,
    *,
    time_limit: float | None = None,
    gap: float = 0.0,
    start: Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int = DEFAULT_MEMORY,
    device: str | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Find the policy of least empirical risk or, given a ball, of least worst-case risk.

    The cost grows with the number of policies, which is exponential in the depth. `estimate` says
    how long a search will take.

    Parameters
    ----------
    problem : Problem
    ball : WassersteinBall, optional
    time_limit : float, optional
        Seconds after which the best model so far is returned, with true bounds. ``math.inf`` runs
        to the end. The default stops, with a warning, after a fixed amount of work (a few minutes
        on two cores), so that the result does not depend on the clock.
    gap : float
        Stop once ``value - lower_bound`` is at most this.
    start : sequence of int, optional
        A policy to try first.
    threads : int, optional
        By default, one per core.
    memory_limit : int
        Bytes for the search's states and caches. An optimal result does not depend on it.
    device : str, optional
        Search with torch on this device, such as ``"cuda"``, instead of the compiled kernels.
    client : distributed.Client or str, optional
        Split the search over a Dask cluster, given as a client or a scheduler's address.
    checkpoint : path, optional
        Save the run's state to this file every few seconds, and resume from it if it exists.
    progress : callable, optional
        Called now and then with a `Progress`.

    Raises
    ------
    Interrupted
        On Ctrl-C. It is a `KeyboardInterrupt` whose ``solution`` is the best model so far.
    """
    instance_of(problem, "problem", Problem)
    if ball is not None:
        instance_of(ball, "ball", WassersteinBall)
    hints = () if start is None else (problem.model(start).provenance.policy,)
    run = Run(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        progress=progress,
    )
    with nullcontext() if client is None else connect(client) as run.client:
        if checkpoint is not None:
            run.checkpoint = Checkpoint(checkpoint, problem, *_identity(ball))
        if ball is None:
            return finish(problem, None, search(problem, [problem._law], run, hints=hints), run)
        outcome, attacked = minimax(problem, ball, run, hints=hints)
    return finish(problem, ball, outcome, run, attacked)


def finish(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, run: Run, attacked: int = 0
) -> Solution:
    """Turn an outcome into a solution. Raise if Ctrl-C ended the run, and warn if its work did."""
    solution = solution_for(problem, ball, outcome, run.seconds, attacked)
    if solution.status == "interrupted":
        raise Interrupted(solution)
    if solution.status == "work_limit":
        warn(
            "Training stopped at the default amount of work, with the optimum between "
            f"{solution.lower_bound:.6g} and {solution.value:.6g}. Give a time limit to go "
            "further; an infinite one runs to the end."
        )
    return solution


def solution_for(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, seconds: float, attacked: int
) -> Solution:
    """Return an outcome's solution, whose model records the ball and any scenarios that it saw."""
    if ball is None:
        return make_solution(problem, outcome, seconds, attacked)
    solution = make_solution(problem, outcome, seconds, attacked, **ball._record)
    return replace(solution, model=solution.model._having_seen(ball._seen))


def _identity(ball: WassersteinBall | None) -> list[Any]:
    """Return what tells one ball's checkpoint from another's."""
    if ball is None:
        return []
    support = ball.support
    return [ball._record, *((support.x, support.y) if isinstance(support, Dataset) else ())]
