"""Training as `compare` and the commands do it: refine the actions if asked, then solve exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.random import Generator

from dro_transformer._support import InputError, Progress, real_number
from dro_transformer.control import Interrupted, Problem, Solution, keeping
from dro_transformer.data import Dataset, split
from dro_transformer.robust import WassersteinBall
from dro_transformer.training.path import radius_path
from dro_transformer.training.radius_choice import choose_radius, mark_chosen
from dro_transformer.training.refining import refine
from dro_transformer.training.solving import solve

_REFINING_SHARE = 0.75  # of a time limit; the last exact search has the rest
_VALIDATION_SHARE = 0.25
_EXECUTORS = ("checkpoint", "device", "client")  # options that only an exact search takes


@dataclass(frozen=True)
class Trainer:
    """`effort` is that of `refine`, or 0 to keep the given actions. `options` go to `solve`."""

    effort: float
    rng: Generator
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        timed = self.options.get("time_limit") is not None
        if real_number(self.effort, "effort") and timed and self.options.get("checkpoint"):
            raise InputError(
                "A refinement that the clock stops cannot be resumed from a checkpoint. Set the "
                "effort to 0, or leave out the time limit."
            )

    def train(self, problem: Problem, ball: WassersteinBall) -> Solution:
        """Return the best model for one ball."""
        if not self.effort:
            return solve(problem, _robust(ball), **self.options)
        if not any(self.options.get(name) for name in _EXECUTORS):
            return self._refine(problem, ball, 1.0)
        refined = self._refine(problem, ball, _REFINING_SHARE)
        options = self._with_share(1 - _REFINING_SHARE)
        final = solve(refined.problem, _robust(ball), start=refined.policy, **options)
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
            final = self._exact_path(_pooled(refined), balls, self._with_share(1 - _REFINING_SHARE))
        return [
            replace(last, seconds=last.seconds + first.seconds)
            for first, last in zip(refined, final, strict=True)
        ]

    def choose(
        self, problem: Problem, balls: Sequence[WassersteinBall], validation: Dataset | None
    ) -> float:
        """Return the radius that does best on `validation`, or else on held-out training data."""
        options = {k: v for k, v in self.options.items() if k != "checkpoint"}
        if self.effort:
            # Actions proposed from a fold's test samples would favour the smallest radius.
            if validation is None:
                kept, validation = split(problem.data, _VALIDATION_SHARE, self.rng)
                problem = problem.replace(data=kept)
            problem = _pooled([self._refine(problem, ball, _REFINING_SHARE) for ball in balls])
        return choose_radius(problem, balls, validation=validation, rng=self.rng, **options).radius

    def _refine(self, problem: Problem, ball: WassersteinBall, share: float) -> Solution:
        options = self._with_share(share)

        def report(progress: Progress) -> None:
            if (callback := options.get("progress")) is not None:
                callback(replace(progress, stage=f"radius {ball.radius:g}: {progress.stage}"))

        return refine(
            problem,
            _robust(ball),
            effort=self.effort,
            rng=self.rng,
            time_limit=options.get("time_limit"),
            threads=options.get("threads"),
            progress=report,
        )

    def _with_share(self, share: float) -> dict[str, Any]:
        limit = self.options.get("time_limit")
        return self.options if limit is None else self.options | {"time_limit": share * limit}

    @staticmethod
    def _exact_path(
        problem: Problem, balls: Sequence[WassersteinBall], options: dict[str, Any]
    ) -> list[Solution]:
        options = dict(options)
        if (checkpoint := options.pop("checkpoint", None)) is None:
            return radius_path(problem, balls, **options)
        file = Path(checkpoint)
        names = (
            file.with_stem(f"{file.stem}-radius-{b.radius!r}") if b.radius else file for b in balls
        )
        solutions: list[Solution] = []
        with keeping(solutions):
            for ball, name in zip(balls, names, strict=True):
                solutions.append(solve(problem, _robust(ball), checkpoint=name, **options))
        return solutions


def with_radius_zero(balls: Sequence[WassersteinBall]) -> list[WassersteinBall]:
    """Return balls that differ only in radius, once each, by rising radius from 0."""
    first = balls[0] if balls else WassersteinBall(0.0)
    if any(ball._shape != first._shape for ball in balls):
        raise InputError(
            "The balls differ in label weight, order or support. Compare one kind at a time."
        )
    return [replace(first, radius=r) for r in sorted({0.0, *(ball.radius for ball in balls)})]


def _robust(ball: WassersteinBall) -> WassersteinBall | None:
    return ball if ball.radius else None


def _pooled(solutions: Sequence[Solution]) -> Problem:
    """Return the first solution's problem, with the layers of every solution in front."""
    sets = list(solutions[0].problem.actions)
    for solution in reversed(solutions):
        for layer, index in enumerate(solution.policy):
            sets[layer] = solution.problem.actions[layer][index : index + 1] + sets[layer]
    return solutions[0].problem.replace(actions=sets)
