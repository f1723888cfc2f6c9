"""The exact search over policies: which work to do next, and what it has proved.

A small search is one sweep of the tree. A large one gives some of its work to local search, which
lowers the value, and to what raises the lower bound: sweeps under a low ceiling, which prune far
more, and searches on a few samples. The less likely the full sweep is to finish, the more they get.
"""

import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dro_transformer._support import (
    WORK_LIMIT,
    Budget,
    OutOfTime,
    at_most,
    catching_interrupt,
    compiling_for,
    format_count,
    format_duration,
    instance_of,
    warn,
)
from dro_transformer.control import Outcome, Policy, Problem, empirical_law
from dro_transformer.measures import Law
from dro_transformer.model import Status, setting_of
from dro_transformer.search.checkpoint import Checkpoint, digest, stored
from dro_transformer.search.jobs import (
    Job,
    JobSource,
    LocalSearches,
    Sweep,
    Workers,
    by_rows,
    by_samples,
)
from dro_transformer.search.local_search import improve, initial_incumbent
from dro_transformer.search.objective import Incumbent
from dro_transformer.search.tree import LARGE, SMALL, Block, Tree, build_tree
from dro_transformer.search.walk import OnBorder, Walk

_WINDOW = 32  # jobs handed out ahead of their reports
_TRIAL_WORK = 2e7  # of the full sweep, before its estimate is trusted and other work begins
_SIDE_SHARE = 0.04  # of the sweep's work, for each other source, if the sweep is within reach
_SAVE_SECONDS = 2.0
_REPORT_SECONDS = 0.1
_NUMPY_SECONDS = 5.0
_LONG_SECONDS = 3600.0

_PROBES, _LEAST_PROBES = 8, 3
_PROBE_SECONDS = 1.0


def search(
    problem: Problem,
    laws: Sequence[Law],
    budget: Budget,
    *,
    hints: Sequence[Policy] = (),
    lower_bound: float = 0.0,
    above: float = -math.inf,
    checkpoint: Checkpoint | None = None,
    reduced: bool = True,
) -> Outcome:
    """Minimize, over policies, the largest of the risks under `laws`.

    `hints` are policies to try first, and the outcome is never worse than they are. `lower_bound`
    is one already proved. With `above`, only values greater than it count, and the value is
    infinite if there is none. Ctrl-C gives the status "interrupted" instead of raising.

    A `reduced` search skips a lattice's repeated actions. It starts again with them all if
    round-off could tell them apart.
    """
    if checkpoint is not None and (section := checkpoint.get("search")):
        reduced &= section[0]["reduced"]
    tree, early = build_tree(problem, laws, budget, reduced=reduced), None
    if tree.small:
        # Whether the kernels are at hand must not show in a result or in the work. So only a search
        # that runs to its one answer takes them, and it is charged the same on either back end.
        worthwhile = "numba" in sys.modules or budget.total_work > SMALL
        if budget.device is None and budget.gap == 0 and worthwhile:
            tree = compiled if _kernels_ready(compiled := tree.on(None)) else tree
        if budget.work_left > 0:
            budget.spend(tree.cells)
            budget = budget.share(work=math.inf, charged=False)
    elif budget.device is None and budget.seconds_left < math.inf and not _kernels_ready(tree):
        # The compiler may take all the time. NumPy finds a usable policy meanwhile.
        meanwhile = budget.share(seconds=_NUMPY_SECONDS, charged=False).replace(device="numpy")
        early = search(problem, laws, meanwhile, hints=hints, lower_bound=lower_bound, above=above)
        proved = early.status == "optimal" and budget.gap == 0 and checkpoint is None
        if proved or early.status == "interrupted":
            return early
    tried = [(policy, tree.value(policy)) for policy in hints or [(0,) * problem.layers]]
    incumbent = Incumbent(setting_of(problem).tolerance, above).offered(tried)
    state = _Search(tree, budget, checkpoint, incumbent, lower_bound)
    state.resume(laws)
    status: Status = "interrupted"
    on_border = False
    try:
        with catching_interrupt(), compiling_for(budget.seconds_left):
            status = state.finish()
    except OutOfTime:
        status = "work_limit" if budget.time_limit is None else "time_limit"
    except OnBorder:
        on_border = True
    finally:
        state.save()
    if on_border:
        hints = [*hints, *(policy for policy, _ in state.incumbent.candidates)]
        outcome = search(
            problem,
            laws,
            budget,
            hints=hints,
            lower_bound=state.lower,
            above=above,
            checkpoint=checkpoint,
            reduced=False,
        )
        if outcome.status in ("time_limit", "work_limit"):
            warn(
                "An output lies within round-off of a border between two levels, so the search "
                "could not skip the lattice's repeated actions. Change beta or the box slightly."
            )
        return outcome
    candidates = state.incumbent.candidates or [(tried[0][0], math.inf)]
    policy, value = candidates[0 if status == "optimal" else -1]
    round_off = 1e3 * incumbent.tolerance + 1e-10 * value
    lower = value if state.proved else at_most(state.lower, value, round_off)
    if early is not None and status in ("time_limit", "interrupted"):
        value, policy = min((value, policy), (early.value, early.policy))
        lower = min(max(lower, early.lower_bound), value)
    return Outcome(policy, value, lower, status)


def _kernels_ready(tree: Tree) -> bool:
    """Load a tree's kernels if they are on disk. If not, have them compiled, and do not wait."""
    try:
        with compiling_for(0.0):
            tree.backend.load()
    except OutOfTime:
        return False
    return True


class _Search:
    """A search in progress. Reports are taken in a fixed order, so its course is repeatable."""

    def __init__(
        self,
        tree: Tree,
        budget: Budget,
        checkpoint: Checkpoint | None,
        incumbent: Incumbent,
        lower: float,
    ):
        self.tree, self.budget, self.incumbent, self.lower = tree, budget, incumbent, lower
        self.checkpoint, self.proved = checkpoint, False
        self.sweep = Sweep(tree, budget.stop_reason)
        self.low_sweep: Sweep | None = None
        self.local = LocalSearches(tree)
        self.rows = by_rows(tree, budget.stop_reason)
        self.subsets = by_samples(tree, budget.stop_reason)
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
        self.lower = max(self.lower, self.tree.objective.lower_bound())
        self.incumbent, work = initial_incumbent(self.tree, self.incumbent)
        self.budget.spend(work)
        self._started = time.monotonic()
        pending: deque[tuple[JobSource, Job, Any]] = deque()
        with Workers(self.tree, self.budget) as workers:
            # Only where the result cannot depend on it does the window grow with the workers.
            exact = self.budget.time_limit is not None and self.budget.gap == 0
            window, widest = 3, max(_WINDOW, 4 * workers.count) if exact else _WINDOW
            while not (status := self._final_status()):
                self._monitor()
                if len(pending) < window and (source := self._next_source()):
                    before = source.work
                    if source is self.sweep and self.budget.gap > 0:
                        wanted = self.incumbent.value - self.budget.gap
                        self.sweep.ceiling = min(self.sweep.ceiling, wanted)
                    if (job := source.next_job(self.incumbent)) is not None:
                        pending.append((source, job, workers.submit(job)))
                    self.budget.spend(source.work - before)
                    if job is not None or not pending:
                        continue
                source, job, future = pending.popleft()
                report = self.budget.result(future)
                if job.part is None:
                    self.incumbent = self.incumbent.offered(report.candidates)
                self.budget.spend(report.work)
                if not report.finished:
                    raise OutOfTime
                source.job_done(job, report)
                window = min(window + 1, widest)
        return status

    def _final_status(self) -> Status | None:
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

    def _next_source(self) -> JobSource | None:
        """Return the source that is furthest behind its share of the work."""
        if self.sweep.exhausted:
            return None
        if self.local.seed == 0 and self.tree.size > LARGE:
            return self.local
        if not self.rows.exhausted:
            return self.rows
        if self.sweep.work < _TRIAL_WORK:
            return self.sweep
        share = 4.0 if self._overrun() > 3 else _SIDE_SHARE
        loads: dict[JobSource, float] = {
            self.sweep: self.sweep.load,
            self.local: self.local.load / share,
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

    def _overrun(self) -> float:
        """Return the work or time that the full sweep still needs, over what is left."""
        if self.budget.time_limit is None:
            return self.sweep.work_left / max(self.budget.work_left, 1.0)
        if self.budget.gap > 0 or self.budget.time_limit == math.inf:  # so no clock may steer it
            return self.sweep.work_left / (100 * WORK_LIMIT)
        return self._seconds_needed() / max(self.budget.seconds_left, 1e-3)

    def _work(self) -> float:
        """Return the work of all sources of jobs so far."""
        low = 0.0 if self.low_sweep is None else self.low_sweep.work
        sources = self.sweep, self.local, self.rows, self.subsets
        return sum(source.work for source in sources) + self._low_work + low

    def _monitor(self) -> None:
        """Stop at a limit; warn of a search that is out of reach; report and save now and then."""
        budget, now = self.budget, time.monotonic()
        if budget.stop_reason():
            raise OutOfTime
        stage = "searching"
        if self.sweep.work >= _TRIAL_WORK and self.sweep.work_left < math.inf:
            needed = format_duration(self._seconds_needed())
            stage = f"searching (about {needed} to a proof)"
            hopeless = budget.time_limit is None and self._overrun() > 10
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
        """Write the best policies, the bounds and each sweep's place to the checkpoint."""
        if self.checkpoint is not None:
            low = self.low_sweep
            record = {
                "objective": self._key,
                "candidates": [policy for policy, _ in self.incumbent.candidates],
                "lower_bound": self.lower,
                "proved": self.proved,
                "sweep": {"ceiling": self.sweep.ceiling, "done": self.sweep.done},
                "low_sweep": low and {"ceiling": low.ceiling, "done": low.done},
                "seed": self.local.seed,
                "reduced": self.tree.reduced,
                "orders": self.tree.orders,
                "rows": self.rows.proved,
                "subsets": self.subsets.proved,
            }
            self.checkpoint.put("search", record)
        self._saved = time.monotonic()

    def _restore(self, record: dict[str, Any]) -> None:
        """Take up what `save` wrote. A sweep keeps its place as far as the numbering agrees."""
        # Places mean the same down to the first layer that is numbered in another way.
        orders = zip(record["orders"], self.tree.orders, strict=False)
        same = [saved == own for saved, own in orders][: self.tree.job_depth + 1]
        depth = [*same, False].index(False)

        def sweep(saved: dict[str, Any]) -> Sweep:
            done = saved["done"][:depth]
            if 0 < depth < len(saved["done"]):
                done[-1] -= 1
            return Sweep(self.tree, self.budget.stop_reason, float(saved["ceiling"]), tuple(done))

        self.rows.restore(record["rows"])
        self.subsets.restore(record["subsets"])
        policies = map(tuple, record["candidates"])
        self.incumbent = self.incumbent.offered((p, self.tree.value(p)) for p in policies)
        self.lower, self.proved = max(self.lower, float(record["lower_bound"])), record["proved"]
        self.local = LocalSearches(self.tree, record["seed"])
        self.low_sweep = record["low_sweep"] and sweep(record["low_sweep"])
        # A sweep that was content with a wider gap has skipped policies that now matter.
        needed = self.incumbent.value - self.budget.gap if self.budget.gap > 0 else math.inf
        if float(record["sweep"]["ceiling"]) >= needed:
            self.sweep = sweep(record["sweep"])


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The size of a problem, and roughly how many `seconds` its empirical search takes."""

    policies: int
    samples: int
    threads: int
    seconds: float

    def __str__(self) -> str:
        return (
            f"{format_count(self.policies)} policies on {self.samples:,} samples: the empirical "
            f"search takes about {format_duration(self.seconds)} with threads={self.threads}."
        )


def estimate(problem: Problem, *, threads: int | None = None) -> Estimate:
    """Time a few random parts of the empirical search, and scale them to the whole.

    This takes a second or two. The estimate tends to be high, because the search prunes more as it
    finds better policies. A lattice's repeated actions are not counted in the time. A robust run
    makes one such search for each policy that it attacks.

    Returns
    -------
    Estimate

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> dt.estimate(problem).policies
    30
    """
    instance_of(problem, "problem", Problem)
    budget, rng = Budget(threads=threads), np.random.default_rng(0)
    tree = build_tree(problem, [empirical_law(problem)], budget)
    first, _ = initial_incumbent(tree, Incumbent(setting_of(problem).tolerance))
    guess = Walk(tree, first, budget.stop_reason)
    improve(guess, 0)
    incumbent = guess.incumbent
    started, times = time.perf_counter(), list[float]()
    while len(times) < (
        _PROBES if time.perf_counter() - started < _PROBE_SECONDS else _LEAST_PROBES
    ):
        times.append(_probe(Walk(tree, incumbent, budget.stop_reason), rng))
    seconds = np.median(times)  # since the first probe may have to load kernels
    return Estimate(
        policies=problem.policy_count,
        samples=len(problem.data),
        threads=budget.thread_count,
        seconds=float(seconds) / budget.thread_count,
    )


def _probe(walk: Walk, rng: np.random.Generator) -> float:
    """Time one random path, counting each step for all that it stands for (Knuth's method)."""
    tree, copies, seconds = walk.tree, 1.0, 0.0
    block: Block | None = tree.root()
    while block is not None:
        lowest = block.depth == tree.job_depth
        pairs = tree.job_pairs if lowest else tree.pairs_at_once(block.depth)
        if block.depth == len(tree.sets) - 1:  # such jobs are long, in proportion to their size
            pairs = max(pairs // 8, 1 if tree.tiling else min(pairs, 2**12))
        piece = block.piece(pairs, int(rng.random() * block.piece_count(pairs)))
        copies *= block.share / piece.share
        piece, started = replace(piece, share=1.0), time.perf_counter()
        if lowest:
            walk.explore(piece)
        block = None if lowest else walk.children(piece)
        seconds += copies * (time.perf_counter() - started)
    return min(seconds, sys.float_info.max)
