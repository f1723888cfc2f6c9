"""The tasks with a known optimum: how near a default fit comes, and in how much CPU time.

Errors are mean squares of the quantized model on the scored tokens, against unrounded targets.
"""

import numpy as np

import dro_transformer as dt
from experiments._harness import clocked, start


def measure(name, seed, tiny):
    task = dt.make_task(name, seed, samples=20 if tiny else None, actions=2 if tiny else None)
    effort = 0.01 if tiny else 1.0
    solution, _, seconds = clocked(dt.refine, task.problem, effort=effort, rng=seed, threads=1)
    model, row = solution.model, {"task": name, "seed": seed, "cpu_seconds": seconds}
    (optimum,) = task.references.values()
    for era, data in task.test_sets.items():
        for key, predict in ((era, model.predict), (f"optimum_{era}", optimum)):
            row[key] = float(np.mean((predict(data.x) - data.y)[:, model.scored_tokens] ** 2))
    if name == "filter":
        row["ratio"] = row["test"] / row["optimum_test"]
    print(row, flush=True)
    return row


def summary(rows):
    numbers = {key: [row[key] for row in rows] for key in rows[0] if key not in ("task", "seed")}
    return [
        {"task": rows[0]["task"], "statistic": statistic.__name__}
        | {key: float(statistic(values)) for key, values in numbers.items()}
        for statistic in (np.median, np.max)
    ]


def main():
    experiment = start(__file__, __doc__)
    tiny, first = experiment.options.tiny, experiment.options.seed
    seeds = range(first, first + (1 if tiny else 10))
    runs = [[measure(name, seed, tiny) for seed in seeds] for name in ("in-context", "filter")]
    experiment.finish(
        runs=[row for rows in runs for row in rows],
        summary=[row for rows in runs for row in summary(rows)],
    )


if __name__ == "__main__":
    main()
