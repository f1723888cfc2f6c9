"""Writing datasets and predictions, as the readers here and spreadsheets take them."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dro_transformer._support import Floats, LimitError, PathLike, atomic_write, instance_of
from dro_transformer.data import Dataset, arrangement_of, name_key, names_or_numbers
from dro_transformer.tables.reading import TEXTS, Inputs, is_archive
from dro_transformer.tables.table import POSITION, SEQUENCE, WEIGHT, guarded


def write_dataset(path: PathLike, data: Dataset) -> None:
    """Write a dataset as ``.npz`` if the path ends so, and otherwise as CSV with a row per token.

    Numbers keep every digit. A table takes the data's own column names if they are distinct, and
    its labels if those are; otherwise they are numbered. Only ``.npz`` records that the samples are
    windows of a series, or that each has one target: a table repeats it for every token.

    Examples
    --------
    >>> import tempfile
    >>> import dro_transformer as dt
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     dt.write_dataset(f"{folder}/data.csv", dt.Dataset([[[1.5]]], [[[2.5]]]))
    ...     dt.read_dataset(f"{folder}/data.csv").y
    array([[[2.5]]])
    """
    instance_of(data, "data", Dataset)
    if is_archive(path):
        _write_archive(path, data)
        return
    numbered = [
        *names_or_numbers(None, "x", data.x.shape[2]),
        *names_or_numbers(None, "y", data.y.shape[2]),
    ]
    own = [*(data.input_names or ()), *(data.target_names or ())]
    distinct = {name_key(name) for name in own} - {SEQUENCE, POSITION, WEIGHT, ""}
    names = own if len(distinct) == len(numbered) else numbered
    parts = [data.x, data.y]
    if np.ptp(data.weights) > 0:
        names = [*names, WEIGHT]
        parts.append(np.broadcast_to(data.weights[:, None, None], (*data.x.shape[:2], 1)))
    rows = token_rows(Inputs(data.x, data.labels), np.concatenate(parts, axis=2))
    write_csv(path, [SEQUENCE, POSITION, *names], rows)


def write_predictions(
    path: PathLike, inputs: Inputs, outputs: Floats, names: Sequence[str] | None
) -> None:
    """Write outputs under the labels, positions and column names of the user's files."""
    if is_archive(path):
        _write_arrays(
            path,
            x=inputs.x,
            y=outputs,
            labels=inputs.labels,
            target_names=names,
            times=None if inputs.times is None else inputs.times.astype(str),
        )
    else:
        write = _write_workbook if Path(path).suffix.lower() == ".xlsx" else write_csv
        write(path, prediction_header(inputs, outputs, names), token_rows(inputs, outputs))


def prediction_header(inputs: Inputs, outputs: Floats, names: Sequence[str] | None) -> list[str]:
    """Return the names of the cells in each of the `token_rows`."""
    return [*inputs.key_names, *names_or_numbers(names, "y", outputs.shape[2])]


def token_rows(inputs: Inputs, values: Floats) -> Iterator[list[object]]:
    """Yield each token's label, position, any time that it forecasts, and values."""
    count, tokens, _ = values.shape
    unique = inputs.labels is not None and len(set(inputs.labels) - {""}) == count
    for index, label in enumerate(
        inputs.labels if inputs.labels and unique else range(1, count + 1)
    ):
        places = range(1, tokens + 1) if inputs.positions is None else inputs.positions[index]
        keys = [label]
        if inputs.series:
            keys = [inputs.series[index], str(label).removeprefix(f"{inputs.series[index]} ")]
        times = [()] * tokens if inputs.times is None else inputs.times[index, :, None]
        for place, time, token in zip(places, times, values[index].tolist(), strict=True):
            yield [*keys, place, *time, *token]


def _write_archive(path: PathLike, data: Dataset) -> None:
    """Write all of a dataset's arrays, and its arrangement as JSON."""
    names = "x", "y", "weights", "windows", "starts", *TEXTS
    arrays = {name: getattr(data, name) for name in names}
    if data.one_target:
        arrays["y"] = data.y[:, -1:]
    _write_arrays(path, **arrays, arrangement=json.dumps(asdict(arrangement_of(data))))


def _write_arrays(path: PathLike, **arrays: Any) -> None:
    """Write an ``.npz`` file of the arrays that are not None."""
    with atomic_write(path) as stream:
        np.savez(stream, **{name: array for name, array in arrays.items() if array is not None})


_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH = 2**20, 2**14, 2**15 - 1


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table in which text cells are quoted and none is a formula. None is left empty."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(guarded, header))
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([guarded(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `csv_text` to a file, whole or not at all."""
    content = csv_text(header, rows)
    with atomic_write(path) as stream:
        # Without the byte-order mark, Excel takes UTF-8 for the system's old code page.
        stream.write(content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _write_workbook(
    path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Write an ``.xlsx`` file. Unlike CSV it marks cells as text, so ``007`` stays ``007``."""
    from xlsxwriter import Workbook

    table = [header, *islice(rows, _SHEET_ROWS)]
    longest = max(len(cell) for row in table for cell in row if isinstance(cell, str))
    if len(table) > _SHEET_ROWS or len(header) > _SHEET_COLUMNS or longest > _CELL_LENGTH:
        raise LimitError(
            f"A sheet holds at most {_SHEET_ROWS:,} rows, {_SHEET_COLUMNS:,} columns and "
            f"{_CELL_LENGTH:,} characters in a cell. Write CSV instead of {path}."
        )
    content = io.BytesIO()
    with Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        for r, row in enumerate(table):
            for c, cell in enumerate(row):
                (sheet.write_string if isinstance(cell, str) else sheet.write_number)(r, c, cell)
    with atomic_write(path) as stream:
        stream.write(content.getvalue())
