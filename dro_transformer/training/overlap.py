"""Is a hold-out set new? Its fingerprints are compared with those of the samples a model saw.

Fresh draws from a small population repeat training samples too, and so do the flat spells of a
series. So shared samples count as copies only if chance does not explain them.
"""

import math

import numpy as np
from scipy.special import bdtrc

from dro_transformer._support import Fingerprints, InputError, Seen, seen_by
from dro_transformer.data import STRETCH, Dataset, distinctive, lone, needs_all_digits, run_prints

_CHANCE = 1e-6  # below which a pattern is not put down to luck
_CHANCE_IF_SUSPECT = 1e-2  # the same, where there is another sign of copying
_TRAINED, _STEERED = (
    "the model was trained on",
    "steered a choice of actions, scaling, scenarios, start or radius",
)


def check_is_new(
    holdout: Dataset, trained: Seen, steered: Seen, vouched: bool = False
) -> list[str]:
    """Refuse a hold-out set that holds copies of what a model saw, and return its caveats.

    If the user `vouched` for independent draws, a sample that repeats within each set may repeat
    across them too, however varied it is.
    """
    caveats = []
    for role, seen in ((_TRAINED, trained), (_STEERED, steered)):
        prints, known = _comparable(holdout, seen)
        if not (count := np.count_nonzero(np.isin(prints, known))):
            continue
        shared = f"{count:,} of the {len(holdout):,} hold-out samples equal samples that {role}"
        if seen.exact is None and needs_all_digits(holdout.x, holdout.y):
            caveats.append(
                f"{shared}, in the seven digits that its file records. That is too few to tell "
                "these samples apart; copies would void the bounds."
            )
        elif _holds_copies(holdout, prints, known, vouched):
            raise InputError(
                f"{shared}, so this is no hold-out set. Give samples that training never saw. If "
                "these are fresh draws from a few possible values, give more of them, and say so "
                "with assume_independent=True."
            )
        else:
            caveats.append(
                f"{shared}. Fresh draws from a small population do that, and so do flat spells; "
                "copies would void the bounds."
            )
    if seen_by(holdout).samples.sum() in trained.stretches:  # the hash of a whole dataset
        raise InputError(
            f"This very set trained a model, or {_STEERED}, so it is no hold-out set. Give samples "
            "that training never saw."
        )
    if np.isin(seen_by(holdout).stretches, trained.stretches).any():
        raise InputError(
            f"The hold-out series repeats {STRETCH} or more steps of a series that training saw, "
            "so it is no hold-out set. Give a later period."
        )
    return caveats


def are_same(data: Dataset, seen: Seen) -> bool:
    """Return whether a dataset holds just the samples that were seen, in any order."""
    own, known = _comparable(data, seen)
    return np.array_equal(np.sort(own), np.sort(known))


def _comparable(data: Dataset, seen: Seen) -> tuple[Fingerprints, Fingerprints]:
    """Return both sets' hashes: of float32 values, or of all digits where float32 blurs them."""
    own = seen_by(data)
    if own.exact is not None and seen.exact is not None and needs_all_digits(data.x, data.y):
        return own.exact, seen.exact
    return own.samples, seen.samples


def _holds_copies(
    holdout: Dataset, prints: Fingerprints, seen: Fingerprints, vouched: bool
) -> bool:
    """Return whether the samples that two sets share cannot have come twice by chance."""
    if np.array_equal(np.sort(prints), np.sort(seen)) and (len(seen) == 1 or np.ptp(seen) > 0):
        return True
    varied = distinctive(holdout, len(prints) * len(seen))
    repeats = _equal_pairs(prints) + _equal_pairs(seen)
    # Where only plain samples repeat, as in a flat spell, a single varied one is a copy.
    own, others = prints[varied], seen[~np.isin(seen, prints[~varied])]
    if np.isin(own, others).any() and not _equal_pairs(own) + _equal_pairs(others):
        return True
    # Copied rows that were split at random repeat within each set just as they do across them.
    if not (vouched or holdout.windows) and (np.isin(own, seen).any() or _multiplied(prints, seen)):
        return True
    collision = (repeats + 1) / (math.comb(len(prints), 2) + math.comb(len(seen), 2) + 2)
    length = math.ceil(math.log(_CHANCE / (len(prints) * len(seen))) / math.log(collision))
    if not holdout.windows:
        return _too_many_shared(prints, seen, prints) or _share_a_run(prints, seen, length)
    # One blip in a dry spell makes many equal windows, each of which tells of its neighbours.
    overlap = 2 * holdout.x.shape[1]
    return _too_many_shared(prints, seen, prints[varied]) or _share_a_run(
        _changes(prints), _changes(seen), length * overlap
    )


def _equal_pairs(prints: Fingerprints) -> int:
    """Count the pairs of equal samples."""
    counts = np.unique(prints, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _multiplied(first: Fingerprints, second: Fingerprints) -> bool:
    """Return whether the samples' counts in both sets together have an unlikely common factor."""
    counts = np.unique(np.concatenate([first, second]), return_counts=True)[1]
    return float(np.gcd.reduce(counts)) ** (1 - len(counts)) < _CHANCE


def _too_many_shared(first: Fingerprints, second: Fingerprints, suspects: Fingerprints) -> bool:
    """Test whether too many of the samples that occur ``k`` times in all do so in both sets.

    Were the sets drawn alike, every way to deal the ``k`` between them would be as likely.
    """
    total = len(first) + len(second)
    values, counts = np.unique(np.concatenate([first, second]), return_counts=True)
    shared = np.isin(values, suspects) & np.isin(values, second)
    level = _CHANCE_IF_SUSPECT if np.isin(first, second).all() else _CHANCE
    sizes = np.unique(counts[shared])
    for size in sizes:
        dealt, group = np.arange(size), shared[counts == size]
        in_one = sum(np.prod((len(s) - dealt).clip(0) / (total - dealt)) for s in (first, second))
        if bdtrc(group.sum() - 1, len(group), 1 - in_one) < level / len(sizes):
            return True
    return False


def _share_a_run(first: Fingerprints, second: Fingerprints, length: int) -> bool:
    """Return whether both sets hold the same run of `length` samples, which `second` has once."""
    if length > min(len(first), len(second)) or _is_grouped(first) or _is_grouped(second):
        return False
    return bool(np.isin(run_prints(first, length), lone(run_prints(second, length))).any())


def _changes(prints: Fingerprints) -> Fingerprints:
    """Collapse each run of equal hashes into one."""
    return np.asarray(prints[np.append(True, prints[1:] != prints[:-1])])


def _is_grouped(prints: Fingerprints) -> bool:
    """Return whether equal samples stand together, as after sorting: the order is then no clue."""
    return len(_changes(prints)) == len(np.unique(prints)) < len(prints)
