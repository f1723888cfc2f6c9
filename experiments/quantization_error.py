"""How large is each quantization error at each level, and how far above it is its bound?"""

import dro_transformer as dt
from experiments._harness import new_figure, start

PANELS = {
    "state": ("State: a token's move", "levels per coordinate"),
    "measure": ("Measure: a sequence's move", "resolution ℓ (never a multiple of N)"),
    "action": ("Action: the weights' move", "levels per weight"),
    "loss": ("State: the loss's move", "levels per coordinate"),
    "measure_loss": ("Measure: the loss's move", "resolution ℓ, on the finest grid"),
    "action_loss": ("Action: the loss's move", "levels per weight"),
}
FINEST = 2**16


def main() -> None:
    run = start(__file__, __doc__)
    tiny = run.options.tiny
    task = dt.make_task("attention", run.options.seed, test_samples=20 if tiny else 1000)
    policy = dt.solve(task.problem).policy
    rows = []
    for power in range(2, 5 if tiny else 15):
        level = 2**power + 1
        model = task.problem.replace(grid=dt.Grid(levels=level)).model(policy)
        errors = dt.quantization_errors(model, task.test, action_levels=level)
        model = task.problem.replace(grid=dt.Grid(levels=FINEST), resolution=level).model(policy)
        masses = dt.quantization_errors(model, task.test)
        errors |= {"measure": masses["measure"], "measure_loss": masses["loss"]}
        rows += [{"error": name, "level": level, **vars(errors[name])} for name in PANELS]

    figure, axes = new_figure(2, 3, panel=(3.9, 3.0))
    for ax, (name, (title, label)) in zip(axes, PANELS.items(), strict=True):
        own = [row for row in rows if row["error"] == name]
        levels = [row["level"] for row in own]
        ax.loglog(levels, [row["measured"] for row in own], label="largest on the test data")
        ax.loglog(levels, [row["bound"] for row in own], "--", marker="", label="bound")
        ax.set(title=title, xlabel=label, ylabel="error")
    axes[0].legend()
    run.save_figure(figure)
    run.finish(errors=rows)


if __name__ == "__main__":
    main()
