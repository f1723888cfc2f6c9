"""The two operations that the search spends its time in, and their compiled form."""

from typing import Any, Protocol

import numpy as np

from dro_transformer._arrays import Floats, Ints, Levels
from dro_transformer._extras import require_extra
from dro_transformer.control._objective import Objective
from dro_transformer.layers._layer import Weights
from dro_transformer.layers._packing import Layers


class Backend(Protocol):
    def prepare(self, weights: Weights) -> Any:
        """Bring stacked actions into the form that the other two methods take."""

    def advance(self, actions: Any, table: Levels) -> Levels:
        """Apply each action to each sequence, giving the shape (actions, sequences, tokens, dim)."""

    def screen(
        self, actions: Any, table: Levels, ids: Ints, threshold: float
    ) -> tuple[Floats, int]:
        """Bound from below the objective of each last action from each node, a row of `ids`.

        Return the bounds, of shape (actions, nodes), and how many losses they took. A bound may be
        infinite if the objective is above the threshold.
        """


class CompiledBackend:
    def __init__(self, objective: Objective):
        self._objective = objective

    def prepare(self, weights: Weights) -> Layers:
        return self._objective.setting.pack(weights)

    def advance(self, actions: Layers, table: Levels) -> Levels:
        from dro_transformer.layers._kernels import advance

        return advance(actions, table)

    def screen(
        self, actions: Layers, table: Levels, ids: Ints, threshold: float
    ) -> tuple[Floats, int]:
        from dro_transformer.control._kernels import Queue, screen
        from dro_transformer.layers._kernels import COLUMNS, new_table, new_workspace

        _, tokens, dim = table.shape
        x, y, low, high = (new_table(tokens * dim) for _ in range(4))
        losses = new_table(1, len(ids) + 2 * COLUMNS)
        queue = Queue(x, y, low, high, new_workspace(actions).lanes, new_table(tokens), losses)
        levels = table.reshape(len(table), -1).astype(np.float32)
        bounds = np.full((len(actions.fast.V), len(ids)), np.inf)
        schedule, scoring = self._objective.schedule, self._objective.scoring
        work = screen(
            actions.fast, levels, ids.T.copy(), schedule, scoring, threshold, queue, bounds
        )
        return bounds, work


def make_backend(objective: Objective, device: str | None) -> Backend:
    if device is None:
        return CompiledBackend(objective)
    require_extra("torch", f"A search on the device {device!r}")
    from dro_transformer.control._torch_backend import TorchBackend

    return TorchBackend(objective, device)
