"""Certified training against the robust linear model: proved worst cases, test errors and times.

Run it on one thread. To add the cascaded tanks benchmark, set CASCADED_TANKS to a folder with
cascaded_tanks_train.csv and cascaded_tanks_test.csv, each with the columns u and y.
"""

import math
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust import RawAdversary
from dro_transformer.studies.tasks import sunspots
from dro_transformer.training import train_certified
from experiments._harness import clocked, kept, peak_gigabytes, start

SEEDS, PAIRED_SEEDS = 5, 10
TANKS = os.environ.get("CASCADED_TANKS")


def case(train: dt.Dataset, test: dt.Dataset, radius: float, **options):
    """Return a problem, its test data and its ball. Certified training ignores the actions."""
    width = max(train.x.shape[2], train.y.shape[2])
    problem = dt.Problem(train, dt.ActionSet(V=np.zeros((1, width, width))), 1, **options)
    return problem, test, dt.WassersteinBall(radius, math.inf, 2, "continuous")


def task(name: str, seed: int, samples: int = 200, **shape):
    made = dt.make_task(name, seed, samples=samples, test_samples=400, **shape)
    return case(made.problem.data, made.test, 0.05, causal=True)


def hammerstein(seed: int):
    """A first-order plant, driven by a saturation, a square and two plain terms of 4 inputs."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-0.85, 0.85, (600, 16, 4))
    state = 0.2 * np.tanh(3 * u[..., 0]) + 0.4 * (u[..., 1] ** 2 - 0.24) + u[..., 2:] @ [0.1, -0.1]
    for step in range(1, 16):
        state[:, step] += 0.6 * state[:, step - 1]
    data = dt.Dataset(u, (state + 0.03 * rng.normal(size=state.shape)).clip(-1, 1)[..., None])
    return case(data[:200], data[200:], 0.05, causal=True)


def windows(x: np.ndarray, y: np.ndarray, length: int, last_only: bool = False) -> dt.Dataset:
    steps = np.arange(len(x) - length + 1)[:, None] + np.arange(length)
    return dt.Dataset(x[steps], y[steps[:, -1:] if last_only else steps], starts=steps[:, 0])


def series(values: np.ndarray, length: int, seed: int):
    """Forecast `length` steps from as many, and test on the last quarter of the series."""
    parts = values[: (end := 3 * len(values) // 4)], values[end - length :]
    train, test = (windows(v[:-length, None], v[length:, None], length) for v in parts)
    return case(train, test, 0.02, scaling=dt.Scaling.fit(train))


def tanks(seed: int):
    """From the pump at t + 16 and the level at t, for 16 steps, forecast the level at t + 16."""
    records = (
        pd.read_csv(Path(TANKS) / f"cascaded_tanks_{part}.csv") for part in ("train", "test")
    )
    train, test = (
        windows(np.column_stack([r.u[16:], r.y[:-16]]), r[["y"]].to_numpy()[16:], 16, True)
        for r in records
    )
    return case(train, test, 0.02, scaling=dt.Scaling.fit(train))


def cases() -> dict:
    nino = pd.read_csv(Path(__file__).parent / "data" / "el_nino.csv", comment="#")
    return {
        "filter": partial(task, "filter"),
        "wiener": partial(task, "wiener"),
        "wiener, 6 inputs": partial(task, "wiener", inputs=6),
        "Hammerstein": hammerstein,
        **({"tanks": tanks} if TANKS else {}),
        "El Nino": partial(series, nino.temperature.to_numpy(), 12),
        "sunspots": partial(series, sunspots()[1], 8),
        "wiener, 64 tokens": partial(task, "wiener", tokens=64),
    }


def errors(model: dt.Transformer, test: dt.Dataset, ball: dt.WassersteinBall) -> dict:
    """Return the test risk: clean, under the worse of two offsets of the radius, and attacked."""
    inputs, scaling = test.x.shape[2], model.scaling
    offset = (
        ball.radius
        / math.sqrt(inputs)
        * (1 if scaling is None else (scaling.high - scaling.low) / 2)
    )
    y = test.y[:, -1:] if test.one_target else test.y
    moved = (dt.Dataset(test.x + sign * offset, y) for sign in (-1, 1))
    return {
        "clean": dt.risk(model, test),
        "offset": max(dt.risk(model, data) for data in moved),
        "attacked": attacked(model, test, ball),
    }


def attacked(model: dt.Transformer, test: dt.Dataset, ball: dt.WassersteinBall) -> float:
    """Return the risk under the gradient attack of `worst_case`, without waiting for a proof."""
    adversary = RawAdversary(model, test, ball, Budget())
    return adversary.risk(adversary.attack(None))


def trained(make, seed: int, effort: float, robust: bool = True) -> dict:
    problem, test, ball = make(seed)
    linear = dt.robust_linear(problem, ball)
    asked = ball if robust else replace(ball, radius=0.0)
    solution, _, seconds = clocked(
        train_certified, problem, asked, effort=effort, rng=seed, budget=Budget(threads=1)
    )
    return {
        "over_linear": solution.value / linear.value,
        "upper_over_lower": solution.value / solution.own_lower_bound,
        "linear_clean": dt.risk(linear.model, test),
        **errors(solution.model, test, ball),
        "cpu_seconds": seconds,
    }


def main() -> None:
    experiment = start(__file__, __doc__)
    first, tiny = experiment.options.seed, experiment.options.tiny
    warnings.filterwarnings("ignore", ".*outside the range", dt.DROWarning)
    makers = {"wiener": partial(task, "wiener", samples=40, tokens=3)} if tiny else cases()

    def run(name: str, seed: int, effort: float = 1.0, robust: bool = True, make=None) -> dict:
        path = experiment.folder / f"{name}-{seed}-{effort}-{robust}.json"
        return kept(
            path, trained, make or makers[name], seed, effort * (0.02 if tiny else 1), robust
        )

    medians, paired, sizes = [], [], []
    for name in makers:
        rows = pd.DataFrame([run(name, first + k) for k in range(1 if tiny else SEEDS)])
        worst = {f"largest_{key}": rows[key].max() for key in ("over_linear", "upper_over_lower")}
        medians.append({"data": name, **rows.median(), **worst})
        print(medians[-1], flush=True)
    for name in [name for name in ("wiener", "Hammerstein", "tanks") if name in makers]:
        seeds = range(first, first + (2 if tiny else PAIRED_SEEDS))
        robust, empirical = (
            pd.DataFrame([run(name, s, robust=r) for s in seeds]) for r in (True, False)
        )
        for key in ("clean", "offset", "attacked"):
            differences = robust[key] - empirical[key]
            half = stats.t.ppf(0.975, len(seeds) - 1) * stats.sem(differences)
            means = {"robust": robust[key].mean(), "empirical": empirical[key].mean()}
            paired.append(
                {
                    "data": name,
                    "error": key,
                    **means,
                    "difference": differences.mean(),
                    "within": half,
                }
            )
    if not tiny:
        for name, options in {
            "2000 samples": {"samples": 2000},
            "256 tokens": {"tokens": 256},
        }.items():
            sizes.append(
                {"wiener": name} | run(name, first, make=partial(task, "wiener", **options))
            )
        sizes.append({"wiener": "effort 10"} | run("wiener", first, effort=10.0))
    sizes.append({"wiener": "default", **run("wiener", first), "peak_gigabytes": peak_gigabytes()})
    experiment.finish(medians=medians, paired=paired, sizes=sizes)


if __name__ == "__main__":
    main()
