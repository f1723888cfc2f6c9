"""Good policies early: exact searches of small parts of the tree around the best policy so far."""

import math

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer.control import Policy
from dro_transformer.layers import Listed, action_set, family_of, neighbours, weights_at
from dro_transformer.search.objective import Incumbent, Objective
from dro_transformer.search.tree import Block, Tree
from dro_transformer.search.walk import Walk

_CELLS = 2**21  # of one neighbourhood: its policies times the samples
_STEPS = 6  # neighbourhoods in one local search
_FEW = 256  # samples that stand in for thousands
_MOST_NOISE = 0.3

_SAMPLES = 256  # that a prefix is judged on


def initial_incumbent(tree: Tree, incumbent: Incumbent) -> tuple[Incumbent, float]:
    """Find a first good policy, ignoring the clock. Return the incumbent and the work it took.

    With thousands of samples, the policy comes from a search on a few of them.
    """
    if len(tree.objective) <= 16 * _FEW:
        if tree.small and tree.size <= 4 * _FEW:  # the whole search is about as quick
            return incumbent, 0.0
        walk = _first_search(tree, incumbent)
        return walk.incumbent, walk.work
    small = Tree(tree.objective.thinned(_FEW), tree.sets, tree.device, tree.memory_limit)
    walk = _first_search(small, Incumbent(incumbent.tolerance))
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


def _first_search(tree: Tree, incumbent: Incumbent) -> Walk:
    """Search one neighbourhood of the best policy known, and return the walk that did."""
    walk, size = Walk(tree, incumbent, lambda: False), _neighbourhood_size(tree)
    if tree.tiling is not None:  # whose sweep soon does better
        size = min(size, _FEW / 4)
    _search_among(walk, _neighbourhood(walk, size, np.random.default_rng(0)))
    return walk


def _descend(walk: Walk, rng: np.random.Generator) -> None:
    """Search random neighbourhoods, each around the best policy so far."""
    for _ in range(_STEPS):
        _search_among(walk, _neighbourhood(walk, _neighbourhood_size(walk.tree), rng))


def _neighbourhood_size(tree: Tree) -> float:
    """Return how many policies a neighbourhood may have."""
    fitting = _CELLS / tree.cell_work / max(len(tree.objective), 32)
    if tree.device == "numpy":
        fitting /= 16
    return max(min(fitting, tree.size // 256), 2)


def _best_policy(walk: Walk) -> Policy:
    candidates = walk.incumbent.candidates
    return candidates[-1][0] if candidates else (0,) * len(walk.tree.sets)


def _search_among(walk: Walk, choices: list[Ints]) -> None:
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


def _neighbourhood(walk: Walk, size: float, rng: np.random.Generator) -> list[Ints]:
    """Choose actions for each layer, the best policy's among them, to make about `size` policies.

    Layers take their turn in random order, and each takes the square root of what is left.
    """
    sets, policy = walk.tree.sets, _best_policy(walk)
    choices = [np.array([action]) for action in policy]
    for turn, layer in enumerate(rng.permutation(len(sets)), start=1):
        wanted = size if turn == len(sets) else math.sqrt(size)
        if (count := min(int(wanted), len(sets[layer]))) > 1:
            drawn = neighbours(family_of(sets[layer]), policy[layer], count, rng)
            choices[layer] = np.union1d(drawn, choices[layer])
        size /= len(choices[layer])
    return choices


def beam_search(walk: Walk, rng: np.random.Generator, noise: float) -> None:
    """Keep the most promising prefixes at each depth, and search their last two layers exactly.

    Promise is multiplied by a random factor of about ``e^±noise``, so that repeats differ.
    """
    tree = walk.tree
    block = tree.root()
    while block.depth <= tree.job_depth:
        last = block.depth == tree.job_depth
        pairs = tree.job_pairs if last else tree.pairs_at_once(block.depth) // 4 + 1
        if len(block.ids) > (width := max(pairs // len(block.actions), 1)):
            errors = _affine_errors(tree.objective, block) * rng.lognormal(0, noise, len(block.ids))
            block = block.rows(np.isin(np.arange(len(errors)), np.argsort(errors)[:width]))
        block = block.piece(pairs, int(rng.integers(block.piece_count(pairs))))
        if last:
            walk.explore(block)
        if last or (children := walk.children(block, merge=False)) is None:
            return
        block = children


def _affine_errors(objective: Objective, block: Block) -> Floats:
    """Return, for each node, how well an affine map of the mean token predicts the mean target."""
    samples = objective.schedule.samples[: min(objective.schedule.starts[1], _SAMPLES)]
    setting = objective.setting
    targets = setting.loss.masses @ objective.steps[samples] * setting.grid.step
    targets = targets[:, setting.scored]
    targets -= targets.mean(axis=0)
    means = np.einsum("i,sic->sc", setting.loss.masses, block.table)[block.ids[:, samples]]
    means -= means.mean(axis=1, keepdims=True)
    # The ridge is the noise of one rounding: what hides below it does not survive the next layer.
    gram = means.mT @ means + len(samples) / 12 * np.eye(setting.dim)
    moments = means.mT @ targets
    explained = (moments * np.linalg.solve(gram, moments)).sum(axis=(1, 2))
    return np.asarray((targets**2).sum() - explained)
