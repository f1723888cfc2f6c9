"""Setting samples aside for testing, so that none of their targets is trained on."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from dro_transformer._support import InputError, Ints, probability, whole_number
from dro_transformer.data.dataset import Dataset, series_rows
from dro_transformer.data.timeline import window_starts


def split(data: Dataset, share: float, rng: Generator) -> tuple[Dataset, Dataset]:
    """Return the samples that are kept, and the `share` of them that is set aside.

    The split is random, but windows are split by time: the latest of each series are set aside, and
    those before them whose targets overlap theirs go to neither part. A series with a single window
    is kept.
    """
    count, share = len(data), probability(share, "holdout")
    if data.windows and (long := [rows for rows in series_rows(data) if len(rows) > 1]):
        aside = np.concatenate([rows[-max(1, round(share * len(rows))) :] for rows in long])
    else:
        aside = np.flatnonzero(rng.permutation(count) < max(1, round(share * count)))
    if not len(kept := _apart_from(data, aside)):
        raise InputError(
            f"Setting {share:.0%} of the {count:,} samples aside leaves none to train on. Give "
            "more data, or a smaller holdout=."
        )
    return data[kept], data[aside]


def fold_rows(data: Dataset, folds: int, rng: Generator) -> Iterator[tuple[Ints, Ints]]:
    """Yield the rows to train on and the rows held out, for each fold of the samples with weight.

    Folds are random, but a fold of windows is one period of each series, and the windows on either
    side whose targets overlap it are not trained on.
    """
    rows, folds = np.flatnonzero(data.weights), whole_number(folds, "folds", least=2)
    if len(rows) < folds:
        raise InputError(
            f"folds={folds}, but only {len(rows)} samples have weight. Use fewer folds, or give "
            "validation data."
        )
    parts = np.array_split(rng.permutation(rows), folds)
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
