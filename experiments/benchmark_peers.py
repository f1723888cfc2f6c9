"""The same architecture trained by skwdro and by `refine`, judged by the proved worst case.

This needs ``pip install skwdro``, which nothing else does. Without it, only `refine` is run.
"""

import importlib.util
import itertools
import math
from functools import partial

import numpy as np
import torch

import dro_transformer as dt
from dro_transformer.layers import Weights
from dro_transformer.model import setting_of
from dro_transformer.refinement import WeightSpace
from experiments._harness import clocked, start

RADII, SEEDS = (0.03, 0.1), 3
TUNED_STEPS, TUNED_DRAWS = 500, 32
# Whether the first layer stays the identity, the cost's order, the noise, the radius to train at.
SETTINGS = list(itertools.product((True, False), (1, 2), (0.15, 0.3, 0.5), (0.1, 0.2, 0.35, 0.6)))
SETTINGS += itertools.product((True, False), (1,), (0.7, 1.1, 1.5), (0.1,))


class Module(torch.nn.Module):
    """A problem's base model, on sequences that are flattened, as skwdro takes them."""

    def __init__(self, problem: dt.Problem, seed: int, shallow: bool):
        super().__init__()
        self.problem, self.space = problem, WeightSpace.of(problem)
        rows = self.space.draw(np.random.default_rng(seed), problem.layers)
        rows[:-1] = self.space.identity if shallow else (rows[:-1] + self.space.near_identity) / 2
        self.fixed = rows[: problem.layers - 1 if shallow else 0]
        self.layers = torch.nn.ModuleList(
            torch.nn.ParameterList(
                torch.tensor(w, dtype=torch.float32) for w in self.space.weights(row)
            )
            for row in rows[len(self.fixed) :]
        )

    def forward(self, x):
        setting = setting_of(self.problem)
        tokens = x.reshape(*x.shape[:-1], setting.tokens, setting.dim)
        for weights in self.layers:
            tokens = setting.layer.unclipped(tokens.clamp(-1, 1), list(weights), torch)
        return tokens.flatten(-2)

    def model(self) -> dt.Transformer:
        trained = (Weights(*(w.detach().double().numpy() for w in one)) for one in self.layers)
        rows = [*self.fixed, *map(self.space.rows, trained)]
        sets = [self.space.action_set(row[None]) for row in rows]
        return self.problem.replace(actions=sets).model([0] * len(sets))


class Loss(torch.nn.Module):
    """The loss of each sample. Given the targets here, skwdro cannot move them."""

    def __init__(self, tokens: int, targets=None):
        super().__init__()
        self.tokens, self.targets = tokens, targets

    def forward(self, outputs, targets=None):
        if targets is None:
            targets = self.targets.repeat(len(outputs) // len(self.targets), 1)
        return (outputs - targets).square().sum(-1) / self.tokens


def flattened(problem: dt.Problem):
    sides = problem.data.x, problem.data.y
    return [torch.tensor(side, dtype=torch.float32).flatten(1) for side in sides]


def by_defaults(problem: dt.Problem, seed: int, radius: float) -> dt.Transformer:
    """Train with all of skwdro's defaults: its cost, its sampler, its optimizer and its steps."""
    from skwdro.torch import robustify

    (x, y), tokens, module = (
        flattened(problem),
        problem.data.x.shape[1],
        Module(problem, seed, False),
    )
    loss = robustify(
        Loss(tokens), module, torch.tensor(radius * math.sqrt(tokens)), x, y, seed=seed
    )
    for step in range(sum(loss.n_iter)):
        if step == loss.n_iter[0]:
            loss.get_initial_guess_at_dual(x, y)
        loss.optimizer.zero_grad()
        loss(x, y).backward()
        loss.optimizer.step()
    return module.model()


def tuned(problem: dt.Problem, seed: int, setting: tuple) -> dt.Transformer:
    """Train with fixed targets, many wide draws, and Adam on the weights and the multiplier."""
    from skwdro.torch import robustify

    shallow, order, sigma, radius = setting
    (x, y), tokens, module = (
        flattened(problem),
        problem.data.x.shape[1],
        Module(problem, seed, shallow),
    )
    loss = robustify(
        Loss(tokens, y), module, torch.tensor(radius * math.sqrt(tokens)), x, None,
        cost_spec=f"t-NC-{order}-2", n_samples=TUNED_DRAWS, seed=seed, sigma=sigma,
        epsilon=0.01, adapt=None, imp_samp=False,
    )  # fmt: skip
    loss.lam.data.fill_(1.0)
    optimizer = torch.optim.Adam([*module.parameters(), loss.lam], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TUNED_STEPS)
    for _ in range(TUNED_STEPS):
        optimizer.zero_grad()
        loss(x, None).backward()
        optimizer.step()
        schedule.step()
        loss.lam.data.clamp_(min=0)
    return module.model()


def refined(problem: dt.Problem, seed: int, radius: float, effort: float) -> dt.Transformer:
    return dt.refine(problem, ball(radius), effort=effort, rng=seed, threads=1).model


def ball(radius: float) -> dt.WassersteinBall:
    return dt.WassersteinBall(radius, math.inf)


def judged(train, task: dt.Task, radius: float, seed: int) -> dict:
    model, _, seconds = clocked(train, task.problem, seed)
    return {
        "worst_case": dt.worst_case(model, task.problem.data, ball(radius)).upper,
        "test_risk": dt.risk(model, task.test),
        "shifted_risk": dt.risk(model, task.shifted),
        "cpu_seconds": seconds,
    }


def main() -> None:
    experiment = start(__file__, __doc__)
    first, tiny = experiment.options.seed, experiment.options.tiny
    torch.set_num_threads(1)
    seeds = range(first, first + (1 if tiny else SEEDS))
    tasks = {
        seed: dt.make_task("fragile-feature", seed, levels=3 if tiny else None) for seed in seeds
    }
    medians, tuning, problem = [], [], tasks[first].problem
    settings = SETTINGS if importlib.util.find_spec("skwdro") and not tiny else []
    models = {setting: tuned(problem, first, setting) for setting in settings}
    for radius in RADII[tiny:]:
        methods = {"refine": partial(refined, radius=radius, effort=0.02 if tiny else 1.0)}
        if models:
            tried = {s: dt.worst_case(models[s], problem.data, ball(radius)).upper for s in models}
            tuning += [{"radius": radius, "setting": str(s), "worst_case": tried[s]} for s in tried]
            best = min(tried, key=tried.get)
            methods["skwdro, tuned"] = partial(tuned, setting=best)
            methods["skwdro, defaults"] = partial(by_defaults, radius=radius)
        for name, train in methods.items():
            rows = [judged(train, task, radius, seed) for seed, task in tasks.items()]
            middle = {key: float(np.median([row[key] for row in rows])) for key in rows[0]}
            medians.append({"radius": radius, "method": name} | middle)
            print(medians[-1], flush=True)
    experiment.finish(medians=medians, **({"tuning": tuning} if tuning else {}))


if __name__ == "__main__":
    main()
