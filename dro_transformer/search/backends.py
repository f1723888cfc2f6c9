"""The search's arithmetic in NumPy and in torch, and the choice of a back end.

The NumPy back end calls the definitions of the layer and the loss. So it runs any of them, needs no
compiling, and is the oracle for the others, which run only the options that they list.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import (
    Array,
    Bools,
    Floats,
    Ids,
    InputError,
    Ints,
    Levels,
    distinct_rows,
    require_extra,
)
from dro_transformer.layers import MAX_LEVELS, TORCH, Weights, from_levels, round_off, torch_level
from dro_transformer.search.objective import Objective

_SCORES_AT_ONCE = 2**17
_SHARED = 8  # sequences for each node: about what pruning leaves of a policy's samples
_SHRINK = 1 - 1e-13  # so that the order of a sum cannot lift a bound above the value

_GPU_SCORES_AT_ONCE = 2**23


class Backend:
    """The operations that the search spends its time in. The other back ends override them."""

    compiled = False  # if so it can screen, and its bounds allow for float32's round-off
    shares_moves = True

    def __init__(self, objective: Objective):
        self.objective, self.setting = objective, objective.setting
        self.batch = max(_SCORES_AT_ONCE // self.setting.tokens**2, 1)

    def load(self) -> None:
        """Have the back end's kernels compiled or loaded, if it has any."""

    def prepare(self, weights: Weights) -> Any:
        """Bring stacked actions into the form that `advance` and `bound_last` take."""
        return weights

    def count(self, actions: Any) -> int:
        """Return how many actions were prepared."""
        return len(actions.W)

    def advance(self, actions: Any, table: Levels) -> Levels:
        """Apply each action to each sequence, in the shape (actions, sequences, tokens, dim)."""
        count, width = self.count(actions), max(self.batch // len(table), 1)
        parts = np.split(np.arange(count), range(width, count, width))
        return np.concatenate([self.move(actions, part, table) for part in parts])

    def bound_last(
        self, actions: Any, table: Levels, ids: Ids, wanted: Bools, threshold: float
    ) -> tuple[Floats, int]:
        """Bound from below the objective of each last action from each node, a row of `ids`.

        Return the bounds, of shape (actions, nodes), and how many losses they took. A bound may be
        infinite if it is not `wanted`, or the objective is above the threshold.
        """
        samples, weights, starts = self.objective.schedule
        # Where nodes share few sequences, it is quicker to move them all once.
        shared = (
            self.shares_moves
            and len(table) <= _SHARED * len(ids)
            and len(table) * self.count(actions) <= 8 * self.batch
        )
        moved = from_levels(self.setting.grid, self.advance(actions, table)) if shared else None
        bounds, pairs, work = np.full(wanted.size, np.inf), np.flatnonzero(wanted), 0
        for alive in np.split(pairs, range(self.batch, len(pairs), self.batch)):
            bound = np.zeros(len(alive))
            for start, end in itertools.pairwise(starts.tolist()):
                partial = np.zeros(len(alive))
                while start < end and len(alive):
                    # Take more samples at once as few policies are left.
                    entries = slice(start, min(start + max(self.batch // 8 // len(alive), 1), end))
                    action, node = np.divmod(alive, len(ids))
                    sequences, own = ids[node[:, None], samples[entries]], samples[entries]
                    if moved is None:
                        losses = self.losses(actions, action, table[sequences], own)
                    else:
                        outputs = moved[action[:, None], sequences]
                        losses = self.setting.loss(outputs, self.objective.y[own])
                    partial = partial + _SHRINK * (losses @ weights[entries])
                    work, start, keep = work + losses.size, entries.stop, partial <= threshold
                    alive, partial, bound = alive[keep], partial[keep], bound[keep]
                bound = np.maximum(bound, partial)
            bounds[alive] = bound
        return bounds.reshape(-1, len(ids)), work

    def branch(
        self, ids: Ids, transitions: Ids, wanted: Bools, threshold: float
    ) -> tuple[Ids, Ints]:
        """Return the `wanted` children of some nodes, and ``node * actions + action`` for each.

        `ids` (nodes, samples) and `transitions` (actions, sequences) index sequences. Children that
        are sure to pass the threshold may be left out.
        """
        nodes, actions = np.nonzero(wanted)
        return transitions[actions[:, None], ids[nodes]], np.flatnonzero(wanted)

    def distinct(self, rows: Array) -> tuple[Ids, Ids]:
        """Return the first row of each kind, in order of appearance, and each row's kind."""
        return distinct_rows(rows)

    def move(self, actions: Any, chosen: Ints, levels: Levels) -> Levels:
        """Apply each `chosen` action to all sequences, or to its own row of them."""
        weights = actions.map(lambda weight: weight[chosen, None])
        return self.setting.layer.advance(levels, weights)

    def losses(self, actions: Any, chosen: Ints, levels: Levels, samples: Ids) -> Floats:
        """Bound from below the losses after `move`, against the targets of `samples`."""
        outputs = from_levels(self.setting.grid, self.move(actions, chosen, levels))
        return self.setting.loss(outputs, self.objective.y[samples])


class _OnDevice(NamedTuple):
    """Stacked actions as tensors and as arrays, and a bound on their round-off in grid steps."""

    device: Weights
    host: Weights
    margin: float


class TorchBackend(Backend):
    """Layers and losses in float64 torch, for a GPU. The `host` back end keeps the nodes."""

    shares_moves = False

    def __init__(self, host: Backend, device: str):
        import torch

        super().__init__(objective := host.objective)
        self._torch, self._host = torch, host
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
        self._step_costs = self._tensor(loss.step_costs)
        self._targets = self._tensor(objective.steps)
        if self._device.type != "cpu":
            self.batch = max(_GPU_SCORES_AT_ONCE // self.setting.tokens**2, 1)

    def prepare(self, weights: Weights) -> Any:
        """Return the weights on the host and on the device, and their round-off in grid steps."""
        margin = min(round_off(self.setting.layer, weights), MAX_LEVELS)
        return _OnDevice(weights.map(self._tensor), weights, margin)

    def count(self, actions: Any) -> int:
        return len(actions.host.W)

    def branch(
        self, ids: Ids, transitions: Ids, wanted: Bools, threshold: float
    ) -> tuple[Ids, Ints]:
        return self._host.branch(ids, transitions, wanted, threshold)

    def distinct(self, rows: Array) -> tuple[Ids, Ids]:
        return self._host.distinct(rows)

    def move(self, actions: Any, chosen: Ints, levels: Levels) -> Levels:
        return np.asarray(self._move(actions, chosen, levels).int().cpu().numpy(), np.uint16)

    def losses(self, actions: Any, chosen: Ints, levels: Levels, samples: Ids) -> Floats:
        """Return the losses if matched, and otherwise the cost of the nearest partners."""
        outputs, targets = self._move(actions, chosen, levels), self._targets[samples.astype(int)]
        if self.setting.matched:
            return np.asarray(
                ((outputs - targets) ** 2 @ self._step_costs @ self._masses).cpu().numpy()
            )
        cost = (
            outputs.unsqueeze(-2) - targets.unsqueeze(-3)
        ) ** 2 @ self._step_costs + self._travel
        sent, received = cost.amin(dim=-1) @ self._masses, cost.amin(dim=-2) @ self._masses
        return np.asarray(sent.maximum(received).cpu().numpy())

    def _tensor(self, array: Array) -> Any:
        return self._torch.from_numpy(array.astype(np.float64)).to(self._device)

    def _move(self, actions: Any, chosen: Ints, levels: Levels) -> Any:
        """Do `move` on the device. The host settles the sequences that round-off could decide."""
        tokens = self._low + self._tensor(levels) * self._step
        weights = actions.device.map(lambda weight: weight[chosen][:, None])
        moved = self.setting.layer.unclipped(tokens, weights, self._torch)
        low, high = (
            torch_level(moved + side * self._step, self._low, self._high, self._step)
            for side in (-actions.margin, actions.margin)
        )
        rows, sequences = np.nonzero((low != high).flatten(2).any(dim=2).cpu().numpy())
        if len(rows):
            doubtful = np.broadcast_to(levels, low.shape)[rows, sequences, None]
            exact = super().move(actions.host, chosen[rows], doubtful)
            low[rows, sequences] = self._tensor(exact[:, 0])
        return low


def make_backend(objective: Objective, device: str | None) -> Backend:
    """Return the back end for a device, or the NumPy one if that lacks the layer or the loss."""
    layer, loss = objective.setting.layer, objective.setting.loss
    covered = layer.has_kernels if device is None else TORCH.covers(layer)
    if device == "numpy" or not (covered and loss.quadratic):
        return Backend(objective)
    if device is not None:
        require_extra("torch", f"A search on the device {device!r}")
    from dro_transformer.search.kernels import CompiledBackend

    host = CompiledBackend(objective)
    return host if device is None else TorchBackend(host, device)
