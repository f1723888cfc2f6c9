"""Good policies early: a beam of the prefixes that keep the most information about the targets."""

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.search.block import Block
from dro_transformer.search.objective import Objective
from dro_transformer.search.walk import Walk

_SAMPLES = 256  # that a prefix is judged on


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
    targets = (setting.loss.masses @ objective.steps[samples] * setting.grid.step)[
        :, setting.scored
    ]
    targets -= targets.mean(axis=0)
    means = np.einsum("i,sic->sc", setting.loss.masses, block.table)[block.ids[:, samples]]
    means -= means.mean(axis=1, keepdims=True)
    # The ridge is the noise of one rounding: what hides below it does not survive the next layer.
    gram = means.mT @ means + len(samples) / 12 * np.eye(setting.dim)
    moments = means.mT @ targets
    explained = (moments * np.linalg.solve(gram, moments)).sum(axis=(1, 2))
    return np.asarray((targets**2).sum() - explained)
