"""Samples, each a pair of sequences."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    Seen,
    finite_array,
    normalized_weights,
    read_only,
)
from dro_transformer.data.fingerprints import sample_prints, stretch_prints


@dataclass(frozen=True)
class Arrangement:
    """How rows were made into samples, where the user said so. A model reads later files alike."""

    sequence_column: str | None = None
    position_column: str | None = None
    horizon: int | None = None
    stride: int | None = None
    missing: Sequence[str] | None = None
    date_order: str | None = None


@dataclass(frozen=True, eq=False, init=False)
class Dataset:
    """Weighted samples, each an input and a target sequence, in the user's units.

    The arrays are copied. ``data[indices]`` selects samples by a slice, indices or a mask.

    Parameters
    ----------
    x, y : array_like, shape (samples, tokens, dim)
        Inputs and targets. Their `dim` may differ. A `y` of shape (samples,) or (samples, 1, dim)
        is a value for the whole sequence: it is repeated for each token, `one_target` is set, and
        a `Problem` scores only the last token.
    weights : array_like, shape (samples,), optional
        Nonnegative, and normalized to sum to 1. Equal by default.
    labels : sequence of str, optional
        A name for each sample.
    input_names, target_names : sequence of str, optional
        A name for each coordinate.
    windows : bool
        Whether the samples are windows of a series, in the order of time, and so not independent.
    series : sequence of str, optional
        For windows of several series, the name of each window's.
    starts : array_like of int, shape (samples,), optional
        The step of its series at which each window starts. Without it, overlaps between windows
        are found from their values.

    Examples
    --------
    >>> data = Dataset(np.zeros((5, 3, 2)), np.ones((5, 3, 1)), labels="abcde")
    >>> data[-2:].labels
    ('d', 'e')
    """

    x: Floats
    y: Floats
    weights: Floats
    labels: tuple[str, ...] | None
    input_names: tuple[str, ...] | None
    target_names: tuple[str, ...] | None
    windows: bool
    _arrangement: Arrangement
    # Datasets that were pickled without these take the class's.
    series: tuple[str, ...] | None = None
    starts: Ints | None = None
    one_target: bool = False

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        labels: Iterable[object] | None = None,
        input_names: Iterable[object] | None = None,
        target_names: Iterable[object] | None = None,
        windows: bool = False,
        series: Iterable[object] | None = None,
        starts: ArrayLike | None = None,
    ):
        inputs, targets = sequences(x, "x"), finite_array(y, "y")
        targets = sequences(targets[:, None, None] if targets.ndim == 1 else targets, "y")
        if one_target := targets.shape[:2] == (len(inputs), 1) and inputs.shape[1] > 1:
            targets = read_only(targets.repeat(inputs.shape[1], axis=1))
        if inputs.shape[:2] != targets.shape[:2]:
            raise InputError(
                f"x has shape {inputs.shape}, but y has shape {targets.shape}. Give both the same "
                "number of samples and of tokens."
            )
        fields = {
            "x": inputs,
            "y": targets,
            "weights": normalized_weights(weights, "weights", len(inputs)),
            "labels": _names(labels, "labels", len(inputs)),
            "input_names": _names(input_names, "input_names", inputs.shape[2]),
            "target_names": _names(target_names, "target_names", targets.shape[2]),
            "windows": bool(windows) or series is not None or starts is not None,
            "series": _names(series, "series", len(inputs)),
            "starts": None if starts is None else _steps(starts, len(inputs)),
            "one_target": one_target,
            "_arrangement": Arrangement(),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, key: slice | ArrayLike) -> "Dataset":
        rows = np.atleast_1d(
            np.arange(len(self))[key if isinstance(key, slice) else np.asarray(key)]
        )
        part = Dataset(
            self.x[rows],
            self.y[rows, -1:] if self.one_target else self.y[rows],
            self.weights[rows],
            labels=None if self.labels is None else [self.labels[row] for row in rows],
            input_names=self.input_names,
            target_names=self.target_names,
            windows=self.windows,
            series=None if self.series is None else [self.series[row] for row in rows],
            starts=None if self.starts is None else self.starts[rows],
        )
        return arranged(part, self._arrangement)

    @cached_property
    def _seen(self) -> Seen:
        samples, exact = sample_prints(self.x, self.y)
        if not self.windows:
            return Seen(samples, exact=exact)
        # Only targets count: a hold-out's first inputs are rightly the last targets of training.
        stretches = [
            stretch_prints(self.y[rows], None if self.starts is None else self.starts[rows])
            for rows in series_rows(self)
        ]
        return Seen(samples, np.unique(np.concatenate(stretches)), exact)

    def __repr__(self) -> str:
        return f"<Dataset with x of shape {self.x.shape} and y of shape {self.y.shape}>"


def series_rows(data: Dataset) -> list[Ints]:
    """Return the rows of each series' windows, in the order of time."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(data.series or [""]))}
    owners = np.array([numbers[name] for name in data.series or [""] * len(data)])
    order = np.lexsort([owners] if data.starts is None else [data.starts, owners])
    return np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)


class Arranged(Protocol):
    """A dataset, or the provenance of a model that was trained on one."""

    @property
    def _arrangement(self) -> Arrangement: ...


def arrangement_of(subject: Arranged) -> Arrangement:
    return subject._arrangement


def arranged(data: Dataset, arrangement: Arrangement) -> Dataset:
    """Set the arrangement of a dataset that has just been made."""
    object.__setattr__(data, "_arrangement", arrangement)
    return data


def sequences(value: ArrayLike, name: str) -> Floats:
    """Return `value` as a checked array of shape (samples, tokens, dim)."""
    array = finite_array(value, name)
    if array.shape[:1] == (0,):
        raise InputError(f"{name} has no samples. Give at least one.")
    if array.ndim != 3 or array.size == 0:
        raise InputError(
            f"{name} has shape {array.shape}. Give it the shape (samples, tokens, dim), with at "
            f"least one of each; for tokens of one coordinate, use {name}[..., None]."
        )
    return array


def _steps(starts: ArrayLike, count: int) -> Ints:
    steps = finite_array(starts, "starts")
    if steps.shape != (count,) or (steps != steps.round().clip(0, 2**40)).any():
        raise InputError(f"starts must be {count:,} whole numbers from 0 to 2**40, one a window.")
    return read_only(steps.astype(np.int64))


def _names(values: Iterable[object] | None, name: str, count: int) -> tuple[str, ...] | None:
    if values is None:
        return None
    names = tuple(map(str, values))
    if len(names) != count:
        raise InputError(f"{name} has {len(names):,} entries. Give {count:,}.")
    return names
