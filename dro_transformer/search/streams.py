"""The sources of a search's jobs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

from dro_transformer.control import Policy
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.tree import Tree
from dro_transformer.search.walk import Walk
from dro_transformer.search.workers import Job, Report

_TYPICAL_JOB_WORK = 2.0**21
_LOCAL_SEARCH_PASSES = 300  # over the samples, at the least


class Stream(ABC):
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
        self.work, self.pending = self.work + report.work, self.pending - 1
        self._job_work = report.work


class LocalSearches(Stream):
    """One local search for each seed, from `seed` on."""

    def __init__(self, tree: Tree, seed: int = 0):
        super().__init__()
        self.seed = seed
        passes = _LOCAL_SEARCH_PASSES * len(tree.objective) * tree.cell_work
        self._job_work = max(self._job_work, passes)

    def next_job(self, incumbent: Incumbent) -> Job:
        self.seed, self.pending = self.seed + 1, self.pending + 1
        return Job(self.seed - 1, incumbent)


class Sweep(Stream):
    """One pass over the tree, which finds the optimum or proves it to be above `ceiling`.

    Every policy up to the places `done` is dealt with, and makes up `fraction` of the tree.
    """

    def __init__(
        self, tree: Tree, stop: Callable[[], object], ceiling: float = math.inf, done: Policy = ()
    ):
        super().__init__()
        self.ceiling, self.done, self.fraction = ceiling, done, 0.0
        self._first = math.inf  # the fraction at which this run took the pass up
        self._walk = Walk(tree, Incumbent(0.0), stop)
        self._blocks = self._cut(tree, done)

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
            self._pass(block)
        return None

    def job_done(self, job: Job, report: Report) -> None:
        assert isinstance(job.task, Block)
        super().job_done(job, report)
        self._pass(job.task)

    def _pass(self, block: Block) -> None:
        self.done, self.fraction = block.last, min(block.start + block.share, 1.0)

    def _cut(self, tree: Tree, done: Policy) -> Iterator[tuple[Block, bool]]:
        for block, alive in self._walk.descend(tree.root(), tree.job_depth, done=done):
            for piece in block.pieces(tree.job_pairs) if alive else [block]:
                if piece.last > done:
                    yield piece, alive
                    if self._walk.incumbent.threshold(tree.first_policy(piece)) < 0:
                        return  # an earlier policy has no loss at all
