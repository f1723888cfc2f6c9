"""The tree of policies: what all walks through it share, and how large their steps may be."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer.control import Policy
from dro_transformer.layers import ActionSet, family_of, from_levels, weights_at
from dro_transformer.model import Network
from dro_transformer.search.backends.choice import make_backend
from dro_transformer.search.block import Block
from dro_transformer.search.objective import Objective

if TYPE_CHECKING:
    from dro_transformer.layers.compiled import LastLayer

# Sizes of one step, in cells: one sample under one action. They keep a step to a fraction of a
# second, so that the clock and Ctrl-C are heard.
_UPPER_CELLS = 2**20
_LOWER_CELLS = 2**18
_SCREEN_CELLS = 2**23
_JOB_CELLS = 2**27
_EXACT_CELLS = 2**15
_ACTIONS_AT_ONCE = 2**13

_SIEVE_POLICIES = 2**19  # below this the sieve does not repay its compilation
_SIEVE_TOKENS = 32


class Tree:
    """The policies of one objective. Any number of `Walk`s may share it."""

    def __init__(
        self, objective: Objective, sets: Sequence[ActionSet], device: str | None, memory_limit: int
    ):
        self.objective, self.sets = objective, tuple(sets)
        self.device, self.memory_limit = device, memory_limit
        self.backend = make_backend(objective, device)
        self._prepared: dict[tuple[ActionSet, range], Any] = {}
        self._prepared_bytes = 0
        tokens, dim = objective.x.shape[1:]
        hidden = max(family_of(actions).widths[1] for actions in sets)
        # The work of one cell, which is 1 at 4 tokens, 2 coordinates and 4 hidden units.
        pairs = max(actions.heads for actions in sets) * int(objective.setting.layer.visible.sum())
        self.cell_work = max((pairs * (dim + 6) + tokens * dim * (hidden + dim + 6)) / 224, 0.25)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self.objective, self.sets, self.device, self.memory_limit)

    @property
    def policy_count(self) -> int:
        return math.prod(len(actions) for actions in self.sets)

    @cached_property
    def last_layer(self) -> "LastLayer | None":
        """The sieve's table of the last layer, where it applies, fits and pays for its making."""
        setting, last = self.objective.setting, self.sets[-1]
        cells = math.prod(setting.grid.levels.tolist())
        fits = (
            len(last) <= _ACTIONS_AT_ONCE
            and 4 * cells * setting.dim * (len(last) + 16) <= self.memory_limit // 8
        )
        pays = self.policy_count >= max(2 * cells * len(last), _SIEVE_POLICIES)
        if not (
            self.backend.has_sieve
            and setting.matched
            and not setting.layer.causal  # whose tokens have no mean in common
            and setting.tokens <= _SIEVE_TOKENS
            and fits
            and pays
        ):
            return None
        from dro_transformer.layers.compiled import tabulate

        return tabulate(setting.layer, weights_at(last, np.arange(len(last))))

    def root(self) -> Block:
        first, ids = self.backend.distinct(self.objective.x)
        prefixes = np.empty((1, 0), np.int64)
        return Block(
            prefixes, self.objective.x[first], ids[None], range(len(self.sets[0])), 0.0, 1.0
        )

    def pairs_at_once(self, depth: int) -> int:
        """Return how many pairs of a node and an action one step may take at a depth."""
        upper = depth < self.job_depth
        # Half the memory is for blocks: one for each upper depth, and a lower one for each thread.
        room = self.memory_limit // (4 * (len(self.sets) if upper else 8))
        cell_bytes = 64 + 8 * self.objective.x[0].size
        cells = min(
            (_UPPER_CELLS if upper else _LOWER_CELLS) / max(self.cell_work, 1), room / cell_bytes
        )
        return max(int(cells / len(self.objective)), 1)

    @property
    def job_depth(self) -> int:
        """The depth of the blocks that workers get: they do the last two layers."""
        return max(len(self.sets) - 2, 0)

    @property
    def job_pairs(self) -> int:
        """How many pairs of a node and an action make one job."""
        below = len(self.sets[-1]) if len(self.sets) > 1 else 1
        policies = min(
            max(self.policy_count // 8, 2**12),
            int(_JOB_CELLS / max(self.cell_work, 1) / len(self.objective)),
        )
        return max(min(policies // below, 8 * self.pairs_at_once(self.job_depth)), 1)

    def actions_at_once(self, nodes: int) -> int:
        """Return how many last actions to screen at once: a power of two, so that ranges recur."""
        fitting = int(_SCREEN_CELLS / max(self.cell_work, 1) / nodes / (len(self.objective) + 8))
        return min(1 << max(fitting.bit_length() - 1, 0), _ACTIONS_AT_ONCE)

    @property
    def exact_batch(self) -> int:
        """How many policies to evaluate exactly at once."""
        return max(int(_EXACT_CELLS / self.cell_work / len(self.objective)), 1)

    def prepared(self, depth: int, actions: range) -> Any:
        """Return actions in the back end's form, kept while they fit an eighth of the memory."""
        key = self.sets[depth], actions
        if (prepared := self._prepared.get(key)) is None:
            weights = weights_at(self.sets[depth], np.arange(actions.start, actions.stop))
            prepared = self.backend.prepare(weights)
            self._prepared_bytes += 2 * sum(weight.nbytes for weight in weights) + 4096
            if self._prepared_bytes <= self.memory_limit // 8:
                self._prepared[key] = prepared
        return prepared

    def value(self, policy: Policy) -> float:
        setting = self.objective.setting
        layers = [actions[index] for actions, index in zip(self.sets, policy, strict=True)]
        outputs = Network(setting, layers).outputs(from_levels(setting.grid, self.objective.x))
        return float(self.objective.values(outputs[None])[0])
