"""Training to a proved optimum."""

from collections.abc import Sequence
from typing import Any

from dro_transformer._support import (
    DEFAULT_MEMORY,
    Options,
    PathLike,
    ProgressCallback,
    instance_of,
)
from dro_transformer.control import Problem, Solution, empirical_law
from dro_transformer.data import Dataset
from dro_transformer.robust import WassersteinBall, ball_record, finish, minimax
from dro_transformer.search import Checkpoint, Run, search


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
        ``"numpy"`` searches in plain NumPy, which is slower but compiles nothing.
    client : distributed.Client or str, optional
        Split the search over a Dask cluster, given as a client or a scheduler's address.
    checkpoint : path, optional
        Save the run's state to this file every few seconds, and resume from it if it exists.
    progress : callable, optional
        Called now and then with a `Progress`.

    Returns
    -------
    Solution

    Raises
    ------
    Interrupted
        On Ctrl-C. It is a `KeyboardInterrupt` whose ``solution`` is the best model so far.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> solution = dt.solve(problem, dt.WassersteinBall(0.1))
    >>> solution.status, solution.gap
    ('optimal', 0.0)
    """
    options = Options(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        checkpoint=checkpoint,
        progress=progress,
    )
    return solve_with(problem, ball, options, start)


def solve_with(
    problem: Problem,
    ball: WassersteinBall | None,
    options: Options,
    start: Sequence[int] | None = None,
) -> Solution:
    instance_of(problem, "problem", Problem)
    if ball is not None:
        instance_of(ball, "ball", WassersteinBall)
    hints = () if start is None else (problem.model(start).provenance.policy,)
    with options.connected() as connected:
        run = Run(connected)
        if options.checkpoint is not None:
            run.checkpoint = Checkpoint(options.checkpoint, problem, *_identity(ball))
        if ball is None:
            return finish(
                problem, None, search(problem, [empirical_law(problem)], run, hints=hints), run
            )
        outcome, attacked = minimax(problem, ball, run, hints=hints)
    return finish(problem, ball, outcome, run, attacked)


def _identity(ball: WassersteinBall | None) -> list[Any]:
    """Return what tells one ball's checkpoint from another's."""
    if ball is None:
        return []
    support = ball.support
    return [ball_record(ball), *((support.x, support.y) if isinstance(support, Dataset) else ())]
