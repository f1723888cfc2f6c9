"""Running pieces of the search on threads or on a cluster."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dro_transformer._support import Budget, OutOfTime
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Candidate, Incumbent
from dro_transformer.search.local_search import improve
from dro_transformer.search.objective import Part
from dro_transformer.search.tree import Tree
from dro_transformer.search.walk import Walk


@dataclass(frozen=True)
class Job:
    """A block to search exactly, or the seed of a local search, for the objective or a `part`."""

    task: Block | int
    incumbent: Incumbent
    part: Part | None = None


@dataclass(frozen=True)
class Report:
    candidates: tuple[Candidate, ...]
    work: float
    finished: bool


def do_job(tree: Tree, job: Job, seconds: float, halt: threading.Event | None = None) -> Report:
    """Do a job for at most `seconds`. It changes nothing outside, so a cluster may repeat it."""
    deadline = time.monotonic() + seconds

    def stop() -> bool:
        return time.monotonic() >= deadline or (halt is not None and halt.is_set())

    walk = Walk(tree if job.part is None else tree.part(job.part), job.incumbent, stop)
    finished = False
    with suppress(OutOfTime):
        if isinstance(job.task, Block):
            walk.explore(job.task)
        else:
            improve(walk, job.task)
        finished = True
    return Report(walk.incumbent.candidates, walk.work, finished)


class Workers:
    """A run's threads, or its Dask cluster. Use it in a ``with`` block."""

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

    def wait(self, future: Any) -> Report:
        """Return a job's report, or raise `OutOfTime` soon after the time limit."""
        report: Report = self._budget.result(future)
        return report
