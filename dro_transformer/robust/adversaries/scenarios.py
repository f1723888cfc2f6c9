"""The support that a user lists."""

import numpy as np

from dro_transformer._support import Floats, InputError, Ints
from dro_transformer.data import Dataset
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.costs import move_costs
from dro_transformer.robust.envelopes import Plan
from dro_transformer.robust.limits import require_table


class Scenarios(Table):
    """Mass may go to any scenario or sample that has the same unmovable coordinates."""

    name, listed = "scenarios", True
    words = "over the data and the listed scenarios only, as the model rounds them"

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
        own, others = self.centre, self.centred(setting.to_box(scenarios), setting)
        x, y = np.concatenate([own.x, others.x]), np.concatenate([own.y, others.y])
        self._places = Law(x, y, np.full(len(x), 1 / len(x)))
        self.costs = move_costs(setting, cost, own, self._places)

    def losses(self, network: Network) -> Floats:
        return self.setting.loss(network.outputs(self._places.x), self._places.y)

    def atoms(self, places: Ints) -> Floats:
        return np.stack([self._places.x[places], self._places.y[places]], axis=1)

    def law(self, plan: Plan) -> Law:
        return Law(plan.points.atoms[:, 0], plan.points.atoms[:, 1], plan.masses)
