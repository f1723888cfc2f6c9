"""The speed of the exact search, as a ratio to a NumPy enumeration timed in the same run.

Each case runs in a fresh process, so that its peak memory is its own. Times are warm: the case's
kernels are loaded first. Wall times need an idle machine. Ratios of CPU times do not,
and leave out the gain from a second thread.
"""

import compileall
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import dro_transformer as dt
from experiments._baseline import enumerate_policies
from experiments._harness import clocked, peak_gigabytes, start, timed

# name: (variant, layers, actions, threads)
CASES = {
    "2 layers": ("attention", 2, 1000, 2),
    "4 layers": ("attention", 4, 100, 2),
    "5 layers": ("attention", 5, 100, 2),
    "4 layers, one thread": ("attention", 4, 100, 1),
    "8 tokens by 3 coordinates": ("wide", 4, 50, 2),
    "noise targets": ("noise", 4, 100, 2),
    "350 samples": ("more", 4, 100, 2),
    "product set": ("product", 1, 100, 2),
}


def make_problem(variant, layers, actions, seed):
    samples = 350 if variant == "more" else None
    problem = dt.make_task(
        "attention", seed, samples=samples, layers=layers, actions=actions
    ).problem
    rng = np.random.default_rng([seed, 1])
    if variant == "noise":
        return problem.replace(
            data=dt.Dataset(problem.data.x, rng.uniform(-1, 1, problem.data.y.shape))
        )
    if variant == "product":
        factors = (dt.ActionSet.sample(actions, 2, rng=rng) for _ in range(3))
        return problem.replace(actions=dt.ActionSet.product(*factors))
    if variant == "wide":
        x, identity = rng.uniform(-1, 1, (35, 8, 3)), [np.eye(3)]
        teacher = dt.Problem(dt.Dataset(x, x), dt.ActionSet(Q=identity, K=identity, V=identity), 1)
        data = dt.Dataset(x, teacher.model([0]).predict(x, quantized=False))
        return dt.Problem(data, dt.ActionSet.sample(actions, 3, rng=rng), layers)
    return problem


def baseline_seconds(problem, policies):
    """Return the baseline's wall and CPU time per policy, on about that many of them."""
    if problem.layers == 1:
        problem = problem.replace(actions=problem.actions[0][:1000])
    prefixes = max(policies // len(problem.actions[-1]), 1)
    runs = [clocked(enumerate_policies, problem, prefixes) for _ in range(3)]
    return np.median([np.array(times) / tried for (_, tried), *times in runs], axis=0)


def measure(variant, layers, actions, threads, seed, tiny):
    problem = make_problem(
        variant, min(layers, 3) if tiny else layers, 6 if tiny else actions, seed
    )
    for _ in range(1 if tiny else 2):
        dt.solve(problem, time_limit=0.5, threads=threads)
    # The two take turns, so that a machine whose speed drifts slows both alike.
    rounds = 1 if tiny or problem.policy_count > 10**8 else 3 if layers > 2 else 7
    searches, baselines = [], []
    for _ in range(rounds):
        solution, *times = clocked(dt.solve, problem, time_limit=math.inf, threads=threads)
        searches.append(times)
        baselines.append(baseline_seconds(problem, 100 if tiny else 10_000))
    speedups, cpu_speedups = (np.array(baselines) * problem.policy_count / searches).T
    seconds, cpu_seconds = np.median(searches, axis=0).tolist()
    return {
        "policies": problem.policy_count,
        "status": solution.status,
        "value": solution.value,
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "baseline_microseconds": float(np.median(baselines, axis=0)[0] * 1e6),
        "speedup": float(np.median(speedups)),
        "least_speedup": float(speedups.min()),
        "greatest_speedup": float(speedups.max()),
        "cpu_speedup": float(np.median(cpu_speedups)),
        "peak_gigabytes": peak_gigabytes(),
    }


def against_quantecon(seed, tiny):
    """Build the table of every state, as a general solver needs it, and run backward induction.

    With two samples of two tokens and one coordinate there are levels⁴ states. At 21 levels and 100
    actions the tables take about 2 GB; one more sample would multiply that by 441.
    """
    from quantecon.markov import DiscreteDP, backward_induction
    from scipy import sparse

    levels, count = (3, 4) if tiny else (21, 100)
    rng, grid = np.random.default_rng(seed), dt.Grid(levels=levels)
    data = dt.Dataset(*rng.uniform(-1, 1, (2, 2, 2, 1)))
    problem = dt.Problem(data, dt.ActionSet.sample(count, 1, rng=rng), 4, grid=grid)

    def number(sequences):
        return np.rint((sequences[..., 0] + 1) / grid.step).astype(int) @ [levels, 1]

    def induction():
        sequences = np.indices((levels, levels)).reshape(2, -1).T[..., None] * grid.step - 1
        layer, size = problem.replace(layers=1), levels**2
        moves = np.array([number(layer.model([a]).predict(sequences)) for a in range(count)]).T
        following = (moves[:, None] * size + moves).ravel()
        pairs = np.arange(len(following))
        table = sparse.csr_matrix((np.ones(len(pairs)), (pairs, following)), (len(pairs), size**2))
        first, second = (((sequences - y) ** 2).mean(axis=(1, 2)) for y in grid.quantize(data.y))
        with warnings.catch_warnings(
            action="ignore"
        ):  # that only finite horizons work undiscounted
            mdp = DiscreteDP(np.zeros(len(pairs)), table, 1.0, *np.divmod(pairs, count))
        rewards, _ = backward_induction(mdp, problem.layers, -(first[:, None] + second).ravel() / 2)
        return -rewards[0, number(grid.quantize(data.x)) @ [size, 1]]

    induction(), dt.solve(problem)
    (theirs, their_seconds), (ours, our_seconds) = timed(induction), timed(dt.solve, problem)
    return {
        "states": levels**4,
        "quantecon_value": theirs,
        "search_value": ours.value,
        "quantecon_seconds": their_seconds,
        "search_seconds": our_seconds,
        "speedup": their_seconds / our_seconds,
        "peak_gigabytes": peak_gigabytes(),
    }


def first_run(tiny):
    """Time `compare` with nothing compiled, beside importing the libraries that it loads."""

    def seconds(*arguments):
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, *arguments]
            environment = os.environ | {"NUMBA_CACHE_DIR": empty}
            _, wall, cpu = clocked(
                subprocess.run, command, env=environment, check=True, capture_output=True
            )
            return wall, cpu

    def both():
        demo = ["--help"] if tiny else ["compare"]
        libraries = "typer" if tiny else "cvxpy, numpy, rich.table, scipy.optimize, typer"
        return *seconds("-m", "dro_transformer", *demo), *seconds("-c", f"import {libraries}")

    if not tiny:  # as installing does
        compileall.compile_dir(dt.__path__[0], quiet=1)
    wall, cpu, import_wall, import_cpu = np.median([both() for _ in range(1 if tiny else 9)], 0)
    return {
        "seconds": wall,
        "cpu_seconds": cpu,
        "import_seconds": import_wall,
        "import_cpu_seconds": import_cpu,
        "ratio": wall / import_wall,
        "cpu_ratio": cpu / max(import_cpu, 1e-3),
    }


def isolated(function, *arguments):
    """Call a function in a fresh process, unless its last argument says that the run is tiny."""
    if arguments[-1]:
        return function(*arguments)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    run = start(__file__, __doc__)
    size = run.options.seed, run.options.tiny
    run.finish(
        search=[{"case": name, **isolated(measure, *case, *size)} for name, case in CASES.items()],
        first_run=[first_run(run.options.tiny)],
        quantecon=[isolated(against_quantecon, *size)],
    )
