"""How large a robust problem may be."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from dro_transformer._support import Floats, LimitError, distinct_rows, format_count
from dro_transformer.data import Dataset
from dro_transformer.layers import from_levels
from dro_transformer.measures import GroundCost, Law, MeasureLaw
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Plan

QUICK_INPUTS = 6 * 10**6  # grid sequences among which the exact worst case takes under a second
CLOSABLE_DIGITS = 11  # of the number of inputs, up to which branch and bound can be expected to end
MAX_TABLE = 2**25  # distances that are tabulated, from each sample to each place its mass may go
MAX_MEASURE_WORK = 10**7  # distances between measures, times the square of their resolution
MAX_LP_VARIABLES = 10**6


def input_count(setting: Setting) -> int:
    """Return the number of grid inputs that a sample can reach."""
    return int(math.prod(setting.grid.levels[setting.movable].tolist()) ** setting.tokens)


def input_digits(setting: Setting) -> float:
    """Return the decimal logarithm of `input_count`."""
    return float(setting.tokens * np.log10(setting.grid.levels[setting.movable]).sum())


def require_table(samples: int, places: int, what: str, remedy: str) -> None:
    """Refuse a table of distances from `samples` to `places` that is past the limit."""
    if samples * places > MAX_TABLE:
        raise LimitError(
            f"{format_count(samples)} samples and {format_count(places)} {what} need "
            f"{format_count(samples * places)} distances, above the limit of {MAX_TABLE:,}. "
            f"{remedy}"
        )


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
    from dro_transformer.robust.exact.kernels import matched_costs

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
