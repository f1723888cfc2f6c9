"""A table from any source, and the options that say how to read it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dro_transformer._support import Array, InputError, one_of, warn
from dro_transformer.data import plain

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

    @property
    def codes(self) -> tuple[str, ...] | None:
        return None if self.missing is None else listed(self.missing)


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
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    """Undo `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


@dataclass(frozen=True, eq=False)
class Table:
    """A DataFrame of text or floats, with numbered columns, and row numbers as its index."""

    source: str
    layout: Layout
    names: tuple[str, ...]
    frame: Any
    separator: str = ","
    blanks: tuple[int, ...] = ()  # rows between the others that hold only empty cells
    _texts: dict[int, Array] = field(default_factory=dict, init=False)

    def has(self, *names: str) -> bool:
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
        return [unguarded(self.names[column]) for column in columns]

    def listing(self, columns: list[int] | None = None) -> str:
        names = self.names if columns is None else self.titles(columns)
        return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)

    def text(self, column: int) -> Array:
        """Return a column's cells as text, without the spaces around them."""
        if column not in self._texts:
            cells = self.frame[column].tolist()
            if self.frame[column].dtype != object:
                cells = [repr(number).removesuffix(".0").replace("nan", "") for number in cells]
            self._texts[column] = np.array([cell.strip() for cell in cells], dtype=object)
        return self._texts[column]

    def joined(self, columns: list[int], mark: str, rows: Array | slice = slice(None)) -> list[str]:
        return list(map(mark.join, zip(*(self.text(c)[rows] for c in columns), strict=True)))

    def fault(self, row: int | np.integer, column: int, text: str) -> InputError:
        """Return the error for one cell."""
        return InputError(f"row {self.frame.index[row]}, column {self.names[column]!r}: {text}")

    def warn(self, text: str) -> None:
        warn(f"{self.source}: {text}")
