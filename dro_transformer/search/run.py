"""The time and work that one call has spent."""

import math
import time
from dataclasses import dataclass, field, replace

from dro_transformer._support import Options, Progress
from dro_transformer.model import Status
from dro_transformer.search.checkpoint import Checkpoint

# Without a time limit a run stops after this much work, a few minutes on two cores. The unit is one
# layer applied to one sequence of 4 tokens and 2 coordinates.
WORK_LIMIT = 2 * 10**10


@dataclass(eq=False)
class Run:
    """A call's options, its open checkpoint, and the time and work spent since it started.

    Whatever is added to `work` must not depend on the threads or the clock, so that a run without a
    time limit is repeatable.
    """

    options: Options = field(default_factory=Options)
    checkpoint: Checkpoint | None = None
    work: float = 0.0
    started: float = field(default_factory=time.monotonic)

    def until(self, seconds: float) -> "Run":
        """Return a run on the same clock with another time limit."""
        return replace(self, options=replace(self.options, time_limit=seconds))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def seconds_left(self) -> float:
        limit = self.options.time_limit
        return math.inf if limit is None else limit - self.seconds

    @property
    def work_left(self) -> float:
        return WORK_LIMIT - self.work if self.options.time_limit is None else math.inf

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
        if self.options.progress is not None:
            self.options.progress(Progress(stage, fraction, lower, upper))
