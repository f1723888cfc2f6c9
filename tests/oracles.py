"""The definitions in plain loops. Nothing here computes with the package."""

import itertools
import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import dro_transformer as dt


def counts(tokens, resolution):
    """Reznik's rule on equal masses, in exact arithmetic."""
    each = math.floor(Fraction(resolution, tokens) + Fraction(1, 2))
    excess = each * tokens - resolution
    return [each - int(np.sign(excess)) * (i < abs(excess)) for i in range(tokens)]


def snap(grid, tokens):
    low, high, levels = (
        np.broadcast_to(a, len(tokens[0])) for a in (grid.low, grid.high, grid.levels)
    )
    step = (high - low) / (levels - 1)
    return low + step * np.floor((np.clip(tokens, low, high) - low) / step + 0.5 + 1e-9)


def layer(problem, weights, tokens, masses):
    W, A, b, *attention = weights
    several = np.ndim(attention[2]) == 3
    heads = list(zip(*attention, strict=True)) if several else [attention]
    biases = getattr(weights, "position_bias", None)
    if biases is None:
        biases = np.zeros((len(heads), 2 * len(tokens) + 1))
    window, moved = biases.shape[-1] // 2, []
    for i, x in enumerate(tokens):
        hidden = np.tanh(A @ x + b) if problem.activation == "tanh" else np.maximum(A @ x + b, 0)
        moved.append(W @ hidden + problem.residual * x)
        seen = [j for j in range(i + 1 if problem.causal else len(tokens)) if abs(i - j) <= window]
        for (Q, K, V), bias in zip(heads, biases.reshape(len(heads), -1), strict=True):
            scores = {j: float((Q @ x) @ (K @ tokens[j])) for j in seen}
            top = max(scores.values())
            scores = {j: problem.beta * (scores[j] - top) + bias[window + i - j] for j in seen}
            top = max(scores.values())
            shares = {j: masses[j] * math.exp(scores[j] - top) for j in seen}
            moved[-1] += V @ sum(shares[j] * tokens[j] for j in seen) / sum(shares.values())
    return np.clip(moved, problem.grid.low, problem.grid.high)


def flow(problem, policy, tokens):
    """The quantized flow of one sequence in the box."""
    tokens = snap(problem.grid, tokens)
    for actions, index in zip(problem.actions, policy, strict=True):
        masses = counts(len(tokens), problem.resolution)
        tokens = snap(problem.grid, layer(problem, actions[index], tokens, masses))
    return tokens


def loss(problem, output, target):
    """``W_λ²`` between two grid sequences, as an assignment of their units of mass."""
    tokens = len(output)
    units = np.repeat(np.arange(tokens), counts(tokens, problem.resolution))
    units = units[problem.scored_tokens[units]]
    gaps = (output[units, None] - target[units])[..., problem.scored]
    cost = (gaps**2).sum(-1) + problem.position_weight * ((units[:, None] - units) / tokens) ** 2
    return cost[linear_sum_assignment(cost)].mean()


def risks(problem, data=None):
    """The risk of every policy, in lexicographic order, on data that lies in the box."""
    data = problem.data if data is None else data
    samples = list(zip(data.x, data.y, data.weights, strict=True))
    return {
        policy: sum(
            w * loss(problem, flow(problem, policy, x), snap(problem.grid, y))
            for x, y, w in samples
        )
        for policy in itertools.product(*(range(len(actions)) for actions in problem.actions))
    }


def first_best(values):
    least = min(values.values())
    return least, next(policy for policy, value in values.items() if value <= least + 1e-12)


def brute_force(problem):
    """The optimal value, and the first policy that has it."""
    return first_best(risks(problem))


def random_problem(seed, *, whole=False):
    """A tiny problem with odd settings. With `whole`, whole-number weights make ties abound."""
    rng = np.random.default_rng(seed)
    tokens, dim, samples = rng.integers(1, 5), rng.integers(1, 4), rng.integers(1, 6)
    low = -np.ones(dim) if whole else rng.uniform(-1.5, 0.5, dim)
    high = -low if whole else low + rng.uniform(0.5, 3, dim)
    sets = [
        dt.ActionSet.sample(rng.integers(1, 6), dim, rng=rng) for _ in range(rng.integers(1, 4))
    ]
    if whole:
        sets = [dt.ActionSet(*(np.round(getattr(s, name)) for name in "WAbQKV")) for s in sets]
    x, y = rng.uniform(low, high, (2, samples, tokens, dim))
    return dt.Problem(
        dt.Dataset(x, y, rng.integers(1, 4, samples)),
        sets,
        grid=dt.Grid(low, high, rng.integers(2, 12, dim)),
        beta=rng.choice([0.0, 0.5, 3.0, 40.0]),
        activation=str(rng.choice(["relu", "tanh"])),
        position_weight=[None, None, 0.0, 1.5][rng.integers(4)],
        resolution=tokens + rng.choice([0, 0, 1, 3]),
        scored=np.append(True, rng.random(dim - 1) < 0.7),
    )


def with_bias(actions, rng):
    """The same actions, each with a position bias. Some of its entries act as a mask."""
    shape = (*actions.V.shape[:-2], 2 * rng.choice([0, 1, 1, 2, 5]) + 1)
    bias = np.where(rng.random(shape) < 0.25, -800.0, rng.integers(-2, 3, shape))
    return dt.ActionSet(*(getattr(actions, name) for name in "WAbQKV"), position_bias=bias)


def extended(problem, combination):
    """Give a problem the options that the bits of a number name. Bit 4 is left to the caller."""
    residual, causal, heads, scored, _, bias = (bool(combination >> bit & 1) for bit in range(6))
    rng, tokens = np.random.default_rng(combination), problem.data.x.shape[1]
    if causal or scored or bias:
        problem = problem.replace(position_weight=None, resolution=None)
    if heads:  # the other head is another action's, so whole numbers stay whole
        problem = problem.replace(
            actions=[
                dt.ActionSet(
                    s.W, s.A, s.b, *(np.stack([w, w[::-1, ::-1]], 1) for w in (s.Q, s.K, s.V))
                )
                for s in problem.actions
            ]
        )
    if bias:
        problem = problem.replace(actions=[with_bias(s, rng) for s in problem.actions])
    marked = rng.permutation(tokens) <= rng.integers(max(tokens - 1, 1)) if scored else None
    return problem.replace(residual=residual, causal=causal, scored_tokens=marked)


def reference_cases():
    """Yield (problem, ball arguments or None, value, policy), found by brute force elsewhere."""
    for line in Path(__file__).with_name("control_cases.jsonl").read_text().splitlines():
        case = json.loads(line)
        problem = dt.Problem(
            dt.Dataset(case["x"], case["y"], case["weights"]),
            dt.ActionSet(**case["actions"]),
            layers=case["layers"],
            grid=dt.Grid(case["low"], case["high"], case["levels"]),
            **{
                name: case[name] for name in ("beta", "activation", "position_weight", "resolution")
            },
        )
        ball = case["ball"] and {
            **case["ball"],
            "label_weight": float(case["ball"]["label_weight"]),
        }
        yield problem, ball, case["value"], tuple(case["policy"])
