"""A tournament: exact searches over changing action sets, whose winner meets the next ones."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dro_transformer._support import Floats, marked
from dro_transformer.control import Policy, Problem, Solution, samples_of
from dro_transformer.layers import ActionSet, Listed, family_of
from dro_transformer.model import Status, setting_of
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.robust import WassersteinBall, finish, kind_of
from dro_transformer.robust.adversaries import Support
from dro_transformer.search import Run, search

# Policies times samples of 4 tokens and 2 coordinates, in one search. Nearly all sampled policies
# are pruned early, and few of those near the incumbent.
_GIVEN_CELLS = 2e8
_NEAR_CELLS = 2e6
_LARGEST_SET = 2**16
_KEPT_ACTIONS = 64
LEAST_ROOM, _MOST_ROOM = 64, 2500


class OutOfTime(Exception):
    """The time for proposing and searching is spent."""


class Tournament:
    """Minimizes the risk at the ball's centre. Its work ends at `share` of the run's time limit.

    Attributes
    ----------
    rows, value
        The incumbent and its objective, which is infinite before the first search.
    room : int
        About how many policies a search near the incumbent should have.
    """

    def __init__(
        self,
        problem: Problem,
        space: WeightSpace,
        run: Run,
        ball: WassersteinBall | None = None,
        share: float = 1.0,
    ):
        self._problem, self._space, self._run = problem, space, run
        self._deadline = share * (
            math.inf if run.options.time_limit is None else run.options.time_limit
        )
        setting, self._centred_by = setting_of(problem), ball
        self._law = (kind_of(ball) if ball else Support).centred(samples_of(problem), setting)
        scores = space.heads * setting.tokens**2 * setting.dim
        self._cells = len(problem.data) * max(scores, space.size) / 32
        self.room = int(np.clip(_NEAR_CELLS / self._cells, LEAST_ROOM, _MOST_ROOM))
        self.rows, self.value = np.empty((0, space.size)), math.inf

    def check_clock(self) -> None:
        if self.seconds_left == 0:
            raise OutOfTime

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - self._run.seconds, 0.0)

    def search_given(self, sets: Sequence[ActionSet], *, thorough: bool = False) -> None:
        """Search sets that were not made for this incumbent: their first actions, if too many.

        Where an adversary must judge the winners, only a `thorough` search goes on to a proof.
        """
        sets, allowed = list(sets), max(_GIVEN_CELLS / self._cells, 1)
        while math.prod(map(len, sets)) > allowed:
            layer = max(range(len(sets)), key=lambda t: len(sets[t]))
            sets[layer] = sets[layer][: min(len(sets[layer]) * 3 // 4, _LARGEST_SET)]
        self._compete(sets, thorough)

    def search_models(self, models: Sequence[Floats]) -> None:
        """Search all combinations of the layers of the incumbent and of other models.

        Where that would be too many, each model is tried whole.
        """
        if self.value == math.inf or (len(models) + 1) ** self._space.layers > self.room:
            for rows in models:
                self._compete(self._sets([rows]))
        elif models:
            self._compete(self._sets([self.rows, *models]))

    def search_around(self, neighbours: Mapping[int, Floats]) -> None:
        """Search the incumbent with other rows for some of its layers."""
        layers = (np.vstack([row, *neighbours.get(t, ())]) for t, row in enumerate(self.rows))
        self._compete([self._space.action_set(rows) for rows in layers])

    def stop_with(self, rows: Floats) -> None:
        """End all work at once. If there is no incumbent yet, `rows` becomes it."""
        self._deadline = 0.0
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
        return finish(problem.replace(actions=sets), self._centred_by, outcome, self._run)

    def _compete(self, sets: Sequence[ActionSet], thorough: bool = False) -> None:
        problem = self._over(sets)
        outcome = search(problem, [self._law], self._part(self._run.options.gap))
        if (
            outcome.value <= self.value + 1e-3 * setting_of(problem).tolerance
        ):  # sums may round otherwise
            self._won = problem, outcome
            self.rows, self.value = self._rows_of(problem, outcome.policy), outcome.value
        self._heed(outcome.status)

    def _part(self, gap: float = 0.0) -> Run:
        """Return a run for one piece of work, whose size is bounded already."""
        return Run(replace(self._run.options, time_limit=self.seconds_left, gap=gap, progress=None))

    def _heed(self, status: Status) -> None:
        if status == "interrupted":
            raise KeyboardInterrupt
        self.check_clock()

    def _sets(self, models: Sequence[Floats]) -> list[ActionSet]:
        return [self._space.action_set(rows) for rows in np.stack(models, axis=1)]

    def _over(self, sets: Sequence[ActionSet]) -> Problem:
        # Even a given set counts as chosen: it is kept only if the data prefers it to the others.
        chosen = [marked(actions, "chosen", self._space.seen) for actions in sets]
        return self._problem.replace(actions=chosen)

    def _rows_of(self, problem: Problem, policy: Policy) -> Floats:
        chosen = zip(problem.actions, policy, strict=True)
        return np.stack([self._space.rows(actions[index]) for actions, index in chosen])
