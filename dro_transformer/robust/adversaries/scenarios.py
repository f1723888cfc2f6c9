"""The support that a user lists."""

import numpy as np

from dro_transformer._support import Floats, InputError, Ints, Levels
from dro_transformer.data import Dataset
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.costs import move_costs
from dro_transformer.robust.limits import require_table


class Scenarios(Table):
    """Mass may go to any scenario or sample that has the same unmovable coordinates."""

    name, listed = "scenarios", True

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost, scenarios: Dataset):
        super().__init__(setting, samples, cost)
        given = scenarios.x.shape[1:], scenarios.y.shape[1:]
        wanted = (setting.tokens, setting.input_dim), (setting.tokens, setting.target_dim)
        if given != wanted:
            raise InputError(
                f"The scenarios have inputs of shape {given[0]} and targets of shape {given[1]}, "
                f"but the data has {wanted[0]} and {wanted[1]}. Give scenarios of the data's shape."
            )
        count = len(samples.weights)
        require_table(count, count + len(scenarios), "scenarios", "Use fewer of either.")
        own = samples.levels(setting.grid)
        self._atoms = np.concatenate([own, setting.to_box(scenarios).levels(setting.grid)])
        self.costs = move_costs(setting, cost, own, self._atoms)
        if not setting.movable.all():
            fixed = self._atoms[:, 0][..., ~setting.movable]
            kinds = np.unique(fixed, axis=0, return_inverse=True)[1].ravel()
            self.costs[kinds[:count, None] != kinds] = np.inf

    def losses(self, network: Network) -> Floats:
        x, y = from_levels(self.setting.grid, self._atoms).swapaxes(0, 1)
        return self.setting.loss(network.outputs(x), y)

    def atoms(self, places: Ints) -> Levels:
        return self._atoms[places]
