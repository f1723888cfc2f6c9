"""Training as `compare` and the commands do it: refine the actions if asked, then solve exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from numpy.random import Generator

from dro_transformer._support import InputError, Options, Progress, real_number
from dro_transformer.control import Interrupted, Problem, Solution, keeping
from dro_transformer.data import Dataset, split
from dro_transformer.robust import WassersteinBall, kind_of, shape_of
from dro_transformer.training.path import path_with
from dro_transformer.training.radius_choice import choose_with, mark_chosen
from dro_transformer.training.refining import refine_with
from dro_transformer.training.solving import solve_with

_REFINING_SHARE = 0.75  # of a time limit; the last exact search has the rest
_VALIDATION_SHARE = 0.25


@dataclass(frozen=True)
class Trainer:
    """`effort` is that of `refine`, or 0 to keep the given actions. `start` is as in `solve`."""

    effort: float
    rng: Generator
    options: Options
    start: Sequence[int] | None = None

    def __post_init__(self) -> None:
        timed = self.options.time_limit is not None
        if real_number(self.effort, "effort") and timed and self.options.checkpoint:
            raise InputError(
                "A refinement that the clock stops cannot be resumed from a checkpoint. Set the "
                "effort to 0, or leave out the time limit."
            )

    def train(self, problem: Problem, ball: WassersteinBall) -> Solution:
        """Return the best model for one ball."""
        if not self.effort:
            return solve_with(problem, _robust(ball), self.options, self.start)
        if not (self.options.checkpoint or self.options.device or self.options.client):
            return self._refine(problem, ball, 1.0)
        refined = self._refine(problem, ball, _REFINING_SHARE)
        options = self.options.with_share(1 - _REFINING_SHARE)
        final = solve_with(refined.problem, _robust(ball), options, refined.policy)
        return replace(final, seconds=final.seconds + refined.seconds)

    def train_at_best_radius(
        self, problem: Problem, balls: Sequence[WassersteinBall], validation: Dataset | None
    ) -> Solution:
        """Return the best model for the ball that `choose` picks."""
        best = replace(balls[0], radius=self.choose(problem, balls, validation))
        try:
            return mark_chosen(self.train(problem, best), balls, validation)
        except Interrupted as interrupt:
            raise Interrupted(mark_chosen(interrupt.solution, balls, validation)) from None

    def path(self, problem: Problem, balls: Sequence[WassersteinBall]) -> list[Solution]:
        """Return the best model for each ball, all from one set of policies."""
        if not self.effort:
            return self._exact_path(problem, balls, self.options)
        refined: list[Solution] = []
        with keeping(refined):
            for ball in balls:
                refined.append(self._refine(problem, ball, _REFINING_SHARE))
            final = self._exact_path(
                _pooled(refined), balls, self.options.with_share(1 - _REFINING_SHARE)
            )
        return [
            replace(last, seconds=last.seconds + first.seconds)
            for first, last in zip(refined, final, strict=True)
        ]

    def choose(
        self, problem: Problem, balls: Sequence[WassersteinBall], validation: Dataset | None
    ) -> float:
        """Return the radius that does best on `validation`, or else on held-out training data."""
        if self.effort:
            # Actions proposed from a fold's test samples would favour the smallest radius.
            if validation is None:
                kept, validation = split(problem.data, _VALIDATION_SHARE, self.rng)
                problem = problem.replace(data=kept)
            problem = _pooled([self._refine(problem, ball, _REFINING_SHARE) for ball in balls])
        train = partial(path_with, options=self.options, start=self.start)
        return choose_with(problem, balls, train, validation, self.rng).radius

    def _refine(self, problem: Problem, ball: WassersteinBall, share: float) -> Solution:
        def report(progress: Progress) -> None:
            if (callback := self.options.progress) is not None:
                callback(replace(progress, stage=f"radius {ball.radius:g}: {progress.stage}"))

        options = replace(self.options.with_share(share), device=None, client=None, progress=report)
        return refine_with(problem, _robust(ball), options, self.effort, self.rng)

    def _exact_path(
        self, problem: Problem, balls: Sequence[WassersteinBall], options: Options
    ) -> list[Solution]:
        if options.checkpoint is None:
            return path_with(problem, balls, options, self.start)
        file = Path(options.checkpoint)
        names = (
            file.with_stem(f"{file.stem}-radius-{b.radius!r}") if b.radius else file for b in balls
        )
        solutions: list[Solution] = []
        with keeping(solutions):
            for ball, name in zip(balls, names, strict=True):
                own = replace(options, checkpoint=name)
                solutions.append(solve_with(problem, _robust(ball), own, self.start))
        return solutions


def with_radius_zero(balls: Sequence[WassersteinBall]) -> list[WassersteinBall]:
    """Return balls that differ only in radius, once each, by rising radius from 0."""
    first = balls[0] if balls else WassersteinBall(0.0)
    if any(shape_of(ball) != shape_of(first) for ball in balls):
        raise InputError(
            "The balls differ in label weight, order or support. Compare one kind at a time."
        )
    return [replace(first, radius=r) for r in sorted({0.0, *(ball.radius for ball in balls)})]


def _robust(ball: WassersteinBall) -> WassersteinBall | None:
    return ball if ball.radius or kind_of(ball).raw else None


def _pooled(solutions: Sequence[Solution]) -> Problem:
    """Return the first solution's problem, with the layers of every solution in front."""
    sets = list(solutions[0].problem.actions)
    for solution in reversed(solutions):
        for layer, index in enumerate(solution.policy):
            sets[layer] = solution.problem.actions[layer][index : index + 1] + sets[layer]
    return solutions[0].problem.replace(actions=sets)
