"""How near the floor does robust refinement come, and how long does the floor take?"""

import math

import numpy as np

import dro_transformer as dt
from experiments._harness import clocked, kept, start

LEVELS = {"fragile-feature": 11, "sunspots": 21, "attention": 7}
EFFORT = {"fragile-feature": 3, "sunspots": 6, "attention": 0.5}
BALL = dt.WassersteinBall(0.1, math.inf)
SPARE, FINE, HIDDEN, HEADS = 2, 201, 48, 2


def widened(problem: dt.Problem, seed: int) -> dt.Problem:
    """Return the problem with a residual path, heads, and spare coordinates on a fine grid."""
    own, levels = problem.data.x.shape[2], problem.grid.levels
    levels = np.insert(levels, own, [FINE] * SPARE)
    actions = dt.ActionSet.sample(1, len(levels), hidden=HIDDEN, heads=HEADS, rng=seed)
    grid = dt.Grid(levels=levels)
    return problem.replace(actions=actions, grid=grid, width=len(levels), residual=True)


def run(name: str, seed: int, tiny: bool) -> dict:
    task = dt.make_task(name, seed, levels=3 if tiny else LEVELS[name])
    problem = widened(task.problem, seed)
    effort = 0.02 if tiny else EFFORT[name]
    solution, _, seconds = clocked(dt.refine, problem, BALL, effort=effort, rng=seed, threads=1)
    floor, general = (dt.robust_floor(problem, BALL, functions=f) for f in ("transformers", "all"))
    print(f"{name}, seed {seed}: {solution.value / floor.value:.3f}", flush=True)
    return {
        "worst_case": solution.value,
        "floor": floor.value,
        "ratio": solution.value / floor.value,
        "ratio_to_all_functions": solution.value / general.value,
        "test_risk": dt.risk(solution.model, task.test),
        "cpu_seconds": seconds,
    }


def floor_times(seed: int, tiny: bool) -> list[dict]:
    rows = []
    for samples in (10,) if tiny else (1000, 10_000):
        problem = dt.make_task("fragile-feature", seed, samples=samples).problem
        floor, _, seconds = clocked(dt.robust_floor, problem, BALL)
        rows.append({"samples": samples, "floor": floor.value, "cpu_seconds": seconds})
    return rows


def main() -> None:
    experiment = start(__file__, __doc__, quick="only time the floor, and train nothing")
    first, tiny = experiment.options.seed, experiment.options.tiny
    if experiment.options.quick:
        experiment.finish(floor_times=floor_times(first, tiny))
        return
    runs, medians = [], []
    for name in list(EFFORT)[: 1 if tiny else None]:
        case, seeds = {"task": name}, range(first, first + (1 if tiny else 5))
        rows = [
            kept(experiment.folder / f"{name}-{seed}.json", run, name, seed, tiny) for seed in seeds
        ]
        runs += [case | {"seed": seed} | row for seed, row in zip(seeds, rows, strict=True)]
        medians.append(case | {key: np.median([row[key] for row in rows]) for key in rows[0]})
    experiment.finish(medians=medians, runs=runs, floor_times=floor_times(first, tiny))


if __name__ == "__main__":
    main()
