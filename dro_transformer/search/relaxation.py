"""Lower bounds from parts of the risk, each with a policy of its own.

The risk is a sum over samples and, if tokens are matched, over coordinates. So the least values of
disjoint parts add up to a lower bound, and a part can be far easier than the whole.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.objective import Part
from dro_transformer.search.streams import Stream, Sweep
from dro_transformer.search.tree import Tree
from dro_transformer.search.workers import Job, Report

_ROW_POLICIES = 2**29  # of one row's search, which then takes seconds
_LEAST_DEPTH = 4  # in a shallower tree few states merge, and low sweeps do better
_SETUP_WORK = 1e5


class Relaxation(Stream):
    """Searches `parts` in turn. `proved` holds a lower bound for each that is done.

    Two parts are disjoint, or the later contains the earlier.
    """

    def __init__(self, tree: Tree, stop: Callable[[], object], parts: Iterable[Part]):
        super().__init__()
        self.proved: list[float] = []
        self.lower = 0.0
        self._tree, self._stop, self._parts = tree, stop, iter(parts)
        self._bounds: dict[Part, float] = {}  # of disjoint parts
        self._sweep: Sweep | None = None
        self._known = Incumbent(0.0)
        self._advance()

    def restore(self, proved: list[float]) -> None:
        for bound in proved:
            if not self.exhausted:
                self._record(bound)

    def next_job(self, incumbent: Incumbent) -> Job | None:
        if self._sweep is None:
            tree = self._tree.part(self._part)
            best = [(policy, tree.value(policy)) for policy, _ in incumbent.candidates[-1:]]
            self._known = Incumbent(incumbent.tolerance).offered(best)
            self._sweep, self.work = Sweep(tree, self._stop), self.work + _SETUP_WORK
        before = self._sweep.work
        job = self._sweep.next_job(self._known)
        self.work, self.pending = self.work + self._sweep.work - before, self._sweep.pending
        if self._sweep.complete:
            least = max(self._known.value - self._known.tolerance, 0.0)
            self._record(least * self._tree.objective.mass(self._part))
        return job and replace(job, part=self._part)

    def job_done(self, job: Job, report: Report) -> None:
        assert self._sweep is not None
        super().job_done(job, report)
        self._known = self._known.offered(report.candidates)
        self._sweep.job_done(job, report)

    def _record(self, bound: float) -> None:
        entries, coordinate = self._part
        self._bounds = {
            part: own
            for part, own in self._bounds.items()
            if part.coordinate != coordinate or part.entries[0] not in entries
        } | {self._part: bound}
        self.proved.append(bound)
        self.lower = max(self.lower, math.fsum(self._bounds.values()))
        self._advance()

    def _advance(self) -> None:
        self._part, self._sweep = next(self._parts, Part(range(0))), None
        self.exhausted = not self._part.entries


def by_rows(tree: Tree, stop: Callable[[], object]) -> Relaxation:
    """Take one coordinate at a time, where a lattice has far fewer distinct rows than actions."""
    objective, parts = tree.objective, []
    if tree.tiling is not None and tree.tiling.by_rows:
        entries = range(objective.schedule.starts[1])
        parts = [Part(entries, c) for c in np.flatnonzero(objective.setting.loss.scored).tolist()]
    return Relaxation(tree, stop, parts if parts and _pays(tree, parts[0]) else [])


def _pays(tree: Tree, row: Part) -> bool:
    large = tree.size > _ROW_POLICIES / 64
    return large and tree.part(row).size <= min(tree.size / 4, _ROW_POLICIES)


def by_samples(tree: Tree, stop: Callable[[], object]) -> Relaxation:
    """Take samples alone, then in twos, fours and so on. Few samples reach few distinct states."""
    count = int(tree.objective.schedule.starts[1]) if len(tree.sets) >= _LEAST_DEPTH else 0
    sizes = (2**power for power in range((count // 2).bit_length()))
    parts = (Part(range(count)[k : k + size]) for size in sizes for k in range(0, count, size))
    return Relaxation(tree, stop, parts)
