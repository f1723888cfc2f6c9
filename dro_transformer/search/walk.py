"""Depth-first branch and bound over the tree of policies, a block of nodes at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import itemgetter

import numpy as np

from dro_transformer._support import (
    Array,
    Bools,
    Budget,
    Floats,
    Ids,
    Ints,
    Levels,
    OutOfTime,
    distinct_rows,
)
from dro_transformer.control import Policy, Problem, empirical_law
from dro_transformer.layers import from_levels, level_range, near_border, weights_at
from dro_transformer.model import setting_of
from dro_transformer.search.objective import Candidate, Incumbent
from dro_transformer.search.tree import Block, Tree, build_tree

_NUMPY_WORK = 30  # a cell in NumPy takes about as long as this many compiled ones


class OnBorder(Exception):
    """An output lies so near a border between levels that a lattice's equal actions may differ."""


class Walk:
    """One thread's way through a tree. It counts `work`, and raises `OutOfTime` once `stop()`.

    A walk that is part of a proof is `proving`. It raises `OnBorder` where an action that it tries
    might not stand for those that the tree leaves out.
    """

    def __init__(
        self, tree: Tree, incumbent: Incumbent, stop: Callable[[], object], *, proving: bool = False
    ):
        self.tree, self.incumbent, self.work = tree, incumbent, 0.0
        self.stop = stop
        self._margins = tree.margins if proving else [0.0] * len(tree.sets)
        self._seen: list[set[object]] = [set() for _ in tree.sets]
        self._seen_bytes = 0

    def explore(self, block: Block) -> None:
        """Offer the incumbent every policy below a block that can matter."""
        if block.depth == len(self.tree.sets) - 1:
            self._search_last_layer(block)
            return
        if block.depth < self.tree.job_depth:
            for lower, alive in self.descend(block, self.tree.job_depth):
                if alive:
                    self.explore(lower)
            return
        self._check_borders(block.depth, block.table, block.actions)
        if (passed := self._screened(block)) is not None:
            if not (surviving := np.asarray(passed.any(axis=(1, 2)))).any():
                return
            block, passed = block.rows(surviving), passed[surviving].reshape(-1, passed.shape[2])
        for piece in block.pieces(self.tree.pairs_at_once(block.depth)):
            if passed is None:
                if leaves := self.children(piece):
                    self._search_last_layer(leaves)
                continue
            own, passed = np.split(passed, [len(piece.ids) * len(piece.actions)])
            wanted = np.asarray(own.any(axis=1)).reshape(len(piece.ids), -1)
            if wanted.any() and (found := self._branch(piece, True, wanted)):
                leaves, kept = found
                lasts = np.unpackbits(own[kept], axis=1, count=len(leaves.actions))
                self._search_last_layer(leaves, lasts.T.astype(bool, order="C"))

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
            self._check_borders(piece.depth, piece.table, piece.actions)
            if children := self.children(piece, merge):
                yield from self.descend(children, depth, done=done, merge=merge)
            else:
                yield piece, False

    def children(self, block: Block, merge: bool = True) -> Block | None:
        """Apply a block's actions to its nodes, and return the children that can matter."""
        found = self._branch(block, merge, np.ones((len(block.ids), len(block.actions)), bool))
        return found and found[0]

    def _branch(self, block: Block, merge: bool, wanted: Bools) -> tuple[Block, Ints] | None:
        """Return the `wanted` children that survive, with each ``node * actions + action``."""
        tree, width, threshold = self.tree, len(block.actions), self._threshold(block)
        if threshold < 0:
            return None
        table, transitions = self._successors(block, wanted)
        ids, kept = tree.backend.branch(block.ids, transitions, wanted, threshold)
        self.work += width * tree.building_work(block.depth)
        if len(kept) == 0:
            return None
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
        return Block(prefixes, table, ids, actions, block.start, block.share), kept

    def _successors(self, block: Block, wanted: Bools) -> tuple[Levels, Ids]:
        """Apply a block's actions to the sequences of its `wanted` pairs of a node and an action.

        Return the distinct results, and the index among them for each action and sequence.
        """
        tree, shape = self.tree, (len(block.actions), len(block.table))
        prepared = tree.prepared(block.depth, block.actions)
        cells = wanted.size * block.ids.shape[1]
        if wanted.all() or wanted.mean() * cells > math.prod(shape) / 2:
            moved = tree.backend.advance(prepared, block.table).reshape(-1, *block.table.shape[1:])
            first, kinds = tree.backend.distinct(moved)
            self.work += cells * tree.cell_work
            return moved.take(first, axis=0), kinds.reshape(shape)
        from dro_transformer.search.screening import advance_pairs  # only screening leaves few

        actions, nodes = np.nonzero(wanted.T)
        pairs = np.repeat(actions, block.ids.shape[1]), block.ids[nodes].ravel().astype(np.int64)
        moved = advance_pairs(prepared, block.table, *pairs)
        transitions = np.zeros(shape, np.uint32)
        first, transitions[pairs] = tree.backend.distinct(moved)
        self.work += 2 * len(moved) * tree.cell_work
        return moved.take(first, axis=0), transitions

    def last_bounds(
        self, leaves: Block, wanted: Bools | None = None
    ) -> Iterator[tuple[Ints, Floats]]:
        """Yield batches of last actions with each node's bounds, where they are `wanted`."""
        tree, width = self.tree, self.tree.actions_at_once(len(leaves.ids))
        for start in range(0, len(leaves.actions), width):
            if (threshold := self._threshold(leaves)) < 0:
                return
            batch = leaves.actions[start : start + width]
            if wanted is None:
                own = np.ones((len(batch), len(leaves.ids)), bool)
            elif not (own := wanted[start : start + width]).any():
                continue
            if not tree.backend.compiled:  # whose bounds are wide enough for equal actions
                self._check_borders(-1, leaves.table, batch)
            prepared = tree.prepared(-1, batch)
            bounds, work = tree.backend.bound_last(
                prepared, leaves.table, leaves.ids, own, threshold
            )
            self.work += work * tree.cell_work + len(batch) * tree.building_work(-1)
            yield tree.indices(-1, np.arange(batch.start, batch.stop)), bounds

    def evaluated(self, leaves: Block, nodes: Ints, actions: Ints) -> list[Candidate]:
        """Return the policies made of some nodes and a last action for each, with exact values."""
        objective, layer = self.tree.objective, self.tree.objective.setting.layer
        weights = weights_at(self.tree.sets[-1], actions).map(lambda weight: weight[:, None])
        tokens = from_levels(layer.grid, leaves.table[leaves.ids[nodes]])
        if margin := self._margins[-1]:
            low, high = level_range(layer.grid, layer.unclipped(tokens, weights), margin)
            if (low != high).any():
                raise OnBorder
            outputs = from_levels(layer.grid, low)
        else:
            outputs = layer(tokens, weights)
        values = objective.values(outputs)
        self.work += _NUMPY_WORK * len(nodes) * len(objective) * self.tree.cell_work
        policies = np.column_stack([self.tree.policies(leaves.prefixes[nodes]), actions]).tolist()
        return list(zip(map(tuple, policies), values.tolist(), strict=True))

    def _check_borders(self, depth: int, table: Levels, places: range) -> None:
        """Raise `OnBorder` if a lattice takes one of some sequences too near a border.

        The places of the first feed-forward part hold every attention term. So only those are
        checked, each against all feed-forward parts.
        """
        tree, margin = self.tree, self._margins[depth]
        factors, layer = tree.factors[depth], tree.objective.setting.layer
        if not (factors and margin):
            return
        if not (places := range(places.start, min(places.stop, math.prod(factors.shape[1:])))):
            return
        tokens, size = from_levels(layer.grid, table), max(tree.backend.batch // len(table), 1)
        mixers = tree.weights(depth, np.array(places))
        mixers = mixers._replace(W=0 * mixers.W).map(lambda weight: weight[:, None])
        batches = (mixers.map(itemgetter(slice(k, k + size))) for k in range(0, len(places), size))
        points = tokens.reshape(-1, table.shape[2])
        mixed = np.concatenate([layer.unclipped(tokens, batch) for batch in batches])
        mixed = mixed.reshape(-1, *points.shape)
        feeders = weights_at(tree.sets[depth], factors.feed)
        first, cells = distinct_rows(points)
        self.work += len(places) * len(table) * tree.cell_work + len(first) * len(factors.feed)
        for cell, point in enumerate(points[first]):
            if self.stop():
                raise OutOfTime
            feed = layer.feed_forward(point[None], feeders)[:, 0]
            if near_border(layer, feed, mixed[:, cells == cell].reshape(-1, len(point)), margin):
                raise OnBorder

    def _screened(self, block: Block) -> Array | None:
        """Return the bits of `screen` for the policies below a block, if screening applies."""
        tree, threshold = self.tree, self._threshold(block)
        if tree.last_layer is None or not 0 <= threshold < math.inf:
            return None
        from dro_transformer.search.screening import screen

        layers = tree.prepared(block.depth, block.actions)
        passed, moves = screen(tree.backend, layers, tree.last_layer, block, threshold)
        self.work += moves * (1 + tree.widths[-1] / 16) * tree.cell_work
        return passed

    def _search_last_layer(self, leaves: Block, wanted: Bools | None = None) -> None:
        """Bound the last actions from some nodes, and evaluate those not pruned, lowest first."""
        if (tiling := self.tree.tiling) is not None:
            for work in tiling.search(leaves, self.incumbent, self._threshold, self._offer):
                self.work += work
            return
        for indices, bounds in self.last_bounds(leaves, wanted):
            places, nodes = np.nonzero(bounds < np.inf)
            order = np.lexsort((places, nodes, least := bounds[places, nodes]))
            batch = 1
            while len(order) and least[order[0]] <= self._threshold(leaves):
                now, order = order[:batch], order[batch:]
                self._offer(leaves, nodes[now], indices[places[now]])
                batch = min(4 * batch, self.tree.exact_batch)

    def _offer(self, leaves: Block, nodes: Ints, actions: Ints) -> list[float]:
        """Evaluate policies exactly, offer them to the incumbent, and return their values."""
        values: list[float] = []
        for start in range(0, len(nodes), self.tree.exact_batch):
            if start and self.stop():
                raise OutOfTime
            batch = slice(start, start + self.tree.exact_batch)
            found = self.evaluated(leaves, nodes[batch], actions[batch])
            self.incumbent = self.incumbent.offered(found)
            values += [value for _, value in found]
        return values

    def _threshold(self, block: Block) -> float:
        """Return the largest value that matters in a block. Raise `OutOfTime` if it must stop."""
        if self.stop():
            raise OutOfTime
        return self.incumbent.threshold(self.tree.first_policy(block))

    def _unseen(self, depth: int, states: Levels) -> Bools:
        """Mark the states that are new at a depth, and remember them in a quarter of the memory."""
        seen = self._seen[depth]
        rows = states.reshape(len(states), -1)
        keys = rows.view(np.dtype((np.void, states[0].nbytes))).ravel().tolist()
        new = np.array([key not in seen for key in keys])
        if self._seen_bytes < self.tree.memory_limit // 4:
            seen.update(keys)
            self._seen_bytes += int(new.sum()) * (states[0].nbytes + 100)
        return new


def policies_below(problem: Problem, ceiling: float, budget: Budget) -> Iterator[Policy]:
    """Yield the policies of empirical risk at most `ceiling`, in lexicographic order.

    The list ends early if the run reaches a limit, which ``budget.stop_reason()`` then names.
    """
    tree = build_tree(problem, [empirical_law(problem)], budget, reduced=False)
    # The bounds that prune are exact but for rounding, so they get the room of a tie.
    walk = Walk(tree, Incumbent(setting_of(problem).tolerance, ceiling=ceiling), budget.stop_reason)
    with budget.in_time() as loading:
        tree.backend.load()
    with suppress(OutOfTime):
        blocks = (
            () if loading.happened else walk.descend(tree.root(), problem.layers - 1, merge=False)
        )
        for leaves, alive in blocks:
            for piece in leaves.pieces(2**16) if alive else ():
                yield from _policies_at_most(walk, piece, ceiling)
            budget.spend(walk.work)
            walk.work = 0.0


def _policies_at_most(walk: Walk, leaves: Block, ceiling: float) -> Iterator[Policy]:
    """Yield the policies of a block of last-layer nodes whose value is at most `ceiling`."""
    bounds = np.concatenate(
        [bounds for _, bounds in walk.last_bounds(leaves)] or [np.empty((0, 0))]
    )
    nodes, actions = np.nonzero(np.inf > bounds.T)
    for start in range(0, len(nodes), walk.tree.exact_batch):
        batch = slice(start, start + walk.tree.exact_batch)
        found = walk.evaluated(leaves, nodes[batch], leaves.actions.start + actions[batch])
        yield from (policy for policy, value in found if value <= ceiling)
