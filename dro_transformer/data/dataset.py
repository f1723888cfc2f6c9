"""Samples, each a pair of sequences, and the hashes by which a model recognizes them."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    Singles,
    finite_array,
    normalized_weights,
    read_only,
)
from dro_transformer.data.origin import Fingerprints, Seen

AHEAD = " (ahead)"  # ends the name of the input that holds a known column at the targets' steps


@dataclass(frozen=True)
class Arrangement:
    """How a table's rows were made into samples. A model saves it, and reads later files alike.

    The first fields are the options of `read_dataset` of those names. The last two are found.
    """

    sequence_column: str | None = None
    position_column: str | None = None
    horizon: int | None = None
    stride: int | None = None
    missing: Sequence[str] | None = None
    date_order: str | None = None
    known: Sequence[str] | None = None
    season: int | None = None  # the steps in a day, week or year, if the dates tell
    sources: Sequence[int | None] | None = None  # for each target, the input that holds its past


@dataclass(frozen=True, eq=False, init=False)
class Dataset:
    """Weighted samples, each an input and a target sequence, in the user's units.

    Arrays are copied, unless they are read-only and own their memory. ``data[indices]`` selects
    samples by a slice, indices or a mask.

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
    series: tuple[str, ...] | None
    starts: Ints | None
    one_target: bool
    _arrangement: Arrangement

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
        inputs, targets = sequences(x, "x"), _read_only_floats(y, "y")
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
            "labels": _checked_names(labels, "labels", len(inputs)),
            "input_names": _checked_names(input_names, "input_names", inputs.shape[2], printable),
            "target_names": _checked_names(
                target_names, "target_names", targets.shape[2], printable
            ),
            "windows": bool(windows) or series is not None or starts is not None,
            "series": _checked_names(series, "series", len(inputs)),
            "starts": None if starts is None else _checked_starts(starts, len(inputs)),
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
        """The hashes of the samples, of the set as a whole, and of the stretches of a series."""
        samples, exact = _sample_hashes(self.x, self.y)
        # A set of a few possible values is known only as a whole, in any order.
        stretches = [samples.sum(keepdims=True) if np.ptp(samples) else samples[:0]]
        # Only targets count: a hold-out's first inputs are rightly the last targets of training.
        stretches += [
            _stretch_hashes(self.y[rows], None if self.starts is None else self.starts[rows])
            for rows in (series_rows(self) if self.windows else ())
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
    """Return how the samples were made from a table or a series."""
    return subject._arrangement


def arranged(data: Dataset, arrangement: Arrangement) -> Dataset:
    """Set the arrangement of a dataset that has just been made."""
    object.__setattr__(data, "_arrangement", arrangement)
    return data


def by_names(
    data: Dataset, input_names: Sequence[str] | None, target_names: Sequence[str] | None
) -> Dataset:
    """Return `data` with a model's coordinates, in the model's order, or refuse it.

    Names match in any case and spacing. Where the data or the model has none, the order stays.

    Examples
    --------
    >>> data = Dataset([[[1, 2]]], [[[3]]], input_names=["b", "A"])
    >>> by_names(data, ["a", "b"], None).x
    array([[[2., 1.]]])
    """
    inputs = column_indices(data.input_names, input_names, data.x.shape[2], "inputs")
    targets = column_indices(data.target_names, target_names, data.y.shape[2], "targets")
    if (inputs, targets) == (list(range(data.x.shape[2])), list(range(data.y.shape[2]))):
        return data
    matched = Dataset(
        data.x[..., inputs],
        (data.y[:, -1:] if data.one_target else data.y)[..., targets],
        data.weights,
        labels=data.labels,
        input_names=data.input_names and [data.input_names[index] for index in inputs],
        target_names=data.target_names and [data.target_names[index] for index in targets],
        windows=data.windows,
        series=data.series,
        starts=data.starts,
    )
    moved: dict[int | None, int] = {old: new for new, old in enumerate(inputs)}
    sources = data._arrangement.sources
    sources = sources and tuple(moved.get(sources[index]) for index in targets)
    return arranged(matched, replace(data._arrangement, sources=sources))


def column_indices(
    own: Sequence[str] | None, wanted: Sequence[str] | None, count: int, side: str
) -> list[int]:
    """Return the index of each `wanted` name among `own`, or all `count` if either is unnamed."""
    have, want = [name_key(name) for name in own or ()], [name_key(name) for name in wanted or ()]
    if not have or not want or have == want:
        return list(range(count))
    if any(have.count(name) != 1 for name in want):
        raise InputError(
            f"The data's {side} are {list(own or ())}, but the model's are {list(wanted or ())}. "
            "Give data with the model's columns, or rename them."
        )
    return [have.index(name) for name in want]


def names_or_numbers(names: Sequence[str] | None, prefix: str, count: int) -> tuple[str, ...]:
    """Return the user's names, or else ones like x1, x2."""
    return tuple(names or (f"{prefix}{index + 1}" for index in range(count)))


def input_columns(names: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the columns that these inputs are read from, and each input's index among them.

    A column that is known in advance gives two inputs: its past, and its values `AHEAD`.

    Examples
    --------
    >>> input_columns(["valve", "level", "valve (ahead)"])
    (['valve', 'level'], [0, 1, 0])
    """
    ahead = {name + AHEAD: place for place, name in enumerate(names)}
    sources = [ahead.get(name, place) for place, name in enumerate(names)]
    columns = sorted(set(sources))
    return [names[place] for place in columns], [columns.index(place) for place in sources]


def printable(name: object) -> str:
    """Return text that is safe on a terminal: line breaks become spaces, other controls escapes."""
    text = re.sub(r"[\t\n\r]+", " ", str(name))
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


def name_key(name: str) -> str:
    """Return a name without the case and spacing that do not tell names apart."""
    return "".join(unicodedata.normalize("NFKC", printable(name)).casefold().split())


def sequences(value: ArrayLike, name: str) -> Floats:
    """Return `value` as a checked array of shape (samples, tokens, dim)."""
    array = _read_only_floats(value, name)
    if array.shape[:1] == (0,):
        raise InputError(f"{name} has no samples. Give at least one.")
    if array.ndim != 3 or array.size == 0:
        raise InputError(
            f"{name} has shape {array.shape}. Give it the shape (samples, tokens, dim), with at "
            f"least one of each; for tokens of one coordinate, use {name}[..., None]."
        )
    return array


def _read_only_floats(value: ArrayLike, name: str) -> Floats:
    """Return a finite, read-only array of float64: `value` itself if it is one, else a copy."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        flags = value.flags
        if (
            flags.owndata
            and flags.c_contiguous
            and not flags.writeable
            and np.isfinite(value).all()
        ):
            return value
    return finite_array(value, name)


def _checked_starts(starts: ArrayLike, count: int) -> Ints:
    steps = finite_array(starts, "starts")
    if steps.shape != (count,) or (steps != steps.round().clip(0, 2**40)).any():
        raise InputError(f"starts must be {count:,} whole numbers from 0 to 2**40, one a window.")
    return read_only(steps.astype(np.int64))


def _checked_names(
    values: Iterable[object] | None, name: str, count: int, as_text: Callable[[Any], str] = str
) -> tuple[str, ...] | None:
    """Return `values` as text, checking that there are `count` of them."""
    if values is None:
        return None
    names = tuple(map(as_text, values))
    if len(names) != count:
        raise InputError(f"{name} has {len(names):,} entries. Give {count:,}.")
    return names


# A stretch of a series is so many steps, and so varied, that no other period repeats it by chance.
STRETCH = 32
_VARIED = 8
_BLOCK = 4096  # samples
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _sample_hashes(x: Floats, y: Floats) -> tuple[Fingerprints, Fingerprints]:
    """Return two hashes of each sample: of its values rounded to float32, and of all digits."""
    if len(x) > _BLOCK:  # which keeps the temporary arrays in the processor's cache
        cuts = range(_BLOCK, len(x), _BLOCK)
        parts = map(_sample_hashes, np.split(x, cuts), np.split(y, cuts))
        rounded, exact = map(np.concatenate, zip(*parts, strict=True))
        return rounded, exact
    values = np.concatenate([x, y], axis=2)
    rows = _as_float32(values)
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    words = (values.reshape(len(values), -1).astype("<f8", order="C") + 0.0).view("<u8")
    places = _scrambled(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    return np.frombuffer(digests, dtype="<u8"), _scrambled(
        _scrambled(_scrambled(words) + places)
    ).sum(axis=1)


def needs_all_digits(x: Floats, y: Floats) -> bool:
    """Return whether float32 cannot tell these samples apart, as when they are far from 0."""
    values = np.concatenate([x, y], axis=2)
    spread, blur = np.ptp(values, axis=(0, 1)), abs(_as_float32(values) - values).max(axis=(0, 1))
    return bool(np.any((blur > 1e-5 * spread) & ((spread > 0) | ~spread.any())))


def _stretch_hashes(windows: Floats, starts: Ints | None) -> Fingerprints:
    """Return a hash of each run of `STRETCH` steps of a series, however it was cut into windows.

    Runs that are nearly flat, or that the series itself repeats as a schedule does, are left out:
    new data could have them too.
    """
    steps = _as_float32(_series_of_windows(windows, starts)).view("<u4").astype(np.uint64)
    if len(steps) < STRETCH:
        return np.empty(0, np.uint64)
    hashes = np.zeros(len(steps), np.uint64)
    for column in steps.T:
        hashes = _scrambled(hashes + column)
    fresh = np.ones(len(hashes), bool)  # whether a step differs from those just before it
    for lag in range(1, _VARIED):
        fresh[lag:] &= hashes[lag:] != hashes[:-lag]
    counts = np.append(0, np.cumsum(fresh))
    return occurring_once(
        run_hashes(hashes, STRETCH)[counts[STRETCH:] - counts[:-STRETCH] >= _VARIED]
    )


def occurring_once(hashes: Fingerprints) -> Fingerprints:
    """Return the hashes that occur only once."""
    values, counts = np.unique(hashes, return_counts=True)
    return np.asarray(values[counts == 1])


def run_hashes(hashes: Fingerprints, length: int) -> Fingerprints:
    """Return one hash for each run of `length` consecutive hashes, in log2(length) passes."""
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        hashes = _scrambled(hashes[:-step]) + hashes[step:]
        covered += step
    return hashes


def _series_of_windows(windows: Floats, starts: Ints | None) -> Floats:
    """Return the series that `windows` were cut from, with each step once if they overlap.

    Without `starts`, the stride is taken to be the least at which their values overlap.
    """
    _, length, dim = windows.shape
    if starts is not None:
        _, first = np.unique(starts[:, None] + np.arange(length), return_index=True)
        return windows.reshape(-1, dim)[first]
    stride = next(
        (s for s in range(1, length) if np.array_equal(windows[1:, :-s], windows[:-1, s:])), length
    )
    return np.concatenate([windows[0], windows[1:, -stride:].reshape(-1, dim)])


def _as_float32(values: Floats) -> Singles:
    """Round to float32, so that a sample is still known after a trip through such a file."""
    with np.errstate(over="ignore"):
        return np.asarray(values.astype("<f4") + np.float32(0))  # no -0.0


def _scrambled(hashes: Fingerprints) -> Fingerprints:
    """Scramble the bits of each word, by a multiplication and an xor-shift."""
    spread = hashes * _MIXER
    return np.asarray(spread ^ (spread >> np.uint64(29)))
