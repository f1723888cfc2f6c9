"""Blocks of nodes of the tree of policies.

A node is a prefix of a policy, with the sequence that it takes each sample to. Within a block equal
sequences are stored once, so they share their transitions and their losses.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dro_transformer._support import Bools, Ids, Ints, Levels
from dro_transformer.control import Policy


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
        """Return one of the consecutive pieces with at most `pairs` of a node and an action."""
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
