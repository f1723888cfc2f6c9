"""Setting samples aside so that none of their targets is trained on, and checking that it is so.

A hold-out set is checked by comparing its hashes with those of the samples that a model saw. Fresh
draws from a small population repeat training samples too, and so do the flat spells of a series. So
shared samples count as copies only if chance does not explain them.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy.special import bdtrc

from dro_transformer._support import (
    Bools,
    Floats,
    InputError,
    Ints,
    distinct_rows,
    probability,
    whole_number,
)
from dro_transformer.data.dataset import (
    STRETCH,
    Dataset,
    needs_all_digits,
    occurring_once,
    run_hashes,
    series_rows,
)
from dro_transformer.data.origin import Fingerprints, Seen, seen_by
from dro_transformer.data.windows import window_starts

_CHANCE = 0.01  # a repeat that is expected less often than this is a copy


def split(data: Dataset, share: float, rng: Generator) -> tuple[Dataset, Dataset]:
    """Return the samples that are kept, and the `share` of them that is set aside.

    Windows are split by time: the latest of each series are set aside, and those before them whose
    targets overlap theirs go to neither part. A series with a single window is kept. Other samples
    are split at random, with all copies of a sample on one side.
    """
    count, share = len(data), probability(share, "holdout")
    if data.windows and (long := [rows for rows in series_rows(data) if len(rows) > 1]):
        aside = np.concatenate([rows[-max(1, round(share * len(rows))) :] for rows in long])
    else:
        groups = copy_groups(data)
        order = rng.permutation(int(groups.max()) + 1)
        aside = np.flatnonzero(order[groups] < max(1, round(share * len(order))))
    if not len(kept := _rows_apart_from(data, aside)):
        raise InputError(
            f"Setting {share:.0%} of the {count:,} samples aside leaves none to train on. Give "
            "more data, or a smaller holdout=."
        )
    return data[kept], data[aside]


def fold_rows(data: Dataset, folds: int, rng: Generator) -> Iterator[tuple[Ints, Ints]]:
    """Yield the rows to train on and the rows held out, for each fold of the samples with weight.

    A fold of windows is one period of each series, and the windows on either side whose targets
    overlap it are not trained on. Other folds are random, with all copies of a sample in one.
    """
    rows, folds = np.flatnonzero(data.weights), whole_number(folds, "folds", least=2)
    groups = np.arange(len(data)) if data.windows else copy_groups(data)
    if len(distinct := np.unique(groups[rows])) < folds:
        raise InputError(
            f"folds={folds}, but only {len(distinct)} distinct samples have weight. Use fewer "
            "folds, or give validation data."
        )
    dealt = np.array_split(rng.permutation(distinct), folds)
    parts = [rows[np.isin(groups[rows], part)] for part in dealt]
    if data.windows:
        fold_of, turn = np.full(len(data), -1), 0
        for own in series_rows(data):
            # The next series goes on where this one's longer periods end, so no fold stays empty.
            for index, period in enumerate(
                np.array_split(own := own[data.weights[own] > 0], folds)
            ):
                fold_of[period] = (index + turn) % folds
            turn += len(own)
        parts = [np.flatnonzero(fold_of == fold) for fold in range(folds)]
    for held in parts:
        if not len(kept := np.intersect1d(rows, _rows_apart_from(data, held))):
            raise InputError(
                f"With folds={folds}, the {len(rows):,} windows overlap so that one fold leaves "
                "none to train on. Give more data or validation data, or a larger stride=."
            )
        yield kept, held


def without_latest(data: Dataset, share: float) -> Dataset:
    """Return windows without the latest `share` of each series."""
    kept = [rows[: len(rows) - round(share * len(rows))] for rows in series_rows(data)]
    return data[np.concatenate(kept)]


def copy_groups(data: Dataset) -> Ints:
    """Number the samples from 0, giving copies of a sample the same number.

    Equal samples are copies if their values are too varied for independent draws to repeat them, as
    draws of a few bits or of dry days do. They are also copies if the counts of all distinct
    samples have a common factor that chance does not explain.

    Examples
    --------
    >>> x = np.array([2.9, 1.7, 2.9, 0.31416, 0.27183]).reshape(5, 1, 1)
    >>> copy_groups(Dataset(x, 2 * x))
    array([0, 1, 0, 2, 3])
    """
    values = np.concatenate([data.x, data.y], axis=2).reshape(len(data), -1)
    first, kinds = distinct_rows(values)
    if len(first) == len(data):
        return np.arange(len(data))
    counts = np.bincount(kinds)
    factor, leaders = int(np.gcd.reduce(counts)), np.arange(len(data))
    if float(factor) ** (1 - len(first)) < _CHANCE**2:
        copies = np.argsort(kinds, kind="stable").reshape(-1, factor)
        leaders[copies] = copies[:, :1]
    varied = _log_repeat_chance(data.x) + _log_repeat_chance(data.y) < math.log(_CHANCE / len(data))
    varied |= varied[first[counts > 1]].mean() > 0.5  # among copies, a plain sample is one too
    leaders = np.where(varied, first[kinds], leaders)
    return np.unique(leaders, return_inverse=True)[1]


def _too_varied_to_recur(data: Dataset, tries: int) -> Bools:
    """Return which samples are so varied that none of `tries` independent draws should equal it."""
    inputs, targets = _log_repeat_chance(data.x), _log_repeat_chance(data.y)
    # A target may follow from its input, unless it is a later window.
    chance = inputs + targets if data.windows else np.minimum(inputs, targets)
    return np.asarray(chance < math.log(_CHANCE / tries))


def _log_repeat_chance(values: Floats) -> Floats:
    """Estimate the log of the chance that a new draw repeats each sequence.

    A change of ``k`` rounding steps is given one chance in ``k + 1``. Changes are from token to
    token, or for a single token from the median.
    """
    if values.shape[1] == 1:
        changes = abs(values - np.median(values, axis=0))
    else:
        changes = abs(np.diff(values, axis=1))
    steps = [_rounding_step(column) for column in values.T]
    return np.asarray(-np.log1p(changes / steps).sum(axis=(1, 2)))


def _rounding_step(values: Floats) -> float:
    """Return the step that the values were rounded to, or else about that of float32."""
    if not len(gaps := np.diff(np.unique(values))):
        return math.inf
    finest = 1e-7 * float(gaps.sum())
    step = float(gaps[gaps > finest].min(initial=gaps.max()))
    return step if np.all(abs(gaps / step - np.round(gaps / step)) < 1e-3) else finest


def _rows_apart_from(data: Dataset, held: Ints) -> Ints:
    """Return the rows that share no target step with the rows `held`."""
    if not data.windows:
        return np.setdiff1d(np.arange(len(data)), held)
    starts, length = window_starts(data).copy(), data.y.shape[1]
    spacing = int(starts.max()) + length
    for index, rows in enumerate(series_rows(data)):
        starts[rows] += index * spacing  # one line for all series, on which no two touch
    taken = np.sort(starts[held])
    before = np.searchsorted(taken, starts - length, side="right")
    return np.flatnonzero(before == np.searchsorted(taken, starts + length))


_SIGNIFICANCE = 1e-6  # below which a pattern is not put down to luck
_SIGNIFICANCE_IF_SUSPECT = 1e-2  # the same, where there is another sign of copying
_TRAINED = "the model was trained on"
_STEERED = "steered a choice of actions, scaling, scenarios, start or radius"


def check_is_new(
    holdout: Dataset, trained: Seen, steered: Seen, vouched: bool = False
) -> list[str]:
    """Refuse a hold-out set that holds copies of what a model saw, and return its caveats.

    If the user `vouched` for independent draws, a sample that repeats within each set may repeat
    across them too, however varied it is.
    """
    caveats = []
    for role, seen in ((_TRAINED, trained), (_STEERED, steered)):
        hashes, known = _comparable_hashes(holdout, seen)
        if not (count := np.count_nonzero(np.isin(hashes, known))):
            continue
        shared = f"{count:,} of the {len(holdout):,} hold-out samples equal samples that {role}"
        if seen.exact is None and needs_all_digits(holdout.x, holdout.y):
            caveats.append(
                f"{shared}, in the seven digits that its file records. That is too few to tell "
                "these samples apart; copies would void the bounds."
            )
        elif _holds_copies(holdout, hashes, known, vouched):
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
    own, known = _comparable_hashes(data, seen)
    return np.array_equal(np.sort(own), np.sort(known))


def _comparable_hashes(data: Dataset, seen: Seen) -> tuple[Fingerprints, Fingerprints]:
    """Return both sets' hashes: of float32 values, or of all digits where float32 blurs them."""
    own = seen_by(data)
    if own.exact is not None and seen.exact is not None and needs_all_digits(data.x, data.y):
        return own.exact, seen.exact
    return own.samples, seen.samples


def _holds_copies(
    holdout: Dataset, hashes: Fingerprints, seen: Fingerprints, vouched: bool
) -> bool:
    """Return whether the samples that two sets share cannot have come twice by chance."""
    if np.array_equal(np.sort(hashes), np.sort(seen)) and (len(seen) == 1 or np.ptp(seen) > 0):
        return True
    varied = _too_varied_to_recur(holdout, len(hashes) * len(seen))
    repeats = _equal_pairs(hashes) + _equal_pairs(seen)
    # Where only plain samples repeat, as in a flat spell, a single varied one is a copy.
    own, others = hashes[varied], seen[~np.isin(seen, hashes[~varied])]
    if np.isin(own, others).any() and not _equal_pairs(own) + _equal_pairs(others):
        return True
    # Copied rows that were split at random repeat within each set just as they do across them.
    if not (vouched or holdout.windows) and (
        np.isin(own, seen).any() or _counts_share_a_factor(hashes, seen)
    ):
        return True
    collision = (repeats + 1) / (math.comb(len(hashes), 2) + math.comb(len(seen), 2) + 2)
    length = math.ceil(math.log(_SIGNIFICANCE / (len(hashes) * len(seen))) / math.log(collision))
    if not holdout.windows:
        return _too_many_shared(hashes, seen, hashes) or _share_a_run(hashes, seen, length)
    # One blip in a dry spell makes many equal windows, each of which tells of its neighbours.
    overlap = 2 * holdout.x.shape[1]
    return _too_many_shared(hashes, seen, hashes[varied]) or _share_a_run(
        _without_repeats(hashes), _without_repeats(seen), length * overlap
    )


def _equal_pairs(hashes: Fingerprints) -> int:
    """Count the pairs of equal samples."""
    counts = np.unique(hashes, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _counts_share_a_factor(first: Fingerprints, second: Fingerprints) -> bool:
    """Return whether the samples' counts in both sets together have an unlikely common factor."""
    counts = np.unique(np.concatenate([first, second]), return_counts=True)[1]
    return float(np.gcd.reduce(counts)) ** (1 - len(counts)) < _SIGNIFICANCE


def _too_many_shared(first: Fingerprints, second: Fingerprints, suspects: Fingerprints) -> bool:
    """Test whether the two sets share more of the `suspects` than a random split would give them.

    Samples are grouped by how often they occur in all, ``k``. Were the sets drawn alike, every way
    to deal the ``k`` occurrences between them would be as likely.
    """
    total = len(first) + len(second)
    values, counts = np.unique(np.concatenate([first, second]), return_counts=True)
    shared = np.isin(values, suspects) & np.isin(values, second)
    level = _SIGNIFICANCE_IF_SUSPECT if np.isin(first, second).all() else _SIGNIFICANCE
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
    return bool(
        np.isin(run_hashes(first, length), occurring_once(run_hashes(second, length))).any()
    )


def _without_repeats(hashes: Fingerprints) -> Fingerprints:
    """Collapse each run of equal hashes into one."""
    return np.asarray(hashes[np.append(True, hashes[1:] != hashes[:-1])])


def _is_grouped(hashes: Fingerprints) -> bool:
    """Return whether equal samples stand together, as after sorting: the order is then no clue."""
    return len(_without_repeats(hashes)) == len(np.unique(hashes)) < len(hashes)
