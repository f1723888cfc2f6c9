"""Writing datasets and predictions, in the forms that the readers take."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dro_transformer._support import Floats, PathLike, instance_of
from dro_transformer.data.archive import is_archive, write_archive, write_arrays
from dro_transformer.data.dataset import Dataset
from dro_transformer.tables.layout import POSITION, SEQUENCE, WEIGHT, names_or_numbers
from dro_transformer.tables.samples import Inputs
from dro_transformer.tables.spreadsheet import write_csv, write_workbook
from dro_transformer.tables.table import plain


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
        write_archive(path, data)
        return
    numbered = [
        *names_or_numbers(None, "x", data.x.shape[2]),
        *names_or_numbers(None, "y", data.y.shape[2]),
    ]
    own = [*(data.input_names or ()), *(data.target_names or ())]
    distinct = {plain(name) for name in own} - {SEQUENCE, POSITION, WEIGHT, ""}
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
        write_arrays(path, x=inputs.x, y=outputs, labels=inputs.labels, target_names=names)
    else:
        write = write_workbook if Path(path).suffix.lower() == ".xlsx" else write_csv
        write(path, prediction_header(inputs, outputs, names), token_rows(inputs, outputs))


def prediction_header(inputs: Inputs, outputs: Floats, names: Sequence[str] | None) -> list[str]:
    return [*inputs.key_names, *names_or_numbers(names, "y", outputs.shape[2])]


def token_rows(inputs: Inputs, values: Floats) -> Iterator[list[object]]:
    """Yield each token's label, position and values."""
    count, tokens, _ = values.shape
    unique = inputs.labels is not None and len(set(inputs.labels) - {""}) == count
    for index, label in enumerate(
        inputs.labels if inputs.labels and unique else range(1, count + 1)
    ):
        places = range(1, tokens + 1) if inputs.positions is None else inputs.positions[index]
        keys = [label]
        if inputs.series:
            keys = [inputs.series[index], str(label).removeprefix(f"{inputs.series[index]} ")]
        for place, token in zip(places, values[index].tolist(), strict=True):
            yield [*keys, place, *token]
