"""How often, and by how much, gradient descent falls short of the exact search.

The measure is the quantized training risk, which is what the search minimizes. Each problem gets
several independent runs of Adam. The search then covers every combination of their layers, and
refinement starts from those same sets, so neither can end above any run.
"""

from functools import reduce
from operator import add

import numpy as np

import dro_transformer as dt
from experiments._harness import new_figure, start

TASKS = ("attention", "teacher", "denoise")


def measure(name, seed, runs, steps, effort):
    problem = dt.make_task(name, rng=seed).problem
    streams = np.random.default_rng(seed).spawn(runs)
    models = [dt.train_by_gradient(problem, starts=1, steps=steps, rng=rng) for rng in streams]
    layers = zip(*(model.provenance.action_sets for model in models), strict=True)
    pooled = problem.replace(actions=[reduce(add, sets) for sets in layers])
    searched, refined = dt.solve(pooled).value, dt.refine(pooled, effort=effort, rng=seed).value
    shared = {"task": name, "seed": seed, "searched": searched, "refined": refined}
    return [shared | {"adam": dt.risk(model, problem.data)} for model in models]


def ratios(rows, name, key):
    """Return a risk over that of refinement, with one row per problem and one column per run."""
    own = [row for row in rows if row["task"] == name]
    problems = len({row["seed"] for row in own})
    return np.reshape([row[key] / row["refined"] for row in own], (problems, -1))


def summary(rows, name):
    adam, searched = ratios(rows, name, "adam"), ratios(rows, name, "searched")[:, 0]
    return {
        "task": name,
        "runs": adam.size,
        "share_above": float(np.mean(adam > 1 + 1e-9)),
        "share_above_twice": float(np.mean(adam > 2)),
        "median_ratio": float(np.median(adam)),
        "worst_ratio": float(adam.max()),
        "median_ratio_of_best_run": float(np.median(adam.min(axis=1))),
        "problems": len(adam),
        "recombining_helped": int(np.sum(searched < adam.min(axis=1) - 1e-9)),
    }


def draw(rows):
    figure, (ax,) = new_figure(panel=(5.6, 3.7))
    for name, style in zip(TASKS, ("-", "--", ":"), strict=True):
        ax.ecdf(
            ratios(rows, name, "adam").ravel(),
            complementary=True,
            label=name,
            linestyle=style,
            marker="",
        )
    ax.set_xscale("log", base=2)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(
        xlim=(1, None),
        xlabel="training risk of one Adam run ÷ that of refinement",
        ylabel="share of runs above",
    )
    ax.legend(title="task")
    return figure


def main():
    experiment = start(__file__, __doc__)
    problems, *size = (1, 2, 10, 0.02) if experiment.options.tiny else (5, 8, 600, 1.0)
    seeds = range(experiment.options.seed, experiment.options.seed + problems)
    rows = [row for name in TASKS for seed in seeds for row in measure(name, seed, *size)]
    experiment.save_figure(draw(rows))
    experiment.finish(runs=rows, summary=[summary(rows, name) for name in TASKS])


if __name__ == "__main__":
    main()
