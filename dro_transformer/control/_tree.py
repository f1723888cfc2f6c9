"""The tree of policies, searched depth first in blocks of nodes.

A node is a prefix of a policy, with the sequence that it takes each sample to. Within a block equal
sequences are stored once, so they share their transitions and their losses.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dro_transformer._arrays import Bools, Floats, Ids, Ints, Levels
from dro_transformer.control._backend import make_backend
from dro_transformer.control._incumbent import Incumbent
from dro_transformer.control._objective import Objective, distinct_rows
from dro_transformer.control._problem import Policy
from dro_transformer.layers._actions import ActionSet
from dro_transformer.layers._layer import Weights

if TYPE_CHECKING:
    from dro_transformer.control._sieve import LastLayer

# Sizes of one step, in cells: one sample under one action. They keep a step to a fraction of a
# second, so that the clock and Ctrl-C are heard.
_UPPER_CELLS = 2**20
_LOWER_CELLS = 2**18
_SCREEN_CELLS = 2**23
_EXACT_CELLS = 2**15
_ACTIONS_AT_ONCE = 2**13
_SIEVE_POLICIES = 2**23
_SIEVE_TOKENS = 32


class Stopped(Exception):
    """The run must end before the work in hand is done."""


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
        return (*self.prefixes[0].tolist(), self.actions[0])

    @property
    def last(self) -> Policy:
        return (*self.prefixes[-1].tolist(), self.actions[-1])

    def piece_count(self, pairs: int) -> int:
        nodes, width = self._piece_shape(pairs)
        return math.ceil(len(self.ids) / nodes) * -(-len(self.actions) // width)

    def piece(self, pairs: int, index: int) -> "Block":
        """Return one of the consecutive pieces that have at most `pairs` of a node and an action."""
        nodes, width = self._piece_shape(pairs)
        row, column = divmod(index, -(-len(self.actions) // width))
        rows, actions = (
            slice(row * nodes, (row + 1) * nodes),
            self.actions[column * width :][:width],
        )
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
        return (self.piece(pairs, index) for index in range(self.piece_count(pairs)))

    def _piece_shape(self, pairs: int) -> tuple[int, int]:
        return max(pairs // len(self.actions), 1), min(pairs, len(self.actions))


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
        hidden = max(actions._family.widths[1] for actions in sets)
        # The work of one cell, which is 1 at 4 tokens, 2 coordinates and 4 hidden units.
        self.cell_work = max(tokens * (tokens * (dim + 6) + dim * (hidden + dim + 6)) / 224, 0.25)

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
        pays = self.policy_count >= max(8 * cells * len(last), _SIEVE_POLICIES)
        if not (
            self.device is None
            and setting.matched
            and setting.tokens <= _SIEVE_TOKENS
            and fits
            and pays
        ):
            return None
        from dro_transformer.control._sieve import tabulate

        return tabulate(setting, last._take(np.arange(len(last))))

    def root(self) -> Block:
        first, ids = distinct_rows(self.objective.x)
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
            int(2**27 / max(self.cell_work, 1) / len(self.objective)),
        )
        return max(min(policies // below, 8 * self.pairs_at_once(self.job_depth)), 1)

    def prepared(self, depth: int, actions: range) -> Any:
        """Return actions in the back end's form, kept while they fit an eighth of the memory."""
        key = self.sets[depth], actions
        if (prepared := self._prepared.get(key)) is None:
            weights = self.sets[depth]._take(np.arange(actions.start, actions.stop))
            prepared = self.backend.prepare(weights)
            self._prepared_bytes += 2 * sum(weight.nbytes for weight in weights) + 4096
            if self._prepared_bytes <= self.memory_limit // 8:
                self._prepared[key] = prepared
        return prepared

    def value(self, policy: Policy) -> float:
        setting = self.objective.setting
        tokens = setting.grid._value(self.objective.x)
        for actions, index in zip(self.sets, policy, strict=True):
            tokens = setting.layer(tokens, actions[index])
        return float(self.objective.values(tokens[None])[0])


class Walk:
    """One thread's way through a tree. It adds to `work`, and raises `Stopped` once `stop()` holds."""

    def __init__(self, tree: Tree, incumbent: Incumbent, stop: Callable[[], object]):
        self.tree, self.incumbent, self.work = tree, incumbent, 0.0
        self._stop = stop
        self._seen: list[set[bytes]] = [set() for _ in tree.sets]
        self._seen_bytes = 0

    def explore(self, block: Block) -> None:
        """Offer the incumbent every policy below a block that can matter."""
        if block.depth == len(self.tree.sets) - 1:
            self._finish(block)
            return
        if block.depth < self.tree.job_depth:
            for lower, alive in self.descend(block, self.tree.job_depth):
                if alive:
                    self.explore(lower)
            return
        wanted = self._sieved(block)
        if not (hopeful := wanted.any(axis=1)).any():
            return
        block, wanted, taken = block.rows(hopeful), wanted[hopeful].ravel(), 0
        for piece in block.pieces(self.tree.pairs_at_once(block.depth)):
            own = wanted[taken : (taken := taken + len(piece.ids) * len(piece.actions))]
            if own.any() and (
                leaves := self.children(piece, wanted=own.reshape(len(piece.ids), -1))
            ):
                self._finish(leaves)

    def descend(
        self, block: Block, depth: int, *, done: Policy = (), merge: bool = True
    ) -> Iterator[tuple[Block, bool]]:
        """Yield blocks in lexicographic order, each with whether a policy in it can matter.

        Those in which one can are at `depth`. Blocks before the prefix `done` are skipped. With
        `merge`, so is a node in the same state as an earlier one, which wins all their ties.
        """
        if block.depth == depth:
            yield block, True
            return
        for piece in block.pieces(self.tree.pairs_at_once(block.depth)):
            if piece.last < done[: block.depth + 1]:
                continue
            if children := self.children(piece, merge):
                yield from self.descend(children, depth, done=done, merge=merge)
            else:
                yield piece, False

    def children(
        self, block: Block, merge: bool = True, wanted: Bools | None = None
    ) -> Block | None:
        """Apply a block's actions to its nodes, and return the children that can matter."""
        from dro_transformer.control._kernels import branch

        tree, width, threshold = self.tree, len(block.actions), self._threshold(block)
        if threshold < 0:
            return None
        moved = tree.backend.advance(tree.prepared(block.depth, block.actions), block.table)
        moved = moved.reshape(-1, *moved.shape[2:])
        first, transitions = distinct_rows(moved)
        if wanted is None:
            wanted = np.ones((len(block.ids), width), bool)
        ids = np.empty((len(block.ids) * width, len(tree.objective)), np.uint32)
        kept = np.empty(len(ids), np.int64)
        schedule, features = tree.objective.schedule, tree.objective.features
        count = branch(
            block.ids,
            transitions.reshape(width, -1),
            wanted,
            schedule,
            features,
            threshold,
            ids,
            kept,
        )
        self.work += ids.size * tree.cell_work
        if count == 0:
            return None
        table, ids, kept = moved.take(first, axis=0), ids[:count], kept[:count]
        if merge:
            new = distinct_rows(ids)[0]
            if block.depth < tree.job_depth:
                new = new[self._unseen(block.depth, table.take(ids[new], axis=0))]
            if len(new) == 0:
                return None
            ids, kept = ids[new], kept[new]
        node, action = np.divmod(kept, width)
        prefixes = np.column_stack([block.prefixes[node], block.actions.start + action])
        actions = range(len(tree.sets[block.depth + 1]))
        return Block(prefixes, table, ids, actions, block.start, block.share)

    def screened(self, leaves: Block) -> Iterator[tuple[Block, Floats]]:
        """Yield a block of the last depth by ranges of actions, each with its lower bounds."""
        tree = self.tree
        fitting = int(
            _SCREEN_CELLS / max(tree.cell_work, 1) / (leaves.ids.size + 8 * len(leaves.ids))
        )
        # A power of two, so that the same ranges recur and are prepared once.
        width = min(1 << max(fitting.bit_length() - 1, 0), _ACTIONS_AT_ONCE)
        for start in range(0, len(leaves.actions), width):
            part = replace(leaves, actions=leaves.actions[start : start + width])
            if (threshold := self._threshold(part)) < 0:
                return
            actions = tree.prepared(part.depth, part.actions)
            bounds, work = tree.backend.screen(actions, part.table, part.ids, threshold)
            self.work += work * tree.cell_work
            yield part, bounds

    def evaluated(self, block: Block, nodes: Ints, actions: Ints) -> list[tuple[Policy, float]]:
        """Return policies with their exact values, given as places among a block's nodes and actions."""
        objective, indices = self.tree.objective, block.actions.start + actions
        weights = Weights(*(weight[:, None] for weight in self.tree.sets[-1]._take(indices)))
        tokens = objective.setting.grid._value(block.table[block.ids[nodes]])
        values = objective.values(objective.setting.layer(tokens, weights))
        self.work += (
            30 * len(nodes) * len(objective) * self.tree.cell_work
        )  # NumPy is that much slower
        policies = np.column_stack([block.prefixes[nodes], indices]).tolist()
        return list(zip(map(tuple, policies), values.tolist(), strict=True))

    @property
    def exact_batch(self) -> int:
        """The most policies to give `evaluated` at once."""
        return max(int(_EXACT_CELLS / self.tree.cell_work / len(self.tree.objective)), 1)

    def _sieved(self, block: Block) -> Bools:
        """Mark the pairs of a node and an action, two layers from the end, that are worth a closer look."""
        tree, threshold = self.tree, self._threshold(block)
        if tree.last_layer is None or not 0 <= threshold < math.inf:
            return np.full((len(block.ids), len(block.actions)), threshold >= 0)
        from dro_transformer.control._sieve import sieve

        layers = tree.prepared(block.depth, block.actions)
        passed, moves = sieve(
            tree.objective, layers, tree.last_layer, block.table, block.ids, threshold
        )
        self.work += moves * (1 + len(tree.sets[-1]) / 16) * tree.cell_work
        return passed

    def _finish(self, leaves: Block) -> None:
        for part, bounds in self.screened(leaves):
            self._settle(part, bounds)

    def _settle(self, block: Block, bounds: Floats) -> None:
        """Evaluate exactly the policies whose bounds leave them a chance, the likeliest first."""
        actions, nodes = np.nonzero(bounds < np.inf)
        order = np.lexsort((actions, nodes, least := bounds[actions, nodes]))
        batch = 1
        while len(order) and least[order[0]] <= self._threshold(block):
            now, order = order[:batch], order[batch:]
            self.incumbent = self.incumbent.offered(self.evaluated(block, nodes[now], actions[now]))
            batch = min(4 * batch, self.exact_batch)

    def _threshold(self, block: Block) -> float:
        if self._stop():
            raise Stopped
        return self.incumbent.threshold(block.first)

    def _unseen(self, depth: int, states: Levels) -> Any:
        """Mark the states that are new at a depth, and remember them in a quarter of the memory."""
        seen = self._seen[depth]
        keys = (
            states.reshape(len(states), -1)
            .view(np.dtype((np.void, states[0].nbytes)))
            .ravel()
            .tolist()
        )
        new = np.array([key not in seen for key in keys])
        if self._seen_bytes < self.tree.memory_limit // 4:
            seen.update(keys)
            self._seen_bytes += int(new.sum()) * (states[0].nbytes + 100)
        return new
