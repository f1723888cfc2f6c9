"""The two operations that the search spends its time in, and their compiled form."""

from typing import Any, Protocol

import numpy as np

from dro_transformer._support import Floats, Ids, Levels, require_extra
from dro_transformer.layers import Layers, Weights
from dro_transformer.search.objective import Objective


class Backend(Protocol):
    def prepare(self, weights: Weights) -> Any:
        """Bring stacked actions into the form that the other two methods take."""

    def advance(self, actions: Any, table: Levels) -> Levels:
        """Apply each action to each sequence, in the shape (actions, sequences, tokens, dim)."""

    def screen(self, actions: Any, table: Levels, ids: Ids, threshold: float) -> tuple[Floats, int]:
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
        from dro_transformer.layers.compiled import advance

        return advance(actions, table)

    def screen(
        self, actions: Layers, table: Levels, ids: Ids, threshold: float
    ) -> tuple[Floats, int]:
        from dro_transformer.layers.compiled import COLUMNS, new_table, new_workspace
        from dro_transformer.search.backends.kernels import Queue, screen

        (_, tokens, dim), room = table.shape, len(ids) + 2 * COLUMNS
        queue = Queue(
            sequences=np.empty(room, np.uint32),
            samples=np.empty(room, np.uint32),
            held=np.full(COLUMNS, -1),
            **{name: new_table(tokens * dim) for name in ("x", "y", "low", "high")},
            work=new_workspace(actions).lanes,
            nearest=new_table(tokens),
            losses=new_table(1, room),
        )
        nodes = table.reshape(len(table), -1).astype(np.float32), ids.T.copy()
        bounds = np.full((len(actions.fast.V), len(ids)), np.inf)
        schedule, scoring = self._objective.schedule, self._objective.scoring
        return bounds, screen(actions.fast, *nodes, schedule, scoring, threshold, queue, bounds)


def make_backend(objective: Objective, device: str | None) -> Backend:
    if device is None:
        return CompiledBackend(objective)
    require_extra("torch", f"A search on the device {device!r}")
    from dro_transformer.search.backends.torch import TorchBackend

    return TorchBackend(objective, device)
