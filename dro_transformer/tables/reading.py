"""Reading datasets, and inputs without targets, from tables and archives."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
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
    readable_file,
    warn,
)
from dro_transformer.data import Arrangement, Dataset, arranged, overlap_evidently, window_steps
from dro_transformer.tables.columns import Columns, choose_columns
from dro_transformer.tables.numbers import read_numbers
from dro_transformer.tables.sources import MAX_TABLE_BYTES, read_table
from dro_transformer.tables.table import (
    POSITION,
    SEQUENCE,
    WEIGHT,
    Codes,
    Layout,
    Names,
    Table,
    listed,
    plain,
)
from dro_transformer.tables.times import sorted_rows


@dataclass(frozen=True, eq=False)
class Inputs:
    """Sequences without targets, and how their file named them."""

    x: Floats
    labels: tuple[str, ...] | None = None
    positions: Array | None = None  # the text of each, of shape (samples, tokens)
    key_names: tuple[str, ...] = (SEQUENCE, POSITION)
    series: tuple[str, ...] | None = None  # if given, the first key


class Reading(NamedTuple):
    """The samples, their inputs as the source names them, and a line on how it was read."""

    data: Dataset
    inputs: Inputs
    line: str


def read_samples(table: Table, *, targeted: bool) -> Reading:
    """Unless `targeted`, the targets are the inputs, and sequences stay in the table's order."""
    layout, columns = table.layout, choose_columns(table, targeted)
    keys, labels, owners, time, inputs, targets = columns
    cut, codes = layout.window is not None, layout.codes
    if cut and table.blanks and not time.columns and not keys:
        if codes is not None:
            frame = table.frame.reindex(table.frame.index.union(table.blanks), fill_value="")
            return read_samples(replace(table, frame=frame, blanks=()), targeted=targeted)
        table.warn(f"row {table.blanks[0]} is blank. If a value is missing there, give missing=''.")
    weight = [table.column(WEIGHT)] if targeted and not cut and table.has(WEIGHT) else []
    values = read_numbers(table, inputs + targets + weight)
    x, y, masses = np.split(values, [len(inputs), len(inputs + targets)], axis=1)
    order = sorted_rows(table, owners, time)
    steps, horizon = _steps(table, columns, layout.horizon if targeted else 0)
    rows, later, noun = order[steps], order[steps + horizon], "windows" if cut else "sequences"
    absent = [np.isnan(side).sum(axis=1) > 0 for side in (np.hstack([x, masses]), y)]
    whole = (absent[0][rows] | absent[1][later]).sum(axis=1) == 0
    count = f"{(~whole).sum():,} of the {len(whole):,} {noun} touch a missing value"
    if not whole.any():
        raise InputError(f"{count}. Choose other columns=, or use shorter {noun}.")
    if not whole.all():
        table.warn(f"{count}, and are left out.")
    rows, later, heads = rows[whole], later[whole], rows[whole, 0]
    if (wrong := ((masses[rows] != masses[heads, None]) | (masses[rows] < 0)).any(axis=2)).any():
        raise table.fault(rows[wrong].min(), weight[0], "give a sequence one weight of at least 0.")
    starts = steps[whole, 0] - np.searchsorted(owners[order], owners[heads])
    names = series = [labels[owner] for owner in owners[heads]]
    if cut and time.columns:
        names = table.joined(keys + time.columns, " ", heads)
    elif cut:
        names = [f"{name} {start + 1}".strip() for name, start in zip(series, starts, strict=True)]
    data = Dataset(
        x[rows],
        y[later],
        masses[heads, 0] if weight else None,
        labels=names,
        input_names=table.titles(inputs),
        target_names=table.titles(targets),
        series=series if cut and keys else None,
        starts=starts if cut else None,
    )
    options: dict[str, Any] = vars(layout) | {"missing": codes, "season": None, "sources": None}
    if cut:
        sources = tuple(inputs.index(c) if c in inputs else None for c in targets)
        options |= {
            "horizon": horizon,
            "stride": layout.stride or layout.window,
            "sources": sources,
        }
    arranged(data, Arrangement(**{name: options[name] for name in vars(Arrangement())}))
    key, place = ",".join(table.titles(keys)), ",".join(table.titles(time.columns))
    positions = table.text(time.columns[0])[rows] if place and not cut else None
    key_names = (*[key] * bool(keys), "window_start", "step") if cut else (key, place or POSITION)
    line = f"Read {table.source} as {len(data):,} {noun}: {_describe(table, columns, targeted)}."
    return Reading(data, Inputs(data.x, data.labels, positions, key_names, data.series), line)


def _steps(table: Table, columns: Columns, horizon: int | None) -> tuple[Ints, int]:
    """Return each sample's places among the sorted rows, and how much later its targets lie."""
    window, stride, labels = table.layout.window, table.layout.stride, columns.labels
    lengths, width = np.bincount(columns.owners), len(columns.inputs + columns.targets)
    if window is not None:
        steps, horizon, _ = window_steps(lengths, window, horizon, stride, width)
        if short := [labels[index] for index in np.flatnonzero(lengths < window + horizon)]:
            table.warn(f"{len(short):,} of the series, such as {short[0]!r}, are too short to use.")
        return steps, horizon
    if len(odd := np.flatnonzero(lengths != (usual := mode(lengths.tolist())))):
        text = (
            f"sequence {labels[odd[0]]!r} has {lengths[odd[0]]} rows, but "
            f"{labels[np.argmax(lengths == usual)]!r} has {usual}. Give all sequences the same "
            "length, or cut them with window=, and check the spelling of their labels."
        )
        raise table.fault(np.argmax(columns.owners == odd[0]), columns.keys[0], text)
    return np.arange(lengths.sum()).reshape(len(labels), usual), 0


def _describe(table: Table, columns: Columns, targeted: bool) -> str:
    keys, labels, _, time, inputs, targets = columns
    parts = ["rows in their order", "one series", f"inputs {table.listing(inputs)}"]
    if time.columns:
        first, last = table.joined(time.columns, " ", np.lexsort(time.keys[::-1])[[0, -1]])
        parts[0] = f"time {table.listing(time.columns)} from {first} to {last}"
    if keys:
        count = f"{len(labels):,} series" if table.layout.window else "told apart"
        parts[1] = f"{count} by {table.listing(keys)}"
    return "; ".join(parts + [f"targets {table.listing(targets)}"] * targeted)


if TYPE_CHECKING:
    from pandas import DataFrame, Series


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
        column of numbers but the time and identifiers, and the targets to the inputs.
    sequence_column : str, optional
        The column that names a row's sequence or, with `window`, its series. No window crosses
        from one series to the next.
    position_column : str, optional
        The column that orders the rows: numbers or dates. A series is ordered by its dates, or by
        columns with names like ``year`` or ``time``. With ``""`` the rows are taken as they come.
    decimal : {".", ","}, optional
        Needed only if every number can be read both ways, as ``1,234`` can.
    window, horizon, stride : int, optional
        As in `cut_windows`.
    missing : float, str or sequence of these, optional
        The codes that stand for a missing value; ``""`` if there are only empty cells. Samples that
        touch a code, an empty cell or a word like ``NaN`` are left out, and a warning counts them.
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


def read_source(source: Any, layout: Layout, trained: Trained, *, targeted: bool = True) -> Reading:
    """Do the work of `read_dataset`. Unless `targeted`, any targets are ignored."""
    if is_archive(source):
        if given := [name for name, value in vars(layout).items() if value is not None]:
            raise InputError(f"{given[0]}= is for tables, but {source} holds arrays. Leave it out.")
        data = read_archive(source, trained.input_names, trained.target_names, targeted=targeted)
        keys = ("series", "window_start", "step") if data.series else (SEQUENCE, POSITION)
        inputs = Inputs(data.x, data.labels, None, keys, data.series)
        return Reading(data, inputs, "")
    name = str(getattr(source, "name", "") if hasattr(source, "read") else "") or "The table"
    if isinstance(source, str | os.PathLike):
        name, source = str(source), readable_file(source, limit=MAX_TABLE_BYTES)
    usual = trained.arrangement
    options = (
        layout.columns, layout.targets, layout.sequence_column, layout.position_column,
        trained.input_names, trained.target_names, usual.sequence_column, usual.position_column,
        None if layout.window else (SEQUENCE, POSITION, "x1", "y1"),
    )  # fmt: skip
    names = {plain(n) for o in options for text in listed(o) for n in (text, *text.split(","))}
    try:
        table = read_table(source, name, layout, names - {""})
        return read_samples(replace(table, layout=_as_trained(table, trained)), targeted=targeted)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None


def _as_trained(table: Table, trained: Trained) -> Layout:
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
        usual.update(horizon=None, stride=None)
    sides = ("columns", trained.input_names, "x1"), ("targets", trained.target_names, "y1")
    for option, names, first in sides:
        if names and (table.has(*names) or not table.has(first)):
            usual[option] = names
    return replace(
        layout, **{name: usual[name] for name in usual if getattr(layout, name, 0) is None}
    )


TEXTS = ("labels", "input_names", "target_names", "series")


def is_archive(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and str(path).lower().endswith(".npz")


def read_archive(
    path: PathLike, inputs: Sequence[str], targets: Sequence[str], *, targeted: bool
) -> Dataset:
    """Read a dataset, with its named coordinates in the order of `inputs` and `targets`.

    Unless `targeted`, the file needs only ``x``, which then stands for the targets too.
    """
    arrays: dict[str, Any] = read_arrays(path)
    if not targeted and "x" in arrays:
        arrays |= {"y": arrays["x"], "weights": None, "windows": False}
        arrays.pop("target_names", None)
    if missing := [name for name in "xy" if name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]!r}, only {sorted(arrays)[:12]}. Write it with "
            "numpy.savez(path, x=x, y=y)."
        )
    fields: dict[str, Any] = {name: arrays.get(name) for name in ("x", "y", "weights", "starts")}
    fields |= {name: arrays[name].ravel().tolist() for name in TEXTS if name in arrays}
    try:
        data = Dataset(**fields)
        arrangement = Arrangement(**json.loads(str(arrays.get("arrangement", "{}"))))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    for side, key, wanted in (("x", "input_names", inputs), ("y", "target_names", targets)):
        if (names := fields.get(key)) and wanted and names != list(wanted):
            if sorted(names) == sorted(set(wanted)):
                fields |= {side: arrays[side][..., list(map(names.index, wanted))], key: wanted}
            else:
                warn(f"{path} has the coordinates {names}, but the model's are {list(wanted)}.")
    if "windows" not in arrays and not data.windows and overlap_evidently(data):
        arrays["windows"] = True
        warn(
            f"The samples in {path} overlap, so they count as windows of a series, split by "
            "time. Save the array windows, True or False, beside x and y to say which they are."
        )
    return arranged(Dataset(**fields, windows=bool(np.any(arrays.get("windows", 0)))), arrangement)
