"""The support that a user lists."""

import numpy as np

from dro_transformer._support import Floats, InputError, Ints, Levels
from dro_transformer.control import Law
from dro_transformer.data import Dataset
from dro_transformer.layers import Weights
from dro_transformer.model import Setting, Transformer
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.ball import WassersteinBall
from dro_transformer.robust.distance import move_costs
from dro_transformer.robust.limits import require_table


class ScenarioTable(Table):
    """Mass may go to any scenario or sample that has the same unmovable coordinates."""

    def __init__(self, setting: Setting, centre: Law, ball: WassersteinBall, scenarios: Dataset):
        given = scenarios.x.shape[1:], scenarios.y.shape[1:]
        wanted = (setting.tokens, setting.input_dim), (setting.tokens, setting.target_dim)
        if given != wanted:
            raise InputError(
                f"The scenarios have inputs of shape {given[0]} and targets of shape {given[1]}, "
                f"but the data has {wanted[0]} and {wanted[1]}. Give scenarios of the data's shape."
            )
        count = len(centre.weights)
        require_table(count, count + len(scenarios), "scenarios", "Use fewer of either.")
        own = np.stack([centre.x, centre.y], axis=1)
        self._atoms = np.concatenate([own, np.stack(setting.encode(scenarios), axis=1)])
        self.costs = move_costs(setting, ball, own, self._atoms)
        if not setting.movable.all():
            fixed = self._atoms[:, 0][..., ~setting.movable]
            kinds = np.unique(fixed, axis=0, return_inverse=True)[1].ravel()
            self.costs[kinds[:count, None] != kinds] = np.inf

    def losses(self, model: Transformer) -> Floats:
        from dro_transformer.layers.compiled import advance

        setting, states = model._setting, self._atoms[:, 0]
        for weights in model.weights:
            (states,) = advance(setting.pack(Weights._make(w[None] for w in weights)), states)
        return setting.loss(model.grid._value(states), model.grid._value(self._atoms[:, 1]))

    def atoms(self, places: Ints) -> Levels:
        return self._atoms[places]
