"""Certified training beside the robust linear model, skwdro, and adversarial training, on `wiener`.

The last two train the network that `refine` returns, and `worst_case` judges all four. skwdro needs
``pip install skwdro``, which nothing else does. Without it, that row is left out.
"""

import importlib.util
import math
from functools import partial
from itertools import product

import numpy as np
import torch

import dro_transformer as dt
from experiments._harness import clocked, start

SEEDS, WIDTH, UNITS, HEADS = 3, 4, 4, 3
STARTS, START_STEPS, STEPS, ATTACK_STEPS, DRAWS = 4, 100, 400, 2, 8
# Tried on the first seed: a factor on the radius, a penalty on the layers' squared weights, and for
# skwdro its noise, as a share of the radius, and whether it samples by importance.
PENALTIES = 3e-5, 3e-4, 1e-3, 3e-3, 1e-2
ADVERSARIAL = [*product([1], PENALTIES), *product([1.5], PENALTIES[:3])]
SKWDRO = [*product([1], PENALTIES, [1.0], [False]), *product([1], PENALTIES[:2], [2.0], [False])]
SKWDRO += [(1, 3e-4, 0.5, True)]


class Network(torch.nn.Module):
    """A causal linear path beside two layers with fixed mixing, on flattened sequences."""

    def __init__(self, linear: dt.Transformer):
        super().__init__()
        self.B, self.c = (torch.nn.Parameter(torch.tensor(part).float()) for part in linear.linear)
        self.lags = torch.arange(len(self.c))[:, None] - torch.arange(len(self.c))
        self.layers = torch.nn.ModuleList()
        for fan_in, fan_out, size in ((1, WIDTH, 1.0), (WIDTH, 1, 0.03)):
            decays = torch.cat([torch.tensor([3.0]), torch.exp(-2.5 * torch.rand(HEADS - 1))])
            W, A = size * torch.randn(fan_out, UNITS) / UNITS, torch.randn(UNITS, fan_in)
            V = size * torch.randn(HEADS, fan_out, fan_in) / math.sqrt(fan_in)
            bias = -torch.outer(decays, self.lags[:, 0]).clamp(max=8)
            weights = W, A / math.sqrt(fan_in), 0.15 * torch.randn(UNITS), V, bias
            self.layers.append(torch.nn.ParameterList(weights))

    def forward(self, x):
        tokens = x.clamp(-1, 1)
        for W, A, b, V, bias in self.layers:
            mixing = bias[:, self.lags].masked_fill(self.lags < 0, -math.inf).softmax(-1)
            heads = torch.einsum("hij,hoc->jcio", mixing, V).flatten(2).flatten(0, 1)
            units = (tokens.unflatten(-1, (len(self.c), -1)) @ A.T + b).relu()
            tokens = (units @ W.T).flatten(-2) + tokens @ heads
        return x @ self.B.tril().T + self.c + tokens.clamp(-1, 1)

    def risk(self, x, y):
        return Loss()(self(x), y).mean()

    def model(self, data: dt.Dataset) -> dt.Transformer:
        """Return the same function as a Transformer, whose hidden tokens never reach their clip."""
        first, second = ([w.detach().double().numpy() for w in one] for one in self.layers)
        W, A, b, V, _ = first
        reach = 1.01 * (abs(W) @ (abs(A[:, 0]) + abs(b)) + abs(V).sum(axis=(0, 2))) + 1e-9
        actions = [action(*first, 1.0, 1 / reach[:, None]), action(*second, reach, 1.0)]
        path = [part.detach().double().numpy() for part in (self.B.tril(), self.c)]
        options = {"grid": dt.Grid(levels=2**16 - 1), "causal": True, "width": WIDTH}
        model = dt.Problem(data, actions, linear=path, **options).model([0, 0])
        expected = self(torch.tensor(data.x[..., 0]).float()).detach()[..., None]
        np.testing.assert_allclose(model.predict(data.x, quantized=False), expected, atol=1e-5)
        return model


def action(W, A, b, V, bias, before, after) -> dt.ActionSet:
    """Return a layer on tokens of the full width, with factors on its inputs and its outputs."""
    rows, columns = (0, WIDTH - len(W)), (0, WIDTH - A.shape[1])
    W, A = np.pad(after * W, (rows, (0, 0))), np.pad(A * before, ((0, 0), columns))
    V = np.pad(after * V * before, ((0, 0), rows, columns))
    bias = np.pad(bias, ((0, 0), (bias.shape[1] - 1, 0)))  # the mask hides the negative lags
    return dt.ActionSet([W], [A], [b], V=[V], position_bias=[bias])


class Loss(torch.nn.Module):
    """The mean squared error of each sample."""

    def forward(self, outputs, targets):
        return (outputs - targets).square().mean(-1)


def descend(network: Network, objective, steps: int, decay: float, *others) -> None:
    """Run Adam on a penalized objective, over the weights and any `others`."""
    optimizer = torch.optim.Adam([*network.parameters(), *others], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        penalty = sum(w.square().sum() for W, A, _, V, _ in network.layers for w in (W, A, V))
        optimizer.zero_grad()
        (objective() + decay * penalty).backward()
        optimizer.step()
        schedule.step()


def in_torch(method, share: float, setting: tuple, task: dt.Task, seed: int) -> dt.Transformer:
    """Race several starts from the robust linear model, as `refine` does, and train the best."""
    (factor, decay, *rest), data = setting, task.problem.data
    x, y = (torch.tensor(side[..., 0]).float() for side in (data.x, data.y))
    torch.manual_seed(seed)
    linear = dt.robust_linear(task.problem, task.balls[0]).model
    networks = [Network(linear) for _ in range(STARTS)]
    for one in networks:
        descend(one, partial(one.risk, x, y), math.ceil(share * START_STEPS), decay)
    network = min(networks, key=lambda one: one.risk(x, y))
    radius = factor * task.balls[0].radius * math.sqrt(x.shape[1])  # in the Euclidean norm
    objective, *others = method(network, x, y, radius, seed, *rest)
    descend(network, objective, math.ceil(share * STEPS), decay, *others)
    return network.model(data)


def adversarial(network: Network, x, y, radius: float, seed: int):
    """Return the risk under projected gradient ascent in the ball, which goes on between calls."""
    moves = torch.zeros_like(x, requires_grad=True)

    def on_sphere(moves):
        return moves * radius / moves.square().sum(-1).mean().sqrt()

    def objective():
        for _ in range(ATTACK_STEPS):
            (gradient,) = torch.autograd.grad(Loss()(network(x + moves), y).sum(), moves)
            moves.data = on_sphere(moves.data + on_sphere(gradient))
        return network.risk(x + moves.data, y)

    return (objective,)


def entropic(network: Network, x, y, radius: float, seed: int, noise: float, importance: bool):
    """Return skwdro's dual objective, with a cost that keeps the targets, and its multiplier."""
    from skwdro.torch import robustify

    dual = robustify(
        Loss(), network, torch.tensor(radius), x, y, cost_spec="t-NC-2-2", n_samples=DRAWS,
        seed=seed, sigma=noise * radius / math.sqrt(x.shape[1]), adapt=None, imp_samp=importance,
    )  # fmt: skip
    dual.get_initial_guess_at_dual(x, y)

    def objective():
        dual.lam.data.clamp_(min=0)
        return dual(x, y)

    return objective, dual.lam


def judged(name: str, setting: tuple, task: dt.Task, seed: int, share: float) -> dict:
    """Train by one method, at a `share` of its full effort, and return the model's errors."""
    problem, (ball,) = task.problem, task.balls
    own = {
        "robust_linear": lambda: dt.robust_linear(problem, ball).model,
        "refine": lambda: dt.refine(problem, ball, effort=share, rng=seed, threads=1).model,
    }
    peer = partial(in_torch, entropic if name == "skwdro" else adversarial, share, setting)
    model, _, seconds = clocked(own.get(name, partial(peer, task, seed)))
    worst = dt.worst_case(model, problem.data, ball)
    errors = {key: dt.risk(model, data) for key, data in task.test_sets.items()}
    return {"attack": worst.lower, "proved": worst.upper, **errors, "cpu_seconds": seconds}


def main() -> None:
    experiment = start(__file__, __doc__)
    first, tiny = experiment.options.seed, experiment.options.tiny
    torch.set_num_threads(1)
    share, sizes = (0.05, {"samples": 30, "tokens": 4}) if tiny else (1.0, {})
    tasks = [(dt.make_task("wiener", seed, **sizes), seed) for seed in range(first, first + SEEDS)]
    methods = {"robust_linear": [()], "refine": [()], "adversarial": ADVERSARIAL}
    if importlib.util.find_spec("skwdro") and not tiny:
        methods["skwdro"] = SKWDRO
    medians, tuning = [], []
    for name, settings in methods.items():
        tried = {one: judged(name, one, *tasks[0], share) for one in settings[: tiny or None]}
        tuning += [{"method": name, "setting": str(one)} | row for one, row in tried.items()]
        best = min((row["proved"], one) for one, row in tried.items())[1]
        rows = [tried[best], *(judged(name, best, *task, share) for task in tasks[1:] if not tiny)]
        medians.append({"method": name} | {k: np.median([r[k] for r in rows]) for k in rows[0]})
    experiment.finish(tuning=tuning, medians=medians)


if __name__ == "__main__":
    main()
