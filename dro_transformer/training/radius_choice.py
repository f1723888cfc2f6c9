"""Choosing the radius from data."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from dro_transformer._support import (
    Floats,
    InputError,
    Seed,
    generator,
    instance_of,
    read_only,
    whole_number,
)
from dro_transformer.control import Interrupted, Problem, Solution
from dro_transformer.data import Dataset
from dro_transformer.robust import WassersteinBall, checked_balls
from dro_transformer.training.path import radius_path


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
    **options: Any,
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
    **options
        As in `radius_path`. The time limit applies to each ball in each fold.
    """
    problem, balls = instance_of(problem, "problem", Problem), checked_balls(balls)
    if validation is not None:
        problem._setting.encode(instance_of(validation, "validation", Dataset))  # checks it early
    if validation is None:
        scores = _cross_validate(problem, balls, folds, rng, options)
    else:
        path = radius_path(problem, balls, **options)
        scores = np.array([_held_out(solution, validation) for solution in path])
    tied = np.flatnonzero(scores <= scores.min() + problem._tolerance)
    best = min(tied, key=lambda index: balls[index].radius)
    try:
        solution = path[best] if validation else radius_path(problem, [balls[best]], **options)[0]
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
    model = solution.model._with_provenance(radius="chosen")
    if validation is not None:
        model = model._having_seen(validation._seen)
    for ball in balls:
        model = model._having_seen(ball._seen)
    return replace(solution, model=model)


def _cross_validate(
    problem: Problem, balls: list[WassersteinBall], folds: int, rng: Seed, options: dict[str, Any]
) -> Floats:
    data, folds = problem.data, whole_number(folds, "folds", least=2)
    rows = np.flatnonzero(data.weights)
    if len(rows) < folds:
        raise InputError(
            f"folds={folds}, but only {len(rows)} samples have weight. Use fewer folds, or give "
            "validation data."
        )
    shuffled = generator(rng).permutation(rows)
    scores = np.zeros(len(balls))
    for held in np.array_split(rows if data.windows else shuffled, folds):
        path = radius_path(problem.replace(data=data[np.setdiff1d(rows, held)]), balls, **options)
        scores += data.weights[held].sum() * np.array([_held_out(one, data[held]) for one in path])
    return scores


def _held_out(solution: Solution, data: Dataset) -> float:
    return float(data.weights @ solution.model._losses(data, quiet=True))
