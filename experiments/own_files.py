"""Does `compare` give a good answer on a user's file, at default settings and in time?

--tanks DIR adds the cascaded tanks benchmark (Schoukens, Mattsson, Wigren and Noël,
4TU.ResearchData, doi:10.4121/12960104), from cascaded_tanks_train.csv and cascaded_tanks_test.csv
with the columns u and y. Its licence keeps it out of this project.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dro_transformer as dt
from dro_transformer.training import calibrate, predict_interval
from experiments._harness import clocked, start

DATA = Path(__file__).parent / "data"
SUNSPOTS = Path(dt.__file__).parent / "studies" / "sunspots.csv"
COVERAGE, DRAWS = 0.9, 200


def compare(*arguments, **environment):
    """Run the command in a process of its own. Return its JSON, wall time and CPU time."""
    command = [sys.executable, "-m", "dro_transformer", "compare", "--json", *map(str, arguments)]
    usual = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    options = {"env": usual | environment, "capture_output": True, "check": True}
    done, seconds, cpu = clocked(subprocess.run, command, **options)
    return json.loads(done.stdout), seconds, cpu


def write(path, **columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join([",".join(columns), *rows]))
    return path


def trend(folder, rng):
    """160 quarters of a series that gains 40 a step."""
    steps = np.arange(160)
    quarters = [f"{1980 + step // 4}Q{step % 4 + 1}" for step in steps]
    gdp = (2000 + 40 * steps + rng.normal(0, 15, 160)).round()
    return write(folder / "trend.csv", quarter=quarters, gdp=gdp)


def weather(folder, rng, days, kelvin=False):
    """Daily temperature and humidity, whose deviations from the season persist."""
    deviations = rng.standard_normal((days, 2)) @ [[2.0, -2.0], [0.0, 5.0]]
    for day in range(1, days):
        deviations[day] += 0.7 * deviations[day - 1]
    season = np.cos(2 * np.pi * np.arange(days) / 365)[:, None] * [-9, 11]
    heat, damp = (season + deviations + np.array([11, 72])).round(2).T
    dates = np.datetime64("2020-01-01") + np.arange(days)
    columns = {"heat": heat + 273.15 * kelvin, "damp": damp * (1000 if kelvin else 1)}
    return write(folder / f"weather-{kelvin}.csv", date=dates, **columns)


def accuracy(name, *arguments):
    """Return the test RMSE of the recommended model, over that of the best baseline."""
    record, seconds, cpu = compare(*arguments)
    best, ours = min(record["baselines"], key=lambda row: row["test_rmse"]), record["recommended"]
    return {
        "file": name,
        "recommended": ours["name"] + " (linear)" * ("radius" in ours and ours["linear"]),
        "rmse": ours["test_rmse"][0],
        "best baseline": best["name"],
        "its rmse": best["test_rmse"][0],
        "ratio": ours["test_rmse"][0] / best["test_rmse"][0],
        "seconds": seconds,
        "cpu": cpu,
    }


def speed(folder, seed, days):
    """Time windows of 7 x 2 with nothing compiled, again, under a limit, and in other units."""
    plain, other = (weather(folder, np.random.default_rng(seed), days, k) for k in (False, True))
    runs = {
        "first time": (plain, folder / "cache"),
        "again, in other units": (other, folder / "cache"),
        "first time, --time-limit 10": (plain, folder / "empty", "--time-limit", 10),
    }
    rows = []
    for name, (file, cache, *more) in runs.items():
        arguments = "--data", file, "--window", 7, *more
        record, seconds, cpu = compare(*arguments, NUMBA_CACHE_DIR=str(cache))
        best, scale = record["recommended"], 1000 if file == other else 1
        rows.append(
            {
                "run": name,
                "seconds": seconds,
                "cpu": cpu,
                "recommended": best["name"],
                "heat rmse": best["test_rmse"][0],
                "damp rmse, converted": best["test_rmse"][1] / scale,
                "damp worst, converted": best["worst_rmse_upper"][1] / scale,
            }
        )
    return rows


def under_shift(seed, draws, effort):
    """Return the coverage of intervals, and errors beside their proved bound, on `wiener`.

    One model is trained. Each draw has a new calibration set and new test samples.
    """
    size, rng = 0.05, np.random.default_rng(seed)
    task, ball = dt.make_task("wiener", seed), dt.WassersteinBall.from_shift(size)
    model = dt.compare(task.problem, [ball], effort=effort).results[1].model
    moves = {
        "none": lambda x: 0 * x,
        "offset up": lambda x: 0 * x + size,
        "offset down": lambda x: 0 * x - size,
        "gain": lambda x: x * size / abs(x).max(),
        "random signs": lambda x: size * rng.choice([-1, 1], x.shape),
    }
    covered = {name: [] for name in moves}
    for draw in range(draws):
        fresh = dt.make_task("wiener", seed + 1 + draw, samples=100, test_samples=50, actions=1)
        calibrated, test = calibrate(model, fresh.problem.data), fresh.test
        for name, move in moves.items():
            low, high = predict_interval(calibrated, test.x + move(test.x), COVERAGE)
            covered[name].append(np.mean((low <= test.y) & (test.y <= high)))
    x, y, proved = task.test.x, task.test.y, dt.worst_case(model, task.test, ball).rmse_upper[0]
    return [
        {
            "readings": name,
            "coverage": np.mean(covered[name]),
            "least in a draw": np.min(covered[name]),
            "rmse": np.sqrt(np.mean((model.predict(x + move(x)) - y) ** 2)),
            "proved worst rmse": proved,
        }
        for name, move in moves.items()
    ]


def demo(seed, **environment):
    """Return the conclusions of the two commands of `make demo`."""
    empirical, *robust = compare("--seed", seed, **environment)[0]["results"]
    plant = compare("--task", "wiener", "--seed", seed, **environment)[0]
    linear = next(row for row in plant["baselines"] if row["name"] == "robust linear")
    return {
        "seed": seed,
        "vector instructions": not environment,
        "empirical shifted risk": empirical["shifted_risk"],
        "best robust shifted risk": min(row["shifted_risk"] for row in robust),
        "recommended": plant["recommended"]["name"],
        "its worst rmse": plant["recommended"]["worst_rmse_upper"][0],
        "robust linear's": linear["worst_rmse_upper"][0],
    }


def main() -> None:
    paths = argparse.ArgumentParser(add_help=False)
    paths.add_argument("--tanks", type=Path)
    own, sys.argv[1:] = paths.parse_known_args()
    run = start(__file__, __doc__, demo="only check the demo's conclusions, on ten seeds")
    tiny, seed = run.options.tiny, run.options.seed
    if run.options.demo:
        rows = [demo(seed + offset) for offset in range(10)]
        run.finish(demo=[*rows, demo(seed, NUMBA_CPU_NAME="generic")])
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {"trend": (trend(folder, np.random.default_rng(seed)), 3)}
        if not tiny:
            files |= {"CO2, 3": (DATA / "co2.csv", 3), "CO2, 12": (DATA / "co2.csv", 12)}
            files |= {"El Niño": (DATA / "el_nino.csv", 12), "sunspots": (SUNSPOTS, 8)}
        if own.tanks:
            train, test = (own.tanks / f"cascaded_tanks_{part}.csv" for part in ("train", "test"))
            files["tanks"] = train, 16, "--test", test, "--targets", "y"
            files["tanks, known u"] = *files["tanks"], "--known", "u"
        quick = ("--effort", 0.05, "--radius", 0.03) if tiny else ()
        answers = [
            accuracy(name, "--data", file, "--window", *more, "--seed", seed, *quick)
            for name, (file, *more) in files.items()
        ]
        times = {} if tiny else {"speed": speed(folder, seed, 1400)}
    intervals = under_shift(seed, *((2, 0.05) if tiny else (DRAWS, 1.0)))
    run.finish(answers=answers, **times, shift=intervals)


if __name__ == "__main__":
    main()
