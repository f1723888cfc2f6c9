"""The search's arithmetic in kernels. Importing this loads numba."""

from functools import cached_property

import numpy as np

from dro_transformer._support import Array, Bools, Floats, Ids, Ints, Levels, as_words
from dro_transformer.layers import Layers, Weights, pack
from dro_transformer.layers.compiled import COLUMNS, advance, new_table, new_workspace
from dro_transformer.search.backends.kernels import (
    Queue,
    Scoring,
    list_children,
    number_rows,
    screen,
)
from dro_transformer.search.backends.plain import Backend


class CompiledBackend(Backend):
    has_sieve = True

    def prepare(self, weights: Weights) -> Layers:
        return pack(self.setting.layer, weights)

    def advance(self, actions: Layers, table: Levels) -> Levels:
        return advance(actions, table)

    def screen(
        self, actions: Layers, table: Levels, ids: Ids, wanted: Bools, threshold: float
    ) -> tuple[Floats, int]:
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
        schedule = self.objective.schedule
        return bounds, screen(
            actions.fast, *nodes, schedule, self.scoring, threshold, queue, wanted, bounds
        )

    def branch(
        self, ids: Ids, transitions: Ids, wanted: Bools, threshold: float
    ) -> tuple[Ids, Ints]:
        children = np.empty((wanted.size, ids.shape[1]), np.uint32)
        kept = np.empty(wanted.size, np.int64)
        pool = self.objective.schedule, self.objective.features
        count = list_children(ids, transitions, wanted, *pool, threshold, children, kept)
        return children[:count], kept[:count]

    def distinct(self, rows: Array) -> tuple[Ids, Ids]:
        slots = np.full(1 << (2 * len(rows)).bit_length(), -1, np.int32)
        first, kinds = np.empty(len(rows), np.uint32), np.empty(len(rows), np.uint32)
        count = number_rows(np.require(as_words(rows), requirements="W"), slots, first, kinds)
        return first[:count], kinds

    @cached_property
    def scoring(self) -> Scoring:
        setting, steps = self.setting, self.objective.steps.reshape(len(self.objective), -1)
        unit = setting.diameter**2
        prices, travel = setting.loss.prices / unit, np.minimum(setting.metric.travel / unit, 1e6)
        # Tiny terms are dropped, since float32 does not round them to a relative error.
        prices[prices < 1e-30], travel[travel < 1e-30] = 0.0, 0.0
        roundings = setting.tokens + setting.dim + 8
        if (offsets := steps - (levels := np.rint(steps))).any():
            # A target off the grid moves towards its level, to a number that float32 holds. It
            # leaves other levels by less than a quantum, and they are half a step away or more.
            quantum = 2.0 ** (int(setting.grid.levels.max()).bit_length() - 23)
            steps = levels + np.trunc(offsets / quantum) * quantum
            roundings += int(4 * quantum * 2**23)
        arrays = (steps, prices, setting.loss.masses, travel)
        singles = (np.array(array, np.float32, order="C") for array in arrays)
        return Scoring._make([*singles, unit * (1 - roundings * 2.0**-23), setting.matched])
