"""A table from any source, and the options that say how to read it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Array, Floats, InputError, Ints, one_of, warn
from dro_transformer.data import plain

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


def names_or_numbers(names: Sequence[str] | None, prefix: str, count: int) -> tuple[str, ...]:
    """Return the user's names, or else ones like x1, x2."""
    return tuple(names or (f"{prefix}{index + 1}" for index in range(count)))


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
    cells: Sequence[bytes | bytearray | Floats]
    row_numbers: Ints
    separator: str = ","
    after_blanks: Sequence[int] = ()  # the rows that follow a row of empty cells

    def __len__(self) -> int:
        return len(self.row_numbers)

    def has(self, *names: str) -> bool:
        """Return whether there is a column of each name, in any case and spacing."""
        return {plain(name) for name in names} <= {plain(name) for name in self.names}

    def column(self, name: str, remedy: str = "") -> int:
        """Return the index of the one column of this name."""
        found = [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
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
        return np.asarray(np.fromiter(cells, object)[np.cumsum(wanted)[rows] - 1], object)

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
