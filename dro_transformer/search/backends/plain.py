"""The search's arithmetic in NumPy, on the definitions of the layer and the loss.

It needs no compiling, it is the oracle for the kernels, and it runs any layer and any loss.
"""

import itertools
from typing import Any

import numpy as np

from dro_transformer._support import Array, Bools, Floats, Ids, Ints, Levels, distinct_rows
from dro_transformer.layers import Weights, from_levels
from dro_transformer.search.objective import Objective

_SCORES_AT_ONCE = 2**17
_SHARED = 8  # sequences for each node: about what pruning leaves of a policy's samples
SHRINK = 1 - 1e-13  # so that the order of a sum cannot lift a bound above the value


class Backend:
    """The operations that the search spends its time in. The other back ends override them."""

    has_sieve = False
    shares_moves = True

    def __init__(self, objective: Objective):
        self.objective, self.setting = objective, objective.setting
        self.batch = max(_SCORES_AT_ONCE // self.setting.tokens**2, 1)

    def prepare(self, weights: Weights) -> Any:
        """Bring stacked actions into the form that `advance` and `screen` take."""
        return weights

    def advance(self, actions: Any, table: Levels) -> Levels:
        """Apply each action to each sequence, in the shape (actions, sequences, tokens, dim)."""
        count, width = len(actions[0]), max(self.batch // len(table), 1)
        parts = np.split(np.arange(count), range(width, count, width))
        return np.concatenate([self.move(actions, part, table) for part in parts])

    def screen(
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
            and len(table) * len(actions[0]) <= 8 * self.batch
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
                    partial = partial + SHRINK * (losses @ weights[entries])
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
        return distinct_rows(rows)

    def move(self, actions: Any, chosen: Ints, levels: Levels) -> Levels:
        """Apply each `chosen` action to all sequences, or to its own row of them."""
        weights = Weights(*(weight[chosen, None] for weight in actions))
        return self.setting.layer.advance(levels, weights)

    def losses(self, actions: Any, chosen: Ints, levels: Levels, samples: Ids) -> Floats:
        """Bound from below the losses after `move`, against the targets of `samples`."""
        outputs = from_levels(self.setting.grid, self.move(actions, chosen, levels))
        return self.setting.loss(outputs, self.objective.y[samples])
