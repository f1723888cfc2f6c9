"""A table from any source, the options that say how to read it, and the numbers in its cells."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Array, Bools, Floats, InputError, Ints, one_of, warn
from dro_transformer.data import name_key

# A number that a workbook or a DataFrame stores as one is written after this white space. It has a
# decimal point, whatever the mark of the text beside it.
STORED = "\v"
_BLOCK_BYTES = 2**17

SEQUENCE, POSITION, WEIGHT = "sequence", "position", "sample_weight"

Names = str | Sequence[str] | None
Codes = float | str | Sequence[float | str] | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The options of `read_dataset`."""

    columns: Names = None
    targets: Names = None
    sequence_column: str | None = None
    position_column: str | None = None
    decimal: str | None = None
    window: int | None = None
    horizon: int | None = None
    stride: int | None = None
    missing: Codes = None
    date_order: str | None = None
    sheet: str | None = None
    known: Names = None

    def __post_init__(self) -> None:
        one_of(self.decimal or ".", "decimal", (".", ","))
        one_of(self.date_order or "dmy", "date_order", ("dmy", "mdy", "ymd"))


def listed(value: Codes) -> tuple[str, ...]:
    """Return an option that takes one value or several, as text."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return () if value is None else tuple(map(str, value if several else [value]))  # type: ignore[arg-type]


# A spreadsheet runs text that starts like this as a formula. A leading apostrophe prevents it.
_FORMULA = re.compile(r"'*(?!-\d+(\.\d*)?\Z)[=+\-@\t\r]")


def guarded(text: str) -> str:
    """Return text that a spreadsheet will not run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    """Undo `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of cells, with the number by which the user knows each row.

    A column is an array of floats, or UTF-8 text in which a NUL ends each cell. So a table takes
    about as much memory as its file, and only a block of its cells are Python strings at a time.
    """

    source: str
    layout: Layout
    names: tuple[str, ...]
    cells: list[bytes | bytearray | Floats]
    row_numbers: Ints
    separator: str = ","
    after_blanks: Sequence[int] = ()  # the rows that follow a row of empty cells

    def __len__(self) -> int:
        return len(self.row_numbers)

    def has(self, *names: str) -> bool:
        """Return whether there is a column of each name, in any case and spacing."""
        return {name_key(name) for name in names} <= {name_key(name) for name in self.names}

    def column(self, name: str, remedy: str = "") -> int:
        """Return the index of the one column of this name."""
        found = [index for index, own in enumerate(self.names) if name_key(own) == name_key(name)]
        if len(found) > 1:
            raise InputError(f"there are {len(found)} columns named {name!r}. Rename some.")
        if not found:
            raise InputError(f"there is no column {name!r}, only {self.listing()}. {remedy}")
        return found[0]

    def columns(self, names: Names, remedy: str) -> list[int]:
        """Return the named columns. Commas separate names, unless a column's name has them."""
        parts = ([name] if self.has(name) else name.split(",") for name in listed(names) if name)
        return [self.column(name, remedy) for part in parts for name in part]

    def titles(self, columns: list[int]) -> list[str]:
        return [self.names[column] for column in columns]

    def listing(self, columns: list[int] | None = None) -> str:
        """Return the first names of these columns, or of all, for a message."""
        names = self.names if columns is None else self.titles(columns)
        return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)

    def blocks(self, column: int, *, strip: bool = True) -> Iterator[list[str]]:
        """Yield a column's cells as text, some thousands at a time."""
        cells, start = self.cells[column], 0
        while start < len(cells):
            if isinstance(cells, np.ndarray):
                numbers = cells[start : (start := start + _BLOCK_BYTES // 8)].tolist()
                yield [repr(number).removesuffix(".0").replace("nan", "") for number in numbers]
            else:
                end = cells.index(0, min(start + _BLOCK_BYTES, len(cells) - 1))
                block, start = cells[start:end].decode().split("\0"), end + 1
                yield list(map(str.strip, block)) if strip else block

    def text(self, column: int, rows: ArrayLike) -> Array:
        """Return the cells in these rows of a column, in an array of the shape of `rows`."""
        wanted = np.zeros(len(self), bool)
        wanted[rows := np.asarray(rows)] = True
        cells = compress(chain.from_iterable(self.blocks(column)), wanted.tobytes())
        return np.asarray(
            np.fromiter(cells, object)[wanted.nonzero()[0].searchsorted(rows)], object
        )

    def cell(self, column: int, row: int | np.integer) -> str:
        return str(self.text(column, [int(row)])[0])

    def sample(self, column: int) -> list[str]:
        """Return up to 16 cells from all along a column."""
        return list(self.text(column, np.arange(0, len(self), len(self) // 16 + 1)))

    def hashes(self, column: int) -> Ints:
        """Return a number for each cell, which is the same for cells of the same text."""
        return np.fromiter(map(hash, chain.from_iterable(self.blocks(column))), np.int64)

    def joined(self, columns: list[int], rows: Ints) -> list[str]:
        """Return each row's cells in these columns as one text."""
        return list(map(" ".join, zip(*(self.text(c, rows) for c in columns), strict=True)))

    def fault(self, row: int | np.integer, column: int, text: str) -> InputError:
        """Return the error for one cell."""
        return InputError(f"row {self.row_numbers[row]}, column {self.names[column]!r}: {text}")

    def warn(self, text: str) -> None:
        warn(f"{self.source}: {text}")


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
