"""The adversary of a ball: it chooses the attack that suits the support."""

from dro_transformer.control import Law
from dro_transformer.data import Dataset
from dro_transformer.model import Setting, Transformer
from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.adversaries.measures import MeasureTable
from dro_transformer.robust.adversaries.scenarios import ScenarioTable
from dro_transformer.robust.adversaries.tables import Table
from dro_transformer.robust.ball import WassersteinBall


class Adversary:
    """Attacks models around one centre, for all balls of one shape.

    Making it refuses a ball that cannot be honoured.
    """

    def __init__(self, setting: Setting, centre: Law, ball: WassersteinBall):
        self.centre, self._ball = centre, ball
        self.table: Table | None = None
        if isinstance(ball.support, Dataset):
            self.table = ScenarioTable(setting, centre, ball, ball.support)
        elif ball.support == "measures":
            self.table = MeasureTable(setting, centre, ball)

    def attack(self, model: Transformer) -> Attack:
        if self.table is not None:
            return Attack(self.table.envelopes(model), self.centre.weights)
        from dro_transformer.robust.adversaries.sequences import SequenceAttack

        return SequenceAttack(model, self.centre, self._ball)
