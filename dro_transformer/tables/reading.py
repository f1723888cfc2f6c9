"""Reading datasets, and inputs without targets, from tables and ``.npz`` files."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from statistics import mode
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    Ints,
    PathLike,
    read_arrays,
    read_only,
    readable_file,
    warn,
)
from dro_transformer.data import (
    AHEAD,
    Arrangement,
    Dataset,
    arranged,
    by_names,
    input_columns,
    name_key,
    overlap_evidently,
    place_windows,
    printable,
    windows_at,
)
from dro_transformer.tables.columns import Columns, choose_columns
from dro_transformer.tables.sources import MAX_TABLE_BYTES, read_table
from dro_transformer.tables.table import (
    POSITION,
    SEQUENCE,
    Codes,
    Layout,
    Names,
    Table,
    check_column,
    find_decimal_mark,
    listed,
    parse_column,
)
from dro_transformer.tables.times import find_gaps, forecast_times, season_length, sorted_rows

if TYPE_CHECKING:
    from pandas import DataFrame, Series

TEXTS = ("labels", "input_names", "target_names", "series")  # the arrays of text in an .npz file


@dataclass(frozen=True, eq=False)
class Inputs:
    """Sequences without targets, and the cells by which a row of predictions is known."""

    x: Floats
    labels: tuple[str, ...] | None = None
    positions: Array | None = None  # the text of each, of shape (samples, tokens)
    key_names: tuple[str, ...] = (SEQUENCE, POSITION)
    series: tuple[str, ...] | None = None  # if given, the first key
    times: Array | None = None  # if given, the last key: the time that each token forecasts


class Reading(NamedTuple):
    """The samples, their inputs as the source names them, and a line on how it was read."""

    data: Dataset
    inputs: Inputs
    line: str


@dataclass(frozen=True)
class Trained:
    """What a model remembers of its training file. It fills in the options that are left out."""

    input_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    window: int | None = None
    arrangement: Arrangement = field(default_factory=Arrangement)


def read_dataset(
    path: "PathLike | IO[Any] | DataFrame | Series",
    *,
    columns: Names = None,
    targets: Names = None,
    known: Names = None,
    sequence_column: str | None = None,
    position_column: str | None = None,
    decimal: str | None = None,
    window: int | None = None,
    horizon: int | None = None,
    stride: int | None = None,
    missing: Codes = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> Dataset:
    """Read a table, or an ``.npz`` file with ``x``, ``y`` and optionally ``weights``.

    A table has one row per token, with the columns ``sequence``, ``position``, ``x1``, ``x2``, ...,
    ``y1``, ``y2``, ... and optionally ``sample_weight``. Sequences are sorted by label, so the
    order of the rows does not matter. With `window`, it has a row per step of a series.

    The encoding, the separator, the decimal mark and the header's row are found from the file.
    Tables may have up to 256 MiB, and ``.npz`` files 1 GiB once unpacked.

    Parameters
    ----------
    path : path-like, open file, DataFrame or Series
        A table may be text, compressed text, a workbook or Parquet. An ``.npz`` needs its path.
    columns, targets : str or sequence of str, optional
        The columns of the inputs and of the targets. In a series the inputs default to every
        column of measurements, and the targets to the inputs that are not `known`.
    known : str or sequence of str, optional
        Inputs of a series that are known in advance, such as a planned valve setting. Each gives
        a further input, such as ``"valve (ahead)"``, with its values at the steps of the targets.
        A shift of ``"valve"`` moves both.
    sequence_column : str, optional
        The column that names a row's sequence or, with `window`, its series. No window crosses
        from one series to the next.
    position_column : str, optional
        The column that orders the rows: numbers or dates. A series is ordered by its dates, by
        columns with names like ``year`` or ``time``, or by a counter, and no window crosses a gap
        in them. With ``""`` the rows are taken as they come.
    decimal : {".", ","}, optional
        Needed only if every number can be read both ways, as ``1,234`` can.
    window, horizon, stride : int, optional
        As in `cut_windows`. At horizon 0 the default inputs leave out the `targets`.
    missing : float, str or sequence of these, optional
        The codes that stand for a missing value; ``""`` if there are only empty cells. Samples that
        touch a code, an empty cell or a word like ``NaN`` are left out, and a warning counts them.
        So are those with a plain code such as -999, unasked.
    date_order : {"dmy", "mdy", "ymd"}, optional
        Needed only if dates like ``01/02/03`` leave the order of the rows open.
    sheet : str, optional
        Needed only if several sheets of a workbook hold numbers.

    Returns
    -------
    Dataset
        With `x` of shape (samples, tokens, inputs) and `y` of shape (samples, tokens, targets).

    Examples
    --------
    >>> from io import StringIO
    >>> rows = "shop,day,sold\\nb,1,7\\nb,2,8\\na,2,4\\na,1,3"
    >>> data = read_dataset(StringIO(rows), window=1, sequence_column="shop")
    >>> data.series, data.x.ravel().tolist(), data.y.ravel().tolist()
    (('a', 'b'), [3.0, 7.0], [4.0, 8.0])
    """
    options = {name: value for name, value in locals().items() if name != "path"}
    return read_source(path, Layout(**options), Trained()).data


def read_source(
    source: Any, layout: Layout, trained: Trained, *, targeted: bool = True, dense: bool = False
) -> Reading:
    """Do the work of `read_dataset`, for a model that was `trained` on a like file.

    Unless `targeted`, any targets are ignored, and sequences stay in the table's order. If `dense`,
    the windows of a short series overlap by default, so that there are up to about 3,000.
    """
    if is_archive(source):
        if given := [name for name, value in vars(layout).items() if value is not None]:
            raise InputError(f"{given[0]}= is for tables, but {source} holds arrays. Leave it out.")
        data = _read_archive(source, trained, targeted)
        keys = ("series", "window_start", "step") if data.series else (SEQUENCE, POSITION)
        return Reading(data, Inputs(data.x, data.labels, None, keys, data.series), "")
    name = str(getattr(source, "name", "") if hasattr(source, "read") else "") or "The table"
    if isinstance(source, str | os.PathLike):
        name, source = str(source), readable_file(source, limit=MAX_TABLE_BYTES)
    usual = trained.arrangement
    options = (
        layout.columns, layout.targets, layout.known, trained.input_names, trained.target_names,
        layout.sequence_column, layout.position_column,
        usual.sequence_column, usual.position_column,
        None if layout.window else (SEQUENCE, POSITION, "x1", "y1"),
    )  # fmt: skip
    names = {name_key(n) for o in options for text in listed(o) for n in (text, *text.split(","))}
    try:
        table = read_table(source, name, layout, names - {""})
        table = replace(table, layout=_layout_as_trained(table, trained))
        columns = choose_columns(table, targeted)
        if table.layout.window is None:
            data, inputs = _read_sequences(table, columns, targeted)
        else:
            data, inputs = _read_windows(table, columns, targeted, dense)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
    return Reading(data, inputs, _describe(table, columns, data, targeted))


def _layout_as_trained(table: Table, trained: Trained) -> Layout:
    """Complete the layout with what the model knows and the table has."""
    layout, usual = table.layout, asdict(trained.arrangement)
    for option in ("sequence_column", "position_column"):
        if (name := usual[option]) and not (table.has(name) or table.has(*name.split(","))):
            usual[option] = None
    # A model of windows also takes whole sequences, unless their column is that of its series.
    key = layout.sequence_column or usual["sequence_column"]
    if trained.window and (
        (key and trained.arrangement.sequence_column) or not table.has(key or SEQUENCE)
    ):
        usual["window"] = trained.window
    elif layout.window is None:
        usual.update(horizon=None, stride=None, known=None)
    inputs = input_columns(trained.input_names)[0] if usual["known"] else trained.input_names
    for option, names, first in ("columns", inputs, "x1"), ("targets", trained.target_names, "y1"):
        if names and (table.has(*names) or not table.has(first)):
            usual[option] = names
    return replace(
        layout, **{name: usual[name] for name in usual if getattr(layout, name, 0) is None}
    )


def _read_sequences(table: Table, columns: Columns, targeted: bool) -> tuple[Dataset, Inputs]:
    """Make a sample of the rows of each label."""
    keys, labels, owners, time, *_ = columns
    order, numbers = _read_rows(table, columns, targeted)
    lengths = np.bincount(owners)
    if len(odd := np.flatnonzero(lengths != (usual := mode(lengths.tolist())))):
        text = (
            f"sequence {labels[odd[0]]!r} has {lengths[odd[0]]} rows, but "
            f"{labels[np.argmax(lengths == usual)]!r} has {usual}. Give all sequences the same "
            "length, or cut them with window=, and check the spelling of their labels."
        )
        raise table.fault(np.argmax(owners == odd[0]), keys[0], text)
    sides = [[(c, 0) for c in side] for side in (columns.inputs, columns.targets, columns.weight)]
    starts, (x, y, masses) = _cut(table, numbers, sides, np.arange(0, len(order), usual), usual)
    rows = windows_at(order, starts, usual)
    if (wrong := ((masses != masses[:, :1]) | (masses < 0)).any(axis=2)).any():
        text = "give a sequence one weight of at least 0."
        raise table.fault(rows[wrong].min(), columns.weight[0], text)
    names, weights = [labels[o] for o in starts // usual], masses[:, 0, 0] if masses.size else None
    data = _dataset(table, columns, {}, x, y, weights=weights, labels=names)
    key, place = ",".join(table.titles(keys)), ",".join(table.titles(time.columns))
    positions = table.text(time.columns[0], rows) if place and not targeted else None
    return data, Inputs(data.x, data.labels, positions, (key, place or POSITION))


def _read_windows(
    table: Table, columns: Columns, targeted: bool, dense: bool
) -> tuple[Dataset, Inputs]:
    """Cut each series into windows that cross no gap."""
    keys, labels, owners, time, inputs, targets, known, *_ = columns
    layout, window = table.layout, table.layout.window or 0
    horizon = window if layout.horizon is None else layout.horizon
    order, numbers = _read_rows(table, columns, targeted, horizon if known and not targeted else 0)
    owners = owners[order]
    cuts = np.flatnonzero(find_gaps(table, time, order, owners) | (np.diff(owners, prepend=-1) > 0))
    lengths, width = np.diff(cuts, append=len(order)), len(inputs + known + targets)
    # To predict, a window needs no steps after it but those of the known inputs.
    ahead = horizon if targeted or known else 0
    starts, ahead, _ = place_windows(lengths, window, ahead, layout.stride, width, dense)
    if len(short := np.setdiff1d(np.arange(len(labels)), owners[starts])):
        table.warn(
            f"{len(short):,} of the series, such as {labels[short[0]]!r}, are too short to use."
        )
    found = {
        "horizon": int(horizon),
        "known": tuple(table.titles(known)) or None,
        "season": season_length(time, order[owners == owners[starts[0]]]),
        "sources": tuple(inputs.index(c) if c in inputs else None for c in targets),
    }
    read = [(c, 0) for c in inputs] + [(c, ahead) for c in known]
    sides = [read, [(c, ahead * targeted) for c in targets]]
    starts, (x, y) = _cut(table, numbers, sides, starts, window)
    steps = starts - np.searchsorted(owners, owners[starts])
    series = [labels[owner] for owner in owners[starts]] if keys else None
    if time.columns:
        names = table.joined(keys + time.columns, order[starts])
    else:
        names = [f"{labels[o]} {n + 1}".strip() for o, n in zip(owners[starts], steps, strict=True)]
    data = _dataset(table, columns, found, x, y, labels=names, series=series, starts=steps)
    key_names, times = (*[",".join(table.titles(keys))] * bool(keys), "window_start", "step"), None
    if time.kind and not targeted:
        times = forecast_times(table, time, order, owners, cuts, starts, horizon)
        key_names += (table.names[time.columns[0]] if len(time.columns) == 1 else "time",)
    return data, Inputs(data.x, data.labels, None, key_names, data.series, times)


def _read_rows(
    table: Table, columns: Columns, targeted: bool, planned: int = 0
) -> tuple[Array, dict[int, Floats]]:
    """Return the rows by label and time, and each used column's numbers in that order.

    Rows at the end of a series are future rows if they have no target or, when predicting, lack an
    input that is not known in advance. Only the first `planned` are kept, for the known inputs.
    """
    keys, labels, owners, time, inputs, targets, known, weight, parsed = columns
    decimal = find_decimal_mark(table, inputs + targets + weight)
    numbers = {
        c: parsed.pop((c, decimal)) if (c, decimal) in parsed else parse_column(table, c, decimal)
        for c in dict.fromkeys(inputs + targets + weight)
    }
    order, ahead = sorted_rows(table, owners, time), np.arange(len(table), dtype=np.int32)
    measured = [column for column in targets if column not in known and table.layout.window]
    empty = [np.isnan(numbers[column])[order] for column in measured] or [order < 0]
    seen = ~(np.all if targeted else np.any)(empty, axis=0)
    latest = np.full(len(labels), len(order), np.int32)
    latest[owners[order[seen]]] = ahead[seen]
    ahead -= latest[owners[order]]
    future = np.zeros(len(order), bool)
    future[order] = ahead > 0
    order = order[ahead <= planned]
    for column in numbers:
        check_column(table, column, numbers[column], decimal, future)
        numbers[column] = numbers[column][order]
        if column not in keys + time.columns:
            table.cells[column] = b""  # its text is not needed again, and the samples need the room
    if targeted and future.any():
        row = table.row_numbers[future.argmax()]
        table.warn(
            f"{future.sum():,} last rows, such as row {row}, have no target and are not used."
        )
    if planned and measured and (fewest := np.bincount(owners, future).min()) < planned:
        table.warn(
            f"a forecast from the latest readings needs {table.listing(known)} in {planned} rows "
            f"after them, but there are {fewest:.0f}. Add rows that leave the other columns empty."
        )
    return order, numbers


def _cut(
    table: Table,
    numbers: dict[int, Floats],
    sides: list[list[tuple[int, int]]],
    starts: Ints,
    tokens: int,
) -> tuple[Ints, list[Floats]]:
    """Return the `starts` of the samples that touch no missing value, and an array for each side.

    A side lists a column and a lag for each coordinate. `numbers` is emptied, to save memory.
    """
    whole, noun = np.ones(len(starts), bool), "windows" if table.layout.window else "sequences"
    for column, lag in chain(*sides):
        whole &= ~windows_at(np.isnan(numbers[column]), starts + lag, tokens).any(axis=1)
    count = f"{(~whole).sum():,} of the {len(whole):,} {noun} touch a missing value"
    if not whole.any():
        raise InputError(f"{count}. Choose other columns=, or use shorter {noun}.")
    if not whole.all():
        table.warn(f"{count}, and are left out.")
    starts = starts[whole]
    arrays = [np.empty((len(starts), tokens, len(side))) for side in sides]
    for array, side in zip(arrays, sides, strict=True):
        for index, (column, lag) in enumerate(side):
            array[..., index] = windows_at(numbers[column], starts + lag, tokens)
    numbers.clear()
    return starts, list(map(read_only, arrays))  # so that a Dataset need not copy them


def _dataset(
    table: Table, columns: Columns, found: dict[str, Any], x: Floats, y: Floats, **fields: Any
) -> Dataset:
    """Return a dataset with the table's names, which records its layout and what was `found`."""
    inputs, targets = table.titles(columns.inputs), table.titles(columns.targets)
    inputs += [name + AHEAD for name in table.titles(columns.known)]
    data, layout = Dataset(x, y, input_names=inputs, target_names=targets, **fields), table.layout
    options = {name: getattr(layout, name, None) for name in vars(Arrangement())}
    options["missing"] = None if layout.missing is None else listed(layout.missing)
    return arranged(data, Arrangement(**options | found))


def _describe(table: Table, columns: Columns, data: Dataset, targeted: bool) -> str:
    """Say in one line how a table was read."""
    keys, labels, _, time, inputs, targets, known, *_ = columns
    parts = ["rows in their order", "one series", f"inputs {table.listing(inputs)}"]
    if time.columns:
        first, last = table.joined(time.columns, np.lexsort(time.keys[::-1])[[0, -1]])
        parts[0] = f"time {table.listing(time.columns)} from {first} to {last}"
    if keys:
        count = f"{len(labels):,} series" if data.windows else "told apart"
        parts[1] = f"{count} by {table.listing(keys)}"
    parts += [f"{table.listing(known)} known in advance"] * bool(known)
    parts += [f"targets {table.listing(targets)}"] * targeted
    noun = "windows" if data.windows else "sequences"
    return printable(f"Read {table.source} as {len(data):,} {noun}: {'; '.join(parts)}.")


def is_archive(path: object) -> bool:
    """Return whether `path` names an ``.npz`` file."""
    return isinstance(path, str | os.PathLike) and str(path).lower().endswith(".npz")


def _read_archive(path: PathLike, trained: Trained, targeted: bool) -> Dataset:
    """Read an ``.npz`` file, with its named coordinates in the order of the model's.

    Unless `targeted`, the file needs only ``x``, which then stands for the targets too.
    """
    arrays: dict[str, Any] = read_arrays(path)
    if not targeted and "x" in arrays:
        arrays |= {"y": arrays["x"], "weights": None, "windows": False, "arrangement": "{}"}
        arrays.pop("target_names", None)
    if missing := [name for name in "xy" if name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]!r}, only {sorted(arrays)[:12]}. Write it with "
            "numpy.savez(path, x=x, y=y)."
        )
    fields: dict[str, Any] = {name: arrays.get(name) for name in ("x", "y", "weights", "starts")}
    fields |= {name: arrays[name].ravel().tolist() for name in TEXTS if name in arrays}
    try:
        data = Dataset(**fields, windows=bool(np.any(arrays.get("windows", 0))))
        if "windows" not in arrays and not data.windows and overlap_evidently(data):
            data = Dataset(**fields, windows=True)
            warn(
                f"The samples in {path} overlap, so they count as windows of a series, split by "
                "time. Save the array windows, True or False, beside x and y to say which they are."
            )
        arranged(data, Arrangement(**json.loads(str(arrays.get("arrangement", "{}")))))
        return by_names(data, trained.input_names, trained.target_names)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
