"""Whole lattices: the time to a proof, and how the optimum fits beside Adam's rounded weights.

Speed-ups are over a NumPy enumeration of all indices, and over one of the distinct actions alone.
`--scip` adds a general solver, which `pip install pyscipopt` provides.
"""

import itertools
import math
import statistics

import numpy as np

import dro_transformer as dt
from dro_transformer.layers import Weights, distinct_scores, factors_of, family_of, weights_at
from dro_transformer.model import setting_of
from experiments._harness import clocked, peak_gigabytes, start
from experiments.benchmark_search import baseline_seconds, isolated

# name: (task, noise targets, levels, layers)
CASES = {
    "ternary, teacher": ("teacher", False, 3, 1),
    "ternary, noise": ("teacher", True, 3, 1),
    "five levels, two layers": ("denoise", False, 5, 2),
    "five levels, one layer": ("denoise", False, 5, 1),
}
SCIP_SECONDS = 60


def make_problem(name, noise, levels, layers, seed, tiny):
    """Return the problem, and test data."""
    task = dt.make_task(name, seed, samples=4 if tiny else 35, layers=layers)
    dim, data, test = task.problem.actions[0].dim, task.problem.data, task.test
    if noise:
        rng = np.random.default_rng([seed, 1])
        data, test = (dt.Dataset(d.x, rng.uniform(-1, 1, d.y.shape)) for d in (data, test))
    actions = dt.ActionSet.lattice(
        2 if tiny else levels, dim, hidden=1 if tiny else None, key_dim=1
    )
    return task.problem.replace(data=data, actions=actions), test


def rounded(weights, levels):
    """Round a layer to the lattice, by what it computes: each unit's map, ``QᵀK``, and ``V``."""
    W, A, b, Q, K, V = weights
    dim, values = len(V), np.linspace(-1, 1, levels)

    def nearest(target):
        left, right = (np.array(list(itertools.product(values, repeat=n))) for n in target.shape)
        errors = ((left[:, None, :, None] * right[:, None] - target) ** 2).sum(axis=(2, 3))
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        return left[row], right[column]

    def nearest_unit(w, a):
        columns = np.array(list(itertools.product(values, repeat=dim)))
        inputs = np.array(list(itertools.product(values, repeat=dim + 1)))
        x = np.array(list(itertools.product(*[np.linspace(-1, 1, 9)] * dim, [1.0])))
        maps = np.maximum(inputs @ x.T, 0)[:, None, :, None] * columns[:, None]
        errors = ((maps - np.outer(np.maximum(x @ a, 0), w)) ** 2).sum(axis=(2, 3))
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        return columns[column], inputs[row]

    columns, inputs = map(np.array, zip(*map(nearest_unit, W.T, np.c_[A, b]), strict=True))
    query, key = nearest(Q.T @ K)
    V = values[abs(V[..., None] - values).argmin(axis=-1)]
    parts = columns.T, inputs[:, :-1], inputs[:, -1], query[None], key[None], V
    return dt.ActionSet(*(part[None] for part in parts))


def fit(problem, optimum, test, levels, seed, tiny):
    """Compare with the best of several Adam models, each chosen on the training data."""
    runs = [
        dt.train_by_gradient(problem, steps=5 if tiny else None, rng=[seed, run])
        for run in range(1 if tiny else 3)
    ]
    on_lattice = [
        problem.replace(actions=[rounded(one, levels) for one in run.weights]).model(
            [0] * problem.layers
        )
        for run in runs
    ]
    row = {}
    for name, models in {"optimum": [optimum], "rounded_adam": on_lattice, "adam": runs}.items():
        model = min(models, key=lambda one: dt.risk(one, problem.data))
        row |= {f"{name}_train": dt.risk(model, problem.data), f"{name}_test": dt.risk(model, test)}
    return row


def distinct_actions(lattice, levels):
    """Count a ReLU lattice's actions that differ unit by unit, in exact arithmetic, on [-1, 1]."""
    dim, hidden = lattice[0].W.shape
    columns, inputs, x = (
        np.array(list(itertools.product(range(1 - count, count, 2), repeat=size)))
        for count, size in ((levels, dim), (levels, dim + 1), (25, dim))
    )
    units = np.maximum(inputs[:, :-1] @ x.T + 24 * inputs[:, -1:], 0)
    maps = (columns[:, None, :, None] * units[:, None]).reshape(len(columns) * len(units), -1)
    singles, zero = len(np.unique(maps, axis=0)), levels % 2  # a V of 0 ignores the scores
    mixers = len(distinct_scores(family_of(lattice))) * (levels ** (dim * dim) - zero) + zero
    return math.comb(singles + hidden - 1, hidden) * mixers


def measure(name, noise, levels, layers, seed, tiny):
    problem, test = make_problem(name, noise, levels, layers, seed, tiny)
    lattice = problem.actions[0]
    dt.solve(problem.replace(layers=2), time_limit=0.1 if tiny else 2)  # loads the kernels
    solution, seconds, cpu = clocked(dt.solve, problem, time_limit=math.inf, threads=2)
    peak = peak_gigabytes()
    sampled = dt.ActionSet.sample(1000, lattice.dim, rng=seed, key_dim=1)
    each, each_cpu = baseline_seconds(problem.replace(actions=sampled), 100 if tiny else 10_000)
    distinct = distinct_actions(lattice, levels=2 if tiny else levels) ** layers
    return {
        "policies": problem.policy_count,
        "distinct_at_most": distinct,
        "status": solution.status,
        "seconds": seconds,
        "cpu_seconds": cpu,
        "speedup": each * problem.policy_count / seconds,
        "speedup_over_distinct": each * distinct / seconds,
        "cpu_speedup": each_cpu * problem.policy_count / cpu,
        "cpu_speedup_over_distinct": each_cpu * distinct / cpu,
        "peak_gigabytes": peak,
        **({} if noise else fit(problem, solution.model, test, levels, seed, tiny)),
    }


def against_scip(seed, tiny):
    """Give SCIP a choice of one distinct feed-forward part and one distinct attention term.

    Each token picks the level that their sum falls on. The making of the model is not timed.
    """
    from pyscipopt import Model, quicksum

    problem, _ = make_problem(*CASES["five levels, one layer"], seed, tiny)
    layer, lattice, grid = setting_of(problem).layer, problem.actions[0], problem.grid
    factors, levels = factors_of(family_of(lattice), layer), np.linspace(-1, 1, grid.levels[0])
    x, y = grid.quantize(problem.data.x), grid.quantize(problem.data.y).ravel()
    feed = layer.feed_forward(levels[:, None], weights_at(lattice, factors.feed))[..., 0]
    mixers = weights_at(lattice, np.add.outer(factors.scores, factors.values).ravel())
    mixers = Weights(*(weight[:, None] for weight in mixers))
    mixed = np.unique((layer.attend(x, mixers) @ mixers.V).reshape(len(mixers.V), -1) + 0.0, axis=0)

    model, losses, half = Model(), [], grid.step[0] / 2

    def one_of(count):
        choices = [model.addVar(vtype="B") for _ in range(count)]
        model.addCons(quicksum(choices) == 1)
        return lambda values: quicksum(v * c for v, c in zip(values, choices, strict=True) if v)

    by_feed, by_mixer = one_of(len(feed)), one_of(len(mixed))
    cells = [model.addVar(lb=None) for _ in levels]
    for cell, column in zip(cells, feed.T, strict=True):
        model.addCons(cell == by_feed(column))
    for token, level in enumerate(np.rint((x.ravel() + 1) / (2 * half)).astype(int)):
        by_level, output = one_of(len(levels)), cells[level] + by_mixer(mixed[:, token])
        # A tie rounds up, by a margin above the solver's tolerance.
        lows, highs = levels - half - 1e-5, levels + half - 2e-5
        lows[0] = feed[:, level].min() + mixed[:, token].min()
        highs[-1] = feed[:, level].max() + mixed[:, token].max()
        model.addCons(output >= by_level(lows))
        model.addCons(output <= by_level(highs))
        losses.append(by_level((levels - y[token]) ** 2 / len(y)))
    model.setObjective(quicksum(losses))
    model.setParams({"limits/time": SCIP_SECONDS, "timing/clocktype": 1})  # CPU seconds
    model.hideOutput()
    *_, their_cpu = clocked(model.optimize)
    dt.solve(problem.replace(layers=2), time_limit=0.1)  # a large search loads the kernels
    ours = [clocked(dt.solve, problem) for _ in range(7)]
    our_cpu = statistics.median(cpu for *_, cpu in ours)
    return {
        "feed_forward_parts": len(feed),
        "attention_terms": len(mixed),
        "scip_status": model.getStatus(),
        "scip_value": model.getPrimalbound(),
        "scip_lower_bound": model.getDualbound(),
        "search_value": ours[0][0].value,
        "scip_cpu_seconds": their_cpu,
        "search_cpu_seconds": our_cpu,
        "cpu_speedup": their_cpu / our_cpu,
    }


if __name__ == "__main__":
    run = start(__file__, __doc__, scip="also time SCIP")
    size = run.options.seed, run.options.tiny
    cases = list(CASES.items())[:: 2 if run.options.tiny else 1]
    tables = {
        "lattices": [{"case": name, **isolated(measure, *case, *size)} for name, case in cases]
    }
    run.finish(**tables, **({"scip": [against_scip(*size)]} if run.options.scip else {}))
