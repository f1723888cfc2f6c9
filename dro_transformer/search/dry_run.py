"""The dry run: a problem's size, and how long its search will take."""

import sys
import time
from dataclasses import dataclass, replace

import numpy as np

from dro_transformer._support import Budget, format_count, format_duration, instance_of
from dro_transformer.control import Problem, empirical_law
from dro_transformer.model import setting_of
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.local_search import first_guess, improve
from dro_transformer.search.planting import plant
from dro_transformer.search.walk import Walk

_PROBES, _LEAST_PROBES = 8, 3
_SECONDS = 1.0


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
    finds better policies. A lattice's repeated actions are not counted in the time. A robust budget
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
    tree = plant(problem, [empirical_law(problem)], budget)
    guess = Walk(
        tree, first_guess(tree, Incumbent(setting_of(problem).tolerance))[0], budget.stop_reason
    )
    improve(guess, 0)
    incumbent = guess.incumbent
    started, times = time.perf_counter(), list[float]()
    while len(times) < (_PROBES if time.perf_counter() - started < _SECONDS else _LEAST_PROBES):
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
        if (
            block.depth == len(tree.sets) - 1
        ):  # such jobs are long, and cost in step with their size
            pairs = max(pairs // 8, 1 if tree.tiling else min(pairs, 2**12))
        piece = block.piece(pairs, int(rng.random() * block.piece_count(pairs)))
        copies *= block.share / piece.share
        piece, started = replace(piece, share=1.0), time.perf_counter()
        if lowest:
            walk.explore(piece)
        block = None if lowest else walk.children(piece)
        seconds += copies * (time.perf_counter() - started)
    return min(seconds, sys.float_info.max)
