"""Setting samples aside for testing, so that none of their targets is trained on."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dro_transformer._support import (
    Bools,
    Floats,
    InputError,
    Ints,
    distinct_rows,
    probability,
    whole_number,
)
from dro_transformer.data.dataset import Dataset, series_rows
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
    if not len(kept := _apart_from(data, aside)):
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
        if not len(kept := np.intersect1d(rows, _apart_from(data, held))):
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
    varied = _log_chance(data.x) + _log_chance(data.y) < math.log(_CHANCE / len(data))
    varied |= varied[first[counts > 1]].mean() > 0.5  # among copies, a plain sample is one too
    leaders = np.where(varied, first[kinds], leaders)
    return np.unique(leaders, return_inverse=True)[1]


def distinct_count(data: Dataset) -> int:
    """Return the number of samples that have weight, counting all copies of one as one."""
    return len(np.unique(copy_groups(data)[data.weights > 0]))


def distinctive(data: Dataset, tries: int) -> Bools:
    """Return which samples are so varied that none of `tries` independent draws should equal it."""
    inputs, targets = _log_chance(data.x), _log_chance(data.y)
    # A target may follow from its input, unless it is a later window.
    chance = inputs + targets if data.windows else np.minimum(inputs, targets)
    return np.asarray(chance < math.log(_CHANCE / tries))


def _log_chance(values: Floats) -> Floats:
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


def _apart_from(data: Dataset, held: Ints) -> Ints:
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
