"""How tight is the headline bound on the attention task, and how does its cost grow?"""

import statistics

import dro_transformer as dt
from experiments._harness import peak_gigabytes, start, timed


def train_and_certify(problem: dt.Problem) -> tuple[dt.Solution, dt.Certificate]:
    solution = dt.solve(problem)
    return solution, dt.certify(solution, delta=0.05)


def main() -> None:
    run = start(__file__, __doc__)
    tiny = run.options.tiny
    sizes, actions, seeds = ((100, 1000), 10, 1) if tiny else ((10_000, 100_000), 100, 5)
    train_and_certify(dt.make_task("attention", samples=1000).problem)  # compiles the kernels
    rows = []
    for seed in range(run.options.seed, run.options.seed + seeds):
        for samples in sizes:
            task = dt.make_task(
                "attention", seed, samples=samples, test_samples=2 * sizes[-1], actions=actions
            )
            runs = [timed(train_and_certify, task.problem) for _ in range(3)]
            (solution, certificate), _ = runs[0]
            seconds = statistics.median(seconds for _, seconds in runs)
            risk = dt.risk(solution.model, task.test)
            row = {
                "seed": seed,
                "samples": samples,
                "status": solution.status,
                "true_risk": risk,
                "bound": certificate.risk_bound,
                "bound_over_risk": certificate.risk_bound / risk,
                "excess_bound": certificate.excess_bound,
                "largest_loss": certificate.largest_loss,
                "seconds": seconds,
                "peak_gigabytes": peak_gigabytes(),
            }
            if samples != sizes[0]:
                row["time_ratio"] = seconds / rows[-1]["seconds"]
            rows.append(row)
    run.finish(certificates=rows)


if __name__ == "__main__":
    main()
