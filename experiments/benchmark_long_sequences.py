"""How tight is the proved worst case on long sequences, and how does its cost grow?

Times are CPU seconds on one thread. Models and finished rows are kept in the output folder, so a
stopped run goes on where it was.
"""

import math
import time
import warnings
from typing import NamedTuple

import numpy as np

import dro_transformer as dt
from dro_transformer.layers import Layer
from experiments._harness import kept, peak_gigabytes, start

SECONDS = 120  # a minute on two cores
EFFORT = 0.25


class Case(NamedTuple):
    task: str
    tokens: int
    target: float  # for the upper bound over the lower
    levels: int = 21
    quantized: bool = True
    robust: bool = False  # whether the model is trained against the ball
    order: int = 1
    radius: float = 0.03

    @property
    def ball(self):
        support = "sequences" if self.quantized else "continuous"
        return dt.WassersteinBall(self.radius, math.inf, self.order, support)


CASES = [
    Case("attention", 8, 1.5),
    Case("attention", 16, 1.5),
    Case("attention", 32, 1.5),
    Case("attention", 8, 1.5, quantized=False),
    Case("teacher", 16, 4),
    Case("teacher", 16, 2, robust=True),
    Case("attention", 16, 4, levels=201, order=2, radius=0.1),
]


def problem_of(case, samples, seed):
    """Return the built-in task's problem, but with any number of tokens."""
    rng, unit = np.random.default_rng(seed), [np.eye(2)]
    teacher = dt.ActionSet(Q=unit, K=unit, V=unit)
    if case.task == "teacher":
        teacher = dt.ActionSet.sample(2, dim=2, rng=rng)
    layer = Layer(dt.Grid(), np.full(case.tokens, 1 / case.tokens), 0.5, "relu", quantized=False)
    x = y = rng.uniform(-1, 1, (samples, case.tokens, 2))
    for weights in teacher:
        y = layer(y, weights)
    actions = dt.ActionSet.sample(20, 2, rng=rng)
    return dt.Problem(dt.Dataset(x, y), actions, 2, grid=dt.Grid(levels=case.levels), beta=0.5)


def no_proof(progress):
    """Stop `refine` once it has chosen its model: the bracket is measured apart."""
    if progress.stage == "attacking":
        raise KeyboardInterrupt


def refined(problem, ball, seed, effort, path):
    """Return the refined model, which is trained only if `path` does not hold it yet."""
    if not path.exists():
        try:
            solution = dt.refine(
                problem, ball, effort=effort, rng=seed, threads=1, progress=no_proof
            )
        except dt.Interrupted as stop:
            solution = stop.solution
        solution.model.save(path)
    return dt.Transformer.load(path)


def trained(case, problem, seed, folder, effort):
    name = f"{case.task}-{case.tokens}-{case.levels}{'-robust' * case.robust}-{seed}.npz"
    effort *= 0.4 if case.task == "attention" else 1  # whose first fit is as good as any
    return refined(problem, case.ball if case.robust else None, seed, effort, folder / name)


def bracket(model, data, case, seconds):
    """Tighten the bracket until it meets the case's target, or the time is spent."""
    started = time.process_time()

    def watch(progress):
        met = progress.upper <= case.target * progress.lower
        if met or time.process_time() - started > seconds:
            raise KeyboardInterrupt

    try:
        worst = dt.worst_case(
            model, data, case.ball, math.inf, quantized=case.quantized, threads=1, progress=watch
        )
    except dt.AttackInterrupted as stop:
        (worst,) = stop.worst_cases
    return {
        "empirical": dt.risk(model, data, quantized=case.quantized),
        "lower": worst.lower,
        "upper": worst.upper,
        "ratio": worst.upper / worst.lower,
        "cpu_seconds": time.process_time() - started,
        "peak_gigabytes": peak_gigabytes(),
    }


def scaling(sizes, seconds):
    """Time the model that makes the `attention` task to within a factor of 2.5, at each size."""
    unit, rows = [np.eye(2)], []
    for tokens, samples in sizes:
        case = Case("attention", tokens, 2.5)
        problem = problem_of(case, samples, 0).replace(
            actions=[dt.ActionSet(Q=unit, K=unit, V=unit)]
        )
        row = bracket(problem.model([0]), problem.data, case, seconds)
        rows.append({"tokens": tokens, "samples": samples, **row})
    return rows


def main():
    experiment = start(__file__, __doc__, quick="run one seed of the first three cases")
    tiny, first = experiment.options.tiny, experiment.options.seed
    folder = experiment.folder
    samples, seeds, effort, seconds = (3, 1, 0.01, 0.1) if tiny else (100, 5, EFFORT, SECONDS)
    quick = experiment.options.quick
    cases, seeds = CASES[3:4] if tiny else CASES[: 3 if quick else None], 1 if quick else seeds
    warnings.simplefilter("ignore", dt.DROWarning)
    scaling([(8, 2)], 0)  # compilation

    def run(case, seed):
        problem = problem_of(case, samples, seed)
        return bracket(trained(case, problem, seed, folder, effort), problem.data, case, seconds)

    runs, medians = [], []
    for number, case in enumerate(cases):
        rows = [
            kept(folder / f"case-{number}-{seed}.json", run, case, seed)
            for seed in range(first, first + seeds)
        ]
        runs += [case._asdict() | {"seed": first + k} | row for k, row in enumerate(rows)]
        middle = {name: float(np.median([row[name] for row in rows])) for name in rows[0]}
        medians.append(
            case._asdict() | middle | {"met": sum(r["ratio"] <= case.target for r in rows)}
        )
    sizes = [(8, 2)] if tiny else [(16, 30), (160, 30), (16, 300)]
    growth = kept(folder / "scaling.json", scaling, sizes, seconds)
    experiment.finish(medians=medians, runs=runs, scaling=growth)


if __name__ == "__main__":
    main()
