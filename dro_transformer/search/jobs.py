"""Cutting a search into jobs, and running them on threads or on a cluster.

There are three sources of jobs. A sweep passes over the whole tree. Local searches lower the value.
A relaxation raises the lower bound: the risk is a sum over samples and, if tokens are matched, over
coordinates, so the least values of disjoint parts add up to a bound, and a part can be far easier.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import Budget, OutOfTime, compiling_for
from dro_transformer.control import Policy
from dro_transformer.search.local_search import improve
from dro_transformer.search.objective import Candidate, Incumbent, Part
from dro_transformer.search.tree import Block, Tree
from dro_transformer.search.walk import Walk

_TYPICAL_JOB_WORK = 2.0**21
_LOCAL_SEARCH_PASSES = 300  # over the samples, at the least

_ROW_POLICIES = 2**29  # of one row's search, which then takes seconds
_LEAST_DEPTH = 4  # in a shallower tree few states merge, and low sweeps do better
_SETUP_WORK = 1e5


@dataclass(frozen=True)
class Job:
    """A block to search exactly, or the seed of a local search, for the objective or a `part`."""

    task: Block | int
    incumbent: Incumbent
    part: Part | None = None


@dataclass(frozen=True)
class Report:
    """A job's best policies and its work, and whether it came to its end."""

    candidates: tuple[Candidate, ...]
    work: float
    finished: bool


def do_job(tree: Tree, job: Job, seconds: float, halt: threading.Event | None = None) -> Report:
    """Do a job for at most `seconds`. It changes nothing outside, so a cluster may repeat it."""
    deadline = time.monotonic() + seconds

    def stop() -> bool:
        return time.monotonic() >= deadline or (halt is not None and halt.is_set())

    tree = tree if job.part is None else tree.part(job.part)
    walk = Walk(tree, job.incumbent, stop, proving=isinstance(job.task, Block))
    finished = False
    with suppress(OutOfTime), compiling_for(seconds):
        if isinstance(job.task, Block):
            walk.explore(job.task)
        else:
            improve(walk, job.task)
        finished = True
    return Report(walk.incumbent.candidates, walk.work, finished)


class Workers:
    """Runs one tree's jobs on threads or a cluster, until its ``with`` block is left."""

    def __init__(self, tree: Tree, budget: Budget):
        self._tree, self._budget, self._halt = tree, budget, threading.Event()
        self.count = budget.thread_count
        if budget.client is not None:
            self.count = max(sum(budget.client.nthreads().values()), 1)
            # As a task's result the tree is sent to each worker once, and outlives a lost worker.
            self._remote_tree = budget.client.submit(Tree, *tree.__reduce__()[1], pure=False)

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._halt.set()
        if (client := self._budget.client) is not None and client.status == "running":
            with suppress(OSError):  # a scheduler that has died has no jobs
                client.cancel([self._remote_tree])  # and with it every job that needs it

    def submit(self, job: Job) -> Any:
        """Start a job, and return its future."""
        budget = self._budget
        if budget.client is None:
            return budget.submit(partial(do_job, self._tree, job, budget.seconds_left, self._halt))
        return budget.client.submit(do_job, self._remote_tree, job, budget.seconds_left, pure=False)


class JobSource(ABC):
    """Hands out jobs, and keeps account of their work."""

    def __init__(self) -> None:
        self.work, self.pending, self.exhausted = 0.0, 0, False
        self._job_work = _TYPICAL_JOB_WORK

    @property
    def load(self) -> float:
        """The work done, and that expected of the jobs still out and of the next one."""
        return self.work + (self.pending + 1) * self._job_work

    @abstractmethod
    def next_job(self, incumbent: Incumbent) -> Job | None:
        """Take one step, which may give a job."""

    def job_done(self, job: Job, report: Report) -> None:
        """Take in a finished job's report. Reports come in the order of the jobs."""
        self.work, self.pending = self.work + report.work, self.pending - 1
        self._job_work = report.work


class LocalSearches(JobSource):
    """One local search for each seed, from `seed` on."""

    def __init__(self, tree: Tree, seed: int = 0):
        super().__init__()
        self.seed = seed
        passes = _LOCAL_SEARCH_PASSES * len(tree.objective) * tree.cell_work
        self._job_work = max(self._job_work, passes)

    def next_job(self, incumbent: Incumbent) -> Job:
        self.seed, self.pending = self.seed + 1, self.pending + 1
        return Job(self.seed - 1, incumbent)


class Sweep(JobSource):
    """One pass over the tree, which finds the optimum or proves it to be above `ceiling`.

    Every policy up to the places `done` is dealt with, and makes up `fraction` of the tree.
    """

    def __init__(
        self, tree: Tree, stop: Callable[[], object], ceiling: float = math.inf, done: Policy = ()
    ):
        super().__init__()
        self.ceiling, self.done, self.fraction = ceiling, done, 0.0
        self._first = math.inf  # the fraction at which this run took the pass up
        self._walk = Walk(tree, Incumbent(0.0), stop, proving=True)
        self._blocks = self._job_blocks(tree, done)

    @property
    def complete(self) -> bool:
        return self.exhausted and not self.pending

    @property
    def work_left(self) -> float:
        """An estimate, from the part that is done."""
        covered = self.fraction - self._first
        return self.work * (1 - self.fraction) / covered if covered > 0 else math.inf

    def next_job(self, incumbent: Incumbent) -> Job | None:
        self._walk.incumbent, self._walk.work = replace(incumbent, ceiling=self.ceiling), 0.0
        step = next(self._blocks, None)
        self.work += self._walk.work
        if step is None:
            self.exhausted = True
            return None
        block, alive = step
        self._first = min(self._first, block.start)
        if alive:
            self.pending += 1
            return Job(block, self._walk.incumbent)
        if not self.pending:
            self._mark_done(block)
        return None

    def job_done(self, job: Job, report: Report) -> None:
        assert isinstance(job.task, Block)
        super().job_done(job, report)
        self._mark_done(job.task)

    def _mark_done(self, block: Block) -> None:
        """Record that the sweep has dealt with every policy up to the end of this block."""
        self.done, self.fraction = block.last, min(block.start + block.share, 1.0)

    def _job_blocks(self, tree: Tree, done: Policy) -> Iterator[tuple[Block, bool]]:
        """Yield the blocks after `done`, cut into jobs, each with whether it needs a search."""
        for block, alive in self._walk.descend(tree.root(), tree.job_depth, done=done):
            for piece in block.pieces(tree.job_pairs) if alive else [block]:
                if piece.last > done:
                    yield piece, alive
                    if self._walk.incumbent.threshold(tree.first_policy(piece)) < 0:
                        return  # an earlier policy has no loss at all


class Relaxation(JobSource):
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
        """Take up the bounds that a checkpoint holds for the first parts."""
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
        """Keep the current part's bound in place of those of parts that it contains, and go on."""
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
        """Go on to the next part, if there is one."""
        self._part, self._sweep = next(self._parts, Part(range(0))), None
        self.exhausted = not self._part.entries


def by_rows(tree: Tree, stop: Callable[[], object]) -> Relaxation:
    """Take one coordinate at a time, where a lattice has far fewer distinct rows than actions."""
    objective, parts = tree.objective, []
    if tree.tiling is not None and tree.tiling.by_rows:
        entries = range(objective.schedule.starts[1])
        parts = [Part(entries, c) for c in np.flatnonzero(objective.setting.loss.scored).tolist()]
    return Relaxation(tree, stop, parts if parts and _rows_are_cheap(tree, parts[0]) else [])


def _rows_are_cheap(tree: Tree, row: Part) -> bool:
    """Tell whether a search on one coordinate is quick, and far smaller than the whole."""
    large = tree.size > _ROW_POLICIES / 64
    return large and tree.part(row).size <= min(tree.size / 4, _ROW_POLICIES)


def by_samples(tree: Tree, stop: Callable[[], object]) -> Relaxation:
    """Take samples alone, then in twos, fours and so on. Few samples reach few distinct states."""
    count = int(tree.objective.schedule.starts[1]) if len(tree.sets) >= _LEAST_DEPTH else 0
    sizes = (2**power for power in range((count // 2).bit_length()))
    parts = (Part(range(count)[k : k + size]) for size in sizes for k in range(0, count, size))
    return Relaxation(tree, stop, parts)
