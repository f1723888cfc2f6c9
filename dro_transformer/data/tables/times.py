"""Columns that put rows in order: numbers, dates or times of day."""

import warnings

import numpy as np

from dro_transformer._support import Array, Floats
from dro_transformer.data.tables.numbers import parse_number, read_numbers
from dro_transformer.data.tables.table import Table

_CLOCK_AND_MONTH_FORMATS = ("%H:%M", "%H:%M:%S", "%b", "%B", "%b %Y", "%B %Y")


def read_order(table: Table, column: int, decimal: str) -> Floats:
    """Return a number for each row that rises with its position or its time."""
    if parse_number(table.cells[0, column], decimal) is not None:
        return read_numbers(table, [column], decimal)[:, 0]
    cells = np.strings.strip(table.cells[:, column])
    readings = [_seconds(cells, style) for style in _styles(cells[0])]
    whole = [times for times in readings if not np.isnan(times).any()]
    if not whole:
        row = max(int(np.isnan(times).argmax()) for times in readings)
        raise table.fault(
            row,
            column,
            f"{cells[row][:40]!r} is neither a number nor a date in the column's style. Write it "
            "like 3 or 2024-01-31, remove the row if it is not data, or name another "
            "--position-column ('' takes the rows as they come).",
        )
    first, *others = (np.argsort(times, kind="stable") for times in whole)
    for other in others:
        if len(differing := np.flatnonzero(other != first)):
            row = int(first[differing[0]])
            raise table.fault(
                row,
                column,
                f"{cells[row]!r} could have the day or the month first, which changes the order of "
                "the rows. Write dates like 2024-01-31.",
            )
    # The readings agree on the order. A wrong one shows in its uneven steps.
    return min(whole, key=longest_step)


def longest_step(times: Floats) -> float:
    """Return the longest step between distinct times, as a multiple of the median step."""
    steps = np.diff(np.unique(times))
    return float(steps.max() / np.median(steps)) if len(steps) else 1.0


def _styles(cell: str) -> list[str]:
    """Return the formats in which a column that starts with this cell may be written."""
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the day is not where it was asked for
        guesses = {guess_datetime_format(cell, dayfirst=first) for first in (False, True)}
    # Nobody writes the day between the year and the month.
    usual = sorted(g for g in guesses if g and not (g.startswith("%Y") and g[3:5] == "%d"))
    return ["ISO8601", *usual, *_CLOCK_AND_MONTH_FORMATS]


def _seconds(cells: Array, style: str) -> Floats:
    import pandas as pd

    # One cell shows whether the style is worth trying on a long column.
    for part in (cells[:1], cells):
        times = pd.to_datetime(part.astype(object), format=style, errors="coerce", utc=True)
        if times.isna()[0]:
            return np.full(len(cells), np.nan)
    return np.asarray((times - times[0]).total_seconds(), dtype=np.float64)
