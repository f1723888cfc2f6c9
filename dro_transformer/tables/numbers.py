"""The numbers in a table's cells, with a decimal point or comma, and those that are missing."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from dro_transformer._support import Bools, Floats
from dro_transformer.tables.table import STORED, Table, listed

DECIMAL_MARKS = (".", ",")
ABSENT = re.compile(r"|nan|#?n/?a|<na>|null|none|[-–—.?]|--+|#[A-Z/0]+[!?]", re.IGNORECASE)

_OTHER = {".": ",", ",": "."}
_GRAMMARS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{other} '’]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_WITHOUT_GROUPS = {mark: str.maketrans(mark, ".", f"{other} '’") for mark, other in _OTHER.items()}
_SYMBOL = re.compile(r"[$€£¥₹] ?| ?[$€£¥₹%]$")
# Negative numbers as accounts write them. A bare (1) more often numbers a column.
_OWED = re.compile(r"\((\d+[.,][\d.,]+)\)|(\d[\d.,]*)-")
_NINES = [(10**n - 1) / 10**m for n in range(2, 10) for m in range(n - 1)]
_USUAL_CODES = np.outer([-1, 1], [*_NINES, 2**15 - 1, 2**15, 2**16 - 1])


def parse_number(cell: str, decimal: str) -> float:
    """Return the finite number in a cell, or NaN. It may have thousands, a currency or a ``%``."""
    decimal = "." if cell.startswith(STORED) else decimal
    text = _SYMBOL.sub("", unicodedata.normalize("NFKC", cell).strip(), count=1).replace("−", "-")
    if owed := _OWED.fullmatch(text):
        text = f"-{owed[1] or owed[2]}"
    if _GRAMMARS[decimal].fullmatch(text):
        with suppress(ValueError):
            if math.isfinite(number := float(text.translate(_WITHOUT_GROUPS[decimal]))):
                return number
    return math.nan


def is_number(cell: str, marks: Sequence[str] = DECIMAL_MARKS) -> bool:
    return any(not math.isnan(parse_number(cell, mark)) for mark in marks)


def find_decimal_mark(table: Table, columns: Iterable[int], *, guess: bool = False) -> str:
    """Return the mark of the first number that can be read only one way.

    Numbers such as ``1,234`` can be read both ways. If there are no others, the separator decides
    where it is a safe guide, and otherwise the user must, unless a `guess` will do.
    """
    if table.layout.decimal:
        return table.layout.decimal
    doubtful: dict[str, tuple[int, int, str]] = {}
    for column in (c for c in columns if not isinstance(table.cells[c], np.ndarray)):
        for row, cell in enumerate(chain.from_iterable(table.blocks(column, strip=False))):
            if ("." in cell or "," in cell) and not cell.startswith(STORED):
                if len(marks := [mark for mark in DECIMAL_MARKS if is_number(cell, [mark])]) == 1:
                    return marks[0]
                if marks:
                    doubtful.setdefault("," if "," in cell else ".", (row, column, cell))
    if not doubtful:
        return "."
    mark, (row, column, cell) = next(iter(doubtful.items()))
    # Grouped thousands mostly stand beside smaller numbers that have no mark.
    pointed = all("." in cell for block in table.blocks(column) for cell in block)
    if guess or (len(doubtful) == 1 and (pointed or (mark == ",") == (table.separator == ";"))):
        return mark
    readings = " or ".join(f"{parse_number(cell, mark):g}" for mark in DECIMAL_MARKS)
    raise table.fault(row, column, f"{cell!r} could be {readings}. Give decimal=.")


def parse_column(table: Table, column: int, decimal: str) -> Floats:
    """Return each cell's finite number, or NaN."""
    if isinstance(cells := table.cells[column], np.ndarray):
        numbers = cells.copy()
    else:
        numbers, start = np.empty(len(table)), 0
        for block in table.blocks(column, strip=False):
            numbers[start : (start := start + len(block))] = _parse_block(block, decimal)
    numbers[np.isinf(numbers)] = np.nan
    return numbers


def _parse_block(cells: list[str], decimal: str) -> Floats:
    """Parse cells with `float` if it reads them all as `parse_number` would, which is slower."""
    if "_" not in (text := "\0".join(cells)) and _OTHER[decimal] not in text:
        with suppress(ValueError):
            return np.fromiter(map(float, text.replace(",", ".").split("\0")), float)
    numbers = {cell: parse_number(cell, decimal) for cell in set(cells)}
    return np.fromiter(map(numbers.get, cells), float)


def check_column(table: Table, column: int, numbers: Floats, decimal: str, future: Bools) -> None:
    """Refuse cells that hold no number, and set the codes for missing values to NaN in `numbers`.

    Empty cells and words like ``n/a`` pass in `future` rows, or if the layout has `missing`.
    """
    given = table.layout.missing is not None
    parts = ([c] if is_number(c, [decimal]) else c.split(",") for c in listed(table.layout.missing))
    codes = [code.strip() for part in parts for code in part]
    rows = np.flatnonzero(np.isnan(numbers))
    for row, cell in zip(rows, table.text(column, rows) if len(rows) else (), strict=True):
        if cell not in codes and not ((given or future[row]) and ABSENT.fullmatch(cell)):
            fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            fault += f" with the decimal mark {decimal!r}" * is_number(cell)
            remedy = f"Correct or remove it, or skip its samples with missing={cell[:40]!r}."
            raise table.fault(row, column, f"{fault}. {remedy}")
    _refuse_mixed_units(table, column, numbers)
    values = np.array([parse_number(code.replace(",", "."), ".") for code in codes])
    numbers[_is_among(numbers, values)] = np.nan
    for code, sure, text in list(_suspected_codes(numbers)):
        if not (sure or given):
            remedy = f"If it is a code, give missing={code:.10g}; if it is real, missing=''."
            raise table.fault(np.argmax(numbers == code), column, f"{text}. {remedy}")
        outcome = "is taken for a missing value" if sure else "is read as data"
        table.warn(f"in column {table.names[column]!r}, {text}, and {outcome}.")
        numbers[sure & (numbers == code)] = np.nan


def _refuse_mixed_units(table: Table, column: int, numbers: Floats) -> None:
    """Refuse a column with two currencies, or with percentages beside plain numbers."""
    cells = table.cells[column]
    if isinstance(cells, np.ndarray) or not any(s.encode() in cells for s in "$€£¥₹%"):
        return
    found = (_SYMBOL.search(cell) for block in table.blocks(column) for cell in block)
    units = np.fromiter((match[0].strip() if match else "" for match in found), "U1")
    rows = np.flatnonzero((abs(numbers) > 0) & ((units != "") | (units == "%").any()))
    if len(odd := rows[units[rows] != units[rows[:1]]]):
        text = (
            f"{table.cell(column, odd[0])!r} has another unit than {table.cell(column, rows[0])!r}"
        )
        raise table.fault(odd[0], column, f"{text}. Give the column one unit.")


def _is_among(numbers: Floats, codes: Floats) -> Bools:
    """Return which numbers equal a code, which may have been stored in single precision."""
    with np.errstate(over="ignore"):
        return np.isin(numbers, np.append(codes, codes.astype(np.float32)))


def _suspected_codes(numbers: Floats) -> Iterator[tuple[float, bool, str]]:
    """Yield each value that seems to stand for a missing one, whether that is sure, and why.

    A usual code such as 999 is suspect if it lies further from the other values than their range,
    and sure from ten times that. Any other extreme must be round or repeated, lie three ranges
    away, and fill under a third of the rows, or a twentieth for 0, which often means "off". To be
    the only negative value counts as far.
    """
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    usual = _is_among(values, _USUAL_CODES)
    for index in np.flatnonzero(usual | np.isin(values, [values[:1], values[-1:]])):
        code, count = float(values[index]), counts[index]
        rest = values[~usual & (values != code)]
        if len(rest) < (3 if usual[index] else 8) or 0 < abs(code) < 9:
            continue
        low, high = float(rest[0]), float(rest[-1])
        away, negative = max(low - code, code - high) / (high - low), code < 0 <= low
        if usual[index]:
            suspect, sure = negative or away > 1, negative or away > (1 if code < 0 else 10)
        else:
            marked = code % 100 == 0 or (count > 1 and (away > 3 or code % 1 == 0))
            rare = count * (3 if code else 20) < len(numbers)
            suspect, sure = marked and rare and (negative or away > 3), False
        if suspect:
            yield code, sure, f"{code:.10g} lies far from the other values ({low:g} to {high:g})"
