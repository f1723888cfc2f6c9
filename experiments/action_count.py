"""Training error, test error and time against the number of actions, in the published setting.

That is `attention` with 2 layers, 35 training and 15 test sequences, 10 levels, a resolution of 20,
and nested sampled sets of 10 to 100 actions. Larger sets show where the curve goes from there.
"""

import numpy as np

import dro_transformer as dt
from experiments._harness import new_figure, start

if __name__ == "__main__":
    run = start(__file__, __doc__)
    counts = [5, 10] if run.options.tiny else [*range(10, 101, 10), 300, 1000]
    seeds = range(run.options.seed, run.options.seed + (2 if run.options.tiny else 20))
    results = np.empty((len(seeds), len(counts), 3))
    for row, seed in enumerate(seeds):
        task = dt.make_task("attention", seed, test_samples=15, levels=10, actions=counts[-1])
        largest = task.problem.replace(resolution=20)
        dt.solve(largest)  # so that no time below includes loading kernels
        for column, count in enumerate(counts):
            solution = dt.solve(largest.replace(actions=largest.actions[0][:count]))
            results[row, column] = (
                solution.value,
                dt.risk(solution.model, task.test),
                solution.seconds,
            )

    low, median, high = np.quantile(results, [0.25, 0.5, 0.75], axis=0)
    figure, (errors, times) = new_figure(1, 2)
    for index, (ax, label) in enumerate(
        [(errors, "training"), (errors, "test"), (times, "search")]
    ):
        (line,) = ax.plot(counts, median[:, index], label=label)
        ax.fill_between(counts, low[:, index], high[:, index], color=line.get_color(), alpha=0.15)
    errors.set(
        xlabel="actions per layer", xscale="log", ylabel="risk of the optimal policy", ylim=0
    )
    times.set(xlabel="actions per layer", xscale="log", ylabel="seconds to a proof", ylim=0)
    errors.legend(title=f"median and quartiles, {len(seeds)} seeds")
    run.save_figure(figure)
    names = ("train_risk", "test_risk", "seconds")
    run.finish(
        medians=[
            {"actions": count, **dict(zip(names, row.tolist(), strict=True))}
            for count, row in zip(counts, median, strict=True)
        ]
    )
