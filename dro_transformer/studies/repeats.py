"""A comparison repeated over seeds, with paired confidence intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import (
    DEFAULT_MEMORY,
    Budget,
    InputError,
    PathLike,
    Progress,
    ProgressCallback,
    probability,
    real_number,
    whole_number,
)
from dro_transformer.control import Interrupted, interrupted_after
from dro_transformer.data import Dataset
from dro_transformer.studies.comparing import Design, compare_with
from dro_transformer.studies.comparison import Comparison
from dro_transformer.studies.tasks import Task


@dataclass(frozen=True)
class Interval:
    """A mean over repeats, and the ends of its confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeats:
    """Comparisons of the same radii, one for each seed.

    Attributes
    ----------
    seeds : tuple of int
    comparisons : tuple of Comparison
    confidence, overlap : float
        As in `compare_repeats`.
    """

    seeds: tuple[int, ...]
    comparisons: tuple[Comparison, ...] = field(repr=False)
    confidence: float
    overlap: float

    @property
    def radii(self) -> list[float]:
        return [result.ball.radius for result in self.comparisons[0].results]

    def risks(self, name: str) -> np.ndarray[Any, Any]:
        """Return the risks on the dataset of this name, of shape (seeds, radii)."""
        return np.array([[r.scores.risk[name] for r in run.results] for run in self.comparisons])

    def differences(self, name: str) -> list[Interval]:
        """Return robust minus empirical risk on a dataset, paired by seed, for each radius."""
        risks = self.risks(name)
        return [self._interval(column - risks[:, 0]) for column in risks.T]

    def to_dict(self) -> dict[str, Any]:
        """Return the means, the intervals and each seed's results as plain values."""
        first = self.comparisons[0]
        runs = [[row.to_dict() for row in run.results] for run in self.comparisons]
        names = list(first.results[0].scores.risk)
        means = {name: self.risks(name).mean(axis=0) for name in names}
        differences = {name: self.differences(name) for name in names}
        return {
            "seeds": self.seeds,
            "confidence": self.confidence,
            "overlap": self.overlap,
            "means": [
                {
                    "radius": radius,
                    **{f"{name}_risk": float(means[name][row]) for name in names},
                    **{f"{name}_difference": asdict(differences[name][row]) for name in names},
                    "optimal": sum(run[row]["status"] == "optimal" for run in runs),
                }
                for row, radius in enumerate(self.radii)
            ],
            "baselines": [
                {"name": baseline, **{f"{n}_risk": self._mean_risk(baseline, n) for n in names}}
                for baseline in first.baselines
                if all(baseline in run.baselines for run in self.comparisons)
            ],
            "chosen_radii": [run.chosen_radius for run in self.comparisons],
            "recommended": [run.recommended and run.recommended.name for run in self.comparisons],
            "runs": runs,
        }

    def _mean_risk(self, baseline: str, name: str) -> float:
        """Return a baseline's risk on the dataset `name`, averaged over the seeds."""
        return float(np.mean([run.baselines[baseline].risk[name] for run in self.comparisons]))

    def _interval(self, values: Sequence[float]) -> Interval:
        """Return Student's interval for the mean of paired differences, widened by the overlap."""
        from scipy.special import stdtrit

        count, mean = len(values), float(np.mean(values))
        error = math.sqrt(np.var(values, ddof=1) * (1 / count + self.overlap))
        half = float(stdtrit(count - 1, (1 + self.confidence) / 2)) * error
        return Interval(mean, mean - half, mean + half)


def compare_repeats(
    make: Callable[[int], Task],
    seeds: Iterable[int],
    *,
    confidence: float = 0.95,
    overlap: float = 0.0,
    effort: float = 0.0,
    baseline: bool = False,
    choose: bool = False,
    validation: Dataset | None = None,
    delta: float = 0.05,
    time_limit: float | None = None,
    gap: float = 0.0,
    start: Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int = DEFAULT_MEMORY,
    device: str | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Repeats:
    """Run `compare` on the task that `make` returns for each seed.

    The intervals are Student's, for the mean of the paired differences. Unlike a certificate they
    are approximate: they take those differences to be normal.

    Parameters
    ----------
    make : callable
        Such as ``functools.partial(make_task, "denoise")``.
    seeds : iterable of int
        At least two, all different.
    confidence : float
    overlap : float
        0 if each seed draws fresh data. If each splits the same data anew, the number of test
        samples over that of training samples: the variance of the mean is then taken to be
        ``1/seeds + overlap`` times that of one repeat (Nadeau and Bengio's correction).
    client : distributed.Client or str, optional
        Run each seed on one thread of a Dask cluster.
    effort, baseline, choose, validation, delta
        As in `compare`.
    time_limit, gap, start, threads, memory_limit, device, progress
        As in `compare`.
    checkpoint : None
        Repeats take none.

    Returns
    -------
    Repeats

    Examples
    --------
    >>> import dro_transformer as dt
    >>> def make(seed):
    ...     return dt.make_task("denoise", seed, samples=5, levels=3, layers=1, actions=1)
    >>> dt.compare_repeats(make, [0, 1]).risks("test").shape
    (2, 4)
    """
    budget = Budget(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        checkpoint=checkpoint,
        progress=progress,
    )
    design = Design(effort, baseline, choose, validation, delta, start)
    return repeats_with(make, seeds, design, budget, overlap, confidence)


def repeats_with(
    make: Callable[[int], Task],
    seeds: Iterable[int],
    design: Design,
    budget: Budget,
    overlap: float,
    confidence: float = 0.95,
    finished: dict[int, Comparison] | None = None,
) -> Repeats:
    """Do `compare_repeats`. Each seed goes into `finished` as it ends, whatever happens later."""
    chosen = tuple(whole_number(seed, "seed", least=0) for seed in seeds)
    if len(chosen) < 2 or len(set(chosen)) < len(chosen):
        raise InputError(f"The seeds {chosen} give no interval. Give two or more different ones.")
    if budget.checkpoint is not None:
        raise InputError("A checkpoint holds one problem, not repeats. Leave out one of the two.")
    confidence, overlap = probability(confidence, "confidence"), real_number(overlap, "overlap")
    done = {} if finished is None else finished

    def report(inner: Progress | None = None) -> None:
        detail = "" if inner is None else f": {inner.stage}"
        budget.report(f"repeat {len(done) + 1} of {len(chosen)}{detail}", len(done) / len(chosen))

    try:
        if budget.client is None:
            for seed in chosen:
                task, own = make(seed), budget.share(1 / (len(chosen) - len(done)))
                done[seed] = _compare_task(task, seed, design, own.replace(progress=report))
        else:
            with budget.connected() as cluster:
                for seed, future in _submitted(make, chosen, design, cluster).items():
                    done[seed] = cluster.result(future, grace=math.inf)
                    report()
    except KeyboardInterrupt as interrupt:
        if not (done or isinstance(interrupt, Interrupted)):
            raise
        if not isinstance(interrupt, Interrupted):
            latest = [*done.values()][-1]
            interrupt = interrupted_after([row.solution for row in latest.rows if row.solution])
        interrupt.comparisons = done
        raise interrupt from None
    comparisons = tuple(done[seed] for seed in chosen)
    return Repeats(seeds=chosen, comparisons=comparisons, confidence=confidence, overlap=overlap)


def _submitted(
    make: Callable[[int], Task], seeds: tuple[int, ...], design: Design, budget: Budget
) -> dict[int, Any]:
    """Start each seed's comparison on one thread of a cluster, and return the futures by seed.

    They run in rounds of as many as there are threads, and each round has its share of the time.
    """
    width, futures = max(sum(budget.client.nthreads().values()), 1), {}
    for place, seed in enumerate(seeds):
        limit = budget.share((place // width + 1) / math.ceil(len(seeds) / width)).time_limit
        limits = {name: getattr(budget, name) for name in ("gap", "memory_limit", "device")}
        own = Budget(time_limit=limit, threads=1, **limits)
        job = partial(_compare_task, make(seed), seed, design, own)
        futures[seed] = budget.submit(job, cluster=True)
    return futures


def _compare_task(task: Task, seed: int, design: Design, budget: Budget) -> Comparison:
    """Run one seed's comparison, with its task's balls, test sets and references."""
    design = design._replace(references=task.references)
    return compare_with(task.problem, task.balls, task.test_sets, seed, design, budget)
