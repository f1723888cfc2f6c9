"""The picture of the manual's filter: one sequence through the layers, and the mean attention."""

import numpy as np

import dro_transformer as dt
from experiments._harness import COLOURS, new_figure, start


def draw(model, task):
    flow, attention = model.flow(task.test.x[:1])[:, 0], model.attention(task.test.x)
    figure, (tokens, *maps) = new_figure(1, 1 + len(attention), panel=(4.2, 3.7))
    steps = np.arange(1, flow.shape[1] + 1)
    tokens.plot(steps, task.test.y[0, :, 0], color="black", marker="", label="state")
    tokens.plot(steps, flow[0, :, 0], color=COLOURS[7], linestyle="", marker="o", label="seen")
    for layer, moved in enumerate(flow[1:], 1):
        tokens.plot(steps, moved[:, 0], markersize=3, label=f"after layer {layer}")
    best = task.references["Kalman filter"](task.test.x[:1])[0, :, 0]
    tokens.plot(steps, best, color=COLOURS[2], linestyle="--", marker="", label="Kalman filter")
    tokens.set(xlabel="step", ylabel="first coordinate", title="One sequence", xticks=steps[::3])
    figure.legend(loc="outside lower left", ncols=5, frameon=False)
    for layer, (ax, shares) in enumerate(zip(maps, attention.mean(axis=(1, 2)), strict=True), 1):
        seen = np.ma.masked_array(shares, np.triu(np.ones(shares.shape), 1))
        mesh = ax.pcolormesh(steps, steps, seen, vmin=0, vmax=0.25, cmap="viridis")
        ax.set(xlabel="attends to step", ylabel="step", title=f"Mean attention in layer {layer}")
        ax.set(xticks=steps[::3], yticks=steps[::3], ylim=(steps[-1] + 0.5, 0.5))
        ax.grid(False)
    figure.colorbar(mesh, ax=maps, label="share", extend="max")
    return figure


def main():
    experiment = start(__file__, __doc__)
    tiny, seed = experiment.options.tiny, experiment.options.seed
    task = dt.make_task("filter", seed, samples=10 if tiny else 200)
    problem = task.problem.replace(actions=dt.ActionSet.structured(2, residual=True), width=2)
    model = dt.refine(problem, effort=0.01 if tiny else 0.1, rng=seed).model
    experiment.save_figure(draw(model, task))
    errors = [
        {"predictor": name}
        | {era: np.mean((predict(d.x) - d.y) ** 2) for era, d in task.test_sets.items()}
        for name, predict in {"model": model.predict, **task.references}.items()
    ]
    experiment.finish(errors=errors)


if __name__ == "__main__":
    main()
