"""Forecasts of three real series by the estimator, against least squares.

Each model maps a window to the next one. Errors are root mean squares in the series' own units, on
a later era and on a still later, shifted one.
"""

import warnings
from pathlib import Path

import numpy as np
from sklearn.linear_model import LinearRegression

import dro_transformer as dt
from experiments._harness import start

METHODS = {
    "default": {},
    "calibration=0": {"calibration": 0},
    "linear=False, calibration=0": {"linear": False, "calibration": 0},
}


def eras(file, window, *cuts):
    values = np.loadtxt(Path(__file__).parent / "data" / file, delimiter=",", skiprows=2, usecols=1)
    return [dt.cut_windows(era, window, stride=1) for era in np.split(values, cuts)]


def cases():
    """Return the training, the test and the shifted era of each series."""
    sunspots = dt.make_task("sunspots")
    return {
        "sunspots": [sunspots.problem.data, sunspots.test, sunspots.shifted],
        "El Niño (°C)": eras("el_nino.csv", 3, 12 * (1974 - 1950), 12 * (1982 - 1950)),
        "US unemployment (%)": eras("us_unemployment.csv", 2, 4 * (1991 - 1959), 4 * (2001 - 1959)),
    }


def error(model, data):
    with warnings.catch_warnings(action="ignore", category=dt.DROWarning):  # inputs leave the range
        return float(np.sqrt(np.mean((model.predict(data.x[..., 0]) - data.y[..., 0]) ** 2)))


def main():
    experiment, rows = start(__file__, __doc__), []
    first = experiment.options.seed
    seeds, effort = ([first], 0.02) if experiment.options.tiny else (range(first, first + 3), 1.0)
    for name, (train, *later) in cases().items():
        shared = {"tokens": train.x.shape[1], "effort": effort}
        models = {"least squares": [LinearRegression()]} | {
            method: [dt.DPTransformerRegressor(random_state=s, **shared, **options) for s in seeds]
            for method, options in METHODS.items()
        }
        for method, own in models.items():
            fits = [model.fit(train.x[..., 0], train.y[..., 0]) for model in own]
            test, shifted = (float(np.median([error(fit, era) for fit in fits])) for era in later)
            rows.append({"series": name, "method": method, "test": test, "shifted": shifted})
    experiment.finish(errors=rows)


if __name__ == "__main__":
    main()
