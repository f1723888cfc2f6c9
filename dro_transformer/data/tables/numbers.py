"""The numbers in a table's cells, with a decimal point or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from dro_transformer._support import Array, Floats
from dro_transformer.data.tables.table import Table

DECIMAL_MARKS = (".", ",")

_OTHER = {".": ",", ",": "."}
_GRAMMARS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{other} '’]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_WITHOUT_GROUPS = {mark: str.maketrans(mark, ".", f"{other} '’") for mark, other in _OTHER.items()}


def parse_number(cell: str, decimal: str) -> float | None:
    """Return the finite number in a cell, whose thousands may be grouped, or None."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if _GRAMMARS[decimal].fullmatch(text):
        with suppress(ValueError):
            if math.isfinite(number := float(text.translate(_WITHOUT_GROUPS[decimal]))):
                return number
    return None


def find_decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """Return the mark of the first number that can be read only one way.

    Numbers such as ``1,234`` can be read both ways. If there are no others, the separator decides
    where it is a safe guide, and otherwise the user must.
    """
    doubtful: dict[str, tuple[int, int]] = {}
    for row, column in _cells_with_marks(table, columns):
        cell = table.cells[row, column]
        marks = [mark for mark in DECIMAL_MARKS if parse_number(cell, mark) is not None]
        if len(marks) == 1:
            return marks[0]
        if marks:
            doubtful.setdefault("," if "," in cell else ".", (row, column))
    if not doubtful:
        return "."
    mark, (row, column) = next(iter(doubtful.items()))
    usual = "," if table.separator == ";" else "."
    # Grouped thousands mostly stand beside smaller numbers that have no mark.
    always_marked = _holds(table.cells[:, column], mark).all()
    if len(doubtful) == 1 and (mark == usual or (mark == "." and always_marked)):
        return mark
    cell = table.cells[row, column]
    readings = " or ".join(f"{parse_number(cell, mark):g}" for mark in DECIMAL_MARKS)
    raise table.fault(
        row, column, f"{cell!r} could be {readings}. Give the decimal mark with --decimal."
    )


def read_numbers(table: Table, columns: Sequence[int], decimal: str) -> Floats:
    """Return an array of shape (rows, columns). A cell without a number is an error."""
    return np.stack([_read_column(table, column, decimal) for column in columns], axis=1)


def _read_column(table: Table, column: int, decimal: str) -> Floats:
    cells = table.cells[:, column]
    if not (_holds(cells, _OTHER[decimal]) | _holds(cells, "_")).any():
        with suppress(ValueError), np.errstate(over="ignore"):
            pointed = cells if decimal == "." else np.strings.replace(cells, decimal, ".")
            if np.isfinite(numbers := pointed.astype(np.float64)).all():
                return numbers
    numbers = np.array([parse_number(cell, decimal) for cell in cells], dtype=np.float64)
    if len(bad := np.flatnonzero(np.isnan(numbers))):
        raise table.fault(int(bad[0]), column, _describe(cells[bad[0]], decimal, len(bad)))
    return numbers


def _describe(cell: str, decimal: str, count: int) -> str:
    more = f" ({count:,} such cells in this column)" if count > 1 else ""
    if not cell.strip():
        return f"the cell is empty{more}. Fill it in, or remove the row if it is not data."
    if parse_number(cell, _OTHER[decimal]) is not None:
        return (
            f"{cell!r} does not have the decimal mark {decimal!r}{more}. Use one mark throughout."
        )
    return (
        f"{cell[:40]!r} is not a finite number{more}. Write it like -1{decimal}5, or remove the "
        "row if it is not data."
    )


def _holds(cells: Array, text: str) -> Array:
    return np.asarray(np.strings.find(cells, text) >= 0)


def _cells_with_marks(table: Table, columns: Sequence[int]) -> Iterator[tuple[int, int]]:
    for column in columns:
        cells = table.cells[:, column]
        for row in np.flatnonzero(_holds(cells, ".") | _holds(cells, ",")):
            yield int(row), column
