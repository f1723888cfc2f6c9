"""The search's two operations as batched float64 torch, for a GPU. Importing this loads torch."""

import itertools

import numpy as np
import torch
from torch import Tensor

from dro_transformer._support import Array, Floats, Ids, InputError, Levels
from dro_transformer.layers import Weights
from dro_transformer.layers.torch import torch_layer, torch_level
from dro_transformer.search.objective import Objective

_CPU_SCORES_AT_ONCE = 2**19
_GPU_SCORES_AT_ONCE = 2**23
_SHRINK = 1 - 1e-13  # so that the order of a sum cannot lift a bound above the value


class TorchBackend:
    def __init__(self, objective: Objective, device: str):
        try:
            self._device = torch.device(device)
            torch.ones(1, dtype=torch.float64, device=self._device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise InputError(
                f"device={device!r} cannot compute in float64 here ({cause}). Name a device that "
                "torch can use, such as 'cuda' or 'cpu', or leave the option out."
            ) from None
        self._objective, setting, grid = objective, objective.setting, objective.setting.grid
        self._low, self._high, self._step = map(self._tensor, (grid.low, grid.high, grid.step))
        self._masses, self._travel = self._tensor(setting.masses()), self._tensor(setting.travel)
        self._prices = self._tensor(grid.step**2 * setting.scored)
        self._targets = self._tensor(objective.y)
        scores = _CPU_SCORES_AT_ONCE if self._device.type == "cpu" else _GPU_SCORES_AT_ONCE
        self._batch = max(scores // setting.tokens**2, 1)

    def prepare(self, weights: Weights) -> list[Tensor]:
        return [self._tensor(weight) for weight in weights]

    def advance(self, actions: list[Tensor], table: Levels) -> Levels:
        levels, width = self._tensor(table), max(self._batch // len(table), 1)
        moved = [
            self._move(levels, [weight[start : start + width, None] for weight in actions]).int()
            for start in range(0, len(actions[0]), width)
        ]
        return torch.cat(moved).cpu().numpy().astype(np.uint16)

    def screen(
        self, actions: list[Tensor], table: Levels, ids: Ids, threshold: float
    ) -> tuple[Floats, int]:
        samples, weights, starts = self._objective.schedule
        levels, order, shares = (
            self._tensor(table),
            self._tensor(samples).long(),
            self._tensor(weights),
        )
        sequences, size = self._tensor(ids).long(), len(actions[0]) * len(ids)
        bounds, work = torch.full((size,), torch.inf, dtype=torch.float64, device=self._device), 0
        for alive in torch.split(torch.arange(size, device=self._device), self._batch):
            bound = torch.zeros_like(bounds[alive])
            for start, end in itertools.pairwise(starts.tolist()):
                partial = torch.zeros_like(bound)
                while start < end and len(alive):
                    # Take more samples at once as few policies are left, to keep the device busy.
                    entries = slice(start, min(start + max(self._batch // 8 // len(alive), 1), end))
                    action, node = alive // len(ids), alive % len(ids)
                    inputs = levels[sequences[node[:, None], order[entries]]]
                    outputs = self._move(inputs, [weight[action, None] for weight in actions])
                    losses = self._bound_losses(outputs, self._targets[order[entries]])
                    partial = partial + _SHRINK * (losses @ shares[entries])
                    work, start, keep = work + losses.numel(), entries.stop, partial <= threshold
                    alive, partial, bound = alive[keep], partial[keep], bound[keep]
                bound = torch.maximum(bound, partial)
            bounds[alive] = bound
        return bounds.reshape(-1, len(ids)).cpu().numpy(), work

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array.astype(np.float64)).to(self._device)

    def _move(self, levels: Tensor, weights: list[Tensor]) -> Tensor:
        setting, tokens = self._objective.setting, self._low + levels * self._step
        moved = torch_layer(tokens, self._masses, weights, setting.beta, setting.activation)
        return torch_level(moved, self._low, self._high, self._step)

    def _bound_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the losses if matched, and otherwise the cost of the nearest partners."""
        if self._objective.setting.matched:
            return (outputs - targets) ** 2 @ self._prices @ self._masses
        cost = (outputs.unsqueeze(-2) - targets.unsqueeze(-3)) ** 2 @ self._prices + self._travel
        return torch.maximum(cost.amin(dim=-1) @ self._masses, cost.amin(dim=-2) @ self._masses)
