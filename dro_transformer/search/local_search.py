"""Good policies early: exact searches of small parts of the tree around the best policy so far."""

import math

import numpy as np

from dro_transformer._support import Ints
from dro_transformer.control import Policy
from dro_transformer.layers import Listed, action_set, family_of, neighbours, weights_at
from dro_transformer.search.beam import beam_search
from dro_transformer.search.incumbent import Incumbent
from dro_transformer.search.tree import Tree
from dro_transformer.search.walk import Walk

_CELLS = 2**21  # of one neighbourhood: its policies times the samples
_STEPS = 6
_LINES_FROM = 1024  # policies in a neighbourhood; in a smaller tree one search is enough
_FEW = 256
_MOST_NOISE = 0.3


def first_guess(tree: Tree, incumbent: Incumbent) -> tuple[Incumbent, float]:
    """Do a little work, ignoring the clock. Return the new incumbent, and how much it was.

    With many samples, the guess comes from a search on a few of them.
    """
    if len(tree.objective) <= 16 * _FEW:
        walk = _started(tree, incumbent)
        return walk.incumbent, walk.work
    small = Tree(tree.objective.thinned(_FEW), tree.sets, tree.device, tree.memory_limit)
    walk = _started(small, Incumbent(incumbent.tolerance))
    if small.size * small.cell_work * _FEW <= 4 * _CELLS:
        walk.explore(small.root())
    else:
        improve(walk, 0)
    policy, _ = walk.incumbent.candidates[-1]
    return incumbent.offered([(policy, tree.value(policy))]), walk.work


def improve(walk: Walk, seed: int) -> None:
    """Run a beam search, without noise if the seed is 0, and descend from the best policy known."""
    rng = np.random.default_rng(seed)
    beam_search(walk, rng, noise=rng.uniform(0, _MOST_NOISE) if seed else 0.0)
    _descend(walk, rng)


def _started(tree: Tree, incumbent: Incumbent) -> Walk:
    """Search one neighbourhood. In a large tree, then vary each of the last two layers alone."""
    walk, rng = Walk(tree, incumbent, lambda: False), np.random.default_rng(0)
    budget = _budget(tree) if tree.tiling is None else min(_budget(tree), _FEW / 4)
    if budget < _LINES_FROM:
        _search_part(walk, _neighbourhood(walk, budget, rng))
        return walk
    _search_part(walk, _neighbourhood(walk, budget / 4, rng))
    for layer in reversed(range(max(len(tree.sets) - 2, 0), len(tree.sets))):
        choices = [np.array([action]) for action in _best(walk)]
        choices[layer] = tree.indices(layer, np.arange(min(tree.widths[layer], int(budget))))
        _search_part(walk, choices)
    return walk


def _descend(walk: Walk, rng: np.random.Generator) -> None:
    """Search random neighbourhoods, each around the best policy so far."""
    for _ in range(_STEPS):
        _search_part(walk, _neighbourhood(walk, _budget(walk.tree), rng))


def _budget(tree: Tree) -> float:
    """Return how many policies a neighbourhood may have."""
    fitting = _CELLS / tree.cell_work / max(len(tree.objective), 32)
    return max(min(fitting, tree.size // 256), 2)


def _best(walk: Walk) -> Policy:
    candidates = walk.incumbent.candidates
    return candidates[-1][0] if candidates else (0,) * len(walk.tree.sets)


def _search_part(walk: Walk, choices: list[Ints]) -> None:
    """Offer the incumbent what is better among the policies made of each layer's `choices`."""
    tree, known = walk.tree, walk.incumbent
    pairs = zip(tree.sets, choices, strict=True)
    sets = [action_set(Listed(weights_at(actions, own)), "chosen") for actions, own in pairs]
    part = Tree(tree.objective, sets, tree.plain_device, tree.memory_limit)
    better = Incumbent(known.tolerance, known.above, known.value - 2 * known.tolerance)
    local = Walk(part, better, walk.stop)
    local.explore(part.root())
    walk.work += local.work
    walk.incumbent = known.offered(
        (tuple(int(own[place]) for own, place in zip(choices, places, strict=True)), value)
        for places, value in local.incumbent.candidates
    )


def _neighbourhood(walk: Walk, budget: float, rng: np.random.Generator) -> list[Ints]:
    """Choose actions for each layer, the best policy's among them, to make about `budget` policies.

    Layers take their turn in random order, and each takes the square root of what is left.
    """
    sets, policy = walk.tree.sets, _best(walk)
    choices = [np.array([action]) for action in policy]
    for turn, layer in enumerate(rng.permutation(len(sets)), start=1):
        wanted = budget if turn == len(sets) else math.sqrt(budget)
        if (count := min(int(wanted), len(sets[layer]))) > 1:
            drawn = neighbours(family_of(sets[layer]), policy[layer], count, rng)
            choices[layer] = np.union1d(drawn, choices[layer])
        budget /= len(choices[layer])
    return choices
