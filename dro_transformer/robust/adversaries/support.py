"""Where the mass of some samples may go."""

from abc import ABC, abstractmethod
from typing import ClassVar

from dro_transformer.data import Dataset
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost, Law, MeasureLaw
from dro_transformer.model import Network, Setting
from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.envelopes import Plan


class Support(ABC):
    """One subclass for each support. It serves all radii and all models of a setting.

    Its class says what the rest of the package may rely on. `centre` is the ball's centre.
    """

    name: ClassVar[str]
    listed: ClassVar[bool] = False  # whether it is a list, which can miss the place that matters
    of_sequences: ClassVar[bool] = True  # whether its laws are of sequences, as the search needs
    raw: ClassVar[bool] = False  # whether its centre and its targets are not rounded to the grid
    words: ClassVar[str]  # where mass may go, for a reader

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost):
        self.setting, self.cost, self.centre = setting, cost, self.centred(samples, setting)

    @classmethod
    def centred(cls, samples: Law, setting: Setting) -> Law:
        """Return the centre of a ball around samples in the box."""
        return samples if cls.raw or not setting.quantized else samples.rounded(setting.grid)

    @property
    def quick(self) -> bool:
        """Whether an exact attack takes under a second."""
        return True

    @abstractmethod
    def attack(self, network: Network) -> Attack:
        """Begin to bound a model's worst case."""

    def law(self, plan: Plan) -> Law:
        """Return where a plan puts the mass, in the box."""
        x, y = from_levels(self.setting.grid, plan.points.atoms).swapaxes(0, 1)
        return Law(x, y, plan.masses)

    def in_units(self, plan: Plan, like: Dataset) -> Dataset | MeasureLaw:
        """Return that law in the user's units, with the names of another dataset."""
        law, setting = self.law(plan), self.setting
        x, y = setting.inputs.from_box(law.x), setting.targets.from_box(law.y)
        return setting.shaped_like(like, x, y, law.weights)
