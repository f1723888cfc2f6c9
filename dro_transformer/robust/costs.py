"""The table of what each move between two lists of samples costs."""

import numpy as np

from dro_transformer._support import Floats, distinct_rows
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Setting


def move_costs(setting: Setting, cost: GroundCost, first: Law, second: Law) -> Floats:
    """Tabulate ``d^p`` between the atoms of two laws. It is infinite where no ball allows it."""
    if setting.matched:
        costs = _matched_costs(setting, cost, first, second)
    else:
        sides = (first.x, second.x), (first.y * setting.scored, second.y * setting.scored)
        costs = cost(*(np.stack([setting.metric.squared(s, b) for s in a]) for a, b in sides))
    if not setting.movable[: setting.input_dim].all():
        fixed = np.concatenate([first.x, second.x])[..., ~setting.movable]
        kinds = distinct_rows(fixed)[1]
        costs[kinds[: len(costs), None] != kinds[len(costs) :]] = np.inf
    return costs


def _matched_costs(setting: Setting, cost: GroundCost, first: Law, second: Law) -> Floats:
    from dro_transformer.robust.distance_kernels import matched_costs

    here, there = (
        np.stack([law.x, law.y]).reshape(2, len(law.x), -1).swapaxes(1, 2).copy()
        for law in (first, second)
    )
    counted = np.stack([np.ones(setting.dim), setting.scored])
    masses = np.stack([setting.metric.masses, setting.loss.masses])
    prices = (masses[..., None] * counted[:, None]).reshape(2, -1)
    costs = np.empty((len(first.x), len(second.x)))
    matched_costs(here, there, prices, cost.label_weight, cost.order, costs)
    return costs
