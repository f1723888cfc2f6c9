"""Training to a proved optimum: for one ball, along a range of radii, and at the best radius."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from dro_transformer._support import (
    DEFAULT_MEMORY,
    Budget,
    Floats,
    PathLike,
    ProgressCallback,
    Seed,
    generator,
    instance_of,
    read_only,
)
from dro_transformer.control import Interrupted, Problem, Solution, empirical_law, keeping
from dro_transformer.data import Dataset, by_names, fold_rows, seen_by
from dro_transformer.model import Transformer, having_seen, network_of, setting_of, with_provenance
from dro_transformer.robust import (
    SUPPORTS,
    Attacks,
    WassersteinBall,
    ball_record,
    checked_balls,
    finish,
    minimax,
    shape_of,
)
from dro_transformer.search import Checkpoint, search

_FOLDS_SHARE = 0.8  # of a time limit. The rest is for training on all the data.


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
    budget = Budget(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        checkpoint=checkpoint,
        progress=progress,
    )
    return solve_with(problem, ball, budget, start)


def solve_with(
    problem: Problem,
    ball: WassersteinBall | None,
    budget: Budget,
    start: Sequence[int] | None = None,
) -> Solution:
    """Do `solve` within a budget."""
    instance_of(problem, "problem", Problem)
    if ball is not None:
        instance_of(ball, "ball", WassersteinBall)
    hints = () if start is None else (problem.model(start).provenance.policy,)
    with budget.connected() as budget:
        saved, attacked = None, 0
        if budget.checkpoint is not None:
            saved = Checkpoint(budget.checkpoint, problem, *_identity(ball))
        if ball is None:
            laws = [empirical_law(problem)]
            outcome = search(problem, laws, budget, hints=hints, checkpoint=saved)
        else:
            outcome, attacked = minimax(problem, ball, budget, hints=hints, checkpoint=saved)
    return finish(problem, ball, outcome, budget, attacked)


def training_ball(model: Transformer) -> WassersteinBall | None:
    """Return the ball that a model was trained on, unless it had none or listed scenarios."""
    training: Any = model.provenance.training
    if training is None or training.support not in SUPPORTS:
        return None
    shape = training.label_weight, training.order, training.support, training.shift
    return WassersteinBall(training.radius, *shape)


def _identity(ball: WassersteinBall | None) -> list[Any]:
    """Return what tells one ball's checkpoint from another's."""
    if ball is None:
        return []
    support = ball.support
    return [ball_record(ball), *((support.x, support.y) if isinstance(support, Dataset) else ())]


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
    The options are those of `solve`. The balls share the time limit.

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
    budget = Budget(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        progress=progress,
    )
    return path_with(problem, balls, budget, start)


def path_with(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    budget: Budget,
    start: Sequence[int] | None = None,
) -> list[Solution]:
    """Do `radius_path` within a budget."""
    problem, balls = instance_of(problem, "problem", Problem), checked_balls(balls)
    hints = [] if start is None else [problem.model(start).provenance.policy]
    shapes = {shape_of(ball): ball for ball in balls}
    attacks = {shape: Attacks(problem, ball) for shape, ball in shapes.items()}
    solutions: list[Solution] = []
    with keeping(solutions), budget.connected() as budget:
        for ball in balls:
            own = budget.share(1 / (len(balls) - len(solutions)))
            previous = [solution.policy for solution in solutions[-1:]]
            outcome, attacked = minimax(
                problem, ball, own, hints + previous, attacks[shape_of(ball)]
            )
            solutions.append(finish(problem, ball, outcome, own, attacked))
    return solutions


@dataclass(frozen=True, eq=False, kw_only=True)
class RadiusChoice:
    """The ball whose robust model did best on samples that it was not trained on.

    Attributes
    ----------
    ball : WassersteinBall
        The chosen one. Of balls that tie, it has the smallest radius.
    solution : Solution
        Trained on all of the problem's data. Its model records that the radius was chosen.
    balls : tuple of WassersteinBall
        The candidates.
    scores : ndarray, shape (balls,)
        The held-out risk of each.
    method : {"validation", "cross-validation"}
    """

    ball: WassersteinBall
    solution: Solution
    balls: tuple[WassersteinBall, ...] = field(repr=False)
    scores: Floats
    method: Literal["validation", "cross-validation"]

    @property
    def radius(self) -> float:
        return self.ball.radius


def choose_radius(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    *,
    validation: Dataset | None = None,
    folds: int = 5,
    rng: Seed = 0,
    time_limit: float | None = None,
    gap: float = 0.0,
    start: Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int = DEFAULT_MEMORY,
    device: str | None = None,
    client: Any = None,
    progress: ProgressCallback | None = None,
) -> RadiusChoice:
    """Choose among balls by the held-out risk of their robust models.

    Cross-validation sees only the training domain, so it guards against overfitting but not against
    a shift. For that, give samples from the shifted domain as `validation`.

    Parameters
    ----------
    problem : Problem
    balls : iterable of WassersteinBall
        The candidates. Include radius 0 to let the empirical minimizer compete.
    validation : Dataset, optional
        These samples steer the choice, so they cannot be a certificate's hold-out later.
    folds : int
        Without `validation`, the number of folds. Windows of a series are not shuffled.
    rng : int or Generator
        Shuffles the samples into folds.
    time_limit, gap, start, threads, memory_limit, device, client, progress
        As in `solve`. The time limit is for all balls and folds together.

    Returns
    -------
    RadiusChoice

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> balls = [dt.WassersteinBall(radius) for radius in (0.0, 0.1)]
    >>> dt.choose_radius(problem, balls, folds=2).scores.shape
    (2,)
    """
    budget = Budget(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        progress=progress,
    )
    problem, balls = instance_of(problem, "problem", Problem), checked_balls(balls)
    if validation is None:
        scores = cross_validate(problem, balls, folds, rng, budget.share(_FOLDS_SHARE), start)
    else:
        validation = checked_validation(problem, validation)
        path = path_with(problem, balls, budget, start)
        scores = held_out_risks(path, validation)
    best = best_ball(problem, balls, scores)
    try:
        solution = path[best] if validation else path_with(problem, [balls[best]], budget, start)[0]
    except Interrupted as interruption:
        raise Interrupted(mark_chosen(interruption.solution, balls, validation)) from None
    return RadiusChoice(
        ball=balls[best],
        solution=mark_chosen(solution, balls, validation),
        balls=tuple(balls),
        scores=read_only(scores),
        method="cross-validation" if validation is None else "validation",
    )


def checked_validation(problem: Problem, validation: Dataset) -> Dataset:
    """Return validation data with the problem's columns, or refuse it before any training."""
    instance_of(validation, "validation", Dataset)
    validation = by_names(validation, problem.input_names, problem.target_names)
    setting_of(problem).to_box(validation)
    return validation


def mark_chosen(
    solution: Solution, balls: Iterable[WassersteinBall], validation: Dataset | None
) -> Solution:
    """Record in a model that data chose its ball among `balls`."""
    model = with_provenance(solution.model, radius="chosen")
    if validation is not None:
        validation = by_names(validation, model.input_names, model.target_names)
        model = having_seen(model, seen_by(validation))
    for ball in balls:
        model = having_seen(model, seen_by(ball))
    return replace(solution, model=model)


def cross_validate(
    problem: Problem,
    balls: Sequence[WassersteinBall],
    folds: int,
    rng: Seed,
    budget: Budget,
    start: Sequence[int] | None,
) -> Floats:
    """Return the cross-validated risk of each ball's robust model."""
    data, scores = problem.data, np.zeros(len(balls))
    for done, (kept, held) in enumerate(fold_rows(data, folds, generator(rng))):
        own = budget.share(1 / (folds - done))
        path = path_with(problem.replace(data=data[kept]), balls, own, start)
        scores += data.weights[held].sum() * held_out_risks(path, data[held])
    return scores


def held_out_risks(path: Sequence[Solution], data: Dataset) -> Floats:
    """Return the risk of each solution's model on `data`, without warning of clipped values."""
    data = by_names(data, path[0].model.input_names, path[0].model.target_names)
    return np.array([data.weights @ network_of(one.model).losses(data, quiet=True) for one in path])


def best_ball(problem: Problem, balls: Sequence[WassersteinBall], risks: Floats) -> int:
    """Return the place of the least risk or, of those that tie, of the smallest radius."""
    tied = np.flatnonzero(risks <= risks.min() + setting_of(problem).tolerance)
    return min(map(int, tied), key=lambda index: balls[index].radius)
