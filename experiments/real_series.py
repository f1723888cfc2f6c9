"""Forecasts of three real series: refinement against the mean, least squares and Adam.

Each model maps a window to the next one. Errors are root mean squares in the series' own units,
against targets that are not clipped, on a later era and on a still later, shifted one.
"""

import warnings
from pathlib import Path

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import dro_transformer as dt
from experiments._harness import start

# The file, the window, the bounds, and the steps at which the test era and the shifted one begin.
SERIES = {
    "El Niño (°C)": ("el_nino.csv", 3, (18, 30), 12 * (1974 - 1950), 12 * (1982 - 1950)),
    "US unemployment (%)": (
        "us_unemployment.csv",
        2,
        (2, 12),
        4 * (1991 - 1959),
        4 * (2001 - 1959),
    ),
}


def eras(file, window, bounds, *cuts):
    values = np.loadtxt(Path(__file__).parent / "data" / file, delimiter=",", skiprows=2, usecols=1)
    train, test, shifted = (dt.cut_windows(era, window, stride=1) for era in np.split(values, cuts))
    actions = dt.ActionSet.structured(2)
    return dt.Problem(train, actions, scaling=dt.Scaling(*bounds), position=True), test, shifted


def flat(sequences):
    return sequences.reshape(len(sequences), -1)


def forecasters(problem, seeds, tiny):
    """Return each method's predicting functions, one for each seed where it has one."""
    x, y = flat(problem.data.x), flat(problem.data.y)
    mean, line = DummyRegressor().fit(x, y), LinearRegression().fit(x, y)
    effort, steps = (0.02, 10) if tiny else (1.0, 1000)
    return {
        "mean": [lambda x: mean.predict(flat(x))],
        "least squares": [lambda x: line.predict(flat(x))],
        "Adam": [dt.train_by_gradient(problem, steps=steps, rng=seed).predict for seed in seeds],
        "refine": [dt.refine(problem, effort=effort, rng=seed).model.predict for seed in seeds],
    }


def error(predict, data):
    with warnings.catch_warnings(action="ignore", category=dt.DROWarning):  # inputs are clipped
        return np.sqrt(np.mean((flat(predict(data.x)) - flat(data.y)) ** 2))


def main():
    experiment = start(__file__, __doc__)
    tiny = experiment.options.tiny
    seeds = range(experiment.options.seed, experiment.options.seed + (1 if tiny else 5))
    sunspots = dt.make_task("sunspots", actions=100)
    cases = {"sunspots": (sunspots.problem, sunspots.test, sunspots.shifted)}
    cases |= {name: eras(*recipe) for name, recipe in SERIES.items()}
    rows = []
    for name, (problem, test, shifted) in cases.items():
        for method, predictors in forecasters(problem, seeds, tiny).items():
            row = {"series": name, "windows": len(problem.data), "method": method}
            for era, data in (("train", problem.data), ("test", test), ("shifted", shifted)):
                errors = [error(predict, data) for predict in predictors]
                row |= {
                    era: float(np.median(errors)),
                    f"{era}_range": f"{min(errors):.3g} to {max(errors):.3g}",
                }
            rows.append(row)
    experiment.finish(errors=rows)


if __name__ == "__main__":
    main()
