"""The adversary of a ball: it chooses the attack that suits the support."""

from dro_transformer.control._problem import Law
from dro_transformer.data._dataset import Dataset
from dro_transformer.model._setting import Setting
from dro_transformer.model._transformer import Transformer
from dro_transformer.robust._attack import Attack
from dro_transformer.robust._ball import WassersteinBall
from dro_transformer.robust._measures import MeasureTable
from dro_transformer.robust._scenarios import ScenarioTable
from dro_transformer.robust._tables import Table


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
        from dro_transformer.robust._sequences import SequenceAttack

        return SequenceAttack(model, self.centre, self._ball)
