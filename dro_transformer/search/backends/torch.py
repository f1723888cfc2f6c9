"""The search's layers and losses in float64 torch, for a GPU. Importing this loads torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dro_transformer._support import Array, Floats, Ids, InputError, Ints, Levels
from dro_transformer.layers import Weights, round_off
from dro_transformer.layers.torch import torch_level
from dro_transformer.search.backends.compiled import CompiledBackend
from dro_transformer.search.backends.plain import Backend
from dro_transformer.search.objective import Objective

_GPU_SCORES_AT_ONCE = 2**23


class TorchBackend(CompiledBackend):
    """The host keeps the nodes, and the device applies the layers."""

    has_sieve = shares_moves = False
    advance, screen = Backend.advance, Backend.screen

    def __init__(self, objective: Objective, device: str):
        super().__init__(objective)
        try:
            self._device = torch.device(device)
            torch.ones(1, dtype=torch.float64, device=self._device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"device={device!r} cannot compute in float64 here ({cause}). Name a device that "
                "torch can use, such as 'cuda' or 'cpu', or leave the option out."
            ) from None
        grid, loss, metric = self.setting.grid, self.setting.loss, self.setting.metric
        self._low, self._high, self._step = map(self._tensor, (grid.low, grid.high, grid.step))
        self._masses, self._travel = self._tensor(loss.masses), self._tensor(metric.travel)
        self._prices, self._targets = self._tensor(loss.prices), self._tensor(objective.steps)
        if self._device.type != "cpu":
            self.batch = max(_GPU_SCORES_AT_ONCE // self.setting.tokens**2, 1)

    def prepare(self, weights: Weights) -> Any:
        if round_off(self.setting.layer, weights):  # only the host's form settles such levels
            return weights
        return [self._tensor(weight) for weight in weights]

    def move(self, actions: Any, chosen: Ints, levels: Levels) -> Levels:
        return self._move(actions, chosen, levels).int().cpu().numpy().astype(np.uint16)

    def losses(self, actions: Any, chosen: Ints, levels: Levels, samples: Ids) -> Floats:
        """Return the losses if matched, and otherwise the cost of the nearest partners."""
        outputs, targets = self._move(actions, chosen, levels), self._targets[samples.astype(int)]
        if self.setting.matched:
            return ((outputs - targets) ** 2 @ self._prices @ self._masses).cpu().numpy()
        cost = (outputs.unsqueeze(-2) - targets.unsqueeze(-3)) ** 2 @ self._prices + self._travel
        sent, received = cost.amin(dim=-1) @ self._masses, cost.amin(dim=-2) @ self._masses
        return torch.maximum(sent, received).cpu().numpy()

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.float64)).to(self._device)

    def _move(self, actions: Any, chosen: Ints, levels: Levels) -> Tensor:
        if isinstance(actions, Weights):
            return self._tensor(super().move(actions, chosen, levels))
        tokens = self._low + self._tensor(levels) * self._step
        moved = self.setting.layer.unclipped(tokens, [w[chosen][:, None] for w in actions], torch)
        return torch_level(moved, self._low, self._high, self._step)
