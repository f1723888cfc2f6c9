"""The attack over all pairs of grid sequences, at any grid size. Importing this loads numba.

Local search finds harmful moves. Passes of branch and bound then prove that no move does better
than those by more than a slack. The slack shrinks from pass to pass, and a pass without slack is
exact. So there are true bounds at every moment, and memory does not grow with the grid.

Jobs run in rounds against the envelopes as the round found them, and their reports are merged in a
fixed order. So the number of threads changes nothing.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dro_transformer._support import Array, Floats, Ints, at_most, distinct_rows
from dro_transformer.layers import TIE_NUDGE, in_steps
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Envelopes, Plan, Points, join
from dro_transformer.robust.exact.regions import (
    JOB_WORK,
    MatchedRegion,
    Region,
    Report,
    UnmatchedRegion,
)
from dro_transformer.search import Run

_GROUP = 128  # samples that are attacked together
_JOBS = 32  # in one round
_TRIES = 64  # random moves in one job of local search, for each sample and four more
_PYTHON_WORK = 1e4  # spent on a job outside its kernel
_OPENING_WORK = 5e7  # after this, local search goes on only beside the passes
_QUICK_WORK = 3e7  # a pass that cannot cost more is made exact at once
_PRICE_ROOM = 1.05  # an exact pass covers prices this far around the best, which it may move
_CURVE_SLACK = 5e-5  # of D²: in duals at all prices at once, where envelopes are curved
_POLISH_ROUNDS = 100
_DESCENT = (8, 4, 2.5, 1.7, 1.3, 1, 0.5, 0)  # multiples of the best price

Job = Callable[[], Report]
# A plan of work: it yields each round's jobs, and is sent their reports.
Rounds = Generator[list[Job], list[Report], None]


@dataclass(frozen=True, eq=False)
class _Proof:
    """At prices from `least` to `most`, no ``φ_γ`` passes the envelopes' by more than `slacks`."""

    least: float
    most: float
    slacks: Floats  # above any loss for the samples that the pass has not finished


@dataclass(eq=False)
class _Group:
    rows: Ints
    region: Region
    envelopes: Envelopes


class SequenceAttack(Attack):
    """A bracket on the worst case over all pairs of sequences, which `tighten` closes.

    With a `reach` above 0, samples and targets need not be on the grid: see `Continuous`.
    """

    def __init__(
        self,
        network: Network,
        centre: Law,
        cost: GroundCost,
        reach: float,
        placed: Callable[[Points], Points],
    ):
        setting, count = network.setting, len(centre.weights)
        losses = setting.loss(network.outputs(centre.x), centre.y)
        atoms: Array = centre.levels(setting.grid)
        self._inputs, self._reach = in_steps(setting.grid, centre.x), reach
        if reach:
            self._inputs += TIE_NUDGE  # which puts each cell around its level
            atoms = np.stack([atoms[:, 0], in_steps(setting.grid, centre.y)], axis=1)
        self._curved = reach > 0 and cost.moves_targets  # so no list of points makes an envelope
        own = Points(np.arange(count), np.zeros(count), losses, atoms)
        self._placed, self._unmoved = placed, Envelopes(placed(own))
        super().__init__(self._unmoved, centre.weights)
        self._network, self._cost, self._own = network, cost, own
        self._scale = setting.diameter**2
        self._ceiling = _ceiling(setting, own, cost, reach)
        self._groups: list[_Group] = []
        self._proofs: list[_Proof] = []
        self._uppers: dict[float, float] = {}
        self._stale = False  # whether a group's envelopes are ahead of `_envelopes`
        self._goal: object = None
        self._rounds: Rounds | None = None
        self._jobs: list[Job] = []
        self._work, self._seeds = 0.0, 0

    @property
    def envelopes(self) -> Envelopes:
        if self._stale:
            parts = [(group.rows, group.envelopes.vertices) for group in self._groups]
            points = join([part._replace(samples=rows[part.samples]) for rows, part in parts])
            points = points.take(np.argsort(points.samples, kind="stable"))
            self._envelopes = Envelopes(self._placed(points))
            self._stale = False
        return self._envelopes

    def plan(self, budget: float) -> Plan:
        # A sample on the edge of its cell can leave it at any cost above 0, but not for free.
        envelopes = self._unmoved if self._reach and budget == 0 else self.envelopes
        return envelopes.spend(self.weights, budget)

    def dual(self, price: float) -> Floats:
        bound = self._ceiling.dual(price)
        for proof in self._proofs:
            if price >= proof.least:  # φ_γ only falls as γ grows past `most`
                proved = self.envelopes.dual(min(price, proof.most)) + proof.slacks
                bound = np.minimum(bound, proved)
        return bound

    def upper(self, budget: float) -> float:
        plan = self.plan(budget)
        if budget == 0 and self._reach:
            return plan.value
        prices = {min(max(plan.price, proof.least), proof.most) for proof in self._proofs}
        prices.add(self._ceiling.spend(self.weights, budget).price)
        bound = min(price * budget + float(self.weights @ self.dual(price)) for price in prices)
        bound = self._uppers[budget] = min(bound, self._uppers.get(budget, math.inf))
        lower = at_most(plan.value, bound, 1e-9 * self._scale)
        return plan.value if bound - lower <= 1e-12 * self._scale else bound

    def tighten(self, budgets: Sequence[float], run: Run, work: float = math.inf) -> None:
        def done() -> bool:
            return all(self.gap(budget) <= run.options.gap for budget in budgets)

        def report() -> None:
            run.report("attacking", None, self.plan(budgets[-1]).value, self.upper(budgets[-1]))

        if not done():
            self._drive(
                (tuple(budgets), run.options.gap), self._close(budgets, done), run, work, report
            )

    def tighten_duals(self, prices: Floats, budget: float, run: Run, work: float) -> None:
        def settle() -> Rounds:
            yield from self._open(steps=3)
            # A high price confines the proof to the samples' neighbourhoods, so those come first.
            best = 0.0 if self._sweep_work <= _QUICK_WORK else self.plan(budget).price
            floors = {
                prices[prices >= best * factor].min(initial=prices.max()) for factor in _DESCENT
            }
            for floor in sorted(floors, reverse=True):
                yield from self._pass(
                    float(floor), math.inf, _CURVE_SLACK * self._scale * self._curved
                )

        self._drive("duals", settle(), run, work, lambda: run.report("attacking"))

    def steepest(self, run: Run) -> tuple[float, bool]:
        def settle() -> Rounds:
            yield from self._open()
            yield from self._pass(self.plan(0.0).price, math.inf, 0.0)

        if self._drive("steepest", settle(), run, math.inf, lambda: run.report("attacking")):
            return self.plan(0.0).price, True
        return self._ceiling.spend(self.weights, 0.0).price, False

    def _drive(
        self, goal: object, rounds: Rounds, run: Run, work: float, report: Callable[[], None]
    ) -> bool:
        """Run rounds up to a limit, and tell if they ended. An unchanged goal continues its own."""
        if goal == self._goal and self._rounds is not None:
            rounds = self._rounds
        else:
            self._goal, self._jobs = goal, next(rounds, [])
        self._rounds, limit, reported = None, self._work + work, -math.inf
        pool = ThreadPoolExecutor(run.options.thread_count, thread_name_prefix="dro-attack")
        try:
            while self._jobs:
                if run.stop_reason() or self._work >= limit:
                    self._rounds = rounds
                    return False
                if run.options.progress is not None and run.seconds - reported > 0.5:
                    report()
                    reported = run.seconds
                found = pool.map(lambda job: job() if run.seconds_left > 0 else None, self._jobs)
                reports = [one for one in found if one is not None]
                if len(reports) == len(self._jobs):  # else the time ran out within the round
                    spent = sum(_PYTHON_WORK + one.work for one in reports)
                    self._work, run.work = self._work + spent, run.work + spent
                    try:
                        self._jobs = rounds.send(reports)
                    except StopIteration:
                        break
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return True

    def _close(self, budgets: Sequence[float], done: Callable[[], bool]) -> Rounds:
        """Prove ever smaller gaps."""
        yield from self._open()
        widest = max(self.gap(budget) for budget in budgets)
        rise = min(self.plan(budget).price * budget for budget in budgets if budget > 0)
        schedule = self._schedule(widest / 2, rise)
        while not done():
            gap = next(schedule)
            prices = {b: self.plan(b).price for b in budgets if self.gap(b) > gap}
            if prices and gap == 0 and self._curved:
                for budget in prices:
                    yield from self._polish(budget)
                    yield from self._pass(self.plan(budget).price, self.plan(budget).price, 0.0)
            elif prices and gap == 0:
                least, most = min(prices.values()), max(prices.values())
                yield from self._pass(least / _PRICE_ROOM, most * _PRICE_ROOM, 0.0)
            elif prices:
                # Half of the gap buys a higher price, which helps far from the samples, and half a
                # slack, which helps near them.
                raised = [price + gap / 2 / budget for budget, price in prices.items()]
                yield from self._pass(min(raised), max(raised), gap / 2)

    def _polish(self, budget: float) -> Rounds:
        """Move the targets of the known inputs until they are the best at the budget's price."""
        for _ in range(_POLISH_ROUNDS):
            price, jobs = self.plan(budget).price, list[Job]()
            for group in self._groups:
                majorant = group.envelopes.majorant(price, price, 1e-14 * self._scale)
                samples, _, _, atoms = group.envelopes.vertices
                rows = distinct_rows(
                    np.column_stack([samples, atoms[:, 0].reshape(len(atoms), -1)])
                )[0]
                jobs.append(partial(group.region.attempt, majorant, samples[rows], atoms[rows]))
            reports = yield jobs
            for group, report in zip(self._groups, reports, strict=True):
                self._merge(group, [report])
            if not any(len(report.points.samples) for report in reports):
                return

    def _schedule(self, gap: float, rise: float) -> Iterator[float]:
        """Yield a gap for each pass, so that each takes about four times the work of the last.

        A gap saves little work once it is small beside both what one level does to the loss and
        the `rise` that the budget buys, so from there on it is 0.
        """
        level = self._network.setting.diameter * float(self._network.setting.grid.step.min())
        finest = max(min(level / 20, rise / 4), level / 1000)
        factor, last = 2.0, math.inf
        while gap > finest and self._sweep_work > _QUICK_WORK:
            before = self._work
            yield gap
            work = self._work - before + _JOBS * JOB_WORK
            growth, last = max(work / last, 2.0), work
            factor = min(max(factor ** (math.log(4) / math.log(growth)), 1.1), 5.0)
            gap /= factor
        while True:
            yield 0.0

    @cached_property
    def _sweep_work(self) -> float:
        return sum(group.region.sweep_work() for group in self._groups)

    def _open(self, steps: int = 24) -> Rounds:
        """Group the samples, and find their first harmful moves."""
        if self._groups:
            return
        own, setting = self._own, self._network.setting
        kind = MatchedRegion if setting.matched else UnmatchedRegion
        self._groups = [
            _Group(
                rows,
                kind(self._network, self._cost, own.atoms[rows], self._inputs[rows], self._reach),
                Envelopes(own.take(rows)._replace(samples=np.arange(len(rows)))),
            )
            for rows in _groups(own.atoms[:, 0][..., ~setting.movable])
        ]
        for step in range(steps):
            before = self.envelopes.dual(0.0).sum()
            for start in range(0, len(self._groups), _JOBS):
                groups = self._groups[start : start + _JOBS]
                reports = yield [self._climb(group) for group in groups]
                for group, report in zip(groups, reports, strict=True):
                    self._merge(group, [report])
            stalled = step >= 5 and self.envelopes.dual(0.0).sum() <= before * 1.001
            if stalled or self._work > min(self._sweep_work / 4, _OPENING_WORK):
                return

    def _climb(self, group: _Group) -> Job:
        # The slack keeps envelopes small on a fine grid.
        majorant = group.envelopes.majorant(0.0, math.inf, 1e-7 * self._scale)
        count = max(min(_TRIES * (len(group.rows) + 4), 2**16 // group.region.weights.size), 1)
        self._seeds += 1
        return partial(group.region.climb, majorant, group.envelopes.vertices, count, self._seeds)

    def _pass(self, least: float, most: float, slack: float) -> Rounds:
        """Prove that each ``φ_γ``, in a range of prices, is within `slack` of the envelopes'."""
        proof = _Proof(least, most, np.full(len(self.weights), 2 * self._scale))
        self._proofs.append(proof)
        waiting = self._groups[::-1]
        stacks: list[tuple[_Group, Floats]] = []
        while stacks or waiting:
            while waiting and len(stacks) < _JOBS:
                group = waiting.pop()
                stacks.append((group, group.region.root()[None]))
            _share_out(stacks)
            groups = list(dict.fromkeys(group for group, _ in stacks))
            # The last term is room for rounding: a point on an envelope must not pass its majorant.
            majorants = {
                g: g.envelopes.majorant(least, most, slack + 1e-14 * self._scale) for g in groups
            }
            owners = [group for group, _ in stacks]
            jobs: list[Job] = [
                partial(g.region.explore, majorants[g], boxes) for g, boxes in stacks
            ]
            if len(stacks) == _JOBS:
                owners.append(self._groups[self._seeds % len(self._groups)])
                jobs.append(self._climb(owners[-1]))
            reports = list(zip(owners, (yield jobs), strict=True))
            for group in dict.fromkeys(owners):
                self._merge(group, [report for owner, report in reports if owner is group])
            stacks = [(group, report.boxes) for group, report in reports if len(report.boxes)]
            for group in set(groups).difference(group for group, _ in stacks):
                proof.slacks[group.rows] = slack

    def _merge(self, group: _Group, reports: list[Report]) -> None:
        if parts := [report.points for report in reports if len(report.points.samples)]:
            self._stale = True
            group.envelopes = Envelopes.of(join([group.envelopes.vertices, *parts]))


def _groups(unmovable: Array) -> list[Ints]:
    """Split the samples into small groups that agree on their unmovable coordinates."""
    keys = np.pad(unmovable.reshape(len(unmovable), -1), ((0, 0), (1, 0)))
    _, kinds, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    alike = np.split(np.argsort(kinds.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    return [part for rows in alike for part in np.array_split(rows, -(-len(rows) // _GROUP))]


def _share_out(stacks: list[tuple[_Group, Floats]]) -> None:
    """Make more jobs, up to a full round, from the largest boxes of the tallest stacks."""
    while len(stacks) < _JOBS:
        tallest = max(range(len(stacks)), key=lambda index: len(stacks[index][1]))
        group, boxes = stacks[tallest]
        if len(boxes) == 1:
            return
        stacks[tallest] = group, boxes[1:]
        stacks.append((group, boxes[:1]))


def _ceiling(setting: Setting, own: Points, cost: GroundCost, reach: float) -> Envelopes:
    """Return envelopes above the true ones: the shortest move buys the greatest possible loss."""
    step, top = setting.grid.step, setting.grid.levels - 1
    if reach:
        shortest = 0.0
    elif setting.matched:
        shortest = step.min() * math.sqrt(setting.metric.masses.min())
    else:  # a unit of mass changes its token, or its position if that has a price
        across = math.sqrt(setting.position_weight) / setting.tokens or math.inf
        shortest = min(step.min(), across) / math.sqrt(setting.resolution)
    y = own.atoms[:, 1] * (not cost.moves_targets)
    greatest = np.maximum(y, top - y) ** 2 @ setting.loss.prices @ setting.loss.masses
    costs = np.full(len(y), (shortest * min(cost.label_weight, 1.0)) ** cost.order)
    return Envelopes.of(join([own, own._replace(costs=costs, losses=greatest)]))
