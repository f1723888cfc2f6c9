"""The supports of all pairs of sequences, on the grid and in the box, and their adversaries."""

from functools import cached_property

import numpy as np

from dro_transformer._support import Floats, InputError
from dro_transformer.data import Dataset
from dro_transformer.layers import KERNELS, TIE_NUDGE, from_levels, in_steps, to_levels
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Plan, Points
from dro_transformer.robust.exact.enumeration import Enumeration
from dro_transformer.robust.relaxed.ascent import PerturbationSet, TriangleAttack
from dro_transformer.robust.support import (
    CLOSABLE_DIGITS,
    QUICK_INPUTS,
    Support,
    input_count,
    input_digits,
    linear_change,
    linear_gain,
)


class Sequences(Support):
    """Mass may go to any pair of grid sequences that has the same unmovable coordinates.

    With a linear path, a sample's target is its residual, rounded. A move of the input changes the
    prediction by the path's exact amount, which is not rounded again. A residual outside the box
    stays as it is, unless it moves to the grid.
    """

    name = "sequences"
    words = "around the data rounded to the grid, over all grid sequences"
    half_cell = 0.0  # how many steps from a level an input may be, and still count as being at it

    @property
    def quick(self) -> bool:
        return bool(self.setting.matched and input_count(self.setting) <= QUICK_INPUTS)

    def attack(self, network: Network) -> Attack:
        """Choose the adversary: the first that covers the model and the size of the problem."""
        gain = linear_gain(self.setting)
        if gain or self.cost.moves_targets:
            network.setting.loss.require_quadratic(f"support={self.name!r}")
        if self._enumeration is not None:
            return self._enumeration.attack(network, self.placed)
        network.setting.loss.require_quadratic(f"support={self.name!r} on a grid of this size")
        KERNELS.require(self.setting.layer)
        perturbations = PerturbationSet(network, self.centre, self.cost, on_grid=not self.raw)
        attack: Attack
        if self.is_relaxed(self.setting):
            from dro_transformer.robust.relaxed.tokenwise import TokenwiseAttack

            attack = TokenwiseAttack(perturbations)
        else:
            from dro_transformer.robust.exact.branching import BranchAndBound

            attack = BranchAndBound(network, self.centre, self.cost, self.half_cell, self.placed)
        return TriangleAttack(perturbations, attack) if gain else attack

    @staticmethod
    def is_relaxed(setting: Setting) -> bool:
        """Tell whether there are too many inputs for branch and bound, and a relaxation applies."""
        too_many = not setting.quantized or input_digits(setting) > CLOSABLE_DIGITS
        return setting.matched and too_many

    @cached_property
    def _enumeration(self) -> Enumeration | None:
        """The list of all moves, if it is short. A linear path is not constant on a cell."""
        given = self.setting, self.centre, self.cost
        finite = self.setting.quantized and not (self.raw and linear_gain(self.setting))
        return Enumeration(*given, self.half_cell) if finite and Enumeration.fits(*given) else None

    def placed(self, points: Points) -> Points:
        """Convert atoms from the inputs' levels and the targets' steps to values in the box."""
        grid, (cells, steps) = self.setting.grid, points.atoms.swapaxes(0, 1)
        x, y = self.centre.x[points.samples], self.centre.y[points.samples]
        ends = np.minimum(grid.low, y), np.maximum(grid.high, y)
        targets = np.where(steps == in_steps(grid, y), y, np.clip(from_levels(grid, steps), *ends))
        return points._replace(atoms=np.stack([self._inputs_at(cells, x), targets], axis=1))

    def _inputs_at(self, cells: Floats, x: Floats) -> Floats:
        """Return the allowed inputs nearest to `x` that round to the levels `cells`."""
        return from_levels(self.setting.grid, cells)

    def law(self, plan: Plan) -> Law:
        x, y = plan.points.atoms.swapaxes(0, 1)
        change = linear_change(self.setting, x - self.centre.x[plan.points.samples])
        return Law(x, y - change, plan.masses)

    def in_units(self, plan: Plan) -> Dataset:
        x, y = self.setting.from_box(self.law(plan))
        return self.setting.shaped_like(self.data, x, y, plan.masses)


class Continuous(Sequences):
    """Mass may go from the raw data to any inputs and targets in the box.

    A value outside the box is taken as it is, and may go anywhere between there and the box too.
    At order 2 with fixed targets, inputs may go anywhere: only a linear path sees the difference.
    The quantized model is constant on each cell of inputs, so a cell offers its output at the
    distance to its closure. The atoms of a law lie just inside their cells.
    """

    name, raw = "continuous", True
    words = "around the raw data, anywhere in the box"

    def __init__(self, setting: Setting, data: Dataset, cost: GroundCost):
        if not setting.keeps_positions:
            raise InputError(
                "support='continuous' needs tokens of equal mass that are matched by position. "
                "Leave position_weight= and resolution= at their defaults."
            )
        super().__init__(setting, data, cost)
        # How many steps round-off can move an input, in the box or in the user's units.
        grid, units = setting.grid, setting.inputs
        far = np.maximum(abs(units.low), abs(units.high)) / (units.scale * grid.step[: units.width])
        steps = max(far.max(), (np.maximum(-grid.low, grid.high) / grid.step).max())
        self._round_off = 2.0**-48 * float(steps)
        self.half_cell = 0.5 + self._round_off

    def _inputs_at(self, cells: Floats, x: Floats) -> Floats:
        grid = self.setting.grid
        side = np.sign(to_levels(grid, x) - cells)
        entered = from_levels(grid, cells - TIE_NUDGE + side * (0.5 - self._round_off))
        return np.where(side == 0, x, entered)

    def in_units(self, plan: Plan) -> Dataset:
        """What has not moved is copied from the data, so that not even round-off changes it."""
        setting, data, origins = self.setting, self.data, plan.points.samples
        x, y = setting.from_box(self.law(plan))
        inputs, targets = plan.points.atoms.swapaxes(0, 1)
        x = np.where((inputs == self.centre.x[origins])[..., : x.shape[2]], data.x[origins], x)
        y = np.where((targets == self.centre.y[origins])[..., : y.shape[2]], data.y[origins], y)
        return setting.shaped_like(data, x, y, plan.masses)
