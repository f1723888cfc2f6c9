"""Minimizing the worst-case risk over policies.

The ball does not depend on the policy, so the largest risk over any laws in it bounds every
policy's worst case from below. The exact search minimizes that, the adversary attacks the winner,
and its law joins the others, until the winner's worst case meets the bound. The floor bounds every
policy too. It costs a second or so, and is computed only for a search that is large, or that stops
short of a proof with time left.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import (
    WORK_LIMIT,
    Array,
    Budget,
    Progress,
    ProgressCallback,
    at_most,
    catching_interrupt,
    warn,
)
from dro_transformer.control import Interrupted, Outcome, Policy, Problem, Solution, make_solution
from dro_transformer.data import seen_by
from dro_transformer.measures import Law
from dro_transformer.model import Status, having_seen, network_of, setting_of
from dro_transformer.robust.ball import WassersteinBall, ball_record, budget_of, support_around
from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.exact.tables import Table
from dro_transformer.robust.floor.floor import transformer_floor
from dro_transformer.search import Checkpoint, policies_below, restored, search, stored

_FIRST_WORK = 3e6  # spent on a winner before its law is judged
_ATTACK_SHARE = 0.25  # of a limit, which searches leave for bounding the last winner's worst case
_SLICE = 1 / 6  # of the time for searching that is left
_HINTS = 8
# A search of more policies times samples, with this much time, begins with the floor.
_QUICK_CELLS, _LONG_SECONDS = 10**8, 3.0
_KEPT_BYTES = 2**26  # of envelopes; older attacks are forgotten, and made again if needed
_MOST_KEPT = 256
_LAW = ("x", "y", "weights")


class Attacks:
    """The attacks on one problem's policies. All balls of one shape may share them."""

    def __init__(self, problem: Problem, ball: WassersteinBall):
        self._problem = problem
        self.support = support_around(problem.data, setting_of(problem), ball)
        self.made: dict[Policy, Attack] = {}

    def on(self, policy: Policy) -> Attack:
        """Return the attack on a policy: the one that was kept, or a new one."""
        if policy not in self.made:
            sizes = [sum(a.nbytes for a in one.envelopes.vertices) for one in self.made.values()]
            while len(sizes) >= _MOST_KEPT or (len(sizes) > 1 and sum(sizes) > _KEPT_BYTES):
                del self.made[next(iter(self.made))], sizes[0]
            self.made[policy] = self.support.attack(network_of(self._problem.model(policy)))
        return self.made[policy]


def minimax(
    problem: Problem,
    ball: WassersteinBall,
    budget: Budget,
    hints: Sequence[Policy] = (),
    attacks: Attacks | None = None,
    checkpoint: Checkpoint | None = None,
) -> tuple[Outcome, int]:
    """Return the policy of least worst-case risk, and how many policies were newly attacked.

    `hints` are policies to try first. `attacks` are earlier ones, which are reused and added to.
    Ctrl-C gives the status "interrupted" instead of raising.
    """
    attacks = attacks or Attacks(problem, ball)
    if budget_of(ball) == 0:
        laws = [attacks.support.centre]
        return search(problem, laws, budget, hints=hints, checkpoint=checkpoint), 0
    loop = _Minimax(problem, ball, budget, hints, attacks, checkpoint)
    status: Status = "interrupted"
    with catching_interrupt(), budget.in_time() as stopped:
        status = loop.alternate() if attacks.support.of_sequences else loop.enumerate()
    outcome = loop.outcome("time_limit" if stopped.happened else status)
    if status == "bracketed" and budget.stop_reason():
        warn(
            "The adversary could not close its bounds within the default amount of work. The "
            f"optimum is between {outcome.lower_bound:.6g} and {outcome.value:.6g}. Give a time "
            "limit to go further."
        )
    return outcome, len(loop.uppers.keys() - loop.known)


class _Minimax:
    """The state of the cutting-plane loop. A checkpoint holds enough to repeat its last search."""

    def __init__(
        self,
        problem: Problem,
        ball: WassersteinBall,
        budget: Budget,
        hints: Sequence[Policy],
        attacks: Attacks,
        checkpoint: Checkpoint | None,
    ):
        self.problem, self.ball, self.attacks = problem, ball, attacks
        self.max_cost, self.checkpoint = budget_of(ball), checkpoint
        relay = budget.progress and partial(self._relay, budget.progress)
        # Half of the gap is for the search, and half for the adversary.
        self.gap, self.tolerance = budget.gap, setting_of(problem).tolerance
        self.budget = budget.replace(gap=self.gap / 2, progress=relay)
        self.hints, self.known = list(hints), set(attacks.made)
        self.winner: Policy = hints[0] if hints else (0,) * problem.layers
        self.lower = 0.0  # on the largest risk over `laws`
        self.floor: float | None = None
        self.uppers: dict[Policy, float] = {}  # a proved bound for each policy that was attacked
        self.laws = [attacks.support.centre]
        if checkpoint is not None and (section := checkpoint.get("minimax")):
            self._restore(*section)

    def alternate(self) -> Status:
        """Alternate a search over the known laws with an attack on its winner, until they agree."""
        budget, deadline, share = self.budget, self._deadline(), _SLICE
        self.laws += [self._law(policy) for policy in self._least_harmed()]
        large = self.problem.policy_count * len(self.problem.data) > _QUICK_CELLS
        if large and (budget.time_limit or math.inf) >= _LONG_SECONDS:
            self._compute_floor()
        # A search that cannot finish is cut into slices, so that it still meets several laws. That
        # would undo a checkpoint's progress, and would let the clock steer a run with a gap.
        sliced = deadline < math.inf and self.checkpoint is None and self.gap == 0
        while True:
            now = budget.seconds
            found = self._search(now + share * (deadline - now) if sliced else deadline)
            if found.status == "interrupted":
                return found.status
            finished = found.status in ("optimal", "gap_reached")
            if not finished and (not sliced or share == 1 or budget.seconds >= deadline):
                return self._bound_best(found.status)
            work = _FIRST_WORK
            while True:
                attack = self._attack(found.policy, budget, work)
                tie = max(self.tolerance, 1e-12 * found.value)  # residuals may dwarf the box
                beaten = attack.plan(self.max_cost).value > found.value + tie
                left, work = attack.gap(self.max_cost), 2 * work
                if not beaten and left == 0 and found.status == "optimal":
                    return "optimal"
                if self._gap_reached():
                    return "gap_reached"
                if reason := budget.stop_reason():
                    stuck = reason == "work_limit" and not beaten
                    return "bracketed" if stuck else self._bound_best(reason)
                if beaten or not finished:
                    break
                if not attack.can_tighten(self.max_cost, budget.gap):
                    # In the first case, only rounding can have kept the gap from being reached.
                    return "gap_reached" if left <= budget.gap else self._bound_best("bracketed")
            # Towards the deadline slices grow, and a winner that stands gets all the time.
            share = _SLICE if beaten and budget.seconds < 0.9 * deadline else 1.0
            if beaten:
                self.laws.append(self._law(found.policy))
                self._save()

    def enumerate(self) -> Status:
        """Attack every policy whose empirical risk is below the best worst case so far.

        This is for the support of measures, whose laws the search does not take.
        """
        budget, tolerance, table = self.budget, self.tolerance, self.attacks.support
        assert isinstance(table, Table)
        found = self._search(self._deadline())
        least = self._attack(found.policy, budget).upper(self.max_cost)
        if found.status not in ("optimal", "gap_reached"):
            return found.status
        work = 1e4 + table.costs.size + 40 * table.costs.shape[1]
        for policy in policies_below(self.problem, least + tolerance, budget):
            if self.gap > 0 and least - self.lower <= self.gap:
                return "gap_reached"
            if budget.stop_reason():
                break
            least = min(least, self._attack(policy, budget).upper(self.max_cost))
            budget.spend(work)
            budget.report("attacking")
        if reason := budget.stop_reason():
            return reason
        self.winner = min(p for p, value in self.uppers.items() if value <= least + tolerance)
        return "optimal"

    def outcome(self, status: Status) -> Outcome:
        """Return the policy with the least proved worst case, and the bounds on the optimum."""
        if status == "optimal":
            value = self.uppers[self.winner]
            return Outcome(self.winner, value, value, status)
        for policy in [self.winner, *self.hints]:
            self._attack(policy, self.budget, 0.0)
        value, policy = min((value, policy) for policy, value in self.uppers.items())
        with catching_interrupt():
            self._compute_floor()
        attack = self.attacks.made.get(policy)
        own = 0.0 if attack is None else attack.plan(self.max_cost).value
        round_off = max(1e3 * self.tolerance, 1e-9 * value)
        least, own = (at_most(low, value, round_off) for low in (self._lower_bound, own))
        return Outcome(policy, value, least, status, own)

    def _compute_floor(self) -> None:
        """Compute the floor, once."""
        if self.floor is None:
            floor = transformer_floor(self.problem, self.ball, self.budget)
            self.floor = 0.0 if floor is None else floor.value

    @property
    def _lower_bound(self) -> float:
        """The best lower bound on the robust optimum."""
        return max(self.lower, self.floor or 0.0)

    def _deadline(self) -> float:
        """Return when searches must end, so that the last winner can still be attacked."""
        limit, quick = self.budget.time_limit, self.attacks.support.quick
        if limit is None or limit == math.inf:
            return math.inf
        return limit - min(_ATTACK_SHARE * limit, 1 + 0.02 * limit if quick else math.inf)

    def _search(self, deadline: float) -> Outcome:
        """Minimize the largest risk over the known laws, until `deadline` on the budget's clock."""
        part = self.budget
        if deadline < math.inf:
            part = part.share(seconds=deadline - part.seconds)
        hints = list(dict.fromkeys([*self.hints, *list(self.uppers)[-_HINTS:]]))
        found = search(
            self.problem,
            self.laws,
            part,
            hints=hints,
            lower_bound=self.lower,
            checkpoint=self.checkpoint,
        )
        self.winner, self.lower = found.policy, max(self.lower, found.lower_bound)
        return found

    def _bound_best(self, status: Status) -> Status:
        """Spend what is left on bounding the policies that look best, and return `status`."""
        timed = self.budget.time_limit is not None
        part = self.budget.share(work=None if timed else _ATTACK_SHARE * WORK_LIMIT)
        work = _FIRST_WORK
        for policy in [self.winner, *self.hints]:
            self._attack(policy, part, work)
        while not part.stop_reason():
            policy = self._least_harmed()[0]
            closed = not self._attack(policy, part, work).can_tighten(self.max_cost, part.gap)
            if closed and policy == self._least_harmed()[0]:
                break
            work *= 1.3
        return status

    def _attack(self, policy: Policy, budget: Budget, work: float = math.inf) -> Attack:
        """Tighten the attack on a policy by about `work`, and record its upper bound."""
        attack = self.attacks.on(policy)
        if work > 0:
            attack.tighten([self.max_cost], budget, work)
        self.uppers[policy] = min(attack.upper(self.max_cost), self.uppers.get(policy, math.inf))
        return attack

    def _gap_reached(self) -> bool:
        """Whether the least proved worst case is within the accepted gap of the lower bound."""
        return self.gap > 0 and min(self.uppers.values()) - self._lower_bound <= self.gap

    def _least_harmed(self) -> list[Policy]:
        """Return a few attacked policies, those with the least lower bounds first."""
        harm = {policy: one.plan(self.max_cost).value for policy, one in self.attacks.made.items()}
        return sorted(harm, key=lambda policy: (harm[policy], policy))[:_HINTS]

    def _relay(self, callback: ProgressCallback, progress: Progress) -> None:
        """Pass a report on with the bounds on the robust optimum, not those of one step."""
        upper = min(self.uppers.values(), default=None)
        callback(replace(progress, lower=self._lower_bound, upper=upper))

    def _law(self, policy: Policy) -> Law:
        """Return the worst law that is known for a policy."""
        return self.attacks.support.law(self.attacks.on(policy).plan(self.max_cost))

    def _save(self) -> None:
        """Write the bounds and the laws to the checkpoint, if there is one."""
        if self.checkpoint is not None:
            laws = self.laws[1:]
            record = {
                "lower_bound": self.lower,
                "uppers": list(self.uppers.items()),
                "sizes": [len(law.weights) for law in laws],
            }
            whole = Law(*(np.concatenate([getattr(law, name) for law in laws]) for name in _LAW))
            arrays = dict(zip(_LAW, stored(whole, self.problem.grid), strict=True))
            self.checkpoint.put("minimax", record, arrays)

    def _restore(self, record: dict[str, Any], arrays: dict[str, Array]) -> None:
        """Read back what `_save` wrote."""
        self.lower = record["lower_bound"]
        self.uppers = {tuple(policy): value for policy, value in record["uppers"]}
        parts = (np.split(arrays[name], np.cumsum(record["sizes"])[:-1]) for name in _LAW)
        self.laws += [restored(x, y, w, self.problem.grid) for x, y, w in zip(*parts, strict=True)]


def finish(
    problem: Problem,
    ball: WassersteinBall | None,
    outcome: Outcome,
    budget: Budget,
    attacked: int = 0,
) -> Solution:
    """Turn an outcome into a solution. Raise if Ctrl-C ended the run, and warn if its work did."""
    make = partial(solution_for, problem, ball, outcome, budget.seconds, attacked)
    try:
        solution = make()
    except KeyboardInterrupt:  # on much data this takes a while, and the search must not be lost
        raise Interrupted(make()) from None
    if solution.status == "interrupted":
        raise Interrupted(solution)
    if solution.status == "work_limit":
        warn(
            "Training stopped at the default amount of work, with the optimum between "
            f"{solution.lower_bound:.6g} and {solution.value:.6g} over its sets of actions. Give a "
            "time limit to go further; an infinite one runs to the end."
        )
    return solution


def solution_for(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, seconds: float, attacked: int
) -> Solution:
    """Return an outcome's solution, whose model records the ball and any scenarios that it saw."""
    if ball is None:
        return make_solution(problem, outcome, seconds, attacked)
    solution = make_solution(problem, outcome, seconds, attacked, **ball_record(ball))
    return replace(solution, model=having_seen(solution.model, seen_by(ball)))
