"""The attack over all pairs of grid sequences, at any grid size. Importing this loads numba.

Local search finds harmful moves. Passes of branch and bound then prove that no move does better
than those by more than a slack. The slack shrinks from pass to pass, and a pass without slack is
exact. So there are true bounds at every moment, and memory does not grow with the grid.

Jobs run in rounds against the envelopes as the round found them, and their reports are merged in a
fixed order. So the number of threads changes nothing.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dro_transformer._support import Array, Budget, Floats, Ints, at_most, distinct_rows
from dro_transformer.layers import TIE_NUDGE, in_steps, to_levels
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Envelopes, Points, join
from dro_transformer.robust.exact.regions import (
    JOB_WORK,
    MatchedRegion,
    Region,
    Report,
    UnmatchedRegion,
)
from dro_transformer.robust.support import largest_losses, unmoved_points

_GROUP = 128  # samples that are attacked together
_JOBS = 32  # in one round
_TRIES = 64  # random moves in one job of local search, for each sample and four more
_PYTHON_WORK = 1e4  # spent on a job outside its kernel
_OPENING_WORK = 5e7  # after this, local search goes on only beside the passes
_QUICK_WORK = 3e7  # a pass that cannot cost more is made exact at once
_MULTIPLIER_ROOM = 1.05  # an exact pass covers this factor around the best, which it may move
_CURVE_SLACK = 5e-5  # of D²: in duals at all multipliers at once, on curved envelopes
_REFIT_ROUNDS = 100
_DESCENT = (8, 4, 2.5, 1.7, 1.3, 1, 0.5, 0)  # multiples of the best multiplier

Job = Callable[[], Report]
# A plan of work: it yields each round's jobs, and is sent their reports.
Rounds = Generator[list[Job], list[Report], None]


@dataclass(frozen=True, eq=False)
class _Proof:
    """For ``γ`` from `least` to `most`, no ``φ_γ`` exceeds the envelopes' by over `slacks`."""

    least: float
    most: float
    slacks: Floats  # above any loss for the samples that the pass has not finished


@dataclass(eq=False)
class _Group:
    """Samples that are attacked together, with their envelopes in levels and steps."""

    rows: Ints
    region: Region
    envelopes: Envelopes


class BranchAndBound(Attack):
    """A bracket on the worst case over all pairs of sequences, which `tighten` closes.

    With a `half_cell` above 0, samples and targets need not be on the grid: see
    `Continuous`. It covers the Transformer alone, without a linear path.
    """

    closes = True

    def __init__(
        self,
        network: Network,
        centre: Law,
        cost: GroundCost,
        half_cell: float,
        placed: Callable[[Points], Points],
    ):
        setting = network.setting
        grid = network.setting.grid
        unmoved = unmoved_points(network, centre)
        envelopes = Envelopes(unmoved)
        super().__init__(envelopes, centre.weights, envelopes if half_cell else None)
        atoms = np.stack([to_levels(grid, centre.x), in_steps(grid, centre.y)], axis=1)
        self._network, self._cost, self._own = network, cost, unmoved._replace(atoms=atoms)
        self._placed, self._half_cell = placed, half_cell
        # The nudge puts each cell around its level.
        self._inputs = in_steps(grid, centre.x) + (TIE_NUDGE if half_cell else 0.0)
        self._curved = half_cell > 0 and cost.moves_targets  # so no list of points is an envelope
        largest = largest_losses(setting, centre.y, cost)
        self._scale = max(setting.diameter**2, float(largest.max()))
        self._trivial = _trivial_envelopes(setting, unmoved, largest, cost, on_grid=not half_cell)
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

    def dual(self, multiplier: float) -> Floats:
        bound = self._trivial.dual(multiplier)
        for proof in self._proofs:
            if multiplier >= proof.least:  # φ_γ only falls as γ grows past `most`
                proved = self.envelopes.dual(min(multiplier, proof.most)) + proof.slacks
                bound = np.minimum(bound, proved)
        return bound

    def upper(self, max_cost: float) -> float:
        plan = self.plan(max_cost)
        if max_cost == 0 and self._half_cell:
            return plan.value
        multipliers = {min(max(plan.multiplier, proof.least), proof.most) for proof in self._proofs}
        multipliers.add(self._trivial.spend(self.weights, max_cost).multiplier)
        bound = min(
            multiplier * max_cost + float(self.weights @ self.dual(multiplier))
            for multiplier in multipliers
        )
        bound = self._uppers[max_cost] = min(bound, self._uppers.get(max_cost, math.inf))
        lower = at_most(plan.value, bound, 1e-9 * self._scale)
        return plan.value if bound - lower <= 1e-12 * self._scale else bound

    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        def done() -> bool:
            return all(self.gap(max_cost) <= budget.gap for max_cost in max_costs)

        if not done():
            goal = (tuple(max_costs), budget.gap)
            report = partial(self.report, max_costs[-1], budget)
            self._run_rounds(goal, self._close_gaps(max_costs, done), budget, work, report)

    def tighten_duals(
        self, multipliers: Floats, max_cost: float, budget: Budget, work: float
    ) -> None:
        def rounds() -> Rounds:
            yield from self._initial_search(steps=3)
            # A high multiplier confines the proof to near the samples, so those come first.
            best = 0.0 if self._sweep_work <= _QUICK_WORK else self.plan(max_cost).multiplier
            floors = {
                multipliers[multipliers >= best * factor].min(initial=multipliers.max())
                for factor in _DESCENT
            }
            for floor in sorted(floors, reverse=True):
                yield from self._prove(
                    float(floor), math.inf, _CURVE_SLACK * self._scale * self._curved
                )

        self._run_rounds("duals", rounds(), budget, work, lambda: budget.report("attacking"))

    def steepest(self, budget: Budget) -> tuple[float, bool]:
        def rounds() -> Rounds:
            yield from self._initial_search()
            yield from self._prove(self.plan(0.0).multiplier, math.inf, 0.0)

        if self._run_rounds(
            "steepest", rounds(), budget, math.inf, lambda: budget.report("attacking")
        ):
            return self.plan(0.0).multiplier, True
        return self._trivial.spend(self.weights, 0.0).multiplier, False

    def _run_rounds(
        self, goal: object, rounds: Rounds, budget: Budget, work: float, report: Callable[[], None]
    ) -> bool:
        """Run `rounds` until they end or a limit is met, and tell whether they ended.

        If the last call had the same `goal`, its rounds are resumed instead.
        """
        if goal == self._goal and self._rounds is not None:
            rounds = self._rounds
        else:
            self._goal, self._jobs = goal, next(rounds, [])
        self._rounds, limit, reported = None, self._work + work, -math.inf
        while self._jobs:
            if budget.stop_reason() or self._work >= limit:
                self._rounds = rounds
                return False
            if budget.seconds - reported > 0.5:
                report()
                reported = budget.seconds
            reports = budget.map(self._jobs)
            if len(reports) == len(self._jobs):  # else the time ran out within the round
                budget.spend(spent := sum(_PYTHON_WORK + one.work for one in reports))
                self._work += spent
                try:
                    self._jobs = rounds.send(reports)
                except StopIteration:
                    break
        return True

    def _close_gaps(self, max_costs: Sequence[float], done: Callable[[], bool]) -> Rounds:
        """Run passes of branch and bound that prove ever smaller gaps, until `done`."""
        yield from self._initial_search()
        widest = max(self.gap(max_cost) for max_cost in max_costs)
        rise = min(
            self.plan(max_cost).multiplier * max_cost for max_cost in max_costs if max_cost > 0
        )
        schedule = self._gap_schedule(widest / 2, rise)
        while not done():
            gap = next(schedule)
            multipliers = {b: self.plan(b).multiplier for b in max_costs if self.gap(b) > gap}
            if multipliers and gap == 0 and self._curved:
                for max_cost in multipliers:
                    yield from self._refit_targets(max_cost)
                    yield from self._prove(
                        self.plan(max_cost).multiplier, self.plan(max_cost).multiplier, 0.0
                    )
            elif multipliers and gap == 0:
                least, most = min(multipliers.values()), max(multipliers.values())
                yield from self._prove(least / _MULTIPLIER_ROOM, most * _MULTIPLIER_ROOM, 0.0)
            elif multipliers:
                # Half of the gap goes to a higher multiplier, which prunes far from the samples,
                # and half to a slack, which prunes near them.
                raised = [
                    multiplier + gap / 2 / max_cost for max_cost, multiplier in multipliers.items()
                ]
                yield from self._prove(min(raised), max(raised), gap / 2)

    def _refit_targets(self, max_cost: float) -> Rounds:
        """Alternate the known inputs' best targets with the best multiplier, until they stay."""
        for _ in range(_REFIT_ROUNDS):
            multiplier, jobs = self.plan(max_cost).multiplier, list[Job]()
            for group in self._groups:
                majorant = group.envelopes.majorant(multiplier, multiplier, 1e-14 * self._scale)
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

    def _gap_schedule(self, gap: float, rise: float) -> Iterator[float]:
        """Yield a gap for each pass, so that each takes about four times the work of the last.

        A gap saves little work once it is small beside both what one level does to the loss and the
        `rise` in risk that the transport budget gains, so from there on it is 0.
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
        """The work of one pass of branch and bound over all groups, if it pruned nothing."""
        return sum(group.region.sweep_work() for group in self._groups)

    def _initial_search(self, steps: int = 24) -> Rounds:
        """Group the samples, and run local search until it stalls. This happens only once."""
        if self._groups:
            return
        own, setting = self._own, self._network.setting
        kind = MatchedRegion if setting.matched else UnmatchedRegion
        self._groups = [
            _Group(
                rows,
                kind(
                    self._network, self._cost, own.atoms[rows], self._inputs[rows], self._half_cell
                ),
                Envelopes(own.take(rows)._replace(samples=np.arange(len(rows)))),
            )
            for rows in _groups(own.atoms[:, 0][..., ~setting.movable])
        ]
        for step in range(steps):
            before = self.envelopes.dual(0.0).sum()
            for start in range(0, len(self._groups), _JOBS):
                groups = self._groups[start : start + _JOBS]
                reports = yield [self._local_search(group) for group in groups]
                for group, report in zip(groups, reports, strict=True):
                    self._merge(group, [report])
            stalled = step >= 5 and self.envelopes.dual(0.0).sum() <= before * 1.001
            if stalled or self._work > min(self._sweep_work / 4, _OPENING_WORK):
                return

    def _local_search(self, group: _Group) -> Job:
        """Return a job that tries random changes to a group's best known moves."""
        # The slack keeps envelopes small on a fine grid.
        majorant = group.envelopes.majorant(0.0, math.inf, 1e-7 * self._scale)
        count = max(min(_TRIES * (len(group.rows) + 4), 2**16 // group.region.weights.size), 1)
        self._seeds += 1
        return partial(
            group.region.local_search, majorant, group.envelopes.vertices, count, self._seeds
        )

    def _prove(self, least: float, most: float, slack: float) -> Rounds:
        """Run one pass of branch and bound, which leaves a `_Proof` for these multipliers.

        Moves that exceed the envelopes by more than `slack` join them on the way.
        """
        proof = _Proof(least, most, np.full(len(self.weights), 2 * self._scale))
        self._proofs.append(proof)
        waiting = self._groups[::-1]
        stacks: list[tuple[_Group, Floats]] = []
        while stacks or waiting:
            while waiting and len(stacks) < _JOBS:
                group = waiting.pop()
                stacks.append((group, group.region.root()[None]))
            _balance(stacks)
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
                jobs.append(self._local_search(owners[-1]))
            reports = list(zip(owners, (yield jobs), strict=True))
            for group in dict.fromkeys(owners):
                self._merge(group, [report for owner, report in reports if owner is group])
            stacks = [(group, report.boxes) for group, report in reports if len(report.boxes)]
            for group in set(groups).difference(group for group, _ in stacks):
                proof.slacks[group.rows] = slack

    def _merge(self, group: _Group, reports: list[Report]) -> None:
        """Add the moves in some reports to a group's envelopes."""
        if parts := [report.points for report in reports if len(report.points.samples)]:
            self._stale = True
            group.envelopes = Envelopes.of(join([group.envelopes.vertices, *parts]))


def _groups(unmovable: Array) -> list[Ints]:
    """Split the samples into small groups that agree on their unmovable coordinates."""
    keys = np.pad(unmovable.reshape(len(unmovable), -1), ((0, 0), (1, 0)))
    _, kinds, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    alike = np.split(np.argsort(kinds.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    return [part for rows in alike for part in np.array_split(rows, -(-len(rows) // _GROUP))]


def _balance(stacks: list[tuple[_Group, Floats]]) -> None:
    """Split the tallest stacks of boxes, until there is one for each job of a round."""
    while len(stacks) < _JOBS:
        tallest = max(range(len(stacks)), key=lambda index: len(stacks[index][1]))
        group, boxes = stacks[tallest]
        if len(boxes) == 1:
            return
        stacks[tallest] = group, boxes[1:]
        stacks.append((group, boxes[:1]))


def _trivial_envelopes(
    setting: Setting, own: Points, largest: Floats, cost: GroundCost, on_grid: bool
) -> Envelopes:
    """Return envelopes above the true ones, in which the shortest move gains the largest loss."""
    step = setting.grid.step
    if not on_grid:
        shortest = 0.0
    elif setting.matched:
        shortest = step.min() * math.sqrt(setting.metric.masses.min())
    else:  # a unit of mass changes its token, or its position if that costs anything
        across = math.sqrt(setting.position_weight) / setting.tokens or math.inf
        shortest = min(step.min(), across) / math.sqrt(setting.resolution)
    cheapest = min(cost.of_distances(shortest, 0.0), cost.of_distances(0.0, shortest))
    farthest = own._replace(costs=np.full(len(largest), cheapest), losses=largest)
    return Envelopes.of(join([own, farthest]))
