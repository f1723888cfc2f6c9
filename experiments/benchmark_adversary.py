"""How fast is the exact adversary, and how much of the worst case do gradient attacks find?"""

import itertools
import math
import time

import numpy as np

import dro_transformer as dt
from experiments._harness import peak_gigabytes, start, timed

BALLS = [
    dt.WassersteinBall(radius, label_weight)
    for label_weight, radius in itertools.product((1.0, math.inf), (0.01, 0.1))
]
MULTIPLIERS = np.geomspace(0.25, 16, 13)


def describe(problem, ball):
    levels = int(problem.grid.levels[0])
    return {"levels": levels, "label_weight": ball.label_weight, "radius": ball.radius}


def attack(solution, ball, time_limit):
    """Return one worst case, with its time and the time at which its bracket was within 5%."""
    started, cpu, close = time.perf_counter(), time.process_time(), []

    def watch(progress):
        if progress.upper <= 1.05 * progress.lower:
            close.append(time.perf_counter() - started)

    data = solution.problem.data
    worst, seconds = timed(dt.worst_case, solution.model, data, ball, time_limit, progress=watch)
    return describe(solution.problem, ball) | {
        "lower": worst.lower,
        "upper": worst.upper,
        "status": worst.status,
        "seconds_to_5_percent": min([*close, seconds]) if worst.gap <= 0.05 * worst.lower else None,
        "seconds": seconds,
        "cpu_seconds": time.process_time() - cpu,
        "peak_gigabytes": peak_gigabytes(),
    }


def train(problem, ball):
    solution, seconds = timed(dt.solve, problem, ball)
    return describe(problem, ball) | {
        "value": solution.value,
        "status": solution.status,
        "attacked": solution.attacked,
        "policies": problem.policy_count,
        "seconds": seconds,
    }


def time_solvers(solution, count, rng):
    data = solution.problem.data
    scenarios = dt.Dataset(*rng.uniform(-1, 1, (2, count - len(data), *data.x.shape[1:])))
    ball = dt.WassersteinBall(0.1, support=scenarios)
    for solver in ("envelopes", "lp"):  # imports and compilation
        dt.worst_case(solution.model, data, dt.WassersteinBall(0.1, support=data), solver=solver)
    runs = [timed(dt.worst_case, solution.model, data, ball) for _ in range(5)]
    fast, fast_seconds = runs[0][0], float(np.median([seconds for _, seconds in runs]))
    slow, slow_seconds = timed(dt.worst_case, solution.model, data, ball, solver="lp")
    return {
        "samples": len(data),
        "scenarios": count,
        "envelopes": fast.lower,
        "difference": abs(fast.lower - slow.lower),
        "envelope_seconds": fast_seconds,
        "lp_seconds": slow_seconds,
        "speedup": slow_seconds / fast_seconds,
    }


def gradient_ascent(model, data, ball, multipliers, steps, rng):
    """Return where projected ascent takes each sample in the base model, for each multiplier.

    At a positive one it climbs ``loss - multiplier * distance`` in the box, from a random start. At
    0 it climbs the loss, and is projected to within the radius of its sample.
    """
    import torch

    network, copies = model.to_torch(quantized=False).requires_grad_(False), len(multipliers)
    own = np.stack([model.grid.quantize(data.x), model.grid.quantize(data.y)])
    own, multiplier = (
        torch.tensor(np.tile(own, (1, copies, 1, 1))),
        np.repeat(multipliers, len(data)),
    )
    moves_targets = ball.label_weight < math.inf
    free = torch.tensor([1.0, moves_targets]).view(2, 1, 1, 1)
    weights = torch.tensor([1.0, ball.label_weight if moves_targets else 0.0], dtype=own.dtype)
    spread = 2 * rng.random(len(multiplier)) ** 2 * np.where(multiplier > 0, 1, ball.radius)
    noise = torch.tensor(spread[:, None, None] * rng.standard_normal(own.shape))
    moved, multiplier = (own + free * noise).clamp(-1, 1).requires_grad_(), torch.tensor(multiplier)
    # Adam would even out the coordinates, which wastes a small round ball.
    method, rate = (torch.optim.Adam, 0.1) if multipliers.any() else (torch.optim.SGD, ball.radius)
    optimizer = method([moved], lr=rate, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def distance():
        return weights @ ((moved - own).square().sum(-1).mean(-1) + 1e-12).sqrt()

    for _ in range(steps):
        loss = (network(moved[0]) - moved[1]).square().sum(-1).mean(-1)
        optimizer.zero_grad()
        (loss - multiplier * distance()).sum().backward()
        if method is torch.optim.SGD:
            moved.grad *= free
            moved.grad /= moved.grad.square().sum((0, 2, 3), keepdim=True).sqrt() + 1e-30
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            shrink = torch.where(multiplier > 0, 1.0, (ball.radius / distance()).clamp(max=1))
            moved.copy_((own + free * shrink[:, None, None] * (moved - own)).clamp(-1, 1))
    return dt.Dataset(*moved.detach().numpy())


def gradient_share(solution, ball, exact, starts, steps, rng):
    """Score each gradient attack by the best law in the ball that its points allow."""
    model, data = solution.model, solution.problem.data
    row = describe(solution.problem, ball) | {"empirical": solution.value, "worst_case": exact}
    for name, multipliers in (
        ("per_sample", np.zeros(starts)),
        ("lagrangian", np.tile(MULTIPLIERS, starts)),
    ):
        points = gradient_ascent(model, data, ball, multipliers, steps, rng)
        listed = dt.WassersteinBall(ball.radius, ball.label_weight, support=points)
        found = dt.worst_case(model, data, listed).lower
        row[name] = found
        row[f"{name}_share"] = found / exact
        row[f"{name}_share_of_rise"] = (found - solution.value) / (exact - solution.value)
    return row


def main():
    experiment = start(__file__, __doc__, to_the_end="set no time limit, as on a busy machine")
    tiny, seed = experiment.options.tiny, experiment.options.seed
    rng, balls = np.random.default_rng(seed), BALLS[1::2] if tiny else BALLS
    sizes = {"samples": 5, "actions": 4} if tiny else {}
    small, *large = (
        dt.make_task("attention", rng=seed, levels=levels, **sizes).problem
        for levels in ((3, 4) if tiny else (7, 11, 21))
    )
    dt.worst_case(small.model((0, 0)), small.data, balls[0])  # compilation
    solutions = [dt.solve(problem) for problem in large]
    cases = list(itertools.product(solutions, balls))
    limit = math.inf if experiment.options.to_the_end else 120
    attacks = [attack(solution, ball, limit) for solution, ball in cases]
    starts, steps = (1, 10) if tiny else (10, 200)
    experiment.finish(
        worst_case=attacks,
        minimax=[train(small, ball) for ball in balls],
        solvers=[time_solvers(solutions[-1], 100 if tiny else 10_000, rng)],
        gradient=[
            gradient_share(solution, ball, row["lower"], starts, steps, rng)
            for (solution, ball), row in zip(cases, attacks, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
