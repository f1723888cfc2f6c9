"""Is a hold-out set new? Its fingerprints are compared with those of the samples a model saw.

Fresh draws from a small finite population repeat training samples too, and must be kept. So shared
samples count as copies only if the repeats within the two sets do not explain them.
"""

import math

import numpy as np
from scipy.special import bdtrc

from dro_transformer._support import Fingerprints
from dro_transformer.data import run_prints

_CHANCE = 1e-6  # below which a pattern is not put down to luck
_CHANCE_IF_ALL_SHARED = 1e-2


def are_same(first: Fingerprints, second: Fingerprints) -> bool:
    """Return whether two sets hold the same samples, in any order."""
    return np.array_equal(np.sort(first), np.sort(second))


def holds_copies(holdout: Fingerprints, seen: Fingerprints) -> bool:
    """Return whether the samples that two sets share cannot have been drawn twice by chance."""
    if not np.isin(holdout, seen).any():
        return False
    repeats = _equal_pairs(holdout) + _equal_pairs(seen)
    if repeats == 0 or are_same(holdout, seen):
        return True
    collision = repeats / (math.comb(len(holdout), 2) + math.comb(len(seen), 2))
    return _twins_are_split(holdout, seen) or _share_a_run(holdout, seen, collision)


def _equal_pairs(prints: Fingerprints) -> int:
    counts = np.unique(prints, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _twins_are_split(first: Fingerprints, second: Fingerprints) -> bool:
    """Test whether too many of the samples that occur exactly twice do so once in each set."""
    values, counts = np.unique(np.concatenate([first, second]), return_counts=True)
    twins = values[counts == 2]
    split = np.count_nonzero(np.isin(twins, first) & np.isin(twins, second))
    by_chance = len(first) * len(second) / math.comb(len(first) + len(second), 2)
    level = _CHANCE_IF_ALL_SHARED if np.isin(first, second).all() else _CHANCE
    return bool(split > 0 and bdtrc(split - 1, len(twins), by_chance) < level)


def _share_a_run(first: Fingerprints, second: Fingerprints, collision: float) -> bool:
    """Look for a common stretch too long for two draws that agree with probability `collision`."""
    if _is_grouped(first) or _is_grouped(second):
        return False
    length = math.ceil(math.log(_CHANCE / (len(first) * len(second))) / math.log(collision))
    if length > min(len(first), len(second)):
        return False
    return bool(np.isin(run_prints(first, length), run_prints(second, length)).any())


def _is_grouped(prints: Fingerprints) -> bool:
    """Return whether equal samples stand together, as after sorting: the order is then no clue."""
    stretches = 1 + np.count_nonzero(prints[1:] != prints[:-1])
    return stretches == len(np.unique(prints)) < len(prints)
