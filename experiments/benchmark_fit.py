"""How well refinement fits, against sampled actions and against many-start Adam at equal time.

Everything runs on one thread, and time is the CPU time of the process. That is the wall time on an
idle machine, and stays fair on a busy one.
"""

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import dro_transformer as dt
from experiments._harness import clocked, start

STARTS = 8
LONGER = 4  # how many times refinement's time the last Adam run gets


def adam_for(problem, seconds, seed):
    """Run Adam with a number of steps that takes at least `seconds`. A short run gives the pace."""
    steps = 100
    while True:
        model, _, spent = clocked(
            dt.train_by_gradient, problem, starts=STARTS, steps=steps, rng=seed
        )
        if spent >= seconds:
            return model, spent
        steps = round(1.25 * steps * seconds / spent)


def measure(name, seed, effort):
    """Return one row for each method on one task."""
    task = dt.make_task(name, rng=seed, actions=1000)
    problem = task.problem.replace(actions=task.problem.actions[0][:100])
    sampled, _, seconds = clocked(dt.solve, task.problem, threads=1)
    models = {"1,000 sampled actions": (sampled.model, seconds)}
    for method, use_torch in (("refine with torch", True), ("refine", False)):
        options = {"effort": effort, "rng": seed, "use_torch": use_torch, "threads": 1}
        solution, _, seconds = clocked(dt.refine, problem, **options)
        models[method] = solution.model, seconds
        if name == "teacher" or not use_torch:
            models[f"Adam, time of {method}"] = adam_for(problem, seconds, seed)
    if name == "teacher":
        models[f"Adam, {LONGER} × time of refine"] = adam_for(problem, LONGER * seconds, seed)
    return [
        {
            "task": name,
            "seed": seed,
            "method": method,
            "train_risk": dt.risk(model, problem.data),
            "test_risk": dt.risk(model, task.test),
            "seconds": seconds,
        }
        for method, (model, seconds) in models.items()
    ]


def grouped(rows):
    groups = {}
    for row in rows:
        groups.setdefault((row["task"], row["method"]), []).append(row)
    return groups


def summary(rows):
    groups, table = grouped(rows), []
    for (task, method), own in groups.items():
        line = {"task": task, "method": method}
        for key in ("train_risk", "test_risk", "seconds"):
            line[f"median_{key}"] = float(np.median([row[key] for row in own]))
        line["worst_test_risk"] = max(row["test_risk"] for row in own)
        if method != "refine" and (task, "refine") in groups:
            pairs = zip(groups[task, "refine"], own, strict=True)
            line["seeds_refine_wins"] = sum(a["test_risk"] < b["test_risk"] for a, b in pairs)
        table.append(line)
    return table


def main():
    experiment = start(__file__, __doc__)
    first = experiment.options.seed
    seeds, effort = ([first], 0.02) if experiment.options.tiny else (range(first, first + 10), 1.0)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        dt.refine(dt.make_task("attention").problem, effort=0.01, use_torch=True)  # warm up
        rows = [
            row
            for name in ("attention", "teacher")
            for seed in seeds
            for row in measure(name, seed, effort)
        ]
    experiment.finish(runs=rows, summary=summary(rows))


if __name__ == "__main__":
    main()
