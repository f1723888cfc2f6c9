"""What one call may spend, where it runs, and whom it tells."""

import math
import os
import time
from dataclasses import dataclass, field
from typing import Any

from dro_transformer._support import Progress, ProgressCallback, real_number, whole_number
from dro_transformer.model import Status
from dro_transformer.search.checkpoint import Checkpoint

# Without a time limit a run stops after this much work, a few minutes on two cores. The unit is one
# layer applied to one sequence of 4 tokens and 2 coordinates.
WORK_LIMIT = 2 * 10**10
DEFAULT_MEMORY = 2**30
LEAST_MEMORY = 2**24


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(eq=False, kw_only=True)
class Run:
    """The options of `solve`, and the time and work spent since the run was made.

    Whatever is added to `work` must not depend on the threads or the clock, so that a run without a
    time limit is repeatable.
    """

    time_limit: float | None = None
    gap: float = 0.0
    threads: int | None = None
    memory_limit: int = DEFAULT_MEMORY
    device: str | None = None
    client: Any = None
    checkpoint: Checkpoint | None = None
    progress: ProgressCallback | None = None
    work: float = field(default=0.0, init=False)
    started: float = field(default_factory=time.monotonic, init=False)

    def __post_init__(self) -> None:
        if self.time_limit is not None:
            self.time_limit = real_number(self.time_limit, "time_limit", infinite=True)
        if self.threads is not None:
            self.threads = whole_number(self.threads, "threads", most=1024)
        self.gap = real_number(self.gap, "gap")
        self.memory_limit = whole_number(self.memory_limit, "memory_limit", least=LEAST_MEMORY)

    @property
    def thread_count(self) -> int:
        return self.threads or available_cores()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        return math.inf if self.time_limit is None else self.time_limit - self.seconds

    @property
    def work_left(self) -> float:
        return WORK_LIMIT - self.work if self.time_limit is None else math.inf

    def stop_reason(self) -> Status | None:
        """Return why the run must end now, if it must."""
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
        if self.progress is not None:
            self.progress(Progress(stage, fraction, lower, upper))
