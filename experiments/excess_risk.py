"""How do the true risk, the true excess risk and every bound fall with the number of samples?

On a grid of three levels the law is finite, so the truth is exact and Theorem 3.5 can say
something. On the attention task a large reference sample stands for the law.
"""

import itertools
from collections import defaultdict

import numpy as np

import dro_transformer as dt
from experiments._harness import new_figure, start
from experiments.coverage import Population

RADIUS = 0.05
RISKS = ("true risk", "finite_class", "holdout", "concentration", "best_policy", "shift")
EXCESSES = (
    "true excess", "excess", "excess_base", "theorem_3.5", "theorem_4.5", "theorem_5.7",
    "theorem_5.9",
)  # fmt: skip


def small_grid(rng: np.random.Generator) -> Population:
    """Two tokens of three levels, whose targets are more often near the tokens' mean than far."""
    pairs = np.array(list(itertools.product((-1.0, 0.0, 1.0), repeat=4))).reshape(-1, 2, 2, 1)
    x, y = pairs[:, 0], pairs[:, 1]
    misfit = ((y - x.mean(axis=1, keepdims=True)) ** 2).sum(axis=(1, 2))
    law = dt.Dataset(x, y, np.exp(-misfit) * rng.random(len(x)))
    actions = dt.ActionSet.sample(30, dim=1, rng=rng, scale=1.5)
    return Population(
        dt.Problem(law, actions, grid=dt.Grid(levels=3)), 0, dt.WassersteinBall(RADIUS)
    )


def measure(law: dt.Problem, best: float, train, holdout, ball=None) -> dict[str, float]:
    """Train on `train`, and return the truth under `law` and every bound."""
    problem = law.replace(data=train)
    solution = dt.solve(problem)
    certificate = dt.certify(solution, holdout=holdout, ball=ball, assume_independent=True)
    risk = dt.risk(solution.model, law.data)
    found = {
        "true risk": risk,
        "true excess": round(risk - best, 12),
        "largest": certificate.largest_loss,
    }
    found |= {name: route.bound for name, route in certificate.routes.items() if not route.withheld}
    delta = certificate.routes["theorem_3.5"].terms["delta"]
    for quantized in (True, False):
        bound = dt.paper_bound(
            problem, dt.WassersteinBall(RADIUS), quantized=quantized, delta=delta
        )
        found[f"theorem_{bound.theorem}"] = bound.value
    return found


def draw_panel(ax, rows: list[dict], names: tuple[str, ...]) -> None:
    samples = [row["samples"] for row in rows]
    for index, name in enumerate(names):
        values = np.array([row.get(name, np.nan) for row in rows])
        robust = name.startswith("theorem_5")  # these lie on their empirical twins while ρ ≤ ε
        style = (
            {"linestyle": "--", "markersize": 3} if robust else {"linewidth": 1.5 + (index == 0)}
        )
        ax.loglog(samples, np.where(values > 0, values, np.nan), label=name, **style)
    largest = [row["largest"] for row in rows]
    ax.loglog(samples, largest, ":", color="grey", marker="", label="largest loss")
    ax.set_xlabel("samples")


def main() -> None:
    run = start(__file__, __doc__)
    tiny, rng = run.options.tiny, np.random.default_rng([run.options.seed, 1])
    sizes = (30, 100) if tiny else (30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
    actions = 5 if tiny else 100
    small = small_grid(rng)
    attention = dt.make_task(
        "attention", run.options.seed, samples=2 * sizes[-1], actions=actions
    ).problem
    laws = {"three levels": small.problem, "attention": attention}
    best = {name: dt.solve(law).value for name, law in laws.items()}

    rows = defaultdict(list)
    for samples in sizes:
        repeats = 1 if tiny else int(np.clip(30_000 // samples, 2, 20))
        found = defaultdict(list)
        for _ in range(repeats):
            task = dt.make_task("attention", rng, samples=samples, test_samples=samples)
            data = {
                "three levels": (small.draw(samples, rng), small.draw(samples, rng), small.ball),
                "attention": (task.problem.data, task.test),
            }
            for name, law in laws.items():
                found[name].append(measure(law, best[name], *data[name]))
        for name, results in found.items():
            means = {key: float(np.mean([one[key] for one in results])) for key in results[0]}
            rows[name].append({"law": name, "samples": samples, "repeats": repeats, **means})

    figure, axes = new_figure(2, 2, panel=(5.4, 3.7))
    panels = itertools.product((("risk", RISKS), ("excess risk", EXCESSES)), laws)
    for ax, ((label, names), law) in zip(axes, panels, strict=True):
        draw_panel(ax, rows[law], names)
        ax.set(title=law, ylabel=label)
    for ax in axes[1::2]:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    run.save_figure(figure)
    run.finish(bounds=[row for own in rows.values() for row in own])


if __name__ == "__main__":
    main()
