"""How do the robust objective and its minimizers converge as the radius shrinks?"""

import itertools
import math

import numpy as np

import dro_transformer as dt
from experiments._harness import COLOURS, new_figure, start

SMALLEST_BUDGET = 1e-7  # within every envelope's first segment, so that it shows the steepest slope


def measure(name, problem, label_weight, order, radii):
    balls = [dt.WassersteinBall(radius, label_weight, order) for radius in radii]
    probe = dt.WassersteinBall(SMALLEST_BUDGET ** (1 / order), label_weight, order)
    rises = []
    for policy in itertools.product(*(range(len(actions)) for actions in problem.actions)):
        model = problem.model(policy)
        path = dt.worst_case_path(model, problem.data, [probe, *balls])
        rises.append([worst.upper - dt.risk(model, problem.data) for worst in path])
    steepest, *largest = np.max(rises, axis=0)
    empirical, minimizers = dt.solve(problem), set(dt.empirical_minimizers(problem))
    stable, least = dt.stable_radius(problem, probe), dt.risk(empirical.model, problem.data)
    return [
        {
            "task": name,
            "order": order,
            "radius": solution.radius,
            "largest_rise": float(rise),
            "bound": float(solution.radius**order * steepest / SMALLEST_BUDGET),
            "rise_of_optimum": solution.value - empirical.value,
            "excess_empirical_risk": dt.risk(solution.model, problem.data) - least,
            "is_empirical_minimizer": solution.policy in minimizers,
            "stable_radius": stable,
            "status": solution.status,
        }
        for solution, rise in zip(dt.radius_path(problem, balls), largest, strict=True)
    ]


def draw(curves):
    figure, axes = new_figure(2, len(curves), panel=(4.2, 3.2))
    for rows, above, below in zip(curves, axes, axes[len(curves) :], strict=False):
        column = {key: [row[key] for row in rows] for key in rows[0]}
        radii = column["radius"]
        above.loglog(radii, column["largest_rise"], label="largest over policies")
        above.loglog(radii, column["rise_of_optimum"], label="of the optimal value")
        above.loglog(radii, column["bound"], "k:", marker="", label="bound: ρᵖ × steepest slope")
        above.set(title=f"{rows[0]['task']}, order {rows[0]['order']}", xlabel="radius ρ")
        above.set_ylabel("worst-case less empirical risk")
        below.semilogx(radii, column["excess_empirical_risk"], label="robust minimizer")
        below.axvline(rows[0]["stable_radius"], color=COLOURS[2], ls="--", label="stable radius")
        below.set(xlabel="radius ρ", ylabel="empirical risk above its minimum")
    axes[0].legend(fontsize=8)
    axes[len(curves)].legend(fontsize=8)
    return figure


def main():
    experiment = start(__file__, __doc__)
    tiny, seed = experiment.options.tiny, experiment.options.seed
    radii = np.geomspace(1e-4, 1, 3 if tiny else 17).tolist()
    sizes = {"samples": 4, "levels": 3} if tiny else {}
    fragile = dt.make_task("fragile-feature", rng=seed, layers=1, **sizes).problem
    sizes = {"samples": 4, "levels": 2, "actions": 2} if tiny else {"levels": 4, "actions": 8}
    attention = dt.make_task("attention", rng=seed, **sizes).problem
    curves = [
        measure("fragile-feature", fragile, math.inf, 1, radii),
        measure("fragile-feature", fragile, math.inf, 2, radii),
        measure("attention", attention, 1.0, 1, radii),
    ]
    experiment.save_figure(draw(curves))
    experiment.finish(convergence=[row for rows in curves for row in rows])


if __name__ == "__main__":
    main()
