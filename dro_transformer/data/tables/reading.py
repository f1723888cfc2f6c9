"""Reading datasets, and inputs without targets, from files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dro_transformer._support import Array, Floats, InputError, Ints, PathLike, read_arrays, warn
from dro_transformer.data.dataset import Arrangement, Dataset, arranged, sequences
from dro_transformer.data.tables.grouping import group_sequences, natural_order, order_series
from dro_transformer.data.tables.layout import POSITION, SEQUENCE, WEIGHT, Layout, Names
from dro_transformer.data.tables.numbers import find_decimal_mark, read_numbers
from dro_transformer.data.tables.spreadsheet import unguarded
from dro_transformer.data.tables.table import Table, read_table
from dro_transformer.data.windows import cut_windows

TEXT_ARRAYS = ("labels", "input_names", "target_names", "series")


@dataclass(frozen=True)
class Trained:
    """What a model remembers of its training file. It fills in the options that are left out."""

    input_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    window: int | None = None
    arrangement: Arrangement = field(default_factory=Arrangement)


@dataclass(frozen=True, eq=False)
class Inputs:
    """Sequences without targets, and how their file named them."""

    x: Floats
    labels: tuple[str, ...] | None = None
    positions: Array | None = None  # the text of each, of shape (samples, tokens)
    key_names: tuple[str, str] = (SEQUENCE, POSITION)


def read_dataset(
    path: PathLike,
    *,
    columns: Names = None,
    targets: Names = None,
    sequence_column: str | None = None,
    position_column: str | None = None,
    decimal: str | None = None,
    window: int | None = None,
    horizon: int | None = None,
    stride: int | None = None,
) -> Dataset:
    """Read an ``.npz`` file with ``x``, ``y`` and optionally ``weights``, or a text table.

    A table has one row per token, with the columns ``sequence``, ``position``, ``x1``, ``x2``, ...,
    ``y1``, ``y2``, ... and optionally ``sample_weight``. Sequences are sorted by label, so the
    order of the rows does not matter. With `window`, the table is one series with a row per step.

    The encoding, the separator, the decimal mark and the header's row are found from the file.
    Tables may have up to 256 MiB, and ``.npz`` files 1 GiB once unpacked.

    Parameters
    ----------
    path : path-like
    columns, targets : str or sequence of str, optional
        The columns of the inputs and of the targets. In a series the inputs default to every
        column of numbers but the time, and the targets to the inputs.
    sequence_column, position_column : str, optional
        The columns that name a row's sequence and its place there: a number or a date. A series is
        ordered by columns with names like ``date``, ``year`` or ``time``. With
        ``position_column=""`` the rows are taken as they come.
    decimal : {".", ","}, optional
        Needed only if every number can be read both ways, as ``1,234`` can.
    window, horizon, stride : int, optional
        As in `cut_windows`.
    """
    layout = Layout(
        columns=columns,
        targets=targets,
        sequence_column=sequence_column,
        position_column=position_column,
        decimal=decimal,
        window=window,
        horizon=horizon,
        stride=stride,
    )
    return read_samples(path, layout)


def read_samples(path: PathLike, layout: Layout, trained: Trained | None = None) -> Dataset:
    """Do the work of `read_dataset`."""
    trained = trained or Trained()
    if is_archive(path):
        arrays = _read_archive(path, layout, ("x", "y"))
        with _blaming(path):
            names = {name: _texts(arrays, name) for name in TEXT_ARRAYS}
            windows = bool(np.any(arrays.get("windows", False)))
            x, y, weights, starts = map(arrays.get, ("x", "y", "weights", "starts"))
            data = Dataset(x, y, weights, windows=windows, starts=starts, **names)  # type: ignore[arg-type]
        return _as_trained(data, trained, path)
    table, layout = _open_table(path, layout, trained)
    columns = layout.input_columns(table)
    data = _arrange(table, layout, columns, layout.target_columns(table, columns))
    keys = layout.sequence_column, layout.position_column
    return arranged(data, Arrangement(*keys, layout.horizon, layout.stride))


def read_inputs(path: PathLike, layout: Layout, trained: Trained | None = None) -> Inputs:
    """Read sequences in the file's order, ignoring any targets. Windows end at a series' end."""
    trained = trained or Trained()
    if is_archive(path):
        arrays = _read_archive(path, layout, ("x",))
        with _blaming(path):
            x = sequences(arrays["x"], "x")
            labels, names = _texts(arrays, "labels"), _texts(arrays, "input_names")
            data = Dataset(x, x, labels=labels, input_names=names)
        return Inputs(_as_trained(data, trained, path).x, data.labels)
    table, layout = _open_table(path, layout, trained)
    columns, times = layout.input_columns(table), layout.time_columns(table)
    if layout.window is not None:
        data = _arrange(table, replace(layout, horizon=0), columns, columns)
        return Inputs(data.x, data.labels, key_names=("window_start", "step"))
    decimal = layout.decimal or find_decimal_mark(table, [*columns, *times])
    label_column = layout.label_column(table)
    labels, rows = group_sequences(table, label_column, times, decimal)
    return Inputs(
        read_numbers(table, columns, decimal)[rows],
        tuple(labels),
        np.strings.strip(table.cells[:, times[0]])[rows] if times else None,
        (table.names[label_column], table.names[times[0]] if times else POSITION),
    )


def is_archive(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npz"


@contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


def _read_archive(path: PathLike, layout: Layout, needed: tuple[str, ...]) -> dict[str, Array]:
    if given := [name for name, value in vars(layout).items() if value is not None]:
        option = given[0].replace("_", "-")
        raise InputError(f"--{option} is for tables, but {path} holds arrays. Leave it out.")
    arrays = read_arrays(path)
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]!r}, only {sorted(arrays)[:12]}. Write it with "
            "numpy.savez(path, x=x, y=y)."
        )
    return arrays


def _texts(arrays: dict[str, Array], name: str) -> list[str] | None:
    return arrays[name].ravel().tolist() if name in arrays else None


def _as_trained(data: Dataset, trained: Trained, path: PathLike) -> Dataset:
    """Put an archive's named coordinates in the model's order."""

    def ordered(
        values: Floats, names: tuple[str, ...] | None, wanted: tuple[str, ...]
    ) -> tuple[Floats, tuple[str, ...] | None]:
        if not names or not wanted or names == wanted:
            return values, names
        if sorted(names) == sorted(set(wanted)):
            return values[..., [names.index(name) for name in wanted]], wanted
        warn(f"{path} has the coordinates {list(names)}, but the model's are {list(wanted)}.")
        return values, names

    x, inputs = ordered(data.x, data.input_names, trained.input_names)
    y, targets = ordered(data.y, data.target_names, trained.target_names)
    if x is data.x and y is data.y:
        return data
    names = {"labels": data.labels, "input_names": inputs, "target_names": targets}
    return Dataset(
        x, y, data.weights, windows=data.windows, series=data.series, starts=data.starts, **names
    )


def _open_table(path: PathLike, layout: Layout, trained: Trained) -> tuple[Table, Layout]:
    """Read a table, and complete the layout with what the model knows and the table has."""
    usual = trained.arrangement
    keys = filter(None, [usual.sequence_column, usual.position_column])
    table = read_table(path, [*layout.expected, *keys, *trained.input_names, *trained.target_names])
    for option in ("sequence_column", "position_column"):
        name = getattr(usual, option)
        if getattr(layout, option) is None and name is not None and (not name or table.has(name)):
            layout = replace(layout, **{option: name})
    if layout.window is None and not table.has(layout.sequence_column or SEQUENCE):
        layout = replace(layout, window=trained.window)
    if layout.window is None:
        layout.label_column(table)  # its absence explains more than that of any other column
        if layout.horizon is not None or layout.stride is not None:
            raise InputError("--horizon and --stride are for a series. Give --window as well.")
    else:
        for option in ("horizon", "stride"):
            if getattr(layout, option) is None:
                layout = replace(layout, **{option: getattr(usual, option)})
    for option, names, numbered in (
        ("columns", trained.input_names, "x1"),
        ("targets", trained.target_names, "y1"),
    ):
        if names and not getattr(layout, option) and (table.has(*names) or not table.has(numbered)):
            layout = replace(layout, **{option: names})  # type: ignore[arg-type]
    return table, layout


def _arrange(table: Table, layout: Layout, inputs: list[int], targets: list[int]) -> Dataset:
    times = layout.time_columns(table)
    weighted = layout.window is None and table.has(WEIGHT)
    weights = [table.column(WEIGHT, "")] if weighted else []
    decimal = layout.decimal or find_decimal_mark(table, [*inputs, *targets, *weights, *times])
    x, y = read_numbers(table, inputs, decimal), read_numbers(table, targets, decimal)
    input_names, target_names = ([unguarded(table.names[c]) for c in s] for s in (inputs, targets))
    if layout.window is not None:
        rows = order_series(table, times, decimal)
        stamps = np.strings.strip(table.cells[:, times][rows]).tolist()
        with _blaming(table.path):
            return cut_windows(
                x[rows],
                layout.window,
                targets=y[rows],
                horizon=layout.horizon,
                stride=layout.stride,
                times=map(" ".join, stamps) if times else range(1, len(rows) + 1),
                input_names=input_names,
                target_names=target_names,
            )
    labels, rows = group_sequences(table, layout.label_column(table), times, decimal)
    order = natural_order(labels)
    rows = rows[order]
    masses = _sample_weights(table, weights[0], rows, decimal) if weighted else None
    with _blaming(table.path):
        return Dataset(
            x[rows],
            y[rows],
            masses,
            labels=[labels[index] for index in order],
            input_names=input_names,
            target_names=target_names,
        )


def _sample_weights(table: Table, column: int, rows: Ints, decimal: str) -> Floats:
    weights = read_numbers(table, [column], decimal)[rows, 0]
    if (wrong := (weights != weights[:, :1]) | (weights < 0)).any():
        raise table.fault(
            int(rows[wrong].min()),
            column,
            "the weight is negative or differs within its sequence. Give all rows of a sequence "
            "one weight of at least 0.",
        )
    return np.asarray(weights[:, 0])
