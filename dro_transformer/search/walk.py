"""A depth-first, pruned walk through the tree of policies, a block at a time."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dro_transformer._support import Bools, Floats, Ints, Levels
from dro_transformer.control import Policy
from dro_transformer.layers import Weights, from_levels, weights_at
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Candidate, Incumbent
from dro_transformer.search.tree import Tree

_NUMPY_WORK = 30  # a cell in NumPy takes about as long as this many compiled ones


class Stopped(Exception):
    """The run must end before the work in hand is done."""


class Walk:
    """One thread's way through a tree. It counts `work`, and raises `Stopped` once `stop()`."""

    def __init__(self, tree: Tree, incumbent: Incumbent, stop: Callable[[], object]):
        self.tree, self.incumbent, self.work = tree, incumbent, 0.0
        self.stop = stop
        self._seen: list[set[object]] = [set() for _ in tree.sets]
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
        wanted, lasts = self._sieved(block)
        if not (hopeful := np.asarray(wanted.any(axis=1))).any():
            return
        block, wanted = block.rows(hopeful), wanted[hopeful].ravel()
        for piece in block.pieces(self.tree.pairs_at_once(block.depth)):
            own, wanted = np.split(wanted, [len(piece.ids) * len(piece.actions)])
            own = own.reshape(len(piece.ids), -1)
            if own.any() and (leaves := self.children(piece, wanted=own)):
                self._finish(leaves, lasts)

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
        tree, width, threshold = self.tree, len(block.actions), self._threshold(block)
        if threshold < 0:
            return None
        moved = tree.backend.advance(tree.prepared(block.depth, block.actions), block.table)
        moved = moved.reshape(-1, *moved.shape[2:])
        first, transitions = tree.backend.distinct(moved)
        if wanted is None:
            wanted = np.ones((len(block.ids), width), bool)
        ids, kept = tree.backend.branch(
            block.ids, transitions.reshape(width, -1), wanted, threshold
        )
        self.work += wanted.size * len(tree.objective) * tree.cell_work
        self.work += width * tree.building_work(block.depth)
        if len(kept) == 0:
            return None
        table = moved.take(first, axis=0)
        if merge:
            new = tree.backend.distinct(ids)[0]
            if block.depth < tree.job_depth:
                new = new[self._unseen(block.depth, table.take(ids[new], axis=0))]
            if len(new) == 0:
                return None
            ids, kept = ids[new], kept[new]
        node, action = np.divmod(kept, width)
        prefixes = np.column_stack([block.prefixes[node], block.actions.start + action])
        actions = range(tree.widths[block.depth + 1])
        return Block(prefixes, table, ids, actions, block.start, block.share)

    def screened(self, leaves: Block, only: Ints | None = None) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of the last actions, or of those at `only`, with each node's bounds."""
        tree = self.tree
        width, actions = (
            tree.actions_at_once(len(leaves.ids)),
            leaves.actions if only is None else only,
        )
        for start in range(0, len(actions), width):
            if (threshold := self._threshold(leaves)) < 0:
                return
            batch = actions[start : start + width]
            if isinstance(batch, range):
                places, prepared = np.arange(batch.start, batch.stop), tree.prepared(-1, batch)
            else:
                places, prepared = batch, tree.backend.prepare(tree.weights(-1, batch))
            bounds, work = tree.backend.screen(prepared, leaves.table, leaves.ids, threshold)
            self.work += work * tree.cell_work + len(batch) * tree.building_work(-1)
            yield tree.indices(-1, places), bounds

    def evaluated(self, leaves: Block, nodes: Ints, actions: Ints) -> list[Candidate]:
        """Return the policies made of some nodes and a last action for each, with exact values."""
        objective = self.tree.objective
        weights = Weights(*(weight[:, None] for weight in weights_at(self.tree.sets[-1], actions)))
        tokens = from_levels(objective.setting.grid, leaves.table[leaves.ids[nodes]])
        values = objective.values(objective.setting.layer(tokens, weights))
        self.work += _NUMPY_WORK * len(nodes) * len(objective) * self.tree.cell_work
        policies = np.column_stack([self.tree.policies(leaves.prefixes[nodes]), actions]).tolist()
        return list(zip(map(tuple, policies), values.tolist(), strict=True))

    def _sieved(self, block: Block) -> tuple[Bools, Ints | None]:
        """Return the pairs of a node and an action that can matter, and which last actions can."""
        tree, threshold = self.tree, self._threshold(block)
        if tree.last_layer is None or not 0 <= threshold < math.inf:
            return np.full((len(block.ids), len(block.actions)), threshold >= 0), None
        from dro_transformer.search.backends.sieve import sieve

        layers = tree.prepared(block.depth, block.actions)
        passed, lasts, moves = sieve(tree.backend, layers, tree.last_layer, block, threshold)
        self.work += moves * (1 + tree.widths[-1] / 16) * tree.cell_work
        return passed, None if lasts.all() else np.flatnonzero(lasts)

    def _finish(self, leaves: Block, only: Ints | None = None) -> None:
        """Evaluate exactly the policies whose bounds leave them a chance, the likeliest first."""
        if (tiling := self.tree.tiling) is not None:
            for part, nodes, actions, work in tiling.search(
                leaves, self.incumbent, self._threshold
            ):
                self.work += work
                if len(nodes):
                    self.incumbent = self.incumbent.offered(self.evaluated(part, nodes, actions))
            return
        for indices, bounds in self.screened(leaves, only):
            places, nodes = np.nonzero(bounds < np.inf)
            order = np.lexsort((places, nodes, least := bounds[places, nodes]))
            batch = 1
            while len(order) and least[order[0]] <= self._threshold(leaves):
                now, order = order[:batch], order[batch:]
                found = self.evaluated(leaves, nodes[now], indices[places[now]])
                self.incumbent = self.incumbent.offered(found)
                batch = min(4 * batch, self.tree.exact_batch)

    def _threshold(self, block: Block) -> float:
        if self.stop():
            raise Stopped
        return self.incumbent.threshold(self.tree.first_policy(block))

    def _unseen(self, depth: int, states: Levels) -> Bools:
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
