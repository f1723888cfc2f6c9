"""Where windows lie in their series, and what follows from it for leaks."""

import hashlib

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer.data.dataset import Dataset, series_rows


def window_starts(data: Dataset) -> Ints:
    """Return the step of its series at which each window starts.

    Windows that came as arrays do not record it. They are taken to be in the order of time, and
    each is put as close to the one before as their values allow, so that no overlap is missed.
    """
    if data.starts is not None:
        return data.starts
    starts = np.zeros(len(data), np.int64)
    for rows in series_rows(data):
        starts[rows[1:]] = np.cumsum(_shifts(data.x[rows], data.y[rows]))
    return starts


def _shifts(x: Floats, y: Floats) -> Ints:
    """Return the least shift at which each sample continues the one before, or else its length."""
    steps, length = np.concatenate([x, y], axis=2), x.shape[1]
    shifts = np.full(len(steps) - 1, length)
    for shift in range(length - 1, 0, -1):
        fits = (steps[1:, 0] == steps[:-1, shift]).all(axis=1)  # one step rules most pairs out
        pairs = np.flatnonzero(fits)
        fits[pairs] = (steps[pairs + 1, :-shift] == steps[pairs, shift:]).all(axis=(1, 2))
        shifts[fits] = shift
    return shifts


def overlap_evidently(data: Dataset) -> bool:
    """Tell whether most samples continue the one before, beyond what chance gives."""
    length = data.x.shape[1]
    if length < 2 or len(data) < 4:
        return False
    # In a random order, only flat or coarse values still seem to overlap.
    own, by_chance = (
        np.mean(_shifts(data.x[rows], data.y[rows]) < length)
        for rows in (slice(None), np.random.default_rng(0).permutation(len(data)))
    )
    return bool(own - by_chance > max(0.3, 2 / len(data) ** 0.5))


def shown_targets(data: Dataset) -> int:
    """Return how many leading target steps the inputs show, as with a horizon below the window.

    It is the largest ``k`` at which, in every sample, a target coordinate starts with the last
    ``k`` steps of an input coordinate. Steps that hold one value throughout show nothing.

    Examples
    --------
    >>> from dro_transformer import cut_windows
    >>> [shown_targets(cut_windows(range(20), 4, horizon=horizon)) for horizon in (1, 4)]
    [3, 0]
    """
    inputs, targets = _step_prints(data.x), _step_prints(data.y)
    for count in range(data.x.shape[1], 0, -1):
        endings = {column[-count:].tobytes() for column in inputs}
        for index, column in enumerate(targets):
            if column[:count].tobytes() in endings and np.ptp(data.y[:, :count, index]) > 0:
                return count
    return 0


def _step_prints(values: Floats) -> Ints:
    """Return a hash over the samples, of shape (dim, tokens)."""
    digests = (
        hashlib.blake2b(step.tobytes(), digest_size=8).digest() for row in values.T for step in row
    )
    return np.frombuffer(b"".join(digests), np.int64).reshape(values.shape[:0:-1])
