"""The time, work, threads and cluster that one call may use, and how it reports and stops."""

import copy
import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar

import numpy as np

from dro_transformer._support.checks import real_number, whole_number
from dro_transformer._support.errors import InputError, require_extra
from dro_transformer._support.files import PathLike

DEFAULT_MEMORY = 2**30
LEAST_MEMORY = 2**24
# Without a time limit a step stops after this much work, a few minutes on two cores. The unit is
# one layer applied to one sequence of 4 tokens and 2 coordinates.
WORK_LIMIT = 2 * 10**10

# When a kernel that is not compiled yet must give up, on the clock of `time.monotonic`.
COMPILER_DEADLINE: ContextVar[float | None] = ContextVar("compiler_deadline", default=None)

_LARGE_BLOCK = 2**25 - 2**16  # bytes
_POLL_SECONDS = 0.1
_LOST_SECONDS = 30.0  # how long a cluster may be without workers

_T = TypeVar("_T")

_CLUSTER_LOST = (
    "The Dask cluster lost its scheduler or all its workers. Start it again; a search with a "
    "checkpoint resumes where it was."
)

_CONNECT_SECONDS = 5
_BROKEN = (OSError, CancelledError)


@dataclass(frozen=True)
class Progress:
    """The state of a running computation.

    Attributes
    ----------
    stage : str
        What is being done.
    fraction : float or None
        How much of the stage is done, if that is known.
    lower, upper : float or None
        The bounds on the quantity sought, if there are any yet.
    """

    stage: str
    fraction: float | None = None
    lower: float | None = None
    upper: float | None = None


ProgressCallback = Callable[[Progress], None]


class OutOfTime(Exception):
    """A budget's time or work ran out. The step that owns the budget catches this."""


@dataclass(eq=False)
class _Meter:
    """The work of one step, which also counts for the steps that contain it."""

    limit: float
    parent: "_Meter | None" = None
    spent: float = 0.0


@dataclass(eq=False, kw_only=True)
class Budget:
    """The options that `solve` documents, with the time and work used since they were given.

    A public function makes one budget, first thing, and passes it down. Its time limit covers the
    whole call. A step gets a part of it from `share`, and all steps use one pool of threads.

    Without a time limit, each step stops after `WORK_LIMIT`. What is passed to `spend` must not
    depend on the threads or the clock, so that such a run is repeatable.
    """

    time_limit: float | None = None
    gap: float = 0.0
    threads: int | None = None
    memory_limit: int = DEFAULT_MEMORY
    device: str | None = None
    client: Any = None
    checkpoint: PathLike | None = None
    progress: ProgressCallback | None = None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.time_limit is not None:
            self.time_limit = real_number(self.time_limit, "time_limit", infinite=True)
        if self.threads is not None:
            self.threads = whole_number(self.threads, "threads", most=1024)
        self.gap = real_number(self.gap, "gap")
        self.memory_limit = whole_number(self.memory_limit, "memory_limit", least=LEAST_MEMORY)
        self.thread_count = self.threads or default_threads()
        self._meter = _Meter(WORK_LIMIT if self.time_limit is None else math.inf)
        # Its threads start with the first job, and end with the last reference to it.
        self._pool = ThreadPoolExecutor(self.thread_count, thread_name_prefix="dro")

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to a cluster's worker with the deadline, and without client and callback."""
        names = "time_limit", "gap", "threads", "memory_limit", "device", "checkpoint"
        return _unpickled_budget, (
            {name: getattr(self, name) for name in names},
            time.time() - self.seconds,
        )

    def __copy__(self) -> "Budget":
        other = object.__new__(Budget)
        vars(other).update(vars(self))
        return other

    def replace(self, **changes: Any) -> "Budget":
        """Return the same clock and work count with another gap, callback, client or checkpoint."""
        assert changes.keys() <= {"gap", "progress", "client", "checkpoint", "device"}
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def share(
        self,
        fraction: float = 1.0,
        *,
        seconds: float = math.inf,
        work: float | None = None,
        charged: bool = True,
    ) -> "Budget":
        """Return the budget of a step that starts now, with a fraction of the time that is left.

        Under a time limit the step also ends after `seconds`. It counts its work from zero, up to
        `work` if that is given, and that work counts for this budget too if it is `charged`.
        """
        step = copy.copy(self)
        step.started = time.monotonic()
        if self.time_limit is not None:
            left = max(self.seconds_left, 0.0)
            step.time_limit = min(fraction * left if fraction > 0 else 0.0, max(seconds, 0.0))
        usual = WORK_LIMIT if self.time_limit is None else math.inf
        step._meter = _Meter(usual if work is None else work, self._meter if charged else None)
        return step

    @property
    def seconds(self) -> float:
        """The time since the call or step began."""
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        """The time to the deadline: negative past it, and infinite without one."""
        return math.inf if self.time_limit is None else self.time_limit - self.seconds

    @property
    def work(self) -> float:
        return self._meter.spent

    @property
    def total_work(self) -> float:
        """The work of the whole call so far."""
        meter = self._meter
        while meter.parent is not None:
            meter = meter.parent
        return meter.spent

    @property
    def work_left(self) -> float:
        return self._meter.limit - self._meter.spent

    def spend(self, work: float) -> None:
        """Count work that has been done. Call it from the thread that hands out the jobs."""
        meter: _Meter | None = self._meter
        while meter is not None:
            meter.spent, meter = meter.spent + work, meter.parent

    def stop_reason(self) -> Literal["time_limit", "work_limit"] | None:
        """Return why the step must end now, if it must."""
        if self.seconds_left <= 0:
            return "time_limit"
        return "work_limit" if self.work_left <= 0 else None

    def report(
        self,
        stage: str,
        fraction: float | None = None,
        lower: float | None = None,
        upper: float | None = None,
    ) -> None:
        """Hand a `Progress` to the callback, if there is one."""
        if self.progress is not None:
            self.progress(Progress(stage, fraction, lower, upper))

    @contextmanager
    def in_time(self) -> Iterator["Interruption"]:
        """End the ``with`` block quietly on `OutOfTime`, and note that it happened.

        Within it, a kernel that is still being compiled at the deadline raises that. Outside such a
        block or a job, a kernel waits for the compiler however long it takes.
        """
        stopped = Interruption()
        try:
            with compiling_for(self.seconds_left):
                yield stopped
        except OutOfTime:
            stopped.happened = True

    @contextmanager
    def connected(self) -> Iterator["Budget"]:
        """Yield the budget with a running client in place of a scheduler's address."""
        with nullcontext() if self.client is None else connect(self.client) as client:
            yield self.replace(client=client)

    def submit(self, job: Callable[[], Any], *, cluster: bool = False) -> Any:
        """Start a job on the pool, or with `cluster` on the client if there is one.

        Return its future. A job on the pool must not wait for another job.
        """
        if cluster and self.client is not None:
            return self.client.submit(operator.call, job, pure=False)
        return self._pool.submit(self._call, job)

    def _call(self, job: Callable[[], _T]) -> _T:
        """Run a job, in which no kernel waits for the compiler past the deadline."""
        with compiling_for(self.seconds_left):
            return job()

    def result(self, future: Any, *, grace: float = 3 * _POLL_SECONDS) -> Any:
        """Wait for the future of a thread or a cluster, until `grace` seconds past the deadline.

        Raise `OutOfTime` then, and an `InputError` if the cluster has lost all its workers.
        """
        client, heard = self.client, time.monotonic()
        while True:
            try:
                return future.result(timeout=_POLL_SECONDS)
            except TimeoutError:
                if future.done():
                    return future.result()
                if self.seconds_left < -grace:
                    raise OutOfTime from None
                if client is None or (client.status == "running" and client.nthreads()):
                    heard = time.monotonic()
                elif time.monotonic() - heard > _LOST_SECONDS:
                    raise InputError(_CLUSTER_LOST) from None

    def map(self, jobs: Sequence[Callable[[], _T]], *, cluster: bool = False) -> list[_T]:
        """Run jobs as `submit` does, and return their results in order.

        If the time runs out the list is shorter: it has the results of the first jobs.
        """
        futures, results = [self.submit(job, cluster=cluster) for job in jobs], []
        try:
            with suppress(OutOfTime):
                for future in futures:
                    results.append(self.result(future))
                    if self.seconds_left <= 0:
                        break
        finally:
            if not cluster or self.client is None:  # Dask drops a task with its last future
                for future in futures:
                    future.cancel()
        return results


@contextmanager
def compiling_for(seconds: float) -> Iterator[None]:
    """Have this thread's kernels raise `OutOfTime` if they are not compiled within `seconds`."""
    deadline = time.monotonic() + seconds if seconds < math.inf else COMPILER_DEADLINE.get()
    token = COMPILER_DEADLINE.set(deadline)
    try:
        yield
    finally:
        COMPILER_DEADLINE.reset(token)


def _unpickled_budget(options: dict[str, Any], started: float) -> Budget:
    """Rebuild a pickled budget, which began at `started` on the clock of `time.time`."""
    return Budget(**options, started=time.monotonic() - (time.time() - started))


def default_threads() -> int:
    """Count the usable cores, up to the limits of ``OMP_NUM_THREADS`` and threadpoolctl."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = [cores, int(outermost) if outermost.isdecimal() else None]
    limits += [library.num_threads for library in _native_pools().lib_controllers]
    return min(filter(None, limits), default=1)


@cache
def _native_pools() -> Any:
    """Find the loaded BLAS and OpenMP libraries, once, since that takes milliseconds."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Set up work on small matrices, where more threads are slower and round differently."""
    import scipy.linalg  # noqa: F401  (it loads a BLAS of its own, which the limit must find)
    from threadpoolctl import threadpool_limits

    # After freeing one large block, glibc keeps freed memory instead of unmapping it. Otherwise
    # page faults on temporary arrays take a third of the time.
    np.empty(_LARGE_BLOCK, np.uint8)
    with threadpool_limits(1, "blas"):
        yield


@dataclass
class Interruption:
    """Whether a ``with`` block was cut short."""

    happened: bool = False


@contextmanager
def catching_interrupt() -> Iterator[Interruption]:
    """End the ``with`` block quietly on Ctrl-C, and note that it happened."""
    interruption = Interruption()
    try:
        yield interruption
    except KeyboardInterrupt:
        interruption.happened = True
    except SystemError as error:
        # numba wraps an interrupt that arrives while a kernel returns.
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        interruption.happened = True


@contextmanager
def connect(target: Any) -> Iterator[Any]:
    """Yield a client that has workers, given one or a scheduler's address."""
    require_extra("cluster", "A search on a cluster")
    from distributed import Client

    if isinstance(target, str):
        try:
            client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {target!r} ({error}). Check the address, or start "
                "one with `dask scheduler`."
            ) from None
        with client, connect(client):
            yield client
        return
    if not isinstance(target, Client):
        raise TypeError(f"client must be a Dask Client or an address, but it is {target!r}.")
    if target.status != "running":
        raise InputError(f"The Dask client is {target.status}. Give one that is running.")
    try:
        _wait_for_workers(target)
        yield target
    except InputError:
        raise
    except Exception as error:  # Dask has no one type for a connection that broke
        if target.status == "running" and not isinstance(error, _BROKEN):
            raise
        raise InputError(_CLUSTER_LOST) from error


def _wait_for_workers(client: Any) -> None:
    """Refuse a cluster that has no worker within a few seconds."""
    try:
        client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
    except TimeoutError:
        raise InputError(
            "The Dask cluster has no workers. Start some with `dask worker`."
        ) from None
