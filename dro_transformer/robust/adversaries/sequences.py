"""The support of all pairs of grid sequences."""

import math

from dro_transformer._support import InputError
from dro_transformer.model import Network
from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.adversaries.support import Support
from dro_transformer.robust.limits import QUICK_INPUTS


class Sequences(Support):
    """Mass may go to any pair of grid sequences that has the same unmovable coordinates."""

    name = "sequences"

    @property
    def quick(self) -> bool:
        setting = self.setting
        inputs = math.prod(setting.grid.levels[setting.movable].tolist()) ** setting.tokens
        return bool(setting.matched and inputs <= QUICK_INPUTS)

    def attack(self, network: Network) -> Attack:
        from dro_transformer.robust.adversaries.branching import SequenceAttack

        layer = self.setting.layer
        if not (layer.has_kernels and layer.monotone and self.setting.loss.quadratic):
            raise InputError(
                f"support={self.name!r} needs a compiled, monotone layer and the squared loss, "
                f"which activation={layer.activation!r} does not give. Give a Dataset of scenarios."
            )
        return SequenceAttack(network, self.centre, self.cost)
