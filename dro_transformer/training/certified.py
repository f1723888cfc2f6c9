"""Certified training: a Transformer beside a linear path, fitted to a bound that is then proved.

Descent on the quadratic bound proposes models, from the robust linear one. A proposal is kept only
if it beats the linear model on validation data, and if its proved worst case is the smaller.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from dro_transformer._support import (
    Budget,
    InputError,
    Seed,
    catching_interrupt,
    generator,
    one_blas_thread,
)
from dro_transformer.control import Interrupted, Outcome, Problem, Solution, make_solution
from dro_transformer.data import NOTHING, Dataset, seen_by, split
from dro_transformer.model import MAX_WIDTH, Status, Transformer, having_seen, with_provenance
from dro_transformer.refinement import MixingProposer
from dro_transformer.robust import (
    RawAdversary,
    WassersteinBall,
    ball_record,
    best_linear,
    is_linear,
)

_VALIDATION_SHARE = 0.2
_LEAST_SAMPLES = 20  # with fewer, validation cannot tell a Transformer from the linear model
_BLOCKS = 8
_LEAST_GAIN = 0.05  # of the linear model's validation error
_LINEAR = "This is the linear model: "
_NO_BALL = WassersteinBall(0.0, math.inf, 2, "continuous")


@one_blas_thread()
def train_certified(
    problem: Problem,
    ball: WassersteinBall | None,
    *,
    effort: float = 1.0,
    rng: Seed = 0,
    budget: Budget,
    validation: Dataset | None = None,
    start: Transformer | None = None,
) -> Solution:
    """Train for a ball of order 2 around the raw data, or without a ball for the empirical risk.

    Of the problem, only the data, the box, the scaling and the masks count. Each unit of `effort`
    is one round of proposals, and later rounds only add to the earlier ones. If the linear model is
    returned, the `note` in its training record says why.

    Without `validation`, a fifth of the data decides, and the winner is then fitted to all of it. A
    `start` from this function has been validated, so it is only fitted further. If that start is
    the linear model, its verdict stands.
    """
    ball, rng = ball or _NO_BALL, generator(rng)
    best = linear = best_linear(problem, ball, budget.share(0.3))
    note = "no Transformer beat it on validation data"
    seen = NOTHING if validation is None else seen_by(validation)
    seen |= NOTHING if start is None else seen_by(start.provenance)
    record = start.provenance.training if start is not None and is_linear(start) else None
    with catching_interrupt() as interruption:
        if record and record.note:
            note = record.note.removeprefix(_LINEAR).removesuffix(".")
        elif not effort:
            note = "the effort is 0"
        elif linear.problem.width > MAX_WIDTH:
            note = f"a Transformer takes at most {MAX_WIDTH} columns"
        elif start is None and validation is None and len(problem.data) < _LEAST_SAMPLES:
            note = f"fewer than {_LEAST_SAMPLES} samples cannot show that a Transformer is better"
        else:
            for proposal in _proposals(linear, ball, effort, rng, budget, validation, start):
                note = "no Transformer was proved to do better on the training data"
                best = min(best, _proved(proposal, ball, budget), key=lambda one: one.value)
    if best is linear:
        if budget.seconds_left <= 0 or interruption.happened:
            note = "training was stopped before a Transformer had beaten it"
        training = best.model.provenance.training
        assert training is not None
        training = replace(training, note=f"{_LINEAR}{note}.")
        best = replace(best, model=with_provenance(best.model, training=training))
    best = replace(best, model=having_seen(best.model, seen), seconds=budget.seconds)
    if interruption.happened:
        raise Interrupted(replace(best, status="interrupted"))
    return replace(best, status="time_limit") if budget.seconds_left <= 0 else best


def _proposals(
    linear: Solution,
    ball: WassersteinBall,
    effort: float,
    rng: Generator,
    budget: Budget,
    validation: Dataset | None,
    start: Transformer | None,
) -> Iterator[Problem]:
    """Yield, for each round, a Transformer fitted to all the data, if it wins on validation."""
    problem, share = linear.problem, min(effort, 1.0)
    if linear.value <= 1e-12:
        return
    if start is not None:
        with suppress(InputError):  # a start of another architecture is of no use
            yield MixingProposer(linear, ball, share).refit(start, budget.share(0.7))
            return
    rival, refit = linear, validation is None
    if validation is None:
        try:
            kept, validation = split(problem.data, _VALIDATION_SHARE, rng)
        except InputError:  # the windows overlap so that none would be left
            return
        rival = best_linear(problem.replace(data=kept), ball, budget.share(0.2))
    proposer, rounds = MixingProposer(rival, ball, share), math.ceil(effort)
    for done in range(rounds):
        if budget.seconds_left <= 0:
            return
        budget.report("certified training", done / rounds)
        proposal = _best_on(validation, proposer.propose(rng, budget.share(0.6)), ball, budget)
        if not _wins(model := proposal.model([0, 0]), rival.model, validation, ball, budget):
            continue
        if refit:
            proposal = MixingProposer(linear, ball, share).refit(model, budget.share(0.6))
        yield proposal


def _best_on(
    data: Dataset, proposals: list[Problem], ball: WassersteinBall, budget: Budget
) -> Problem:
    """Return the proposal of least risk on the data, under the gradient attack."""
    adversaries = (RawAdversary(one.model([0, 0]), data, ball, budget) for one in proposals)
    return proposals[int(np.argmin([one.risk(one.attack(None)) for one in adversaries]))]


def _wins(
    model: Transformer, rival: Transformer, data: Dataset, ball: WassersteinBall, budget: Budget
) -> bool:
    """Whether a model's error is clearly lower than its rival's, clean and attacked.

    The clean error must be lower by a margin, and in most blocks of consecutive samples, so that
    one episode of a series cannot decide.
    """
    ours, theirs = (RawAdversary(one, data, ball, budget) for one in (model, rival))
    errors = theirs.losses(data.x)
    gains = (errors - ours.losses(data.x)) * data.weights
    blocks = [block.sum() for block in np.array_split(gains, min(len(data), _BLOCKS))]
    if gains.sum() <= _LEAST_GAIN * data.weights @ errors or np.mean(np.greater(blocks, 0)) <= 0.5:
        return False
    return ours.risk(ours.attack(None)) <= theirs.prove().upper


def _proved(problem: Problem, ball: WassersteinBall, budget: Budget) -> Solution:
    """Bracket the worst case of a problem's only policy, and return it as a solution."""
    lower, upper, *_ = RawAdversary(problem.model([0, 0]), problem.data, ball, budget).bracket()
    status: Status = "bracketed" if ball.radius else "optimal"
    outcome = Outcome((0, 0), upper, lower, status, own_lower_bound=lower)
    return make_solution(
        problem, outcome, budget.seconds, int(ball.radius > 0), **ball_record(ball)
    )
