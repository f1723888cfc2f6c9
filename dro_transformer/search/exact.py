"""The exact search over policies: which work to do next, and what it has proved.

A small search is one sweep of the tree. A large one gives some of its work to local search, which
lowers the value, and to what raises the lower bound: sweeps under a low ceiling, which prune far
more, and searches on a few samples. The less likely the full sweep is to finish, the more they get.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dro_transformer._support import (
    WORK_LIMIT,
    Budget,
    OutOfTime,
    at_most,
    catching_interrupt,
    format_count,
    format_duration,
    warn,
)
from dro_transformer.control import Outcome, Policy, Problem
from dro_transformer.measures import Law
from dro_transformer.model import Status, setting_of
from dro_transformer.search.checkpoint import Checkpoint, digest, stored
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.local_search import first_guess
from dro_transformer.search.planting import hastened, is_small, plant
from dro_transformer.search.relaxation import by_rows, by_samples
from dro_transformer.search.streams import LocalSearches, Stream, Sweep
from dro_transformer.search.tree import LARGE, Tree
from dro_transformer.search.workers import Job, Workers

_WINDOW = 32  # jobs handed out ahead of their reports
_TRIAL_WORK = 2e7  # of the full sweep, before its estimate is trusted and other work begins
_SIDE_SHARE = 0.04  # of the sweep's work, for each other stream, if the sweep is within reach
_SAVE_SECONDS = 2.0
_REPORT_SECONDS = 0.1
_LONG_SECONDS = 3600.0


def search(
    problem: Problem,
    laws: Sequence[Law],
    budget: Budget,
    *,
    hints: Sequence[Policy] = (),
    lower_bound: float = 0.0,
    above: float = -math.inf,
    checkpoint: Checkpoint | None = None,
) -> Outcome:
    """Minimize, over policies, the largest of the risks under `laws`.

    `hints` are policies to try first, and the outcome is never worse than they are. `lower_bound`
    is one already proved. With `above`, only values greater than it count, and the value is
    infinite if there is none. Ctrl-C gives the status "interrupted" instead of raising.
    """
    tree = hastened(plant(problem, laws, budget), budget)
    if is_small(tree) and budget.work_left > 0:
        budget.spend(tree.cells)
        budget = budget.share(work=math.inf)
    tried = [(policy, tree.value(policy)) for policy in hints or [(0,) * problem.layers]]
    state = _Search(
        tree, budget, Incumbent(setting_of(problem).tolerance, above).offered(tried), lower_bound
    )
    state.checkpoint = checkpoint or (
        budget.checkpoint if isinstance(budget.checkpoint, Checkpoint) else None
    )
    state.resume(laws)
    status: Status = "interrupted"
    try:
        with catching_interrupt():
            status = state.finish()
    except OutOfTime:
        status = "work_limit" if budget.time_limit is None else "time_limit"
    finally:
        state.save()
    candidates = state.incumbent.candidates or [(tried[0][0], math.inf)]
    policy, value = candidates[0 if status == "optimal" else -1]
    lower = value if state.proved else at_most(state.lower, value, 1e3 * state.incumbent.tolerance)
    return Outcome(policy, value, lower, status)


class _Search:
    """A search in progress. Reports are taken in a fixed order, so its course is repeatable."""

    def __init__(self, tree: Tree, budget: Budget, incumbent: Incumbent, lower: float):
        self.tree, self.budget, self.incumbent, self.lower = tree, budget, incumbent, lower
        self.proved = False
        self.checkpoint: Checkpoint | None = None
        self.sweep = Sweep(tree, budget.stop_reason)
        self.low_sweep: Sweep | None = None
        self.guesses = LocalSearches(tree)
        self.rows, self.subsets = (
            by_rows(tree, budget.stop_reason),
            by_samples(tree, budget.stop_reason),
        )
        self._low_work = 0.0  # of the low sweeps that are complete
        self._started = self._saved = self._reported = time.monotonic()
        self._warned = False
        self._key = ""

    def resume(self, laws: Sequence[Law]) -> None:
        """Take up the checkpoint's search, if it was for these laws."""
        if (checkpoint := self.checkpoint) is not None:
            arrays = (
                array for law in laws for array in stored(law, self.tree.objective.setting.grid)
            )
            self._key = digest(*arrays, self.incumbent.above)
            if (section := checkpoint.get("search")) and section[0]["objective"] == self._key:
                self._restore(section[0])

    def finish(self) -> Status:
        """Work until the optimum is proved or the gap is reached. Raise `OutOfTime` at a limit."""
        if self.proved:
            return "optimal"
        self.lower = max(self.lower, self.tree.objective.floor())
        self.incumbent, work = first_guess(self.tree, self.incumbent)
        self.budget.spend(work)
        self._started = time.monotonic()
        pending: deque[tuple[Stream, Job, Any]] = deque()
        with Workers(self.tree, self.budget) as workers:
            # Only where the result cannot depend on it does the window grow with the workers.
            exact = self.budget.time_limit is not None and self.budget.gap == 0
            window, widest = 3, max(_WINDOW, 4 * workers.count) if exact else _WINDOW
            while not (status := self._conclusion()):
                self._keep_watch()
                if len(pending) < window and (stream := self._neediest()):
                    before = stream.work
                    if stream is self.sweep and self.budget.gap > 0:
                        wanted = self.incumbent.value - self.budget.gap
                        self.sweep.ceiling = min(self.sweep.ceiling, wanted)
                    if (job := stream.next_job(self.incumbent)) is not None:
                        pending.append((stream, job, workers.submit(job)))
                    self.budget.spend(stream.work - before)
                    if job is not None or not pending:
                        continue
                stream, job, future = pending.popleft()
                report = workers.wait(future)
                if job.part is None:
                    self.incumbent = self.incumbent.offered(report.candidates)
                self.budget.spend(report.work)
                if not report.finished:
                    raise OutOfTime
                stream.job_done(job, report)
                window = min(window + 1, widest)
        return status

    def _conclusion(self) -> Status | None:
        """Take in what complete sweeps have proved, and return the status if the search is over."""
        for sweep in (self.sweep, self.low_sweep):
            if sweep is not None and sweep.complete:
                self.proved = self.proved or self.incumbent.value <= sweep.ceiling
                # The sweep looked up to a tolerance past its ceiling.
                self.lower = max(self.lower, sweep.ceiling + self.incumbent.tolerance / 2)
        if self.low_sweep is not None and self.low_sweep.complete:
            self._low_work, self.low_sweep = self._low_work + self.low_sweep.work, None
        self.lower = max(self.lower, self.rows.lower, self.subsets.lower)
        if self.rows.exhausted:
            self.incumbent = replace(self.incumbent, floors=tuple(self.rows.proved))
        if self.proved:
            return "optimal"
        within = self.budget.gap > 0 and self.incumbent.value - self.lower <= self.budget.gap
        return "gap_reached" if within or self.sweep.complete else None

    def _neediest(self) -> Stream | None:
        """Return the stream that is furthest behind its share of the work."""
        if self.sweep.exhausted:
            return None
        if self.guesses.seed == 0 and self.tree.size > LARGE:
            return self.guesses
        if not self.rows.exhausted:
            return self.rows
        if self.sweep.work < _TRIAL_WORK:
            return self.sweep
        share = 4.0 if self._shortfall() > 3 else _SIDE_SHARE
        loads: dict[Stream, float] = {
            self.sweep: self.sweep.load,
            self.guesses: self.guesses.load / share,
        }
        value = self.incumbent.value
        if self.low_sweep is None and self.lower < 0.8 * value < math.inf:
            ceiling = min(max(2 * self.lower, value / 256), (self.lower + value) / 2)
            self.low_sweep = Sweep(self.tree, self.budget.stop_reason, ceiling)
        if self.low_sweep is not None and not self.low_sweep.exhausted:
            loads[self.low_sweep] = (self._low_work + self.low_sweep.load) / share
        if share > 1 and not self.subsets.exhausted:
            loads[self.subsets] = self.subsets.load / share
        return min(loads, key=loads.__getitem__)

    def _seconds_needed(self) -> float:
        """Estimate how much longer the full sweep would take."""
        return self.sweep.work_left * (time.monotonic() - self._started) / self._work()

    def _shortfall(self) -> float:
        """Return the ratio of what the full sweep needs to what is left."""
        if self.budget.time_limit is None:
            return self.sweep.work_left / max(self.budget.work_left, 1.0)
        if (
            self.budget.gap > 0 or self.budget.time_limit == math.inf
        ):  # the clock must not steer these
            return self.sweep.work_left / (100 * WORK_LIMIT)
        return self._seconds_needed() / max(self.budget.seconds_left, 1e-3)

    def _work(self) -> float:
        low = 0.0 if self.low_sweep is None else self.low_sweep.work
        streams = self.sweep, self.guesses, self.rows, self.subsets
        return sum(stream.work for stream in streams) + self._low_work + low

    def _keep_watch(self) -> None:
        """Stop at a limit; warn of a search that is out of reach; report and save now and then."""
        budget, now = self.budget, time.monotonic()
        if budget.stop_reason():
            raise OutOfTime
        stage = "searching"
        if self.sweep.work >= _TRIAL_WORK and self.sweep.work_left < math.inf:
            needed = format_duration(self._seconds_needed())
            stage = f"searching (about {needed} to a proof)"
            hopeless = budget.time_limit is None and self._shortfall() > 10
            endless = budget.time_limit == math.inf and self._seconds_needed() > _LONG_SECONDS
            if (hopeless or endless) and not self._warned:
                self._warned = True
                warn(
                    f"Proving the optimum of {format_count(self.tree.policy_count)} policies "
                    f"would take about {needed}. Use fewer layers or actions, or set a time limit."
                )
            if hopeless and self._work() > WORK_LIMIT / 10:
                raise OutOfTime
        if now - self._reported >= _REPORT_SECONDS:
            self._reported = now
            budget.report(stage, self.sweep.fraction, self.lower, self.incumbent.value)
        if now - self._saved >= _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self.checkpoint is not None:
            low = self.low_sweep
            record = {
                "objective": self._key,
                "candidates": [policy for policy, _ in self.incumbent.candidates],
                "lower_bound": self.lower,
                "proved": self.proved,
                "sweep": {"ceiling": self.sweep.ceiling, "done": self.sweep.done},
                "low_sweep": low and {"ceiling": low.ceiling, "done": low.done},
                "seed": self.guesses.seed,
                "orders": self.tree.orders,
                "rows": self.rows.proved,
                "subsets": self.subsets.proved,
            }
            self.checkpoint.put("search", record)
        self._saved = time.monotonic()

    def _restore(self, record: dict[str, Any]) -> None:
        # Places mean the same down to the first layer that is numbered in another way.
        orders = zip(record.get("orders", itertools.repeat("")), self.tree.orders, strict=False)
        same = [saved == own for saved, own in orders][: self.tree.job_depth + 1]
        depth = [*same, False].index(False)

        def sweep(saved: dict[str, Any]) -> Sweep:
            done = saved["done"][:depth]
            if 0 < depth < len(saved["done"]):
                done[-1] -= 1
            return Sweep(self.tree, self.budget.stop_reason, float(saved["ceiling"]), tuple(done))

        self.rows.restore(record.get("rows", []))
        self.subsets.restore(record.get("subsets", []))
        policies = map(tuple, record["candidates"])
        self.incumbent = self.incumbent.offered((p, self.tree.value(p)) for p in policies)
        self.lower, self.proved = max(self.lower, float(record["lower_bound"])), record["proved"]
        self.guesses = LocalSearches(self.tree, record["seed"])
        self.low_sweep = record["low_sweep"] and sweep(record["low_sweep"])
        # A sweep that was content with a wider gap has skipped policies that now matter.
        needed = self.incumbent.value - self.budget.gap if self.budget.gap > 0 else math.inf
        if float(record["sweep"]["ceiling"]) >= needed:
            self.sweep = sweep(record["sweep"])
