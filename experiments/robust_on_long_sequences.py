"""On long sequences, does the robust model beat the empirical one under a shift, and at what cost?

Errors are mean squares in the data's units. Intervals are Student's, at 95%, on the differences of
pairs with one seed. On the real series only the training varies with the seed, and not the data.
"""

import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats

import dro_transformer as dt
from experiments._harness import start
from experiments.benchmark_long_sequences import EFFORT, refined

BALL = dt.WassersteinBall(0.03, label_weight=math.inf)


def filtering(seed, samples):
    task = dt.make_task("filter", seed, samples=samples, width=2, heads=1)
    return task.problem, task.test, task.shifted


def el_nino(seed, samples, window=12):
    """A year of sea temperatures gives the next. The strong events come in the shifted era."""
    file = Path(__file__).parent / "data" / "el_nino.csv"
    eras = np.split(np.loadtxt(file, delimiter=",", skiprows=2, usecols=1), [12 * 24, 12 * 32])
    train, test, shifted = (dt.cut_windows(era, window, stride=3) for era in eras)
    options = {"scaling": dt.Scaling(18, 30), "position": True, "grid": dt.Grid(levels=61)}
    return dt.Problem(train[:samples], dt.ActionSet.structured(2), **options), test, shifted


def errors(name, make, seed, samples, effort, folder):
    """Return the errors of the empirical and of the robust model, on clean and on shifted data."""
    problem, *tests = make(seed, samples)
    models = [
        refined(problem, ball, seed, effort, folder / f"{name}-{kind}-{seed}.npz")
        for kind, ball in (("empirical", None), ("robust", BALL))
    ]
    return [[np.mean((model.predict(one.x) - one.y) ** 2) for model in models] for one in tests]


def main():
    experiment = start(__file__, __doc__)
    tiny, first = experiment.options.tiny, experiment.options.seed
    folder = experiment.folder
    samples, seeds, effort = (3, 2, 0.01) if tiny else (100, 10, EFFORT)
    warnings.simplefilter("ignore", dt.DROWarning)
    rows, tasks = [], [("filter", filtering), ("el-nino", el_nino)]
    for name, make in [("el-nino", partial(el_nino, window=1))] if tiny else tasks:
        table = [errors(name, make, first + k, samples, effort, folder) for k in range(seeds)]
        for data, (plain, robust) in zip(
            ("clean", "shifted"), np.moveaxis(table, 0, 2), strict=True
        ):
            rows.append(
                {
                    "task": name,
                    "data": data,
                    "empirical": plain.mean(),
                    "robust": robust.mean(),
                    "difference": (robust - plain).mean(),
                    "half_width": stats.t.ppf(0.975, seeds - 1) * stats.sem(robust - plain),
                }
            )
    experiment.finish(differences=rows)


if __name__ == "__main__":
    main()
