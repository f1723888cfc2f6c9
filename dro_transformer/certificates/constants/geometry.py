"""The sizes of the box, the grid and the space of samples, on which every constant rests."""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Ints
from dro_transformer.layers import TIE_NUDGE
from dro_transformer.model import Setting


@dataclass(frozen=True)
class Geometry:
    """A setting, and whether a ball lets samples be any quantized `measures`."""

    setting: Setting
    measures: bool = False

    def __post_init__(self) -> None:
        if self.measures:
            self.setting.require_movable_positions("support='measures'", "Use 'sequences'.")

    @property
    def equal_masses(self) -> bool:
        return self.setting.resolution % self.setting.tokens == 0

    @property
    def keeps_positions(self) -> bool:
        """Whether no optimal plan between two samples moves mass to another position."""
        return self.setting.matched and self.equal_masses and not self.measures

    @property
    def atoms(self) -> int:
        """``N'``: an optimal plan moves mass in multiples of ``1 / N'``."""
        if self.equal_masses and not self.measures:
            return self.setting.tokens
        return math.lcm(self.setting.tokens, self.setting.resolution)

    @property
    def diameter(self) -> float:
        """``D_X``, the largest distance between two measures."""
        setting = self.setting
        if self.keeps_positions:
            return setting.diameter
        travel = math.sqrt(setting.position_weight) * (1 - 1 / setting.tokens)
        return math.hypot(setting.diameter, travel)

    @property
    def least_distance(self) -> float:
        """``t_min``, the least nonzero distance between two quantized measures."""
        setting = self.setting
        step = float(setting.grid.step.min())
        if self.keeps_positions:
            return step / math.sqrt(setting.tokens)
        if setting.position_weight > 0:
            step = min(step, math.sqrt(setting.position_weight) / setting.tokens)
        return step / math.sqrt(setting.resolution)

    @property
    def state_error(self) -> float:
        """``ε_s``, the farthest that the grid moves a token."""
        return (0.5 + TIE_NUDGE) * math.hypot(*self.setting.grid.step)

    @property
    def measure_error(self) -> float:
        """``ε_m``, the farthest that rounding the masses moves a sequence."""
        if self.equal_masses:
            return 0.0
        return self.diameter * math.sqrt(self.setting.tokens / (4 * self.setting.resolution))

    @property
    def log_sample_count(self) -> float:
        """``ln |Z|``. Coordinates that are constant or not scored do not tell samples apart."""
        setting, levels = self.setting, self.setting.grid.levels
        if self.measures:
            return 2 * self._log_measure_count(levels)
        inputs, targets = np.log(levels[: setting.input_dim]), np.log(levels[setting.scored])
        return float(setting.tokens * inputs.sum() + self._scored_tokens * targets.sum())

    @property
    def emphasis(self) -> float:
        """``s``: the most that a distance between outputs grows when only scored tokens count."""
        return math.sqrt(self.setting.tokens / self._scored_tokens)

    @property
    def _scored_tokens(self) -> int:
        return int(self.setting.loss.scored_tokens.sum())

    def _log_measure_count(self, levels: Ints) -> float:
        """Return ``ln C(ℓ + X - 1, ℓ)`` factor by factor, since ``X`` may exceed any float."""
        log_cells = math.log(self.setting.tokens) + np.log(levels).sum()
        units = np.arange(1, self.setting.resolution)
        factors = np.logaddexp(log_cells, np.log(units)) - np.log(units + 1)
        return float(log_cells + factors.sum())
