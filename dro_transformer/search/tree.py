"""The tree of policies: its blocks of nodes, and how much of it one step may take.

A node is a prefix of a policy, with the sequence that it takes each sample to. Within a block equal
sequences are stored once, so they share their transitions and their losses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer._support import Bools, Budget, Ids, Ints, Levels
from dro_transformer.control import Policy, Problem
from dro_transformer.layers import (
    ActionSet,
    Factors,
    Weights,
    factors_of,
    family_of,
    from_levels,
    merging_margin,
    weights_at,
)
from dro_transformer.measures import Law
from dro_transformer.model import Network, setting_of
from dro_transformer.search.backends import Backend, make_backend
from dro_transformer.search.checkpoint import digest
from dro_transformer.search.lattice.tiling import Tiling, tiling_of
from dro_transformer.search.objective import Objective, Part

if TYPE_CHECKING:
    from dro_transformer.layers.compiled import LastLayer

# Sizes of one step, in cells: one sample under one action. They keep a step to a fraction of a
# second, so that the clock and Ctrl-C are heard.
_UPPER_CELLS = 2**20
_LOWER_CELLS = 2**18
_LAST_CELLS = 2**23
_JOB_CELLS = 2**27
_EXACT_CELLS = 2**15
_ACTIONS_AT_ONCE = 2**13
_PREPARED_BYTES = 2**25
_JOB_ACTIONS = 2**18  # a larger last layer is shared out among jobs
_JOB_STEPS = 2**30  # of tiles

LARGE = 2**24  # policies: from here on, a local search comes first

_BUILDING_WORK = 100.0
_SCREEN_POLICIES = 2**19  # below this screening does not repay its compilation
_SCREEN_TOKENS = 32
_TILED_ACTIONS = 2**13  # a smaller last layer is left to screening
_SHARING = 16  # actions for each matrix of scores

SMALL = 2**21  # cells: a second or two in NumPy


@dataclass(frozen=True, eq=False)
class Block:
    """Nodes of one depth in lexicographic order, with a range of the next layer's actions.

    `ids` (nodes, samples) indexes the sequences in `table`. The block stands for the stretch from
    `start` to ``start + share`` of the whole tree, which runs from 0 to 1.
    """

    prefixes: Ints
    table: Levels
    ids: Ids
    actions: range
    start: float
    share: float

    @property
    def depth(self) -> int:
        return int(self.prefixes.shape[1])

    @property
    def first(self) -> Policy:
        """The places of its first node and action."""
        return (*self.prefixes[0].tolist(), self.actions[0])

    @property
    def last(self) -> Policy:
        """The places of its last node and action."""
        return (*self.prefixes[-1].tolist(), self.actions[-1])

    def piece_count(self, pairs: int) -> int:
        nodes, width = self._piece_shape(pairs)
        return math.ceil(len(self.ids) / nodes) * -(-len(self.actions) // width)

    def piece(self, pairs: int, index: int) -> "Block":
        """Return one of the consecutive pieces with at most `pairs` of a node and an action."""
        nodes, width = self._piece_shape(pairs)
        row, column = divmod(index, -(-len(self.actions) // width))
        rows = slice(row * nodes, (row + 1) * nodes)
        actions = self.actions[column * width :][:width]
        part, each = self.rows(rows), self.share / (len(self.ids) * len(self.actions))
        start = self.start + each * (row * nodes * len(self.actions) + column * width)
        return replace(
            part, actions=actions, start=start, share=each * len(part.ids) * len(actions)
        )

    def rows(self, rows: slice | Bools) -> "Block":
        """Return the block of some of the nodes, with only the sequences that they use."""
        if len(ids := self.ids[rows]) == len(self.ids):
            return self
        used, renumbered = np.unique(ids, return_inverse=True)
        ids = renumbered.astype(np.uint32).reshape(ids.shape)
        return replace(self, prefixes=self.prefixes[rows], table=self.table[used], ids=ids)

    def pieces(self, pairs: int) -> Iterator["Block"]:
        """Yield every `piece`, in lexicographic order."""
        return (self.piece(pairs, index) for index in range(self.piece_count(pairs)))

    def _piece_shape(self, pairs: int) -> tuple[int, int]:
        """Return how many nodes and how many actions a piece has."""
        return max(pairs // len(self.actions), 1), min(pairs, len(self.actions))


class Tree:
    """The policies of one objective. Any number of `Walk`s may share it.

    Blocks number a layer's choices by their places, from 0 to its entry of `widths`. A place is an
    action's index, unless the tree is `reduced` and the set has structure. Then it stands for one
    of the distinct actions, in the order of their indices, or in the last layer for a tile.
    """

    def __init__(
        self,
        objective: Objective,
        sets: Sequence[ActionSet],
        device: str | None,
        memory_limit: int,
        reduced: bool = True,
        factors: list[Factors | None] | None = None,  # if they are known
    ):
        self.objective, self.sets = objective, tuple(sets)
        self.device, self.memory_limit, self.reduced = device, memory_limit, reduced
        self._prepared: dict[tuple[object, range], Any] = {}
        self._prepared_bytes = 0
        self._parts: dict[Part, Tree] = {}
        tokens, dim = objective.x.shape[1:]
        hidden = max(family_of(actions).widths[1] for actions in sets)
        # The work of one cell, which is 1 at 4 tokens, 2 coordinates and 4 hidden units.
        pairs = max(actions.heads for actions in sets) * int(objective.setting.layer.visible.sum())
        self.cell_work = max((pairs * (dim + 6) + tokens * dim * (hidden + dim + 6)) / 224, 0.25)
        first = (weights_at(actions, np.zeros(1, np.int64)) for actions in sets)
        self.action_bytes = max(  # once prepared
            2 * sum(array.nbytes for array in one._asdict().values())
            + 12 * one.heads * tokens**2 * objective.setting.layer.position_bias
            for one in first
        )
        # What a cell costs in time. NumPy also copies the weights for each pair that it moves.
        self._cell_cost = max(self.cell_work, 1) * (
            1 + (device == "numpy") * (self.action_bytes >> 11)
        )
        self.factors = factors or (self._factors() if reduced else [None] * len(sets))
        self.widths = [len(one or whole) for one, whole in zip(self.factors, sets, strict=True)]
        policies = min(math.prod(self.widths), 2**200)
        self.cells = policies * len(objective.schedule.samples) * self.cell_work  # with no pruning
        self.tiling = self._tiling() if reduced else None
        last = self.widths[-1] if self.tiling is None else self.tiling.action_count
        self.size = math.prod(self.widths[:-1]) * last  # the policies that a sweep looks at
        if self.tiling is not None:
            self.widths[-1] = len(self.tiling)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tree, (self.objective, self.sets, self.device, self.memory_limit, self.reduced)

    def on(self, device: str | None) -> "Tree":
        """Return the same tree on another device."""
        return Tree(
            self.objective, self.sets, device, self.memory_limit, self.reduced, self.factors
        )

    @property
    def small(self) -> bool:
        """Whether NumPy would search it in less time than the compiler takes."""
        return self.cells <= SMALL

    @cached_property
    def backend(self) -> Backend:
        return make_backend(self.objective, self.plain_device)

    @property
    def plain_device(self) -> str | None:
        """Where work outside tiles is done. One small tiled layer leaves too little to compile."""
        alone = self.tiling is not None and len(self.sets) == 1 and self.size <= LARGE
        return "numpy" if alone else self.device

    @property
    def policy_count(self) -> int:
        return math.prod(len(actions) for actions in self.sets)

    def _factors(self) -> list[Factors | None]:
        """Return each layer's distinct actions, or None for a set without such structure."""
        setting, (*inner, last) = self.objective.setting, map(family_of, self.sets)
        found = {family: factors_of(family, setting.layer) for family in set(inner)}
        if not (last in found and setting.loss.scored.all()):
            return [*map(found.get, inner), factors_of(last, setting.layer, setting.loss.scored)]
        return [found[family] for family in (*inner, last)]

    @cached_property
    def margins(self) -> list[float]:
        """For each layer, how many steps an action's outputs may be from those it stands for."""
        layer, merged = self.objective.setting.layer, [one is not None for one in self.factors]
        merged[-1] |= self.tiling is not None
        pairs = zip(map(family_of, self.sets), merged, strict=True)
        return [merging_margin(family, layer) if own else 0.0 for family, own in pairs]

    def _tiling(self) -> Tiling | None:
        """Return the tiles of the last layer, where they fit and beat the other kernels."""
        if self.device is not None or len(self.sets[-1]) <= _TILED_ACTIONS:
            return None
        tiling = tiling_of(self.objective, family_of(self.sets[-1]), self.factors[-1])
        if tiling is None or tiling.size > self.memory_limit // 8:
            return None
        # Attention is not compiled there. A lone layer also saves the building of its actions.
        sharing = tiling.action_count / len(tiling.form.scores)
        return tiling if sharing >= _SHARING * (1 if len(self.sets) == 1 else 16) else None

    def indices(self, depth: int, places: Ints) -> Ints:
        """Return the actions at some places of a layer that is not tiled."""
        factors = self.factors[depth]
        return places if factors is None else factors[places]

    def policies(self, places: Ints) -> Ints:
        """Return the prefixes of policies at rows of places. A tile counts as action 0."""
        if not any(self.factors) and self.tiling is None:
            return places
        policies = np.zeros_like(places)
        for depth in range(min(places.shape[1], len(self.sets) - (self.tiling is not None))):
            policies[:, depth] = self.indices(depth, places[:, depth])
        return policies

    def first_policy(self, block: Block) -> Policy:
        """Return a prefix that no policy of a block comes before."""
        return tuple(self.policies(np.array([block.first]))[0].tolist())

    @property
    def orders(self) -> list[str]:
        """Name what each layer's places stand for, as a checkpoint must. "" is for indices."""
        orders = [
            "" if one is None or len(one) == len(whole) else digest(*vars(one).values())
            for one, whole in zip(self.factors, self.sets, strict=True)
        ]
        if self.tiling is not None:
            orders[-1] = f"{self.tiling.name} {orders[-1]}"
        return orders

    def part(self, part: Part) -> "Tree":
        """Return the tree of the same policies for a part of the objective."""
        if (tree := self._parts.get(part)) is None:
            objective, memory = self.objective.part(part), self.memory_limit // 2
            tree = Tree(objective, self.sets, self.device, memory, self.reduced)
            self._parts = {part: tree}
        return tree

    @cached_property
    def last_layer(self) -> "LastLayer | None":
        """The screening table of the last layer, where it applies, fits and pays for its making."""
        setting, last = self.objective.setting, self.widths[-1]
        cells = math.prod(setting.grid.levels.tolist())
        fits = last <= _ACTIONS_AT_ONCE and 4 * cells * setting.dim * (last + 16) <= min(
            self.memory_limit // 8, 2**29
        )
        pays = self.size >= max(2 * cells * last, _SCREEN_POLICIES)
        applies = self.backend.compiled and setting.matched and setting.tokens <= _SCREEN_TOKENS
        if not (applies and fits and pays):
            return None
        from dro_transformer.layers.compiled import TABLE, tabulate

        if not TABLE.covers(setting.layer):
            return None
        return tabulate(setting.layer, self.weights(-1, np.arange(last)))

    def root(self) -> Block:
        """Return the block of the empty prefix, with all actions of the first layer."""
        first, ids = self.backend.distinct(self.objective.x)
        prefixes = np.empty((1, 0), np.int64)
        return Block(prefixes, self.objective.x[first], ids[None], range(self.widths[0]), 0.0, 1.0)

    def pairs_at_once(self, depth: int) -> int:
        """Return how many pairs of a node and an action one step may take at a depth."""
        upper = depth < self.job_depth
        # Half the memory is for blocks: one for each upper depth, and a lower one for each thread.
        room = self.memory_limit // (4 * (len(self.sets) if upper else 8))
        cell_bytes = 64 + 8 * self.objective.x[0].size
        cells = min((_UPPER_CELLS if upper else _LOWER_CELLS) / self._cell_cost, room / cell_bytes)
        pairs = max(int(cells / len(self.objective)), 1)
        if self.widths[depth] > (most := self._actions_in_memory):
            pairs = min(pairs, most)
        return min(pairs, 4 * _ACTIONS_AT_ONCE) if self.building_work(depth) else pairs

    @property
    def _actions_in_memory(self) -> int:
        """How many actions one step may prepare. This binds only if the weights are large."""
        return max(_PREPARED_BYTES // self.action_bytes, 1)

    def building_work(self, depth: int) -> float:
        """Return the work of writing out one action, in a layer with too many to keep."""
        return _BUILDING_WORK if self.widths[depth] > _JOB_ACTIONS else 0.0

    @property
    def job_depth(self) -> int:
        """The depth of the blocks that workers get: they do the last two layers, or a large one."""
        large = self.tiling is not None or self.widths[-1] > _JOB_ACTIONS
        return max(len(self.sets) - (1 if large else 2), 0)

    @property
    def job_pairs(self) -> int:
        """How many pairs of a node and an action make one job."""
        if self.tiling is not None:
            return max(min(math.prod(self.widths) // 8, _JOB_STEPS // self.tiling.tile_steps), 1)
        below = math.prod(self.widths[self.job_depth + 1 :])
        policies = min(
            max(self.size // 8, 2**12),
            int(_JOB_CELLS / max(self.cell_work, 1) / len(self.objective)),
        )
        return max(min(policies // below, 8 * self.pairs_at_once(self.job_depth), _JOB_ACTIONS), 1)

    def actions_at_once(self, nodes: int) -> int:
        """Return how many last actions to bound at once: a power of two, so that ranges recur."""
        cells = _LAST_CELLS / (8 if self.device == "numpy" else 1)
        fitting = int(cells / self._cell_cost / nodes / (len(self.objective) + 8))
        fitting = min(fitting, self._actions_in_memory, _ACTIONS_AT_ONCE)
        return 1 << max(fitting.bit_length() - 1, 0)

    @property
    def exact_batch(self) -> int:
        """How many policies to evaluate exactly at once."""
        fitting = int(_EXACT_CELLS / self.cell_work / len(self.objective))
        return min(max(fitting, 1), self._actions_in_memory)

    def weights(self, depth: int, places: Ints) -> Weights:
        """Return the stacked weights of the actions at some places of a layer."""
        return weights_at(self.sets[depth], self.indices(depth, places))

    def prepared(self, depth: int, actions: range) -> Any:
        """Return actions in the back end's form, kept while they fit an eighth of the memory."""
        key = (self.sets[depth], id(self.factors[depth])), actions
        if (prepared := self._prepared.get(key)) is None:
            weights = self.weights(depth, np.arange(actions.start, actions.stop))
            prepared = self.backend.prepare(weights)
            self._prepared_bytes += len(actions) * self.action_bytes + 4096
            if self._prepared_bytes <= self.memory_limit // 8:
                self._prepared[key] = prepared
        return prepared

    def value(self, policy: Policy) -> float:
        """Return a policy's exact value of the objective."""
        setting = self.objective.setting
        layers = [actions[index] for actions, index in zip(self.sets, policy, strict=True)]
        outputs = Network(setting, layers).outputs(from_levels(setting.grid, self.objective.x))
        return float(self.objective.values(outputs[None])[0])


def build_tree(
    problem: Problem, laws: Sequence[Law], budget: Budget, *, reduced: bool = True
) -> Tree:
    """Return a problem's tree on the budget's device. Without one, a small tree gets NumPy."""
    objective = Objective(setting_of(problem), laws)
    tree = Tree(objective, problem.actions, budget.device, budget.memory_limit, reduced)
    return tree.on("numpy") if tree.small and budget.device is None else tree
