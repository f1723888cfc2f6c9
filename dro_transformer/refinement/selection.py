"""Incumbent selection: exact searches over changing action sets, which keep the best model so far.

The ball does not depend on the weights, so every law that the adversary has played bounds the worst
case of any later proposal from below. A search over those laws discards most proposals unattacked.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from dro_transformer._support import Budget, Floats, OutOfTime, catching_interrupt
from dro_transformer.control import Outcome, Policy, Problem, Solution, samples_of
from dro_transformer.data import Dataset, marked
from dro_transformer.layers import ActionSet, Listed, family_of
from dro_transformer.measures import Law
from dro_transformer.model import Status, network_of, setting_of
from dro_transformer.refinement.least_squares import Proposer
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.robust import (
    Attack,
    Attacks,
    Support,
    WassersteinBall,
    budget_of,
    finish,
    kind_of,
    minimax,
    support_around,
)
from dro_transformer.search import search

# Policies times samples of 4 tokens and 2 coordinates, in one search. Nearly all sampled policies
# are pruned early, and few of those near the incumbent.
_GIVEN_CELLS = 2e8
_NEAR_CELLS = 2e6
_LARGEST_SET = 2**16
_KEPT_ACTIONS = 64
_LEAST_POLICIES, _MOST_POLICIES = 64, 2500


class Selection:
    """Minimizes the risk at the ball's centre. Its work ends at `share` of the time that is left.

    Attributes
    ----------
    rows, value
        The incumbent and its objective, which is infinite before the first search.
    budget : Budget
        Its share of the time.
    policy_count : int
        About how many policies a search near the incumbent should have.
    """

    def __init__(
        self,
        problem: Problem,
        space: WeightSpace,
        budget: Budget,
        ball: WassersteinBall | None = None,
        share: float = 1.0,
    ):
        self._problem, self._space = problem, space
        self._whole, self.budget = budget, budget.replace(progress=None).share(share)
        setting, self._centred_by = setting_of(problem), ball
        self._law = (kind_of(ball) if ball else Support).centred(samples_of(problem), setting)
        scores = space.heads * setting.tokens**2 * setting.dim
        self._cells = len(problem.data) * max(scores, space.size) / 32
        self.policy_count = int(np.clip(_NEAR_CELLS / self._cells, _LEAST_POLICIES, _MOST_POLICIES))
        self.rows, self.value = np.empty((0, space.size)), math.inf

    def check_clock(self) -> None:
        """Raise `OutOfTime` if the time is spent."""
        if self.budget.seconds_left <= 0:
            raise OutOfTime

    def search_given(self, sets: Sequence[ActionSet], *, thorough: bool = False) -> None:
        """Search whole action sets for a better incumbent: only their first actions, if too many.

        Where an adversary must judge the winners, only a `thorough` search goes on to a proof.
        """
        sets, allowed = list(sets), max(_GIVEN_CELLS / self._cells, 1)
        while math.prod(map(len, sets)) > allowed:
            layer = max(range(len(sets)), key=lambda t: len(sets[t]))
            sets[layer] = sets[layer][: min(len(sets[layer]) * 3 // 4, _LARGEST_SET)]
        self._search(sets, thorough)

    def search_models(self, models: Sequence[Floats]) -> None:
        """Search all combinations of the layers of the incumbent and of other models.

        Where that would be too many, each model is tried whole.
        """
        if self.value == math.inf or (len(models) + 1) ** self._space.layers > self.policy_count:
            for rows in models:
                self._search(self._sets([rows]))
        elif models:
            self._search(self._sets([self.rows, *models]))

    def search_around(self, neighbours: Mapping[int, Floats]) -> None:
        """Search the incumbent with other rows for some of its layers."""
        layers = (np.vstack([row, *neighbours.get(t, ())]) for t, row in enumerate(self.rows))
        self._search([self._space.action_set(rows) for rows in layers])

    def stop_with(self, rows: Floats) -> None:
        """End all work at once. If there is no incumbent yet, `rows` becomes it."""
        self.budget = Budget(time_limit=0, threads=self.budget.threads)
        if self.value == math.inf:
            with suppress(OutOfTime):
                self.search_models([rows])

    def solution(self, stopped: Status | None) -> Solution:
        """Return the incumbent, with the sets of the last search that it won.

        Of a long list of actions only the part around the winner is kept, so that the model's file
        is small. What was proved about the whole holds for the part.
        """
        problem, outcome = self._won
        sets, policy = list(problem.actions), list(outcome.policy)
        for layer, actions in enumerate(problem.actions):
            if isinstance(family_of(actions), Listed) and len(actions) > _KEPT_ACTIONS:
                first = max(policy[layer] + 1 - _KEPT_ACTIONS, 0)
                sets[layer] = actions[first : first + _KEPT_ACTIONS]
                policy[layer] -= first
        outcome = replace(outcome, policy=tuple(policy), status=stopped or outcome.status)
        return finish(problem.replace(actions=sets), self._centred_by, outcome, self._whole)

    def _search(self, sets: Sequence[ActionSet], thorough: bool = False) -> None:
        """Search the sets exactly, and make the winner the incumbent unless it is worse."""
        problem = self._problem_over(sets)
        outcome = search(problem, [self._law], self._step(self._whole.gap))
        # The incumbent's own value may come back larger, if its sum is rounded otherwise.
        if outcome.value <= self.value + 1e-3 * setting_of(problem).tolerance:
            self._won = problem, outcome
            self.rows, self.value = self._rows_of(problem, outcome.policy), outcome.value
        self._raise_if_stopped(outcome.status)

    def _step(self, gap: float = 0.0) -> Budget:
        """Return the budget of one search or attack, which limits its own work."""
        return self.budget.replace(gap=gap).share(work=math.inf)

    def _raise_if_stopped(self, status: Status) -> None:
        """Raise if Ctrl-C ended a search with this status, or if the time is spent."""
        if status == "interrupted":
            raise KeyboardInterrupt
        self.check_clock()

    def _sets(self, models: Sequence[Floats]) -> list[ActionSet]:
        """Return one action set for each layer, which holds that layer of every model."""
        return [self._space.action_set(rows) for rows in np.stack(models, axis=1)]

    def _problem_over(self, sets: Sequence[ActionSet]) -> Problem:
        """Return the problem with these action sets, marked as chosen from the data."""
        # Even a given set counts as chosen: it is kept only if the data prefers it to the others.
        chosen = [marked(actions, "chosen", self._space.seen) for actions in sets]
        return self._problem.replace(actions=chosen)

    def _rows_of(self, problem: Problem, policy: Policy) -> Floats:
        """Return a policy's weights as rows of the weight space."""
        chosen = zip(problem.actions, policy, strict=True)
        return np.stack([self._space.rows(actions[index]) for actions, index in chosen])


ATTACK_WORK = 5e7  # at most, on one proposal
_LEAST_WORK = 2e6  # charged for an attack and its search, however small the grid
_PROBE_WORK = 3e6  # on one proposal, where only its lower bound is sought
_TRIAL_WORK, _TRIAL_SAMPLES = 3e7, 8  # on one model, to see how tight its bound is
_LESS_ATTENTION, _LEAST_ATTENTION = 0.03, 1e-3  # values of `WeightSpace.attention`
_TIGHT, _REGULARIZED_ROUNDS, _REGULARIZED_STEPS = 1.5, 3, 12
_PROOF_TURN, _SETTLED = 7e7, 0.99  # a tight bound that a turn leaves this high has settled
_SHARE = 0.7  # of a time limit. The rest is for bounding the winner's worst case.
_ATTEMPTS = 3  # attacks in one search
_THOROUGH_WORK = 4 * ATTACK_WORK
_FINALISTS = 3
_MIXED_LAWS = 4
_RECENT_LAWS = 12  # older ones seldom refute a proposal, and slow its search


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A model that was attacked, with the most harmful law that the attack found."""

    rows: Floats
    attack: Attack
    value: float  # of the most harmful law found
    law: Law


class RobustSelection(Selection):
    """Minimizes the worst-case risk. `value` is exact if an attack ends within `ATTACK_WORK`.

    Attributes
    ----------
    work : float
        What the attacks have spent.
    """

    def __init__(self, problem: Problem, space: WeightSpace, budget: Budget, ball: WassersteinBall):
        super().__init__(problem, space, budget, ball, _SHARE)
        self._ball = ball
        self._support = support_around(problem.data, setting_of(problem), ball)
        # Laws of measures cannot be searched over, so there nearly every policy is attacked.
        self._searchable = self._support.of_sequences
        self.policy_count = self.policy_count if self._searchable else _LEAST_POLICIES
        self._laws = [self._law]
        self._finalists: list[_Candidate] = []
        self._attacked, self.work = 0, 0.0

    @property
    def closes(self) -> bool:
        """Whether the incumbent's worst case can be expected to be proved exactly."""
        return self._finalists[0].attack.closes

    def hard_samples(self, rng: np.random.Generator) -> Law:
        """Return a random mixture of the incumbent's worst-case law and the latest others."""
        laws = [self._finalists[0].law, *self._laws[-_MIXED_LAWS:]]
        shares = rng.dirichlet([2.0] + [0.5] * (len(laws) - 1))
        pairs = np.concatenate([np.stack([law.x, law.y], axis=1) for law in laws])
        masses = np.concatenate([s * law.weights for s, law in zip(shares, laws, strict=True)])
        atoms, kinds = np.unique(pairs, axis=0, return_inverse=True)
        x, y = atoms.swapaxes(0, 1)
        return Law(x, y, np.bincount(kinds.ravel(), masses).astype(np.float64))

    def solution(self, stopped: Status | None) -> Solution:
        """Solve the robust problem over the layers of the best few models, with true bounds."""
        if not self.closes:
            return self._bracketed_solution(stopped)
        most = int(self.policy_count ** (1 / self._space.layers))
        finalists = self._finalists[:most]
        problem = self._problem_over(self._sets([one.rows for one in finalists]))
        attacks = Attacks(problem, self._ball)
        attacks.made = {(k,) * problem.layers: one.attack for k, one in enumerate(finalists)}
        rest = self.budget if stopped == "interrupted" else self._whole.share()
        outcome, attacked = minimax(problem, self._ball, rest, [(0,) * problem.layers], attacks)
        if stopped and outcome.status != "interrupted":
            outcome = replace(outcome, status=stopped)
        return finish(problem, self._ball, outcome, self._whole, self._attacked + attacked)

    def _bracketed_solution(self, stopped: Status | None) -> Solution:
        """Where no attack is exact, pick one model and bracket its worst case."""
        budget, transport, best = self._whole, budget_of(self._ball), self._finalists[0]
        with catching_interrupt() as interruption, budget.in_time():
            if stopped != "interrupted":
                best = best if stopped else self._candidate_to_prove()
                self._prove(best.attack)
        lower, upper = best.attack.plan(transport).value, best.attack.upper(transport)
        status: Status = "gap_reached" if upper - lower <= budget.gap else "bracketed"
        status = "optimal" if upper == lower else status
        if interruption.happened or stopped or budget.seconds_left <= 0:
            status = "interrupted" if interruption.happened else stopped or "time_limit"
        problem = self._problem_over(self._sets([best.rows]))
        outcome = Outcome((0,) * problem.layers, upper, lower, status)
        return finish(problem, self._ball, outcome, budget, self._attacked)

    def _prove(self, attack: Attack) -> None:
        """Tighten an attack's bounds until the budget ends or, with no limit, they stop moving."""
        budget, transport = self._whole.share(), budget_of(self._ball)
        free = budget.time_limit is None and budget.gap == 0
        while not budget.stop_reason() and attack.can_tighten(transport, budget.gap):
            before = attack.upper(transport)
            attack.tighten([transport], budget, _PROOF_TURN)
            lower, upper = attack.plan(transport).value, attack.upper(transport)
            if free and _SETTLED * before <= upper <= _TIGHT * lower:
                return

    def _candidate_to_prove(self) -> _Candidate:
        """Return the model whose upper bound is estimated to be least.

        That is the incumbent, unless its bracket is wide. Attention is what loosens the token-wise
        bound, so then fits whose attention is regularized are tried too.
        """
        best, rng = self._finalists[0], np.random.default_rng(0)
        with suppress(OutOfTime):
            least = best.value + self._bracket_width(best)
            for attention, start in ((_LESS_ATTENTION, best.rows), (_LEAST_ATTENTION, None)):
                if least <= _TIGHT * self.value:
                    break
                space, fits, rows = replace(self._space, attention=attention), [], start
                for _ in range(_REGULARIZED_ROUNDS):
                    proposer = Proposer(space, self.hard_samples(rng), rng, self.check_clock)
                    rows = proposer.fitted(rows, _REGULARIZED_STEPS)
                    self._attack(self._problem_over(self._sets([rows])), (0,) * space.layers)
                    self.check_clock()
                    fits.append(self._latest)
                fit = min(fits, key=lambda one: one.value)
                if fit.value < least and (estimate := fit.value + self._bracket_width(fit)) < least:
                    best, least = fit, estimate
        return best

    def _bracket_width(self, candidate: _Candidate) -> float:
        """Estimate the gap of a model's bracket, from the few samples that lose most in attacks."""
        leader = self._finalists[0].attack
        problem = self._problem_over(self._sets([candidate.rows]))
        harm = (
            leader.envelopes.dual(leader.plan(budget_of(self._ball)).multiplier / 2)
            * leader.weights
        )
        rows = np.argsort(-harm, kind="stable")[:_TRIAL_SAMPLES]
        samples = Dataset(problem.data.x[rows], problem.data.y[rows])
        network = network_of(problem.model((0,) * problem.layers))
        attack = support_around(samples, network.setting, self._ball).attack(network)
        attack.tighten([budget_of(self._ball)], self._step(), _TRIAL_WORK)
        self.check_clock()
        return attack.gap(budget_of(self._ball))

    def _search(self, sets: Sequence[ActionSet], thorough: bool = False) -> None:
        """Search over the known laws and attack the winner, until none can beat the incumbent."""
        problem, limit = self._problem_over(sets), self.work + _THOROUGH_WORK
        if not self._searchable:
            outcome, attacked = minimax(problem, self._ball, self._step())
            self._attacked += attacked - 1
            self._attack(problem, outcome.policy)
            return self._raise_if_stopped(outcome.status)
        for attempt in itertools.count():
            if (self.work >= limit) if thorough else (attempt == _ATTEMPTS):
                return
            recent = [*(one.law for one in self._finalists), *self._laws[-_RECENT_LAWS:]]
            laws = self._laws if thorough else list(dict.fromkeys(recent))
            outcome = search(problem, laws, self._step())
            if outcome.value >= self.value - setting_of(problem).tolerance:
                return self._raise_if_stopped(outcome.status)
            if outcome.status == "optimal" or self.value == math.inf:
                self._attack(problem, outcome.policy, outcome.value)
            self._raise_if_stopped(outcome.status)

    def _attack(self, problem: Problem, policy: Policy, known: float = 0.0) -> None:
        """Attack a policy whose worst case is `known` to be at least so much, and rank it."""
        attack, part = self._support.attack(network_of(problem.model(policy))), self._step()
        whole, least = False, _LEAST_WORK if attack.closes else ATTACK_WORK / 3
        try:
            attack.probe(budget_of(self._ball), part, ATTACK_WORK if attack.closes else _PROBE_WORK)
            whole = part.seconds_left > 0
        finally:
            self._attacked, self.work = self._attacked + 1, self.work + max(part.work, least)
            # An attack cut short flatters its model, so it counts only for want of another.
            if whole or not self._finalists:
                self._rank(self._rows_of(problem, policy), attack, known)

    def _rank(self, rows: Floats, attack: Attack, known: float) -> None:
        """Keep an attack's law, and place its model among the best few by that law's risk."""
        plan, law = attack.plan(budget_of(self._ball)), self._law
        if self._searchable:
            law = self._support.law(plan)
            self._laws.append(law)
        value = plan.value if attack.closes else max(plan.value, known)
        self._latest = _Candidate(rows, attack, value, law)
        ranked = sorted([*self._finalists, self._latest], key=lambda one: one.value)
        self._finalists = ranked[:_FINALISTS]
        self.rows, self.value = self._finalists[0].rows, self._finalists[0].value
