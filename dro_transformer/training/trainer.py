"""Training on users' data, as the commands and the estimator do it: the defaults, and `Trainer`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from dro_transformer._support import Budget, Floats, InputError, Progress, real_number
from dro_transformer.control import Arguments, Interrupted, Outcome, Problem, Solution, keeping
from dro_transformer.data import Dataset, Scaling, drifts, shown_targets, split
from dro_transformer.layers import ActionSet, Grid
from dro_transformer.model import Status, Transformer, setting_of, token_dim
from dro_transformer.robust import WassersteinBall, kind_of, shape_of, solution_for, stays_open
from dro_transformer.training.refining import refine_with, trains_on_bound
from dro_transformer.training.solving import (
    best_ball,
    checked_validation,
    cross_validate,
    held_out_risks,
    mark_chosen,
    path_with,
    solve_with,
)

SHIFT_MARGIN = 0.25  # of a fitted range: the quadratic bound is tighter away from the box's edge
_LEVELS = (21, 41, 101, 201)
_STEPS_PER_DEVIATION = 4  # of the noise: three roundings then add under 2% to its variance
_ORDER_GAIN = 0.9  # order matters if reading it leaves at most this share of the squared error
_MOST_SAMPLES = 2000  # that the noise is estimated from


def default_problem(
    data: Dataset,
    actions: Callable[[int], ActionSet | Sequence[ActionSet]],
    levels: ArrayLike | None,
    position: bool | None,
    given: Arguments,
    refined: bool,
) -> Problem:
    """Return the problem with the `given` arguments. `actions` makes the sets for a token's `dim`.

    The scaling is by default the range of the data. Tokens see their position in windows of a
    series, and under a causal mask.

    If the weights will be `refined`, the data also chooses the grid, and adds the position where
    order matters. Otherwise it must not: a class that is fixed without the data can be certified
    on the training samples.
    """
    (_, tokens, input_dim), target_dim = data.x.shape, data.y.shape[2]
    scaling, width = given.get("scaling") or Scaling.fit(data), given.get("width")
    errors = _linear_errors(data, given) if refined else None
    if position is None:
        room = width is None or width > max(input_dim, target_dim)
        helps = errors is not None and errors[0].sum() + 1e-12 < _ORDER_GAIN * errors[1].sum()
        # Levels that are given for each coordinate leave none for the position.
        helps = (
            helps
            and (levels is None or np.size(levels) == 1)
            and given.get("position_weight") is None
        )
        position = bool(room and (data.windows or given.get("causal") or helps))
    sets = actions(token_dim(input_dim, target_dim, position, width))
    arguments: Arguments = {**given, "data": data, "actions": sets, "position": position}
    arguments["scaling"] = scaling
    problem = Problem(**arguments)
    if levels is None and errors is not None:
        setting = setting_of(problem)
        deviations = np.sqrt(errors.min(axis=0)) * _target_ranges(data) / setting.targets.scale
        wanted = 2 * _STEPS_PER_DEVIATION / max(deviations[setting.scored[:target_dim]].min(), 1e-9)
        levels = np.full(setting.dim, next((n for n in _LEVELS if n > wanted), _LEVELS[-1]))
        levels[-1] = max(levels[-1], position * tokens)
    return problem if levels is None else problem.replace(grid=Grid(levels=levels))


def needs_mask(data: Dataset) -> bool:
    """Whether a causal mask is what keeps a model from copying targets from later inputs."""
    return data.windows and 0 < shown_targets(data) < data.x.shape[1]


def following_drift(problem: Problem, robust: bool) -> Problem:
    """Give a search on a fitted range a linear path if its series drifts, or else refuse it.

    Without that path the forecasts would be flat, and their risk 0, since the targets are clipped
    alike. A `robust` search cannot have one.
    """
    if problem.linear is not None or not drifts(problem.data):
        return problem
    if robust or not setting_of(problem).keeps_positions:
        raise InputError(
            "The series drifts: most of its latest targets lie outside the range of the earlier "
            "ones, and this search would clip its forecasts to the range that it has seen. Leave "
            "out the options of the search and give shift=, or give a range whose low= and high= "
            "cover the future."
        )
    return problem.replace(linear=True)


def _linear_errors(data: Dataset, given: Arguments) -> Floats:
    """Estimate the squared errors on new data of two affine maps, by generalized cross-validation.

    The first reads the whole sequence. The second is blind to order: it reads a token and the mean.
    The result has shape (2, target coordinates), in units of each coordinate's range.
    """
    every = -(-len(data) // _MOST_SAMPLES)
    x, y = data.x[::every], data.y[::every] / _target_ranges(data)
    x = (x - x.mean(axis=(0, 1))) / np.where((spans := np.ptp(x, axis=(0, 1))) > 0, spans, 1)
    tokens, marked = x.shape[1], given.get("scored_tokens")
    counted = np.arange(tokens)
    if given.get("causal") or data.one_target:  # only the last token may read the whole sequence
        counted = counted[-1:]
    elif marked is not None and np.shape(marked) == (tokens,) and np.any(marked):
        counted = np.flatnonzero(marked)
    y, means = y[:, counted], np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape)
    whole = _gcv_errors(x.reshape(len(x), -1), y.reshape(len(y), -1))
    own = np.concatenate([x, means], axis=2)[:, counted]
    blind = _gcv_errors(own.reshape(-1, own.shape[2]), y.reshape(-1, y.shape[2]))
    return np.stack([whole.reshape(y.shape[1:]).mean(axis=0), blind])


def _gcv_errors(features: Floats, targets: Floats) -> Floats:
    """Return each target's generalized cross-validation error under least squares."""
    features = np.column_stack([features, np.ones(len(features))])
    slopes, _, rank, _ = np.linalg.lstsq(features, targets)
    if (freedom := 1 - rank / len(features)) == 0:
        return np.ones(targets.shape[1])
    return np.asarray(np.mean((features @ slopes - targets) ** 2, axis=0) / freedom**2)


def _target_ranges(data: Dataset) -> Floats:
    """Return the range of each target coordinate, or 1 for a constant one."""
    spans = np.ptp(data.y, axis=(0, 1))
    return np.where(spans > 0, spans, 1.0)


# Shares of the time. The last search has the rest.
_REFINING, _CHOOSING = 0.75, 0.6
_FOLLOWING = 0.25  # of the effort, for long sequences that start from the first radius's model
_FOLDS = 5
_VALIDATION_SHARE = 0.25


@dataclass(frozen=True)
class Trainer:
    """Refines the actions if asked, then solves exactly.

    `effort` is that of `refine`, or 0 to keep the given actions. `start` is as in `solve`.
    """

    effort: float
    rng: Generator
    budget: Budget
    start: Sequence[int] | None = None

    def __post_init__(self) -> None:
        timed = self.budget.time_limit is not None
        if real_number(self.effort, "effort") and timed and self.budget.checkpoint:
            raise InputError(
                "A refinement that the clock stops cannot be resumed from a checkpoint. Set the "
                "effort to 0, or leave out the time limit."
            )

    def train(self, problem: Problem, ball: WassersteinBall) -> Solution:
        """Return the best model for one ball."""
        budget = self.budget
        if not self.effort:
            return solve_with(problem, _ball_or_none(ball), budget.share(), self.start)
        searches_elsewhere = budget.checkpoint or budget.device or budget.client
        if not searches_elsewhere or trains_on_bound(problem, ball):
            return self._refine(problem, ball, budget.share())
        refined = self._refine(problem, ball, budget.share(_REFINING))
        with keeping([refined]):
            final = solve_with(refined.problem, _ball_or_none(ball), budget.share(), refined.policy)
        return replace(final, seconds=final.seconds + refined.seconds)

    def train_at_best_radius(
        self, problem: Problem, balls: Sequence[WassersteinBall], validation: Dataset | None
    ) -> Solution:
        """Return the best model for the ball that `choose` picks."""
        chooser = replace(self, budget=self.budget.share(_CHOOSING))
        best = replace(balls[0], radius=chooser.choose(problem, balls, validation))
        try:
            return mark_chosen(self.train(problem, best), balls, validation)
        except Interrupted as interrupt:
            raise Interrupted(mark_chosen(interrupt.solution, balls, validation)) from None

    def path(self, problem: Problem, balls: Sequence[WassersteinBall]) -> list[Solution]:
        """Return the best model for each ball, by rising radius.

        They are all from one set of policies, unless they are trained on the quadratic bound.
        """
        if not self.effort:
            return self._exact_path(problem, balls)
        if trains_on_bound(problem, balls[0]):
            return self._refine_each(problem, balls, self.budget)
        refined = self._refine_each(problem, balls, self.budget.share(_REFINING))
        pooled = _pooled(refined)
        # A bracket that stays open is the tightest that refinement found, and a search over the
        # pool could only trade it for a model with a lower attack and a higher bound.
        exact = [ball for ball in balls if not stays_open(setting_of(problem), ball)]
        with keeping(refined):
            final = self._exact_path(pooled, exact) if exact else []
        least = max((last.lower_bound for last in final), default=0.0)
        for place, (ball, first) in list(enumerate(zip(balls, refined, strict=True)))[len(exact) :]:
            policy = (place,) * problem.layers
            status: Status = "time_limit" if first.status == "time_limit" else "bracketed"
            outcome = Outcome(
                policy, first.value, min(least, first.value), status, first.own_lower_bound
            )
            final.append(solution_for(pooled, ball, outcome, 0.0, first.attacked))
        return [
            replace(last, seconds=last.seconds + first.seconds)
            for first, last in zip(refined, final, strict=True)
        ]

    def choose(
        self, problem: Problem, balls: Sequence[WassersteinBall], validation: Dataset | None
    ) -> float:
        """Return the radius that does best on `validation`, or else on held-out training data."""
        unsaved = replace(self, budget=self.budget.replace(checkpoint=None))
        if validation is not None:
            validation = checked_validation(problem, validation)
        elif self.effort:
            # Actions proposed from a fold's test samples would favour the smallest radius.
            kept, validation = split(problem.data, _VALIDATION_SHARE, self.rng)
            problem = problem.replace(data=kept)
        if validation is None:
            risks = cross_validate(problem, balls, _FOLDS, self.rng, unsaved.budget, self.start)
        else:
            risks = held_out_risks(unsaved.path(problem, balls), validation)
        return balls[best_ball(problem, balls, risks)].radius

    def _refine_each(
        self, problem: Problem, balls: Sequence[WassersteinBall], budget: Budget
    ) -> list[Solution]:
        """Refine a model for each ball. On long sequences, later ones start from the first."""
        refined: list[Solution] = []
        with keeping(refined):
            for ball in balls:
                own = budget.share(1 / (len(balls) - len(refined)))
                on_grid = not trains_on_bound(problem, ball)
                follows = refined and on_grid and stays_open(setting_of(problem), ball)
                start = refined[0].model if follows else None
                refined.append(self._refine(problem, ball, own, start))
        return refined

    def _refine(
        self,
        problem: Problem,
        ball: WassersteinBall,
        budget: Budget,
        start: Transformer | None = None,
    ) -> Solution:
        """Refine on this machine, with the radius named in the reports of progress."""

        def report(progress: Progress) -> None:
            if (callback := self.budget.progress) is not None:
                callback(replace(progress, stage=f"radius {ball.radius:g}: {progress.stage}"))

        local = budget.replace(device=None, client=None, checkpoint=None, progress=report)
        effort = self.effort * (1 if start is None else _FOLLOWING)
        return refine_with(problem, _ball_or_none(ball), local, effort, self.rng, start)

    def _exact_path(self, problem: Problem, balls: Sequence[WassersteinBall]) -> list[Solution]:
        """Solve for each ball, with a checkpoint file for each if one was asked for."""
        if self.budget.checkpoint is None:
            return path_with(problem, balls, self.budget, self.start)
        file = Path(self.budget.checkpoint)
        solutions: list[Solution] = []
        with keeping(solutions):
            for ball in balls:
                name = (
                    file.with_stem(f"{file.stem}-radius-{ball.radius!r}") if ball.radius else file
                )
                own = self.budget.share(1 / (len(balls) - len(solutions))).replace(checkpoint=name)
                solutions.append(solve_with(problem, _ball_or_none(ball), own, self.start))
        return solutions


def with_radius_zero(balls: Sequence[WassersteinBall]) -> list[WassersteinBall]:
    """Return balls that differ only in radius, once each, by rising radius from 0."""
    first = balls[0] if balls else WassersteinBall(0.0)
    if any(shape_of(ball) != shape_of(first) for ball in balls):
        raise InputError(
            "The balls differ in label weight, order or support. Compare one kind at a time."
        )
    return [replace(first, radius=r) for r in sorted({0.0, *(ball.radius for ball in balls)})]


def _ball_or_none(ball: WassersteinBall) -> WassersteinBall | None:
    """Return the ball, or None if it asks for just the empirical risk on rounded data."""
    return ball if ball.radius or kind_of(ball).raw else None


def _pooled(solutions: Sequence[Solution]) -> Problem:
    """Return the first solution's problem, with the layers of every solution in front."""
    sets = list(solutions[0].problem.actions)
    for solution in reversed(solutions):
        for layer, index in enumerate(solution.policy):
            sets[layer] = solution.problem.actions[layer][index : index + 1] + sets[layer]
    return solutions[0].problem.replace(actions=sets)
