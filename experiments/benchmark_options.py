"""What each option of the layer costs, in CPU time on one thread, as a ratio to the papers' layer.

The compiled layer does the same work whatever the data. A whole search also prunes differently.
"""

from functools import partial

import numpy as np

import dro_transformer as dt
from dro_transformer.layers import to_levels, weights_at
from dro_transformer.layers.compiled import advance, pack
from dro_transformer.model import setting_of
from experiments._harness import clocked, start

CASES = {
    "the papers' layer": {},
    "residual": {"residual": True},
    "causal": {"causal": True},
    "2 heads": {"heads": 2},
    "one scored token": {"scored_tokens": [0, 0, 0, 1]},
}


def jobs(seed, count, heads=1, **options):
    task = dt.make_task("attention", seed, layers=3, actions=count, heads=heads)
    problem = task.problem.replace(**options)
    layers = pack(setting_of(problem).layer, weights_at(problem.actions[0], np.arange(count)))
    moving = partial(advance, layers, to_levels(problem.grid, task.test.x))
    return {"layer": moving, "search": partial(dt.solve, problem, threads=1)}


def main():
    experiment = start(__file__, __doc__)
    count, rounds = (4, 1) if experiment.options.tiny else (150, 7)
    cases = [jobs(experiment.options.seed, count, **options) for options in CASES.values()]
    rows = [{"case": name} for name in CASES]
    for kind in ("layer", "search"):
        # The cases take turns, and the first round compiles.
        times = np.array([[clocked(case[kind])[2] for case in cases] for _ in range(rounds + 1)])
        for row, own in zip(rows, times[1:].T + 1e-9, strict=True):
            row[f"{kind}_seconds"] = float(np.median(own))
            row[f"{kind}_ratio"] = float(np.median(own / (times[1:, 0] + 1e-9)))
    experiment.finish(costs=rows)


if __name__ == "__main__":
    main()
