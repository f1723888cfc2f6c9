"""The supports of all pairs of sequences: on the grid, and anywhere in the box."""

from functools import cached_property

import numpy as np

from dro_transformer._support import Floats, InputError
from dro_transformer.data import Dataset
from dro_transformer.layers import TIE_NUDGE, clip_to, from_levels, in_steps, to_levels
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting, Units
from dro_transformer.robust.envelopes import Attack, Plan, Points
from dro_transformer.robust.exact.enumeration import Inputs, PlainAttack
from dro_transformer.robust.relaxed.ascent import Territory
from dro_transformer.robust.support import QUICK_INPUTS, Support, input_count


class Sequences(Support):
    """Mass may go to any pair of grid sequences that has the same unmovable coordinates."""

    name = "sequences"
    words = "around the data rounded to the grid, over all grid sequences"

    @property
    def reach(self) -> float:
        """How many steps from a level an input may be, and still count as being at it."""
        return 0.0

    def placed(self, points: Points) -> Points:
        """Bring atoms from the inputs' levels and the targets' steps into the form for `law`."""
        return points

    @property
    def quick(self) -> bool:
        return bool(self.setting.matched and input_count(self.setting) <= QUICK_INPUTS)

    @cached_property
    def _few_inputs(self) -> Inputs | None:
        given = self.setting, self.centre, self.cost
        return Inputs(*given, self.reach) if Inputs.are_few(*given) else None

    def attack(self, network: Network) -> Attack:
        if self._few_inputs is not None:
            return PlainAttack(network, self._few_inputs, self.placed)
        from dro_transformer.robust.exact.branching import SequenceAttack
        from dro_transformer.robust.relaxed.combined import Combined
        from dro_transformer.robust.relaxed.tokenwise import TokenwiseAttack

        layer = self.setting.layer
        if not (layer.has_kernels and layer.monotone and self.setting.loss.quadratic):
            raise InputError(
                f"support={self.name!r} needs a compiled, monotone layer and the squared loss, "
                f"which activation={layer.activation!r} does not give. Give a Dataset of scenarios."
            )
        territory = Territory(network, self.centre, self.cost, on_grid=not self.raw)
        if not self.setting.quantized:
            return TokenwiseAttack(territory)
        exact = SequenceAttack(network, self.centre, self.cost, self.reach, self.placed)
        return Combined(exact, territory) if self.setting.matched and not self.quick else exact


class Continuous(Sequences):
    """Mass may go from the raw data to any inputs and targets in the box.

    The quantized model is constant on each cell of inputs, so a cell offers its output at the
    distance to its closure. Its atoms are real values, just inside the cells.
    """

    name, raw = "continuous", True
    words = "around the raw data, anywhere in the box"

    def __init__(self, setting: Setting, samples: Law, cost: GroundCost):
        if not setting.matched or setting.resolution % setting.tokens:
            raise InputError(
                "support='continuous' needs tokens of equal mass that are matched by position. "
                "Leave position_weight= and resolution= at their defaults."
            )
        super().__init__(setting, samples, cost)
        # How many steps round-off can move an input, in the box or in the user's units.
        grid, units = setting.grid, setting.inputs
        far = np.maximum(abs(units.low), abs(units.high)) / (units.scale * grid.step[: units.width])
        self._blur = 2.0**-48 * max(far.max(), (np.maximum(-grid.low, grid.high) / grid.step).max())

    @property
    def reach(self) -> float:
        return 0.5 + float(self._blur)

    def placed(self, points: Points) -> Points:
        grid, (origins, _, _, atoms) = self.setting.grid, points
        x, y, (cells, targets) = (
            self.centre.x[origins],
            self.centre.y[origins],
            atoms.swapaxes(0, 1),
        )
        side = np.sign(to_levels(grid, x) - cells)
        entered = from_levels(grid, cells - TIE_NUDGE + side * (0.5 - self._blur))
        moved = np.where(targets == in_steps(grid, y), y, clip_to(grid, from_levels(grid, targets)))
        return points._replace(atoms=np.stack([np.where(side == 0, x, entered), moved], axis=1))

    def law(self, plan: Plan) -> Law:
        return Law(plan.points.atoms[:, 0], plan.points.atoms[:, 1], plan.masses)

    def in_units(self, plan: Plan, like: Dataset) -> Dataset:
        """What has not moved is copied from the data, so that not even round-off changes it."""
        law, origins, setting = self.law(plan), plan.points.samples, self.setting

        def side(units: Units, now: Floats, before: Floats, raw: Floats) -> Floats:
            kept = (now == before[origins])[..., : units.width]
            return np.where(kept, np.clip(raw[origins], units.low, units.high), units.from_box(now))

        x = side(setting.inputs, law.x, self.centre.x, like.x)
        y = side(setting.targets, law.y, self.centre.y, like.y)
        return setting.shaped_like(like, x, y, law.weights)
