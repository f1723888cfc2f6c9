"""The table of what each move between two lists of samples costs."""

import numpy as np

from dro_transformer._support import Bools, Floats, Levels
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost
from dro_transformer.model import Setting


def move_costs(setting: Setting, cost: GroundCost, first: Levels, second: Levels) -> Floats:
    """Tabulate ``d^p`` between two lists of samples, each of shape (samples, 2, tokens, dim)."""
    counted = np.stack([np.ones(setting.dim, bool), setting.scored])
    if not setting.matched:
        sides = (_squared_distances(setting, first[:, s], second[:, s], counted[s]) for s in (0, 1))
        return cost(*sides)
    from dro_transformer.robust.distance_kernels import matched_costs

    here, there = (
        np.array(levels.reshape(len(levels), 2, -1).transpose(1, 2, 0), np.float64, order="C")
        for levels in (first, second)
    )
    masses = np.stack([setting.metric.masses, setting.loss.masses])
    prices = (masses[..., None] * (setting.grid.step**2 * counted)[:, None]).reshape(2, -1)
    costs = np.empty((len(first), len(second)))
    matched_costs(here, there, prices, cost.label_weight, cost.order, costs)
    return costs


def _squared_distances(setting: Setting, first: Levels, second: Levels, counted: Bools) -> Floats:
    here, there = (from_levels(setting.grid, levels)[..., counted] for levels in (first, second))
    return np.stack([setting.metric.squared(sequence, there) for sequence in here])
