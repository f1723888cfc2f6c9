"""When does the robust minimizer beat the empirical one, by radius, shift and sample size?

A shift of size s is the mixture that draws a share s of the test samples from the shifted law.
"""

from functools import partial

import numpy as np
from scipy import stats

import dro_transformer as dt
from experiments._harness import new_figure, start

# Each task's levels, at which an exact attack takes a fraction of a second, and its sample sizes.
TASKS = {
    "fragile-feature": (11, (10, 30, 100)),
    "denoise": (11, (10, 30, 100)),
    "attention": (5, (10, 30, 100)),
    "teacher": (5, (10, 30, 100)),
    "sunspots": (21, (10, 30, 59)),
}
SHIFTS = (0.0, 0.25, 0.5, 1.0)
REPEATS = 10


def measure(name: str, levels: int, samples: int, seeds: range, **sizes: int) -> list[dict]:
    make = partial(dt.make_task, name, levels=levels, samples=samples, **sizes)
    repeats = dt.compare_repeats(make, seeds)
    statuses = [result.solution.status for run in repeats.comparisons for result in run.results]
    rows = []
    for shift in SHIFTS:
        risks = (1 - shift) * repeats.risks("test") + shift * repeats.risks("shifted")
        for radius, robust in zip(repeats.radii[1:], risks.T[1:], strict=True):
            gains = robust - risks[:, 0]
            half = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
            rows.append(
                {
                    "task": name,
                    "samples": samples,
                    "shift": shift,
                    "radius": radius,
                    "empirical": risks[:, 0].mean(),
                    "robust": robust.mean(),
                    "difference": gains.mean(),
                    "half_width": half,
                    "winner": "unclear"
                    if abs(gains.mean()) <= half
                    else "robust"
                    if gains.mean() < 0
                    else "empirical",
                    "all_optimal": set(statuses) == {"optimal"},
                }
            )
    return rows


def draw(rows: list[dict], tasks: dict):
    """One column for each task. A panel varies one thing, and holds the others at the middle."""
    figure, axes = new_figure(3, len(tasks), panel=(3.0, 2.6))
    for column, (name, (_, sizes)) in enumerate(tasks.items()):
        middle = sizes[len(sizes) // 2]
        panels = (
            ("radius", "shift", (0.0, 1.0), {"samples": middle}),
            ("shift", "radius", (0.01, 0.03, 0.1), {"samples": middle}),
            ("samples", "shift", (0.0, 1.0), {"radius": 0.03}),
        )
        for ax, (across, by, values, held) in zip(axes[column :: len(tasks)], panels, strict=True):
            for index, value in enumerate(values):
                wanted = {"task": name, by: value, **held}
                points = [row for row in rows if wanted.items() <= row.items()]
                x, y, half = np.transpose(
                    [(p[across], p["difference"], p["half_width"]) for p in points]
                )
                places = x if across == "shift" else np.arange(len(x))
                ax.errorbar(
                    places + 0.02 * index, y, half, capsize=2, markersize=4, label=f"{by} {value:g}"
                )
            ax.set_xticks(places, [f"{value:g}" for value in x])
            ax.axhline(0, color="black", linewidth=0.8)
            ((key, fixed),) = held.items()
            ax.set_xlabel(across)
            ax.set_title(f"{name}, {key} {fixed:g}", fontsize="medium")
            if column == 0:
                ax.set_ylabel("robust minus empirical")
                ax.legend(fontsize="small", frameon=False)
    return figure


def main() -> None:
    run = start(__file__, __doc__)
    tiny, seed = run.options.tiny, run.options.seed
    tasks = dict.fromkeys(("denoise", "sunspots"), (3, (4,))) if tiny else TASKS
    sizes = {"actions": 2, "layers": 1} if tiny else {}
    seeds = range(seed, seed + (2 if tiny else REPEATS))
    rows = [
        row
        for name, (levels, counts) in tasks.items()
        for samples in counts
        for row in measure(name, levels, samples, seeds, **sizes)
    ]
    run.save_figure(draw(rows, tasks))
    run.finish(differences=rows)


if __name__ == "__main__":
    main()
