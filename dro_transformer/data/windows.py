"""Windows of a series: cutting them, their overlaps, and what they show of their targets."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    MAX_FILE_BYTES,
    Array,
    Floats,
    InputError,
    Ints,
    finite_array,
    require_memory,
    whole_number,
)
from dro_transformer.data.dataset import Arrangement, Dataset, arranged, arrangement_of, series_rows

_DENSE_WINDOWS = 3000  # about as many as training needs
_LABEL_BYTES = 128
_LEAST_LATE_STEPS = 8  # fewer may lie outside the range of the others by chance


def cut_windows(
    series: ArrayLike,
    window: int,
    *,
    targets: ArrayLike | None = None,
    horizon: int | None = None,
    stride: int | None = None,
    times: Iterable[object] | None = None,
    input_names: Iterable[object] | None = None,
    target_names: Iterable[object] | None = None,
) -> Dataset:
    """Cut a series into samples, in the order of time, whose targets are a later window.

    Parameters
    ----------
    series : array_like, shape (steps,) or (steps, dim)
    window : int
        The steps in a sample, which become its tokens.
    targets : array_like, shape (steps,) or (steps, dim), optional
        The series to predict. By default `series` itself.
    horizon : int, optional
        How many steps the target window lies after the input window. By default `window`. With
        fewer, the inputs show some of the targets, unless the model is causal. At 0, no target may
        be among the inputs.
    stride : int, optional
        The steps from one sample to the next. By default `window`, so that windows are disjoint.
    times : sequence, optional
        A name for each step. A sample is labelled with that of its first input.
    input_names, target_names : sequence of str, optional
        As in `Dataset`.

    Returns
    -------
    Dataset
        With `x` and `y` of shape (windows, window, dim).

    Examples
    --------
    >>> data = cut_windows([0, 1, 2, 3, 4, 5], 2)
    >>> data.x[..., 0].tolist(), data.y[..., 0].tolist()
    ([[0.0, 1.0], [2.0, 3.0]], [[2.0, 3.0], [4.0, 5.0]])
    """
    inputs = _checked_series(series, "series")
    outputs = inputs if targets is None else _checked_series(targets, "targets")
    names = [str(time) for time in (range(len(inputs)) if times is None else times)]
    if not len(inputs) == len(outputs) == len(names):
        raise InputError(
            f"series, targets and times have {len(inputs):,}, {len(outputs):,} and {len(names):,} "
            "steps. Give all the same number."
        )
    width = inputs.shape[1] + outputs.shape[1]
    starts, horizon, stride = place_windows(np.array([len(inputs)]), window, horizon, stride, width)
    equal = ([i for i, own in enumerate(inputs.T) if (own == past).all()] for past in outputs.T)
    sources = tuple(found[0] if found else None for found in equal)
    if horizon == 0 and any(found is not None for found in sources):
        raise InputError(
            "At horizon=0 a model would copy its targets from its inputs. Give a horizon of at "
            "least 1, or targets= that the series does not hold."
        )
    data = Dataset(
        windows_at(inputs, starts, window),
        windows_at(outputs, starts + horizon, window),
        labels=[names[start] for start in starts],
        input_names=input_names,
        target_names=input_names if targets is None and target_names is None else target_names,
        starts=starts,
    )
    return arranged(data, Arrangement(horizon=horizon, stride=stride, sources=sources))


def place_windows(
    lengths: Ints,
    window: int,
    horizon: int | None,
    stride: int | None,
    width: int,
    dense: bool = False,
) -> tuple[Ints, int, int]:
    """Return the first step of each window, the horizon and the stride.

    The series have these `lengths` and `width` coordinates, and their steps are numbered through.
    If `dense`, the default stride is the least that gives about 3,000 windows, up to `window`.
    """
    window = whole_number(window, "window")
    horizon = window if horizon is None else whole_number(horizon, "horizon", least=0)
    if lengths.max() < window + horizon:
        raise InputError(
            f"The {'longest unbroken ' * (len(lengths) > 1)}series has {lengths.max():,} steps, "
            f"but window={window} and horizon={horizon} need {window + horizon:,}. Give a longer "
            "series or a shorter window."
        )
    # The steps that fill no window are the oldest, since the latest matter most to a forecast.
    spare = np.repeat(np.cumsum(lengths) - window - horizon, lengths) - np.arange(lengths.sum())
    usual = min(window, -(-int((spare >= 0).sum()) // _DENSE_WINDOWS)) if dense else window
    stride = usual if stride is None else whole_number(stride, "stride")
    starts = np.flatnonzero((spare >= 0) & (spare % min(stride, len(spare)) == 0))
    size = len(starts) * (8 * window * width + _LABEL_BYTES)
    remedy = "Raise the stride, shorten the window, or take fewer columns or rows."
    require_memory(size, f"{len(starts):,} windows", remedy, limit=MAX_FILE_BYTES)
    return starts, horizon, stride


def windows_at(series: Array, starts: Ints, window: int) -> Array:
    """Return the `window` steps from each start on, with shape (starts, window, ...)."""
    views = np.lib.stride_tricks.sliding_window_view(series, window, axis=0)
    return np.asarray(np.moveaxis(views, -1, 1)[starts])


def _checked_series(value: ArrayLike, name: str) -> Floats:
    """Return `value` as a finite array of shape (steps, dim)."""
    array = finite_array(value, name)
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has shape {array.shape}. Give it the shape (steps, dim).")
    return array[:, None] if array.ndim == 1 else array


def window_starts(data: Dataset) -> Ints:
    """Return the step of its series at which each window starts.

    Windows that came as arrays do not record it. They are taken to be in the order of time, and
    each is put as close to the one before as their values allow, so that no overlap is missed.
    """
    if data.starts is not None:
        return data.starts
    starts = np.zeros(len(data), np.int64)
    for rows in series_rows(data):
        starts[rows[1:]] = np.cumsum(_strides(data.x[rows], data.y[rows]))
    return starts


def _strides(x: Floats, y: Floats) -> Ints:
    """Return the least stride at which each sample overlaps the one before, or else its length."""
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
        np.mean(_strides(data.x[rows], data.y[rows]) < length)
        for rows in (slice(None), np.random.default_rng(0).permutation(len(data)))
    )
    return bool(own - by_chance > max(0.3, 2 / len(data) ** 0.5))


def are_windows(x: Floats, y: Floats) -> bool:
    """Whether most rows are the row before them moved on by some steps, or are its targets."""
    rows, targets = x.reshape(len(x), -1), y.reshape(len(y), -1)
    pairs = [(rows[1:200, :-step], rows[:-1][:199, step:]) for step in range(1, rows.shape[1])]
    if targets.shape == rows.shape:
        pairs.append((rows[1:200], targets[:-1][:199]))
    for later, earlier in pairs:
        # Rows that are mostly alike, such as sparse ones, match in any order.
        in_order, by_chance = (
            (later == rest).all(axis=1).sum() for rest in (earlier, earlier[::-1])
        )
        if in_order - by_chance > max(len(later) / 2, 3):
            return True
    return False


def drifts(data: Dataset) -> bool:
    """Tell whether a target leaves its earlier range for most of a series' latest quarter.

    Examples
    --------
    >>> [drifts(cut_windows(series, 2)) for series in (np.arange(40), np.arange(40) % 7)]
    [True, False]
    """
    late = np.zeros(len(data), bool)
    for rows in series_rows(data) if data.windows else ():
        late[rows[len(rows) - len(rows) // 4 :]] = True
    earlier, later = data.y[~late], data.y[late]
    if later[..., 0].size < _LEAST_LATE_STEPS:
        return False
    outside = (later < earlier.min(axis=(0, 1))) | (later > earlier.max(axis=(0, 1)))
    return bool(outside.mean(axis=(0, 1)).max() > 0.5)


def shown_targets(data: Dataset) -> int:
    """Return how many leading target steps the inputs show, as with a horizon below the window.

    It is the largest ``k`` at which, in every sample, a target coordinate starts with the last
    ``k`` steps of an input coordinate. Steps that hold one value throughout show nothing. If the
    horizon is known, only readings of the same time count: a target that follows an input with a
    delay is a relation to learn, and no leak.

    Examples
    --------
    >>> from dro_transformer import cut_windows
    >>> [shown_targets(cut_windows(range(20), 4, horizon=horizon)) for horizon in (1, 4)]
    [3, 0]
    """
    tokens, horizon = data.x.shape[1], arrangement_of(data).horizon
    if horizon is not None and horizon >= tokens:
        return 0
    inputs, targets = _step_hashes(data.x), _step_hashes(data.y)
    for count in range(tokens, 0, -1) if horizon is None else [tokens - horizon]:
        endings = {column[-count:].tobytes() for column in inputs}
        for index, column in enumerate(targets):
            if column[:count].tobytes() in endings and np.ptp(data.y[:, :count, index]) > 0:
                return count
    return 0


def _step_hashes(values: Floats) -> Ints:
    """Return a hash of all samples' values at each coordinate and token, of shape (dim, tokens)."""
    digests = (
        hashlib.blake2b(step.tobytes(), digest_size=8).digest() for row in values.T for step in row
    )
    return np.frombuffer(b"".join(digests), np.int64).reshape(values.shape[:0:-1])


def naive_forecast(data: Dataset, *, causal: bool = False, seasonal: bool = False) -> Floats | None:
    """Return the matrix that repeats each target's last value, or its value a season earlier.

    It maps a window's flattened inputs to its flattened targets. If `causal`, no token reads a
    later one, and a token that has less than a season behind it takes its last value. The result is
    None if the inputs lack a target's past or, if `seasonal`, a whole season.

    Examples
    --------
    >>> naive_forecast(cut_windows(range(8), 2))
    array([[0., 1.],
           [0., 1.]])
    """
    (_, tokens, dim), plan = data.x.shape, arrangement_of(data)
    period = plan.season if seasonal else 1
    if not (plan.horizon and plan.sources and period) or None in plan.sources or period > tokens:
        return None
    own = np.arange(tokens)
    wanted, latest = own + plan.horizon, own if causal else np.full(tokens, tokens - 1)
    read = wanted - period * np.ceil((wanted - latest).clip(0) / period).astype(int)
    steps = np.eye(tokens)[np.where(read < 0, latest, read)]
    return np.kron(steps, np.eye(dim)[np.array(plan.sources)]).astype(float)
