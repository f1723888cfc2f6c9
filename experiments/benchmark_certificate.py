"""How tight is a certificate: for a refined model, for a fixed class, and under a shift?"""

import numpy as np

import dro_transformer as dt
from experiments._harness import clocked, peak_gigabytes, start


def true_mse(model: dt.Transformer, law: dt.Dataset) -> float:
    return float(np.mean((model.predict(law.x) - law.y) ** 2))


def tightness(truth: float, subject, **arguments) -> dict:
    certificate, _, seconds = clocked(dt.certify, subject, delta=0.05, **arguments)
    return {
        "true_mse": truth,
        "mean_mse": certificate.mean_mse,
        "largest_mse": certificate.largest_mse,
        "mse_bound": certificate.mse_bound,
        "bound_over_truth": certificate.mse_bound / truth,
        "limit_over_truth": certificate.mse_limit / truth,
        "bound_over_limit": certificate.mse_bound / certificate.mse_limit,
        "quantile_bound": certificate.quantile_bound(0.9),
        "cpu_seconds": seconds,
        "peak_gigabytes": peak_gigabytes(),
    }


def under_shift(seed: int, sizes: tuple[int, ...], effort: float) -> list[dict]:
    """Compare the bound around the true law with the bracket around many fresh samples."""
    task = dt.make_task("wiener", seed, test_samples=sizes[-1] + sizes[0])
    train, law = task.problem.data, task.test[sizes[-1] :]
    regressor = dt.DPTransformerRegressor(shift=0.05, causal=True, effort=effort, calibration=0)
    worst = regressor.fit(train.x, train.y).worst_case(law.x, law.y)
    bracket = {"attack": worst.rmse_lower[0] ** 2, "proved_on_samples": worst.rmse_upper[0] ** 2}
    rows = []
    for samples in sizes:
        certificate = dt.certify(regressor, holdout=task.test[:samples])
        figures = {"shift_mse": certificate.shift_mse_bound, "constant": certificate.mean_mse}
        rows.append({"seed": seed, "samples": samples, **bracket, **figures})
    return rows


def main() -> None:
    run = start(__file__, __doc__)
    tiny = run.options.tiny
    sizes, actions, seeds = ((30, 100, 1000), 10, 1) if tiny else ((1000, 10**4, 10**5), 100, 5)
    refined, fixed = [], []
    for seed in range(run.options.seed, run.options.seed + seeds):
        task = dt.make_task("attention", seed, test_samples=3 * sizes[-1], actions=actions)
        fresh, law = task.test[: sizes[-1]], task.test[sizes[-1] :]
        model = dt.refine(task.problem, effort=0.02 if tiny else 1.0, rng=seed).model
        truth = true_mse(model, law)
        for samples in (100, *sizes):
            row = tightness(truth, model, holdout=fresh[:samples])
            refined.append({"seed": seed, "samples": samples, **row})
        for samples in sizes[1:]:
            solution = dt.solve(task.problem.replace(data=fresh[:samples]))
            row = tightness(true_mse(solution.model, law), solution)
            fixed.append({"seed": seed, "samples": samples, "status": solution.status, **row})
    shifted = under_shift(run.options.seed, sizes[:2], 0.02 if tiny else 1.0)
    run.finish(refined=refined, fixed_class=fixed, shifted=shifted)


if __name__ == "__main__":
    main()
