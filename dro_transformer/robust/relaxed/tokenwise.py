"""The attack whose cost grows only in proportion to the tokens. Importing this loads numba.

Each round splits the shells that decide the upper bound, and climbs from them and from the best
places known. Jobs see the state as the round found it, so the number of workers changes nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import Floats, Ints, at_most
from dro_transformer.layers.reach import SHIFTS
from dro_transformer.robust.envelopes import Attack, Envelopes, Points, join
from dro_transformer.robust.relaxed.ascent import Starts, Territory, climb, start_work
from dro_transformer.robust.relaxed.kernels import FAR, HIGH, LOW
from dro_transformer.robust.relaxed.subdomains import Shells
from dro_transformer.search import Run, results_in_time

_LEAST_ROUND, _MOST_ROUND = 48, 2048  # shells
_CLIMBING = 0.15  # of the work
_LEAST_CLIMB, _JOB_WORK = 1e6, 4e6
_CLOSE_ENOUGH = 1.25  # for a certificate, whose sampling error comes on top
_MOST_STARTS, _PYTHON_WORK = 16, 1e5  # in a round, for each sample; of a job, however small
_PROBES = 3  # rounds
_HASTE = 32  # how much sooner a run without a time limit ends
_DISCOUNT, _SLACK = 0.85, 0.25


class TokenwiseAttack(Attack):
    """A bracket that narrows for as long as it is given, and seldom closes. Atoms are real.

    If it `leads`, nothing else will close the bracket, so a run without a time limit ends sooner.
    """

    closes = False

    def __init__(self, territory: Territory, leads: bool = True):
        super().__init__(Envelopes(territory.own), territory.centre.weights)
        self._territory, self._shells = territory, Shells(territory)
        self._rounds, self._bounding, self._climbing = 0, 0.0, 0.0
        self._charge = _HASTE if leads else 1

    @property
    def work(self) -> float:
        return self._bounding + self._climbing

    @property
    def ceiling(self) -> Envelopes:
        """Envelopes that are proved to lie above the true ones."""
        return self._shells.envelopes

    def upper(self, budget: float) -> float:
        found, tolerance = self.plan(budget).value, self._territory.network.setting.tolerance
        bound = self.ceiling.spend(self.weights, budget).value if budget else found
        return found if bound - at_most(found, bound, 1e3 * tolerance) <= tolerance else bound

    def dual(self, price: float) -> Floats:
        return self.ceiling.dual(price)

    def tighten(self, budgets: Sequence[float], run: Run, work: float = math.inf) -> None:
        limit = self.work + work
        while self.work < limit and not run.stop_reason():
            if not (left := [budget for budget in budgets if self.gap(budget) > run.options.gap]):
                return
            self.advance(left[self._rounds % len(left)], run)
            run.report("attacking", None, self.plan(budgets[-1]).value, self.upper(budgets[-1]))

    def probe(self, budget: float, run: Run, work: float) -> None:
        before = self.work
        for _ in range(_PROBES):
            jobs = self._climbs(np.empty(0, np.int64), self.plan(budget).price, work / _PROBES)
            self._gather(results_in_time(jobs, run))
        run.work += self.work - before

    def tighten_duals(self, prices: Floats, budget: float, run: Run, work: float) -> None:
        limit = self.work + work
        while self.work < limit and not run.stop_reason():
            if self.upper(budget) <= _CLOSE_ENOUGH * self.plan(budget).value:
                return
            self.advance(budget, run)
            run.report("attacking")

    def steepest(self, run: Run) -> tuple[float, bool]:
        return math.inf, False

    def advance(self, budget: float, run: Run) -> None:
        """Do one round."""
        shells, before = self._shells, self.work
        found, proved = self.plan(budget).price, self.ceiling.spend(self.weights, budget).price
        # The gap is a difference of prices, which long moves decide, and a slack at the higher
        # price, which short ones do. Those are fewer, so the slack is kept the smaller part.
        rise = max(proved - found, 0.0)
        slack = self.gap(budget) - rise * budget
        price = found + rise * (1 / _DISCOUNT if slack > _SLACK * rise * budget else _DISCOUNT)
        count = min(max(len(shells.leaves.samples) // 12, _LEAST_ROUND), _MOST_ROUND)
        rows, by_length = shells.choose(price, self.envelopes.dual(price), count)
        owed = _CLIMBING * self.work - self._climbing
        opening = self._rounds < 2 or not len(rows)
        climbs = self._climbs(rows, found, _JOB_WORK if opening else owed)
        halves, parts, jobs = shells.split(rows, by_length)
        reports = results_in_time([*climbs, *jobs], run)
        points, bounded = reports[: len(climbs)], reports[len(climbs) :]
        self._bounding += sum(work for _, _, work in bounded) + 10 * len(shells.leaves.samples)
        self._gather(points)
        shells.replace(rows, halves, parts, bounded)
        run.work += self._charge * (self.work - before)

    def _gather(self, points: list[Points]) -> None:
        self._envelopes = Envelopes.of(join([self.envelopes.vertices, *points]))
        self._rounds += 1

    def _climbs(self, rows: Ints, price: float, work: float) -> list[Callable[[], Any]]:
        """Return jobs that spend about `work` on climbing, if that is enough to be worth it."""
        each = start_work(self._territory)
        if work < max(_LEAST_CLIMB, each) and self._rounds >= 2 and len(rows):
            return []
        rng, jobs = np.random.default_rng(self._rounds), []
        work = min(work, each * _MOST_STARTS * (len(self.weights) + 2))
        for _ in range(shares := math.ceil(work / max(_JOB_WORK, each))):
            starts = self._starts(rows, price, math.ceil(work / shares / each), rng)
            jobs.append(partial(climb, self._territory, starts, price, int(rng.integers(2**62))))
            self._climbing += max(each * len(starts.samples), _PYTHON_WORK)
        return list(jobs)

    def _starts(self, rows: Ints, price: float, count: int, rng: np.random.Generator) -> Starts:
        """Start at random, in the shells `rows`, and at the known places that nearly pay."""
        territory, setting = self._territory, self._territory.network.setting
        x, kinds = territory.centre.x, rng.random(count)
        samples = rng.choice(len(x), count, p=self.weights / self.weights.sum())
        widest = float(np.linalg.norm((setting.grid.high - setting.grid.low) * setting.movable))
        lengths = 0.7 * widest * 40 ** -(rng.random(count) ** 2)
        moves = rng.standard_normal((count, *x.shape[1:])) * rng.random((count, 1, 1))
        moves += rng.standard_normal((count, 1, setting.dim))
        moves *= lengths[:, None, None]
        if len(rows) and self._rounds >= 2:
            hinted = np.flatnonzero(kinds < 0.35)
            leaves = self._shells.leaves.take(rng.choice(rows, len(hinted)))
            samples[hinted], lengths[hinted] = leaves.samples, leaves.shells[:, FAR]
            moves[hinted] = (
                0.1 * rng.standard_normal(moves[hinted].shape) * lengths[hinted, None, None]
            )
            shifts = rng.uniform(leaves.shells[:, LOW:HIGH], leaves.shells[:, HIGH:])
            for axis, c in enumerate(np.flatnonzero(setting.movable)[:SHIFTS]):
                moves[hinted, :, c] += shifts[:, axis, None]
        known = self.envelopes.vertices
        if len(moved := np.flatnonzero(known.costs)):
            rise = (known.losses - self.envelopes.dual(price)[known.samples])[moved]
            ranked = moved[np.argsort(-rise / known.costs[moved], kind="stable")]
            again = np.flatnonzero(kinds > 0.6)
            places = known.take(ranked[(len(ranked) * rng.random(len(again)) ** 4).astype(int)])
            # A move that harms one sample often harms another.
            samples[again] = np.where(rng.random(len(again)) < 0.7, places.samples, samples[again])
            moves[again] = places.atoms[:, 0] - x[places.samples]
            stretch = np.exp(rng.normal(0, 0.2, len(again)))
            lengths[again] = np.sqrt(territory.squared(moves[again])) * stretch
        return Starts(samples, lengths, moves)
