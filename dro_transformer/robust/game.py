"""Minimizing the worst-case risk over policies.

The ball does not depend on the policy, so the largest risk over any laws in it bounds every
policy's worst case from below. The exact search minimizes that, the adversary attacks the winner,
and its law joins the others, until the winner's worst case meets the bound. The floor bounds every
policy too. It costs a second or so, and is computed only for a run that stops short of a proof.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import (
    Array,
    Progress,
    ProgressCallback,
    at_most,
    catching_interrupt,
    seen_by,
    warn,
)
from dro_transformer.control import (
    Interrupted,
    Outcome,
    Policy,
    Problem,
    Solution,
    make_solution,
    samples_of,
)
from dro_transformer.measures import Law
from dro_transformer.model import Status, having_seen, network_of, setting_of
from dro_transformer.robust.ball import WassersteinBall, ball_record, budget_of, support_around
from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.exact.tables import Table
from dro_transformer.robust.floor.floor import transformer_floor
from dro_transformer.search import WORK_LIMIT, Run, policies_below, restored, search, stored

_FIRST_WORK = 3e6  # spent on a winner before its law is judged
_ATTACK_SHARE = 0.25  # of a limit, which searches leave for bounding the last winner's worst case
_SLICE = 1 / 6  # of the time for searching that is left
_HINTS = 8
# A search of more policies times samples, with this much time, begins with the floor.
_QUICK_CELLS, _LONG_SECONDS = 10**8, 10.0
_KEPT_BYTES = 2**26  # of envelopes; older attacks are forgotten, and made again if needed
_MOST_KEPT = 256
_LAW = ("x", "y", "weights")


class Attacks:
    """The attacks on one problem's policies. All balls of one shape may share them."""

    def __init__(self, problem: Problem, ball: WassersteinBall):
        self._problem = problem
        self.support = support_around(samples_of(problem), setting_of(problem), ball)
        self.made: dict[Policy, Attack] = {}

    def on(self, policy: Policy) -> Attack:
        if policy not in self.made:
            sizes = [sum(a.nbytes for a in one.envelopes.vertices) for one in self.made.values()]
            while len(sizes) >= _MOST_KEPT or (len(sizes) > 1 and sum(sizes) > _KEPT_BYTES):
                del self.made[next(iter(self.made))], sizes[0]
            self.made[policy] = self.support.attack(network_of(self._problem.model(policy)))
        return self.made[policy]


def minimax(
    problem: Problem,
    ball: WassersteinBall,
    run: Run,
    hints: Sequence[Policy] = (),
    attacks: Attacks | None = None,
) -> tuple[Outcome, int]:
    """Return the policy of least worst-case risk, and how many policies were newly attacked.

    `hints` are policies to try first. `attacks` are earlier ones, which are reused and added to.
    Ctrl-C gives the status "interrupted" instead of raising.
    """
    attacks = attacks or Attacks(problem, ball)
    if budget_of(ball) == 0:
        return search(problem, [attacks.support.centre], run, hints=hints), 0
    game = _Game(problem, ball, run, hints, attacks)
    status: Status = "interrupted"
    with catching_interrupt():
        status = game.play() if attacks.support.of_sequences else game.enumerate()
    outcome, run.work = game.outcome(status), game.run.work
    if status == "bracketed":
        warn(
            "The adversary could not close its bounds within the default amount of work. The "
            f"optimum is between {outcome.lower_bound:.6g} and {outcome.value:.6g}. Give a time "
            "limit to go further."
        )
    return outcome, len(game.uppers.keys() - game.known)


class _Game:
    """The state of the loop. A checkpoint holds enough of it to repeat the current search."""

    def __init__(
        self,
        problem: Problem,
        ball: WassersteinBall,
        run: Run,
        hints: Sequence[Policy],
        attacks: Attacks,
    ):
        self.problem, self.ball, self.attacks = problem, ball, attacks
        self.budget = budget_of(ball)
        relay = run.options.progress and partial(self._relay, run.options.progress)
        # Half of the gap is for the search, and half for the adversary.
        self.gap, self.tolerance = run.options.gap, setting_of(problem).tolerance
        self.run = replace(run, options=replace(run.options, gap=self.gap / 2, progress=relay))
        self.hints, self.known = list(hints), set(attacks.made)
        self.winner: Policy = hints[0] if hints else (0,) * problem.layers
        self.lower = 0.0  # on the largest risk over `laws`
        self.floor: float | None = None
        self.uppers: dict[Policy, float] = {}  # a proved bound for each policy that was attacked
        self.laws = [attacks.support.centre]
        if run.checkpoint is not None and (section := run.checkpoint.get("minimax")):
            self._restore(*section)

    def play(self) -> Status:
        run, deadline, share = self.run, self._deadline(), _SLICE
        self.laws += [self._law(policy) for policy in self._promising()]
        large = self.problem.policy_count * len(self.problem.data) > _QUICK_CELLS
        if large and (run.options.time_limit or math.inf) >= _LONG_SECONDS:
            self._lay_floor()
        # A search that cannot finish is cut into slices, so that it still meets several laws. That
        # would undo a checkpoint's progress, and would let the clock steer a run with a gap.
        sliced = deadline < math.inf and run.checkpoint is None and self.gap == 0
        while True:
            now = run.seconds
            found = self._search(now + share * (deadline - now) if sliced else deadline)
            if found.status == "interrupted":
                return found.status
            finished = found.status in ("optimal", "gap_reached")
            if not finished and (not sliced or share == 1 or run.seconds >= deadline):
                return self._wind_up(found.status)
            work = _FIRST_WORK
            while True:
                attack = self._attack(found.policy, run, work)
                beaten = attack.plan(self.budget).value > found.value + self.tolerance
                left, work = attack.gap(self.budget), 2 * work
                if not beaten and left == 0 and found.status == "optimal":
                    return "optimal"
                if self._gap_reached():
                    return "gap_reached"
                if reason := run.stop_reason():
                    stuck = reason == "work_limit" and not beaten
                    return "bracketed" if stuck else self._wind_up(reason)
                if beaten or not finished:
                    break
                if (
                    left <= run.options.gap
                ):  # only rounding can have kept the gap from being reached
                    return "gap_reached"
            # Towards the deadline slices grow, and a winner that stands gets all the time.
            share = _SLICE if beaten and run.seconds < 0.9 * deadline else 1.0
            if beaten:
                self.laws.append(self._law(found.policy))
                self._save()

    def enumerate(self) -> Status:
        """Attack each policy that its empirical risk leaves a chance: no search takes measures."""
        run, tolerance, table = self.run, self.tolerance, self.attacks.support
        assert isinstance(table, Table)
        found = self._search(self._deadline())
        least = self._attack(found.policy, run).upper(self.budget)
        if found.status not in ("optimal", "gap_reached"):
            return found.status
        work = 1e4 + table.costs.size + 40 * table.costs.shape[1]
        for policy in policies_below(self.problem, least + tolerance, run):
            if self.gap > 0 and least - self.lower <= self.gap:
                return "gap_reached"
            if run.stop_reason():
                break
            least = min(least, self._attack(policy, run).upper(self.budget))
            run.work += work
            run.report("attacking")
        if reason := run.stop_reason():
            return reason
        self.winner = min(p for p, value in self.uppers.items() if value <= least + tolerance)
        return "optimal"

    def outcome(self, status: Status) -> Outcome:
        if status == "optimal":
            value = self.uppers[self.winner]
            return Outcome(self.winner, value, value, status)
        for policy in [self.winner, *self.hints]:
            self._attack(policy, self.run, 0.0)
        value, policy = min((value, policy) for policy, value in self.uppers.items())
        with catching_interrupt():
            self._lay_floor()
        attack = self.attacks.made.get(policy)
        own = 0.0 if attack is None else attack.plan(self.budget).value
        least, own = (at_most(low, value, 1e3 * self.tolerance) for low in (self._least, own))
        return Outcome(policy, value, least, status, own)

    def _lay_floor(self) -> None:
        if self.floor is None:
            floor = transformer_floor(self.problem, self.ball, self.run.options)
            self.floor = 0.0 if floor is None else floor.value

    @property
    def _least(self) -> float:
        """The best lower bound on the robust optimum."""
        return max(self.lower, self.floor or 0.0)

    def _deadline(self) -> float:
        """Return when searches must end, so that the last winner can still be attacked."""
        limit, quick = self.run.options.time_limit, self.attacks.support.quick
        if limit is None or limit == math.inf:
            return math.inf
        return limit - min(_ATTACK_SHARE * limit, 1 + 0.02 * limit if quick else math.inf)

    def _search(self, deadline: float) -> Outcome:
        part = self.run.until(deadline) if deadline < math.inf else replace(self.run)
        hints = list(dict.fromkeys([*self.hints, *list(self.uppers)[-_HINTS:]]))
        found = search(self.problem, self.laws, part, hints=hints, lower_bound=self.lower)
        self.winner, self.lower = found.policy, max(self.lower, found.lower_bound)
        self.run.work = part.work
        return found

    def _wind_up(self, status: Status) -> Status:
        """Spend what is left on the upper bounds of the policies that look best."""
        part, work = replace(self.run, work=(1 - _ATTACK_SHARE) * WORK_LIMIT), _FIRST_WORK
        for policy in [self.winner, *self.hints]:
            self._attack(policy, part, work)
        while not part.stop_reason():
            policy = self._promising()[0]
            closed = self._attack(policy, part, work).gap(self.budget) <= part.options.gap
            if closed and policy == self._promising()[0]:
                break
            work *= 1.3
        return status

    def _attack(self, policy: Policy, run: Run, work: float = math.inf) -> Attack:
        attack = self.attacks.on(policy)
        if work > 0:
            attack.tighten([self.budget], run, work)
        self.uppers[policy] = min(attack.upper(self.budget), self.uppers.get(policy, math.inf))
        return attack

    def _gap_reached(self) -> bool:
        return self.gap > 0 and min(self.uppers.values()) - self._least <= self.gap

    def _promising(self) -> list[Policy]:
        """Return a few attacked policies, those that have been harmed least first."""
        harm = {policy: one.plan(self.budget).value for policy, one in self.attacks.made.items()}
        return sorted(harm, key=lambda policy: (harm[policy], policy))[:_HINTS]

    def _relay(self, callback: ProgressCallback, progress: Progress) -> None:
        """Pass a report on with the bounds on the robust optimum, not those of one step."""
        upper = min(self.uppers.values(), default=None)
        callback(replace(progress, lower=self._least, upper=upper))

    def _law(self, policy: Policy) -> Law:
        return self.attacks.support.law(self.attacks.on(policy).plan(self.budget))

    def _save(self) -> None:
        if self.run.checkpoint is not None:
            laws = self.laws[1:]
            record = {
                "lower_bound": self.lower,
                "uppers": list(self.uppers.items()),
                "sizes": [len(law.weights) for law in laws],
            }
            whole = Law(*(np.concatenate([getattr(law, name) for law in laws]) for name in _LAW))
            arrays = dict(zip(_LAW, stored(whole, self.problem.grid), strict=True))
            self.run.checkpoint.put("minimax", record, arrays)

    def _restore(self, record: dict[str, Any], arrays: dict[str, Array]) -> None:
        self.lower = record["lower_bound"]
        self.uppers = {tuple(policy): value for policy, value in record["uppers"]}
        parts = (np.split(arrays[name], np.cumsum(record["sizes"])[:-1]) for name in _LAW)
        self.laws += [restored(x, y, w, self.problem.grid) for x, y, w in zip(*parts, strict=True)]


def finish(
    problem: Problem, ball: WassersteinBall | None, outcome: Outcome, run: Run, attacked: int = 0
) -> Solution:
    """Turn an outcome into a solution. Raise if Ctrl-C ended the run, and warn if its work did."""
    make = partial(solution_for, problem, ball, outcome, run.seconds, attacked)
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
