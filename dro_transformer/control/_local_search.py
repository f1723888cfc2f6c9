"""Good policies early: exact searches of small parts of the tree around the best policy so far."""

import math
from collections.abc import Callable

import numpy as np

from dro_transformer._arrays import Ints
from dro_transformer.control._incumbent import Incumbent
from dro_transformer.control._problem import Policy
from dro_transformer.control._tree import Tree
from dro_transformer.control._walk import Walk
from dro_transformer.layers._actions import ActionSet
from dro_transformer.layers._families import Listed

_CELLS = 2**21  # of one neighbourhood: its policies times the samples


def first_guess(tree: Tree, incumbent: Incumbent, steps: int = 1) -> tuple[Incumbent, float]:
    """Search `steps` neighbourhoods, ignoring the clock. Return the incumbent and the work."""
    walk = Walk(tree, incumbent, _never)
    improve(walk, 0, steps, _never)
    return walk.incumbent, walk.work


def _never() -> bool:
    return False


def improve(walk: Walk, seed: int, steps: int, stop: Callable[[], object]) -> None:
    """Descend from a random policy or, for an even seed, from the best one that `walk` knows.

    The descent ends after `steps` neighbourhoods, or when several in a row bring nothing.
    """
    tree, rng = walk.tree, np.random.default_rng(seed)
    sizes = [len(actions) for actions in tree.sets]
    budget = max(min(_CELLS / tree.cell_work / len(tree.objective), tree.policy_count / 256), 2)
    policy: Policy = tuple(int(rng.integers(size)) for size in sizes)
    value, failures = math.inf, 0
    if seed % 2 == 0 and walk.incumbent.candidates:
        policy, value = walk.incumbent.candidates[-1]
    for _ in range(steps):
        choices = _neighbourhood(policy, sizes, budget, rng)
        sets = [
            ActionSet._of(Listed(s._take(c)), "chosen")
            for s, c in zip(tree.sets, choices, strict=True)
        ]
        part = Tree(tree.objective, sets, tree.device, tree.memory_limit)
        tolerance = walk.incumbent.tolerance
        local = Walk(part, Incumbent(tolerance, walk.incumbent.above, value - 2 * tolerance), stop)
        local.explore(part.root())
        walk.work += local.work
        if local.incumbent.value < value - tolerance:
            places, value = local.incumbent.candidates[-1]
            policy, failures = tuple(int(c[p]) for c, p in zip(choices, places, strict=True)), 0
            walk.incumbent = walk.incumbent.offered([(policy, value)])
        elif (failures := failures + 1) > 2 * len(sizes):
            return


def _neighbourhood(
    policy: Policy, sizes: list[int], budget: float, rng: np.random.Generator
) -> list[Ints]:
    """Choose actions for each layer, the policy's among them, to make about `budget` policies.

    Layers take their turn in random order, and each takes the square root of what is left.
    """
    choices = [np.array([action]) for action in policy]
    for turn, layer in enumerate(rng.permutation(len(sizes)), start=1):
        wanted = budget if turn == len(sizes) else math.sqrt(budget)
        count = min(max(int(wanted), 1), sizes[layer])
        if count > 1:
            choices[layer] = np.union1d(
                rng.choice(sizes[layer], count, replace=False), choices[layer]
            )
        budget /= len(choices[layer])
    return choices
