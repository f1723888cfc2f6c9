"""The numbers in a table's cells, with a decimal point or comma, and those that are missing."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.tables.table import Table

DECIMAL_MARKS = (".", ",")
ABSENT = re.compile(r"nan|#?n/?a|<na>|null|none|[-–—.?]|--+|#[A-Z/0]+[!?]", re.IGNORECASE)

_OTHER = {".": ",", ",": "."}
_GRAMMARS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{other} '’]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_WITHOUT_GROUPS = {mark: str.maketrans(mark, ".", f"{other} '’") for mark, other in _OTHER.items()}
_NINES = np.outer([-1, 1], [(10**n - 1) / 10**m for n in range(2, 10) for m in range(n - 1)])


def parse_number(cell: str, decimal: str) -> float:
    """Return the finite number in a cell, whose thousands may be grouped, or NaN."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if _GRAMMARS[decimal].fullmatch(text):
        with suppress(ValueError):
            if math.isfinite(number := float(text.translate(_WITHOUT_GROUPS[decimal]))):
                return number
    return math.nan


def is_number(cell: str, marks: Sequence[str] = DECIMAL_MARKS) -> bool:
    return any(not math.isnan(parse_number(cell, mark)) for mark in marks)


def find_decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """Return the mark of the first number that can be read only one way.

    Numbers such as ``1,234`` can be read both ways. If there are no others, the separator decides
    where it is a safe guide, and otherwise the user must.
    """
    if table.layout.decimal:
        return table.layout.decimal
    doubtful: dict[str, tuple[int, int]] = {}
    for column in (column for column in columns if table.frame[column].dtype == object):
        for row, cell in enumerate(table.frame[column].to_numpy()):
            if "." in cell or "," in cell:
                if len(marks := [mark for mark in DECIMAL_MARKS if is_number(cell, mark)]) == 1:
                    return marks[0]
                if marks:
                    doubtful.setdefault("," if "," in cell else ".", (row, column))
    if not doubtful:
        return "."
    mark, (row, column) = next(iter(doubtful.items()))
    cells, usual = table.text(column), "," if table.separator == ";" else "."
    # Grouped thousands mostly stand beside smaller numbers that have no mark.
    if len(doubtful) == 1 and (mark == usual or all("." in cell for cell in cells)):
        return mark
    readings = " or ".join(f"{parse_number(cells[row], mark):g}" for mark in DECIMAL_MARKS)
    raise table.fault(row, column, f"{cells[row]!r} could be {readings}. Give decimal=.")


def parse_column(table: Table, column: int, decimal: str) -> Floats:
    """Return each cell's number, or NaN."""
    cells = table.frame[column].to_numpy()
    if cells.dtype != object or not re.search(f"[_{_OTHER[decimal]}]", "".join(cells)):
        with suppress(ValueError):
            as_is = decimal == "." or cells.dtype != object
            numbers = np.array(cells if as_is else [c.replace(",", ".") for c in cells], float)
            return np.where(np.isfinite(numbers), numbers, np.nan)
    return np.array([parse_number(cell, decimal) for cell in cells])


def read_numbers(table: Table, columns: list[int]) -> Floats:
    """Return an array of shape (rows, columns). Only what the layout calls missing is NaN."""
    decimal = find_decimal_mark(table, columns)
    numbers = {column: _read_column(table, column, decimal) for column in dict.fromkeys(columns)}
    return np.stack([numbers[column] for column in columns], axis=1)


def _read_column(table: Table, column: int, decimal: str) -> Floats:
    numbers, given = parse_column(table, column, decimal), table.layout.codes
    parts = ([code] if is_number(code, decimal) else code.split(",") for code in given or ())
    codes = ["", *(code.strip() for part in parts for code in part)]
    for row in np.flatnonzero(np.isnan(numbers)):
        cell = table.text(column)[row]
        if given is None or not (cell in codes or ABSENT.fullmatch(cell)):
            fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            fault += f" with the decimal mark {decimal!r}" * is_number(cell)
            remedy = f"Correct or remove it, or skip its samples with missing={cell[:40]!r}."
            raise table.fault(row, column, f"{fault}. {remedy}")
    values = np.array([parse_number(code.replace(",", "."), ".") for code in codes])
    with np.errstate(over="ignore"):  # a code may have been stored in single precision
        numbers[np.isin(numbers, [values, values.astype(np.float32)])] = np.nan
    _warn_of_codes(table, column, numbers[~np.isnan(numbers)])
    return numbers


def _warn_of_codes(table: Table, column: int, numbers: Floats) -> None:
    """Warn of values that lie so far from the others that they seem to stand for missing ones."""
    values, counts = np.unique(numbers, return_counts=True)
    nines = np.isin(values, _NINES) | np.isin(values, _NINES.astype(np.float32))
    for index in np.flatnonzero(nines | np.isin(values, [values[:1], values[-1:]])):
        code, repeated = float(values[index]), counts[index] > 1
        if len(rest := values[~nines & (values != code)].tolist()) < 3 or 0 < abs(code) < 9:
            continue
        away = max(rest[0] - code, code - rest[-1]) / (rest[-1] - rest[0])
        is_round = code % 100 == 0 or abs(code) in (2**15 - 1, 2**15, 2**16 - 1)
        negative = code < 0 <= rest[0] and (nines[index] or (repeated and code % 1 == 0))
        if negative or (away > 1 if nines[index] else away > 3 and (repeated or is_round)):
            table.warn(
                f"in column {table.names[column]!r}, {counts[index]:,} of the values lie far from "
                f"the rest ({rest[0]:g} to {rest[-1]:g}). If they are a code, give "
                f"missing={str(code).removesuffix('.0')}."
            )
