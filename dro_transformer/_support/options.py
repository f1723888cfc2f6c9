"""What one call may spend, where it runs, and whom it tells."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from dro_transformer._support.checks import real_number, whole_number
from dro_transformer._support.cluster import connect
from dro_transformer._support.files import PathLike
from dro_transformer._support.progress import ProgressCallback

DEFAULT_MEMORY = 2**30
LEAST_MEMORY = 2**24


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that `solve` documents. A public function builds them once, and hands them on.

    The time limit holds for each search, unless a `deadline` on the clock of `time.time` holds for
    all of them together. Then each gets its limit from `stage`.
    """

    time_limit: float | None = None
    gap: float = 0.0
    threads: int | None = None
    memory_limit: int = DEFAULT_MEMORY
    device: str | None = None
    client: Any = None
    checkpoint: PathLike | None = None
    progress: ProgressCallback | None = None
    deadline: float | None = None

    def __post_init__(self) -> None:
        checked = vars(self)
        if self.time_limit is not None:
            checked["time_limit"] = real_number(self.time_limit, "time_limit", infinite=True)
        if self.threads is not None:
            checked["threads"] = whole_number(self.threads, "threads", most=1024)
        checked["gap"] = real_number(self.gap, "gap")
        checked["memory_limit"] = whole_number(
            self.memory_limit, "memory_limit", least=LEAST_MEMORY
        )

    @property
    def thread_count(self) -> int:
        return self.threads or available_cores()

    def stage(self, of_rest: float = 1.0, of_limit: float = 1.0) -> "Options":
        """Return a stage's options, with a share of the time to the deadline, or of the limit."""
        if self.deadline is None:
            return replace(self, time_limit=self.time_limit and of_limit * self.time_limit)
        seconds = of_rest * max(self.deadline - (now := time.time()), 0.0)
        return replace(self, time_limit=seconds, deadline=now + seconds)

    @contextmanager
    def connected(self) -> Iterator["Options"]:
        """Yield the options with a running client in place of a scheduler's address."""
        with nullcontext() if self.client is None else connect(self.client) as client:
            yield replace(self, client=client)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
