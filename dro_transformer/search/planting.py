"""Whether a search is large enough to repay compiling.

Small searches run in NumPy, until together they have taken about as long as the compiler would.
That history must not show in any result. So it counts only for a search that runs to its one
answer, and such a search is charged the same work on either back end.
"""

import math
from collections.abc import Sequence

from dro_transformer._support import Budget
from dro_transformer.control import Problem
from dro_transformer.measures import Law
from dro_transformer.model import setting_of
from dro_transformer.search.objective import Objective
from dro_transformer.search.tree import Tree

_SMALL = 2**21  # cells: a second or two in NumPy
_PATIENCE = 2**24

_spent = 0.0  # cells that this process has searched


def plant(problem: Problem, laws: Sequence[Law], options: Budget, *, reduced: bool = True) -> Tree:
    """Return a problem's tree, on the back end that its size and the options call for."""
    objective = Objective(setting_of(problem), laws)
    tree = Tree(objective, problem.actions, options.device, options.memory_limit, reduced)
    return tree.on("numpy") if is_small(tree) and options.device is None else tree


def is_small(tree: Tree) -> bool:
    return tree.cells <= _SMALL


def hastened(tree: Tree, options: Budget) -> Tree:
    """Count a search, and return its tree on the kernels if they are worth having by now."""
    global _spent
    if options.device is not None:
        return tree
    _spent += tree.cells if is_small(tree) else math.inf
    return tree.on(None) if is_small(tree) and options.gap == 0 and _spent > _PATIENCE else tree
