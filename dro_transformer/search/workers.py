"""Running pieces of the search on threads or on a cluster."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dro_transformer._support import CLUSTER_LOST, InputError
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Candidate, Incumbent
from dro_transformer.search.local_search import improve
from dro_transformer.search.objective import Part
from dro_transformer.search.run import Run
from dro_transformer.search.tree import Tree
from dro_transformer.search.walk import Stopped, Walk

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 30.0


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
    with suppress(Stopped):
        if isinstance(job.task, Block):
            walk.explore(job.task)
        else:
            improve(walk, job.task)
        finished = True
    return Report(walk.incumbent.candidates, walk.work, finished)


class Workers:
    """A run's threads, or its Dask cluster. Use it in a ``with`` block."""

    def __init__(self, tree: Tree, run: Run):
        self._tree, self._run, self._halt = tree, run, threading.Event()
        self._pool = ThreadPoolExecutor(run.options.thread_count, thread_name_prefix="dro-search")
        self.count = run.options.thread_count
        if run.options.client is not None:
            self.count = max(sum(run.options.client.nthreads().values()), 1)
            # As a task's result the tree is sent to each worker once, and outlives a lost worker.
            self._remote_tree = run.options.client.submit(Tree, *tree.__reduce__()[1], pure=False)

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._halt.set()
        self._pool.shutdown(cancel_futures=True)
        if (client := self._run.options.client) is not None and client.status == "running":
            with suppress(OSError):  # a scheduler that has died has no jobs
                client.cancel([self._remote_tree])  # and with it every job that needs it

    def submit(self, job: Job) -> Any:
        """Start a job, and return its future."""
        run = self._run
        if run.options.client is None:
            return self._pool.submit(do_job, self._tree, job, run.seconds_left, self._halt)
        return run.options.client.submit(
            do_job, self._remote_tree, job, run.seconds_left, pure=False
        )

    def wait(self, future: Any) -> Report:
        """Return a job's report, or raise `Stopped` soon after the time limit."""
        report: Report = awaited(future, self._run)
        return report


def awaited(future: Any, run: Run) -> Any:
    """Return the result of a thread's or a cluster's future, as `Workers.wait` does."""
    client, heard = run.options.client, time.monotonic()
    while True:
        try:
            return future.result(timeout=_POLL_SECONDS)
        except TimeoutError:
            if run.seconds_left < -3 * _POLL_SECONDS:
                raise Stopped from None
            if client is None or (client.status == "running" and client.nthreads()):
                heard = time.monotonic()
            elif time.monotonic() - heard > _PATIENCE_SECONDS:
                raise InputError(CLUSTER_LOST) from None
