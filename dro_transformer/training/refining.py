"""Refinement: exact searches over ever better action sets."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile

import numpy as np

from dro_transformer._support import (
    Budget,
    Floats,
    InputError,
    OutOfTime,
    ProgressCallback,
    Seed,
    catching_interrupt,
    generator,
    instance_of,
    one_blas_thread,
    real_number,
    require_extra,
)
from dro_transformer.control import Problem, Solution, samples_of
from dro_transformer.data import seen_by
from dro_transformer.layers import ActionSet
from dro_transformer.model import Status, Transformer, setting_of
from dro_transformer.refinement import (
    ATTACK_WORK,
    Proposer,
    RobustSelection,
    Selection,
    WeightSpace,
    descend_to_floor,
)
from dro_transformer.robust import WassersteinBall, is_linear, is_quadratic, kind_of
from dro_transformer.robust.floor import has_floor, transformer_floor
from dro_transformer.training.certified import train_certified
from dro_transformer.training.gradient import STEPS, train_by_gradient

# At effort 1.
_FITS = 16
_LOCAL_ROUNDS = 3
_ROBUST_ROUNDS = 12
_ROBUST_WORK = 6 * ATTACK_WORK

_FITTING_SHARE = 0.3  # of a time limit, for the empirical fit that a robust one starts from
_NEAR_FLOOR = 1.03  # a worst case within this factor of the floor ends the refinement
_MOST_FITTED = 400  # weights. Least squares costs their square, so larger ones only descend.


def refine(
    problem: Problem,
    ball: WassersteinBall | None = None,
    *,
    effort: float = 1.0,
    rng: Seed = 0,
    start: Transformer | None = None,
    time_limit: float | None = None,
    use_torch: bool = False,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Solution:
    """Train a good model: propose actions from the data, search them exactly, and repeat.

    The first searches are over the problem's own actions and the structured ones. Later sets hold
    least-squares fits from many starts, fits to the adversary's worst-case laws, and neighbours of
    the best model. That model is always kept, so the objective never rises.

    For the ball of a shift, or any of order 2 with fixed targets and the support ``"continuous"``,
    it trains a linear path and a small Transformer on the quadratic bound instead. That model has
    its own depth, width and fine grid. If it does not beat `robust_linear` on validation data, the
    linear model is returned, and ``model.provenance.training.note`` says so. Its status and
    lower bound are then about affine models only.

    With any other ball, gradient descents on the worst case start from the law of `robust_floor`,
    and the rounds end early once the worst case is within 3% of that floor. Where the worst case
    can only be bracketed, only models of over 400 weights descend, and the result may be a model
    with less attention, whose bound is tighter.

    Parameters
    ----------
    problem : Problem
        At most 256 tokens and 4,096 weights. Of very large action sets only the first actions are
        searched. Fits have as many heads and hidden units as these actions, and at least two hidden
        units a coordinate.
    ball : WassersteinBall, optional
        Minimize the worst-case risk over it. Where the grid is too large for a quick exact attack,
        proposals are compared by the worst laws found, and only the result gets true bounds.
    effort : float
        The number of rounds is proportional to it. It counts work and not time, so a seed repeats.
    rng : int or Generator
    start : Transformer, optional
        A model of the same depth and width. It is tried first, and fitted further. Training on the
        quadratic bound goes on only from one of its own Transformers, and ignores any other.
    time_limit : float, optional
        Seconds after which the best model so far is returned.
    use_torch : bool
        Also propose the layers of `train_by_gradient`. This needs the ``torch`` extra.
    threads : int, optional
        For the searches and attacks. By default, one per core.
    progress : callable, optional
        Called with a `Progress` after each round. Its ``upper`` is the best empirical risk so far.

    Returns
    -------
    Solution
        Its status and lower bound are about the last sets, ``solution.problem.actions``, and not
        about all weights. They were chosen from the data, so a certificate needs a hold-out set.

    Raises
    ------
    Interrupted
        On Ctrl-C. Its ``solution`` is the best model so far.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> dt.refine(problem, effort=0.1).value <= dt.solve(problem).value
    True
    """
    budget = Budget(time_limit=time_limit, threads=threads, progress=progress)
    return refine_with(problem, ball, budget, effort, rng, start, use_torch)


def refine_with(
    problem: Problem,
    ball: WassersteinBall | None,
    budget: Budget,
    effort: float,
    rng: Seed,
    start: Transformer | None = None,
    use_torch: bool = False,
) -> Solution:
    """Do `refine` within a budget."""
    instance_of(problem, "problem", Problem)
    ball = None if ball is None else instance_of(ball, "ball", WassersteinBall)
    start = None if start is None else instance_of(start, "start", Transformer)
    effort, random = real_number(effort, "effort", positive=True), generator(rng)
    # On matrices this small, more threads only slow BLAS down, and could change its roundings.
    with one_blas_thread():
        if not trains_on_bound(problem, ball):
            return refine_on_grid(problem, ball, budget, effort, random, start, use_torch)
        if use_torch:
            raise InputError(f"Training for {ball!r} makes no use of torch. Leave out use_torch.")
        # A linear start would end the training at once, and each run begins with one anyway.
        start = None if start is None or is_linear(start) else start
        return train_certified(problem, ball, effort=effort, rng=random, budget=budget, start=start)


def trains_on_bound(problem: Problem, ball: WassersteinBall | None) -> bool:
    """Whether `refine` trains on the quadratic bound: for order 2, raw data and fixed targets."""
    if ball is None or not is_quadratic(ball):
        return False
    return ball.shift is not None or setting_of(problem).keeps_positions


def refine_on_grid(
    problem: Problem,
    ball: WassersteinBall | None,
    budget: Budget,
    effort: float,
    random: np.random.Generator,
    start: Transformer | None = None,
    use_torch: bool = False,
) -> Solution:
    """Refine within the problem's own architecture and grid, by exact searches and attacks."""
    space = WeightSpace.of(problem)
    first = None if start is None else _rows_of(start, space)
    if use_torch:
        require_extra("torch", "use_torch=True")
    if ball is not None:
        space = replace(space, seen=space.seen | seen_by(ball))
    if start is not None:
        space = replace(space, seen=space.seen | seen_by(start.provenance))
    schedule = _Schedule(problem, space, effort, random, use_torch)
    if ball is None or ball.radius == 0:
        selection = plain = Selection(
            problem, space, budget, ball if ball and kind_of(ball).raw else None
        )
        rounds = schedule.empirical(selection, first)
    else:
        space.setting.refuse_linear_path("Refinement against this ball")
        selection = RobustSelection(problem, space, budget, ball)
        plain = Selection(problem, space, budget, share=_FITTING_SHARE)
        rounds = schedule.robust(selection, plain, first, ball)

    stopped: Status | None = "time_limit"
    with catching_interrupt() as interruption, selection.budget.in_time():
        for stage, fraction, value in rounds:
            budget.report(stage, fraction, None, value)
        stopped = None
    if interruption.happened and plain.value == math.inf:  # there is no model yet
        raise KeyboardInterrupt
    if interruption.happened or selection.value == math.inf:
        selection.stop_with(plain.rows)
    return selection.solution("interrupted" if interruption.happened else stopped)


Rounds = Iterator[tuple[str, float, float | None]]  # a stage, how much is done, and the risk


class _Schedule:
    """The rounds of a refinement: which proposals are made and searched, in which order."""

    def __init__(
        self,
        problem: Problem,
        space: WeightSpace,
        effort: float,
        rng: np.random.Generator,
        use_torch: bool,
    ):
        self._problem, self._space, self._effort = problem, space, effort
        self._rng, self._use_torch = rng, use_torch

    def empirical(self, selection: Selection, first: Floats | None) -> Rounds:
        """Search the given sets, then fits from many starts, then the incumbent's neighbours."""
        # Large models and long sequences get fewer fits, since each takes longer.
        space = self._space
        share = min(1, (100 / (space.layers * space.size)) ** 2, 32 / space.setting.tokens)
        fits, local = 1 + self._scaled(_FITS * max(share, 0.12)), self._scaled(_LOCAL_ROUNDS)
        self._search_without_data(selection, first)
        yield "refining", 0.0, selection.value
        proposer, samples = self._proposer(selection), samples_of(self._problem)
        if first is not None:
            selection.search_models(proposer.refitted(first, samples))
        for turn in range(fits):
            selection.search_models(proposer.fit_from_starts(self._depth(turn)))
            yield "refining", (turn + 1) / (fits + local), selection.value
        if self._use_torch:
            model = train_by_gradient(
                self._problem,
                steps=self._scaled(STEPS),
                time_limit=selection.budget.share().time_limit,
                rng=self._rng,
            )
            rows = _rows_of(model, space)
            selection.search_models([rows])
            selection.search_models(proposer.refitted(rows, samples))
        for turn in range(local):
            selection.search_around(proposer.neighbours_of(selection.rows, selection.policy_count))
            yield "refining", (fits + turn + 1) / (fits + local), selection.value

    def robust(
        self,
        selection: RobustSelection,
        plain: Selection,
        first: Floats | None,
        ball: WassersteinBall,
    ) -> Rounds:
        """Fit the data, descend toward the floor, and fit the worst laws, until it is near."""
        problem, space = self._problem, self._space
        large = space.layers * space.size > _MOST_FITTED and not self._use_torch
        floored = has_floor(problem, ball)
        rounds: Rounds = iter(())
        with suppress(OutOfTime):
            if floored and large:
                self._search_without_data(plain, first)
            else:
                rounds = self._against_laws(selection, plain)
                yield from self.empirical(plain, first)
        selection.search_models([plain.rows])
        self._search_without_data(selection, first)
        enough = -math.inf
        useful = floored and (large or selection.closes)
        if useful and (floor := transformer_floor(problem, ball, selection.budget)):
            descents = descend_to_floor(problem, space, floor, selection, self._effort, self._rng)
            rounds = chain((("approaching the floor", done, None) for done in descents), rounds)
            enough = _NEAR_FLOOR * floor.value
        yield from takewhile(lambda _: selection.value > enough, rounds)
        # By now the incumbent and the known laws rule out most of these policies.
        selection.search_given(problem.actions, thorough=True)

    def _against_laws(self, selection: RobustSelection, plain: Selection) -> Rounds:
        """Refit on mixtures of the worst-case laws found so far, and search the neighbours."""
        proposer, rounds = self._proposer(selection), self._scaled(_ROBUST_ROUNDS)
        spent, done = selection.work, 0.0
        for turn in range(rounds):
            yield "refining against the adversary", done, None
            source = plain.rows if turn % 4 == 0 else selection.rows
            selection.search_models(proposer.refitted(source, selection.hard_samples(self._rng)))
            selection.search_around(proposer.neighbours_of(selection.rows, selection.policy_count))
            done = max(
                (turn + 1) / rounds, (selection.work - spent) / (self._effort * _ROBUST_WORK)
            )
            if done >= 1:
                break

    def _search_without_data(self, selection: Selection, first: Floats | None) -> None:
        """Search the start, the problem's own actions and the structured ones."""
        problem, space = self._problem, self._space
        if first is not None:
            selection.search_models([first])
        selection.search_given(problem.actions)
        structured = ActionSet.structured(
            space.setting.dim, activation=problem.activation, residual=problem.residual
        )
        identity = space.action_set(space.identity[None])
        selection.search_given([identity] * (problem.layers - 1) + [structured])

    def _depth(self, turn: int) -> int:
        """Return how many layers a round fits. Shallow models are quick to fit and round less."""
        layers = self._space.layers
        if turn == 0:
            return 1
        return int(self._rng.integers(2, layers)) if layers > 2 and turn % 3 == 2 else layers

    def _proposer(self, selection: Selection) -> Proposer:
        return Proposer(self._space, samples_of(self._problem), self._rng, selection.check_clock)

    def _scaled(self, count: float) -> int:
        """Return a count for effort 1 at this effort."""
        return math.ceil(self._effort * count)


def _rows_of(start: Transformer, space: WeightSpace) -> Floats:
    """Return a model's weights as rows of the space, or refuse a model that does not fit it."""
    layers = start.weights
    dim, hidden = space.setting.dim, max(len(layer.b) for layer in layers)
    heads, own = max(layer.heads for layer in layers), (len(layers), len(layers[0].W))
    if own != (space.layers, dim) or hidden > space.hidden or heads > space.heads:
        raise InputError(
            f"start has {own[0]} layers of dim {own[1]} with {hidden} hidden units and {heads=}. "
            f"Give a model with {space.layers} layers of dim {dim}, and at most {space.hidden} and "
            f"{space.heads}."
        )
    if start.residual != space.setting.residual:
        raise InputError(f"start has residual={start.residual}. Give a model like the problem's.")
    return np.stack([space.rows(layer) for layer in layers])
