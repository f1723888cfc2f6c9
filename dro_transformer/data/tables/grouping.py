"""Sorting a table's rows into sequences, or into one series."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dro_transformer._support import Floats, Ints, warn
from dro_transformer.data.tables.spreadsheet import unguarded
from dro_transformer.data.tables.table import Table
from dro_transformer.data.tables.times import longest_step, read_order

_UNEVEN = 1.5  # months and years differ in length by less


def group_sequences(
    table: Table, label_column: int, time_columns: Sequence[int], decimal: str
) -> tuple[list[str], Ints]:
    """Return the labels as they first appear, and their rows, of shape (samples, tokens)."""
    import pandas as pd

    spelling_of_row, spellings = pd.factorize(table.cells[:, label_column].astype(object))
    tidy = [unguarded(unicodedata.normalize("NFC", text.strip())) for text in spellings]
    index = {label: number for number, label in enumerate(dict.fromkeys(tidy))}
    owners = np.array([index[label] for label in tidy])[spelling_of_row]
    if "" in index:
        row = int(np.argmax(owners == index[""]))
        raise table.fault(row, label_column, "the cell is empty. Give every row its sequence.")
    times = [read_order(table, column, decimal) for column in time_columns]
    order = _sorted_rows(table, [owners, *times], time_columns)
    labels, lengths = list(index), np.bincount(owners)
    usual = Counter(lengths.tolist()).most_common(1)[0][0]
    if len(odd := np.flatnonzero(lengths != usual)):
        raise table.fault(
            int(np.argmax(owners == odd[0])),
            label_column,
            f"sequence {labels[odd[0]]!r} has {lengths[odd[0]]} rows, but "
            f"{labels[np.argmax(lengths == usual)]!r} has {usual}. Give all sequences the same "
            "length, and check the spelling of their labels.",
        )
    return labels, order.reshape(len(labels), usual)


def order_series(table: Table, time_columns: Sequence[int], decimal: str) -> Ints:
    """Return the rows in the order of time."""
    if not time_columns:
        if len(table.names) == 1 and len(gaps := np.flatnonzero(np.diff(table.row_numbers) > 1)):
            warn(
                f"{table.path}, row {table.row_numbers[gaps[0]] + 1} is blank, and was skipped. If "
                "a value of the series is missing there, fill it in."
            )
        return np.arange(len(table.cells))
    times = [read_order(table, column, decimal) for column in time_columns]
    order = _sorted_rows(table, times, time_columns)
    if len(times) == 1 and (ratio := longest_step(times[0])) > _UNEVEN:
        row = order[np.diff(times[0][order]).argmax() + 1]
        warn(
            f"{table.path} has uneven steps in {table.names[time_columns[0]]!r}: the one to row "
            f"{table.row_numbers[row]} is {ratio:.3g} times the usual. Windows ignore such gaps."
        )
    return order


def natural_order(labels: Sequence[str]) -> list[int]:
    """Return the order in which "s2" comes before "s10"."""

    def key(index: int) -> tuple[list[str], str]:
        parts = re.split(r"([0-9]+)", labels[index])
        parts[1::2] = [digits.zfill(40) for digits in parts[1::2]]
        return parts, labels[index]

    return sorted(range(len(labels)), key=key)


def _sorted_rows(table: Table, keys: list[Floats], time_columns: Sequence[int]) -> Ints:
    order = np.lexsort(keys[::-1])
    repeats = np.flatnonzero(np.all([np.diff(key[order]) == 0 for key in keys], axis=0))
    if time_columns and len(repeats):
        first, second = order[repeats[0] : repeats[0] + 2]
        column = time_columns[-1]
        raise table.fault(
            int(second),
            column,
            f"the position {table.cells[second, column]!r} repeats that of row "
            f"{table.row_numbers[first]} in the same sequence. Correct one of the two, or name "
            "another --position-column.",
        )
    return order
