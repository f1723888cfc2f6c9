"""Forecasts at default settings, against the mean, least squares and, if asked, Adam.

Each model maps a window to the next one. Errors are root mean squares in the series' own units,
against targets that are not clipped, on a later era and on a still later, shifted one. Three series
are real. The fourth is simulated weather: two columns that follow the seasons.
"""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import dro_transformer as dt
from dro_transformer.training import default_problem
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
TABLE = "four unemployment rates to the next four"  # for the estimator, which knows of no series


def eras(file, window, bounds, *cuts):
    values = np.loadtxt(Path(__file__).parent / "data" / file, delimiter=",", skiprows=2, usecols=1)
    windows = [dt.cut_windows(era, window, stride=1) for era in np.split(values, cuts)]
    return dt.Scaling(*bounds), *windows


def weather():
    """Six years of daily temperature and humidity, whose deviations from the season persist."""
    rng, days = np.random.default_rng(0), np.arange(6 * 365)
    deviations = rng.standard_normal((len(days), 2)) @ [[2.0, -2.0], [0.0, 5.0]]
    for day in days[1:]:
        deviations[day] += 0.7 * deviations[day - 1]
    values = [11, 72] + np.cos(2 * np.pi * days / 365)[:, None] * [-9, 11] + deviations
    return None, *(dt.cut_windows(era, 7) for era in np.split(values, [4 * 365, 5 * 365]))


def flat(sequences):
    return sequences.reshape(len(sequences), -1)


def by_default(train, scaling, seed, residual=False):
    """Return the problem that the commands make."""
    actions = partial(dt.ActionSet.sample, 100, rng=seed)
    given = {"scaling": scaling, "residual": residual}
    return default_problem(train, actions, None, None, given, refined=True)


def forecasters(name, train, scaling, seeds, options):
    """Yield each method with its predicting functions, one for each seed where it has one."""
    x, y = flat(train.x), flat(train.y)
    mean, line = DummyRegressor().fit(x, y), LinearRegression().fit(x, y)
    yield "mean", [lambda x: mean.predict(flat(x))]
    yield "least squares", [lambda x: line.predict(flat(x))]
    effort, steps = (0.02, 10) if options.tiny else (1.0, 1000)
    if name == TABLE:
        regressor = partial(dt.DPTransformerRegressor, effort=effort, residual=options.residual)
        yield "estimator", [regressor(random_state=s).fit(train.x, train.y).predict for s in seeds]
        return
    problems = {seed: by_default(train, scaling, seed, options.residual) for seed in seeds}
    fits = [dt.refine(problem, effort=effort, rng=seed) for seed, problem in problems.items()]
    yield f"refine, {problems[seeds[0]].grid.levels[0]} levels", [f.model.predict for f in fits]
    if options.adam:
        fits = [dt.train_by_gradient(p, steps=steps, rng=seed) for seed, p in problems.items()]
        yield "Adam", [model.predict for model in fits]


def error(predict, data):
    with warnings.catch_warnings(action="ignore", category=dt.DROWarning):  # inputs are clipped
        return np.sqrt(np.mean((flat(predict(data.x)) - flat(data.y)) ** 2))


def cases():
    sunspots, (file, _, *rest) = dt.make_task("sunspots"), SERIES["US unemployment (%)"]
    return {
        "weather": weather(),
        TABLE: eras(file, 4, *rest),
        "sunspots": (sunspots.problem.scaling, sunspots.problem.data, *sunspots.test_sets.values()),
        **{name: eras(*recipe) for name, recipe in SERIES.items()},
    }


def main():
    experiment = start(__file__, __doc__, adam="add Adam's rows", residual="use residual paths")
    options, rows = experiment.options, []
    seeds = range(options.seed, options.seed + (1 if options.tiny else 5))
    for name, (scaling, train, test, shifted) in cases().items():
        for method, predictors in forecasters(name, train, scaling, seeds, options):
            row = {"series": name, "windows": len(train), "method": method}
            for era, data in (("train", train), ("test", test), ("shifted", shifted)):
                errors = [error(predict, data) for predict in predictors]
                row |= {
                    era: float(np.median(errors)),
                    f"{era}_range": f"{min(errors):.3g} to {max(errors):.3g}",
                }
            rows.append(row)
            print(row, flush=True)
    experiment.finish(errors=rows)


if __name__ == "__main__":
    main()
