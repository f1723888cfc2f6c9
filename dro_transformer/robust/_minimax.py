"""Minimizing the worst-case risk over policies.

The ball does not depend on the policy, so the largest risk over any laws in it bounds every
policy's worst case from below. The exact search minimizes that, the adversary attacks the winner,
and its law joins the others, until the winner's worst case meets the bound.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from dro_transformer._arrays import Array
from dro_transformer._errors import warn
from dro_transformer.control._enumerate import policies_below
from dro_transformer.control._problem import Law, Policy, Problem
from dro_transformer.control._run import WORK_LIMIT, Run
from dro_transformer.control._search import search
from dro_transformer.control._solution import Outcome
from dro_transformer.model._provenance import Status
from dro_transformer.robust._adversary import Adversary, catching_interrupt
from dro_transformer.robust._attack import Attack
from dro_transformer.robust._ball import WassersteinBall
from dro_transformer.robust._measures import MeasureTable

_FIRST_WORK = 3e6  # spent on a winner before its law is judged
_ATTACK_SHARE = 0.25  # of a limit, which searches leave for bounding the last winner's worst case
_HINTS = 8


class Attacks:
    """The attacks on one problem's policies. All balls of one shape may share them."""

    def __init__(self, problem: Problem, ball: WassersteinBall):
        self._problem = problem
        self.adversary = Adversary(problem._setting, problem._law, ball)
        self.made: dict[Policy, Attack] = {}

    def on(self, policy: Policy) -> Attack:
        if policy not in self.made:
            self.made[policy] = self.adversary.attack(self._problem.model(policy))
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
    if ball._budget == 0:
        return search(problem, [problem._law], run, hints=hints), 0
    game = _Game(problem, ball._budget, run, hints, attacks)
    status: Status = "interrupted"
    with catching_interrupt():
        table = attacks.adversary.table
        status = game.enumerate(table) if isinstance(table, MeasureTable) else game.play()
    outcome, run.work = game.outcome(status), game.run.work
    if status == "bracketed":
        warn(
            "The adversary could not close its bounds within the default amount of work. The "
            f"optimum is between {outcome.lower_bound:.6g} and {outcome.value:.6g}. Give a time "
            "limit to go further, or use fewer levels."
        )
    return outcome, len(game.attacked)


class _Game:
    """The state of the loop, which is also what a checkpoint holds."""

    def __init__(
        self, problem: Problem, budget: float, run: Run, hints: Sequence[Policy], attacks: Attacks
    ):
        self.problem, self.budget, self.attacks = problem, budget, attacks
        # Half of the accepted gap goes to the search, and half to the adversary.
        self.run, self.gap = copy.copy(run), run.gap
        self.run.gap /= 2
        self.hints, self.known = list(hints), set(attacks.made)
        self.winner: Policy | None = None
        self.lower = 0.0
        self.attacked: list[Policy] = []
        self.uppers: dict[Policy, float] = {}  # proved before a checkpoint was written
        self.laws = [problem._law]
        if run.checkpoint is not None and (section := run.checkpoint.get("minimax")):
            self._restore(*section)

    def play(self) -> Status:
        run, tolerance = self.run, self.problem._tolerance
        for policy in self._promising():
            self.laws.append(self._law(policy))
        while True:
            found = self._search()
            if found.status == "interrupted":
                return found.status
            if found.status not in ("optimal", "gap_reached"):
                return self._wind_up(found.status)
            attack, work = self._attack(found.policy), _FIRST_WORK
            while True:
                attack.tighten([self.budget], run, work)
                work *= 2
                beaten = attack.plan(self.budget).value > found.value + tolerance
                left = attack.gap(self.budget)
                if not beaten and left == 0 and found.status == "optimal":
                    return "optimal"
                if self.gap > 0 and self._best()[1] - self.lower <= self.gap:
                    return "gap_reached"
                if reason := run.stop_reason():
                    return "bracketed" if reason == "work_limit" and not beaten else reason
                if beaten:
                    break
                if left <= run.gap:  # only rounding can have kept the gap from being reached
                    return "gap_reached"
            self.laws.append(self._law(found.policy))
            self._save()

    def enumerate(self, table: MeasureTable) -> Status:
        """Attack every policy whose empirical risk leaves it a chance: `search` takes no measures."""
        found, tolerance = self._search(), self.problem._tolerance
        if found.status not in ("optimal", "gap_reached"):
            return found.status
        self._attack(found.policy)
        least = self._best()[1]
        for policy in policies_below(self.problem, least + tolerance, self.run):
            if self.gap > 0 and least - self.lower <= self.gap:
                return "gap_reached"
            if self.run.stop_reason():
                break
            least = min(least, self._attack(policy).upper(self.budget))
            self.run.work += table.costs.size + 40 * table.costs.shape[1]
            self.run.report("attacking", None, self.lower, least)
        if reason := self.run.stop_reason():
            return reason
        values = {policy: one.upper(self.budget) for policy, one in self.attacks.made.items()}
        self.winner = min(policy for policy, value in values.items() if value <= least + tolerance)
        return "optimal"

    def outcome(self, status: Status) -> Outcome:
        if status == "optimal":
            assert self.winner is not None
            value = self.attacks.on(self.winner).upper(self.budget)
            return Outcome(self.winner, value, value, status)
        for policy in [self.winner] if self.winner else self.hints or [(0,) * self.problem.layers]:
            self.attacks.on(policy)
        policy, value = self._best()
        return Outcome(policy, value, min(self.lower, value), status)

    def _search(self) -> Outcome:
        """Search within most of what is left, so that the winner can still be attacked."""
        run, part = self.run, copy.copy(self.run)
        if run.time_limit is not None:
            part.time_limit = run.seconds + (1 - _ATTACK_SHARE) * run.seconds_left
        recent = [] if self.winner is None else [self.winner]
        hints = list(dict.fromkeys([*self.hints, *recent, *self.attacked[-_HINTS:]]))
        found = search(self.problem, self.laws, part, hints=hints, lower_bound=self.lower)
        self.winner, self.lower, run.work = (
            found.policy,
            max(self.lower, found.lower_bound),
            part.work,
        )
        return found

    def _wind_up(self, status: Status) -> Status:
        """Spend what is left on the upper bound of the policy that looks best."""
        assert self.winner is not None
        part, work = copy.copy(self.run), _FIRST_WORK
        part.work = (1 - _ATTACK_SHARE) * WORK_LIMIT
        for policy in [*self.hints, self.winner]:
            self._attack(policy).tighten([self.budget], part, work)
        while not part.stop_reason():
            attack = self.attacks.on(self._promising()[0])
            if attack.gap(self.budget) <= part.gap:
                break
            attack.tighten([self.budget], part, work)
            work *= 2
        return status

    def _attack(self, policy: Policy) -> Attack:
        if policy not in self.known and policy not in self.attacked:
            self.attacked.append(policy)
        return self.attacks.on(policy)

    def _promising(self) -> list[Policy]:
        """Return a few attacked policies, those that have been harmed least first."""
        made = self.attacks.made
        return sorted(made, key=lambda policy: (made[policy].plan(self.budget).value, policy))[
            :_HINTS
        ]

    def _best(self) -> tuple[Policy, float]:
        """Return the policy with the least proved worst case, and that bound."""
        fresh = [
            (attack.upper(self.budget), policy) for policy, attack in self.attacks.made.items()
        ]
        value, policy = min(fresh + [(value, policy) for policy, value in self.uppers.items()])
        return policy, value

    def _law(self, policy: Policy) -> Law:
        plan = self.attacks.on(policy).plan(self.budget)
        return Law(plan.points.atoms[:, 0], plan.points.atoms[:, 1], plan.masses)

    def _save(self) -> None:
        if self.run.checkpoint is not None:
            policy, value = self._best()
            record = {"lower_bound": self.lower, "attacked": self.attacked, "policy": policy}
            laws = self.laws[1:]
            arrays = {
                name: np.concatenate([vars(law)[name] for law in laws]) for name in vars(laws[0])
            }
            sizes = [len(law.weights) for law in laws]
            self.run.checkpoint.put("minimax", record | {"value": value, "sizes": sizes}, arrays)

    def _restore(self, record: dict[str, Any], arrays: dict[str, Array]) -> None:
        self.lower, self.attacked = record["lower_bound"], list(map(tuple, record["attacked"]))
        self.uppers[tuple(record["policy"])] = record["value"]
        cuts = np.cumsum(record["sizes"])[:-1]
        parts = (np.split(arrays[name], cuts) for name in ("x", "y", "weights"))
        self.laws += [Law(*fields) for fields in zip(*parts, strict=True)]
