"""Samples cut from a series."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    finite_array,
    require_memory,
    whole_number,
)
from dro_transformer.data.dataset import Arrangement, Dataset, arranged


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
        fewer, the inputs show some of the targets, unless the model is causal.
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
    inputs = _steps(series, "series")
    outputs = inputs if targets is None else _steps(targets, "targets")
    names = [str(time) for time in (range(len(inputs)) if times is None else times)]
    if not len(inputs) == len(outputs) == len(names):
        raise InputError(
            f"series, targets and times have {len(inputs):,}, {len(outputs):,} and {len(names):,} "
            "steps. Give all the same number."
        )
    width = inputs.shape[1] + outputs.shape[1]
    steps, horizon, stride = window_steps(np.array([len(inputs)]), window, horizon, stride, width)
    starts = steps[:, 0]
    data = Dataset(
        inputs[steps],
        outputs[steps + horizon],
        labels=[names[start] for start in starts],
        input_names=input_names,
        target_names=input_names if targets is None and target_names is None else target_names,
        starts=starts,
    )
    return arranged(data, Arrangement(horizon=horizon, stride=stride))


def window_steps(
    lengths: Ints, window: int, horizon: int | None, stride: int | None, width: int
) -> tuple[Ints, int, int]:
    """Return the input steps of each window, the horizon and the stride.

    The series have these `lengths` and `width` coordinates, and their steps are numbered through.
    """
    window = whole_number(window, "window")
    horizon = window if horizon is None else whole_number(horizon, "horizon", least=0)
    stride = window if stride is None else whole_number(stride, "stride")
    if lengths.max() < window + horizon:
        raise InputError(
            f"The {'longest ' * (len(lengths) > 1)}series has {lengths.max():,} steps, but "
            f"window={window} and horizon={horizon} need {window + horizon:,}. Give a longer "
            "series or a shorter window."
        )
    # The steps that fill no window are the oldest, since the latest matter most to a forecast.
    spare = np.repeat(np.cumsum(lengths) - window - horizon, lengths) - np.arange(lengths.sum())
    starts = np.flatnonzero((spare >= 0) & (spare % min(stride, len(spare)) == 0))
    size = 8 * len(starts) * window * width
    require_memory(size, f"{len(starts):,} windows", "Raise the stride or shorten the window.")
    return starts[:, None] + np.arange(window), horizon, stride


def _steps(value: ArrayLike, name: str) -> Floats:
    array = finite_array(value, name)
    if array.ndim not in (1, 2):
        raise InputError(f"{name} has shape {array.shape}. Give it the shape (steps, dim).")
    return array[:, None] if array.ndim == 1 else array
