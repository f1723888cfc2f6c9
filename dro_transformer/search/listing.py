"""Listing every policy under a given risk."""

from collections.abc import Iterator

import numpy as np

from dro_transformer._support import Budget, OutOfTime
from dro_transformer.control import Policy, Problem, empirical_law
from dro_transformer.model import setting_of
from dro_transformer.search.block import Block
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.planting import plant
from dro_transformer.search.walk import Walk


def policies_below(problem: Problem, ceiling: float, budget: Budget) -> Iterator[Policy]:
    """Yield the policies of empirical risk at most `ceiling`, in lexicographic order.

    The list ends early if the run reaches a limit, which ``budget.stop_reason()`` then names.
    """
    tree = plant(problem, [empirical_law(problem)], budget, reduced=False)
    # The bounds that prune are exact but for rounding, so they get the room of a tie.
    walk = Walk(tree, Incumbent(setting_of(problem).tolerance, ceiling=ceiling), budget.stop_reason)
    try:
        for leaves, alive in walk.descend(tree.root(), problem.layers - 1, merge=False):
            for piece in leaves.pieces(2**16) if alive else ():
                yield from _passing(walk, piece, ceiling)
            budget.spend(walk.work)
            walk.work = 0.0
    except OutOfTime:
        return


def _passing(walk: Walk, leaves: Block, ceiling: float) -> Iterator[Policy]:
    bounds = np.concatenate([bounds for _, bounds in walk.screened(leaves)] or [np.empty((0, 0))])
    nodes, actions = np.nonzero(np.inf > bounds.T)
    for start in range(0, len(nodes), walk.tree.exact_batch):
        batch = slice(start, start + walk.tree.exact_batch)
        found = walk.evaluated(leaves, nodes[batch], leaves.actions.start + actions[batch])
        yield from (policy for policy, value in found if value <= ceiling)
