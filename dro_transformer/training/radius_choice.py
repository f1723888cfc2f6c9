"""Choosing the radius from data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from dro_transformer._support import (
    DEFAULT_MEMORY,
    Floats,
    Options,
    ProgressCallback,
    Seed,
    generator,
    instance_of,
    read_only,
    seen_by,
)
from dro_transformer.control import Interrupted, Problem, Solution
from dro_transformer.data import Dataset, fold_rows
from dro_transformer.model import having_seen, network_of, setting_of, with_provenance
from dro_transformer.robust import WassersteinBall, checked_balls
from dro_transformer.training.path import path_with

TrainPath = Callable[[Problem, list[WassersteinBall]], list[Solution]]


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
        As in `radius_path`. The time limit applies to each ball in each fold.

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
    options = Options(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        progress=progress,
    )
    return choose_with(
        problem, balls, partial(path_with, options=options, start=start), validation, rng, folds
    )


def choose_with(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    train: TrainPath,
    validation: Dataset | None,
    rng: Seed,
    folds: int = 5,
) -> RadiusChoice:
    problem, balls = instance_of(problem, "problem", Problem), checked_balls(balls)
    if validation is None:
        scores = _cross_validate(problem, balls, folds, rng, train)
    else:
        instance_of(validation, "validation", Dataset)
        setting_of(problem).to_box(validation)  # checks it before the training
        path = train(problem, balls)
        scores = held_out_risks(path, validation)
    best = best_ball(problem, balls, scores)
    try:
        solution = path[best] if validation else train(problem, [balls[best]])[0]
    except Interrupted as interruption:
        raise Interrupted(mark_chosen(interruption.solution, balls, validation)) from None
    return RadiusChoice(
        ball=balls[best],
        solution=mark_chosen(solution, balls, validation),
        balls=tuple(balls),
        scores=read_only(scores),
        method="cross-validation" if validation is None else "validation",
    )


def mark_chosen(
    solution: Solution, balls: Iterable[WassersteinBall], validation: Dataset | None
) -> Solution:
    """Record in a model that data chose its ball among `balls`."""
    model = with_provenance(solution.model, radius="chosen")
    if validation is not None:
        model = having_seen(model, seen_by(validation))
    for ball in balls:
        model = having_seen(model, seen_by(ball))
    return replace(solution, model=model)


def _cross_validate(
    problem: Problem, balls: list[WassersteinBall], folds: int, rng: Seed, train: TrainPath
) -> Floats:
    data, scores = problem.data, np.zeros(len(balls))
    for kept, held in fold_rows(data, folds, generator(rng)):
        path = train(problem.replace(data=data[kept]), balls)
        scores += data.weights[held].sum() * held_out_risks(path, data[held])
    return scores


def held_out_risks(path: Sequence[Solution], data: Dataset) -> Floats:
    return np.array([data.weights @ network_of(one.model).losses(data, quiet=True) for one in path])


def best_ball(problem: Problem, balls: Sequence[WassersteinBall], risks: Floats) -> int:
    """Return the place of the least risk or, of those that tie, of the smallest radius."""
    tied = np.flatnonzero(risks <= risks.min() + setting_of(problem).tolerance)
    return min(map(int, tied), key=lambda index: balls[index].radius)
