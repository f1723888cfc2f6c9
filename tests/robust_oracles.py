"""The robust problem by full enumeration. Nothing here computes with the package."""

import itertools
import math

import numpy as np
import oracles
import ot

import dro_transformer as dt


def random_case(seed, *, matched=None, most=150):
    """A tiny problem with odd settings, at most `most` grid sequences, and a ball around it."""
    rng = np.random.default_rng(seed)
    levels = np.array([most])
    tokens = 2
    while levels.prod() ** tokens > most:
        tokens = rng.integers(1, 5)
        levels = rng.integers(2, 13, rng.integers(1, 4))
    dim, samples, whole = len(levels), rng.integers(1, 5), rng.random() < 0.3
    low = -np.ones(dim) if whole else rng.uniform(-1.5, 0.5, dim)
    high = -low if whole else low + rng.uniform(0.5, 3, dim)
    sets = [
        dt.ActionSet.sample(3, dim, rng=rng, hidden=rng.integers(1, 5))
        for _ in range(rng.integers(1, 3))
    ]
    if whole:  # ties abound
        sets = [dt.ActionSet(*(np.round(getattr(s, name)) for name in "WAbQKV")) for s in sets]
    matched = rng.random() < 0.7 if matched is None else matched
    problem = dt.Problem(
        dt.Dataset(
            *rng.uniform(low, high, (2, samples, tokens, dim)),
            np.append(1, rng.integers(0, 4, samples - 1)),
        ),
        sets,
        grid=dt.Grid(low, high, levels),
        beta=rng.choice([0.0, 0.5, 3.0, 40.0]),
        activation=str(rng.choice(["relu", "tanh"])),
        position_weight=None if matched else rng.choice([0.0, 0.3, 1.5]),
        resolution=tokens + rng.choice([0, 0, 1]),
        scored=np.append(True, rng.random(dim - 1) < 0.7),
        movable=rng.random(dim) < 0.85,
    )
    ball = dt.WassersteinBall(
        rng.choice([0.01, 0.05, 0.2, 0.7]),
        label_weight=rng.choice([0.3, 1.0, 2.5, math.inf]),
        order=rng.integers(1, 3),
    )
    return problem, ball


def squared_distances(problem, first, second, counted=None):
    """The table of ``W_λ²`` between two lists of sequences, over all matchings of their units."""
    tokens = first.shape[1]
    units = np.repeat(np.arange(tokens), oracles.counts(tokens, problem.resolution))
    if counted is None:
        counted = slice(None)
    else:  # between targets
        units = units[problem.scored_tokens[units]]
    best = np.inf
    for order in set(itertools.permutations(units)):
        gaps = (first[:, None, units] - second[:, order])[..., counted]
        travel = problem.position_weight * ((units - order) / tokens) ** 2
        best = np.minimum(best, ((gaps**2).sum(-1) + travel).mean(-1))
    return best


def snapped(problem, data):
    return (np.array([oracles.snap(problem.grid, s) for s in side]) for side in (data.x, data.y))


def costs(ball, inputs, targets):
    """``d^p`` from squared distances."""
    if ball.label_weight == math.inf:
        return np.where(targets > 1e-20, np.inf, np.sqrt(inputs) ** ball.order)
    return (np.sqrt(inputs) + ball.label_weight * np.sqrt(targets)) ** ball.order


def sequences(problem):
    grid, tokens = problem.grid, problem.data.x.shape[1]
    axes = [
        low + np.arange(n) * step
        for low, n, step in zip(grid.low, grid.levels, grid.step, strict=True)
    ]
    return np.array(list(itertools.product(itertools.product(*axes), repeat=tokens)))


def moves(problem, policy, ball):
    """The cost from each sample to each pair of grid sequences, and the loss at each pair."""
    every, (x, y) = sequences(problem), snapped(problem, problem.data)
    outputs = np.array([oracles.flow(problem, policy, tokens) for tokens in every])
    moved = squared_distances(problem, x, every)
    moved[abs(x[:, None] - every)[..., ~problem.movable].sum((2, 3)) > 1e-9] = np.inf
    shifted = squared_distances(problem, y, every, problem.scored)
    table = costs(ball, moved[:, :, None], shifted[:, None]).reshape(len(x), -1)
    return table, squared_distances(problem, outputs, every, problem.scored).ravel()


def duals(table, losses, price):
    return np.where(table < np.inf, losses - price * np.nan_to_num(table, posinf=0), -1).max(axis=1)


def value(table, losses, weights, ball):
    """The worst-case risk, by golden-section search on the convex dual."""

    def bound(price):
        return price * ball.radius**ball.order + weights @ duals(table, losses, price)

    low, high = 0.0, (losses.max() + 1e-9) / ball.radius**ball.order
    for _ in range(90):
        left, right = low + 0.382 * (high - low), low + 0.618 * (high - low)
        low, high = (low, right) if bound(left) < bound(right) else (left, high)
    return bound(low)


def worst(problem, policy, ball):
    return value(*moves(problem, policy, ball), problem.data.weights, ball)


def robust_risks(problem, ball):
    policies = itertools.product(*(range(len(actions)) for actions in problem.actions))
    return {policy: worst(problem, policy, ball) for policy in policies}


def distance_to(problem, law, ball):
    """The Wasserstein distance from the quantized data to a law, by POT."""
    (x, y), (far_x, far_y) = snapped(problem, problem.data), snapped(problem, law)
    moved = squared_distances(problem, x, far_x)
    table = costs(ball, moved, squared_distances(problem, y, far_y, problem.scored))
    cost = ot.emd2(problem.data.weights.copy(), law.weights.copy(), np.minimum(table, 1e3))
    return cost ** (1 / ball.order)
